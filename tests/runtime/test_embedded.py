"""Embedded Ray keeps to loopback, and torch stays in the ranks.

The engine runs under strace in a network namespace of its own. That has an interface and a default
route, so an attempt to reach out would be made and seen, but both ends of the wire are inside.
"""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases, skip_unless

pytestmark = pytest.mark.cluster

CASE = expected_cases(GEMMA_HEAD)[0]
OWN_ADDRESS, CANARY_PORT = "192.0.2.1", 9
NETWORK = f"""
ip link set lo up
ip link add wire type veth peer name end
ip address add {OWN_ADDRESS}/24 dev wire
ip link set end up
ip link set wire up
ip route add default via 192.0.2.2
exec "$@"
"""
USER = f"""
import json, socket, sys
import psutil
import dist_specdec

socket.socket(type=socket.SOCK_DGRAM).sendto(b"canary", ({OWN_ADDRESS!r}, {CANARY_PORT}))
with dist_specdec.start(sys.argv[1], draft=sys.argv[2], tp=2, dtype="float32") as engine:
    tokens = engine.generate({CASE["prompt_ids"]}, max_tokens={CASE["max_tokens"]}).token_ids
    me = psutil.Process()
    family = [me, *me.children(recursive=True)]
    alive = [p for p in family if p.status() != psutil.STATUS_ZOMBIE]
    report = dict(
        tokens=tokens,
        ranks=[rank.pid for rank in engine.status().ranks],
        drivers=[p.pid for p in alive if "".join(p.cmdline()).startswith("ray::DriverActor")],
        with_torch=[p.pid for p in alive if any("libtorch" in m.path for m in p.memory_maps())],
        listening=[s.laddr.ip for s in psutil.net_connections() if s.status == "LISTEN"],
    )
print(json.dumps(report))
"""
# Settings that would do the product's job for it, or hide an attempt behind a proxy.
AMBIENT = re.compile(r"RAY_|GLOO_|NCCL_|HF_HUB_OFFLINE|.*_proxy$", re.IGNORECASE)
ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The run's own report, and every (call, address, port) that any of its processes named."""
    skip_unless(all(map(shutil.which, ["unshare", "ip", "strace"])), "needs unshare, ip and strace")
    log = tmp_path_factory.mktemp("trace") / "calls"
    command = ["unshare", "--net", *["--map-root-user"] * (os.getuid() != 0)]
    command += ["sh", "-ec", NETWORK, "sh", "strace", "-f", "--seccomp-bpf", "-qq", "-o", log]
    command += ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-e", "signal=none"]
    probe = subprocess.run([*command, "true"], capture_output=True, text=True)
    skip_unless(probe.returncode == 0, f"cannot trace in a network namespace: {probe.stderr}")

    run = subprocess.run(
        [*command, sys.executable, "-c", USER, GEMMA, GEMMA_HEAD],
        env={key: value for key, value in os.environ.items() if not AMBIENT.match(key)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["tokens"] == CASE["token_ids"]
    calls = {
        (re.search(r"[a-z]+", line)[0], address, int(port))
        for line in log.read_text(errors="replace").splitlines()
        for port, address in ADDRESS.findall(line)
    }
    return report, calls


def test_embedded_ray_listens_on_loopback_only(traced):
    report, calls = traced
    assert report["listening"]
    assert [address for address in report["listening"] if not is_loopback(address)] == []
    assert {call for call in calls if call[0] == "bind" and not is_loopback(call[1])} == set()


def test_embedded_ray_sends_nothing_outside(traced):
    outgoing = {call for call in traced[1] if call[0] != "bind"}
    outside = {call for call in outgoing if not is_loopback(call[1])}
    assert outside == {("sendto", OWN_ADDRESS, CANARY_PORT)}
    assert len(outgoing) > len(outside)
    assert not [call for call in outgoing if call[2] == 53]  # a local resolver would pass it on


def test_neither_the_client_nor_the_driver_actor_loads_torch(traced):
    report, _ = traced
    assert len(report["drivers"]) == 1
    assert sorted(report["with_torch"]) == sorted(report["ranks"])
