"""What the drafters that read the target's states have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, StrictInt

from dist_specdec.checkpoint.folder import Folder, Shapes, match_tensors
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import FINAL, Checkpoint, StoredTensor
from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.model.config import DraftSettings
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.reading import FAMILIES

Rewirings = dict[str, dict[str, Any]]
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class HeadSettings(DraftSettings):
    """Overrides of what the checkpoint says. Tap k is the input of layer k, in every dialect."""

    taps: list[StrictInt] | None = Field(None, min_length=1)
    embedding_scale: PositiveFloat | None = None


class _Proposal(BaseModel):
    speculative_tokens: PositiveInt = 3


class _Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] | None = None


class SpeculatorsSection(BaseModel):
    """The `speculators_config` key. Other dialects have its defaults."""

    proposal_methods: list[_Proposal] = []
    verifier: _Verifier = _Verifier()

    @property
    def suggested_chain(self) -> int:
        return min(next(iter(self.proposal_methods), _Proposal()).speculative_tokens, MAX_CHAIN)

    def check_target(
        self, target: ModelShape, hidden: int, vocab: int, taps: Sequence[int]
    ) -> None:
        """The other arguments are what the head expects of its target."""
        another = (
            f"this head was made for another target ({self.verifier.name_or_path or 'unnamed'})"
        )
        if (hidden, vocab) != (target.hidden, target.vocab):
            raise CheckpointError(
                f"{another}: it expects hidden size {hidden} and vocabulary {vocab}, "
                f"and this target has {target.hidden} and {target.vocab}"
            )
        family = FAMILIES[target.architecture]
        kin = tuple(key.replace("_", "") for key, own in FAMILIES.items() if own is family)
        for name in self.verifier.architectures or ():
            if not name.lower().startswith(kin):
                raise CheckpointError(
                    f"{another}: a {name}, and this target is {target.architecture}"
                )
        if not _exist(taps, target):
            raise CheckpointError(
                f"{another}: it taps {list(taps)}, and this one has {len(target.layers)} layers"
            )


def choose_taps(
    settings: HeadSettings, configured: Sequence[int], target: ModelShape
) -> tuple[int, ...]:
    """The `taps` option, in the order given, or else those of the config."""
    check_taps(settings.taps or [], target)
    return tuple(settings.taps or configured)


def check_taps(taps: list[int], target: ModelShape) -> None:
    if not _exist(taps, target):
        raise ConfigError(
            f"taps run from 0 to {len(target.layers)}, or are -1 for the final state, not {taps}"
        )


def describe_taps(taps: Sequence[int]) -> str:
    layers = [tap for tap in taps if tap != FINAL]
    parts = [f"the inputs of target layers {layers}"] * bool(layers)
    return " and ".join(parts + ["the target's final state"] * (FINAL in taps))


def tap_rewirings(taps: Sequence[int], target: ModelShape) -> Rewirings:
    """Trainers disagree on whether a layer's number means its input or its output."""
    layers, found = [tap for tap in taps if tap != FINAL], {}
    for name, shift in (("taps one layer earlier", -1), ("taps one layer later", 1)):
        if layers and all(0 <= tap + shift <= len(target.layers) for tap in layers):
            found[name] = {"taps": [tap if tap == FINAL else tap + shift for tap in taps]}
    return found


def scale_rewirings(scale: float, target: ModelShape) -> Rewirings:
    """Gemma multiplies its embedding by the root of its width; a head may or may not."""
    if scale != 1:
        return {"embedding unscaled": {"embedding_scale": 1.0}}
    return {"embedding scaled as Gemma's": {"embedding_scale": round(target.hidden**0.5, 3)}}


@dataclass(frozen=True)
class HeadTensors:
    tensors: dict[str, StoredTensor]
    target_ids: tuple[int, ...]  # of the head's output rows
    wiring: dict[str, str]  # its vocabulary, embedding and head


def match_head(
    folder: Folder,
    target: Checkpoint,
    body: Shapes,
    hidden: int,
    rows: int | None,
    rename: Callable[[str], str | None] = lambda name: name,
) -> HeadTensors:
    """Require `body`, an embedding and a head of `rows`. The target lends those two, if it can."""
    vocab, stored = target.shape.vocab, folder.tensors()
    rows, own = rows or vocab, {rename(name) for name in stored}
    if rows != vocab and "d2t" not in own and not folder.random:
        raise folder.error(f"its vocabulary has {rows} of {vocab} tokens, but no d2t map")
    lent = {_EMBEDDING: target.tensors[_EMBEDDING]} if hidden == target.shape.hidden else {}
    if lent and rows == vocab:
        lent[_HEAD] = target.tensors.get(_HEAD, lent[_EMBEDDING])
    lent = {name: tensor for name, tensor in lent.items() if name not in own}
    expected = body | {_EMBEDDING: (vocab, hidden), _HEAD: (rows, hidden)}
    found = match_tensors(
        folder,
        lent | stored,
        expected | ({"d2t": (rows,)} if "d2t" in own else {}),
        rename=lambda name: None if (new := rename(name)) == "t2d" else new,
        integers=("d2t",),
    )
    d2t = found.pop("d2t", None)
    wiring = {
        "vocabulary": f"{rows} of {vocab} tokens, "
        + ("mapped by d2t" if d2t else "with the same ids"),
        "embedding": "the target's" if _EMBEDDING in lent else "its own",
        "head": "the target's" if _HEAD in lent else "its own",
    }
    return HeadTensors(found, _target_ids(folder, d2t, rows, vocab), wiring)


def _target_ids(folder: Folder, d2t: StoredTensor | None, rows: int, vocab: int) -> tuple[int, ...]:
    """Without a map, as with random weights, the head has the target's first tokens."""
    ids = np.arange(rows)
    if d2t and d2t.file:
        ids += TensorFile(d2t.file).integers(d2t.name)  # d2t holds offsets, not ids
    if ids.min() < 0 or ids.max() >= vocab:
        raise folder.error(f"d2t maps draft tokens outside the target's {vocab} ids")
    return tuple(ids.tolist())


def _exist(taps: Sequence[int], target: ModelShape) -> bool:
    return all(FINAL <= tap <= len(target.layers) for tap in taps)
