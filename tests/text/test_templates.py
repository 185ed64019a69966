"""Chat templates against transformers' rendering: tools, reasoning and content parts."""

import json

import pytest

from dist_specdec.errors import RequestError
from dist_specdec.server.errors import ApiError
from dist_specdec.server.model import ServedModel
from dist_specdec.server.parsing import parse_request
from tests.server.servers import tool_tokenizer
from tests.server.tool_models import tool_folder
from tests.support import ROOT
from tests.text.tokenizer_folders import Ours, Theirs, plain_folder, plan_for_tokenizer

# Models' own templates are not ours to distribute, so only a copy beside the checkout is tried.
PUBLISHED = sorted((ROOT.parent / "shared/reference/published").glob("*/chat_template*.jinja"))
WITH_TOOLS = ("gemma-4", "Qwen2.5", "Qwen3-", "Llama-3.1")
PARTS = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34 more "}]
JOINED = "Add 12\n34 more "
LOOP = "{% for part in m.content %}[{{ part.text }}]{% endfor %}"
EITHER = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{LOOP}{{% endif %}}"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "<é>"}}}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "é"}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chats(content):
    """Conversations in which each role in turn says `content`."""
    question = said("user", "Why?")
    calling = [question, said("assistant", "", tool_calls=[CALL])]
    return {
        "user": [said("user", content)],
        "system": [said("system", content), question],
        "assistant": [question, said("assistant", content), question],
        "tool": [*calling, said("tool", content, tool_call_id="a", name="weather")],
    }


def each_message(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each_message(LOOP), "[Add 12][34 more ]" * 2),
        (each_message(EITHER), "[Add 12][34 more ]" * 2),
        (each_message("{{ m.content }}"), JOINED * 2),
        (each_message("{{ m.content | trim }}"), JOINED.strip() * 2),
        (each_message("{{ '>' + m.content }}"), f">{JOINED}" * 2),
        (each_message("{{ m.content | tojson }}"), json.dumps(JOINED) * 2),
        (each_message("{{ m.content if m.content is string }}"), JOINED * 2),
        (each_message("{{ m.content if m.content is string else m.content[0].text }}"), JOINED * 2),
        (
            f"{{{{ messages[0].content + '' }}}}{{% for m in messages[1:] %}}{LOOP}{{% endfor %}}",
            f"{JOINED}[Add 12][34 more ]",
        ),
    ],
)
def test_parts_go_to_a_template_that_shows_them_and_are_joined_for_others(
    template, expected, tmp_path
):
    plain_folder(tmp_path, chat_template=template)
    chat = [said("system", PARTS), said("user", PARTS)]
    ours = Ours(tmp_path)
    assert ours.chat(chat) == ours.raw(expected)
    assert served(ServedModel(plan_for_tokenizer(tmp_path), "m"), chat) == ours.raw(expected)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_nulls_are_left_out_and_reasoning_has_all_its_names(key, tmp_path):
    plain_folder(tmp_path, chat_template="{{ messages | tojson }}")
    chat = [said("assistant", None, name=None, tool_calls=[CALL], **{key: "Hm."})]
    assert Ours(tmp_path).chat(chat) == Theirs(tmp_path).chat(chat)


@pytest.mark.parametrize("content", ["It is ", PARTS])
@pytest.mark.parametrize("body", [EITHER, EITHER.replace(" }}", " | trim }}")])
def test_the_last_message_can_be_continued(body, content, tmp_path):
    plain_folder(tmp_path, chat_template=each_message(body + "</s>"))
    chat = [said("user", "Why?"), said("assistant", content)]
    ours, continuing = Ours(tmp_path), {"continue_final_message": True}
    assert ours.chat(chat, **continuing) == Theirs(tmp_path).chat(chat, **continuing)
    with pytest.raises(RequestError, match="add_generation_prompt"):
        ours.chat(chat, add_generation_prompt=True, **continuing)


def served(model, chat, tools=None, **variables):
    """The prompt of the same chat as an OpenAI client sends it."""
    function = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
    calls = {"tool_calls": [CALL | {"function": function}]}
    messages = [message | (calls if "tool_calls" in message else {}) for message in chat]
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    return parse_request(json.dumps(body).encode(), True, model).requests[0].prompt


def or_none(function, *arguments, **variables):
    """The result, or None if the template fails."""
    try:
        return function(*arguments, **variables)
    except Exception:
        return None


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_published_template_renders_as_in_transformers(file, tmp_path):
    is_gemma = "gemma-4" in file.parent.name
    tmp_path = tool_tokenizer(tmp_path) if is_gemma else tool_folder(tmp_path / "tags", "qwen")
    (tmp_path / "chat_template.jinja").write_bytes(file.read_bytes())
    ours, theirs = Ours(tmp_path), Theirs(tmp_path)
    model = ServedModel(plan_for_tokenizer(tmp_path), "m")
    assert bool(model.tool_format) == any(name in file.parent.name for name in WITH_TOOLS)

    cases = [(chat, chat) for chat in chats(JOINED).values()]
    thought = [said("user", "Why?"), said("assistant", "So.", reasoning="Hm."), said("user", "Oh?")]
    cases.append((thought, thought))
    for role, chat in chats(PARTS).items():
        text = or_none(theirs.tokenizer.apply_chat_template, chat, tokenize=False) or ""
        shows_parts = "34 more" in text and "'text'" not in text and '"text"' not in text
        cases.append((chat, chat if shows_parts else chats(JOINED)[role]))

    rendered = 0
    for chat, equivalent in cases:
        for tools in ({}, {"tools": TOOLS}):
            for thinking in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
                variables = tools | thinking
                expected = or_none(theirs.chat, equivalent, **variables)
                assert or_none(ours.chat, chat, **variables) == expected, (chat, variables)
                rendered += expected is not None
                if model.tool_format or not (tools or chat[-1]["role"] == "tool"):
                    assert served(model, chat, **variables) == expected, (chat, variables)
                else:
                    with pytest.raises(ApiError, match="tool calls"):
                        served(model, chat, **variables)
    assert rendered >= 6 * (len(cases) - 2)


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    "file",
    [file for file in PUBLISHED if "gemma-4" in file.parent.name],
    ids=lambda file: file.stem,
)
def test_gemmas_turn_is_open_after_a_result_that_followed_text(file, thinks, tmp_path):
    (tool_tokenizer(tmp_path) / "chat_template.jinja").write_bytes(file.read_bytes())
    model = ServedModel(plan_for_tokenizer(tmp_path), "m")
    question, calling, result = chats("Rain.")["tool"]
    chat = [question, calling | {"content": "Let me look."}, result]
    prompt = model.tokenizer.decode(served(model, chat, TOOLS, enable_thinking=thinks), False)
    last_turn = prompt.rpartition("<turn|>\n")[2]
    assert last_turn.startswith("<|turn>model\n") and last_turn.count("<|turn>") == 1
    assert last_turn.endswith("<channel|>") != thinks
