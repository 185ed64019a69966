"""Thoughts and tool calls over HTTP, from a scripted driver with the engine's own text stream."""

import contextlib
import itertools
import json

import openai
import pytest

from tests.server.servers import CHAT, HELLO, MODEL, events, scripted, tool_tokenizer
from tests.server.tool_models import SYNTAXES, call_text, chat_request, served_model, tool_folder
from tests.support import GEMMA

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
THOUGHT = "<|channel>thought\nTwo things.\n<channel|>"
FIRST = '<|tool_call>call:weather{city:<|"|>Zürich 🙂<|"|>,days:2}<tool_call|>'
SECOND = "<|tool_call>call:clock{}<tool_call|>"
SCRIPT = f"{THOUGHT}Looking.{FIRST}{SECOND}<|tool_response>"
CALLS = [("weather", {"city": "Zürich 🙂", "days": 2}), ("clock", {})]


@pytest.fixture(scope="module")
def client(plan_with, tmp_path_factory):
    folder = tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    with scripted(plan_with(tokenizer_path=folder)) as client:
        yield client


@pytest.fixture(autouse=True)
def script(client):
    client.driver.script = SCRIPT


def calls(message):
    functions = [each.function for each in message.tool_calls or []]
    return [(each.name, json.loads(each.arguments)) for each in functions]


def last_prompt(client):
    return client.driver.tokenizer.decode(client.driver.requests[-1].prompt, False)


def test_a_thought_content_and_two_calls_arrive_apart(client):
    (choice,) = client.chat(tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two things.", "Looking.")
    assert (calls(message), choice.finish_reason) == (CALLS, "tool_calls")
    assert len({each.id for each in message.tool_calls}) == 2
    assert "<|tool>declaration:weather<tool|><|tool>declaration:clock" in last_prompt(client)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 17])
def test_rounds_may_split_a_character_or_close_one_call_and_open_the_next(client, size):
    driver, client.driver.script = client.driver, None
    tokens = driver.ids(SCRIPT)
    rounds = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    # With token ids, every round makes a chunk, so that the next can wait for it.
    asked = {"tools": TOOLS, "extra_body": {"return_token_ids": True}}
    with client.api.chat.completions.stream(model=MODEL, messages=HELLO, **asked) as stream:
        chunks = (event.chunk for event in stream if event.type == "chunk")
        chunks = itertools.islice(chunks, 1, None)  # the first holds only the role
        for each in rounds:
            driver.say(driver.generations[-1], each)
            assert next(chunks).choices[0].token_ids == each
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Two things.", "Looking.")
    assert (calls(choice.message), choice.finish_reason) == (CALLS, "tool_calls")


def test_without_parallel_calls_the_first_ends_the_output(client):
    answer = client.chat(tools=TOOLS, parallel_tool_calls=False)
    assert (calls(answer.choices[0].message), answer.choices[0].finish_reason) == (
        CALLS[:1],
        "tool_calls",
    )
    assert answer.usage.completion_tokens == len(client.driver.ids(f"{THOUGHT}Looking.{FIRST}"))


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_arguments_stream_as_they_are_written_and_add_up_to_the_whole(plan_with, tmp_path, syntax):
    script = "".join(call_text(syntax, *call) for call in CALLS) + "<turn|>"
    body = {"messages": HELLO, "tools": TOOLS, "stream": True, "return_token_ids": True}
    with scripted(plan_with(tokenizer_path=tool_folder(tmp_path / syntax, syntax))) as client:
        driver = client.driver
        with contextlib.closing(client.send(CHAT, body)) as connection:
            response = connection.getresponse()
            text = b""
            for count, token in enumerate(driver.ids(script), 1):
                driver.say(driver.generations[-1], [token])
                while text.count(b'"token_ids"') < count:  # so that no two rounds are joined
                    text += response.readline()
            choices = [chunk["choices"][0] for chunk in events((text + response.read()).decode())]
        driver.script = script
        (whole,) = client.chat(tools=TOOLS).choices
    assert (calls(whole.message), whole.message.content) == (CALLS, None)
    assert choices[-1]["finish_reason"] == whole.finish_reason == "tool_calls"
    assert not any(choice["delta"].get("content") for choice in choices)
    pieces = [piece for choice in choices for piece in choice["delta"].get("tool_calls", [])]
    for index, call in enumerate(whole.message.tool_calls):
        first, *rest = (piece for piece in pieces if piece["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", call.function.name)
        assert first["id"] and all(piece.keys() == {"index", "function"} for piece in rest)
        assert all(piece["function"].keys() == {"arguments"} for piece in rest)
        texts = [piece["function"]["arguments"] for piece in (first, *rest)]
        assert "".join(texts) == call.function.arguments
    assert len(pieces) > 10


def test_a_call_ends_a_thought_that_was_left_open(client):
    client.driver.script = f"<|channel>thought\nLook it up.{FIRST}<|tool_response>"
    (choice,) = client.chat(tools=TOOLS).choices
    assert (choice.message.reasoning_content, calls(choice.message)) == ("Look it up.", CALLS[:1])
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("fields", "reason"), [({"stop": "days"}, "stop"), ({"max_tokens": 12}, "length")]
)
def test_a_call_cut_short_in_its_arguments_is_not_reported_as_finished(client, fields, reason):
    client.driver.script = FIRST
    (choice,) = client.chat(tools=TOOLS, **fields).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("weather", reason)
    assert call.function.arguments.startswith("{") and not call.function.arguments.endswith("}")


def test_a_call_with_broken_arguments_can_be_sent_back_with_its_error(client):
    client.driver.script = "<|tool_call>call:clock{zone:[1<tool_call|><turn|>"
    message = client.chat(tools=TOOLS).choices[0].message
    error = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Not JSON."}
    client.chat([*HELLO, message, error], tools=TOOLS)
    assert """[('INVALID_JSON', '{"zone": [1')]""" in last_prompt(client)


def test_a_call_that_a_thought_drafted_is_not_made_when_the_output_is_cut(plan_with, tmp_path):
    with scripted(plan_with(tokenizer_path=tool_folder(tmp_path / "qwen", "qwen"))) as client:
        draft = "<think>I could " + call_text("qwen", *CALLS[1])
        for ending, fields, expected in [
            ("<turn|>", {}, CALLS[1:]),
            (" but no.<turn|>", {}, []),
            ("</think>", {"stop": "</think>"}, []),
            (" but", {"max_tokens": len(client.driver.ids(draft))}, []),
        ]:
            client.driver.script = draft + ending
            assert calls(client.chat(tools=TOOLS, **fields).choices[0].message) == expected


def test_a_call_cut_short_before_its_name_is_content_and_the_reason_is_length(client):
    client.driver.script = FIRST + SECOND
    limit = len(client.driver.ids(FIRST + "<|tool_call>call:"))
    (choice,) = client.chat(tools=TOOLS, max_tokens=limit).choices
    assert (calls(choice.message), choice.message.content) == (CALLS[:1], "<|tool_call>call:")
    assert choice.finish_reason == "length"


def test_with_tool_choice_none_the_model_sees_no_tools_and_calls_none(client):
    (choice,) = client.chat(tools=TOOLS, tool_choice="none").choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert "weather" not in last_prompt(client)


def test_a_stop_string_does_not_match_inside_a_mark(client):
    (choice,) = client.chat(tools=TOOLS, stop=["|", "channel", "ing.<"]).choices
    assert (choice.message.content, calls(choice.message)) == ("Looking.", CALLS)


@pytest.mark.parametrize("mark", ["<channel|>", "<|tool_call>"])
def test_a_stop_string_that_spells_a_mark_ends_the_answer_there(mark, client):
    (choice,) = client.chat(tools=TOOLS, stop=mark).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert choice.message.reasoning_content
    assert choice.message.content == ("" if mark == "<channel|>" else "Looking.")


def test_a_thought_that_the_template_opened_is_reasoning(client):
    client.driver.script = "Hm.<channel|>Yes.<turn|>"
    extra = {"chat_template_kwargs": {"thinks_already": True}}
    message = client.chat(extra_body=extra).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("results", "between"), [("messages", "<turn|><|turn>tool:"), ("folded", "")]
)
def test_a_reply_and_its_results_go_back_as_the_template_takes_them(
    plan_with, tmp_path, results, between
):
    with scripted(plan_with(tokenizer_path=tool_tokenizer(tmp_path, results))) as client:
        client.driver.script = f"{THOUGHT}{FIRST}{SECOND}<|tool_response>"
        message = client.chat(tools=TOOLS).choices[0].message
        assert message.content is None
        answers = [
            {"role": "tool", "tool_call_id": each.id, "content": [{"type": "text", "text": text}]}
            for each, text in zip(message.tool_calls, ["rain", "noon"], strict=True)
        ]
        client.chat([*HELLO, message.model_dump(), *answers], tools=TOOLS)
        assert last_prompt(client).endswith(
            "<|turn>assistant:Two things."
            "<|tool_call>call:weather[('city', 'Zürich 🙂'), ('days', 2)]<tool_call|>"
            "<|tool_call>call:clock[]<tool_call|>"
            f"{between}response:weather=rain{between}response:clock=noon<turn|><|turn>model:"
        )


@pytest.mark.parametrize("thought", ["", "<|channel>thought\n"])
def test_a_turn_that_the_template_ends_after_tool_results_is_opened_again(
    plan_with, tmp_path, thought
):
    template = tool_tokenizer(tmp_path) / "chat_template.jinja"
    opening = (
        "{% if messages[-1].role == 'tool' %}" + thought + "{% elif add_generation_prompt %}"
        "<|turn>model:{% endif %}"
    )
    template.write_text(template.read_text().replace("<|turn>model:", "{{ '\\n' }}" + opening))
    with scripted(plan_with(tokenizer_path=tmp_path)) as client:
        client.driver.script = f"Looking.{SECOND}<|tool_response>"
        message = client.chat(tools=TOOLS).choices[0].message
        assert last_prompt(client).endswith("Hello<turn|>\n<|turn>model:")
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
        client.chat([*HELLO, message, result], tools=TOOLS)
        assert last_prompt(client).endswith(f"noon<turn|>\n<|turn>model:{thought}")


def called(*names):
    made = [{"id": name, "function": {"name": name, "arguments": '{"é": 1}'}} for name in names]
    return {"role": "assistant", "content": "So.", "tool_calls": made}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": f"of {name}"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen",
            '[assistant\nSo.<tool_call>{"name": "a", "arguments": {"é": 1}}</tool_call>'
            '<tool_call>{"name": "b", "arguments": {"é": 1}}</tool_call>]'
            "[tool\nof b][tool\nof a][assistant\n",
        ),
        (
            "smollm3",
            '[assistant\nSo.\n<tool_call>\n{"name": "a", "arguments": {"é": 1}}\n</tool_call>\n'
            '<tool_call>\n{"name": "b", "arguments": {"é": 1}}\n</tool_call>]'
            "[tool\n<tool_response>\nof b\n</tool_response>\n"
            "<tool_response>\nof a\n</tool_response>][assistant\n",
        ),
        (
            "llama3",
            '[assistant\n\nSo.{"name": "a", "parameters": {"é": 1}}][tool\n\nof a]'
            '[assistant\n\n{"name": "b", "parameters": {"é": 1}}][tool\n\nof b][assistant\n\n',
        ),
    ],
    ids=["qwen", "smollm3", "llama3"],
)
def test_each_format_shows_the_model_its_calls_and_their_results(
    plan_with, tmp_path, name, expected
):
    model = served_model(plan_with(), tool_folder(tmp_path / name, name, turn="[]"))
    history = [*HELLO, called("a", "b"), result("b"), result("a")]
    prompt = model.tokenizer.decode(chat_request(model, messages=history, tools=TOOLS).prompt)
    assert prompt.startswith("weather is a tool. clock is a tool.")
    assert prompt.endswith(expected)


def test_a_template_that_reads_only_xml_tools_gets_them(plan_with, tmp_path):
    template = tool_folder(tmp_path / "old", "smollm3") / "chat_template.jinja"
    template.write_text(template.read_text().replace("in tools", "in xml_tools"))
    model = served_model(plan_with(), template.parent)
    assert "clock is a tool" in model.tokenizer.decode(chat_request(model, tools=TOOLS).prompt)


def test_the_same_tags_around_another_syntax_are_no_known_format(plan_with, tmp_path):
    template = tool_folder(tmp_path / "xml", "qwen") / "chat_template.jinja"
    template.write_text(template.read_text().replace('{"name": ', "<function="))
    assert served_model(plan_with(), template.parent).tool_format is None


def test_a_reply_has_refusal_and_goes_back_with_the_keys_that_clients_add(client):
    client.driver.script = "Yes.<turn|>"
    (choice,) = client.ask(CHAT, {"messages": HELLO})[1]["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Yes.", "refusal": None}
    extras = {"audio": None, "images": [], "provider_specific_fields": {"a": 1}, "refusal": ""}
    for message, text in [
        (choice["message"] | extras, "Yes."),
        ({"role": "assistant", "content": None, "refusal": "No."}, "No."),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, "No."),
    ]:
        client.chat([*HELLO, message, *HELLO])
        assert f"assistant:{text}<turn|>" in last_prompt(client)


def test_what_cannot_be_enforced_or_understood_is_refused(client):
    def with_arguments(arguments):
        function = {"name": "clock", "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}

    stray = {"role": "tool", "tool_call_id": "b", "content": "noon"}
    for fields, param in [
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": TOOLS[0], "tools": TOOLS[1:]}, "tool_choice"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"tool_choice": "required", "tools": TOOLS * 2}, "tools[2].function.name"),
        ({"tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a"}, "regex"),
        ({"messages": [called(*"a" * 1025)] * 2}, "messages"),
        ({"json_schema": {"not": {}}}, "response_format"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": "a{b"}}]}, "tools[0].function.name"),
        ({"messages": [with_arguments("[1")]}, "messages[0].tool_calls[0].function.arguments"),
        ({"messages": [with_arguments("{}"), stray]}, "messages[1].tool_call_id"),
    ]:
        status, body = client.ask(CHAT, {"messages": HELLO, "tools": TOOLS} | fields)
        assert (status, body["error"]["param"]) == (400, param)


@pytest.mark.parametrize("lacking", ["tokenizer.json", "chat_template.jinja"])
def test_tools_need_both_the_tokens_and_the_template(plan_with, tmp_path, lacking):
    (tool_tokenizer(tmp_path) / lacking).write_bytes((GEMMA / lacking).read_bytes())
    with (
        scripted(plan_with(tokenizer_path=tmp_path)) as client,
        pytest.raises(openai.BadRequestError, match="tools is not supported"),
    ):
        client.chat(tools=TOOLS)
