"""What a drafting method must tell the engine."""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint, Draft
from dist_specdec.config.validation import Settings, validate
from dist_specdec.errors import ConfigError

Keys = TypeVar("Keys", bound=BaseModel)


class DraftOptions(Settings):
    """The draft options that every method with weights takes. Subclasses add more."""

    # `auto` keeps a bf16 drafter's matrices in 8 bits, where the kernels can.
    quantize: Literal["auto", "none"] = "auto"

    @property
    def quantizes(self) -> bool:
        return self.quantize == "auto"


@dataclass(frozen=True)
class DraftSource:
    """What a method reads its drafter from."""

    folder: Folder  # the draft checkpoint's, or the target's if the method takes none
    target: Checkpoint
    options: Options
    draft_options: Mapping[str, Any]  # `draft_option`, less the keys for suffix matches

    def parse_options(self, model: type[Keys], **defaults: Any) -> Keys:
        """The draft options that `model` lists. A bad one is a `ConfigError` that names it."""
        return validate(model, {**defaults, **self.draft_options}, ConfigError, "draft option")


@dataclass(frozen=True)
class Method:
    """A way of drafting: how to read its checkpoints, and which class proposes tokens on a rank.

    Each folder of `drafters/` that runs on ranks has one, as `METHOD` in its `config.py`.
    """

    name: str  # the value of the `method` option
    read: Callable[[DraftSource], Draft]
    # What makes its `Drafter` from a `DrafterSetup`, as "module:name", so that planning does not
    # import torch.
    drafter: str
    # Whether a draft checkpoint is this method's, by its config and its tensors' names. A method
    # without this takes no draft checkpoint, and must be asked for by name.
    recognises: Callable[[Mapping[str, Any], Collection[str]], bool] | None = None
    # Its checkpoints are ordinary language models, so any such method can be told to run them.
    stands_alone: bool = False
    drafts_for_encoder_decoders: bool = False

    def drafter_factory(self) -> Any:
        """What `drafter` names. Only ranks call this."""
        return pkgutil.resolve_name(self.drafter)
