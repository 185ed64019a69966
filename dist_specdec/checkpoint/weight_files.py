"""Choosing the files that hold a checkpoint's weights, as transformers does, and opening them."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from dist_specdec.checkpoint import pickled
from dist_specdec.checkpoint.location import Location
from dist_specdec.checkpoint.remote_file import open_remote
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.errors import CheckpointError

log = logging.getLogger(__name__)

MODEL, ADAPTER = "model.safetensors", "adapter_model.safetensors"
_PICKLES = {MODEL: "pytorch_model.bin", ADAPTER: "adapter_model.bin"}
_INDEX = ".index.json"  # added to a file's name, it names the list of that file's shards
_REQUESTS_AT_ONCE = 8  # for the headers of a hub repository, which may have hundreds of shards


class WeightFiles:
    """The safetensors files of a model or an adapter: one file, or the shards that an index names.

    `name` is that of the single file, or of an index. With `pickles`, weights that exist only as a
    pickle are read through a converted copy.
    """

    def __init__(self, location: Location, name: str, pickles: bool = False) -> None:
        self._location = location
        self._name = name
        self._pickle = _PICKLES.get(name) if pickles else None
        self._opened: dict[Path, TensorFile] = {}

    @property
    def exist(self) -> bool:
        """Whether there are any, even in a form that is not read."""
        names = filter(None, [self._name, _PICKLES.get(self._name)])
        return any(self._location.has(name + ending) for name in names for ending in ("", _INDEX))

    @property
    def pending(self) -> bool:
        """Whether some are on the hub and not on this host yet."""
        return bool(self._location.snapshot) and not all(map(self._location.holds, self._names))

    def missing(self, advice: str) -> CheckpointError:
        """The error to raise if there are none."""
        if (snapshot := self._location.snapshot) and snapshot.outage:
            advice = f"it is not cached, and the hub did not answer: {snapshot.outage}"
        return self._location.error(f"{self._name} is missing; {advice}")

    def download(self) -> None:
        if self.pending:
            self._location.fetch(self._names)
            self._opened = {}

    def open(self) -> dict[Path, TensorFile]:
        """The files with their headers read. While `pending`, the hub serves just those bytes."""
        if not self._opened:
            with self._location.named_in_errors():
                self._opened = {file.path: file for file in self._open_all()}
        return self._opened

    def _open_all(self) -> list[TensorFile]:
        if not self._names:
            return [TensorFile(self._converted())]
        if self.pending:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                files = list(filter(None, pool.map(self._open_anywhere, self._names)))
            if len(files) == len(self._names):
                return files
            self.download()  # from a mirror that serves no parts of files
        return [self._open_here(name) for name in self._names]

    def _open_anywhere(self, name: str) -> TensorFile | None:
        snapshot = self._location.snapshot
        assert snapshot
        return self._open_here(name) if self._location.holds(name) else open_remote(snapshot, name)

    def _open_here(self, name: str) -> TensorFile:
        if not self._location.holds(name):
            raise self._location.error(f"{name} is missing")
        return TensorFile(self._location.path / name)

    @cached_property
    def _names(self) -> list[str]:
        """The files to read: none, if there are no safetensors."""
        name, index = self._name, self._name + _INDEX
        if name.endswith(_INDEX):
            return self._shards(name)
        if not self._location.has(index):
            return [name] if self._location.has(name) else []
        if not self._location.has(name):
            return self._shards(index)
        with suppress(CheckpointError):
            if name in (shards := self._shards(index)):
                return shards
        # Saving a fine-tune as one file leaves an earlier save's index where it was.
        log.warning(
            "%s: reading %s, as transformers does, and not the shards that %s names",
            *(self._location.name, name, index),
        )
        return [name]

    def _shards(self, index: str) -> list[str]:
        self._location.fetch([index])
        files = self._location.json(index).get("weight_map")
        names = list(files.values()) if isinstance(files, dict) else []
        if not names or not all(isinstance(name, str) and "/" not in name for name in names):
            raise self._location.error(
                f"{index} must have a weight_map from tensor names to files in its own folder"
            )
        return sorted(set(names))

    def _converted(self) -> Path:
        """A safetensors copy of the pickled weights. A pickle has no header, so it is fetched."""
        names = self._pickled_names(self._pickle) if self._pickle else []
        if not names and (others := sorted(self._location.path.glob("*.safetensors"))):
            raise self.missing(f"{others[0].name} is read only under that name, or by an index")
        if not names:
            raise self.missing("only safetensors weights are read")
        self._location.fetch(names)
        return pickled.converted([self._location.path / name for name in names], self._name)

    def _pickled_names(self, name: str) -> list[str]:
        if self._location.has(name):
            return [name]
        if self._location.has(name + _INDEX):
            return self._shards(name + _INDEX)
        shards = self._location.path.glob(name.replace(".bin", "-*-of-*.bin"))
        return sorted(shard.name for shard in shards)


def fetch_planned(source: str, name: str) -> Path:
    """This host's copy of one weight file that another host planned with, from the same commit."""
    location = Location(source)
    if name in _PICKLES and not location.has(name):  # the plan has a converted copy
        [path] = WeightFiles(location, name, pickles=True).open()
        return path
    location.fetch([name])
    return location.path / name
