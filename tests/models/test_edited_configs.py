"""Keys that people add to config.json by hand: each acts as in transformers, or is refused."""

import pytest

from dist_specdec import CheckpointError, ConfigError
from tests.builders import DROP, local, plan, random_ids, variant
from tests.models import latent_models, oracles
from tests.models.dense_models import PROMPT, assert_runs_like_transformers, random_text_model
from tests.models.oracles import WHOLE_ROWS, assert_matches

TRAINED = 32  # positions, which the prompt exceeds
YARN = {"factor": 4.0, "original_max_position_embeddings": TRAINED}
OLDER = {"rope_parameters": DROP, "rope_theta": 500.0}
STRETCHED = {
    "type": OLDER | {"rope_scaling": YARN | {"type": "yarn"}},
    "rope-type-wins": OLDER | {"rope_scaling": YARN | {"rope_type": "yarn", "type": "linear"}},
    "no-original-length": OLDER | {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
    "linear": OLDER | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "newer": {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 500.0}},
    "newer-beside-null": {"rope_parameters": YARN | {"type": "yarn"}, "rope_scaling": None},
    "both-spellings": {"rope_scaling": YARN | {"rope_type": "yarn"}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return random_text_model("qwen3", folder, max_position_embeddings=TRAINED, rope_theta=700.0)


@pytest.mark.parametrize("case", STRETCHED)
def test_rope_scaling_allows_a_longer_max_seq_len(case, model, tmp_path):
    folder = variant(model, tmp_path / "model", STRETCHED[case])
    assert len(PROMPT) > plan(folder).max_seq_len == TRAINED
    assert_runs_like_transformers(folder, degrees=[1], max_seq_len=4 * TRAINED)
    with pytest.raises(ConfigError, match=f"supports {4 * TRAINED} positions"):
        plan(folder, max_seq_len=4 * TRAINED + 1)


@pytest.mark.parametrize(
    ("model_type", "scaling"),
    [
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}),
        (
            "llama",
            {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
        ),
    ],
)
def test_a_scaling_that_models_are_published_with_allows_no_more(model_type, scaling, tmp_path):
    changes = {"rope_parameters": DROP, "rope_scaling": scaling}
    folder = variant(random_text_model(model_type, tmp_path / "plain"), tmp_path / "model", changes)
    with pytest.raises(ConfigError, match="supports 256 positions"):
        plan(folder, max_seq_len=257)


def test_a_stretched_draft_model_drafts_past_its_trained_length(model, tmp_path):
    folder = variant(model, tmp_path / "model", STRETCHED["type"])
    with local(folder, draft=folder, chain=4, max_seq_len=4 * TRAINED) as engine:
        assert engine.generate(PROMPT, max_tokens=11, ignore_eos=True).stats.accepted == [2] * 4


def test_a_null_yarn_factor_is_the_ratio_of_the_lengths(model, tmp_path):
    rope = YARN | {"rope_type": "yarn", "factor": None}
    config = {"rope_parameters": rope, "max_position_embeddings": 3 * TRAINED}
    assert_runs_like_transformers(variant(model, tmp_path / "model", config), degrees=[1])


def test_dynamic_rope_ends_where_transformers_would_rescale(model, tmp_path):
    config = OLDER | {"rope_scaling": {"type": "dynamic", "factor": 4.0}}
    with pytest.raises(ConfigError, match=f"supports {TRAINED} positions"):
        plan(variant(model, tmp_path / "model", config), max_seq_len=TRAINED + 1)


def test_a_theta_that_rope_scaling_discards_is_reported_once(model, tmp_path, caplog):
    config = STRETCHED["both-spellings"] | {"rope_parameters.rope_theta": 123.0}
    plan(variant(model, tmp_path / "model", config))
    assert caplog.text.count("rope_theta is 10000.0 and not 123.0") == 1


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", "smollm3"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("is_causal", None),
        ("attention_chunk_size", 8),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
    ],
)
def test_keys_that_any_model_obeys_are_refused(model_type, key, value, model, tmp_path):
    folder = variant(model, tmp_path / "model", {"model_type": model_type, key: value})
    with pytest.raises(CheckpointError, match=key):
        plan(folder)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    latent_models.deepseek(folder)
    return folder


def test_a_null_norm_topk_prob_is_false(deepseek, tmp_path):
    folder = variant(deepseek, tmp_path / "model", {"norm_topk_prob": None})
    with local(folder) as engine:
        result = engine.generate(random_ids(9), max_tokens=2, **WHOLE_ROWS)
    assert_matches(result, oracles.load(folder))


@pytest.mark.parametrize(
    "config",
    [
        {"scoring_func": "softmax"},
        {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8}},
        {"rope_interleave": False, "model_type": "deepseek_v32"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_keys_that_transformers_deepseek_ignores_are_refused(config, deepseek, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(config))):
        plan(variant(deepseek, tmp_path / "model", config))
