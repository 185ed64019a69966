"""Small random Qwen3 models against transformers."""

import pytest

from dist_specdec import CheckpointError
from tests.builders import DROP, local, plan, random_ids, random_qwen3, threaded, variant
from tests.models import oracles
from tests.models.oracles import WHOLE_ROWS, assert_matches

WINDOW = {"use_sliding_window": True, "sliding_window": 20}
OLDER = {"layer_types": DROP, "rope_parameters": DROP, "rope_theta": 1e6, "rope_scaling": None}


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    ("built", "edited"),
    [
        ({"tie_word_embeddings": True}, {}),
        (WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, {}),
        (WINDOW | {"max_window_layers": 1}, OLDER),
        (
            {"head_dim": 128, "max_window_layers": 0},
            OLDER | {"head_dim": DROP, "sliding_window": 8},
        ),
    ],
    ids=["tied", "layer-types", "max-window-layers", "unused-window"],
)
def test_logits_match(built, edited, tp, tmp_path):
    folder = variant(random_qwen3(tmp_path / "built", **built), tmp_path / "model", edited)
    with threaded(folder, tp=tp) as (engine, _):
        result = engine.generate(random_ids(60), max_tokens=6, **WHOLE_ROWS)
    assert_matches(result, oracles.load(folder))


def test_as_its_own_draft_model_it_has_everything_accepted(tmp_path):
    folder = random_qwen3(tmp_path, **WINDOW, max_window_layers=1)
    with local(folder, draft=folder, chain=4) as engine:
        assert engine.generate(random_ids(9), max_tokens=51).stats.accepted == [10] * 4


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"layer_types": ["full_attention"]}, "lists 1 layers, not 2"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        (
            {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True},
            "but sliding_window is not set",
        ),
    ],
)
def test_a_config_that_would_be_misread_is_refused(config, words, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(random_qwen3(tmp_path / "built"), tmp_path / "model", config))
