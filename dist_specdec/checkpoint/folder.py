"""A model's checkpoint: its config, and the tensors that its files' headers list."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from dist_specdec.checkpoint import mistral_layout
from dist_specdec.checkpoint.location import Location
from dist_specdec.checkpoint.quantization import formats
from dist_specdec.checkpoint.weight_files import MODEL, WeightFiles
from dist_specdec.config.tensors import StoredTensor


class Folder(Location):
    """A model in a local folder or a hub repository. Reading it downloads no safetensors.

    A `random` one has no weights: `match_tensors` makes up whatever its config implies.
    With `pickles`, one that has no safetensors is read through a converted copy.
    """

    def __init__(self, source: str, random: bool = False, pickles: bool = False) -> None:
        super().__init__(source)
        self.random = random
        self.pickles = pickles
        self.in_mistrals_layout = self.holds(mistral_layout.PARAMS) and not self.holds(
            "config.json"
        )

    def config(self) -> dict[str, Any]:
        """config.json, or what it would say of a checkpoint in Mistral's layout."""
        if not self.in_mistrals_layout:
            return self.json("config.json")
        params = self.json(mistral_layout.PARAMS)
        with self.named_in_errors():
            return mistral_layout.config(params)

    @cached_property
    def weights(self) -> WeightFiles:
        if self.in_mistrals_layout:
            return WeightFiles(self, f"{mistral_layout.WEIGHTS}.safetensors")
        name = self.json("config.json", required=False).get("transformers_weights") or MODEL
        if not isinstance(name, str) or "/" in name:
            raise self.error("transformers_weights must name a file beside config.json")
        return WeightFiles(self, name, self.pickles)

    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor by its stored name, from the files' headers.

        The parts of a quantized matrix come as one tensor, under the name it had when plain.
        Mistral's names are given as transformers'. Until the weights are downloaded, no tensor
        has a `file`.
        """
        declared = self.quantization()
        if self.random:
            return {}
        found: dict[str, StoredTensor] = {}
        files = self.weights.open()
        for path, file in files.items():
            for name, entry in file.entries.items():
                tensor = StoredTensor(
                    self.source, path, name, entry.shape, entry.dtype, stamp=file.stamp
                )
                key = mistral_layout.tensor_name(name) if self.in_mistrals_layout else name
                if key and found.setdefault(key, tensor) is not tensor:
                    raise self.error(f"tensor {name} is stored twice")
        with self.named_in_errors():
            formats.join_parts(found, declared, files)
        if self.weights.pending:
            return {name: replace(tensor, file=None) for name, tensor in found.items()}
        return found

    def quantization(self) -> formats.Declaration | None:
        """The quantization that the folder declares. One that is not implemented is refused."""
        raw = self.config()
        with self.named_in_errors():
            return formats.read_declaration(raw, lambda name: self.json(name, required=False))
