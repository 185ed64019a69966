"""What a family of models must tell the engine."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dist_specdec.checkpoint.matching import Rename
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import Manifest
from dist_specdec.models.common.mtp import MtpLayout


@dataclass(frozen=True)
class Family:
    """A kind of target model: how to read its checkpoints, and which class computes it.

    Each folder of `models/` has one, as `FAMILY` in its `config.py`.
    """

    model_types: tuple[str, ...]  # the values of `model_type` in its configs
    read_shape: Callable[[Mapping[str, Any]], ModelShape]  # from config.json
    manifest: Callable[[ModelShape], Manifest]  # every tensor that such a model has
    rename: Rename  # from the names in its files to the manifest's
    model: str  # its `Decoder`, as "module:Class", so that planning does not import torch
    needs_bos: bool = False  # a prompt starts with BOS even if the tokenizer adds none
    # Stand-ins for files that some of its checkpoints lack. The stop ids tell a base model.
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    chat_template: Callable[[ModelShape, frozenset[int]], str | None] | None = None
    mtp: MtpLayout | None = None  # where its checkpoints keep multi-token prediction modules
    # The modules that its files may hold although a model of this shape never runs them.
    unused_modules: Callable[[ModelShape], Iterable[str]] | None = None

    def renamer(self, shape: ModelShape) -> Rename:
        """`rename` for one model, which skips the tensors of its unused modules too."""
        if self.unused_modules is None:
            return self.rename
        unused = tuple(f"{module}." for module in self.unused_modules(shape))

        def rename(stored: str) -> str | None:
            name = self.rename(stored)
            return None if name is None or name.startswith(unused) else name

        return rename

    def model_class(self) -> Any:
        """The subclass of `Decoder` that `model` names. Only ranks call this."""
        return pkgutil.resolve_name(self.model)
