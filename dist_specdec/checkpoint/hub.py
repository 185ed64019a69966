"""A repository on the Hugging Face hub, pinned to one commit."""

import contextlib
import errno
import functools
import glob
import logging
import os
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_cached_repo_tree,
    get_token,
    hf_hub_url,
    model_info,
    snapshot_download,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
from huggingface_hub.utils.tqdm import tqdm

from dist_specdec.errors import CheckpointError
from dist_specdec.folders import is_writable, writable_cache

log = logging.getLogger(__name__)

_CANNOT_STORE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_LISTING_S = 30  # after which the cache is taken to hold all that there is
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


class Snapshot:
    """One commit of a repository, and the folder in this host's cache that holds its files.

    Making one resolves `revision` and fetches the files that match `patterns`. All that is read
    later comes from the same commit, whatever is pushed meanwhile.
    """

    def __init__(self, repository: str, revision: str | None, patterns: list[str]) -> None:
        self._repository = repository
        self._patterns = patterns
        self.outage: str | None = None  # why the hub could not say which files the commit has
        wanted = f"{repository} at {revision}" if revision else repository
        with self._explained(f"{wanted} is not a folder here, and the hub did not serve it"):
            try:
                self.path = _download(repository, revision, patterns)
            except LocalEntryNotFoundError as error:
                self.path = _incomplete_snapshot(repository, revision, error)
        self.commit = self.path.name

    def has(self, name: str) -> bool:
        """Whether the commit has this file. If that cannot be learnt, cached files count."""
        return os.path.isfile(self.path / name) or name in self._listing

    def fetch(self, names: Iterable[str]) -> None:
        """Download those of these files that the cache lacks. `path` may change."""
        names = list(names)
        # All that was ever asked for, since a cache that cannot be written is left for another.
        self._patterns = self._patterns + [glob.escape(name) for name in names]
        if missing := [name for name in names if not os.path.isfile(self.path / name)]:
            with self._explained(f"{self._repository}: the hub did not serve {missing[0]}"):
                self.path = _download(self._repository, self.commit, self._patterns)

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int] | None:
        """Some bytes of a file, and its size. None from a mirror that only serves whole files."""
        url = hf_hub_url(self._repository, name, revision=self.commit)
        headers = build_hf_headers(token=_token())
        headers |= {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self._explained(f"{self._repository}: the hub did not serve {name}"),
            http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                return None
            return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])

    @functools.cached_property
    def _listing(self) -> list[str]:
        """The commit's files. The cache lists them, unless it is read-only or an old client's."""
        with contextlib.suppress(CachedRepoTreeNotFoundError):
            cache = self.path.parents[2]
            tree = get_cached_repo_tree(self._repository, revision=self.commit, cache_dir=cache)
            return [file.path for file in tree]
        try:  # `list_repo_files` would retry for half a minute when offline
            info = model_info(
                self._repository, revision=self.commit, token=_token(), timeout=_LISTING_S
            )
        except Exception as error:  # offline, in one of many ways
            self.outage = _reason(error)
            return []
        return [file.rfilename for file in info.siblings or ()]

    @contextlib.contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        """Turn whatever the hub's client or its transport raises into a one-line error."""
        try:
            yield
        except Exception as error:
            if getattr(error, "errno", None) in _CANNOT_STORE:
                advice = "set HF_HOME to a writable folder with room"
                problem = f"cannot store {self._repository}; {advice}"
            raise CheckpointError(f"{problem}: {_reason(error)}") from None


class _Bar(tqdm):
    """A progress bar that stays hidden when the files are already in the cache."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 2})


def _download(repository: str, revision: str | None, patterns: list[str], **settings: Any) -> Path:
    """The local folder that has the repository's files which match `patterns`."""
    cache = constants.HF_HUB_CACHE
    settings |= {"revision": revision, "allow_patterns": patterns, "token": _token()}
    fetch = functools.partial(snapshot_download, repository, tqdm_class=_Bar, **settings)
    # A cache that was chosen, or is only full, is kept: it may hold most of a large download.
    if any(map(os.environ.get, _CACHE_VARIABLES)) or is_writable(cache, room=0):
        return Path(fetch())
    if os.path.isdir(os.path.join(cache, f"models--{repository.replace('/', '--')}")):
        with contextlib.suppress(OSError):  # a read-only cache may already have every file
            return Path(fetch())
    return Path(fetch(cache_dir=_spare_cache()))


def _incomplete_snapshot(repository: str, revision: str | None, failure: Exception) -> Path:
    """What the cache has of a repository that cannot be reached. Raises `failure` if nothing.

    Other programs fill the cache too, and fetch only the files that they use.
    """
    if _http_error(failure):
        raise failure
    try:
        path = _download(repository, revision, [], local_files_only=True)
    except LocalEntryNotFoundError:
        raise failure from None
    log.warning("Using the cached part of %s: %s", repository, _reason(failure))
    return path


def _http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """The hub's refusal that lies behind an error, which its client may report as an outage."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error if isinstance(error, HfHubHTTPError) else None


def _reason(error: Exception) -> str:
    """Why a request failed, in one line, and in the hub's own words if it gave any."""
    if (refusal := _http_error(error)) is None:
        return str(error).strip().partition("\n")[0]
    response = refusal.response
    reason = f"{response.status_code} {refusal.server_message or response.reason_phrase}"
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        reason += " (check the name; a gated or private model needs HF_TOKEN)"
    return " ".join(reason.split())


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
