"""However its owner ends an engine on embedded Ray, nothing is left and nothing else is harmed."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.runtime.faults import PROMPTLY, SCAN_PAUSE, actors, alive, eventually, title, within
from tests.support import ROOT

pytestmark = pytest.mark.cluster

# It stays after each engine, so that what is gone was closed, not swept away by its exit.
OWNER = """
import signal, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
import dist_specdec
from tests.runtime.faults import OPTIONS, PROMPTS, endless

signal.signal(signal.SIGINT, signal.default_int_handler)
print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)

def start_in_a_thread_that_ends():
    with ThreadPoolExecutor() as pool:
        return pool.submit(dist_specdec.start, **OPTIONS).result()

for order in sys.stdin:
    try:
        threaded = order == "start in a thread\\n"
        with start_in_a_thread_that_ends() if threaded else dist_specdec.start(**OPTIONS) as engine:
            print(engine.generate(PROMPTS[0], max_tokens=8).token_ids)
            streams = [endless(engine) for _ in range(4)]
            print("decoding")
            input()
    except KeyboardInterrupt:
        pass
    print("closed")
"""
# After a SIGKILL these two spend a minute, which Ray has no setting for, reporting it.
AGENTS = ("ray::DashboardAgent", "ray::RuntimeEnvAgent")


class Owner:
    def __init__(self, child):
        self._child, self.process = child, psutil.Process(child.pid)
        self.bystander = psutil.Process(int(self.hear()))
        self.family, self._ports, self._segments = set(), set(), set()

    def tell(self, order):
        print(order, file=self._child.stdin, flush=True)

    def hear(self):
        return self._child.stdout.readline().strip()

    def decode(self, order="start"):
        self.tell(order)
        tokens = self.hear()
        assert self.hear() == "decoding"
        return tokens

    def freeze_a_rank(self):
        """Once torch is on its way in. A frozen rank also keeps a start from finishing."""

        def ranks():
            found = actors(self.process, "RankActor")
            return len(found) == 2 and [p for p in found if "libtorch" in mappings(p)]

        eventually(ranks, pause=SCAN_PAUSE)[0].suspend()

    def take_stock(self, spared=()):
        processes = self._descendants()
        self.family |= processes
        self._watched = [p for p in processes if not title(p).startswith(spared)]
        self._ports = listening({self.process.pid, *(p.pid for p in self._watched)})
        self._segments = {
            word for p in processes for word in mappings(p).split() if word.startswith("/dev/shm/")
        }
        assert sum("ray::RankActor" in title(p) for p in self._watched) == 2
        assert self._ports

    def assert_nothing_is_left(self):
        eventually(lambda: not alive(self._watched), 2 * PROMPTLY)
        eventually(lambda: not self._ports & listening(), PROMPTLY)
        assert not list(filter(os.path.exists, self._segments))
        if alive([self.process]):
            assert not self._descendants()
        assert alive([self.bystander])

    def _descendants(self):
        return set(alive(self.process.children(recursive=True))) - {self.bystander}

    def end(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.family |= self._descendants()
        for process in (self.process, self.bystander, *self.family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def mappings(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/maps").read_text()
    return ""


def listening(pids=None):
    sockets = [s for s in psutil.net_connections() if s.status == psutil.CONN_LISTEN]
    return {s.laddr for s in sockets if pids is None or s.pid in pids}


@pytest.fixture
def owner(embedded_ray):
    """Runs beside this process's own Ray, which must not notice."""
    neighbours = alive(psutil.Process().children())
    assert any("raylet" in title(process) for process in neighbours)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-u", "-c", OWNER]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as child:
        owner = Owner(child)
        yield owner
        owner.end()
    assert alive(neighbours) == neighbours


def reach(owner, phase):
    owner.decode() if phase == "decoding" else owner.tell("start")
    owner.freeze_a_rank()


@pytest.mark.parametrize("phase", ["loading", "decoding"])
def test_ctrl_c_leaves_nothing(owner, phase):
    reach(owner, phase)
    owner.take_stock()
    with within(2 * PROMPTLY):
        os.killpg(owner.process.pid, signal.SIGINT)  # as a terminal does
        assert owner.hear() == "closed"
    owner.assert_nothing_is_left()


@pytest.mark.parametrize("phase", ["loading", "decoding"])
def test_sigkill_of_the_owner_leaves_nothing_but_rays_agents(owner, phase):
    reach(owner, phase)
    owner.take_stock(spared=AGENTS)
    owner.process.kill()
    eventually(lambda: not alive([owner.process]))
    owner.assert_nothing_is_left()


def test_close_leaves_nothing_and_any_thread_can_start_again(owner):
    outputs = set()
    for order in ("start", "start in a thread"):
        outputs.add(owner.decode(order))
        owner.take_stock()
        owner.tell("close")
        assert owner.hear() == "closed"
        owner.assert_nothing_is_left()
    assert len(outputs) == 1
