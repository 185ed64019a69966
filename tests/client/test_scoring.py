"""`prompt_logprobs`: transformers' values, and the very bits that generation reports."""

import pytest
import torch

from dist_specdec import RequestError
from dist_specdec.config.plan import SAMPLED_AT_ONCE
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.layers.vocabulary import Vocabulary
from tests.builders import ThreadRanks, local, random_ids, threaded
from tests.client.engines import PROMPTS, SAMPLINGS, token_ids
from tests.rank.requests import DRAFTS
from tests.support import GEMMA, GEMMA_HEAD

SCORE = {"prompt_logprobs": 4, "max_tokens": 0}
# Plain, with chains and with trees. The bias and the penalties must not show in what is reported.
SHAPES = [{"chain": 0}, {"chain": 3}, {"chain": 4, "tree": 9, "logit_bias": {300: 4}}]
SAMPLED = [
    {"prompt": PROMPTS[n], "seed": n, **SAMPLINGS[n], **SHAPES[n % len(SHAPES)]} for n in range(6)
]


def sample(engine, requests=SAMPLED):
    results = engine.generate_many(requests, max_tokens=20, ignore_eos=True, logprobs=4)
    assert any(any(result.stats.accepted) for result in results)
    return results


def assert_rescored_alike(engine, outputs, **params):
    """Score each prompt with its output, beside requests that decode. Returns those results."""
    texts = [output.prompt_token_ids + output.token_ids for output in outputs]
    mates = [{"prompt": prompt[:9], "max_tokens": 12} for prompt in PROMPTS[:2]]
    scored = [{"prompt": text, **SCORE, **params} for text in texts]
    results = engine.generate_many(mates + scored)[len(mates) :]
    for result, output in zip(results, outputs, strict=True):
        assert result.prompt_logprobs[len(output.prompt_token_ids) :] == output.logprobs
    return results


@pytest.fixture(scope="module")
def outputs(gemma):
    return sample(gemma)


def test_scores_are_those_of_transformers(gemma, gemma_oracle):
    """This model caps its logits. The longest prompt outruns its window, and takes three turns."""
    prompts = [random_ids(length, length) for length in (2, 17, 2 * SAMPLED_AT_ONCE + 9, 1)]
    for prompt, result in zip(prompts, gemma.generate_many(prompts, **SCORE), strict=True):
        assert (result.finish_reason, result.token_ids, result.text) == ("length", [], "")
        first, *entries = result.prompt_logprobs
        assert first is None and [entry.token_id for entry in entries] == prompt[1:]
        rows = gemma_oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        for entry, row in zip(entries, rows, strict=True):
            assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
            assert list(entry.top.values()) == pytest.approx(row.topk(4).values.tolist(), abs=1e-3)
            assert list(entry.top.values()) == pytest.approx(row[[*entry.top]].tolist(), abs=1e-3)


def test_scoring_an_output_gives_the_bits_that_were_reported_with_it(gemma, outputs):
    """Its pages are in the prefix cache, which has no logits."""
    for params in {}, {"max_tokens": 3}:
        results = assert_rescored_alike(gemma, outputs, **params)
        assert not any(result.stats.cached_tokens for result in results)


@pytest.mark.native
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "max_batch_tokens": 50},
        {"tp": 3, "draft": DRAFTS["dflash"], "chain": 3},
        {"draft": DRAFTS["model"], "draft_placement": "dedicated", "chain": 2},
    ],
    ids=["chunks at TP 2", "DFlash at TP 3", "a drafter on a rank of its own"],
)
def test_the_bits_are_the_same_on_other_ranks_and_beside_other_drafters(outputs, options):
    with threaded(GEMMA, **options) as (engine, _):
        assert_rescored_alike(engine, outputs[:3], max_tokens=2)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"kernels": "torch"}], ids=["bfloat16", "torch"]
)
def test_the_bits_are_the_same_in_other_arithmetic(options):
    with local(GEMMA, draft=GEMMA_HEAD, max_batch_tokens=70, **options) as engine:
        assert_rescored_alike(engine, sample(engine, SAMPLED[:3]))


class LostInMidPrefill(ThreadRanks):
    """Ranks that are lost once, with the answer to a prompt's second chunk."""

    replaceable = True

    def step(self, step, meanwhile):
        result = super().step(step, meanwhile)
        if len(self.steps) == 2:
            raise RankLost("rank 0 died")
        return result


@pytest.mark.native
def test_a_restart_in_mid_prefill_changes_no_score(gemma):
    with threaded(GEMMA, LostInMidPrefill, max_batch_tokens=24) as (engine, ranks):
        result = engine.generate(PROMPTS[5], **SCORE)
    assert result.prompt_logprobs == gemma.generate(PROMPTS[5], **SCORE).prompt_logprobs
    scored = [len(step.work[0].scored) for step in ranks.steps]
    assert scored == [24, 24, 0, 0, 0, 24, 13]  # the canary's two steps follow the restart


def test_scoring_leaves_the_output_alone_and_fills_the_prefix_cache(gemma):
    prompt, params = random_ids(50, 99), {"max_tokens": 8, "temperature": 1, "seed": 1}
    scored = gemma.generate(prompt, prompt_logprobs=0, **params)
    plain = gemma.generate(prompt, **params)
    assert token_ids([scored]) == token_ids([plain])
    assert plain.stats.cached_tokens and plain.prompt_logprobs is None
    assert [entry.top for entry in scored.prompt_logprobs[1:]] == [{}] * 49


def test_a_prompt_that_was_only_read_is_cached_for_the_target_but_not_for_its_head(gemma):
    prompt = random_ids(50, 98)
    assert gemma.generate(prompt, max_tokens=0).token_ids == []
    hits = [gemma.generate(prompt, max_tokens=8, chain=n).stats.cached_tokens for n in (0, 3)]
    assert hits == [48, 0]


def test_a_round_in_halves_scores_its_batch_mates_prompts(gemma, outputs):
    json = {"json_schema": {"type": "array", "minItems": 300}, "max_tokens": 300}
    with gemma.stream("A list:", **json) as constrained:
        next(constrained)
        assert_rescored_alike(gemma, outputs[:2])


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_a_streams_first_delta_has_the_scores(gemma, max_tokens):
    first, *rest = gemma.stream(PROMPTS[0], prompt_logprobs=1, max_tokens=max_tokens)
    assert len(first.prompt_logprobs) == len(PROMPTS[0])
    assert first.prompt_logprobs == [first, *rest][-1].result.prompt_logprobs
    assert bool(rest) == bool(max_tokens) and all(d.prompt_logprobs is None for d in rest)


def test_only_a_turns_logits_are_computed_at_once(gemma, monkeypatch):
    rows, logits = [], Vocabulary.logits
    monkeypatch.setattr(Vocabulary, "logits", lambda v, x: rows.append(len(x)) or logits(v, x))
    gemma.generate(random_ids(3 * SAMPLED_AT_ONCE + 6), **SCORE)
    assert rows == [SAMPLED_AT_ONCE] * 3 + [5]


def test_a_prompt_may_fill_max_seq_len_if_nothing_is_generated(outputs):
    text = outputs[0].prompt_token_ids + outputs[0].token_ids
    with local(GEMMA, max_seq_len=len(text)) as engine:
        assert engine.generate(text, **SCORE).prompt_logprobs[-20:] == outputs[0].logprobs
        for prompt, max_tokens in (text, 1), ([*text, 5], 0):
            with pytest.raises(RequestError, match=f"has {len(prompt)} tokens"):
                engine.generate(prompt, prompt_logprobs=0, max_tokens=max_tokens)


def test_too_large_a_result_is_refused_with_the_most_that_would_do(gemma):
    with pytest.raises(RequestError, match="at most 524,") as refusal:
        gemma.generate([5] * 2000, prompt_logprobs=525, max_tokens=0)
    assert refusal.value.param == "prompt_logprobs"
