"""Small random Llamas against transformers."""

import pytest

from tests.builders import DROP, local, random_ids, random_llama, variant
from tests.models import oracles
from tests.models.oracles import WHOLE_ROWS, assert_matches

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": LLAMA3 | ORIGINAL,
    "yarn": YARN,
    "yarn-tuned": YARN | {"beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.3},
    "yarn-untruncated": YARN | {"truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
}


def assert_runs_like_transformers(folder, **options):
    with local(folder, **options) as engine:
        result = engine.generate(random_ids(150), max_tokens=6, **WHOLE_ROWS)
    assert_matches(result, oracles.load(folder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_each_rope_scaling_matches(scaling, kernels, llama, tmp_path):
    config = {"rope_parameters": scaling | {"rope_theta": 500.0}}
    assert_runs_like_transformers(variant(llama, tmp_path / "model", config), kernels=kernels)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rope_theta": 500.0, "rope_scaling": None},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3 | ORIGINAL},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3, **ORIGINAL},
    ],
    ids=["no-theta", "theta", "type", "rope-type", "flat-original-length"],
)
def test_older_flat_rope_keys_match(config, llama, tmp_path):
    older = {"rope_parameters": DROP, "head_dim": DROP, **config}
    assert_runs_like_transformers(variant(llama, tmp_path / "model", older))


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": True},
        {"tie_word_embeddings": False},
        {"num_key_value_heads": 1},
        {"num_key_value_heads": 4, "head_dim": 48},
        {"head_dim": 10},
        {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01},
    ],
    ids=["tied", "untied", "one-kv-head", "wide-heads", "heads-too-odd-for-native", "gelu"],
)
def test_each_geometry_matches(config, tmp_path):
    assert_runs_like_transformers(random_llama(tmp_path, **config))
