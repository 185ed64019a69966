"""Reading draft heads: small drafters, such as EAGLE-3, that read the target's hidden states.

A state that a head reads is a tap. A head may borrow the target's embedding and output head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, StrictInt

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.matching import Rename, match_tensors
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import FINAL, Checkpoint
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import (
    EMBEDDING,
    OUTPUT_HEAD,
    Manifest,
    StoredTensor,
    TensorSpec,
    column_parallel,
)
from dist_specdec.drafters.common.resizing import check_sizes
from dist_specdec.drafters.method import DraftOptions
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common.manifests import embedding
from dist_specdec.models.registry import FAMILIES

Rewirings = dict[str, dict[str, Any]]  # see `Draft.rewirings`
# What speculators 0.3.0's trainer writes as the target's class, whatever the target is.
_PLACEHOLDER_CLASS = "LlamaForCausalLM"
# What trainers save beside a head, and drafting does not need.
_TRAINING_TENSORS = (
    "t2d",
    "verifier_lm_head.weight",
    "verifier_norm.weight",
    "rotary_emb.inv_freq",
)


class HeadOptions(DraftOptions):
    """A draft head's options, which override what its checkpoint says.

    Tap k is the input of layer k, in every dialect.
    """

    taps: list[StrictInt] | None = Field(None, min_length=1)
    embedding_scale: PositiveFloat | None = None


class _Proposal(BaseModel):
    speculative_tokens: PositiveInt = 3


class _Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] | None = None


class SpeculatorsSection(BaseModel):
    """The `speculators_config` of a head saved by speculators. Other dialects have its defaults."""

    proposal_methods: list[_Proposal] = []
    verifier: _Verifier = _Verifier()

    @property
    def suggested_chain(self) -> int:
        return min(next(iter(self.proposal_methods), _Proposal()).speculative_tokens, MAX_CHAIN)

    def check_target(
        self, target: ModelShape, hidden: int, vocab: int, taps: Sequence[int]
    ) -> None:
        """Refuse a target that lacks the width, vocabulary or taps that the head expects."""
        another = (
            f"this head was made for another target ({self.verifier.name_or_path or 'unnamed'})"
        )
        check_sizes(target, hidden, vocab, another)
        kin = tuple(name.replace("_", "") for name in FAMILIES[target.architecture].model_types)
        for name in self.verifier.architectures or ():
            if name != _PLACEHOLDER_CLASS and not name.lower().startswith(kin):
                raise CheckpointError(
                    f"{another}: a {name}, and this target is {target.architecture}"
                )
        if not _exist(taps, target):
            raise CheckpointError(
                f"{another}: it taps {list(taps)}, and this one has {len(target.layers)} layers"
            )


def choose_taps(
    options: HeadOptions, configured: Sequence[int], target: ModelShape
) -> tuple[int, ...]:
    """The taps to read: those of the `taps` option, in its order, or else the config's."""
    check_taps(options.taps or [], target)
    return tuple(options.taps or configured)


def check_taps(taps: list[int], target: ModelShape) -> None:
    if not _exist(taps, target):
        raise ConfigError(
            f"taps run from 0 to {len(target.layers)}, or are -1 for the final state, not {taps}"
        )


def describe_taps(taps: Sequence[int]) -> str:
    layers = [tap for tap in taps if tap != FINAL]
    parts = [f"the inputs of target layers {layers}"] if layers else []
    if FINAL in taps:
        parts.append("the target's final state")
    return " and ".join(parts)


def tap_rewirings(taps: Sequence[int], target: ModelShape) -> Rewirings:
    """The taps shifted by a layer: trainers disagree on whether a number means input or output."""
    layers = [tap for tap in taps if tap != FINAL]
    found = {}
    for name, shift in (("taps one layer earlier", -1), ("taps one layer later", 1)):
        if layers and all(0 <= tap + shift <= len(target.layers) for tap in layers):
            found[name] = {"taps": [tap if tap == FINAL else tap + shift for tap in taps]}
    return found


def scale_rewirings(scale: float, target: ModelShape) -> Rewirings:
    """The other usual embedding scale. Gemma's is the root of its width; a head may have none."""
    if scale != 1:
        return {"embedding unscaled": {"embedding_scale": 1.0}}
    return {"embedding scaled as Gemma's": {"embedding_scale": round(target.hidden**0.5, 3)}}


@dataclass(frozen=True)
class MatchedHead:
    """A draft head whose tensors have been checked, with those it borrows from the target."""

    checkpoint: Checkpoint  # its shape has the target's vocabulary, whose ids it reads and gives
    target_ids: tuple[int, ...]  # the token that each of its output head's first rows stands for
    borrows_embedding: bool
    wiring: dict[str, str]  # its vocabulary, embedding and output head, in words


def match_head(
    folder: Folder,
    target: Checkpoint,
    shape: ModelShape,
    body: Manifest,
    draft_vocab: int | None,
    rename: Rename = lambda name: name,
) -> MatchedHead:
    """Require `body`, an embedding and an output head. The target lends those two, if it can.

    A head with a smaller `draft_vocab` needs a `d2t` tensor, which maps its ids to the target's.
    Its own tensors have the vocabulary that it was trained with, which a fine-tune may resize.
    """
    trained_vocab, vocab = shape.vocab, target.shape.vocab
    rows = draft_vocab or trained_vocab
    stored = folder.tensors()
    present = {rename(name) for name in stored}
    reduced = rows != trained_vocab
    if reduced and "d2t" not in present and not folder.random:
        raise folder.error(f"its vocabulary has {rows} of {trained_vocab} tokens, but no d2t map")
    borrowed = {EMBEDDING: target.tensors[EMBEDDING]} if shape.hidden == target.shape.hidden else {}
    if borrowed and not reduced:
        borrowed[OUTPUT_HEAD] = target.tensors.get(OUTPUT_HEAD, borrowed[EMBEDDING])
    borrowed = {name: tensor for name, tensor in borrowed.items() if name not in present}
    manifest = body | {
        EMBEDDING: embedding(vocab if EMBEDDING in borrowed else trained_vocab, shape.hidden),
        OUTPUT_HEAD: column_parallel(vocab if OUTPUT_HEAD in borrowed else rows, shape.hidden),
    }
    found = match_tensors(
        folder,
        borrowed | stored,
        manifest | ({"d2t": TensorSpec((rows,))} if "d2t" in present else {}),
        rename=lambda name: None if name.endswith(_TRAINING_TENSORS) else rename(name),
        integers=("d2t",),
    )
    d2t = found.pop("d2t", None)
    if OUTPUT_HEAD in borrowed and not d2t:  # so it can propose a fine-tune's new tokens too
        ids = np.arange(vocab)
    else:
        ids = _within(_target_ids(folder, d2t, rows, trained_vocab), vocab)
    wiring = {
        "vocabulary": f"{len(ids)} of {vocab} tokens, "
        + ("mapped by d2t" if d2t else "with the same ids"),
        "embedding": "the target's" if EMBEDDING in borrowed else "its own",
        "head": "the target's" if OUTPUT_HEAD in borrowed else "its own",
    }
    checkpoint = Checkpoint(replace(shape, vocab=vocab), found, manifest)
    return MatchedHead(checkpoint, tuple(ids.tolist()), EMBEDDING in borrowed, wiring)


def _target_ids(folder: Folder, d2t: StoredTensor | None, rows: int, vocab: int) -> np.ndarray:
    """The target's id for each row. Without a map, as with random weights, its first tokens."""
    ids = np.arange(rows)
    if d2t and d2t.file:
        ids += TensorFile(d2t.file).integers(d2t.name)  # d2t holds offsets, not ids
    if ids.min() < 0 or ids.max() >= vocab:
        raise folder.error(f"d2t maps draft tokens outside the target's {vocab} ids")
    return ids


def _within(ids: np.ndarray, vocab: int) -> np.ndarray:
    """An output head's ids, for a target that may have been trimmed to `vocab` tokens.

    Trainers sort their ids, so the rows of lost tokens are the last, and go unused. One that is
    not stands for the target's last token, which costs a rejection at worst.
    """
    used = np.flatnonzero(ids < vocab).max(initial=0) + 1
    return ids[:used].clip(max=vocab - 1)


def _exist(taps: Sequence[int], target: ModelShape) -> bool:
    return all(FINAL <= tap <= len(target.layers) for tap in taps)
