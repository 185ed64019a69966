"""What DeepSeek asks of a GPU, in operations and in memory, traced on the meta device."""

from functools import partial
from types import SimpleNamespace

import pytest

from dist_specdec.planning.working_memory import tensor_bytes
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.latent import BLOCK_FP8, deepseek_plan
from tests.rank.gpu_memory import META, traced_gpu
from tests.rank.test_counts import engine_on_gpu, replayed_rounds

pytestmark = pytest.mark.slow

DENSE = {"model_type": "deepseek_v3"}


@pytest.mark.parametrize("attention_dp", [1, 2])
def test_a_round_with_an_indexer_experts_and_mtp_is_one_graph_and_one_wait(attention_dp):
    """The meta device has no values, so reading one on the host would fail."""
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
    changes = BLOCK_FP8 | layers | {"n_routed_experts": 16}
    plan = partial(deepseek_plan, changes, method="mtp", attention_dp=attention_dp)
    with engine_on_gpu(SimpleNamespace(plan=plan), tp=8) as (engine, gpu):
        for params in {}, {"tree": 7}:
            [(counts, graph, _)] = replayed_rounds(engine, gpu, 3, chain=2, rounds=1, **params)
            assert counts["graphs"] == counts["waits"] == 1 and not graph["waits"]
            assert counts["kernels"] + counts["collectives"] <= 8


@pytest.mark.parametrize(("rows_each", "graphs"), [(128, 1), (256, 0)])
def test_groups_give_up_a_prefills_graph_only_if_it_is_long(rows_each, graphs):
    plan = partial(deepseek_plan, DENSE, method="none", attention_dp=2, max_batch_tokens=1024)
    with engine_on_gpu(SimpleNamespace(plan=plan), tp=8) as (engine, gpu):
        engine.submit([rows_each] * 4, max_tokens=1)
        [(step, _, _)] = engine.steps()
    assert [each.attention_group for each in step.admissions] == [0, 1, 0, 1]
    assert gpu.counts["graphs"] == graphs


def test_a_sparse_layer_is_at_most_28_kernels():
    kernels = []
    for layers in 1, 2:
        plan = partial(deepseek_plan, BLOCK_FP8 | {"num_hidden_layers": layers}, method="none")
        with engine_on_gpu(SimpleNamespace(plan=plan), tp=8) as (engine, gpu):
            [(_, graph, _)] = replayed_rounds(engine, gpu, streams=3, chain=0, rounds=1)
        kernels.append(graph["kernels"])
    assert 0 < kernels[1] - kernels[0] <= 28


@pytest.mark.parametrize(
    ("changes", "tp", "groups"),
    [(DENSE, 1, 1), (BLOCK_FP8, 8, 1), (BLOCK_FP8, 8, 8), (DENSE, 6, 1), (DENSE, 6, 2)],
    ids=["V3", "V3.2", "groups", "several parts", "groups that send several parts"],
)
def test_a_prefill_stays_within_the_reserve_and_comes_near_it(changes, tp, groups):
    options = {"max_batch": 1, "max_batch_tokens": 2048, "graphs": False, "method": "none"}
    options["attention_dp"] = groups
    plan = deepseek_plan(changes, kernels="triton", kv_cache_memory="1GiB", tp=tp, **options)
    with traced_gpu(tp) as heaps:
        engine = InlineEngine(plan, META)
        weights_and_kv = heaps.eager.peak = heaps.eager.live
        engine.decode([2048], max_tokens=1)
    assert 0.6 * tensor_bytes(plan) < heaps.eager.peak - weights_and_kv <= tensor_bytes(plan)
