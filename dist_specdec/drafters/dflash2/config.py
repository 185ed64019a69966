"""Reading DFlash 2 checkpoints, in z-lab's layout and in speculators'."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field, PositiveInt

from dist_specdec.config.plan import Draft
from dist_specdec.config.tensors import Manifest, TensorSpec, replicated
from dist_specdec.drafters.dflash.config import DFlashSettings, block_draft
from dist_specdec.drafters.dflash.dialects import (
    BlockConfig,
    BlockKeys,
    dialect_of,
    read_config,
    sets_any,
)
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.relatives import refuse_other_class
from dist_specdec.errors import CheckpointError

CODEBOOKS = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"
_MOST_CANDIDATES = 64  # so that one GPU program holds all of a row's lists when it merges them
_SPECULATORS_DEFAULTS = {  # z-lab has none
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
    "sliding_window_non_causal": True,
}


@dataclass(frozen=True)
class DFlash2Settings(DFlashSettings):
    """A block drafter's settings, and how many of each row's best tokens the selector ranks."""

    candidates: int


class _Keys(BlockKeys):
    projector_type: Literal["dflash2"] = "dflash2"  # SpecForge's name for the method
    conv_kernel_size: PositiveInt
    conv_group_size: PositiveInt
    selector_rank: PositiveInt
    selector_top_k: int = Field(ge=1, le=_MOST_CANDIDATES)


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "dflash2")
    named = "DFlash2" in str(config.get("architectures"))
    return named or sets_any(config, "conv_kernel_size", "selector_rank")


def read(source: DraftSource) -> Draft[DFlash2Settings]:
    raw = source.folder.json("config.json")
    defaults = _SPECULATORS_DEFAULTS if dialect_of(raw) == "speculators" else {}
    with source.folder.named_in_errors():
        refuse_other_class(raw, "dflash")
        config = read_config(raw, _Keys, **defaults)
        _check_sizes(config)
    keys = config.keys
    draft: Draft = block_draft(source, config, "dflash2", _tensors(config), _rename)
    ids = draft.settings.target_ids
    if ids != tuple(range(len(ids))):
        raise source.folder.error("DFlash 2 proposes the target's own ids, but d2t maps them")
    selector = f"of rank {keys.selector_rank}, over each row's best {keys.selector_top_k} tokens"
    return replace(
        draft,
        settings=DFlash2Settings(**vars(draft.settings), candidates=keys.selector_top_k),
        wiring=draft.wiring | {"selector": selector},
    )


def _check_sizes(config: BlockConfig[_Keys]) -> None:
    keys, shape = config.keys, config.shape
    if shape.hidden % keys.conv_group_size:
        raise CheckpointError(
            f"conv_group_size {keys.conv_group_size} does not divide hidden_size {shape.hidden}"
        )
    if keys.draft_vocab_size not in (None, shape.vocab):
        raise CheckpointError(
            f"DFlash 2 needs all {shape.vocab} tokens, and draft_vocab_size is "
            f"{keys.draft_vocab_size}"
        )


def _rename(stored: str) -> str:
    """z-lab publishes the codebooks under bare names, and its model saves them with `.weight`."""
    bare = stored.removesuffix(".weight")
    return bare if bare in CODEBOOKS else stored


def _tensors(config: BlockConfig[_Keys]) -> Manifest:
    """The convolutions and the selector, which are whole on every rank."""
    keys, shape = config.keys, config.shape
    lags, hidden, rank = keys.conv_kernel_size, shape.hidden, keys.selector_rank
    groups = hidden // keys.conv_group_size
    tensors = dict.fromkeys(CODEBOOKS, TensorSpec((shape.vocab, rank), read_share=0))
    tensors["candidate_selector.hidden_projection.weight"] = replicated(rank, hidden)
    for index in range(len(shape.layers)):
        for module in f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv":
            tensors[f"{module}.base_kernel"] = TensorSpec((2, lags, hidden), fp32=True)
            tensors[f"{module}.kernel_projection.weight"] = replicated(2 * lags * groups, hidden)
    return tensors


METHOD = Method(
    name="dflash2",
    read=read,
    drafter="dist_specdec.drafters.dflash2.drafter:DFlash2",
    recognises=recognises,
)
