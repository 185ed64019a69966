"""GLM-4.5, K-EXAONE and Nemotron-H as targets, against transformers."""

import pytest

from dist_specdec import CheckpointError, ConfigError
from dist_specdec.planning.memory import kv_bytes
from tests.builders import DROP, local, plan, random_ids, threaded, variant
from tests.models import oracles
from tests.models.mtp_models import Family, family_maker
from tests.models.oracles import WHOLE_ROWS, assert_matches

OLDER_ROPE = {"rope_parameters": DROP, "rope_theta": 500.0, "rope_scaling": None}
CASES = {
    "glm": ("glm4_moe", {}, {}),
    "glm-plain-heads": (
        "glm4_moe",
        {"attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.25},
        OLDER_ROPE | {"partial_rotary_factor": 0.25},
    ),
    "exaone": ("exaone_moe", {}, OLDER_ROPE | {"layer_types": DROP, "mlp_layer_types": DROP}),
    "nemotron": ("nemotron_h", {}, {}),
    "nemotron-pattern": (
        "nemotron_h",
        {"moe_latent_size": None, "use_conv_bias": False, "time_step_limit": (0.3, 0.9)},
        {"layers_block_type": DROP, "hybrid_override_pattern": "ME*M-"},
    ),
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return family_maker(tmp_path_factory)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_at_tp_1_and_2(case, tmp_path):
    name, built, edited = CASES[case]
    folder = variant(Family(tmp_path / "built", name, **built).folder, tmp_path / "model", edited)
    model = oracles.load(folder)
    for options in ({"tp": 1}, {"tp": 2, "max_batch_tokens": 23}, {"kernels": "torch"}):
        with threaded(folder, **options) as (engine, _):
            assert_matches(engine.generate(random_ids(60), max_tokens=6, **WHOLE_ROWS), model)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("glm4_moe", "model.layers.3.mlp.experts.5.up_proj.weight"),
        ("exaone_moe", "model.layers.1.mlp.e_score_correction_bias"),
        ("nemotron_h", "backbone.layers.1.mixer.experts.5.up_proj.weight"),
    ],
)
def test_a_missing_tensor_of_the_published_layout_is_noticed(name, tensor, family, tmp_path):
    folder = variant(family(name, 1).folder, tmp_path / "model", tensors={tensor: DROP})
    with pytest.raises(CheckpointError, match="missing tensor"):
        plan(folder, method="mtp")


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("glm4_moe", {"rope_parameters.partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("glm4_moe", {"rope_scaling": {"type": "yarn", "factor": 4}}, "attention factor"),
        ("exaone_moe", {"sliding_window_pattern": "LX"}, "sliding_window_pattern"),
        ("nemotron_h", {"layers_block_type": ["conv"]}, "conv"),
        ("nemotron_h", {"layers_block_type": DROP, "hybrid_override_pattern": "MX"}, "'MX'"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"n_groups": 4}, "cannot form 4 groups"),
        ("nemotron_h", {"use_bias": True}, "use_bias"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(name, config, words, family, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(family(name, 1).folder, tmp_path / "model", config))


def test_mamba_needs_a_group_for_each_rank_and_cannot_draft(family):
    folder = family("nemotron_h", 1).folder
    with pytest.raises(ConfigError, match="3 groups of Mamba heads"):
        plan(folder, tp=4)
    with pytest.raises(ConfigError, match="drafter with Mamba layers"):
        plan(folder, draft=folder)


def test_mamba_takes_back_the_drivers_drafts_and_chains_that_a_grammar_cuts(family):
    folder = family("nemotron_h", 1).folder
    # The penalty rewards repeats, so that suffix matches are found, and some of them hold.
    repeating = {"prompt": random_ids(5) * 6, "repetition_penalty": 0.2, "temperature": 2}
    guided = {"prompt": random_ids(9), "temperature": 2, "json_schema": {"enum": [[1234] * 9]}}
    requests = [each | {"max_tokens": 40, "seed": 3, "logprobs": 3} for each in (repeating, guided)]
    stops = {"stop_token_ids": [1]}
    with local(folder) as engine:
        plain = engine.generate_many(requests, **stops)
    options = {"method": "mtp", "boost": True, "draft_option": {"min_match": 1}}
    with threaded(folder, chain=16, **options) as (engine, ranks):
        drafted = engine.generate_many(requests, **stops)
    assert [each.logprobs for each in drafted] == [each.logprobs for each in plain]
    assert all(each.logprobs and any(each.stats.accepted) for each in drafted)
    work = [each for step in ranks.steps if step.verifies for each in step.work]
    assert any(len(each.given) == 16 and not each.masks for each in work)
    assert any(0 < len(each.given) < 16 and each.masks for each in work)


class Repeater:
    def __init__(self, device):
        pass

    def propose(self, requests):
        return [request.tokens[-2:] for request in requests]


def test_a_drafter_of_your_own_is_not_taken_for_its_mamba_target(family):
    built = family("nemotron_h", 1)
    with local(built.folder, method=f"{__name__}:Repeater", chain=3) as engine:
        result = engine.generate(random_ids(9), max_tokens=6, **WHOLE_ROWS)
    assert result.stats.reached[0] > 0
    assert_matches(result, built.target)


def test_mamba_states_are_rationed_by_memory_and_never_shared(family):
    built = family("nemotron_h", 1)
    options = {"prefix_cache": True, "max_seq_len": 64, "kv_cache_memory": 200_000}
    with threaded(built.folder, **options) as (engine, ranks):
        results = engine.generate_many([random_ids(40)] * 8, max_tokens=5, **WHOLE_ROWS)
    for result in results:
        assert_matches(result, built.target)
        assert result.stats.cached_tokens == 0
    assert 1 < max(len(step.work) for step in ranks.steps) < 8
    assert ranks.runners[0].caches[0].pool.memory.nbytes == kv_bytes(ranks.plan, 0) <= 200_000
