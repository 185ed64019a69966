"""What the encoder-decoder families have in common: their tensors, and who may draft for them.

Everything that runs once a request is named `encoder.*`, cross-attention's K and V included.
"""

from dist_specdec.checkpoint.folder import Shapes
from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import ConfigError
from dist_specdec.models.common.config import attention_tensors

_METHODS = ("auto", "none", "model", "suffix")


def tensors(shape: ModelShape) -> Shapes:
    own, hidden, layer = shape.encoder, shape.hidden, shape.layers[0]
    assert own
    found: Shapes = {"norm.weight": (hidden,), "encoder.norm.weight": (hidden,)}

    def block(name: str, attention: str, width: int) -> None:
        found.update(attention_tensors(f"{name}.{attention}", layer, hidden, hidden))
        for module in ("gate_proj", "up_proj") if own.gated else ("up_proj",):
            found[f"{name}.mlp.{module}.weight"] = width, hidden
        found[f"{name}.mlp.down_proj.weight"] = hidden, width
        found[f"{name}.attn_norm.weight"] = found[f"{name}.mlp_norm.weight"] = (hidden,)

    for index in range(own.layers):
        block(f"encoder.{index}", "attn", own.intermediate)
    inner = layer.heads * layer.head_dim
    for index in range(len(shape.layers)):
        block(name := f"layers.{index}", "self_attn", shape.intermediate)
        found[f"{name}.cross_norm.weight"] = (hidden,)
        found[f"{name}.cross_attn.q_proj.weight"] = inner, hidden
        found[f"{name}.cross_attn.o_proj.weight"] = hidden, inner
        for module in ("k_proj", "v_proj"):
            found[f"encoder.cross.{index}.{module}.weight"] = inner, hidden
    if own.biased:
        found |= {name.removesuffix("weight") + "bias": size[:1] for name, size in found.items()}
    if own.buckets:
        found["distances.weight"] = found["encoder.distances.weight"] = own.buckets, layer.heads
    for name in ("embed_tokens",) if shape.tied_head else ("embed_tokens", "lm_head"):
        found[f"{name}.weight"] = shape.vocab, hidden
    return found


def cross_name(index: str, projection: str) -> str:
    """The module of one of cross-attention's projections: q, k, v or o."""
    parent = f"encoder.cross.{index}" if projection in "kv" else f"layers.{index}.cross_attn"
    return f"{parent}.{projection}_proj"


def check_method(method: str, target: ModelShape) -> None:
    if target.encoder and method not in _METHODS:
        raise ConfigError(
            f"method {method!r} cannot draft for an encoder-decoder target "
            f"({target.architecture}); use a smaller {target.architecture} model, or suffix"
        )


def check_pair(draft: ModelShape, target: ModelShape) -> None:
    if (draft.encoder or target.encoder) and draft.architecture != target.architecture:
        raise ConfigError(
            f"a {draft.architecture} model cannot draft for a {target.architecture} target; "
            "an encoder-decoder model pairs only with one of its own family"
        )
