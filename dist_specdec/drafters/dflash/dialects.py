"""The configs of block drafters, in each trainer's layout: z-lab's, speculators' and DeepSpec's.

SpecForge writes z-lab's. DSpark and DFlash 2 have all of DFlash's keys, and add some.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dist_specdec.config.plan import FINAL
from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.common.draft_heads import SpeculatorsSection
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_features, section
from dist_specdec.models.gemma4 import config as gemma4
from dist_specdec.models.qwen3 import config as qwen3

Dialect = Literal["z-lab", "speculators", "DeepSpec"]
_BLOCK_SIZES: dict[Dialect, int] = {"z-lab": 16, "speculators": 8}  # DeepSpec has no default
_LayerOutput = Annotated[int, Field(ge=-1)]  # a target layer's index, or -1 for the embedding


class BlockKeys(BaseModel):
    """DFlash's config keys, wherever each layout nests them. Its successors subclass this."""

    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    is_causal: bool | None = None
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0
    # z-lab's and DeepSpec's
    target_layer_ids: list[_LayerOutput] | None = Field(None, min_length=1)
    num_target_layers: PositiveInt | None = None
    attention_mode: Literal["gqa", "mha"] = "gqa"  # SpecForge's; the head counts say the same
    # speculators'
    aux_hidden_state_layer_ids: list[int] = []
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False
    speculators_config: SpeculatorsSection = SpeculatorsSection()


KeysT = TypeVar("KeysT", bound=BlockKeys)


@dataclass(frozen=True)
class BlockConfig(Generic[KeysT]):
    """A block drafter's config.json as it was read, and what it implies beside a target."""

    dialect: Dialect
    keys: KeysT
    shape: ModelShape

    def causal(self, window: int | None) -> bool:
        """Whether the rows of a block, in a layer with this window, are blind to later ones."""
        if self.keys.is_causal is None:
            return bool(window) and not self.keys.sliding_window_non_causal
        return self.keys.is_causal

    def taps(self, target: ModelShape) -> list[int]:
        """The taps that it was trained on, in the order in which it reads them."""
        keys, layers, depth = self.keys, len(self.shape.layers), len(target.layers)
        if self.dialect == "speculators":
            return sorted(keys.aux_hidden_state_layer_ids)
        if keys.num_target_layers not in (None, depth):
            raise CheckpointError(
                f"this drafter was made for another target: one of {keys.num_target_layers} "
                f"layers, and this one has {depth}"
            )
        if self.dialect == "DeepSpec":
            return [output + 1 for output in keys.target_layer_ids or ()]
        outputs = keys.target_layer_ids or [depth // 2]
        if not keys.target_layer_ids and layers > 1:  # one for each layer, evenly spread
            outputs = [round(1 + index * (depth - 4) / (layers - 1)) for index in range(layers)]
        # z-lab reads them as transformers reports them, which is the last one normed.
        return [FINAL if output + 1 == depth else output + 1 for output in outputs]

    def embedding_scale(self, target: ModelShape) -> float:
        """The factor on the embedding's rows.

        Gemma's embedding module multiplies by the root of its width. z-lab's drafters call the
        target's module, and DeepSpec's have that of their own layers. speculators has a bare table.
        """
        module = target if self.dialect == "z-lab" else self.shape
        factor = math.sqrt(module.hidden) if module.architecture.startswith("gemma") else 1
        return self.keys.input_embedding_scale * factor


def dialect_of(raw: Mapping[str, Any]) -> Dialect:
    if "speculators_model_type" in raw:
        return "speculators"
    return "DeepSpec" if "DSparkModel" in str(raw.get("architectures")) else "z-lab"


def sets_any(raw: Mapping[str, Any], *keys: str) -> bool:
    """Whether a flat config sets one of these keys, at its top level or in `dflash_config`."""
    parts = (part for part in (raw, raw.get("dflash_config")) if isinstance(part, Mapping))
    return any(part.get(key) for part in parts for key in keys)


def read_config(raw: Mapping[str, Any], model: type[KeysT], **defaults: Any) -> BlockConfig[KeysT]:
    """Read a config whose keys `model` lists. An unknown one in `dflash_config` is refused."""
    dialect = dialect_of(raw)
    layers = section(raw, "transformer_layer_config") if dialect == "speculators" else dict(raw)
    nested = section(raw, "dflash_config")
    given = {k: v for part in (layers, raw, nested) for k, v in part.items() if v is not None}
    refuse_features(given, "fc_norm", "norm_before_fc")
    if unknown := sorted(set(nested) - set(model.model_fields)):
        raise CheckpointError(f"config key dflash_config.{unknown[0]} is not implemented")
    if dialect in _BLOCK_SIZES:
        given.setdefault("block_size", _BLOCK_SIZES[dialect])
    keys = parse_config(model, defaults | given)

    shape = _read_layers(layers, dialect)
    if keys.mask_token_id >= shape.vocab:
        raise CheckpointError(f"mask_token_id {keys.mask_token_id} is outside the vocabulary")
    windows = [layer.window for layer in shape.layers if layer.window]
    if windows and dialect == "DeepSpec":
        raise CheckpointError("sliding layers are not implemented in DeepSpec's layout")
    if any(window < keys.block_size for window in windows):
        raise CheckpointError("a sliding_window shorter than block_size is not implemented")
    if dialect == "speculators":  # its window leaves the anchor out of the count
        wider = (replace(each, window=each.window and each.window + 1) for each in shape.layers)
        shape = replace(shape, layers=tuple(wider))
    shape = replace(shape, tied_head=False, soft_cap=keys.final_logit_softcapping or None)
    return BlockConfig(dialect, keys, shape)


def _read_layers(layers: dict[str, Any], dialect: Dialect) -> ModelShape:
    """The shape of the layers, which are Qwen3's in all but DeepSpec's drafters for Gemma."""
    kind = layers.get("model_type", "qwen3")
    if dialect == "DeepSpec" and kind in gemma4.FAMILY.model_types:
        # Published ones have two stray keys beside the RoPE of each type of layer.
        ropes = {k: v for k, v in section(layers, "rope_parameters").items() if isinstance(v, dict)}
        return gemma4.read_plain_layers(layers | {"rope_parameters": ropes})
    if kind == "llama":  # speculators may describe Qwen3's layers with Llama's config class
        layers = {"head_dim": None} | layers
    elif kind != "qwen3":
        raise CheckpointError(f"a block drafter with {kind!r} layers is not implemented")
    return qwen3.read_shape(layers, default_theta=None)
