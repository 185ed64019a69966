"""Checks of an engine against one on the torch kernels, which rounds differently."""

from itertools import takewhile

import torch

from dist_specdec.results import Result
from dist_specdec.tools.gpu_check.exactness import PROMPTS, Decode
from dist_specdec.tools.gpu_check.inline_engine import random_request

_BF16_ERROR = 0.05  # of a row's spread, as a root mean square
_DRAFTED_PROMPTS = range(3, 75, 3)  # their lengths, within a window and past it
_CHAIN = 3
# Rounding flips about one greedy draft in ten, and those after it. A drafter whose first step alone
# is right stays under a third.
_LEAST_AGREEMENT = 0.5


def assert_logits_are_near(decode: Decode, reference: Decode, vocab: int) -> None:
    """Fail unless each prompt's logits differ by no more than bf16's rounding explains."""
    requests = [
        random_request(vocab, index, length, max_tokens=1, logprobs=vocab)
        for index, length in enumerate(PROMPTS)
    ]
    found, expected = _first_rows(decode(requests)), _first_rows(reference(requests))
    error = (found - expected).square().mean().sqrt() / expected.std(-1).mean()
    if not error < _BF16_ERROR:
        raise AssertionError(f"logits are off by {error:.1%} of their spread")


def assert_drafts_are_near(decode: Decode, reference: Decode, vocab: int) -> None:
    """Fail unless the first greedy chain after a prompt is mostly the reference's.

    No other check sees a drafter that computes wrongly, since its drafts never change the output.
    """
    requests = [
        random_request(vocab, index, length, max_tokens=_CHAIN + 2, chain=_CHAIN, trace=True)
        for index, length in enumerate(_DRAFTED_PROMPTS)
    ]
    agreeing = 0
    for found, expected in zip(decode(requests), reference(requests), strict=True):
        pairs = zip(_first_chain(found), _first_chain(expected), strict=True)
        agreeing += len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if agreeing < _LEAST_AGREEMENT * (drafts := _CHAIN * len(requests)):
        raise AssertionError(f"only {agreeing} of {drafts} drafts are the reference's")


def _first_rows(results: list[Result]) -> torch.Tensor:
    """Every token's log-probability after each prompt: `[prompts, vocab]`."""
    tops = [row.top for result in results for row in result.logprobs or ()]
    return torch.tensor([[top[token] for token in sorted(top)] for top in tops])


def _first_chain(result: Result) -> list[int]:
    assert result.trace
    return result.trace[0]["proposed"]
