"""DFlash's layouts and settings: see also test_assistant_and_dflash.py."""

import json

import pytest
import torch

from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.kernels.interface import Kernels
from tests.builders import (
    DROP,
    edit_json,
    local,
    plan,
    random_ids,
    random_llama,
    read_json,
    variant,
)
from tests.drafters.logit_oracles import (
    DFLASH,
    TRACED,
    SpeculatorsOracle,
    ZLabOracle,
    assert_logits_match,
    assert_ten_rounds_with_rejections,
    import_dflash,
)
from tests.drafters.watching import watched
from tests.models.oracles import load, proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPT = expected_cases(GEMMA_HEAD)[1]["prompt_ids"]
IDS = "dflash_config.target_layer_ids"
AUX, LAYER = "aux_hidden_state_layer_ids", "transformer_layer_config"


def check(folder, oracle, max_tokens=14, **options):
    with watched(GEMMA, target_ids=False, draft=folder, **{"chain": 16} | options) as (ran, logits):
        result = ran.generate(PROMPT, **TRACED | {"max_tokens": max_tokens})
    assert_logits_match(logits, result, oracle)
    return result


def as_speculators(folder, config=None, tensors=None):
    """The trained drafter in the other layout."""
    variant(DFLASH, folder, tensors=tensors)
    z_lab = ("architectures", "block_size", "dflash_config", "num_target_layers")
    layers = read_json(DFLASH / "config.json")
    whole = {
        "speculators_model_type": "dflash",
        LAYER: {k: v for k, v in layers.items() if k not in (*z_lab, "final_logit_softcapping")},
        AUX: [2, 6, 10],
        "block_size": 8,
        "mask_token_id": 4,
        "draft_vocab_size": 1024,
        "sample_from_anchor": False,
        "sliding_window_non_causal": False,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 5}]},
    }
    (folder / "config.json").write_text(json.dumps(whole))
    edit_json(folder / "config.json", config or {})
    return folder


def own_vocabulary(target):
    """Tensors for an embedding of its own, and a head of two tokens in three."""
    table, kept = target.lm_head.weight, torch.arange(1024) % 3 > 0
    ids = kept.nonzero().flatten()
    return {"draft_vocab_size": len(ids)}, {
        "embed_tokens.weight": table.roll(1, 1),
        "lm_head.weight": 1.5 * table[ids],
        "d2t": ids - torch.arange(len(ids)),
        "t2d": kept,
    }


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_rounds_are_those_of_the_packages_own_cached_loop(gemma_oracle, monkeypatch):
    dflash, model = import_dflash(), ZLabOracle(DFLASH, gemma_oracle).model
    monkeypatch.setattr(dflash, "_cuda_time", lambda: 0.0)
    model.config.input_embedding_scale = 96**0.5  # this loop does not know that Gemma has one
    theirs = dflash.dflash_generate(
        model, gemma_oracle, torch.tensor([PROMPT]), 48, None, return_stats=True
    )
    with local(GEMMA, draft=DFLASH, chain=7) as engine:
        result = engine.generate(PROMPT, **TRACED)
    # It cuts its blocks short near its limit, which is why that limit is a block further on.
    lengths = [each["accepted"] + 1 for each in result.trace[:-1]]
    assert lengths == theirs.acceptance_lengths[: len(lengths)]


@pytest.mark.parametrize(
    ("tp", "draft_tp", "placement"),
    [(2, 1, "colocated"), (3, 2, "colocated"), (1, 1, "dedicated"), (2, 2, "dedicated")],
)
def test_logits_are_the_same_under_every_mapping(tp, draft_tp, placement, gemma_oracle):
    oracle = ZLabOracle(DFLASH, gemma_oracle)
    check(DFLASH, oracle, tp=tp, draft_tp=draft_tp, draft_placement=placement)


def test_a_short_chain_still_runs_the_whole_block(gemma_oracle):
    result = check(DFLASH, ZLabOracle(DFLASH, gemma_oracle), chain=1)
    assert {len(drafts) for drafts in proposals(result).values()} == {1}


def test_a_block_is_cut_at_the_longest_sequence(gemma_oracle):
    with watched(GEMMA, target_ids=False, draft=DFLASH, chain=7, max_seq_len=32) as (
        engine,
        logits,
    ):
        result = engine.generate(PROMPT, **TRACED | {"max_tokens": 12})
    ids, oracle = PROMPT + result.token_ids, ZLabOracle(DFLASH, gemma_oracle)
    known = max(proposals(result))
    oracle.model.block_size = 32 - (known - 1)
    assert oracle.model.block_size < 8
    expected = oracle.logits(oracle.read(ids), ids[:known], 1)[0]
    torch.testing.assert_close(logits[tuple(ids[:known]), 0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        {"is_causal": True},
        {"is_causal": False},
        {"layer_types": ["full_attention"] * 3, "use_sliding_window": False},
        {"dflash_config.output_multiplier": 0.4, "dflash_config.final_logit_softcapping": 2.0},
        {"dflash_config.input_embedding_scale": 0.5, "final_logit_softcapping": DROP},
        {"dflash_config.block_size": 3, "dflash_config.mask_token_id": 7},
        {"block_size": 20},
        {IDS: [11, 0, 4]},
        {IDS: DROP},
    ],
    ids=["causal", "not-causal", "full", "logits", "scale", "short", "long", "last", "default"],
)
def test_a_z_lab_config_means_what_it_does_to_the_package(config, tmp_path, gemma_oracle):
    folder = variant(DFLASH, tmp_path / "dflash", config)
    check(folder, ZLabOracle(folder, gemma_oracle))


@pytest.mark.parametrize(("tp", "kernels"), [(1, "auto"), (2, "auto"), (1, "torch")])
def test_speculators_logits_match_with_an_own_embedding_and_a_mapped_head(
    tp, kernels, tmp_path, gemma_oracle
):
    folder = as_speculators(tmp_path / "dflash", *own_vocabulary(gemma_oracle))
    oracle = SpeculatorsOracle(folder, gemma_oracle)
    assert_ten_rounds_with_rejections(check(folder, oracle, 40, tp=tp, kernels=kernels))


def test_anchored_windows_are_right_in_a_padded_batch_on_cached_pages(
    tmp_path, gemma_oracle, monkeypatch
):
    monkeypatch.setattr(Kernels, "capturable", True)
    folder = as_speculators(tmp_path / "dflash", {"block_size": 5})
    prefix = random_ids(65)
    requests = [{"prompt": prefix + random_ids(count, count)} for count in (1, 7, 8)]
    with watched(GEMMA, target_ids=False, draft=folder, chain=4, prefix_cache=True) as (
        engine,
        logits,
    ):
        engine.generate(prefix, **TRACED | {"max_tokens": 4})
        results = engine.generate_many(requests, **TRACED | {"max_tokens": 12})
    for result in results:
        assert result.stats.cached_tokens == 64
        assert_logits_match(logits, result, SpeculatorsOracle(folder, gemma_oracle))


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        ({}, 7),
        ({"sliding_window_non_causal": True}, 7),
        ({"sample_from_anchor": True}, 8),
        ({AUX: [0, 3, 11], "block_size": 4, f"{LAYER}.model_type": "llama"}, 3),
    ],
    ids=["borrowing", "non-causal", "from-anchor", "llama-config"],
)
def test_speculators_flags_are_honoured(config, longest, tmp_path, gemma_oracle):
    folder = as_speculators(tmp_path / "dflash", config)
    result = check(folder, SpeculatorsOracle(folder, gemma_oracle))
    assert len(result.trace[0]["proposed"]) == longest


def test_options_override_the_taps_and_the_embedding_scale(tmp_path, gemma_oracle):
    config = {IDS: [2, 6, 10], "input_embedding_scale": 3 / 96**0.5}
    oracle = ZLabOracle(variant(DFLASH, tmp_path / "dflash", config), gemma_oracle)
    check(DFLASH, oracle, draft_option={"taps": [3, 7, 11], "embedding_scale": 3})


def test_the_embedding_is_not_scaled_on_a_target_that_does_not_scale_its_own(tmp_path):
    target = random_llama(tmp_path, hidden_size=96, num_hidden_layers=12, initializer_range=0.05)
    with watched(target, target_ids=False, draft=DFLASH, chain=3) as (engine, logits):
        result = engine.generate(PROMPT, **TRACED | {"max_tokens": 6})
    oracle = ZLabOracle(DFLASH, load(target))
    assert_logits_match(logits, result, oracle)


def test_the_plan_says_how_each_layout_was_read(tmp_path, gemma_oracle):
    folder = as_speculators(tmp_path / "dflash", *own_vocabulary(gemma_oracle))
    z_lab, speculators = (plan(GEMMA, draft=each).draft for each in (DFLASH, folder))
    assert z_lab.taps == speculators.taps == (2, 6, 10)
    assert (z_lab.wiring["dialect"], z_lab.wiring["head"]) == ("z-lab", "the target's")
    assert (speculators.wiring["dialect"], speculators.wiring["head"]) == ("speculators", "its own")
    assert (z_lab.suggested_chain, speculators.suggested_chain) == (7, 5)


@pytest.mark.parametrize(("scale", "others"), [(1, [9.798]), (9.8, [1]), (3, [1, 9.798])])
def test_the_rewirings_are_shifted_taps_and_the_other_scales(scale, others):
    draft = plan(GEMMA, draft=DFLASH, draft_option={"embedding_scale": scale}).draft
    shifted = [{"taps": [1, 5, 9]}, {"taps": [3, 7, 11]}]
    assert list(draft.rewirings.values()) == shifted + [{"embedding_scale": s} for s in others]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "'conv_kernel_size' is required"),
        ({"dflash_config.selector_rank": 8}, "'conv_kernel_size' is required"),
        ({"markov_rank": 8}, "missing tensor markov_head"),
        ({"dflash_config.gru_hidden_dim": 8}, "Domino drafters are not implemented"),
        ({"architectures": ["NovelDraftModel"]}, "Novel drafters are not implemented"),
        ({"dflash_config.attention_sinks": True}, "dflash_config.attention_sinks is not impl"),
        ({"attention_bias": True}, "attention_bias .* not implemented"),
        ({"model_type": "laguna"}, "'laguna' layers is not implemented"),
        ({"sliding_window": 4}, "sliding_window shorter than block_size"),
        ({"block_size": 1}, "block_size"),
        ({"dflash_config.mask_token_id": DROP}, "'mask_token_id' is required"),
        ({"dflash_config.mask_token_id": 1024}, "1024 is outside the vocabulary"),
        ({"num_target_layers": 36}, "another target: one of 36 layers"),
        ({"hidden_size": 128}, "another target.* hidden size 128"),
        ({IDS: [1, 5, 12]}, r"another target.* taps \[2, 6, 13\]"),
        ({IDS: [1, 5]}, "tensor fc.weight has shape"),
    ],
)
def test_a_z_lab_checkpoint_that_does_not_fit_is_refused(config, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        plan(GEMMA, draft=variant(DFLASH, tmp_path / "dflash", config))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"speculators_model_type": "xpress"}, {}, "'xpress' drafters are not implemented"),
        ({AUX: None}, {}, f"no {AUX}; set draft option taps"),
        ({"draft_vocab_size": 512}, {}, "512 of 1024 tokens, but no d2t"),
        ({}, {"markov_head.w.weight": torch.ones(2, 2)}, "unexpected tensor markov_head"),
    ],
)
def test_a_speculators_checkpoint_that_does_not_fit_is_refused(config, tensors, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        plan(GEMMA, draft=as_speculators(tmp_path / "dflash", config, tensors))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"taps": [1, 2]}, "reads 3 taps"),
        ({"taps": [1, 2, 13]}, "taps run from 0 to 12"),
        ({"embedding_scale": 0}, "embedding_scale"),
    ],
)
def test_bad_draft_options_are_refused(option, message):
    with pytest.raises(ConfigError, match=message):
        plan(GEMMA, draft=DFLASH, draft_option=option)
