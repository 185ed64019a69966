"""A hit changes neither the target's logits nor the drafter's proposals. The window is 32."""

from itertools import count

import pytest

from tests.client.engines import PROMPTS, start
from tests.support import GEMMA, GEMMA_HEAD

TEXT = [token for prompt in PROMPTS[2:] for token in prompt[1:]]
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1024, "trace": True}


class Pair:
    """An engine with a prefix cache, checked against one without."""

    def __init__(self, warm, cold, has_head):
        self.warm, self.cold, self.has_head = warm, cold, has_head
        self._marks = count(500)

    def fresh(self, length):
        """A prompt that shares no page with any before it."""
        return [2, next(self._marks), *TEXT][:length]

    def generate(self, prompt, **params):
        found, wanted = (e.generate(prompt, **OPTIONS | params) for e in (self.warm, self.cold))
        assert wanted.stats.cached_tokens == 0
        assert (found.token_ids, found.trace) == (wanted.token_ids, wanted.trace)
        assert (found.logprobs == wanted.logprobs) is True  # spares pytest a very long diff
        return found

    def cached(self, prompt, **params):
        return self.generate(prompt, **params).stats.cached_tokens


@pytest.fixture(scope="module", params=[GEMMA_HEAD, GEMMA], ids=["head", "model"])
def pair(request):
    options = {"draft": request.param, "dtype": "bfloat16"}
    with start(**options) as warm, start(prefix_cache=False, **options) as cold:
        yield Pair(warm, cold, request.param == GEMMA_HEAD)


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (64, 48), (100, 96)])
def test_a_repeated_prompt_is_cached_but_for_its_last_token(pair, length, cached):
    prompt = pair.fresh(length)
    assert [pair.cached(prompt), pair.cached(prompt)] == [0, cached]


@pytest.mark.parametrize("shared", [16, 17, 48, 49])
def test_a_heads_page_also_depends_on_the_token_after_it(pair, shared):
    prompt = pair.fresh(60)
    pair.generate(prompt)
    assert pair.cached(prompt[:shared] + TEXT[100:110]) == (shared - pair.has_head) // 16 * 16


def test_a_prompt_that_diverges_more_than_a_window_back_still_hits(pair):
    prompt = pair.fresh(200)
    pair.generate(prompt)
    assert pair.cached(prompt[:70] + TEXT[:20]) == 64


def test_a_prompt_that_diverges_where_the_window_was_evicted_starts_again(pair):
    options = {"dtype": "bfloat16", "max_batch": 1, "max_batch_tokens": 16, "max_seq_len": 256}
    with start(draft=GEMMA_HEAD if pair.has_head else GEMMA, **options) as small:
        pair = Pair(small, pair.cold, pair.has_head)
        prompt = pair.fresh(200)
        pair.generate(prompt, max_tokens=4)
        assert pair.cached(prompt + TEXT[:5], max_tokens=4) == 192
        assert pair.cached(prompt[:70] + TEXT[:20]) == 0


def test_pages_that_the_drafter_never_wrote_are_no_hit_for_it(pair):
    prompt = pair.fresh(70)
    pair.generate(prompt, chain=0)
    assert pair.cached(prompt, chain=0) == 64
    # A head needs the target's pass over those rows again; a model reads them by itself.
    assert pair.cached(prompt) == (0 if pair.has_head else 64)
    assert pair.cached(prompt) == 64


def test_a_continuation_hits_the_pages_that_decoding_wrote(pair):
    prompt = pair.fresh(20)
    first = pair.generate(prompt, max_tokens=70, temperature=1, seed=1)
    assert pair.cached(prompt + first.token_ids + TEXT[:9]) == 80


def test_a_second_chat_turn_prefills_only_what_is_new(pair):
    messages = [{"role": "user", "content": "What does a generator function return? " * 8}]
    first = pair.generate(messages)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    second = pair.generate(messages)
    history = zip(first.prompt_token_ids + first.token_ids, second.prompt_token_ids, strict=False)
    shared = next(index for index, (old, new) in enumerate(history) if old != new)
    assert second.stats.cached_tokens == (shared - pair.has_head) // 16 * 16 > 64
