"""A rank dies on Ray while experts and attention are both in groups, and spare slots are in use."""

import pytest
import torch

from tests.builders import local, random_ids, variant
from tests.models import mtp_models
from tests.runtime.faults import engine_with, inflict, rank_processes

pytestmark = [pytest.mark.cluster, pytest.mark.native, pytest.mark.usefixtures("embedded_ray")]

EXPERTS = 8
GROUPS = {"tp": 2, "expert_parallel": 2, "attention_dp": 2, "spare_experts": 2}
# So hot that the noise, which target and drafter share, makes even random weights agree.
HOT = {"temperature": 2, "ignore_eos": True, "max_tokens": 150, "logprobs": 8}
REQUESTS = [{"prompt": random_ids(90, seed), "seed": seed, **HOT} for seed in range(8)]


@pytest.fixture
def skewed(tmp_path):
    """A DeepSeek-V3 with an MTP module. Its rows favour two experts, which have one home."""
    sizes = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1}
    mtp_models.Family(tmp_path / "even", "deepseek_v3", modules=1, **sizes)
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": torch.eye(EXPERTS)[[0, 2]].sum(0)}
    return variant(tmp_path / "even", tmp_path / "skewed", tensors=bias)


def test_streams_keep_the_logits_of_one_undisturbed_rank(skewed):
    with local(skewed, dtype="bfloat16") as engine:
        expected = [result.logprobs for result in engine.generate_many(REQUESTS)]
    with engine_with(target=skewed, draft=None, method="mtp", chain=2, **GROUPS) as engine:
        assert [result.logprobs for result in engine.generate_many(REQUESTS)] == expected
        copies = engine.status().expert_copies
        survivor, victim = rank_processes(engine)
        streams = [engine.stream(**request) for request in REQUESTS]
        next(streams[0])
        inflict("kill", victim)
        results = [list(stream)[-1].result for stream in streams]
        assert [result.logprobs for result in results] == expected
        assert any(result.stats.preemptions for result in results)
        assert any(any(result.stats.accepted) for result in results)
        # Alone, a request leaves one attention group idle.
        assert engine.generate(**REQUESTS[0]).logprobs == expected[0]
        status = engine.status()
        assert status.restarts == 1 and status.expert_copies > copies > 0
        assert rank_processes(engine)[0] == survivor
