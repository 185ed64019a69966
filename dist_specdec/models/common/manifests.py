"""The tensors of the usual layers, and how each is split, for families to build manifests from.

Attention is split by head and an MLP by its intermediate features, as in Megatron: the first
matrices by output and the last by input, so that each block ends in one all-reduce.
"""

from dataclasses import replace

from dist_specdec.config.shapes import AttentionShape, ExpertsShape, ModelShape
from dist_specdec.config.sharding import (
    INPUTS,
    OUTPUTS,
    by_feature_run,
    by_kv_head,
    by_query_head,
    expert_ranks,
)
from dist_specdec.config.tensors import (
    EMBEDDING,
    OUTPUT_HEAD,
    Manifest,
    TensorSpec,
    column_parallel,
    replicated,
    vector,
    with_biases,
)


def decoder_tensors(shape: ModelShape, norms: tuple[str, ...]) -> Manifest:
    """A whole decoder-only model, each of whose layers has these norms."""
    tensors = outer_tensors(shape)
    for index in range(len(shape.layers)):
        tensors |= layer_tensors(shape, index, norms)
    biased = tuple(
        f"layers.{index}.self_attn.{projection}."
        for index, layer in enumerate(shape.layers)
        if layer.biased
        for projection in ("q_proj", "k_proj", "v_proj")
    )
    return with_biases(tensors, lambda name: name.startswith(biased))


def outer_tensors(shape: ModelShape) -> Manifest:
    """What lies outside the layers: the embedding, the final norm and the output head."""
    tensors = {
        EMBEDDING: embedding(shape.vocab, shape.hidden, shape.tied_head),
        "norm.weight": vector(shape.hidden),
    }
    if not shape.tied_head:
        tensors[OUTPUT_HEAD] = column_parallel(shape.vocab, shape.hidden)
    return tensors


def embedding(vocab: int, hidden: int, tied: bool = False) -> TensorSpec:
    """An embedding, split by token. A pass reads all of it only if it is the output head too."""
    return replace(column_parallel(vocab, hidden), read_share=1.0 if tied else 0.0)


def layer_tensors(
    shape: ModelShape, index: int, norms: tuple[str, ...], inputs: int = 1
) -> Manifest:
    """One layer. Its attention reads `inputs` hidden vectors side by side."""
    name, hidden = f"layers.{index}", shape.hidden
    tensors = attention_tensors(f"{name}.self_attn", shape.layers[index], hidden, inputs * hidden)
    if experts := shape.experts_at(index):
        tensors |= experts_tensors(f"{name}.mlp", hidden, experts)
    else:
        width, heads = shape.intermediate_at(index), shape.layers[index].heads
        tensors |= mlp_tensors(f"{name}.mlp", hidden, width, heads)
    return tensors | {f"{name}.{norm}.weight": vector(hidden) for norm in norms}


def attention_tensors(module: str, layer: AttentionShape, hidden: int, inputs: int) -> Manifest:
    """Attention from `inputs` features to `hidden`, without its biases."""
    if layer.latent:
        latent = _latent_attention_tensors(layer, hidden, inputs)
        return {f"{module}.{name}": spec for name, spec in latent.items()}
    queries = layer.heads * layer.head_dim
    tensors = {
        "q_proj": TensorSpec((queries, inputs), by_query_head(layer)),
        "k_proj": TensorSpec((layer.kv_heads * layer.head_dim, inputs), by_kv_head(layer)),
        "o_proj": TensorSpec((hidden, queries), by_query_head(layer, INPUTS)),
    }
    if not layer.values_from_keys:
        tensors["v_proj"] = tensors["k_proj"]
    if layer.head_norms:
        tensors["q_norm"] = tensors["k_norm"] = vector(layer.head_dim)
    if layer.borrows is not None:
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors.pop(name, None)
    return {f"{module}.{name}.weight": spec for name, spec in tensors.items()}


def _latent_attention_tensors(layer: AttentionShape, hidden: int, inputs: int) -> Manifest:
    """Whatever makes a latent is whole on every rank, since all heads read the latent."""
    latent = layer.latent
    assert latent
    by_head = by_query_head(layer)
    queries = layer.heads * (latent.nope_dim + latent.rope_dim)
    keys_and_values = layer.heads * (latent.nope_dim + layer.head_dim)
    tensors = {
        "kv_a_proj_with_mqa.weight": replicated(latent.rank + latent.rope_dim, inputs),
        "kv_a_layernorm.weight": vector(latent.rank),
        "kv_b_proj.weight": TensorSpec((keys_and_values, latent.rank), by_head, never_rounded=True),
        "o_proj.weight": TensorSpec(
            (hidden, layer.heads * layer.head_dim), by_query_head(layer, INPUTS)
        ),
    }
    if not latent.query_rank:
        return tensors | {"q_proj.weight": TensorSpec((queries, inputs), by_head)}
    tensors["q_a_proj.weight"] = replicated(latent.query_rank, inputs)
    tensors["q_a_layernorm.weight"] = vector(latent.query_rank)
    tensors["q_b_proj.weight"] = TensorSpec((queries, latent.query_rank), by_head)
    if indexer := latent.indexer:
        tensors |= {
            "indexer.wq_b.weight": replicated(indexer.heads * indexer.head_dim, latent.query_rank),
            "indexer.wk.weight": replicated(indexer.head_dim, inputs),
            "indexer.k_norm.weight": vector(indexer.head_dim),
            "indexer.k_norm.bias": vector(indexer.head_dim),
            "indexer.weights_proj.weight": replicated(indexer.heads, inputs),
        }
    return tensors


def mlp_tensors(module: str, hidden: int, width: int, heads: int, gated: bool = True) -> Manifest:
    """An MLP with `width` intermediate features, in a model with so many attention heads."""
    inward = TensorSpec((width, hidden), by_feature_run(width, heads, OUTPUTS))
    down = TensorSpec((hidden, width), by_feature_run(width, heads, INPUTS))
    names = ("gate_proj", "up_proj") if gated else ("up_proj",)
    tensors = {f"{module}.{name}.weight": inward for name in names}
    return tensors | {f"{module}.down_proj.weight": down}


def experts_tensors(module: str, hidden: int, shape: ExpertsShape) -> Manifest:
    """A mixture of experts. The router is whole on every rank; each expert is split as an MLP."""
    tensors = {f"{module}.gate.weight": TensorSpec((shape.count, hidden), fp32=True)}
    if shape.biased:
        tensors[f"{module}.gate.e_score_correction_bias"] = vector(shape.count)
    if shape.shared:
        shared, ranks = f"{module}.shared_experts", expert_ranks(shape.shared)
        tensors |= mlp_tensors(shared, hidden, shape.shared, ranks, shape.gated)
    if shape.latent:
        tensors[f"{module}.fc1_latent_proj.weight"] = replicated(shape.latent, hidden)
        tensors[f"{module}.fc2_latent_proj.weight"] = replicated(hidden, shape.latent)
    return tensors | routed_tensors(f"{module}.experts", shape.latent or hidden, shape)


def routed_tensors(module: str, width: int, shape: ExpertsShape) -> Manifest:
    """The routed experts under their numbers, each from `width` features to as many."""
    mlp = mlp_tensors("", width, shape.intermediate, expert_ranks(shape.intermediate), shape.gated)
    expert = {name: replace(s, read_share=shape.chosen / shape.count) for name, s in mlp.items()}
    return {
        f"{module}.{index}{name}": spec
        for index in range(shape.count)
        for name, spec in expert.items()
    }
