"""Checks that an engine gives plain decoding's very bits, however it batches and speculates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.request import Request
from dist_specdec.results import Result
from dist_specdec.tools.gpu_check.inline_engine import random_request

Decode = Callable[[Sequence[Request]], list[Result]]  # runs requests together, results in order

OPTIONS = {
    "max_batch": 4,
    "max_batch_tokens": 288,  # so many rows of 1,024 values are over 1 MiB, and summed in slices
    "max_seq_len": 512,
    "kv_cache_memory": "512MiB",  # several engines share a GPU
    "prefix_cache": False,
}
PROMPTS = (5, 70, 31, 300)  # their lengths; the last takes two chunks
_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.5}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k, top-p and penalties": {"temperature": 0.9, "top_k": 64, "top_p": 0.95, **_PENALTIES},
    # The noise, which a drafter shares with its target, outweighs the logits of both. So even a
    # random drafter is mostly right, if few of 1,024 tokens are cut off.
    "hot": {"temperature": 8, "top_k": 960, "top_p": 0.98, **_PENALTIES},
}
_TOP = 4  # log-probabilities that are compared at each position, besides the token's own
_TOKENS = 12  # in an output, unless drafts are guessed
_AFTER_ERROR = 4  # tokens from a wrong guess on: they read rows that rejected drafts had written
_LONGEST = 2 * MAX_CHAIN + 1 + _AFTER_ERROR
_CHAIN = 4
_TREE = 15
_LEAST_ACCEPTED = 0.3  # of the drafts that are reached when hot; about 0.7 is usual


@dataclass(frozen=True)
class Case:
    """A prompt, by its place in `PROMPTS`, and the name of one of `SAMPLINGS`."""

    prompt: int
    sampling: str


# A batch for each way of sampling, since each may have a graph of its own, and one with them all.
BATCHES = {name: [Case(prompt, name) for prompt in range(len(PROMPTS))] for name in SAMPLINGS}
BATCHES["mixed"] = [Case(prompt, name) for prompt, name in enumerate(SAMPLINGS)]


class Baseline:
    """Plain decoding of each case, alone in its batch, and comparisons of an engine with that.

    Each comparison is made with log-probabilities, which show a change in the last bit, and
    without, which is the path that most requests take.
    """

    def __init__(self, decode: Decode, vocab: int) -> None:
        self._decode = decode
        self._vocab = vocab
        self._outputs: dict[Case, Result] = {}

    def assert_batching_changes_nothing(self, decode: Decode) -> None:
        for batch, logprobs in product(BATCHES.values(), (_TOP, None)):
            self._compare(decode, batch, chain=0, logprobs=logprobs)

    def assert_guesses_change_nothing(self, decode: Decode) -> None:
        """Feed the plain output back as drafts, so that every accepted length occurs.

        The prefill verifies `MAX_CHAIN` right drafts. The round after it meets one wrong draft, at
        another depth in each request. One more request has its wrong draft in the prefill.
        """
        lengths = range(MAX_CHAIN + 1)
        errors = [MAX_CHAIN + 1 + length for length in lengths] + [MAX_CHAIN // 2]
        for sampling, logprobs in product(SAMPLINGS, (_TOP, None)):
            case = Case(0, sampling)
            results = decode([self._misguessed(case, error, logprobs) for error in errors])
            for error, result in zip(errors, results, strict=True):
                how = f"a wrong guess at token {error}"
                self._assert_plain(case, result, error + _AFTER_ERROR, how)
            accepted = {(result.trace or [])[1]["accepted"] for result in results[:-1]}
            if missing := set(lengths) - accepted:
                raise AssertionError(f"no round accepted just {sorted(missing)} guessed drafts")

    def assert_chains_change_nothing(self, decode: Decode) -> None:
        """Run the drafter's own chains, and fail too if few of its drafts are accepted."""
        hot = []
        for (name, batch), logprobs in product(BATCHES.items(), (_TOP, None)):
            results = self._compare(decode, batch, chain=_CHAIN, logprobs=logprobs)
            if name == "hot":
                hot += results
        for chain in (1, 2 * _CHAIN):
            hot += self._compare(decode, BATCHES["hot"], chain=chain, logprobs=_TOP)
        _assert_accepted(hot, _LEAST_ACCEPTED)

    def assert_trees_change_nothing(self, decode: Decode) -> None:
        """Run the drafter's trees, and fail too if they are all chains, or seldom right."""
        results = []
        for name, logprobs in ("hot", _TOP), ("mixed", None):
            batch = BATCHES[name]
            results += self._compare(decode, batch, chain=_CHAIN, tree=_TREE, logprobs=logprobs)
        _assert_accepted(results[: len(PROMPTS)], _LEAST_ACCEPTED)
        parents = (each["parents"] for result in results for each in result.trace or [])
        if all(len(set(own)) == len(own) for own in parents):
            raise AssertionError("no tree branched")

    def assert_graphs_change_nothing(self, replayed: Decode, eager: Decode) -> None:
        """Compare the drafts too, which no output depends on."""
        for batch, logprobs in product(BATCHES.values(), (_TOP, None)):
            found = self._compare(replayed, batch, chain=_CHAIN, logprobs=logprobs)
            expected = self._compare(eager, batch, chain=_CHAIN, logprobs=logprobs)
            if [result.trace for result in found] != [result.trace for result in expected]:
                raise AssertionError("replayed rounds propose other drafts than eager ones")

    def assert_greedy_drafts_are_all_accepted(self, decode: Decode) -> None:
        """For a target that is its own draft model, whose passes then give the same bits twice."""
        _assert_accepted(self._compare(decode, BATCHES["greedy"], chain=_CHAIN), least=1)

    def _compare(self, decode: Decode, batch: Sequence[Case], **params: Any) -> list[Result]:
        """Run a batch with these parameters, and fail unless each result is plain decoding's."""
        results = decode([self._request(case, **params) for case in batch])
        for case, result in zip(batch, results, strict=True):
            self._assert_plain(case, result, _TOKENS, f"a batch with {params}")
        return results

    def _request(self, case: Case, **params: Any) -> Request:
        params = {"max_tokens": _TOKENS, "trace": True, **SAMPLINGS[case.sampling], **params}
        return random_request(self._vocab, case.prompt, PROMPTS[case.prompt], **params)

    def _plain(self, case: Case) -> Result:
        if case not in self._outputs:
            length = _LONGEST if case.prompt == 0 else _TOKENS  # the first is the one guessed at
            request = self._request(case, max_tokens=length, chain=0, logprobs=_TOP)
            (self._outputs[case],) = self._decode([request])
        return self._outputs[case]

    def _misguessed(self, case: Case, error: int, logprobs: int | None) -> Request:
        """A request whose guess is the plain output, but for the token at `error`."""
        guess = list(self._plain(case).token_ids)
        guess[error] = (guess[error] + 1) % self._vocab
        request = self._request(case, max_tokens=error + _AFTER_ERROR, chain=1, logprobs=logprobs)
        return replace(request, guess=tuple(guess))

    def _assert_plain(self, case: Case, result: Result, length: int, how: str) -> None:
        plain = self._plain(case)
        assert plain.logprobs
        where = f"{how} ({case.sampling}, a prompt of {PROMPTS[case.prompt]} tokens)"
        if result.token_ids != plain.token_ids[:length]:
            expected = plain.token_ids[:length]
            raise AssertionError(f"{where} changed the tokens {expected} to {result.token_ids}")
        if result.logprobs is not None:
            for row, expected_row in zip(result.logprobs, plain.logprobs[:length], strict=True):
                if row != expected_row:
                    raise AssertionError(f"{where} changed {expected_row} to {row}")


def _assert_accepted(results: Sequence[Result], least: float) -> None:
    """Fail unless at least this share of the drafts that were reached were accepted."""
    accepted = sum(sum(result.stats.accepted) for result in results)
    reached = sum(sum(result.stats.reached) for result in results)
    if not reached or accepted < least * reached:
        raise AssertionError(f"only {accepted} of {reached} drafts were accepted")
