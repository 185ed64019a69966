"""Facts about the host that a rank runs on."""

import os

import psutil


def default_threads(ranks: int) -> int:
    """The threads for each of `ranks` ranks: an even share of the physical cores allowed here."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    granted = int(os.environ.get("SLURM_CPUS_ON_NODE", allowed))  # Slurm need not set an affinity
    return max(1, min(allowed, granted, psutil.cpu_count(logical=False) or logical) // ranks)


def use_interface_of(address: str) -> None:
    """Have gloo use the network interface with this address, unless the user has named one.

    Left alone, gloo binds to whatever the host's name resolves to, which peers may not reach.
    """
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
