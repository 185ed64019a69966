"""What the decoder families' config.json files have in common."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from dist_specdec.checkpoint.folder import Shapes
from dist_specdec.config.shapes import Activation, AttentionShape, ModelShape
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.experts import experts_tensors, mlp_tensors

ActivationName = Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"]


def activation(name: ActivationName) -> Activation:
    return "silu" if name in ("silu", "swish") else "gelu_tanh"


class DecoderConfig(BaseModel):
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


def section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A nested part of a config, which is empty if it is absent."""
    if not isinstance(value := config.get(key) or {}, dict):
        raise CheckpointError(f"config key {key} must hold a JSON object")
    return value


def refuse_features(config: Mapping[str, Any], *keys: str) -> None:
    """Each of these keys would change the arithmetic if it were set."""
    for key in keys:
        if config.get(key):
            raise CheckpointError(f"config key {key} = {config[key]!r:.80} is not implemented")


def layer_tensors(shape: ModelShape, index: int, norms: tuple[str, ...], inputs: int = 1) -> Shapes:
    """One layer's tensors. Its attention reads `inputs` hidden vectors side by side."""
    name, hidden = f"layers.{index}", shape.hidden
    tensors = attention_tensors(f"{name}.self_attn", shape.layers[index], hidden, inputs * hidden)
    if experts := shape.experts_at(index):
        tensors |= experts_tensors(f"{name}.mlp", hidden, experts)
    else:
        tensors |= mlp_tensors(f"{name}.mlp", hidden, shape.intermediate)
    return tensors | {f"{name}.{norm}.weight": (hidden,) for norm in norms}


def attention_tensors(module: str, layer: AttentionShape, hidden: int, inputs: int) -> Shapes:
    if layer.latent:
        return {f"{module}.{name}": size for name, size in _latent(layer, hidden, inputs).items()}
    queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    tensors: Shapes = {
        "q_proj": (queries, inputs),
        "k_proj": (keys, inputs),
        "o_proj": (hidden, queries),
    }
    if not layer.values_from_keys:
        tensors["v_proj"] = tensors["k_proj"]
    if layer.head_norms:
        tensors["q_norm"] = tensors["k_norm"] = (layer.head_dim,)
    if layer.borrows is not None:
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors.pop(name, None)
    return {f"{module}.{name}.weight": size for name, size in tensors.items()}


def _latent(layer: AttentionShape, hidden: int, inputs: int) -> Shapes:
    own = layer.latent
    assert own
    queries = layer.heads * (own.nope_dim + own.rope_dim)
    tensors: Shapes = {
        "kv_a_proj_with_mqa.weight": (own.rank + own.rope_dim, inputs),
        "kv_a_layernorm.weight": (own.rank,),
        "kv_b_proj.weight": (layer.heads * (own.nope_dim + layer.head_dim), own.rank),
        "o_proj.weight": (hidden, layer.heads * layer.head_dim),
    }
    if not own.query_rank:
        return tensors | {"q_proj.weight": (queries, inputs)}
    tensors["q_a_proj.weight"] = (own.query_rank, inputs)
    tensors["q_a_layernorm.weight"] = (own.query_rank,)
    tensors["q_b_proj.weight"] = (queries, own.query_rank)
    if indexer := own.indexer:
        tensors["indexer.wq_b.weight"] = (indexer.heads * indexer.head_dim, own.query_rank)
        tensors["indexer.wk.weight"] = (indexer.head_dim, inputs)
        tensors["indexer.k_norm.weight"] = tensors["indexer.k_norm.bias"] = (indexer.head_dim,)
        tensors["indexer.weights_proj.weight"] = (indexer.heads, inputs)
    return tensors


def decoder_tensors(shape: ModelShape, norms: tuple[str, ...]) -> Shapes:
    table = (shape.vocab, shape.hidden)
    tensors: Shapes = {"embed_tokens.weight": table, "norm.weight": (shape.hidden,)}
    if not shape.tied_head:
        tensors["lm_head.weight"] = table
    for index in range(len(shape.layers)):
        tensors |= layer_tensors(shape, index, norms)
    return tensors
