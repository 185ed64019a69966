"""Thoughts and tool calls, against transformers' parser and against every way of cutting them."""

import itertools
import json

import pytest

from dist_specdec.server.replies import ReplyParser
from dist_specdec.server.tool_formats.gemma4 import Gemma4Syntax
from dist_specdec.server.tool_formats.llama3 import Llama3Syntax
from dist_specdec.server.tool_formats.tagged_json import TaggedJsonSyntax

SYNTAX = Gemma4Syntax()
DELIMITERS = ("<|channel>", "<channel|>", *SYNTAX.delimiters)
THOUGHT = "<|channel>thought\n"
LONGEST_DELIMITER = len(THOUGHT)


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
# transformers raises on these, or reads them otherwise. Arguments that are no JSON stand as text.
ODD = [
    (f"{THOUGHT}Look it up." + call("w{c:1}"), ("Look it up.", "", [("w", {"c": 1})])),
    (f"{THOUGHT}Hm." + call("w{}") + "<channel|>So.", ("Hm.", "So.", [("w", {})])),
    (call("f{s:'<tool_call|><channel|>'}"), ("", "", [("f", {"s": "<tool_call|><channel|>"})])),
    (call('a-b.c{x-y: None,\'k\':"v\\":"}'), ("", "", [("a-b.c", {"x-y": None, "k": 'v":'})])),
    (call("f{1:at 12:30,u:[a b]}"), ("", "", [("f", {"1": "at 12:30", "u": ["a b"]})])),
    ("<|tool_call>call:f{x:1}", ("", "", [("f", {"x": 1})])),
    ('<|tool_call>call:f{x:<|"|>a', ("", "", [("f", '{"x": "a')])),
    (call("f{x:[1") + call("g{}"), ("", "", [("f", '{"x": [1'), ("g", {})])),
    ("<|tool_call>call:f", ("", "<|tool_call>call:f", [])),
    (call("'f'") + call("g{}"), ("", call("'f'"), [("g", {})])),
    ("a<channel|>b<tool_call|>c<|channel>tho", ("tho", "abc", [])),
    ("<|chan", ("", "<|chan", [])),
]


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


F = '{"name": "f", "arguments": {"x": 1}}'
CALL_F = ("f", {"x": 1})
TAGGED = [
    (f"<think>\nHm.\n</think>\n\n{tagged(F)}\n{tagged(F)}\n", ("Hm.", "", [CALL_F, CALL_F])),
    (f"Wait.\n{tagged(F)} Done. ", ("", "Wait. Done.", [CALL_F])),
    (" Only text.\n", ("", " Only text.\n", [])),
    (
        tagged(r'{"name":"f","arguments":{"s":"}\"</tool_call>\\"}}'),
        ("", "", [("f", {"s": '}"</tool_call>\\'})]),
    ),
    (tagged('{"arguments": {"x": 1}, "name": "f"}'), ("", "", [CALL_F])),
    (tagged(r'{"name": "f", "arguments": "{\"x\": 1}"}'), ("", "", [CALL_F])),
    (tagged('{"name": "f"}'), ("", "", [("f", {})])),
    (tagged('{"name": "f", "arguments": {"x": <'), ("", "", [("f", '{"x": <\n')])),
    (tagged('{"name": "a b"}'), ("", tagged('{"name": "a b"}'), [])),
    (tagged("{oops}"), ("", tagged("{oops}"), [])),
    (f"<think>Look.{tagged(F)}", ("Look.", "", [CALL_F])),
    (f"<think>{tagged(F)}?</think>No.", (f"{tagged(F)}?", "No.", [])),
    ("<think>In <tool_call></tool_call>.</think>", ("In <tool_call></tool_call>.", "", [])),
]
BARE = '{"name": "f", "parameters": {"x": 1}}'
LLAMA = [
    (BARE, ("", "", [CALL_F])),
    (f" {BARE}; {BARE}\n", ("", "", [CALL_F, CALL_F])),
    ('{"type": "function", ' + BARE[1:], ("", "", [CALL_F])),
    (BARE[:-3], ("", "", [("f", '{"x": ')])),
    (f"<think>Hm.</think>{BARE}", ("Hm.", "", [CALL_F])),
    *((text, ("", text, [])) for text in (BARE.replace("f", "g"), '{"name": "f"}', f"As {BARE}")),
]
THINK = ("<think>", "</think>")
CASES = [
    *((text, expected, {}) for text, expected in WELL_FORMED + ODD),
    *(
        (text, expected, {"delimiters": THINK + syntax.delimiters, "syntax": syntax})
        for syntax, cases in [(TaggedJsonSyntax(), TAGGED), (Llama3Syntax(["f"]), LLAMA)]
        for text, expected in cases
    ),
]


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def parse(pieces, delimiters=DELIMITERS, syntax=SYNTAX, **how):
    parser = ReplyParser(delimiters, syntax, **how)
    replies = [*map(parser.feed, pieces[:-1]), parser.feed(pieces[-1], final=True)]
    calls = []
    for piece in (piece for reply in replies for piece in reply.calls):
        if piece.name is not None:
            calls.append([piece.name, ""])
        assert piece.index == len(calls) - 1
        calls[-1][1] += piece.arguments
    return (
        "".join(reply.reasoning for reply in replies),
        "".join(reply.content for reply in replies),
        [(name, decoded(arguments)) for name, arguments in calls],
    )


def cuts(text):
    """After every beginning, a piece of each length up to that of any delimiter; and by letter."""
    for first, length in itertools.product(range(len(text) + 1), range(LONGEST_DELIMITER + 1)):
        yield [text[:first], text[first : first + length], text[first + length :]]
    yield list(text)


@pytest.mark.parametrize(("text", "expected", "how"), CASES, ids=itertools.count())
def test_no_way_of_cutting_a_text_changes_its_parts(text, expected, how):
    for pieces in cuts(text):
        assert parse(pieces, **how) == expected, pieces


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
        ("<think>\nHm.\n</think>Yes.", {"delimiters": THINK}, ("Hm.", "Yes.")),
        (f"{THOUGHT}Hm.", {"delimiters": ()}, ("", f"{THOUGHT}Hm.")),
        ('\n\n"<|tool_call>"', {"follows_schema": True}, ("", '"<|tool_call>"')),
        (" a ", {"follows_schema": True, "syntax": None}, ("", " a ")),
    ],
    ids=["opened by the prompt", "closed by it", "in a schema", "qwen", "none", "tools", "regex"],
)
def test_the_prompt_the_schema_and_the_model_decide_what_is_a_thought(text, how, expected):
    for pieces in cuts(text):
        assert parse(pieces, **how) == (*expected, []), pieces


def test_text_is_held_back_only_while_it_could_be_a_delimiter():
    parser = ReplyParser(DELIMITERS)
    assert [parser.feed(piece).content for piece in ("a <", "|", "x b")] == ["a ", "", "<|x b"]


def test_under_a_grammar_a_call_that_a_thought_drafts_is_never_made():
    syntax = TaggedJsonSyntax()
    how = {"delimiters": THINK + syntax.delimiters, "syntax": syntax, "enforces_calls": True}
    assert parse([f"<think>{tagged(F)}"], **how) == (tagged(F), "", [])


def test_json_that_names_no_function_streams_as_soon_as_that_is_clear():
    parser = ReplyParser((), Llama3Syntax(["f"]))
    pieces = ['{"name', '": "', "Ada", '"}']
    assert [parser.feed(piece).content for piece in pieces] == ["", "", '{"name": "Ada', '"}']
