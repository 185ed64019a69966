"""Compiling the C kernels for this machine, once."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from dist_specdec.folders import usual_cache, writable_cache

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_HERE = Path(__file__).parent
_COMPILE_TIMEOUT_S = 300
_SHOWN_ERROR_CHARS = 2000  # of the compiler's output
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
    """A backend cannot run here; the message says why. `choose_kernels` catches it."""


@functools.cache
def load_library(machine: str = "native") -> ctypes.CDLL:
    """The kernels as a shared library, from the cache or freshly built. `machine` is -march."""
    features = _cpu_features()
    if not {"avx2", "fma", "f16c"} <= set(features):
        raise Unavailable("they need Linux on x86-64 with AVX2")
    sources = sorted(_HERE.glob("*.[ch]"))
    flags = [*_FLAGS, f"-march={machine}"]
    recipe = [flags, features, platform.libc_ver(), *map(Path.read_bytes, sources)]
    name = f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]}.so"
    try:
        if not _is_whole(library := usual_cache() / name):
            library = writable_cache() / name
            _provide(library, [*flags, *(str(s) for s in sources if s.suffix == ".c")])
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"they could not be built or loaded: {error}") from None


def _is_whole(library: Path) -> bool:
    """Whether the file ends in the checksum of its contents. Loading a damaged one would crash."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _provide(library: Path, arguments: list[str]) -> None:
    """Build the library unless it is there. Ranks start together, and only the first builds."""
    with open(library.with_name("build.lock"), "w") as lock:
        with contextlib.suppress(OSError):  # on a file system without locks, each builds its own
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_whole(library):
            return
        compiler = shlex.split(os.environ.get("CC") or "cc")
        if not shutil.which(compiler[0]):
            raise Unavailable(f"they need a C compiler; install {compiler[0]} or set CC")
        log.warning("Compiling the CPU kernels into %s; later starts skip this", library.parent)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            command = [*compiler, *arguments, "-lm", "-o", str(built)]
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_COMPILE_TIMEOUT_S
            )
            if done.returncode:
                reason = done.stderr.strip()[:_SHOWN_ERROR_CHARS]
                raise Unavailable(f"{compiler[0]} could not build them: {reason}")
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())  # the loader ignores it
            built.replace(library)


def _cpu_features() -> list[str]:
    """The CPU's feature flags, or none where Linux does not list them."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return []
    return next((line.split()[2:] for line in lines if line.startswith("flags")), [])
