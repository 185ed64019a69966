"""Where the package keeps files that it can make again, also on a host with no usable home."""

import os
import stat
import tempfile
from pathlib import Path

_NAME = "dist-specdec"


def is_writable(folder: str | Path) -> bool:
    """Whether a byte can be stored in this folder, which is created if need be.

    A relative path never counts: that is what `~` stays for a user who has no home.
    """
    if not os.path.isabs(folder):
        return False
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError:
        return False
    return True


def usual_cache() -> Path:
    """The package's folder in the user's cache. It may be read-only, and still hold files."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), _NAME)


def writable_cache() -> Path:
    """The usual cache, or else a private folder among the temporary files. Raises `OSError`."""
    if is_writable(usual := usual_cache()):
        return usual
    folder = Path(tempfile.gettempdir(), f"{_NAME}-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    # Code is loaded from here, and any user can make a folder of this name first.
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(
            f"{usual} cannot be written, and {folder} is open to another user; set XDG_CACHE_HOME"
        )
    return folder
