"""A GPU or a cluster that is not there is refused before Ray starts or a checkpoint is sought."""

import re
import socket
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import ray

import dist_specdec
from dist_specdec import ConfigError
from dist_specdec.runtime.ray import cluster, preflight, private

SETTINGS_FRAME = b"\0\0\0\x04\0\0\0\0\0"


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))


@contextmanager
def listening(reply):
    """The address of a server that sends `reply`, which may be empty. None is no server."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))

        def answer():
            with server.accept()[0] as link:
                link.recv(99)
                link.sendall(reply)

        if reply is not None:
            server.listen()
        if reply:
            threading.Thread(target=answer, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [
        (0, {"device": "cuda"}, "device is cuda, but this host shows no GPU; use --device cpu"),
        (0, {"device": "cuda", "runtime": "local"}, "device is cuda, but torch sees no GPU"),
        (2, {"tp": 4}, "4 ranks need a GPU each, but this host shows 2"),
        (3, {"tp": 2, "draft": "/absent", "draft_placement": "dedicated"}, "4 ranks need a GPU"),
        (2, {"tp": 2}, "/absent is neither a checkpoint folder"),
        (2, {"tp": 4, "device": "cpu"}, "/absent is neither a checkpoint folder"),
    ],
)
def test_gpus_are_counted_first(gpus, options, message, monkeypatch):
    monkeypatch.setattr(private, "local_gpus", lambda: gpus)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ConfigError, match=message):
        dist_specdec.start("/absent", **options)


def test_gpus_that_are_hidden_do_not_count(monkeypatch):
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Manager

    monkeypatch.setattr(Manager, "get_current_node_num_accelerators", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert private.local_gpus() == 2


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (None, r"nothing answers on port \d+ of 127.0.0.1 \(Connection refused\)"),
        (b"", r"nothing answers on port \d+ of 127.0.0.1 \(silent for"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is not a Ray head's"),
        (SETTINGS_FRAME, "this host is not one of its nodes"),
    ],
)
@pytest.mark.parametrize("way", ["connect", "start", "RAY_ADDRESS"])
def test_an_address_with_no_cluster_to_join_is_one_line(reply, reason, way, monkeypatch):
    monkeypatch.setattr(private, "has_local_node", lambda: False)
    if reply == b"":
        monkeypatch.setattr(preflight, "_ANSWER_S", 0.1)
    with listening(reply) as address, pytest.raises(ConfigError, match=reason) as refused:
        if way == "start":
            dist_specdec.start("/absent", address=address)
        elif way == "connect":
            dist_specdec.connect("chat", address)
        else:
            monkeypatch.setenv("RAY_ADDRESS", address)
            dist_specdec.connect("chat")
    assert re.fullmatch(r"cannot join the Ray cluster at \S+: .*", str(refused.value))


@pytest.mark.parametrize("address", ["http://127.0.0.1:8265", "127.0.0.1", "127.0.0.1:port"])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(ConfigError, match=r"cannot join .*(HOST:PORT|'port')"):
        dist_specdec.connect("chat", address)


def test_a_named_engine_is_not_sought_on_a_cluster_of_the_moment():
    with pytest.raises(ConfigError, match="needs a running Ray cluster"):
        dist_specdec.connect("chat", "local")


def test_a_ray_that_cannot_start_names_its_logs(monkeypatch):
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=Exception("The node timed out")))
    with pytest.raises(dist_specdec.EngineError, match=r"logs in /.*/ray: The node timed out"):
        cluster._Connection().use(None).__enter__()


def test_a_silent_job_server_is_given_up(monkeypatch):
    monkeypatch.setattr(preflight, "_ANSWER_S", 0.1)
    monkeypatch.setenv("no_proxy", "*")
    with listening(b"") as address, pytest.raises(ConnectionError, match="silent"):
        preflight.check_job_server(f"http://{address}")
