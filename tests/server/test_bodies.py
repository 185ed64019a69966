"""What bodies mean and how they are refused, down to nested fields, without HTTP."""

import json

import pytest

from dist_specdec.config.request import Params
from dist_specdec.errors import RequestError
from dist_specdec.server.bodies import ENGINE_PARAMETERS, ChatBody, CompletionBody
from dist_specdec.server.errors import ApiError, as_api_error
from dist_specdec.server.messages import ContentPart
from dist_specdec.server.model import ServedModel
from dist_specdec.server.other_fields import HARMLESS, NOT_IMPLEMENTED
from dist_specdec.server.parsing import parse_request
from tests.server.servers import HELLO, tool_tokenizer
from tests.support import ROOT

INVALID, UNSUPPORTED = "invalid_value", "unsupported_parameter"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "null"}}}


@pytest.fixture(scope="module")
def model(plan_with, tmp_path_factory):
    """Its template begins by printing the tools and the messages as it gets them."""
    folder = tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    template = folder / "chat_template.jinja"
    template.write_text("{{ [tools or [], messages] | tojson }}" + template.read_text())
    return ServedModel(plan_with(tokenizer_path=folder), "tiny")


def parse(model, fields):
    chat = "prompt" not in fields
    body = ({"messages": HELLO} if chat else {}) | fields
    return parse_request(json.dumps(body).encode(), chat, model)


def given_to_template(model, fields):
    text = model.tokenizer.decode(parse(model, fields).requests[0].prompt)
    return json.JSONDecoder().raw_decode(text)[0]


def said(role, **fields):
    return {"messages": [{"role": role, "content": "a"} | fields]}


def called(**fields):
    call = {"id": "a", "function": {"name": "f", "arguments": ""}} | fields
    return said("assistant", tool_calls=[call])


def declared(**fields):
    return {"tools": [{"function": {"name": "f"} | fields}]}


REFUSED = [
    ({"model": 1}, INVALID, "model"),
    ({"n": 1.0}, INVALID, "n"),
    ({"n": 10**30}, INVALID, "n"),
    ({"stream": 1}, INVALID, "stream"),
    ({"logprobs": 1}, INVALID, "logprobs"),
    ({"prompt": "a", "logprobs": True}, INVALID, "logprobs"),
    ({"max_tokens": "5"}, INVALID, "max_tokens"),
    ({"prompt": None}, INVALID, "prompt"),
    ({"prompt": [5, True]}, INVALID, "prompt"),
    ({"prompt": "a", "chat_template_kwargs": {"a": 1}}, UNSUPPORTED, "chat_template_kwargs"),
    ({"\ud800": 1}, UNSUPPORTED, "\ud800"),
    ({"k" * 99: 1}, UNSUPPORTED, "k" * 80),
    ({"stream_options": {"other": 1}}, UNSUPPORTED, "stream_options.other"),
    ({"response_format": {"type": "text", "other": 0}}, INVALID, "response_format"),
    ({"response_format": SCHEMA | {"json_schema": {"schema": []}}}, INVALID, "response_format"),
    ({"response_format": SCHEMA, "json_schema": {}}, INVALID, "json_schema"),
    ({"guided_regex": "a", "choice": ["a"]}, INVALID, "choice"),
    ({"structured_outputs": {"json": {}, "regex": "a"}}, INVALID, "structured_outputs.regex"),
    ({"structured_outputs": {"grammar": "a"}}, UNSUPPORTED, "structured_outputs.grammar"),
    ({"structured_outputs": "a"}, INVALID, "structured_outputs"),
    ({"guided_choice": []}, INVALID, "choice"),
    ({"max_tokens": 0}, INVALID, "max_tokens"),
    ({"prompt_logprobs": -1}, INVALID, "prompt_logprobs"),
    ({"prompt": [5] * 2000, "prompt_logprobs": 1024}, INVALID, "prompt_logprobs"),
    ({"prompt": [[5] * 2000] * 2, "n": 16, "echo": True, "logprobs": 20}, INVALID, "echo"),
    ({"prompt": "a", "reasoning_effort": "low"}, UNSUPPORTED, "reasoning_effort"),
    ({"documents": [], "chat_template_kwargs": {"documents": [{}]}}, INVALID, "documents"),
    ({"add_special_tokens": True}, UNSUPPORTED, "add_special_tokens"),
    ({"cache_salt": "mine"}, UNSUPPORTED, "cache_salt"),
    ({"messages": None}, INVALID, "messages"),
    ({"messages": [*HELLO, "a"]}, INVALID, "messages[1]"),
    (said("\ud800"), INVALID, "messages[0].role"),
    (said("user", content=None), INVALID, "messages[0].content"),
    (said("user", tool_calls=[]), UNSUPPORTED, "messages[0].tool_calls"),
    (said("user", content=[{"text": "a"}]), UNSUPPORTED, "messages[0].content[0].type"),
    (said("user", content=[{"type": "text"}]), INVALID, "messages[0].content[0].text"),
    (said("assistant", reasoning=1), INVALID, "messages[0].reasoning"),
    (said("assistant", tool_calls={}), INVALID, "messages[0].tool_calls"),
    (called(id=None), INVALID, "messages[0].tool_calls[0].id"),
    (called(type=1), UNSUPPORTED, "messages[0].tool_calls[0].type"),
    (declared(name="f\n"), INVALID, "tools[0].function.name"),
    (declared(parameters=[]), INVALID, "tools[0].function.parameters"),
    (declared(strict="yes") | {"tool_choice": "none"}, INVALID, "tools[0].function.strict"),
    # Of two faults, the same one is always named.
    ({"n": 0, "model": "other"}, "model_not_found", "model"),
    ({"other": 1, "top_p": 2}, INVALID, "top_p"),
    ({"other": 1, "prompt": [5] * 9000}, UNSUPPORTED, "other"),
    ({"max_tokens": 0, "top_logprobs": 1}, INVALID, "top_logprobs"),
    ({"messages": [{"role": "tool", "content": ""}, 1]}, INVALID, "messages[0].tool_call_id"),
]


@pytest.mark.parametrize(("fields", "code", "param"), REFUSED)
def test_a_refusal_names_the_field_and_tells_wrong_from_unsupported(model, fields, code, param):
    with pytest.raises((ApiError, RequestError)) as caught:
        parse(model, fields)
    error = as_api_error(caught.value)
    assert (error.code, error.param) == (code, param)


def test_nulls_and_options_that_are_off_change_nothing(model):
    quiet = said("user", content="Hello", name=None, audio=None)
    quiet |= {"n": None, "tools": None, "top_logprobs": 0, "stream_options": {"other": False}}
    assert parse(model, quiet) == parse(model, {})


def test_vllms_defaults_change_nothing(model):
    """As a client sends them that serializes a whole request object."""
    defaults = {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "priority": 0}
    defaults |= {"skip_special_tokens": True, "spaces_between_special_tokens": True, "echo": False}
    defaults |= {"include_stop_str_in_output": False, "request_id": "a", "allowed_token_ids": None}
    defaults |= {"structured_outputs": {"json": None, "disable_any_whitespace": False}}
    for route, special in [({}, False), ({"prompt": "a"}, True)]:
        whole = route | defaults | {"add_special_tokens": special}
        assert parse(model, whole) == parse(model, route)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": '{"type": "null"}'}, {"json_schema": {"type": "null"}}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"structured_outputs": {"json": {}}}, {"json_schema": {}}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choice": ["a", "b"]}),
    ],
)
def test_vllms_constraints_are_the_engines(model, theirs, ours):
    for route in ({}, {"prompt": "a"}):
        (request,) = parse(model, route | theirs).requests
        assert request.params.model_dump(include=set(ours)) == ours
        assert request.kept_tokens == model.thought_delimiters


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low", "enable_thinking": True}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        (
            {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "high", "enable_thinking": False},
        ),
        ({"documents": [{"text": "a"}]}, {"documents": [{"text": "a"}]}),
    ],
)
def test_some_fields_are_variables_of_the_template(model, fields, variables):
    assert parse(model, fields).requests[0].params.chat_template_kwargs == variables


def test_the_docs_list_every_field():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("serving.md", "vllm.md"))
    fields = {*ChatBody.model_fields, *CompletionBody.model_fields, *ENGINE_PARAMETERS}
    fields |= {*HARMLESS, *NOT_IMPLEMENTED}
    assert [field for field in sorted(fields) if f"`{field}`" not in pages] == []


def test_a_tool_reaches_the_template_with_its_own_keys_in_their_order(model):
    function = {"parameters": {"default": None}, "other": 1, "name": "f"}
    sent = function | {"strict": False, "description": None}
    (tool,), _ = given_to_template(model, {"tools": [{"function": sent}]})
    assert json.dumps(tool) == json.dumps({"type": "function", "function": function})


def test_messages_reach_the_template_in_its_own_form(model):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "other": 1}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": null}'}}
    sent = [
        {"role": "developer", "content": parts, "name": "me"},
        {"role": "assistant", "reasoning": "Hm.", "annotations": [], "tool_calls": [call]},
        {"role": "tool", "content": "c", "tool_call_id": "1", "name": "wrong"},
        {"role": "assistant", "content": "d", "tool_calls": []},
    ]
    decoded = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": None}}}
    assert given_to_template(model, {"messages": sent})[1] == [
        {"role": "system", "content": "a\nb", "name": "me"},
        {"role": "assistant", "content": "", "tool_calls": [decoded]}
        | dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "Hm."),
        {"role": "tool", "content": "c", "tool_call_id": "1", "name": "f"},
        {"role": "assistant", "content": "d"},
    ]


def test_checking_a_long_list_ends_at_its_first_fault(model, monkeypatch):
    checked = []
    monkeypatch.setattr(ContentPart, "check_keys", checked.append)
    with pytest.raises(ApiError):
        parse(model, said("user", content=[{"type": "image_url"}] * 100))
    assert len(checked) == 1


@pytest.mark.parametrize("route", [{}, {"prompt": "a"}], ids=["chat", "completion"])
def test_every_engine_parameter_is_a_field(model, route):
    """But for the three that the server sets itself."""
    defaults = Params().model_dump(exclude={"logprobs", "raw", "trace"}) | {"top_k": 7}
    (request,) = parse(model, route | defaults).requests
    assert request.params.model_dump(include=set(defaults)) == defaults
