"""Gemma 4 checkpoints: the text stack, alone or inside a multimodal model.

The 12B, `gemma4_unified`, has the arithmetic of the 31B, with other defaults and media tensors. The
26B adds experts. E2B and E4B add per-layer embeddings, and layers that share earlier ones' KV.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from dist_specdec.config.shapes import AttentionShape, ExpertsShape, ModelShape, PerLayerShape
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common import multimodal
from dist_specdec.models.common.config import (
    ActivationName,
    DecoderConfig,
    activation,
    parse_config,
    refuse_features,
    section,
)
from dist_specdec.models.common.rope import read_rope, stretched_positions
from dist_specdec.models.family import Family
from dist_specdec.models.gemma4 import tensors

_END_OF_TURN = 106
# ExecuTorch's export leaves out the chat template, and generation_config.json too.
_CHAT = """
{%- set names = {'system': 'system', 'user': 'user', 'assistant': 'model', 'model': 'model'} %}
{%- set thought = '<|think|>\\n' if enable_thinking else '' %}
{%- if thought and messages[0].role != 'system' %}
    {{- '<|turn>system\\n' ~ thought ~ '<turn|>\\n' }}
{%- endif %}
{%- for turn in messages %}
    {%- if tools or turn.tool_calls or turn.role not in names or turn.content is not string %}
        {{- raise_exception('the built-in Gemma 4 format takes only text from system, user and '
            'assistant; for more, add chat_template.jinja to the checkpoint') }}
    {%- endif %}
    {%- set opening = thought if loop.first and turn.role == 'system' else '' %}
    {{- '<|turn>' ~ names[turn.role] ~ '\\n' ~ opening ~ turn.content.strip() ~ '<turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn>model\\n' ~ ('' if thought else no_thought) }}
{%- endif %}"""
_EMPTY_THOUGHT = "<|channel>thought\\n<channel|>"
MODEL = "dist_specdec.models.gemma4.model:Gemma4"
_DEFAULTS = {  # transformers'
    "vocab_size": 262_144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
_PER_LAYER_WIDTH = 256
_UNIFIED = ("gemma4_unified", "gemma4_unified_text")
_DEFAULT_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
LayerType = Literal["sliding_attention", "full_attention"]


class _Heads(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class _Config(DecoderConfig):
    head_dim: PositiveInt
    num_key_value_heads: PositiveInt
    layer_types: list[LayerType] | None = None
    sliding_window: PositiveInt
    rope_parameters: dict[str, dict[str, Any]] | None = None
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    final_logit_softcapping: PositiveFloat | None = None
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    # The full layers' heads, in either of two spellings.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, dict[str, Any]] | None = None

    def kinds(self) -> list[LayerType]:
        """Each layer's type. The last one is always full."""
        count = self.num_hidden_layers
        kinds = self.layer_types or [*alternating(count - 1, period=6), "full_attention"]
        if len(kinds) != count or kinds[-1] != "full_attention":
            raise CheckpointError(
                f"layer_types must list {count} layers and end with full_attention"
            )
        return kinds

    def rope(self, kind: LayerType) -> dict[str, Any]:
        """The RoPE keys of one type of layer. transformers ignores a `truncate` among them."""
        ropes = _DEFAULT_ROPES if self.rope_parameters is None else self.rope_parameters
        return {**ropes.get(kind, {}), "truncate": True}


class _Additions(BaseModel):
    """The keys for what the 26B, E2B and E4B have and the 31B lacks."""

    enable_moe_block: bool | None = False
    num_kv_shared_layers: NonNegativeInt | None = 0
    use_double_wide_mlp: bool | None = False
    # transformers takes a config with neither key to have per-layer embeddings, but never writes
    # one. Here it has none, which is what the short configs for random weights mean.
    vocab_size_per_layer_input: NonNegativeInt | None = None
    hidden_size_per_layer_input: NonNegativeInt | None = _PER_LAYER_WIDTH

    def per_layer(self, vocab: int) -> PerLayerShape | None:
        rows, width = self.vocab_size_per_layer_input, self.hidden_size_per_layer_input
        if not width or not (rows or "hidden_size_per_layer_input" in self.model_fields_set):
            return None
        if rows is None:
            rows = _DEFAULTS["vocab_size"]
        if rows < vocab:
            raise CheckpointError(
                f"vocab_size_per_layer_input is {rows}, which leaves some of the {vocab} tokens "
                "without per-layer embeddings"
            )
        return PerLayerShape(rows, width)


class _Experts(BaseModel):
    num_experts: PositiveInt
    top_k_experts: PositiveInt
    moe_intermediate_size: PositiveInt


def alternating(count: int, period: int) -> list[LayerType]:
    """The types of `count` layers, of which the last in each period is full and the rest slide."""
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(count)]


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    """The shape of a whole language model, of any of Gemma 4's sizes."""
    text = section(raw, "text_config") or raw
    if raw.get("model_type") in _UNIFIED:  # its class has neither
        refuse_features(text, "enable_moe_block", "hidden_size_per_layer_input")
        text = {**text, "hidden_size_per_layer_input": 0}
    shape = _read_layers(raw)
    additions = parse_config(_Additions, text)
    return replace(
        shape,
        layers=_sharing_kv(shape.layers, additions.num_kv_shared_layers or 0),
        experts=(_read_experts(text),) * len(shape.layers) if additions.enable_moe_block else (),
        per_layer=additions.per_layer(shape.vocab),
        double_wide=bool(additions.use_double_wide_mlp),
    )


def read_plain_layers(raw: Mapping[str, Any]) -> ModelShape:
    """The shape of layers like the 31B's, which is all that drafters have."""
    refuse_features(raw, "enable_moe_block", "hidden_size_per_layer_input", "num_kv_shared_layers")
    return _read_layers(raw)


def _read_layers(raw: Mapping[str, Any]) -> ModelShape:
    text = section(raw, "text_config") or raw
    defaults = _UNIFIED_DEFAULTS if raw.get("model_type") in _UNIFIED else _DEFAULTS
    config = parse_config(_Config, {**defaults, **text})
    refuse_features(
        text, "attention_bias", "attn_logit_softcapping", "partial_rotary_factor", "rope_scaling"
    )
    positions = config.max_position_embeddings
    return ModelShape(
        architecture="gemma4",
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=tuple(_attention(config, index, kind) for index, kind in enumerate(config.kinds())),
        eps=config.rms_norm_eps,
        activation=activation(config.hidden_activation),
        max_positions=positions,
        tied_head=multimodal.is_tied(raw),
        soft_cap=config.final_logit_softcapping,
        stretched_positions=stretched_positions(config.rope("full_attention"), positions),
    )


def _attention(config: _Config, index: int, kind: LayerType) -> AttentionShape:
    full = kind == "full_attention"
    heads = _Heads()
    if config.per_layer_config is not None:
        overrides = config.per_layer_config.get(index, {})
        heads = validate(_Heads, overrides, CheckpointError, "per_layer_config key")
    elif full:
        shared = config.num_global_key_value_heads if config.attention_k_eq_v else None
        heads = _Heads(head_dim=config.global_head_dim, num_key_value_heads=shared)
    head_dim = heads.head_dim or config.head_dim
    kv_heads = heads.num_key_value_heads or config.num_key_value_heads
    config.check_kv_heads(kv_heads)
    return AttentionShape(
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=read_rope(config.rope(kind), head_dim, config.max_position_embeddings),
        scale=1.0,
        window=None if full else config.sliding_window,
        head_norms=True,
        value_norm=True,
        values_from_keys=full and config.attention_k_eq_v,
    )


def _sharing_kv(layers: tuple[AttentionShape, ...], shared: int) -> tuple[AttentionShape, ...]:
    """The layers, of which the last `shared` read the last cache of their type before them all."""
    own = max(0, len(layers) - shared)
    lenders = {layer.window: index for index, layer in enumerate(layers[:own])}
    sharing = []
    for index, layer in enumerate(layers[own:], own):
        lender = lenders.get(layer.window)
        if lender is None or layers[lender] != layer:
            raise CheckpointError(
                f"num_kv_shared_layers is {shared}, which leaves layer {index} no earlier layer "
                "of its type and with its heads to share with"
            )
        sharing.append(replace(layer, borrows=lender))
    return (*layers[:own], *sharing)


def _read_experts(text: Mapping[str, Any]) -> ExpertsShape:
    config = parse_config(_Experts, text)
    if config.top_k_experts > config.num_experts:
        raise CheckpointError(
            f"top_k_experts is {config.top_k_experts}, but num_experts is {config.num_experts}"
        )
    return ExpertsShape(
        count=config.num_experts,
        chosen=config.top_k_experts,
        intermediate=config.moe_intermediate_size,
        scoring="softmax",
        biased=False,
    )


def chat_template(shape: ModelShape, stop_ids: frozenset[int]) -> str | None:
    """The built-in template. A base model, which does not stop at the end of a turn, has none."""
    if _END_OF_TURN not in stop_ids:
        return None
    # An empty thought keeps the larger models from thinking, but sets E2B and E4B off on it.
    no_thought = "" if shape.per_layer else _EMPTY_THOUGHT
    return f"{{%- set no_thought = '{no_thought}' %}}{_CHAT}"


FAMILY = Family(
    model_types=("gemma4", "gemma4_text", *_UNIFIED),
    read_shape=read_shape,
    manifest=tensors.manifest,
    rename=tensors.rename,
    model=MODEL,
    needs_bos=True,
    generation_config={"eos_token_id": [1, _END_OF_TURN, 50]},
    chat_template=chat_template,
    unused_modules=tensors.unused_modules,
)
