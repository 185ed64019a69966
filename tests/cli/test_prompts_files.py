"""Prompts files through the commands: ids in results, and OpenAI's batch files."""

import json

import pytest
from tokenizers import Tokenizer

from tests.builders import variant
from tests.server.servers import tool_tokenizer
from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases

CASES = expected_cases(GEMMA_HEAD)
RAW = next(case for case in CASES if case["raw"])
CHAT = next(case for case in CASES if not case["raw"])
MESSAGES = [{"role": "user", "content": CHAT["prompt"]}]
STORED = ROOT / "tests" / "cli" / "output-format-1.jsonl"


@pytest.fixture
def write(tmp_path):
    def write(*items):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps(item) + "\n" for item in items))
        return path

    return write


def batch_line(name, route="chat/completions", **body):
    body = {"model": "gpt-4o-mini", **body}
    return {"custom_id": name, "method": "POST", "url": f"/v1/{route}", "body": body}


def results_in(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda record: record["index"])


def test_a_cell_with_a_line_break_is_one_prompt(cli, tmp_path):
    (tmp_path / "p.csv").write_text('id,prompt\n1,"Line one\nline two"\n')
    flags = ["--raw-prompt", "--max-tokens", 1, "--json"]
    (result,) = results_in(cli("generate", "--prompts", tmp_path / "p.csv", *flags).out)
    text = Tokenizer.from_file(str(GEMMA / "tokenizer.json")).decode(result["prompt_token_ids"])
    assert (result["id"], text) == ("1", "Line one\nline two")


def test_a_result_has_its_inputs_id_even_if_it_failed(cli, write, tmp_path):
    prompts = write(
        {"id": 0, "question_id": 5, "prompt": "a"},
        {"question_id": 81, "turns": ["b"]},
        {"custom_id": "c", "prompt_token_ids": [5000]},
        {"prompt": "d"},
    )
    output = tmp_path / "out.jsonl"
    run = cli("generate", "--prompts", prompts, "--max-tokens", 1, "--json", "--output", output)
    for text in (run.out, output.read_text()):
        assert [result.get("id", "none") for result in results_in(text)] == [0, 81, "c", "none"]


def test_results_without_ids_resume_but_those_with_other_ids_do_not(cli, write, tmp_path):
    items = [{key: case[key] for key in ("prompt", "raw", "max_tokens")} for case in CASES[:4]]
    output = tmp_path / "out.jsonl"
    output.write_bytes(STORED.read_bytes())

    def resume(prefix):
        prompts = write(*(item | {"id": f"{prefix}{n}"} for n, item in enumerate(items)))
        return cli("generate", "--prompts", prompts, "--output", output)

    assert resume("a").code == 0
    whole = output.read_bytes()
    assert whole.startswith(STORED.read_bytes()) and len(whole.splitlines()) == 4
    run = resume("b")
    assert (run.code, output.read_bytes()) == (2, whole)
    assert "but its prompt now has 'b" in run.err


def test_batch_lines_give_transformers_tokens(cli, write):
    prompts = write(
        batch_line("chat", messages=MESSAGES, temperature=0, max_completion_tokens=5, stream=True),
        batch_line("text", "completions", prompt=[RAW["prompt"]] * 2, temperature=0, max_tokens=4),
        {"custom_id": "flags", "body": {"messages": MESSAGES}},
    )
    run = cli("generate", "--prompts", prompts, "--json", "--temperature", 0, "--max-tokens", 3)
    assert [(r["id"], r["prompt_token_ids"], r["token_ids"]) for r in results_in(run.out)] == [
        ("chat", CHAT["prompt_ids"], CHAT["token_ids"][:5]),
        *[("text", RAW["prompt_ids"], RAW["token_ids"][:4])] * 2,
        ("flags", CHAT["prompt_ids"], CHAT["token_ids"][:3]),
    ]


def test_a_batch_bodys_parameters_are_honoured_with_openais_defaults(cli, write):
    shared = {"messages": MESSAGES, "seed": 3, "top_p": 0.9, "max_tokens": 8}
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes"]}}}
    prompts = write(
        shared | {"temperature": 1, "logprobs": 2},
        batch_line("two", **shared, n=2, logprobs=True, top_logprobs=2),
        batch_line("short", "completions", prompt="a", ignore_eos=True),
        batch_line("json", messages=MESSAGES, response_format=schema, temperature=0),
    )
    ours, first, second, short, structured = results_in(
        cli("generate", "--prompts", prompts, "--json").out
    )
    assert (first["token_ids"], first["logprobs"]) == (ours["token_ids"], ours["logprobs"])
    assert second["id"] == "two" and second["seed"] != first["seed"]
    assert (len(short["token_ids"]), structured["text"], first["trace"]) == (16, '"yes"', None)


def test_a_batch_bodys_tools_reach_the_template_or_are_refused(cli, write, tmp_path):
    tools = [{"type": "function", "function": {"name": "get_weather", "description": "Look"}}]
    prompts = write(batch_line("a", messages=MESSAGES, tools=tools, max_tokens=1))
    assert "line 1: tools is not supported" in cli("generate", "--prompts", prompts).err
    target = tool_tokenizer(variant(GEMMA, tmp_path / "tools"))
    (result,) = results_in(cli("generate", "--prompts", prompts, "--json", "--target", target).out)
    tokenizer = Tokenizer.from_file(str(target / "tokenizer.json"))
    assert "get_weather" in tokenizer.decode(result["prompt_token_ids"])


def test_what_a_batch_line_cannot_have_is_named_before_loading(cli, write):
    prompts = write(
        batch_line("a", "embeddings", input="a"),
        batch_line("b", messages=MESSAGES, audio={"voice": "alloy"}),
        batch_line("c", messages=MESSAGES, temperature=-1),
        batch_line("d", messages=MESSAGES) | {"method": "GET"},
        batch_line("e", "completions", prompt="a", echo=True),
    )
    run = cli("generate", "--prompts", prompts)
    assert run.code == 2 and "Loading" not in run.err
    causes = ["the url '/v1/embeddings'", "audio", "parameter 'temp", "'meth", "echo"]
    for line, cause in enumerate(causes):
        assert f"line {line + 1}: {cause}" in run.err


def test_a_batch_prompt_that_is_too_long_fails_alone(cli, write):
    prompts = write(*(batch_line(n, "completions", prompt=[9] * n) for n in (100, 2)))
    run = cli("generate", "--prompts", prompts, "--json", "--max-seq-len", 64)
    assert [(r["id"], bool(r["error"])) for r in results_in(run.out)] == [(100, True), (2, False)]


def test_a_batch_resumes_under_a_template_that_prints_the_time(cli, write, tmp_path):
    target = variant(GEMMA, tmp_path / "dated")
    (target / "chat_template.jinja").unlink()
    (target / "chat_template.jinja").write_text("{{ strftime_now('%f') + messages[0].content }}")
    flags = ["--target", target, "--max-tokens", 1, "--output", tmp_path / "out.jsonl"]
    prompts = write(batch_line("a", messages=MESSAGES))
    assert cli("generate", "--prompts", prompts, *flags).code == 0
    assert "already has 1 of 1" in cli("generate", "--prompts", prompts, *flags).err
    prompts = write(batch_line("a", messages=[{"role": "user", "content": "Other"}]))
    assert "is for another prompt" in cli("generate", "--prompts", prompts, *flags).err


@pytest.mark.parametrize("command", ["generate", "bench", "check"])
def test_every_command_takes_a_column_and_a_batch_file(cli, write, tmp_path, command):
    (tmp_path / "p.csv").write_text(f"Nr;Frage\n\n1;{'Was? ' * 80}\n")
    table = ["--prompts", tmp_path / "p.csv", "--prompt-column", "Frage"]
    batch = ["--prompts", write(batch_line("a", "completions", prompt=[9] * 80))]
    assert "line 3: the prompt has" in cli(command, *table, "--max-seq-len", 64).err
    assert "line 1: the prompt has 80 tokens" in cli(command, *batch, "--max-seq-len", 64).err
