"""Small engines, and requests that exercise every sampling parameter."""

import dist_specdec
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPTS = [case["prompt_ids"][:70] for case in expected_cases(GEMMA_HEAD)]
SAMPLINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.3, "top_k": 20, "min_p": 0.02},
    {"temperature": 0.9, "top_k": 700, "top_p": 0.95, "repetition_penalty": 1.3},
    {"temperature": 1.0, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    {"frequency_penalty": 2.0},
]
REQUESTS = [
    {"prompt": prompt, "seed": seed, "max_tokens": 48, "min_tokens": 44, **SAMPLINGS[seed % 6]}
    for seed, prompt in enumerate(PROMPTS)
]


def start(**options):
    defaults = {"draft": GEMMA_HEAD, "chain": 3, "dtype": "float32", "runtime": "local"}
    return dist_specdec.start(GEMMA, **{**defaults, "device": "cpu", **options})


def token_ids(results):
    assert [result.error for result in results] == [None] * len(results)
    return [result.token_ids for result in results]


def preemptions(results):
    return sum(result.stats.preemptions for result in results)
