"""Small random SmolLM3 models against transformers."""

import pytest

from dist_specdec import CheckpointError
from tests.builders import DROP, plan, variant
from tests.models.dense_models import (
    WINDOW,
    assert_drafts_for_itself,
    assert_runs_like_transformers,
    random_text_model,
)

UNLISTED = dict.fromkeys(("layer_types", "no_rope_layers", "rope_parameters"), DROP)
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
KINDS = ["sliding_attention", "full_attention"] * 2
CASES = {
    "published": {"rope_parameters": DROP, "rope_theta": 5e6, "rope_scaling": None},
    "yarn": {"rope_parameters": DROP, "rope_scaling": {"type": "yarn", "factor": 2.0}},
    "defaults": UNLISTED | {"no_rope_layer_interval": DROP, "tie_word_embeddings": DROP},
    "windows-without-rope": UNLISTED | SLIDING | {"no_rope_layer_interval": 2},
    "listed": SLIDING | {"layer_types": KINDS, "no_rope_layers": [1, 0, 0, 1, 1]},
    "unused-window": UNLISTED | {"sliding_window": WINDOW},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_text_model("smollm3", tmp_path_factory.mktemp("smollm3"), num_hidden_layers=4)


@pytest.mark.parametrize("case", CASES)
def test_logits_match(case, model, tmp_path):
    assert_runs_like_transformers(variant(model, tmp_path / "model", CASES[case]))


def test_it_works_with_a_drafter(model, tmp_path):
    assert_drafts_for_itself(variant(model, tmp_path / "model", CASES["listed"]))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"no_rope_layers": [1, 0]}, "no_rope_layers lists 2 layers, not 4"),
        ({"layer_types": KINDS, "sliding_window": 8}, "use_sliding_window is not set"),
        ({"layer_types": KINDS, "use_sliding_window": True}, "but sliding_window is not set"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(config, words, model, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(model, tmp_path / "model", config))
