"""Compiling the C kernels for this machine, once."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent
# No contraction: where the compiler fuses a multiply and an add could differ between tile sizes.
_FLAGS = (
    "-O3",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fopenmp",
    "-shared",
    "-fPIC",
)


class Unavailable(Exception):
    """The native kernels cannot run here; the message says why."""


@functools.cache
def load_library(machine: str = "native") -> ctypes.CDLL:
    """`machine` is the compiler's -march."""
    features = _cpu_features()
    if not {"avx2", "fma", "f16c"} <= set(features):
        raise Unavailable("they need Linux on x86-64 with AVX2")
    sources = sorted(_HERE.glob("*.[ch]"))
    flags = [*_FLAGS, f"-march={machine}"]
    digest = hashlib.sha256(repr([flags, features, *map(Path.read_bytes, sources)]).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dist-specdec"
    library = cache / f"kernels-{digest.hexdigest()[:20]}.so"
    try:
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with open(cache / "build.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # ranks start together; one builds
                if not library.exists():
                    _compile([*flags, *(str(s) for s in sources if s.suffix == ".c")], library)
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"they need a C compiler and a writable {cache}: {error}") from None


def _compile(arguments: list[str], library: Path) -> None:
    partial = library.with_suffix(f".{os.getpid()}.partial")
    command = [*shlex.split(os.environ.get("CC") or "cc"), *arguments, "-lm", "-o", str(partial)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise Unavailable(f"{command[0]} could not build them: {done.stderr.strip()[:2000]}")
    partial.replace(library)


def _cpu_features() -> list[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return []
    return next((line.split()[2:] for line in lines if line.startswith("flags")), [])
