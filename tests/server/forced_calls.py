"""Forced calls over varied schemas, with and without speculation, checked by jsonschema."""

import json
import random
from collections import Counter
from dataclasses import replace

import jsonschema

from dist_specdec.client.batch import as_finished
from dist_specdec.results import Delta
from dist_specdec.server.chat_choice import ChatChoice
from tests.client.test_structured import WORDS, random_schema
from tests.server.tool_models import chat_request, tool

_FUNCTIONS = ["get_weather", "search", "search_files", "create-event", "math.add"]


def random_body(rng, seed):
    """A chat that forces a call to one of up to three functions, by `required` or by its name."""
    tools = []
    for name in rng.sample(_FUNCTIONS, rng.randint(1, 3)):
        keys = rng.sample(WORDS, rng.randint(1, 3))
        properties = {key: random_schema(rng, depth=1) for key in keys}
        parameters = {"type": "object", "properties": properties, "required": keys[:2]}
        tools.append(tool(name, parameters, strict=rng.random() < 0.5))
    named = {"type": "function", "function": {"name": tools[-1]["function"]["name"]}}
    return {
        "messages": [{"role": "user", "content": f"What is {rng.choice(WORDS)} {seed}?"}],
        "tools": tools,
        "tool_choice": rng.choice(["required", named]),
        "parallel_tool_calls": rng.random() < 0.8,
        "temperature": rng.choice([0, 1]),
        "seed": seed,
        "max_tokens": 200,
    }


def fits(calls, body):
    """Whether there are as many calls as the body allows, each valid for an allowed function."""
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in body["tools"]}
    is_named = body["tool_choice"] != "required"
    allowed = [body["tool_choice"]["function"]["name"]] if is_named else schemas
    if not calls or (len(calls) > 1 and (is_named or not body["parallel_tool_calls"])):
        return False
    return all(
        call["name"] in allowed and is_valid(json.loads(call["arguments"]), schemas[call["name"]])
        for call in (each["function"] for each in calls)
    )


def is_valid(value, schema):
    validator = jsonschema.Draft202012Validator
    return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(value)


def count_forced_calls(engine, model, seeds, chain):
    """How many requests finish, are valid and equal plain decoding; and the drafts' fate."""
    bodies = [random_body(random.Random(seed), seed) for seed in seeds]
    requests = [chat_request(model, **body) for body in bodies]

    def run(chain):
        jobs = [
            (index, replace(each, params=each.params.model_copy(update={"chain": chain})))
            for index, each in enumerate(requests)
        ]
        return sorted(as_finished(engine._driver, jobs), key=lambda result: result.index)

    counts = Counter()
    for body, request, plain, drafted in zip(bodies, requests, run(0), run(chain), strict=True):
        delta = Delta(drafted.text, drafted.token_ids, None, drafted.finish_reason, drafted)
        choice = ChatChoice(request, model).render(delta)
        finished = drafted.finish_reason == "stop"
        counts["requests"] += 1
        counts["errors"] += drafted.error is not None
        counts["finished"] += finished
        if body["parallel_tool_calls"] and body["tool_choice"] == "required":
            counts["open-ended"] += 1  # the model decides how many calls to make
            counts["open-ended and finished"] += finished
        counts["valid"] += choice["finish_reason"] == "tool_calls" and fits(
            choice["message"]["tool_calls"], body
        )
        counts["equal"] += drafted.token_ids == plain.token_ids
        counts["tokens"] += len(drafted.token_ids)
        counts["accepted"] += sum(drafted.stats.accepted)
        counts["reached"] += sum(drafted.stats.reached)
    return counts
