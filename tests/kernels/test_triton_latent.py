"""What Triton's compiler makes of latent attention's kernels, at DeepSeek's widths.

`triton_latent.py` checks their results.
"""

import pytest
import torch

from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.latent_attention import LatentAttention
from dist_specdec.tools.gpu_check.latent import BLOCK_FP8, deepseek_plan
from tests.kernels import meta_layers
from tests.kernels.test_triton_compiled import (
    block_arithmetic,
    chip,  # noqa: F401
    spills,
    streams_from_memory,
    waits_once_a_step,
)

pytestmark = pytest.mark.slow

DENSE = {"model_type": "deepseek_v3"}
SMALL_KERNELS = "_store_entry", "_absorb", "_expand", "_choose_keys"


def compile_attention(kernels, changes, pool=torch.bfloat16, fields=3):
    """Compile what a block launches at three degrees, for decoding and for a prefill in turns."""
    with torch.device("cpu"):
        model = deepseek_plan(changes).target
    shape = model.shape.layers[0]
    table = torch.empty(33, 10240, dtype=torch.int32)
    kv = PagedKv(torch.empty(9000, 16, shape.latent.width, dtype=pool), table)
    for tp, rows in (1, 1), (3, 5), (8, 500):
        shard = meta_layers.shard_of(kernels, model, tp, peer_memory=False)
        batch = Batch(torch.empty(fields, rows, dtype=torch.int32))
        x, rotation = torch.empty(rows, model.shape.hidden), torch.empty(rows, 64)
        LatentAttention(shard, "layers.0.self_attn", shape)(x, rotation, kv, batch)


def only_build(kernels, name):
    """One kernel serves any rows and any degree, which is what keeps a row's bits."""
    (asm,) = kernels.built(name)
    return asm


def spills_between_products(asm):
    sass = asm["sass"]
    return spills({"sass": sass[sass.index("MMA") : sass.rindex("MMA")]})


@pytest.mark.parametrize("chip", [90], indirect=True)
def test_sparse_attention_in_fp8_compiles_once_and_neither_races_nor_spills(chip):  # noqa: F811
    kernels = chip(only=["_attend_entries", "_score_keys", *SMALL_KERNELS])
    compile_attention(kernels, BLOCK_FP8, torch.float8_e4m3fn)
    for name in SMALL_KERNELS:
        assert not spills(only_build(kernels, name))
    assert waits_once_a_step(only_build(kernels, "_score_keys"))
    assert not spills_between_products(only_build(kernels, "_attend_entries"))


@pytest.mark.parametrize("chip", [80], indirect=True)
def test_a_tree_of_chosen_keys_fits_the_least_shared_memory(chip):  # noqa: F811
    """It looks up the most for each key. `chip` checks what each kernel takes."""
    kernels = chip(only=["_attend_entries"])
    compile_attention(kernels, {}, fields=BRANCHING_FIELDS)
    assert streams_from_memory(only_build(kernels, "_attend_entries"))


@pytest.mark.parametrize("chip", [90], indirect=True)
def test_dense_attention_streams_and_a_tree_has_a_chains_arithmetic(chip):  # noqa: F811
    builds = []
    for fields in 3, BRANCHING_FIELDS:
        kernels = chip(only=["_attend_entries"])
        compile_attention(kernels, DENSE, fields=fields)
        builds.append(asm := only_build(kernels, "_attend_entries"))
        assert streams_from_memory(asm) and not spills_between_products(asm)
    chain, tree = map(block_arithmetic, builds)
    assert chain == tree and len(chain[0]) == 5  # three products, a maximum and a sum
