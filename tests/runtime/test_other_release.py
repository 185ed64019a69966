"""A named engine that another release left running cannot be attached to, but can be stopped."""

import logging
import os
import socket
import threading
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import psutil
import pytest
import ray

import dist_specdec
from dist_specdec.runtime.link import LOOPBACK, Endpoint
from dist_specdec.runtime.ray import launch
from tests.runtime.faults import alive, eventually

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("embedded_ray")]


def start_like_release_0_2_0(name):
    """Start an actor that announces no release, and whose class this process cannot load."""

    class OnlyInTheActor:
        def __reduce__(self):
            return exec, (f"import os; assert os.getpid() != {os.getpid()}",)

    class OldDriverActor:
        needs = OnlyInTheActor()

        def endpoint(self):
            server = socket.create_server((LOOPBACK, 0))

            def serve():
                self.connection = Connection(server.accept()[0].detach())
                deliver_challenge(self.connection, b"key")
                answer_challenge(self.connection, b"key")
                self.connection.send(None)  # its heartbeat

            threading.Thread(target=serve, daemon=True).start()
            return Endpoint(LOOPBACK, server.getsockname()[1], b"key")

        def pid(self):
            return os.getpid()

        def close(self):
            pass

    naming = {"name": name, "namespace": "dist_specdec", "lifetime": "detached"}
    actor = ray.remote(OldDriverActor).options(num_cpus=0, **naming).remote()
    return psutil.Process(ray.get(actor.pid.remote()))


def test_an_engine_of_release_0_2_0_is_refused_in_one_error_and_can_be_stopped(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray"), "propagate", True)
    process = start_like_release_0_2_0("old")
    with pytest.raises(dist_specdec.ConfigError, match=r"0\.2\.0 or earlier.*stop the engine"):
        dist_specdec.connect("old")
    launch.stop("old", None)
    eventually(lambda: not alive([process]))
    assert caplog.text == ""
