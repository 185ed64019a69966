"""Multi-token prediction in both forms, against transformers' modules."""

import logging
from itertools import cycle

import pytest
import torch

from dist_specdec import CheckpointError, ConfigError
from tests.builders import (
    DROP,
    dictate_chains,
    local,
    plan,
    random_ids,
    read_tensors,
    threaded,
    variant,
)
from tests.drafters.watching import HOT, assert_logits_match, assert_rounds_vary, watched
from tests.models.latent_models import to_fp8
from tests.models.mtp_models import FAMILIES, TRAINED, family_maker, transformers_oracle
from tests.models.oracles import assert_matches
from tests.support import GEMMA

MTP = {"method": "mtp", "chain": 3}
TEXTS = ["The return statement", "A class definition", "When an exception is", "If the value of"]
SAMPLED = {"raw": True, "max_tokens": 96, "temperature": 0.7, "seed": 1, "trace": True}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return family_maker(tmp_path_factory)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("modules", "form"), [(1, "repeated"), (3, "per_depth")])
def test_draft_logits_match_over_ten_rounds(name, modules, form, family):
    built = family(name, modules)
    with watched(built.folder, **MTP, max_batch_tokens=11) as (engine, seen):
        result = engine.generate(random_ids(23), **HOT | {"max_tokens": 48})
    assert_rounds_vary(result)
    assert_logits_match(result, seen, getattr(built.oracle, form))


@pytest.mark.parametrize(
    ("name", "modules", "form", "options"),
    [
        ("glm4_moe", 1, "repeated", {"tp": 2}),
        ("glm4_moe", 1, "per_depth", {"draft_placement": "dedicated", "max_batch_tokens": 1}),
        ("deepseek_v32", 3, "per_depth", {"tp": 2, "chain": 2}),
        ("exaone_moe", 3, "per_depth", {"tp": 2, "draft_tp": 1, "chain": 5}),
        ("nemotron_h", 3, "repeated", {"tp": 3, "draft_tp": 2}),
        ("nemotron_h", 3, "per_depth", {"tp": 2, "draft_placement": "dedicated"}),
    ],
)
def test_any_form_runs_under_any_mapping(name, modules, form, options, family):
    built = family(name, modules)
    with watched(built.folder, **MTP | options, draft_option={"form": form}) as (engine, seen):
        result = engine.generate(random_ids(1), **HOT | {"max_tokens": 14})
    assert len(result.trace[0]["proposed"]) == (MTP | options)["chain"]
    assert_logits_match(result, seen, getattr(built.oracle, form))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bf16_batch_with_rejections_at_every_depth_equals_plain_decoding_bit_for_bit(
    name, family
):
    folder = family(name, 3).folder
    requests = [
        {"prompt": random_ids(size, size), "seed": size, "temperature": 3 * (size > 1)}
        for size in (1, 5, 17, 30, 41)
    ]
    shared = {"max_tokens": 24, "ignore_eos": True, "logprobs": 4, "frequency_penalty": 0.3}
    with local(folder, dtype="bfloat16", max_batch=1) as engine:
        plain = [each.logprobs for each in engine.generate_many(requests, **shared)]
    for form in ("repeated", "per_depth"):
        options = MTP | {"draft_option": {"form": form}, "max_batch_tokens": 19}
        with local(folder, dtype="bfloat16", **options) as engine:
            results = engine.generate_many(requests, **shared, trace=True)
        assert [each.logprobs for each in results] == plain
        rounds = [each for result in results for each in result.trace if each["proposed"][2:]]
        assert {each["accepted"] for each in rounds} == {0, 1, 2, 3}


@pytest.mark.parametrize("form", ["repeated", "per_depth"])
def test_a_cached_prefix_holds_no_row_that_another_continuation_built(form, family):
    built, stem = family("exaone_moe", 3), random_ids(40)
    options = MTP | {"draft_option": {"form": form}, "prefix_cache": True, "max_batch_tokens": 16}
    with watched(built.folder, **options) as (engine, seen):
        first = engine.generate(stem[:30], **HOT)
        text, cached = first.prompt_token_ids + first.token_ids, []
        for cut in (48, 49, 50, 51, 33, 35):
            result = engine.generate(text[:cut] + [7] * 4, **HOT | {"max_tokens": 7})
            assert_logits_match(result, seen, getattr(built.oracle, form))
            cached.append(result.stats.cached_tokens)
    assert cached == {"repeated": [32, 48, 48, 48, 32, 32]}.get(form, [32, 32, 32, 48, 16, 32])


@pytest.mark.parametrize("form", ["repeated", "per_depth"])
def test_drafts_are_the_same_after_rests_short_chains_and_preemption(form, family, monkeypatch):
    built, lengths = family("glm4_moe", 3), cycle([3, 1, 3, 0, 3, 0, 0, 2, 3, *[0] * 7])
    dictate_chains(monkeypatch, lengths)
    monkeypatch.setattr("dist_specdec.driver.draft_cursor.MAX_LAG", 5)
    layers = 3 + (1 if form == "repeated" else 3)
    options = {"draft_option": {"form": form}, "kv_cache_memory": 8 * layers * 8192}
    with watched(built.folder, method="mtp", max_seq_len=64, **options) as (engine, seen):
        results = engine.generate_many([random_ids(13 + n, n) for n in range(3)], **HOT)
    assert any(each.stats.preemptions for each in results)
    for result in results:  # a resumed prefill emits a token that the trace does not show
        ids = result.prompt_token_ids + result.token_ids
        starts = [tuple(ids[:n]) for n in range(len(ids)) if (tuple(ids[:n]), 0) in seen]
        chains = [each["proposed"] for each in result.trace if each["proposed"]]
        assert len(chains) >= 3
        for known, drafts in zip(starts, chains, strict=True):
            ours = torch.stack([seen[known, depth] for depth in range(len(drafts))])
            expected = getattr(built.oracle, form)(list(known), drafts)
            torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)


def test_block_scaled_fp8_modules_and_reordered_heads_load_as_their_values(family, tmp_path):
    built, packed, values = family("glm4_moe", 1), {}, {}
    for name, weight in built.stored.items():
        if name.endswith("_proj.weight") and "eh_proj" not in name:
            packed[name], packed[f"{name}_scale_inv"], values[name] = to_fp8(weight, (16, 16))
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 16]}
    folder = variant(built.folder, tmp_path / "fp8", {"quantization_config": scheme}, packed)
    oracle = transformers_oracle(variant(built.folder, tmp_path / "plain", tensors=values))
    with watched(folder, **MTP) as (engine, seen):
        result = engine.generate(random_ids(20), max_tokens=6, logprobs=20, trace=True)
    assert_matches(result, oracle.target)
    assert_logits_match(result, seen, oracle.repeated)


@pytest.mark.parametrize("name", ["exaone_moe", "nemotron_h"])
def test_warming_up_as_on_a_gpu_leaves_no_trace(name, family):
    built = family(name, 3)
    with threaded(built.folder, **MTP, max_batch=1, max_batch_tokens=16) as (engine, ranks):
        before = engine.generate(random_ids(20), **HOT | {"max_tokens": 8})
        ranks.ranks[0].warm_up()
        after = engine.generate(random_ids(20), **HOT | {"max_tokens": 8})
    assert (after.token_ids, after.trace) == (before.token_ids, before.trace)


def test_trained_modules_are_accepted_at_all_three_depths(tmp_path):
    def acceptance(folder):
        with watched(folder, **MTP, tokenizer_path=GEMMA) as (engine, seen):
            results = engine.generate_many(TEXTS, **SAMPLED)
        stats = [each.stats for each in results]
        counts = torch.tensor([[each.accepted, each.reached] for each in stats]).sum(0)
        return counts[0] / counts[1], results[0], seen

    rates, result, seen = acceptance(TRAINED)
    assert_logits_match(result, seen, transformers_oracle(TRAINED).per_depth)
    assert rates.min() > 0.6 and rates.max() < 1
    # Shared noise makes any drafter agree at times, so compare with a spoilt last module.
    name = "model.layers.4.eh_proj.weight"
    spoilt = {name: read_tensors(TRAINED)[name].flip(1)}
    assert acceptance(variant(TRAINED, tmp_path / "spoilt", tensors=spoilt))[0][2] < rates[2] / 2


def test_without_the_method_the_modules_are_skipped_and_the_log_names_it(family, caplog):
    with caplog.at_level(logging.INFO, "dist_specdec"):
        plan(family("nemotron_h", 0).folder)
        assert "--method mtp" not in caplog.text
        assert plan(family("nemotron_h", 1).folder).draft is None
    assert "--method mtp" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"draft": GEMMA}, "takes no draft"),
        ({"draft_option": {"form": "vanilla"}}, "form"),
        ({"draft_option": {"form": "repeated", "depths": 2}}, "needs form=per_depth"),
    ],
)
def test_a_wrong_option_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        plan(TRAINED, method="mtp", tokenizer_path=GEMMA, **options)


def test_a_target_without_usable_modules_is_refused(family, tmp_path):
    bare, extra = family("nemotron_h", 0).folder, {"model.layers.4.hnorm.weight": DROP}
    cases = {
        "not gemma4": GEMMA,
        "num_nextn_predict_layers is 0": bare,
        "no MTP tensors": variant(bare, tmp_path / "a", {"num_nextn_predict_layers": 1}),
        r"missing tensor model\.layers\.4\.hnorm": variant(TRAINED, tmp_path / "b", None, extra),
        "unexpected tensor": variant(TRAINED, tmp_path / "c", {"num_nextn_predict_layers": 2}),
    }
    for words, folder in cases.items():
        with pytest.raises(CheckpointError, match=words):
            plan(folder, method="mtp", tokenizer_path=GEMMA)
