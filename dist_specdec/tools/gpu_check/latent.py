"""Which checks of latent attention run: its kernels singly, and a whole layer of DeepSeek-V3.2."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Plan
from dist_specdec.config.shapes import AttentionShape, IndexerShape, LatentShape, Rope
from dist_specdec.kernels.interface import Kernels
from dist_specdec.parallel.group import Group
from dist_specdec.planning.planner import make_plan
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.rank.self_check.arithmetic import check_layers
from dist_specdec.rank.self_check.replay import ReplayCheck
from dist_specdec.rank.self_check.stand_in import stand_ins
from dist_specdec.tools.gpu_check.kernels import latent
from dist_specdec.tools.gpu_check.kernels.branches import Tree
from dist_specdec.tools.gpu_check.kernels.cases import Case, triton_case
from dist_specdec.tools.gpu_check.kernels.comparison import BF16, FP8, FP32
from dist_specdec.tools.gpu_check.kernels.matrices import FORMATS

# The published sizes of DeepSeek-V3.2's first layer, which has no experts.
_DEEPSEEK = {
    "model_type": "deepseek_v32",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 1,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def _layer(heads: int, value_dim: int, shape: LatentShape) -> AttentionShape:
    return AttentionShape(heads, 1, value_dim, Rope(()), scale=0.1, latent=shape)


def _with_indexer(layer: AttentionShape, indexer: IndexerShape) -> AttentionShape:
    assert layer.latent
    return replace(layer, latent=replace(layer.latent, indexer=indexer))


V3 = _layer(128, 128, LatentShape(512, 1536, nope_dim=128, rope_dim=64, interleaved=True))
V32 = _with_indexer(V3, IndexerShape(heads=64, head_dim=128, chosen=2048))
# Small, with widths that fill no tile. Between them they take every branch of the kernels.
_DENSE = _layer(5, 40, LatentShape(80, None, 36, 6, interleaved=True, growth=0.4, growth_period=9))
_SPARSE = _layer(3, 16, LatentShape(32, 48, 12, 8, False, IndexerShape(5, 12, chosen=20)))
_LONG = 20000  # keys: each lane takes several spans, and the indexer several blocks


def deepseek_plan(changes: dict[str, Any], **options: Any) -> Plan:
    """A plan for a layer of DeepSeek-V3.2 with random weights, after `changes` to its config."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_DEEPSEEK | changes))
        options |= {"target": folder, "load_format": "random", "dtype": "bfloat16"}
        return make_plan(load_options(None, options), needs_tokenizer=False)


def whole_layer(kernels: Kernels, changes: dict[str, Any], options: dict[str, Any]) -> None:
    """Check a layer as a start does: against the reference, in chunks, in a tree and in a graph."""
    with torch.device("cpu"), torch.inference_mode():  # as at a start
        plan = deepseek_plan(changes, method="none", **options)
        models = stand_ins(plan.target, Group(), False, plan.options)
        for model in models:
            check_layers(model, kernels, trees=True)
        replays = ReplayCheck(models, [], kernels, GraphPool(kernels.device))
        replays.warm_up()
        replays.capture()
        replays.replay()


def cases(device: torch.device, full: bool) -> Iterator[Case]:
    """Named checks that raise if they fail. `full` adds DeepSeek's shapes, for a GPU."""
    case = partial(triton_case, device)
    yield case("store latents", latent.storing, BF16, _DENSE, BF16)
    yield case("store with an indexer, float8", latent.storing, FP32, _SPARSE, FP8)
    yield case("absorb and expand plain", latent.products, FP32, _DENSE, "plain", 3)
    yield case("absorb and expand fp8 g128", latent.products, BF16, _SPARSE, "fp8 g128", 34)
    yield case("attend to latents", latent.attending, BF16, _DENSE, BF16, (270, 7, 33), 7)
    yield case("choose keys, float8", latent.choosing, BF16, _SPARSE, FP8, 200)
    yield case("latent trees", latent.branching, FP32, _DENSE, FP32, Tree(30, 4, ordinary=2))
    yield case("trees of chosen keys", latent.branching, BF16, _SPARSE, BF16, Tree(18, 5))
    yield case("latents far into the pool", latent.far_pages, BF16, _SPARSE)
    if not full:
        return

    for kind in "plain", *FORMATS:
        yield case(f"absorb and expand {kind}, V3", latent.products, BF16, V3, kind, 70)
    for dtype, pool in (BF16, BF16), (BF16, FP8), (FP32, FP32):
        cache = " float8" if pool == FP8 else ""
        yield case(f"choose keys, V3.2{cache}", latent.choosing, dtype, V32, pool, 163840)
        for name, layer in (f"V3{cache}", V3), (f"V3.2{cache}", V32):
            lengths = _LONG, 300, 2049
            yield case(f"store, {name}", latent.storing, dtype, layer, pool)
            yield case(f"attend, {name}", latent.attending, dtype, layer, pool, lengths, 300)
            tree = Tree(_LONG - 40, drafts=63, ordinary=20)
            yield case(f"trees, {name}", latent.branching, dtype, layer, pool, tree)
    yield case("a layer of V3", whole_layer, BF16, {"model_type": "deepseek_v3"}, {})
    yield case("a layer of V3.2 in FP8", whole_layer, BF16, BLOCK_FP8, {"kv_cache_dtype": "float8"})
