"""The tensors of an encoder-decoder, under names that T5 and M2M-100 share.

Everything that runs once a request is named `encoder.*`, cross-attention's K and V included.
"""

from dataclasses import replace

from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import by_query_head
from dist_specdec.config.tensors import (
    EMBEDDING,
    OUTPUT_HEAD,
    Manifest,
    TensorSpec,
    column_parallel,
    vector,
    with_biases,
)
from dist_specdec.models.common.manifests import attention_tensors, embedding, mlp_tensors

MODEL = "dist_specdec.models.encoder_decoder.model:CrossAttendingDecoder"


def manifest(shape: ModelShape) -> Manifest:
    encoder = shape.encoder
    assert encoder
    hidden, layer = shape.hidden, shape.layers[0]
    found = {"norm.weight": vector(hidden), "encoder.norm.weight": vector(hidden)}

    def block(name: str, attention: str, width: int) -> Manifest:
        return {
            **attention_tensors(f"{name}.{attention}", layer, hidden, hidden),
            **mlp_tensors(f"{name}.mlp", hidden, width, layer.heads, encoder.gated),
            f"{name}.attn_norm.weight": vector(hidden),
            f"{name}.mlp_norm.weight": vector(hidden),
        }

    for index in range(encoder.layers):
        found |= block(f"encoder.{index}", "attn", encoder.intermediate)
    cross = attention_tensors("cross", layer, hidden, hidden)
    for index in range(len(shape.layers)):
        found |= block(f"layers.{index}", "self_attn", shape.intermediate)
        found[f"layers.{index}.cross_norm.weight"] = vector(hidden)
        for projection in "qokv":
            spec = cross[f"cross.{projection}_proj.weight"]
            found[f"{cross_name(str(index), projection)}.weight"] = spec
    if encoder.biased:
        found = with_biases(found, lambda name: True)
    if encoder.buckets:
        biases = TensorSpec((encoder.buckets, layer.heads), by_query_head(layer, axis=1), fp32=True)
        found["distances.weight"] = found["encoder.distances.weight"] = biases
    found[EMBEDDING] = embedding(shape.vocab, hidden, shape.tied_head)
    if not shape.tied_head:
        found[OUTPUT_HEAD] = column_parallel(shape.vocab, hidden)
    return {
        name: replace(spec, read_share=0.0) if name.startswith("encoder.") else spec
        for name, spec in found.items()
    }


def cross_name(index: str, projection: str) -> str:
    """The module of one of a layer's cross-attention projections: q, k, v or o."""
    parent = f"encoder.cross.{index}" if projection in "kv" else f"layers.{index}.cross_attn"
    return f"{parent}.{projection}_proj"
