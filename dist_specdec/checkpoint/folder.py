"""A checkpoint's folder: its config, and the tensors that its files' headers list."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from dist_specdec.checkpoint import mistral_layout, pickled
from dist_specdec.checkpoint.quantization import formats
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja"]
_SMALL_FILES += [mistral_layout.PARAMS, *formats.SETTINGS_FILES]


class Folder:
    """A local folder, or a hub repository whose weights are fetched only when asked for.

    A `random` one has no weights: `match_tensors` makes up whatever its config implies.
    With `pickles`, one that has no safetensors is read through a converted copy.
    """

    def __init__(self, source: str, random: bool = False, pickles: bool = False) -> None:
        self.random, self._pickles = random, pickles
        local = Path(os.path.expanduser(source))
        self._on_hub = not os.path.isdir(local)
        if self._on_hub and (os.path.exists(local) or not _HUB_ID.fullmatch(source)):
            raise CheckpointError(f"{source} is neither a checkpoint folder nor a hub id")
        self.source = source if self._on_hub else str(local.absolute())
        self.path = self._download(_SMALL_FILES) if self._on_hub else local.absolute()
        has = [os.path.exists(self.path / name) for name in ("config.json", mistral_layout.PARAMS)]
        self._mistral = has == [False, True]
        self._stem = mistral_layout.WEIGHTS if self._mistral else "model"
        self._index = f"{self._stem}.safetensors.index.json"

    def error(self, problem: str) -> CheckpointError:
        """An error to raise about this checkpoint."""
        return CheckpointError(f"{self.source}: {problem}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Make any `CheckpointError` raised inside say which checkpoint it is about."""
        try:
            yield
        except CheckpointError as error:
            raise self.error(str(error).removeprefix(f"{self.source}: ")) from None

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        """The object in one of the folder's JSON files; empty if an optional file is absent."""
        try:
            value = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            if required:
                raise self.error(f"{name} is missing") from None
            return {}
        except (OSError, ValueError) as error:
            raise self.error(f"cannot read {name}: {error}") from None
        if not isinstance(value, dict):
            raise self.error(f"{name} must hold a JSON object")
        return value

    def config(self) -> dict[str, Any]:
        """config.json, or what it would say of a checkpoint in Mistral's layout."""
        if not self._mistral:
            return self.json("config.json")
        params = self.json(mistral_layout.PARAMS)
        with self.named_in_errors():
            return mistral_layout.config(params)

    @cached_property
    def weights_path(self) -> Path:
        """The folder of the safetensors files."""
        patterns = [f"{self._stem}*.safetensors", self._index]
        if self._on_hub:
            self.path = self._download(_SMALL_FILES + patterns)
        if not self._pickles or any(file for each in patterns for file in self.path.glob(each)):
            return self.path
        if self._on_hub:
            self.path = self._download(_SMALL_FILES + pickled.PATTERNS)
        with self.named_in_errors():
            return pickled.converted(self.path)

    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor by its stored name, from the files' headers.

        The parts of a quantized matrix come as one tensor, under the name it had when plain.
        Mistral's names are given as transformers'.
        """
        declared = self.quantization()
        if self.random:
            return {}
        folder = self.weights_path  # which fetches the index too
        files = self.json(self._index, required=False).get("weight_map", {})
        if not (isinstance(files, dict) and all(isinstance(each, str) for each in files.values())):
            raise self.error(
                f"{self._index} must have a weight_map from tensor names to file names"
            )
        names = sorted(set(files.values())) or [f"{self._stem}.safetensors"]
        found: dict[str, StoredTensor] = {}
        opened = {folder / name: self._open(folder, name) for name in names}
        for path, file in opened.items():
            for name, entry in file.entries.items():
                tensor = StoredTensor(self.source, path, name, entry.shape, entry.dtype)
                key = mistral_layout.tensor_name(tensor.name) if self._mistral else tensor.name
                if key and found.setdefault(key, tensor) is not tensor:
                    raise self.error(f"tensor {tensor.name} is stored twice")
        with self.named_in_errors():
            formats.join_parts(found, declared, opened)
        return found

    def quantization(self) -> formats.Declaration | None:
        """The quantization that the folder declares. One that is not implemented is refused."""
        raw = self.config()
        with self.named_in_errors():
            return formats.read_declaration(raw, lambda name: self.json(name, required=False))

    def _open(self, folder: Path, name: str) -> TensorFile:
        file = folder / name
        if file.parent != folder or not os.path.isfile(file):
            raise self.error(f"{name} is missing; only safetensors weights are read")
        with self.named_in_errors():
            return TensorFile(file)

    def _download(self, patterns: list[str]) -> Path:
        from dist_specdec.checkpoint.hub import download  # slow to import

        return download(self.source, patterns)
