"""Fetching a repository's files from the Hugging Face hub."""

import contextlib
import errno
import functools
import logging
import os
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_token, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from dist_specdec.errors import CheckpointError
from dist_specdec.folders import is_writable, writable_cache

log = logging.getLogger(__name__)

_CANNOT_STORE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


class _Bar(tqdm):
    """A progress bar that stays hidden when the files are already in the cache."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 2})


def download(repository: str, patterns: list[str]) -> Path:
    """The local folder that has the repository's files which match `patterns`."""
    cache = constants.HF_HUB_CACHE
    try:
        fetch = functools.partial(
            snapshot_download, repository, allow_patterns=patterns, token=_token(), tqdm_class=_Bar
        )
        # A cache that was chosen, or is only full, is kept: it may hold most of a large download.
        if any(map(os.environ.get, _CACHE_VARIABLES)) or is_writable(cache, room=0):
            return Path(fetch())
        if os.path.isdir(os.path.join(cache, f"models--{repository.replace('/', '--')}")):
            with contextlib.suppress(OSError):  # a read-only cache may already have every file
                return Path(fetch())
        return Path(fetch(cache_dir=_spare_cache()))
    except Exception as error:  # the hub client raises many kinds, its transport's included
        reason = str(error).strip().partition("\n")[0]
        if getattr(error, "errno", None) in _CANNOT_STORE:
            raise CheckpointError(
                f"cannot store {repository}; set HF_HOME to a writable folder with room: {reason}"
            ) from None
        raise CheckpointError(
            f"{repository} is not a folder here, and the hub did not serve it "
            f"(a gated model needs HF_TOKEN): {reason}"
        ) from None


def _token() -> bool | None:
    """None has the hub client find the user's token. False is for a home that cannot be read."""
    try:
        get_token()
    except PermissionError:
        return False
    return None


@functools.cache
def _spare_cache() -> Path:
    """Where downloads go when the hub's own cache cannot be written."""
    cache = writable_cache()
    os.environ.setdefault("HF_XET_CACHE", str(cache / "xet"))  # the hub's transfer library
    log.warning(
        "%s cannot be written, so downloads go to %s; set HF_HOME to choose a folder",
        *(constants.HF_HUB_CACHE, cache / "hub"),
    )
    return cache / "hub"
