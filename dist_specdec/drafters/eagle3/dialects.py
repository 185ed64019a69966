"""An EAGLE-3 config.json in the speculators, SafeAILab, SpecForge or NVIDIA dialect."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from dist_specdec.config.plan import FINAL
from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.common.draft_heads import SpeculatorsSection
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import parse_config, refuse_features, section
from dist_specdec.models.deepseek import config as deepseek
from dist_specdec.models.llama import config as llama
from dist_specdec.models.qwen3 import config as qwen3

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYER = "transformer_layer_config"
_LAYER_KINDS = ("llama", "llama4_text", "qwen3")  # as `model_type` names them
_SOLE_LAYER_NORM = "midlayer.hidden_norm.weight"  # several layers would be numbered
_FLAT_THETA = 10_000.0  # what SafeAILab's trainer uses when the config has none


class Flags(BaseModel):
    """A head's config keys besides its layers', from the top level or `eagle_config`."""

    speculators_config: SpeculatorsSection = SpeculatorsSection()
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    bias: bool = False  # of `fc`
    eh_proj_before_attn: bool = False
    eh_proj_bias: bool = False
    next_layer_regular: bool = True
    norm_before_residual: bool = False
    norm_output: bool = False
    return_hidden_post_norm: bool = False
    # Any other value would change the arithmetic.
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    parallel_draft_step: Literal[1] = 1
    logit_scale: Literal[1] = 1


def flat_dialect(raw: Mapping[str, Any]) -> str | None:
    """Who wrote a config that has its sizes at the top level, if it shows that it is a head's."""
    names = str(raw.get("architectures")).lower()
    nested = raw.get("eagle_config")
    if isinstance(nested, dict) and set(nested) - {_TAPS, "use_aux_hidden_state"}:
        return "NVIDIA"
    if "llamaforcausallmeagle3" in names:
        return "SpecForge"
    if nested:
        return "NVIDIA"
    return "SafeAILab" if "eagle3" in names or raw.get("draft_vocab_size") else None


def _without_inherited(
    raw: Mapping[str, Any], names: Collection[str], depth: int
) -> dict[str, Any]:
    """A flat config, less what only describes the target, which has `depth` layers.

    Such a config is often an edited copy of the target's. SafeAILab's and SpecForge's trainers
    build one Llama layer, whatever it still says of the number and kind of layers.
    """
    config = dict(raw)
    count = config.get("num_hidden_layers")
    as_deep_as_target = type(count) is int and count >= depth
    stores_second_layer = any(name.startswith(("layers.1.", "midlayer.1.")) for name in names)
    if _SOLE_LAYER_NORM in names or (as_deep_as_target and not stores_second_layer):
        config["num_hidden_layers"] = 1
    kinds = config.get("layer_types")
    if config.get("num_hidden_layers") == 1 and isinstance(kinds, list) and len(kinds) > 1:
        del config["layer_types"]
    if "Llama" in str(config.get("architectures")) and config.get("model_type") not in _LAYER_KINDS:
        config["model_type"] = None  # so the tensors decide
    return config


class Eagle3Config:
    """An EAGLE-3 head's config, in whichever dialect it was written.

    `names` are those of the stored tensors, which settle what a config leaves open. `depth` is
    the target's number of layers.
    """

    def __init__(self, raw: Mapping[str, Any], names: Collection[str], depth: int) -> None:
        self._depth = depth
        self.flat = "speculators_model_type" not in raw
        self.dialect = (flat_dialect(raw) or "SafeAILab") if self.flat else "speculators"
        self._nested_taps = raw.get(_TAPS) is None
        merged = {**section(raw, "eagle_config"), **{k: v for k, v in raw.items() if v is not None}}
        refuse_features(merged, "use_mtp_layernorm", "parallel_drafting", "use_aux_norm")
        self.flags = parse_config(Flags, merged)
        layer = _without_inherited(raw, names, depth) if self.flat else dict(section(raw, _LAYER))
        self.attention_bias = bool(layer.pop("attention_bias", False))
        self.mlp_bias = bool(layer.pop("mlp_bias", False))
        ropes = (layer, section(layer, "rope_parameters"), section(layer, "rope_scaling"))
        self.assumes_theta = self.flat and not any(each.get("rope_theta") for each in ropes)
        self.shape = replace(self._read_shape(layer, names), tied_head=False)  # `lm_head` decides

    def _read_shape(self, layer: dict[str, Any], names: Collection[str]) -> ModelShape:
        theta = _FLAT_THETA if self.flat else None
        if layer.get("kv_lora_rank"):  # its MLPs are dense, whatever it says of experts
            refuse_features(layer, "index_topk")
            return deepseek.read_layers(layer, theta)
        normed = any(name.endswith("q_norm.weight") for name in names)
        kind = layer.get("model_type") or ("qwen3" if normed else "llama")
        if kind not in _LAYER_KINDS:
            raise CheckpointError(f"a head with {kind!r} layers is not implemented")
        # A flat config may inherit its model_type from the target, and have Llama layers even so.
        if kind == "qwen3" and (normed or not (self.flat and names)):
            return qwen3.read_shape(layer, theta)
        if kind == "llama4_text":
            layer["intermediate_size"] = layer.get("intermediate_size_mlp")
        count = layer.get("num_hidden_layers")
        if layer.get("use_sliding_window") and layer.get("sliding_window") and type(count) is int:
            layer["layer_types"] = layer.get("layer_types") or ["sliding_attention"] * count
        return llama.read_layers(layer, theta)

    @property
    def fused_layers(self) -> int:
        """How many of the first layers attend over the embedding beside the state."""
        if self.flags.eh_proj_before_attn:
            return 0
        return 1 if self.flags.next_layer_regular else len(self.shape.layers)

    def taps(self) -> tuple[list[int], str]:
        """The taps, as inputs of the target's layers, and where they came from."""
        depth = self._depth
        if not self.flags.use_aux_hidden_state:
            return [FINAL], "use_aux_hidden_state is false"
        if not (ids := self.flags.eagle_aux_hidden_state_layer_ids):
            return sorted([2, depth // 2, depth - 3]), "the default"
        layers, final = sorted(each for each in ids if each != FINAL), [FINAL] * ids.count(FINAL)
        # SpecForge and NVIDIA number layers' outputs. Ids that reach the depth cannot be such.
        if self.flat and self._nested_taps and all(0 <= layer < depth for layer in layers):
            shifted = [layer + 1 for layer in layers]
            return shifted + final, f"the config's {ids}, read as outputs"
        return layers + final, "from the config"
