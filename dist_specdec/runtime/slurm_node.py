"""What the scripts in slurm/ run on each node of a job, before they start anything there.

It warns if the job has too few CPUs or too little memory for its GPUs, and prints a folder for
`TRITON_CACHE_DIR`.
"""

import contextlib
import os
import socket
import stat
import sys
import tempfile
from pathlib import Path

_OTHER_CPUS = 2  # for the driver, and for the client and Ray or torchrun
_GB_A_RANK = 4  # of the host's memory: torch, CUDA, and the tensor that is being read
_OTHER_GB = 8


def cpu_warning() -> str | None:
    """A warning if some rank lacks a CPU. A GPU's rank spins while it waits, so it needs one."""
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE") or 0)
    if not gpus or cpus >= gpus + _OTHER_CPUS:
        return None
    return (
        f"the job has {gpus} GPUs but only {cpus} CPUs on {socket.gethostname()}, so its ranks "
        f"will wait for each other; submit with --cpus-per-task {gpus + _OTHER_CPUS} or more"
    )


def memory_warning() -> str | None:
    """A warning if the job's limit on the host's memory is likely to kill a GPU's rank."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    gpus = number("GPUS_ON_NODE")
    megabytes = (
        number("MEM_PER_NODE")
        or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
        or number("MEM_PER_GPU") * gpus
    )  # 0 if there is no limit
    wanted = _GB_A_RANK * gpus + _OTHER_GB
    if not (gpus and 0 < megabytes < wanted * 1024):
        return None
    return (
        f"the job has {gpus} GPUs but only {megabytes / 1024:.1f} GB of memory on "
        f"{socket.gethostname()}, so a rank may be killed; submit with --mem {wanted}G or more"
    )


def triton_cache() -> Path:
    """The folder that the user chose, or else one on this node that later jobs find again.

    Triton's default is in the home folder, where compiling from several nodes can crash on NFS.
    """
    if chosen := os.environ.get("TRITON_CACHE_DIR"):
        return Path(chosen)
    if home := os.environ.get("TRITON_HOME"):
        return Path(home, ".triton", "cache")
    # With the host's name, in case the temporary folder is shared too.
    name = f"dist-specdec-triton-{os.getuid()}-{socket.gethostname()}"
    folder = Path(tempfile.gettempdir(), name)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if (found.st_uid, found.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700):
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{name}-"))  # Triton runs what it finds in its cache


if __name__ == "__main__":
    for warning in filter(None, [cpu_warning(), memory_warning()]):
        print(f"warning: {warning}", file=sys.stderr)
    print(triton_cache())
