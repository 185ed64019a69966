"""Thoughts and tool calls, against transformers' parser and against every way of cutting them."""

import itertools
import json

import pytest

from dist_specdec.server.replies import ReplyParser
from dist_specdec.server.tool_formats.gemma4 import SYNTAX

DELIMITERS = ("<|channel>", "<channel|>", *SYNTAX.delimiters)
THOUGHT = "<|channel>thought\n"


def call(text):
    return "<|tool_call>call:" + text.replace("'", '<|"|>') + "<tool_call|>"


WELL_FORMED = [
    ("1 < 2 <| 3 🙂", ("", "1 < 2 <| 3 🙂", [])),
    (f"{THOUGHT}Hm.\nSo.\n<channel|>Yes.", ("Hm.\nSo.", "Yes.", [])),
    (f"{THOUGHT}<channel|>thought", ("", "thought", [])),
    (f"{THOUGHT}Cut sho", ("Cut sho", "", [])),
    (
        f"{THOUGHT}Ask.<channel|>Wait." + call("a{x:1}") + call("b{}"),
        ("Ask.", "Wait.", [("a", {"x": 1}), ("b", {})]),
    ),
    (
        call("f{s:'a \"b\", c:{d}\n\\é',l:[1.5e3,-2,'',{k:null}],t:true}"),
        ("", "", [("f", {"s": 'a "b", c:{d}\n\\é', "l": [1500, -2, "", {"k": None}], "t": True})]),
    ),
]
# transformers raises on these, or reads them otherwise.
ODD = [
    (call("f{s:'<tool_call|><channel|>'}"), ("", "", [("f", {"s": "<tool_call|><channel|>"})])),
    (call("a-b.c{x-y: None,'k':\"v:\"}"), ("", "", [("a-b.c", {"x-y": None, "k": "v:"})])),
    ("<|tool_call>call:f{x:1}", ("", "", [("f", {"x": 1})])),
    ("<|tool_call>call:f{x:", ("", "<|tool_call>call:f{x:", [])),
    (call("f{x:'open}"), ("", call("f{x:'open}"), [])),
    (call("f{x:oops}") + call("g{}"), ("", call("f{x:oops}"), [("g", {})])),
    (call("f{x:1e999}"), ("", call("f{x:1e999}"), [])),
    ("a<channel|>b<tool_call|>c<|channel>tho", ("tho", "abc", [])),
    ("<|chan", ("", "<|chan", [])),
]


def parse(pieces, delimiters=DELIMITERS, **how):
    parser = ReplyParser(delimiters, SYNTAX, **how)
    replies = [*map(parser.feed, pieces[:-1]), parser.feed(pieces[-1], final=True)]
    return (
        "".join(reply.reasoning for reply in replies),
        "".join(reply.content for reply in replies),
        [(call.name, json.loads(call.arguments)) for reply in replies for call in reply.calls],
    )


def cuts(text):
    """Every pair of places, so every piece follows every beginning; and a letter at a time."""
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        yield [text[:first], text[first:second], text[second:]]
    yield list(text)


@pytest.mark.parametrize(("text", "expected"), WELL_FORMED + ODD, ids=itertools.count())
def test_no_way_of_cutting_a_text_changes_its_parts(text, expected):
    for pieces in cuts(text):
        assert parse(pieces) == expected, pieces


def test_transformers_reads_well_formed_texts_the_same():
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    for text, _ in WELL_FORMED:
        theirs = parse_response(text, _RESPONSE_TEMPLATE_FALLBACKS["gemma4",], prefix="")
        calls = [each["function"] for each in theirs.get("tool_calls", [])]
        assert parse([text]) == (
            theirs.get("reasoning_content", ""),
            theirs.get("content", ""),
            [(each["name"], each["arguments"]) for each in calls],
        )


@pytest.mark.parametrize(
    ("text", "how", "expected"),
    [
        ("Hm.<channel|>Yes.", {"prompt_end": f"x{THOUGHT}"}, ("Hm.", "Yes.")),
        ("Yes.", {"prompt_end": f"{THOUGHT}<channel|>"}, ("", "Yes.")),
        (f'{THOUGHT}Hm.<channel|>"<|channel>"', {"follows_schema": True}, ("Hm.", '"<|channel>"')),
        ("<think>\nHm.\n</think>Yes.", {"delimiters": ("<think>", "</think>")}, ("Hm.", "Yes.")),
        (f"{THOUGHT}Hm.", {"delimiters": ()}, ("", f"{THOUGHT}Hm.")),
    ],
    ids=["opened by the prompt", "closed by it", "in a schema", "qwen", "no delimiters"],
)
def test_the_prompt_the_schema_and_the_model_decide_what_is_a_thought(text, how, expected):
    for pieces in cuts(text):
        assert parse(pieces, **how) == (*expected, []), pieces


def test_text_is_held_back_only_while_it_could_be_a_delimiter():
    parser = ReplyParser(DELIMITERS, SYNTAX)
    assert [parser.feed(piece).content for piece in ("a <", "|", "x b")] == ["a ", "", "<|x b"]
