"""Reading DFlash checkpoints, and the part of DSpark's and DFlash 2's that is the same."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from dist_specdec.checkpoint.matching import Rename
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import Manifest, row_parallel, vector
from dist_specdec.drafters.common import draft_heads
from dist_specdec.drafters.dflash.dialects import BlockConfig, BlockKeys, read_config
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.relatives import refuse_other_class
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common.manifests import layer_tensors
from dist_specdec.models.gemma4 import tensors as gemma4
from dist_specdec.models.llama import config as llama

log = logging.getLogger(__name__)

_SUGGESTED_CHAIN = 7  # unless the checkpoint suggests one


@dataclass(frozen=True)
class DFlashSettings:
    """What a block drafter needs besides its weights, the same for every layout."""

    mask_token: int
    first_row: int  # of the block, whose logits give the first draft
    causal: tuple[bool, ...]  # by layer: whether a row is blind to the rest of its block
    anchored: bool  # windows count back from a block's first row, not from each row
    embedding_scale: float
    output_multiplier: float
    target_ids: tuple[int, ...]  # of the head's output rows


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "dflash")
    return "dflash_config" in config or "DFlash" in str(config.get("architectures"))


def read(source: DraftSource) -> Draft[DFlashSettings]:
    raw = source.folder.json("config.json")
    with source.folder.named_in_errors():
        refuse_other_class(raw, "dflash")
        config = read_config(raw, BlockKeys)
    return block_draft(source, config, "dflash", {})


def block_draft(
    source: DraftSource,
    config: BlockConfig,
    method: str,
    more_tensors: Manifest,
    rename: Rename = lambda name: name,
) -> Draft[DFlashSettings]:
    """Check a block drafter against its target. It has DFlash's tensors, and `more_tensors`."""
    folder, target = source.folder, source.target
    keys, shape = config.keys, config.shape
    options = source.parse_options(draft_heads.HeadOptions)
    reads = keys.target_hidden_size or shape.hidden
    with folder.named_in_errors():
        configured = config.taps(target.shape)
        taps = draft_heads.choose_taps(options, configured, target.shape)
        if not taps:
            key = "target" if config.dialect == "DeepSpec" else "aux_hidden_state"
            raise CheckpointError(f"it lists no {key}_layer_ids; set draft option taps")
        keys.speculators_config.check_target(target.shape, reads, shape.vocab, taps)
    if configured and len(taps) != len(configured):
        raise ConfigError(f"this drafter reads {len(configured)} taps, not {list(taps)}")
    body = _tensors(shape, len(taps) * reads) | more_tensors
    head = draft_heads.match_head(folder, target, shape, body, keys.draft_vocab_size, rename)
    if head.borrows_embedding and keys.mask_token_id >= target.shape.vocab:
        log.warning(
            "The drafter's mask token %d was trimmed from the target's embedding, so zeros stand "
            "in for it. The output is the same, but fewer drafts may be accepted",
            keys.mask_token_id,
        )

    settings = DFlashSettings(
        mask_token=keys.mask_token_id,
        first_row=0 if keys.sample_from_anchor else 1,
        causal=tuple(config.causal(layer.window) for layer in shape.layers),
        anchored=config.dialect == "speculators",
        embedding_scale=options.embedding_scale or config.embedding_scale(target.shape),
        output_multiplier=keys.output_multiplier,
        target_ids=head.target_ids,
    )
    longest = min(keys.block_size - settings.first_row, MAX_CHAIN)
    suggests = keys.speculators_config.proposal_methods
    return Draft(
        method=method,
        checkpoint=head.checkpoint,
        settings=settings,
        quantize=options.quantizes,
        suggested_chain=min(
            keys.speculators_config.suggested_chain if suggests else _SUGGESTED_CHAIN, longest
        ),
        taps=taps,
        lookahead=1,
        longest_chain=longest,
        flat_cost=True,
        block=keys.block_size,
        wiring={
            "dialect": config.dialect,
            "taps": draft_heads.describe_taps(taps),
            "block": f"{keys.block_size} rows, mask token {settings.mask_token}, "
            f"drafts from row {settings.first_row}",
            **head.wiring,
            "embedding": f"{head.wiring['embedding']}, times {settings.embedding_scale:.4g}",
        },
        rewirings=draft_heads.tap_rewirings(taps, target.shape)
        | _other_scales(settings.embedding_scale, target.shape),
    )


def _other_scales(scale: float, target: ModelShape) -> draft_heads.Rewirings:
    """The usual embedding scales that differ from the one in use."""
    usual = draft_heads.scale_rewirings(scale, target) | draft_heads.scale_rewirings(1, target)
    return {
        name: options
        for name, options in usual.items()
        if not math.isclose(options["embedding_scale"], scale, rel_tol=0.01)
    }


def _tensors(shape: ModelShape, tap_width: int) -> Manifest:
    tensors = {"fc.weight": row_parallel(shape.hidden, tap_width)}
    tensors |= dict.fromkeys(("hidden_norm.weight", "norm.weight"), vector(shape.hidden))
    for index in range(len(shape.layers)):
        if shape.architecture == "gemma4":
            tensors |= layer_tensors(shape, index, gemma4.NORMS)
            tensors[f"layers.{index}.layer_scalar"] = vector(1)
        else:
            tensors |= layer_tensors(shape, index, llama.NORMS)
    return tensors


METHOD = Method(
    name="dflash",
    read=read,
    drafter="dist_specdec.drafters.dflash.drafter:DFlash",
    recognises=recognises,
)
