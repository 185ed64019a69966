"""DSpark and DFlash 2 against their authors' code, in each layout."""

import math
from functools import cache, partial

import pytest
import torch

from dist_specdec.errors import CheckpointError
from dist_specdec.kernels.interface import Kernels
from tests.builders import DROP, local, plan, random_ids, read_tensors, threaded, variant
from tests.drafters.block_oracles import (
    DeepSpecGemma,
    DeepSpecQwen,
    SpecForge,
    SpeculatorsDFlash2,
    SpeculatorsDSpark,
    ZLabDFlash2,
)
from tests.drafters.logit_oracles import TRACED, tokens_a_round
from tests.drafters.red_hat_blocks import TAPS, GemmaWithBlocks
from tests.drafters.test_resized import SIZES, prompt_for, resize
from tests.drafters.test_tree_search import assert_trees_match
from tests.drafters.watching import assert_rounds_vary, watched
from tests.models.oracles import proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPT = expected_cases(GEMMA_HEAD)[1]["prompt_ids"]
KEPT = torch.arange(1024) % 3 > 0  # a draft vocabulary of two tokens in three
HOT = {"temperature": 4, "seed": 1}  # so that layers which were not trained for it are accepted too
RECURRENT = partial(SpeculatorsDSpark, kept=KEPT, markov_head_type="rnn", sample_from_anchor=False)
SCALED = partial(ZLabDFlash2, output_multiplier=0.6, final_logit_softcapping=9.0)


def assert_logits_match(result, found, oracle, greedy=True):
    """Rows are compared as log-probabilities, since a constant in one changes nothing."""
    ids = result.prompt_token_ids + result.token_ids
    seen = oracle.read(ids)
    for known, drafts in proposals(result).items():
        ours = torch.stack([found[tuple(ids[:known]), depth] for depth in range(len(drafts))])
        theirs = oracle.after(seen, ids[:known], drafts[:-1])
        torch.testing.assert_close(ours.log_softmax(1), theirs.log_softmax(1), rtol=0, atol=1e-3)
        assert not greedy or drafts == theirs.argmax(1).tolist()


def check(folder, oracle, params, **options):
    with watched(GEMMA, draft=folder, **{"chain": 16} | options) as (engine, logits):
        result = engine.generate(PROMPT, **TRACED | params)
    assert_logits_match(result, logits, oracle, greedy="temperature" not in params)
    return result


@pytest.mark.parametrize(
    ("make", "params", "longest"),
    [
        (SpeculatorsDSpark, HOT, 8),
        (partial(SpeculatorsDSpark, kept=KEPT, markov_head_type="gated"), HOT, 8),
        (RECURRENT, {}, 7),
        (partial(SpecForge, markov_type="rnn"), HOT, 7),
        (DeepSpecQwen, HOT, 7),
        (DeepSpecGemma, HOT, 5),
        (SpeculatorsDFlash2, {}, 7),
        (SCALED, {}, 7),
    ],
    ids=[
        *("speculators", "gated", "rnn", "SpecForge", "DeepSpec-Qwen3", "DeepSpec-Gemma"),
        *("speculators-dflash2", "z-lab-dflash2"),
    ],
)
def test_logits_match_through_ten_rounds_with_rejections(
    make, params, longest, tmp_path, gemma_oracle
):
    result = check(tmp_path, make(tmp_path, gemma_oracle), params | {"max_tokens": 32})
    assert_rounds_vary(result)
    assert len(result.trace[0]["proposed"]) == longest


@pytest.mark.parametrize(
    "make",
    [
        partial(DeepSpecQwen, markov_type=None),
        partial(DeepSpecGemma, markov_type=None, attention_k_eq_v=False),
        partial(SpeculatorsDFlash2, sample_from_anchor=True, sliding_window_non_causal=False),
        partial(ZLabDFlash2, conv_kernel_size=3, conv_group_size=4, selector_top_k=5),
    ],
    ids=["no-markov-head", "gemma-with-values", "causal-from-anchor", "other-sizes"],
)
def test_other_settings_are_honoured(make, tmp_path, gemma_oracle):
    check(tmp_path, make(tmp_path, gemma_oracle), {"max_tokens": 9})


@pytest.mark.parametrize(
    "make", [RECURRENT, DeepSpecGemma, SCALED], ids=["rnn", "gemma", "dflash2"]
)
@pytest.mark.parametrize(
    "options",
    [{"tp": 3}, {"draft_placement": "dedicated", "kernels": "torch"}],
    ids=["tp3", "dedicated-torch"],
)
def test_logits_are_the_same_on_other_ranks_and_kernels(make, options, tmp_path, gemma_oracle):
    check(tmp_path, make(tmp_path, gemma_oracle), {"max_tokens": 5}, **options)


@pytest.mark.parametrize("make", [RECURRENT, SCALED], ids=["dspark", "dflash2"])
def test_padded_and_recorded_rounds_of_unlike_requests_propose_alike(
    make, tmp_path, gemma_oracle, monkeypatch
):
    oracle = make(tmp_path, gemma_oracle)
    requests = [
        {"prompt": random_ids(3 + chain, chain), "chain": chain, "max_tokens": 2 + chain}
        for chain in (2, 5, 3)
    ]
    requests[2] |= {"temperature": 1, "seed": 2, "top_p": 0.9, "repetition_penalty": 1.2}
    params = {"ignore_eos": True, "trace": True}
    with local(GEMMA, draft=tmp_path) as engine:  # one sequence's rounds are recorded at once
        alone = [engine.generate(**request, **params) for request in requests]
    monkeypatch.setattr(Kernels, "capturable", True)
    with watched(GEMMA, draft=tmp_path) as (engine, logits):
        together = engine.generate_many(requests, **params)
    assert [each.trace for each in together] == [each.trace for each in alone]
    assert_logits_match(together[2], logits, oracle, greedy=False)


@pytest.mark.parametrize(
    "make", [partial(SpecForge, markov_type="rnn"), SCALED], ids=["dspark", "dflash2"]
)
def test_a_trees_nodes_are_the_oracles_choices(make, tmp_path, gemma_oracle, monkeypatch):
    oracle = make(tmp_path, gemma_oracle)
    read = cache(lambda *ids: oracle.read(ids))

    def logits(committed, drafts):
        return oracle.after(read(*committed), committed, drafts)[-1]

    assert_trees_match(GEMMA, tmp_path, logits, monkeypatch)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (RECURRENT, "trimmed"),
        (partial(SpeculatorsDSpark, sample_from_anchor=False), "added"),
        (SCALED, "added"),
    ],
    ids=["dspark-trimmed", "dspark-added", "dflash2-added"],
)
def test_padded_trees_in_bf16_give_plain_decodings_output_on_a_resized_target(
    make, size, tmp_path, gemma_oracle, monkeypatch
):
    monkeypatch.setattr(Kernels, "capturable", True)
    make(tmp_path / "draft", gemma_oracle)
    target, prompt = resize(tmp_path / "target", SIZES[size]), prompt_for(SIZES[size])
    sampled = {"temperature": 0.7, "top_k": 20, "frequency_penalty": 0.1, "seed": 5}
    requests = [
        {"prompt": prompt, "chain": 4, "tree": 9},
        {"prompt": prompt[:9], "chain": 2, "tree": 4} | sampled,
    ]
    params = TRACED | {"max_tokens": 12}
    with threaded(target, draft=tmp_path / "draft", tp=2, dtype="bfloat16") as (engine, _):
        drafted = engine.generate_many(requests, **params)
        plain = engine.generate_many([r | {"chain": 0, "tree": 0} for r in requests], **params)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert tokens_a_round(each.trace for each in drafted) > 1.1
    assert all(
        len(set(each.trace[0]["parents"])) < len(each.trace[0]["parents"]) for each in drafted
    )


@pytest.mark.parametrize(("method", "file_bytes"), [("dspark", 8.39e9), ("dflash2", 5.49e9)])
def test_the_31bs_drafters_plan_with_the_sizes_of_their_published_files(method, file_bytes):
    draft = GemmaWithBlocks(drafter=method).plan(tp=8).draft
    assert (draft.method, draft.taps, draft.longest_chain) == (method, TAPS[method], 7)
    assert set(draft.settings.causal) == {method == "dspark"}
    borrowed = ("embed_tokens.weight", "lm_head.weight") if method == "dflash2" else ()
    stored = [spec for name, spec in draft.checkpoint.manifest.items() if name not in borrowed]
    assert 2 * sum(math.prod(spec.shape) for spec in stored) == pytest.approx(file_bytes, abs=5e6)


def test_dflash2_loads_its_codebooks_under_either_name(tmp_path, gemma_oracle):
    ZLabDFlash2(tmp_path / "saved", gemma_oracle)
    renamed = {}
    for name, tensor in read_tensors(tmp_path / "saved").items():
        if name.endswith("codebook.weight"):
            renamed |= {name: DROP, name.removesuffix(".weight"): tensor}
    published = variant(tmp_path / "saved", tmp_path / "published", tensors=renamed)
    assert len(renamed) == 4 and plan(GEMMA, draft=published).draft.method == "dflash2"


@pytest.mark.parametrize(
    ("make", "config", "message"),
    [
        (SpecForge, {"dflash_config.markov_head_type": "mlp"}, "markov_head_type"),
        (SpecForge, {"dflash_config.markov_head_type": "gated"}, "missing .*gate_proj"),
        (SpecForge, {"dflash_config.markov_rank": 0}, "unexpected tensor markov_head"),
        (SpecForge, {"dflash_config.attention_mode": "mla"}, "attention_mode"),
        (SpecForge, {"dflash_config.projector_type": "other"}, "projector_type"),
        (SpecForge, {"dflash_config.selector_rank": 8}, "selector_rank is not implemented"),
        (SpecForge, {"model_type": "deepseek_v4"}, "'deepseek_v4' layers is not implemented"),
        (DeepSpecQwen, {"target_layer_ids": DROP}, "lists no target_layer_ids"),
        (DeepSpecQwen, {"block_size": DROP}, "'block_size' is required"),
        (DeepSpecQwen, {"layer_types": ["sliding_attention"] * 3}, "sliding layers are not"),
        (DeepSpecGemma, {"enable_moe_block": True}, "enable_moe_block .* not implemented"),
        (ZLabDFlash2, {"dflash_config.conv_group_size": 5}, "5 does not divide hidden_size 96"),
        (ZLabDFlash2, {"dflash_config.conv_kernel_size": 3}, "tensor .*_conv.* has shape"),
        (ZLabDFlash2, {"dflash_config.selector_top_k": 65}, "selector_top_k"),
        (ZLabDFlash2, {"dflash_config.use_swa": True}, "use_swa is not implemented"),
        (SpeculatorsDFlash2, {"draft_vocab_size": 512}, "needs all 1024 tokens"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(make, config, message, tmp_path, gemma_oracle):
    make(tmp_path / "sound", gemma_oracle)
    with pytest.raises(CheckpointError, match=message):
        plan(GEMMA, draft=variant(tmp_path / "sound", tmp_path / "edited", config))


def test_deepspecs_taps_run_from_the_embedding_to_the_last_layers_output(tmp_path, gemma_oracle):
    DeepSpecQwen(tmp_path / "sound", gemma_oracle)
    edited = variant(tmp_path / "sound", tmp_path / "edited", {"target_layer_ids": [-1, 4, 11]})
    assert plan(GEMMA, draft=edited).draft.taps == (0, 5, 12)
