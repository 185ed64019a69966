"""What only Gemma 4's assistant does: see also test_assistant_and_dflash.py."""

import pytest
import torch
from transformers import (
    Gemma4UnifiedAssistantConfig,
    Gemma4UnifiedAssistantForCausalLM,
    Gemma4UnifiedTextConfig,
)

from dist_specdec.errors import CheckpointError, ConfigError
from tests.builders import DROP, plan, random_llama, read_json, read_tensors, variant
from tests.drafters.logit_oracles import (
    ASSISTANT,
    TRACED,
    AssistantOracle,
    assert_logits_match,
)
from tests.drafters.watching import watched
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPT = expected_cases(GEMMA_HEAD)[1]["prompt_ids"]
HEAD = "model.embed_tokens.weight"
CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 64}
CENTROID_TENSORS = {
    "masked_embedding.centroids.weight": torch.ones(64, read_tensors(ASSISTANT)[HEAD].shape[1]),
    "masked_embedding.token_ordering": torch.arange(1, 1025),
}


def check(folder, oracle, **options):
    with watched(GEMMA, target_ids=False, draft=folder, chain=2, **options) as (engine, logits):
        result = engine.generate(PROMPT, **TRACED | {"max_tokens": 20})
    assert_logits_match(logits, result, oracle)


def test_each_layer_reads_the_targets_last_cache_of_its_type_and_has_none():
    laid = plan(GEMMA, draft=ASSISTANT)
    assert laid.draft.wiring["cache"] == "that of target layers [10, 10, 11]"
    assert laid.cache_groups == plan(GEMMA).cache_groups


@pytest.mark.parametrize(
    "config",
    [
        {"text_config.rope_parameters.sliding_attention.rope_theta": 50.0},
        {"text_config.final_logit_softcapping": 2.0},
        {"text_config.num_kv_shared_layers": DROP},
        {
            "text_config.per_layer_config": DROP,
            "text_config.global_head_dim": 32,
            "text_config.num_global_key_value_heads": 2,
        },
    ],
    ids=["own-rope", "never-capped", "implied-sharing", "first-spelling"],
)
def test_a_config_means_what_it_does_to_transformers(config, tmp_path, gemma_oracle):
    folder = variant(ASSISTANT, tmp_path / "assistant", config)
    check(folder, AssistantOracle(folder, gemma_oracle))


def test_an_untied_head_is_preferred_to_the_stored_embedding(tmp_path, gemma_oracle):
    head = {"lm_head.weight": read_tensors(ASSISTANT)[HEAD].flip(0)}
    folder = variant(ASSISTANT, tmp_path / "assistant", {"tie_word_embeddings": False}, head)
    check(folder, AssistantOracle(folder, gemma_oracle))


def test_the_12bs_kind_of_assistant_gives_the_logits_of_its_own_class(tmp_path, gemma_oracle):
    text = read_json(ASSISTANT / "config.json")["text_config"]
    unified = Gemma4UnifiedTextConfig().to_dict()
    text = {key: text[key] for key in unified if key in text and key != "model_type"}
    config = Gemma4UnifiedAssistantConfig(text_config=text, backbone_hidden_size=96)
    model = Gemma4UnifiedAssistantForCausalLM.from_pretrained(ASSISTANT, config=config)
    model.save_pretrained(tmp_path)
    oracle = AssistantOracle(tmp_path, gemma_oracle)
    assert isinstance(oracle.model, Gemma4UnifiedAssistantForCausalLM)
    check(tmp_path, oracle, tp=2)


def test_options_override_the_tap_and_the_embedding_scale(gemma_oracle):
    oracle = AssistantOracle(ASSISTANT, gemma_oracle)
    oracle.tap, oracle.embed = 9, lambda ids: 2 * gemma_oracle.lm_head.weight[ids]
    check(ASSISTANT, oracle, draft_option={"taps": [9], "embedding_scale": 2})


def test_the_rewirings_are_the_unnormed_state_and_the_unscaled_embedding():
    rewirings = plan(GEMMA, draft=ASSISTANT).draft.rewirings
    assert list(rewirings.values()) == [{"taps": [12]}, {"embedding_scale": 1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_placement": "dedicated"}, "reads the target's KV cache.*colocated"),
        ({"tp": 2, "draft_tp": 1}, "reads the target's KV cache.*draft_tp 2"),
        ({"draft_option": {"taps": [3, 4]}}, "reads one tap"),
        ({"draft_option": {"tap": 3}}, "unknown draft option 'tap'"),
    ],
)
def test_options_that_it_cannot_honour_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        plan(GEMMA, draft=ASSISTANT, **options)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_ordered_embeddings": True}, {}, "num_centroids is 2048, which does not divide 1024"),
        (CENTROIDS | {"num_centroids": 4}, {}, "centroid_intermediate_top_k is 32, but .* is 4"),
        (CENTROIDS, {}, "missing tensor masked_embedding.centroids"),
        (CENTROIDS, CENTROID_TENSORS, "token_ordering has ids outside the 1024 tokens"),
        ({"backbone_hidden_size": 128}, {}, "another target: it expects hidden size 128"),
        ({"text_config.vocab_size": 2048}, {}, "another target: .* vocabulary 2048"),
        ({"text_config.num_key_value_heads": 2}, {}, "sliding layers have 8 heads, 2 KV heads"),
        ({"text_config.num_attention_heads": 16}, {}, "have 16 heads, .* this target has 8 heads"),
        ({"text_config.sliding_window": 64}, {}, "a window of 64, and this target has .* of 32"),
        ({"text_config.per_layer_config": {}}, {}, "full layers have 8 heads, 4 KV heads of 16"),
        ({"text_config.num_kv_shared_layers": 1}, {}, "num_kv_shared_layers must cover every"),
        ({}, {"post_projection.weight": DROP}, "missing tensor post_projection"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(config, tensors, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        plan(GEMMA, draft=variant(ASSISTANT, tmp_path / "assistant", config, tensors))


def test_a_target_of_another_family_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="needs a gemma4 target, not llama"):
        plan(random_llama(tmp_path, hidden_size=96), draft=ASSISTANT)
