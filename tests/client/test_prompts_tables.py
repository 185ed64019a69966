"""Prompts files that are tables: CSV and TSV as spreadsheets save them, and Parquet."""

import csv
import io
import json
import logging
import random
import sys

import pyarrow
import pyarrow.parquet
import pytest

from dist_specdec import ConfigError
from dist_specdec.client.prompts_file import read_prompts

PROMPTS = [
    "Line one\nline two",
    'Say "hi", then stop; thanks',
    "Où est le café?\tIci",
    "  def indented():",
    'Fill in:\n\n{"prompt": "x"}\nid,prompt',
    "Compare fast, prompt, quick",
    "007",
]
TABLES = {
    "one column": [["prompt"], *([prompt] for prompt in PROMPTS)],
    "prompt last": [["id", "prompt"], *([f"0{n}", p] for n, p in enumerate(PROMPTS))],
    "prompt first": [["question", "answer"], *([prompt, "a, b"] for prompt in PROMPTS)],
}
CHAT = [{"role": "user", "content": "hi"}]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def padded(rows):
    """A sheet saves every row as wide as its widest."""
    width = max(map(len, rows))
    return [[*row, *[""] * (width - len(row))] for row in rows]


def with_headings(change):
    return lambda rows: [[change(heading) for heading in rows[0]], *rows[1:]]


SHEETS = {
    "clean": lambda rows: rows,
    "capitals": with_headings(str.upper),
    "padded headings": with_headings(lambda heading: f" {heading.title()} "),
    "title": lambda rows: padded([["Evaluation set, March"], *rows]),
    "unpadded title": lambda rows: [["[Draft] What we ask"], [], *rows],
    "empty rows": lambda rows: padded([[], *(each for row in rows for each in (row, [], []))]),
    "empty columns": lambda rows: [["", *row, "", ""] for row in rows],
    "reversed columns": lambda rows: [row[::-1] for row in rows],
    "pandas index": lambda rows: [[n - 1 if n else "", *row] for n, row in enumerate(rows)],
    "notes above": lambda rows: padded(
        [["Author", "Kim"], ["Date", "1/2/24"], [], *([*row, "note"] for row in rows)]
    ),
}
SAVES = {
    "commas": ("p.csv", "utf-8", saved),
    "Windows": ("P.CSV", "utf-8-sig", lambda rows: saved(rows, lineterminator="\r\n")),
    "old Mac": ("p.csv", "utf-8", lambda rows: saved(rows).replace("\n", "\r")),
    "semicolons": ("p.csv", "utf-8", lambda rows: saved(rows, delimiter=";")),
    "sep line": ("p.csv", "utf-8-sig", lambda rows: "sep=|\n" + saved(rows, delimiter="|")),
    "sep=;": ("p.csv", "utf-8", lambda rows: "sep=;\r\n" + saved(rows, delimiter=";")),
    "all quoted": ("p.csv", "utf-8", lambda rows: saved(rows, quoting=csv.QUOTE_ALL)),
    "no last newline": ("p.csv", "utf-8", lambda rows: saved(rows).rstrip("\n")),
    "tabs": ("p.tsv", "utf-8", lambda rows: saved(rows, delimiter="\t")),
    "UTF-16 tabs": ("p.csv", "utf-16", lambda rows: saved(rows, delimiter="\t")),
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="p.csv", encoding="utf-8", column=None):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name, {"max_tokens": 7}, column)

    return read


@pytest.fixture
def read_parquet(tmp_path):
    def read(rows, column=None):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
        return read_prompts(tmp_path / "p.parquet", {"max_tokens": 7}, column)

    return read


def prompts_of(entries):
    return [entry.request.prompt for entry in entries]


@pytest.mark.parametrize("sheet", SHEETS)
@pytest.mark.parametrize("table", TABLES)
def test_a_sheet_gives_the_same_prompts_however_it_was_saved(read, table, sheet):
    ids = [f"0{n}" if table == "prompt last" else None for n in range(len(PROMPTS))]
    for how, (name, encoding, save) in SAVES.items():
        entries = read(save(SHEETS[sheet](TABLES[table])), name, encoding)
        assert (how, prompts_of(entries), [entry.id for entry in entries]) == (how, PROMPTS, ids)


def test_any_text_in_a_cell_comes_back_as_it_was_written(read):
    rng = random.Random(0)
    pieces = [",", ";", "\t", '"', "\n", " ", "text", "id", "{", "[", "é", "sep=;", "Why?", "'"]
    for _ in range(150):
        prompts = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) + "x" for _ in range(4)]
        headings = rng.choice([["prompt"], ["id", "prompt"], ["prompt", "notes"]])
        rows = [[p if heading == "prompt" else "1" for heading in headings] for p in prompts]
        text = saved([headings, *rows], delimiter=rng.choice(",;\t"))
        assert prompts_of(read(text)) == prompts, text


@pytest.mark.parametrize(
    ("text", "name", "encoding"),
    [
        ('Week 3\t\r\n\t\r\nNo\tQuestion\r\n1\t"a, b"\r\n2\tc\r\n', "Unicode Text.txt", "utf-16"),
        ('prompt\r\n"a, b"\r\nc\r\n', "Unicode Text.txt", "utf-16"),
        ('id,prompt\n1,"a, b"\n2,c\n', "piped", "utf-8"),
        ("prompt\na, b\n;;\nc\n", "p.csv", "utf-8"),
        ('id, prompt, category\n1,"a, b", qa\n2, c, qa\n', "p.csv", "utf-8"),
        ('Questions\nExported today\nid,prompt\n1,"a, b"\n2,c\n', "p.csv", "utf-8"),
        ('Prompts\n\nprompt\n"a, b"\nc\n', "p.csv", "utf-8"),
        ('Prompts,\n,\ntext,label\n"a, b",x\nc,y\n', "p.csv", "utf-8"),
        ('Input,,Output\nid,prompt,answer\n1,"a, b",x\n2,c,y\n', "p.csv", "utf-8"),
        ('"id","prompt"\n1,"a, b"\n\ufeff"id","prompt"\n2,c\n', "joined.csv", "utf-8"),
        ('text,label\n"a, b",prompt\nc,text\n', "p.csv", "utf-8"),
    ],
)
def test_other_ways_to_write_a_table(read, text, name, encoding):
    assert prompts_of(read(text, name, encoding)) == ["a, b", "c"]


def test_a_cell_may_be_longer_than_the_csv_modules_limit(read):
    long = "word, " * 40_000
    assert prompts_of(read(saved([["id", "prompt"], [1, long]]))) == [long]


def test_a_datasets_answers_are_not_taken_for_constraints(read):
    (entry,) = read(saved([["question", "regex", "choice"], ["Match a digit.", "[0-9]", "B"]]))
    assert not entry.request.params.constrains


def test_columns_set_parameters_and_labels_and_the_log_says_which(read, caplog):
    rows = [
        ["Question ID", "Prompt", "Max Tokens", "temperature", "stop", "Category", "temprature"],
        ["q1", "a\nb", "12.0", "0,5", '["x", "y"]', " qa", "1"],
        ["", "c", "", "", "\n", "", ""],
    ]
    with caplog.at_level(logging.INFO, "dist_specdec"):
        entries = read(saved(rows, delimiter=";"))
    assert [(e.line, e.id, e.category) for e in entries] == [(2, "q1", "qa"), (4, None, "")]
    assert [e.request.params.model_dump(exclude_defaults=True) for e in entries] == [
        {"max_tokens": 12, "temperature": 0.5, "stop": ["x", "y"]},
        {"max_tokens": 7, "stop": ["\n"]},
    ]
    assert "parameters: 'Max Tokens', 'temperature', 'stop'; not used: 'temprature'" in caplog.text


@pytest.mark.parametrize(
    ("rows", "prompt"),
    [
        ([["messages"], [json.dumps(CHAT)]], CHAT),
        ([["prompt_token_ids"], ["[2, 5]"]], [2, 5]),
        ([["turns"], ['["first", "second"]']], "first"),
        ([["prompt"], ["[2, 5]"]], "[2, 5]"),
        ([["System prompt", "prompt"], ["Go", "hi"]], [{"role": "system", "content": "Go"}, *CHAT]),
    ],
)
def test_a_column_may_hold_any_kind_of_prompt(read, rows, prompt):
    assert prompts_of(read(saved(rows))) == [prompt]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("instruction,input,output\na,b,c\n", "columns are 'instruction', 'input', 'output'; name"),
        ("Titel;\nNr;Frage\n1;Was?\n", "By line 2, the columns are 'Nr', 'Frage'; name one"),
        ("Frage\nWas ist das hier?\n", "the columns are 'Frage'"),
        ("id,prompt,Prompt\n1,a,b\n", "columns are 'id', 'prompt', 'Prompt'"),
        ("1,Why is the sky blue?\n2,And the sea?\n", "If that line is no header, add one"),
        ("Why is the sky blue?,120\nWhy is it so?,256\n", "If that line is no header"),
        ("type,content\nprompt,Hello\nreply,Hi\n", "no column clearly holds the prompts"),
        ("Is this the first?\nIs this the second?\ntext\nAnd this?\n", "no column clearly holds"),
        ("id,prompt\n1,a\n2,Hello, world\n", "line 3: the header has 2 cells, but this row has 3"),
        ("id,prompt,\n1,Hello, world\n", "line 2: this row has text to the right"),
        ("prompt,id\nLine one\nline two,1\n", "line 2: the header has 2 cells, but this row has 1"),
        ('id,prompt\n1,"never closed\n2,b\n', "line 2: a cell opens a quote"),
        ('prompt\n"Hamlet" is by whom?\n', "line 2: a cell opens a quote"),
        ("id,prompt\n1,a\nTotal,\n", "line 3: the column 'prompt' is empty"),
        ("id,prompt\n1,#NAME?\n", "line 2: the prompt is #NAME.*formula"),
        ("id,prompt\n1,a\nprompt,id\nb,2\n", "line 3: this row looks like a second header"),
        ("Input,Output\nprompt,answer\na,b\n", "line 2: this row looks like a second header"),
        ("prompt;max_tokens\na;1.200\n", "line 2: max_tokens is 1.200, which reads in two ways"),
        ("prompt;max_tokens\na;1,200\n", "line 2: parameter 'max_tokens' cannot be '1,200'"),
        ("prompt,max_tokens,Max new tokens\na,1,2\n", "both set max_tokens"),
        ("prompt_token_ids\n2 5\n", "line 2: the column 'prompt_token_ids' is not valid JSON"),
        ("```csv\nprompt\na\n```\n", "Markdown code block"),
        ("id,prompt\n,\n", "has no prompts"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [("p.csv", "cp1252", "line 2: not valid UTF-8"), ("p.xlsx", "utf-8", "save the sheet as CSV")],
)
def test_a_sheet_in_a_form_that_is_not_read_says_how_to_save_it(read, name, encoding, message):
    with pytest.raises(ConfigError, match=message):
        read("id,prompt\n1,café\n", name, encoding)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Titel;\nNr;Frage\n1;Was?\n", "p.csv"),
        ("prompt\tFrage\nno\tWas?\n", "p.txt"),
        ('{"Frage": "Was?", "prompt": "no", "Antwort": 1}', "p.jsonl"),
    ],
)
def test_the_column_can_be_chosen(read, text, name):
    assert prompts_of(read(text, name, column="frage")) == ["Was?"]
    with pytest.raises(ConfigError, match=r"named 'Fage'.*'Frage'"):
        read(text, name, column="Fage")


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        (["Compare fast, prompt, quick", "Why?"], "p.txt"),
        (["Question\tWhy is the sky blue?", "Question\tWhy is grass green?"], "p.txt"),
        (["Summarise this table:", "name,prompt", "foo,bar"], "p.txt"),
        (["apple,text,pear", "foo,bar,baz"], "p.txt"),
        (["Why?", "Parse id,text,label", "temperature, seed, text"], "p.txt"),
        (["Question", '"Hamlet" is by whom?', "\ttext"], "p.txt"),
        (["Why is the sky blue?", "Hello, world is what?", "Name a colour."], "p.csv"),
        (["Hello, how are you?", "Well, is 1,000 much?", "Write a poem"], "p.csv"),
    ],
)
def test_lines_of_text_are_not_taken_for_a_table(read, lines, name):
    assert prompts_of(read("\n".join(lines), name)) == lines


def test_json_lines_stay_json_under_a_tables_name(read):
    assert prompts_of(read('{"id": 1, "prompt": "a"}\n{"prompt": "b"}\n')) == ["a", "b"]


def test_parquet_rows_are_read_as_a_sheets_are(read_parquet):
    rows = [{"id": n, "question": p, "max_tokens": float("nan")} for n, p in enumerate(PROMPTS)]
    rows[0]["max_tokens"] = 3.0  # pandas makes floats of a column with gaps
    entries = read_parquet(rows)
    assert [(entry.id, entry.request.prompt) for entry in entries] == list(enumerate(PROMPTS))
    assert [entry.request.params.max_tokens for entry in entries[:2]] == [3, 7]


def test_a_parquet_message_does_not_gain_the_fields_of_other_rows(read_parquet):
    named = [{"role": "user", "content": "ho", "name": "Kim"}]
    assert prompts_of(read_parquet([{"messages": CHAT}, {"messages": named}])) == [CHAT, named]


def test_parquet_may_hold_sharegpt(read_parquet):
    turns = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]
    assert prompts_of(read_parquet([{"conversations": turns, "source": "web"}])) == [CHAT]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"act": "a", "body": "b"}], "The columns are 'act', 'body'; name one"),
        ([{"prompt": "a"}, {"prompt": None}], "row 2: the column 'prompt' is empty"),
        ([{"prompt": b"a"}], "row 1: a prompt is a string"),
        ([{"messages": CHAT, "tools": '[{"name": "f"}]'}], "row 1: a conversation's 'tools'"),
    ],
)
def test_parquet_that_cannot_be_used_says_why(read_parquet, rows, message):
    with pytest.raises(ConfigError, match=message):
        read_parquet(rows)


def test_a_file_that_is_not_parquet_is_refused(read):
    with pytest.raises(ConfigError, match=r"cannot read .*p\.parquet"):
        read("version https://git-lfs.github.com/spec/v1\n", "p.parquet")


def test_without_pyarrow_the_message_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match="install this package's `parquet` extra"):
        read("PAR1", "p.parquet")
