"""What Triton's compiler makes of the kernels for experts, at published shapes.

`test_triton_interpreted.py` has their results, and `tests/rank/test_counts.py` a whole round.
"""

import re

import pytest
import torch

from dist_specdec.config.sharding import INPUTS, by_feature_run
from dist_specdec.config.summation import separate_leaves
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import RouterWeights, Routing
from dist_specdec.tools.gpu_check.kernels.experts import MIXTURES
from dist_specdec.tools.gpu_check.kernels.matrices import random_matrix
from tests.kernels.meta_layers import PREFILL_ROWS, AbsentPeers
from tests.kernels.test_triton_compiled import (
    assert_one_instruction_and_order,
    chip,  # noqa: F401
    spills,
)

pytestmark = pytest.mark.slow

PRODUCTS = "_multiply_pairs", "_accumulate_pairs"
on_sm_90 = pytest.mark.parametrize("chip", [90], indirect=True, ids="sm_{}".format)


def integers(*size):
    return torch.empty(size, dtype=torch.int32)


def run_experts(kernels, mixture, kind, tp, counts):
    """The last of `tp` ranks' slices of all experts, on each of these counts of rows."""
    experts, (shape, width) = kernels.experts, MIXTURES[mixture]
    split = by_feature_run(shape.intermediate, 8, INPUTS)
    [held] = split.spans(shape.intermediate, tp - 1, tp)
    inward, down = (
        experts.stack(shape.count, random_matrix(kind, size, kernels.dtype), False, leaves)
        for size, leaves in (
            ((2 * len(held), width), None),
            ((width, len(held)), separate_leaves(split, shape.intermediate, tp - 1, tp)),
        )
    )
    shares, loads = integers(shape.count, 3), integers(shape.count)
    for rows in counts:
        routing = Routing(integers(rows, shape.chosen), torch.empty(rows, shape.chosen))
        pairs = experts.dispatch(routing, Batch(integers(3, rows)), shares, shape.count, loads, 9)
        features = kernels.sum_and_gate(inward.multiply(torch.empty(rows, width), pairs), "silu")
        down.accumulate(experts.zero_sums(rows, width), features, pairs)


@pytest.mark.parametrize(
    ("chip", "mixture", "kind", "counts"),
    [
        (90, "Gemma 4 26B-A4B", "plain", (1, 17, PREFILL_ROWS)),
        (90, "DeepSeek-V3", "fp8 g128", (PREFILL_ROWS,)),  # it takes the most registers
        (80, "Qwen3-235B", "int4 g32", (1, 17)),
    ],
    indirect=["chip"],
)
def test_products_keep_one_order_at_any_degree_and_neither_race_nor_spill(
    chip,  # noqa: F811
    mixture,
    kind,
    counts,
):
    kernels = chip(only=PRODUCTS)
    for tp in 1, 3, 8:
        run_experts(kernels, mixture, kind, tp, counts)
    for name in PRODUCTS:
        assert len(kernels.built(name)) == 1 + (len(counts) > 2)  # one a tile
        assert_one_instruction_and_order(kernels, name)
        for asm in kernels.built(name):
            assert not spills(asm) and ".ftz" not in asm["ptx"]
            # An expert's place in its stack may lie past 2^31.
            assert re.search(r"tt\.addptr .*!tt\.ptr<i8>, i64", asm["ttir"])
    for asm in kernels.built("_accumulate_pairs"):
        assert set(re.findall(r"\b(\w+)\.\S*f64\b", asm["ptx"])) == {"cvt", "add", "atom"}


@on_sm_90
def test_routing_leaves_no_rounding_to_the_compiler_and_sorting_compiles_once(chip):  # noqa: F811
    kernels = chip(only=["_multiply", "_choose_experts", "_sort_pairs"])
    for mixture in "Qwen3-235B", "DeepSeek-V3":
        shape, width = MIXTURES[mixture]
        bias = torch.empty(shape.count) if shape.biased else None
        router = RouterWeights(shape, torch.empty(shape.count, width), bias)
        kernels.experts.route(torch.empty(1, width), router)
        run_experts(kernels, mixture, "plain", 1, (1, 5, PREFILL_ROWS))
    for asm in kernels.built("_choose_experts"):
        # ptxas never merges operations that name their rounding.
        assert not re.search(r"\b(fma\.rn|mad\.rn|add|sub|mul)\.f32\b", asm["ptx"])
        assert not spills(asm)
    [logits] = kernels.built("_multiply")
    assert not spills(logits) and not re.search(r"\bmma\.|wgmma", logits["ptx"])  # so in full fp32
    assert [len(kernels.built(name)) for name in ("_choose_experts", "_sort_pairs")] == [2, 1]


@on_sm_90
def test_a_rounds_total_is_one_kernel_that_sends_and_adds_fp64(chip):  # noqa: F811
    kernels = chip()
    total = kernels.experts.total(kernels.experts.zero_sums(4, 7168), AbsentPeers(8, True))
    [asm] = kernels.built("_peer_reduce")
    assert total.dtype == torch.float32
    assert set(re.findall(r"\badd\.(?:rn\.)?(f\d+)", asm["ptx"])) == {"f64"}
    assert "st.global.v2.b64" in asm["ptx"]
