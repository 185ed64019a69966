"""Gemma 4 checkpoints: the dense text stack, alone or inside a multimodal model.

The 12B, `gemma4_unified`, has the arithmetic of the 31B, with other defaults and media tensors.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from dist_specdec.config.shapes import AttentionShape, ModelShape
from dist_specdec.config.tensors import Manifest, vector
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
from dist_specdec.models.common.manifests import decoder_tensors
from dist_specdec.models.common.rope import read_rope, stretched_positions
from dist_specdec.models.family import Family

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
    {{- '<|turn>model\\n' ~ ('' if thought else '<|channel>thought\\n<channel|>') }}
{%- endif %}"""
MODEL = "dist_specdec.models.gemma4.model:Gemma4"
NORMS = tuple(
    f"{place}_layernorm"
    for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
)
_DEFAULTS = {  # transformers'
    "vocab_size": 262_144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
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


def alternating(count: int, period: int) -> list[LayerType]:
    """The types of `count` layers, of which the last in each period is full and the rest slide."""
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(count)]


def read_shape(raw: Mapping[str, Any]) -> ModelShape:
    text = section(raw, "text_config") or raw
    defaults = _UNIFIED_DEFAULTS if raw.get("model_type") in _UNIFIED else _DEFAULTS
    config = parse_config(_Config, {**defaults, **text})
    refuse_features(
        text,
        "attention_bias",
        "attn_logit_softcapping",
        "enable_moe_block",
        "hidden_size_per_layer_input",
        "num_kv_shared_layers",
        "partial_rotary_factor",
        "rope_scaling",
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


def manifest(shape: ModelShape) -> Manifest:
    scalars = {f"layers.{index}.layer_scalar": vector(1) for index in range(len(shape.layers))}
    return decoder_tensors(shape, NORMS) | scalars


def chat_template(stop_ids: frozenset[int]) -> str | None:
    """The built-in template. A base model, which does not stop at the end of a turn, has none."""
    return _CHAT if _END_OF_TURN in stop_ids else None


FAMILY = Family(
    model_types=("gemma4", "gemma4_text", *_UNIFIED),
    read_shape=read_shape,
    manifest=manifest,
    rename=multimodal.rename,
    model=MODEL,
    needs_bos=True,
    generation_config={"eos_token_id": [1, _END_OF_TURN, 50]},
    chat_template=chat_template,
)
