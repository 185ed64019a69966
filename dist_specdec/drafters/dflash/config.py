"""Reading DFlash checkpoints, in z-lab's layout and in speculators'."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import FINAL, Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import (
    Manifest,
    row_parallel,
    vector,
)
from dist_specdec.drafters.common import draft_heads
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.drafters.relatives import refuse_other_class
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common.config import parse_config, refuse_features, section
from dist_specdec.models.common.manifests import layer_tensors
from dist_specdec.models.llama import config as llama
from dist_specdec.models.qwen3 import config as qwen3

log = logging.getLogger(__name__)

_SUGGESTED_CHAIN = 7  # unless the checkpoint suggests one
_BLOCK_SIZES = {"z-lab": 16, "speculators": 8}  # each trainer's default


@dataclass(frozen=True)
class DFlashSettings:
    """What the DFlash drafter needs besides its weights, the same for both layouts."""

    mask_token: int
    first_row: int  # of the block, whose logits give the first draft
    causal: tuple[bool, ...]  # by layer: whether a row is blind to the rest of its block
    anchored: bool  # windows count back from a block's first row, not from each row
    embedding_scale: float
    output_multiplier: float
    target_ids: tuple[int, ...]  # of the head's output rows


class _Config(BaseModel):
    """The keys of both layouts, wherever each nests them."""

    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    is_causal: bool | None = None
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0
    # z-lab's
    target_layer_ids: list[int] | None = Field(None, min_length=1)
    num_target_layers: PositiveInt | None = None
    # speculators'
    aux_hidden_state_layer_ids: list[int] = []
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False
    speculators_config: draft_heads.SpeculatorsSection = draft_heads.SpeculatorsSection()

    def causal(self, window: int | None) -> bool:
        """Whether the rows of a block, in a layer with this window, are blind to later ones."""
        if self.is_causal is None:
            return bool(window) and not self.sliding_window_non_causal
        return self.is_causal


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "dflash")
    return "dflash_config" in config or "DFlash" in str(config.get("architectures"))


def read(source: DraftSource) -> Draft[DFlashSettings]:
    folder, target = source.folder, source.target
    options = source.parse_options(draft_heads.HeadOptions)
    raw = folder.json("config.json")
    dialect = "speculators" if "speculators_model_type" in raw else "z-lab"
    with folder.named_in_errors():
        refuse_other_class(raw, "dflash")
        config, shape = _read_config(raw, dialect)
        configured = sorted(config.aux_hidden_state_layer_ids)
        if dialect == "z-lab":
            configured = _z_lab_taps(config, len(shape.layers), len(target.shape.layers))
        taps = draft_heads.choose_taps(options, configured, target.shape)
        if not taps:
            raise CheckpointError("it lists no aux_hidden_state_layer_ids; set draft option taps")
        reads = config.target_hidden_size or shape.hidden
        config.speculators_config.check_target(target.shape, reads, shape.vocab, taps)
    if configured and len(taps) != len(configured):
        raise ConfigError(f"this drafter reads {len(configured)} taps, not {list(taps)}")
    body = _tensors(shape, len(taps) * reads)
    head = draft_heads.match_head(folder, target, shape, body, config.draft_vocab_size)
    if head.borrows_embedding and config.mask_token_id >= target.shape.vocab:
        log.warning(
            "DFlash's mask token %d was trimmed from the target's embedding, so zeros stand in "
            "for it. The output is the same, but fewer drafts may be accepted",
            config.mask_token_id,
        )

    settings = DFlashSettings(
        mask_token=config.mask_token_id,
        first_row=0 if config.sample_from_anchor else 1,
        causal=tuple(config.causal(layer.window) for layer in shape.layers),
        anchored=dialect == "speculators",
        embedding_scale=options.embedding_scale or _embedding_scale(config, dialect, target.shape),
        output_multiplier=config.output_multiplier,
        target_ids=head.target_ids,
    )
    longest = min(config.block_size - settings.first_row, MAX_CHAIN)
    suggests = config.speculators_config.proposal_methods
    return Draft(
        method="dflash",
        checkpoint=head.checkpoint,
        settings=settings,
        quantize=options.quantizes,
        suggested_chain=min(
            config.speculators_config.suggested_chain if suggests else _SUGGESTED_CHAIN, longest
        ),
        taps=taps,
        lookahead=1,
        longest_chain=longest,
        flat_cost=True,
        block=config.block_size,
        wiring={
            "dialect": dialect,
            "taps": draft_heads.describe_taps(taps),
            "block": f"{config.block_size} rows, mask token {settings.mask_token}, "
            f"drafts from row {settings.first_row}",
            **head.wiring,
            "embedding": f"{head.wiring['embedding']}, times {settings.embedding_scale:.4g}",
        },
        rewirings=draft_heads.tap_rewirings(taps, target.shape)
        | _other_scales(settings.embedding_scale, target.shape),
    )


def _read_config(raw: Mapping[str, Any], dialect: str) -> tuple[_Config, ModelShape]:
    layers = dict(raw) if dialect == "z-lab" else section(raw, "transformer_layer_config")
    nested = section(raw, "dflash_config")
    given = {k: v for part in (layers, raw, nested) for k, v in part.items() if v is not None}
    refuse_features(given, "fc_norm", "norm_before_fc")
    if unknown := sorted(set(nested) - set(_Config.model_fields)):
        raise CheckpointError(f"config key dflash_config.{unknown[0]} is not implemented")
    given.setdefault("block_size", _BLOCK_SIZES[dialect])
    config = parse_config(_Config, given)

    # The layers are always Qwen3's. speculators may describe them with Llama's config class.
    if (kind := layers.get("model_type", "qwen3")) not in ("qwen3", "llama"):
        raise CheckpointError(f"a DFlash drafter with {kind!r} layers is not implemented")
    if kind == "llama":
        layers = {"head_dim": None} | layers
    shape = qwen3.read_shape(layers, default_theta=None)
    if config.mask_token_id >= shape.vocab:
        raise CheckpointError(f"mask_token_id {config.mask_token_id} is outside the vocabulary")
    if any(layer.window and layer.window < config.block_size for layer in shape.layers):
        raise CheckpointError("a sliding_window shorter than block_size is not implemented")
    if dialect == "speculators":  # its window leaves the anchor out of the count
        wider = (replace(each, window=each.window and each.window + 1) for each in shape.layers)
        shape = replace(shape, layers=tuple(wider))
    return config, replace(shape, tied_head=False, soft_cap=config.final_logit_softcapping or None)


def _z_lab_taps(config: _Config, layers: int, depth: int) -> list[int]:
    """The taps of a z-lab drafter with `layers` layers, in a target with `depth`.

    Its ids name layer outputs as transformers reports them, which is the last one normed.
    """
    if config.num_target_layers not in (None, depth):
        raise CheckpointError(
            f"this drafter was made for another target: one of {config.num_target_layers} layers, "
            f"and this one has {depth}"
        )
    ids = config.target_layer_ids or [depth // 2]
    if not config.target_layer_ids and layers > 1:  # one for each layer, evenly spread
        ids = [round(1 + index * (depth - 4) / (layers - 1)) for index in range(layers)]
    return [FINAL if each + 1 == depth else each + 1 for each in ids]


def _embedding_scale(config: _Config, dialect: str, target: ModelShape) -> float:
    """The factor on the embedding's rows.

    z-lab's drafters call the target's embedding module, and Gemma's multiplies by the root of its
    width. speculators trains on a bare copy of the table.
    """
    if dialect == "z-lab" and target.architecture.startswith("gemma"):
        return config.input_embedding_scale * math.sqrt(target.hidden)
    return config.input_embedding_scale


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
        tensors |= layer_tensors(shape, index, llama.NORMS)
    return tensors


METHOD = Method(
    name="dflash",
    read=read,
    drafter="dist_specdec.drafters.dflash.drafter:DFlash",
    recognises=recognises,
)
