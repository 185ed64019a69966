"""The memory that a plan holds back on a GPU, against a trace at the 31B's widths."""

import pytest

from dist_specdec.config.options import MAX_CHAIN, MAX_TREE
from dist_specdec.config.plan import TAP_ROWS
from dist_specdec.planning.working_memory import tensor_bytes
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import PERIOD
from tests.drafters.red_hat_blocks import GemmaWithBlocks
from tests.rank.gpu_memory import META, traced_gpu

pytestmark = pytest.mark.slow

COSTLY = {"temperature": 1, "top_p": 0.9, "logprobs": 1, "prompt_logprobs": 1}


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("eagle3", {}),
        ("eagle3", {"max_batch_tokens": 1024, "max_batch": 16}),
        ("eagle3", {"max_batch_tokens": 2048, "tp": 8, "max_batch": 64}),
        ("eagle3", {"max_batch_tokens": 4096, "tp": 3, "max_batch": 4}),
        ("eagle3", {"max_batch_tokens": 2048, "graphs": False}),
        ("assistant", {"max_batch_tokens": 2048, "max_batch": 8}),
        ("dflash", {"max_batch_tokens": 2048, "tp": 2}),
        ("eagle3", {"max_batch_tokens": 4096, "tp": 8, "attention_dp": 8, "max_batch": 2}),
        ("dspark", {"max_batch_tokens": 1024, "max_batch": 2}),
        ("dflash2", {"max_batch_tokens": 2048, "tp": 2, "max_batch": 2}),
    ],
)
def test_the_costliest_steps_stay_within_the_reserve_and_come_near_it(drafter, options):
    model = GemmaWithBlocks(layers=PERIOD, drafter=drafter)  # more layers hold no more at a time
    plan = model.plan(kernels="triton", kv_cache_memory="12GiB", **options)
    batch, chunk = plan.options.max_batch, plan.options.max_batch_tokens
    with traced_gpu(plan.options.tp) as heaps:
        engine = InlineEngine(plan, META)
        tap_width = len(plan.draft.taps) * model.hidden
        slot_tables = 4 * (batch + 2) * (2 * model.vocab + TAP_ROWS * tap_width)
        weights_and_kv = heaps.eager.live - slot_tables  # the tallies, the biases and the ring
        heaps.eager.peak = 0  # loading is over

        # Every draft is accepted. Rounds of each size leave their graphs and buffers behind.
        engine.decode([chunk], max_tokens=2, chain=1)
        for streams in (1 << n for n in range(batch.bit_length())):
            for chain in (0, MAX_CHAIN - 1, MAX_CHAIN):
                engine.decode([3] * streams, max_tokens=2 + chain, chain=chain, **COSTLY)
            engine.decode([3] * streams, max_tokens=3 + 4, chain=4, tree=MAX_TREE, **COSTLY)
        # The last prompt's chunks meet the others' rounds.
        lengths = [3] * (batch - 1) + [4 * chunk]
        engine.decode(lengths, max_tokens=6 * MAX_CHAIN, chain=MAX_CHAIN, **COSTLY)
    traced = heaps.eager.peak - weights_and_kv + heaps.graphs.peak
    assert 0.7 * tensor_bytes(plan) < traced <= tensor_bytes(plan)
