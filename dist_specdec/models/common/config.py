"""Helpers for reading config.json, and the keys that most decoders share."""

from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from dist_specdec.config.shapes import Activation
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError

Keys = TypeVar("Keys", bound=BaseModel)
ActivationName = Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"]


def activation(name: ActivationName) -> Activation:
    """The kernels' name for one of transformers' activation functions."""
    return "silu" if name in ("silu", "swish") else "gelu_tanh"


class DecoderConfig(BaseModel):
    """The keys that most decoders' configs have. A family subclasses it to add its own."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        self.check_kv_heads(self.num_key_value_heads or 1)
        return self

    def check_kv_heads(self, kv_heads: int) -> None:
        if self.num_attention_heads % kv_heads:
            raise CheckpointError(
                f"{self.num_attention_heads} attention heads cannot share {kv_heads} KV heads"
            )


def parse_config(model: type[Keys], raw: Mapping[str, Any]) -> Keys:
    """The keys of a config that `model` lists. A bad one is a `CheckpointError` that names it."""
    return validate(model, raw, CheckpointError, "config key")


def section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A nested part of a config, which is empty if it is absent."""
    if not isinstance(value := config.get(key) or {}, dict):
        raise CheckpointError(f"config key {key} must hold a JSON object")
    return value


def refuse_features(config: Mapping[str, Any], *keys: str) -> None:
    """Refuse a config that sets any of these keys, each of which would change the arithmetic."""
    for key in keys:
        if config.get(key):
            raise CheckpointError(f"config key {key} = {config[key]!r:.80} is not implemented")


class _Causal(BaseModel):
    is_causal: Literal[True] = True


def refuse_other_masks(config: Mapping[str, Any]) -> None:
    """Refuse the keys with which transformers changes what any decoder's tokens attend to."""
    for part in (config, section(config, "text_config")):
        parse_config(_Causal, part)
        refuse_features(part, "attention_chunk_size")


def refuse_disabled_windows(config: Mapping[str, Any]) -> None:
    """Refuse sliding layers in a config whose `use_sliding_window` says that there are none."""
    slides = "sliding_attention" in str(config.get("layer_types"))
    if slides and not config.get("use_sliding_window"):
        raise CheckpointError("layer_types has sliding layers, but use_sliding_window is not set")
