"""Where the package keeps files that it can make again, also on a host with no usable home."""

import os
import stat
import tempfile
from pathlib import Path

_NAME = "dist-specdec"
_ROOM = 4 << 20  # enough for the kernel library, or for the logs of Ray's start


def is_writable(folder: str | Path, room: int = _ROOM) -> bool:
    """Whether `room` bytes can be stored in this folder, which is created if need be."""
    if str(folder).startswith("~"):  # left unexpanded, for a user who has no home
        return False
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(room))
    except OSError:
        return False
    return True


def usual_cache() -> Path:
    """The package's folder in the user's cache. It may be read-only, and still hold files."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), _NAME)


def writable_cache() -> Path:
    """A folder for files that the package builds and loads. Raises `OSError` if there is none.

    It is the usual cache if that will do, or else a private folder among the temporary files.
    """
    usual = usual_cache()
    if is_writable(usual) and not os.statvfs(usual).f_flag & os.ST_NOEXEC:
        return usual
    folder = Path(tempfile.gettempdir(), f"{_NAME}-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    # Code is loaded from here, and any user can make a folder of this name first.
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(
            f"{usual} cannot be used, and {folder} is open to another user; set XDG_CACHE_HOME"
        )
    return folder
