import json

import pytest

from dist_specdec import ConfigError
from dist_specdec.client.prompts_file import read_prompts

CHAT = [{"role": "user", "content": "hi"}]
ITEMS = [
    {"prompt": "née\u2028two", "max_tokens": 3},
    {"prompt_token_ids": [2, 5]},
    {"messages": CHAT},
    {"question_id": 81, "category": "qa", "turns": ["first", "second"], "reference": ["x"]},
]
LINES = [json.dumps(item, ensure_ascii=False) for item in ITEMS]
LAYOUTS = {
    "lines": "\n".join(LINES),
    "spaced lines": "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
    "array": json.dumps(ITEMS),
    "indented array": json.dumps(ITEMS, indent=2),
}


def read(tmp_path, text, name="prompts.jsonl", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(text.encode(encoding))
    return read_prompts(path, {"max_tokens": 7})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_json_prompts_read_the_same_however_they_were_saved(tmp_path, layout, name, encoding):
    requests = [entry.request for entry in read(tmp_path, LAYOUTS[layout], name, encoding)]
    assert [request.prompt for request in requests] == ["née\u2028two", [2, 5], CHAT, "first"]
    assert [request.params.max_tokens for request in requests] == [3, 7, 7, 7]


def test_plain_text_is_a_prompt_a_line_whatever_it_looks_like(tmp_path):
    entries = read(tmp_path, '[1] cites what?\r\n\r\n{x} is a set\r\n42\r\n"quoted"', "p.txt")
    assert [(entry.line, entry.request.prompt) for entry in entries] == [
        (1, "[1] cites what?"),
        (3, "{x} is a set"),
        (4, "42"),
        (5, '"quoted"'),
    ]


def test_a_file_of_one_conversation_is_one_prompt(tmp_path):
    assert [entry.request.prompt for entry in read(tmp_path, json.dumps(CHAT))] == [CHAT]


def test_every_bad_line_is_reported_by_number(tmp_path):
    lines = ['{prompt: "a"}', "", LINES[0], '{"promt": "a"}', '{"prompt": "a", "top_p": 2}', "7"]
    with pytest.raises(ConfigError) as caught:
        read(tmp_path, "\n".join(lines))
    assert [line.partition(", ")[2][:48] for line in str(caught.value).splitlines()] == [
        "line 1: not valid JSON: Expecting property name ",
        "line 4: unknown key 'promt'; did you mean 'promp",
        "line 5: parameter 'top_p' cannot be 2: input sho",
        "line 6: a prompt is a string, a list of token id",
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ('[\n "a",\n {"prompt": "b", "sed": 1}\n]', "utf-8", "line 3: unknown key 'sed'"),
        ('[\n "a",\n "b"\n "c"\n]', "utf-8", "line 4: not valid JSON"),
        ("one\ncafé", "latin-1", "line 2: not valid UTF-8"),
        ("one\npadded\0\n", "utf-8", "line 2: a NUL character"),
        ("Hello\n", "utf-32-le", "a NUL character"),
        ('[ {"prompt": "a"},\n {"prompt": "b"}\n {"prompt": "c"} ]', "utf-8", "^[^\n]*line 3: not"),
        ("\n \n", "utf-8", "has no prompts"),
        ("[]", "utf-8", "has no prompts"),
    ],
)
def test_a_file_that_cannot_be_used_says_where(tmp_path, text, encoding, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, text, "prompts", encoding)


def test_a_file_of_a_conversation_a_line_is_a_prompt_a_line(tmp_path):
    entries = read(tmp_path, f"{json.dumps(CHAT)}\n\n{json.dumps(CHAT)}\n", "p.txt")
    assert [(entry.line, entry.request.prompt) for entry in entries] == [(1, CHAT), (3, CHAT)]


def turns(*speakers):
    return [{"from": speaker, "value": f"turn {n}"} for n, speaker in enumerate(speakers)]


def messages(*roles):
    return [{"role": role, "content": f"turn {n}"} for n, role in enumerate(roles)]


@pytest.mark.parametrize("layout", ["lines", "array"])
def test_a_sharegpt_conversation_runs_up_to_the_users_last_turn(tmp_path, layout):
    items = [
        {"id": "a", "conversations": turns("system", "human", "gpt", "human", "gpt"), "model": "x"},
        {"id": 0, "conversations": turns("Human"), "system": "Be brief", "max_tokens": 3},
        {"conversation": messages("user", "assistant")},
        {"messages": turns("user", "chatgpt")},
        turns("human", "gpt"),
    ]
    text = "\n".join(map(json.dumps, items)) if layout == "lines" else json.dumps(items, indent=2)
    entries = read(tmp_path, text)
    assert [(entry.id, entry.request.prompt) for entry in entries] == [
        ("a", messages("system", "user", "assistant", "user")),
        (0, [{"role": "system", "content": "Be brief"}, *messages("user")]),
        *[(None, messages("user"))] * 3,
    ]
    assert [entry.request.params.max_tokens for entry in entries] == [7, 3, 7, 7, 7]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"conversations": turns("human", "observation")}, "turn 2 is from 'observation'"),
        ({"conversations": [{"from": "human"}]}, "turn 1 needs a 'from' and a 'value'"),
        ({"conversations": turns("human"), "image": "cat.png"}, "'image' cannot be used"),
        ({"conversations": turns("system", "human"), "system": "x"}, "'system' differs"),
        ({"prompt": "a", "raw": True, "system": "x"}, "no place for 'system'"),
        ({"instruction": "a", "input": "b"}, "The columns are 'instruction', 'input'"),
    ],
)
def test_an_item_that_would_lose_part_of_its_prompt_is_refused(tmp_path, item, message):
    with pytest.raises(ConfigError, match=f"line 1: .*{message}"):
        read(tmp_path, json.dumps(item))


def test_a_datasets_json_is_read_as_its_table_would_be(tmp_path):
    (entry,) = read(tmp_path, '{"question": "Why?", "answer": "Because", "custom_id": "c"}')
    assert (entry.id, entry.request.prompt) == ("c", "Why?")
