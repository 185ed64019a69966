"""Structured output: valid by an independent validator, and the same with any drafter."""

import json
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from dist_specdec import RequestError
from dist_specdec.text import grammar
from tests.builders import local, threaded
from tests.support import GEMMA, GEMMA_HEAD

OPENS, CLOSES = 100, 101
WORDS = ["name", "value", "type", "class", "the object", "é😀"]


def random_schema(rng, depth=0):
    leaves = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": -rng.randrange(50), "maximum": rng.randrange(5000)},
        {"type": "string", "maxLength": rng.randrange(1, 30)},
        {"type": "string", "pattern": r"^[a-z]{2,8}-[0-9]{2}$"},
        {"type": "string", "format": "date"},
        {"enum": rng.sample([*WORDS, 1.5, None], 3)},
    ]
    kind = rng.choice(["object", "object", "array", "anyOf", *["leaf"] * (1 + 4 * depth)])
    if kind == "leaf" or depth == 2:
        return rng.choice(leaves)
    parts = [random_schema(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": rng.randrange(2), "maxItems": 3}
    if kind == "anyOf":
        return {"anyOf": parts}
    names = rng.sample(WORDS, len(parts))
    return {
        "type": "object",
        "properties": dict(zip(names, parts, strict=True)),
        "required": names[: rng.randint(1, 3)],
        "additionalProperties": False,
    }


def random_requests(count):
    rng = random.Random(0)
    return [
        {
            "prompt": f"What is {rng.choice(WORDS)} {number}?",
            "json_schema": random_schema(rng),
            "seed": number,
            "temperature": rng.choice([0, 1]),
            "top_p": rng.choice([1, 0.9]),
            "frequency_penalty": rng.choice([0, 0, 0.5]),
        }
        for number in range(count)
    ]


@pytest.mark.native
def test_200_constrained_outputs_equal_plain_decoding_and_validate():
    requests = random_requests(200)
    with local(GEMMA, draft=GEMMA_HEAD, dtype="bfloat16", chain=4) as engine:
        plain, drafted = (engine.generate_many(requests, chain=n, max_tokens=200) for n in (0, 4))
    assert [r.token_ids for r in drafted] == [r.token_ids for r in plain]
    finished = [result for result in drafted if result.finish_reason == "stop"]
    assert len(finished) >= 180
    for result in finished:
        jsonschema.validate(json.loads(result.text), requests[result.index]["json_schema"])
    accepted, reached = (
        sum(sum(getattr(r.stats, n)) for r in drafted) for n in ("accepted", "reached")
    )
    assert 0.1 * reached < accepted < 0.9 * reached


@pytest.mark.parametrize(
    "options",
    [
        {"draft": GEMMA, "tp": 2, "draft_tp": 1},
        {"draft": GEMMA_HEAD, "draft_placement": "dedicated", "boost": True},
        {"method": "suffix"},
    ],
    ids=["model", "dedicated and boosted", "suffix"],
)
def test_any_drafter_gives_the_same_among_free_requests_and_through_preemption(options, gemma):
    requests = [*random_requests(10), {"prompt": "A class"}, {"prompt": "The for loop", "chain": 0}]
    small = {"kv_cache_memory": "1.7MB", "max_seq_len": 90, "max_batch_tokens": 24}
    with threaded(GEMMA, chain=5, **small, **options) as (engine, _):
        results = engine.generate_many(requests, max_tokens=40)
    expected = gemma.generate_many(requests, max_tokens=40, chain=0)
    assert [r.token_ids for r in results] == [r.token_ids for r in expected]
    assert any(result.stats.preemptions for result in results)


class Reciter:
    """Proposes the output that it is told, and then goes on past its end."""

    known = ()

    def __init__(self, device):
        pass

    def propose(self, requests):
        return [[*self.known[len(r.tokens) :], *[500] * r.count] for r in requests]


@pytest.mark.parametrize("chain", [3, 16])
def test_a_thought_and_the_grammar_both_end_in_the_middle_of_a_chain(chain, monkeypatch):
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 2, "maxItems": 2}
    with local(GEMMA, method=f"tests.client.test_structured:{Reciter.__name__}") as engine:
        # The template's own thought is "<|channel>thought\n<channel|>"; leave it just opened.
        prompt = engine.generate("Is it?", max_tokens=1).prompt_token_ids[:-3]
        plain = engine.generate(prompt, json_schema=schema, chain=0)
        monkeypatch.setattr(Reciter, "known", prompt + plain.token_ids)
        drafted = engine.generate(prompt, json_schema=schema, chain=chain, trace=True)
        chosen = engine.generate(prompt[:-1], json_schema=schema, chain=chain)
    assert prompt[-1] == OPENS and plain.token_ids.index(CLOSES) == 2
    assert (drafted.token_ids, drafted.finish_reason) == (plain.token_ids, "stop")
    assert drafted.stats.accepted == drafted.stats.reached
    assert drafted.stats.rounds == -(-(len(plain.token_ids) - 1) // (chain + 1))
    jsonschema.validate(json.loads(plain.text.removeprefix("thought\n")), schema)
    assert chosen.token_ids == [OPENS, *plain.token_ids]


def test_a_grammar_that_fails_midway_ends_its_own_request_alone(gemma, monkeypatch):
    mask = grammar.Grammar._mask
    monkeypatch.setattr(
        grammar.Grammar, "_mask", lambda self, place: None if self._answer else mask(self, place)
    )
    schema = {"type": "array", "minItems": 3}
    failed, free = gemma.generate_many([{"prompt": "A", "json_schema": schema}, "A"], max_tokens=9)
    assert (failed.finish_reason, len(failed.token_ids), free.error) == ("error", 1, None)
    with pytest.raises(RequestError, match="json_schema failed"):
        gemma.generate("A", json_schema=schema)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def referring(count):
    definitions = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(count - 1)}
    return {"$defs": definitions | {str(count - 1): {"const": 7}}, "$ref": "#/$defs/0"}


def test_a_long_chain_of_references_does_not_overflow_the_drivers_stack(gemma):
    assert gemma.generate("A", json_schema=referring(3000)).text == "7"


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"$ref": "#"}}, "it allows no token"),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, "look-around"),
        ({"json_schema": nested(70)}, "nested more than 64 deep"),
        ({"json_schema": {"const": "x" * 2**17}}, "longer than"),
        ({"json_schema": {}, "min_tokens": 2}, "min_tokens"),
        ({"json_schema": {"format": "phone"}}, "format: phone"),
        ({"json_schema": {"oneOf": [{"type": "object"}, {"properties": {}}]}}, "oneOf"),
        ({"regex": "(a"}, "regex cannot be used: .*unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a\\"}, "ends with a backslash"),
        ({"regex": "a", "choice": ["a"]}, "together"),
        ({"choice": []}, "choice"),
        ({"choice": ["a", ""]}, "choice"),
        ({"choice": ["x" * 2**16] * 3}, "longer than"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(params, words, gemma):
    with pytest.raises(RequestError, match=words):
        gemma.generate("A", **params)


def test_a_schema_may_be_text_or_empty(gemma):
    assert gemma.generate("A", json_schema='{"const": [1, "a"]}').text == '[1, "a"]'
    assert gemma.generate("A", json_schema={"const": "<pad>"}).text == '"<pad>"'  # a token's text
    assert gemma.generate("A", json_schema={}, max_tokens=1).text.strip()[0] in '{["-0123456789tfn'


PATTERNS = [r"\d{3}-\d{4}", "^(yes|no)$", r"[a-z]{1,9}/\w\.py\n", '(?i)"é{2}" #%json']
CHOICES = [["yes", "no"], ["a", "a b", "a b c"], ['"/\\\n\x7f', "é😀.*"], ["<|channel>?"]]


def test_patterns_and_choices_hold_and_speculation_changes_nothing(gemma):
    forms = [*({"regex": each} for each in PATTERNS), *({"choice": each} for each in CHOICES)]
    requests = [form | {"prompt": "Which?", "seed": seed} for form in forms for seed in range(3)]
    plain, drafted = (gemma.generate_many(requests, temperature=1, chain=n) for n in (0, 3))
    assert [r.token_ids for r in drafted] == [r.token_ids for r in plain]
    for request, result in zip(requests, drafted, strict=True):
        assert result.finish_reason == "stop"
        if "regex" in request:
            assert re.fullmatch(request["regex"], result.text)
        else:
            assert result.text in request["choice"]


class Cat(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")  # or this model never stops adding keys
    kind: Literal["cat"] = "cat"


class Dog(Cat):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Path, pydantic.Field(json_schema_extra={"maxLength": 9})],
        pydantic.UUID4,
        Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=["path", "uuid4", "int64", "tagged union"],
)
def test_pydantic_accepts_what_its_own_schemas_give(kind, gemma):
    adapter = pydantic.TypeAdapter(kind)
    result = gemma.generate("A", json_schema=adapter.json_schema(), temperature=1, seed=0)
    assert result.finish_reason == "stop"
    adapter.validate_json(result.text)
    jsonschema.validate(json.loads(result.text), adapter.json_schema())
