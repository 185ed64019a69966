"""Gemma 4's tensors: which a model has, how each is split, and what its files call them."""

from dataclasses import replace

from dist_specdec.config.shapes import ExpertsShape, ModelShape, PerLayerShape
from dist_specdec.config.tensors import Manifest, TensorSpec, replicated, vector
from dist_specdec.models.common import multimodal
from dist_specdec.models.common.manifests import decoder_tensors, embedding, routed_tensors

NORMS = tuple(
    f"{place}_layernorm"
    for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
)
PER_LAYER_TABLE = "embed_tokens_per_layer"
_NORMS_WITH_EXPERTS = (
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)


def manifest(shape: ModelShape) -> Manifest:
    tensors = decoder_tensors(replace(shape, experts=()), NORMS)  # experts leave the MLP in place
    for index in range(len(shape.layers)):
        tensors[f"layers.{index}.layer_scalar"] = vector(1)
        if experts := shape.experts_at(index):
            tensors |= _experts_tensors(f"layers.{index}", shape.hidden, experts)
    if shape.per_layer:
        tensors |= _per_layer_tensors(shape, shape.per_layer)
    return tensors


def _experts_tensors(layer: str, hidden: int, shape: ExpertsShape) -> Manifest:
    tensors = {
        f"{layer}.router.proj.weight": TensorSpec((shape.count, hidden), fp32=True),
        f"{layer}.router.scale": vector(hidden),
        f"{layer}.router.per_expert_scale": vector(shape.count),
    }
    tensors |= {f"{layer}.{norm}.weight": vector(hidden) for norm in _NORMS_WITH_EXPERTS}
    return tensors | routed_tensors(f"{layer}.experts", hidden, shape)


def _per_layer_tensors(shape: ModelShape, per_layer: PerLayerShape) -> Manifest:
    """The table is split by token. The matrices are small, and each split costs a collective."""
    hidden, width = shape.hidden, per_layer.width
    all_widths = len(shape.layers) * width
    table = embedding(max(shape.vocab, per_layer.vocab), all_widths)  # an adapter may add tokens
    tensors = {
        PER_LAYER_TABLE: replace(table, never_widened=True),
        "per_layer_model_projection": replicated(all_widths, hidden),
        "per_layer_projection_norm": vector(width),
    }
    for index in range(len(shape.layers)):
        tensors[f"layers.{index}.per_layer_input_gate"] = replicated(width, hidden)
        tensors[f"layers.{index}.per_layer_projection"] = replicated(hidden, width)
        tensors[f"layers.{index}.post_per_layer_input_norm"] = vector(hidden)
    return {f"{module}.weight": spec for module, spec in tensors.items()}


def rename(stored: str) -> str | None:
    """A tensor's name in the manifest. Some quantizers put a layer's experts under `moe`."""
    name = multimodal.rename(stored)
    return name and name.replace(".moe.experts.", ".experts.")


def unused_modules(shape: ModelShape) -> list[str]:
    """What the layers that share another's KV would make their own with. Files may hold these."""
    return [
        f"layers.{index}.self_attn.{module}"
        for index, layer in enumerate(shape.layers)
        if layer.borrows is not None
        for module in ("k_proj", "v_proj", "k_norm")
    ]
