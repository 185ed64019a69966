"""`logit_bias` against transformers, and `top_p=0`."""

import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from tests.builders import local, threaded
from tests.client.engines import PROMPTS, token_ids
from tests.support import GEMMA

THOUGHT = Tokenizer.from_file(str(GEMMA / "tokenizer.json")).token_to_id("<|channel>")
_RNG = random.Random(0)
BIASES = {token: _RNG.uniform(-6, 6) for token in _RNG.sample(range(200, 1024), 600)}
PARAMS = {"max_tokens": 20, "ignore_eos": True, "repetition_penalty": 1.5, "seed": 1}
SHAPES = [{"chain": 0}, {"chain": 3}, {"chain": 4, "tree": 9}, {"chain": "auto"}]


def test_the_bias_comes_before_the_penalties_as_in_transformers(gemma, gemma_oracle):
    steps = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor([[[k], v] for k, v in BIASES.items()]),
            transformers.RepetitionPenaltyLogitsProcessor(PARAMS["repetition_penalty"]),
        ]
    )
    results = [gemma.generate(PROMPTS[0], logit_bias=BIASES, **PARAMS, **each) for each in SHAPES]
    output = results[0].token_ids
    assert token_ids(results) == [output] * len(SHAPES)
    ids = torch.tensor([PROMPTS[0] + output])
    rows = gemma_oracle(ids).logits[0]
    ends = range(len(PROMPTS[0]), ids.shape[1])
    assert output == [int(steps(ids[:, :end], rows[end - 1][None]).argmax()) for end in ends]
    assert output != gemma.generate(PROMPTS[0], **PARAMS).token_ids


def test_a_bias_reaches_neither_batch_mates_nor_a_slots_next_holder(gemma):
    biases = BIASES, {}, {"300": 100}, {"301": 0.5}
    requests = [{"prompt": PROMPTS[1], "logit_bias": each, "temperature": 1} for each in biases]
    params = PARAMS | {"repetition_penalty": 1}
    alone = token_ids([gemma.generate(**request, **params) for request in requests])
    assert alone[2] == [300] * 20 and 300 not in alone[3]
    assert token_ids(gemma.generate_many(requests[::-1], **params)) == alone[::-1]


def test_min_tokens_and_a_grammar_overrule_a_bias(gemma):
    forced = {"logit_bias": {300: 100}, "max_tokens": 20}
    ended = gemma.generate(PROMPTS[0], stop_token_ids=[300], min_tokens=5, **forced)
    assert ended.token_ids.index(300) == 5
    forced["logit_bias"][THOUGHT] = -100  # in which the grammar would allow anything
    assert gemma.generate(PROMPTS[0], json_schema={"const": 7}, **forced).text == "7"


@pytest.mark.parametrize("shape", [{"chain": 4}, {"chain": 4, "tree": 8}], ids=["chain", "tree"])
def test_the_drafter_is_biased_too_so_the_target_as_its_own_is_always_right(shape):
    with local(GEMMA, draft=GEMMA) as engine:
        result = engine.generate(PROMPTS[0], logit_bias=BIASES, temperature=1, **PARAMS, **shape)
    assert result.stats.alpha[0] == 1


@pytest.mark.native
def test_the_tokens_are_the_same_at_another_degree(gemma):
    requests = [{"prompt": PROMPTS[0], "temperature": 1, "top_p": top_p} for top_p in (1, 0.9)]
    params = PARAMS | {"logit_bias": BIASES, "max_tokens": 8}
    with threaded(GEMMA, tp=3) as (engine, _):
        found = [engine.generate(**request, **params) for request in requests]
    assert token_ids(found) == token_ids(gemma.generate_many(requests, **params))


def test_top_p_of_0_keeps_the_best_token_alone(gemma):
    greedy = gemma.generate(PROMPTS[0], **PARAMS)
    assert gemma.generate(PROMPTS[0], temperature=50, top_p=0, **PARAMS).text == greedy.text
