"""Two hosts on one machine, joined by a cable and to nothing else.

Each has its own network, host name, process table and /run. They share the other files, as
cluster nodes do. A host's first process waits on a pipe, so all of it ends with pytest.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support import ROOT, skip_unless

PATIENCE_S = 120  # for what must happen, where the test is not about how soon
ADDRESSES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
_ROOT_USER = os.getuid() == 0
_BOOT = """
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t tmpfs none /run
mkdir /run/tmp
ip link set lo up
echo up
read -r
"""


def wait_for(condition, what, seconds=PATIENCE_S, pause=0.05):
    """`what` describes the wait, or is a function that says what there is instead.

    A costly condition needs a longer `pause`, since it shares a core with what it waits for.
    """
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, what() if callable(what) else f"timed out: {what}"
        time.sleep(pause)
    return value


def records(path):
    """The whole lines of a results file that may be growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def tokens(results):
    return [each["token_ids"] for each in sorted(results, key=lambda each: each["index"])]


class Command:
    def __init__(self, words, env, cwd, logs):
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self._process = subprocess.Popen(
                words, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    @property
    def running(self):
        return self._process.poll() is None

    def ends(self, code=0, within=PATIENCE_S):
        wait_for(lambda: not self.running, lambda: f"still running: {self.out}{self.err}", within)
        assert self._process.returncode == code, self.out + self.err
        return self

    def until(self, condition):
        wait_for(lambda: condition() or not self.running, lambda: self.out + self.err)
        assert condition(), self.out + self.err
        return self


class Host:
    def __init__(self, lab, name, owner):
        """Without root, a host is made inside the user namespace of the first, its `owner`."""
        self.name, self.address, self._lab = name, ADDRESSES[name], lab
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if not _ROOT_USER:
            unshare = [*owner.enter(), *unshare] if owner else [*unshare, "--map-root-user"]
        self._holder = subprocess.Popen(
            [*unshare, "bash", "-ec", _BOOT, "boot", name, lab.folder / "hosts"],
            env=lab.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        reply = self._holder.stdout.readline()
        skip_unless(reply == "up\n", f"cannot make namespaces: {reply}")
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.scratch = Path(f"/proc/{self.pid}/root/run/tmp")

    def enter(self, *spaces):
        user = [] if _ROOT_USER else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.pid}", *user, *spaces]

    def start(self, *words, cwd=ROOT, **env):
        inside = [*self.enter("--net", "--uts", "--pid", "--mount"), "env", f"--chdir={cwd}"]
        inside.append("--default-signal=INT")  # a shell's background job inherits it as ignored
        return Command([*inside, *map(str, words)], self._lab.env | env, cwd, self._lab.new_log())

    def run(self, *words, code=0, **keywords):
        return self.start(*words, **keywords).ends(code)

    def processes(self):
        """Command lines by process, but for the host's first. Pids are those seen from outside."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/pid"), {}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    found[process] = " ".join(process.cmdline()).strip()
        return {process: line for process, line in found.items() if line}

    def close(self):
        self._holder.communicate()


class Lab:
    def __init__(self, folder):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        needed = ["unshare", "nsenter", "ip", "ss"]
        skip_unless(all(shutil.which(each, path=path) for each in needed), f"needs {needed}")
        self.folder, self.hosts, self._numbers = folder, [], itertools.count()
        self.env = {
            "PATH": path,
            "HOME": str(folder),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PYTHONPATH": str(ROOT),  # this checkout, whichever one is installed
            "PYTHONUSERBASE": site.getuserbase(),
            "LANG": "C.UTF-8",
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": "/run/tmp",
            "RAY_worker_niceness": "0",  # by default any other process, such as a poll, comes first
        }
        self.token = secrets.token_hex()
        lines = ["127.0.0.1 localhost", *(f"{at} {name}" for name, at in ADDRESSES.items())]
        (folder / "hosts").write_text("\n".join(lines) + "\n")

    def __enter__(self):
        self.n1 = Host(self, "n1", None)
        self.n2 = Host(self, "n2", self.n1)
        self.hosts = [self.n1, self.n2]
        cable = f"ip link add eth0 type veth peer name eth0 netns {self.n2.pid}".split()
        made = subprocess.run([*self.n1.enter("--net"), *cable], env=self.env, check=False)
        skip_unless(made.returncode == 0, "cannot make a veth pair")
        for host in self.hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.close()

    def new_log(self):
        return self.folder / f"command-{next(self._numbers)}"

    def processes(self):
        return self.n1.processes() | self.n2.processes()

    @contextlib.contextmanager
    def cut(self):
        """Packets vanish both ways and neither host is told, as when a switch fails."""
        ends = [(self.n1, self.n2.address), (self.n2, self.n1.address)]
        for host, peer in ends:
            host.run("ip", "neigh", "replace", peer, "lladdr", "02:00:00:00:00:99", "dev", "eth0")
        try:
            yield
        finally:
            for host, peer in ends:
                host.run("ip", "neigh", "delete", peer, "dev", "eth0")

    @contextlib.contextmanager
    def tidied(self):
        """Kills what was started inside. Yields a function that waits for that to end by itself."""
        before = set(self.processes())

        def new():
            return {each: line for each, line in self.processes().items() if each not in before}

        def kill():
            left = new()
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        try:
            yield lambda within=15: wait_for(lambda: not new(), lambda: f"left: {new()}", within)
        finally:
            wait_for(kill, "killing what was left")
