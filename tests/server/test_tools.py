"""Thoughts and tool calls over HTTP, from a scripted driver with the engine's own text stream."""

import itertools
import json

import openai
import pytest

from tests.server.servers import CHAT, HELLO, MODEL, scripted, tool_tokenizer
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


def test_a_call_cut_short_is_content_and_the_reason_is_length(client):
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


def test_a_turn_that_the_template_ends_after_tool_results_is_opened_again(plan_with, tmp_path):
    template = tool_tokenizer(tmp_path) / "chat_template.jinja"
    opening = (
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model:{% endif %}"
    )
    template.write_text(template.read_text().replace("<|turn>model:", "{{ '\\n' }}" + opening))
    with scripted(plan_with(tokenizer_path=tmp_path)) as client:
        client.driver.script = f"Looking.{SECOND}<|tool_response>"
        message = client.chat(tools=TOOLS).choices[0].message
        assert last_prompt(client).endswith("Hello<turn|>\n<|turn>model:")
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
        client.chat([*HELLO, message, result], tools=TOOLS)
        assert last_prompt(client).endswith("noon<turn|>\n<|turn>model:")


def test_what_cannot_be_enforced_or_understood_is_refused(client):
    def called(arguments):
        function = {"name": "clock", "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}

    stray = {"role": "tool", "tool_call_id": "b", "content": "noon"}
    for fields, param in [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": TOOLS[0]}, "tool_choice"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "tools[0].function.strict"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": "a{b"}}]}, "tools[0].function.name"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": [called("[1")]}, "messages[0].tool_calls[0].function.arguments"),
        ({"messages": [called("{}"), stray]}, "messages[1].tool_call_id"),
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
