"""Finding a checkpoint's files, and checking its tensors without reading them."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from dist_specdec.checkpoint import mistral_layout, pickled
from dist_specdec.checkpoint.quantization import compressed_tensors, executorch
from dist_specdec.checkpoint.quantization.checks import FLOATS, refuse_foreign
from dist_specdec.checkpoint.tensor_file import TensorFile, same_values
from dist_specdec.config.plan import StoredTensor
from dist_specdec.errors import CheckpointError

Shapes = dict[str, tuple[int, ...]]
TENSOR_NAMES = "stored tensor names"  # a key of `Folder.signs`

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja"]
_SMALL_FILES += [mistral_layout.PARAMS]
_DTYPES = {"float32": "F32", "float16": "F16"}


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
        return CheckpointError(f"{self.source}: {problem}")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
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
        with naming(self):
            return mistral_layout.config(params)

    def signs(self) -> dict[str, Any]:
        """What a drafter is recognised by: config.json, and the tensors' names."""
        return self.config() | {TENSOR_NAMES: list(self.tensors())}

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
        with naming(self):
            return pickled.converted(self.path)

    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor by its stored name, from the files' headers.

        The parts of a quantized matrix come as one tensor, under the name it had when plain.
        Mistral's names are given as transformers'.
        """
        config = self.quantization()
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
        with naming(self):
            refuse_foreign(found)
            if config:
                compressed_tensors.join(found, config, opened)
            for file in opened.values():
                if "tensor_names" in file.metadata:
                    executorch.join(found, file.metadata)
        return found

    def quantization(self) -> compressed_tensors.Config | None:
        """What config.json says of it. A scheme that is not implemented is refused."""
        raw = self.config()
        with naming(self):
            return compressed_tensors.read_config(raw)

    def _open(self, folder: Path, name: str) -> TensorFile:
        file = folder / name
        if file.parent != folder or not os.path.isfile(file):
            raise self.error(f"{name} is missing; only safetensors weights are read")
        with naming(self):
            return TensorFile(file)

    def _download(self, patterns: list[str]) -> Path:
        from dist_specdec.checkpoint.hub import download  # slow to import

        return download(self.source, patterns)


@contextmanager
def naming(folder: Folder) -> Iterator[None]:
    """Say which checkpoint a config error is about."""
    try:
        yield
    except CheckpointError as error:
        raise folder.error(str(error)) from None


def match_tensors(
    folder: Folder,
    stored: Mapping[str, StoredTensor],
    expected: Shapes,
    rename: Callable[[str], str | None],
    integers: tuple[str, ...] = (),
) -> dict[str, StoredTensor]:
    """Require exactly the `expected` tensors. `rename` gives the project's name, None to skip."""
    found: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        if (name := rename(key)) is not None:
            twin = found.setdefault(name, tensor)
            if twin is not tensor and not same_values(twin, tensor):
                raise folder.error(
                    f"tensors {twin.name} and {tensor.name} differ, but must be tied"
                )
    if folder.random:
        found = _stand_ins(folder, expected, rename, integers) | found
    if missing := [name for name in expected if name not in found]:
        raise folder.error(f"missing tensor {_some(missing)}")
    if extra := [tensor.name for name, tensor in found.items() if name not in expected]:
        raise folder.error(f"unexpected tensor {_some(extra)}, which config.json does not describe")
    for name, tensor in found.items():
        if tensor.shape != expected[name]:
            raise folder.error(
                f"tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(expected[name])}"
            )
        allowed = ("I32", "I64") if name in integers else FLOATS
        if tensor.dtype not in allowed and not tensor.quantization:
            raise folder.error(f"tensor {tensor.name} is {tensor.dtype}, not {'/'.join(allowed)}")
    return found


def _stand_ins(
    folder: Folder, expected: Shapes, rename: Callable[[str], str | None], integers: tuple[str, ...]
) -> dict[str, StoredTensor]:
    """Named as transformers would store them, since that is what a quantization config matches."""
    raw, config = folder.config(), folder.quantization()
    dtype = _DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), "BF16")
    prefix = "model.language_model." if "text_config" in raw else "model."
    made = {}
    for name, shape in expected.items():
        nested = name != "lm_head.weight" and rename(prefix + name) == name
        kind = "I64" if name in integers else dtype
        made[name] = StoredTensor(folder.source, None, prefix * nested + name, shape, kind)
        if config:
            with naming(folder):
                made[name] = compressed_tensors.as_configured(made[name], config)
    return made


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
