import fcntl
import json
import re
import shutil

import pytest
import torch
from tokenizers import Tokenizer

from dist_specdec.layers.vocabulary import Vocabulary
from tests.builders import EMBEDDING, variant
from tests.support import GEMMA, GEMMA_HEAD, ROOT, expected_cases

CASES = expected_cases(GEMMA_HEAD)
FIRST = ["--prompt", CASES[0]["prompt"], "--raw-prompt", "--num-gen", CASES[0]["max_tokens"]]
STORED = ROOT / "tests" / "cli" / "output-format-1.jsonl"


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    keys = ("prompt", "raw", "max_tokens")
    path.write_text("".join(json.dumps({k: case[k] for k in keys}) + "\n" for case in CASES[:4]))
    return path


def tokens_in(text):
    records = sorted(map(json.loads, text.splitlines()), key=lambda record: record["index"])
    return [record["token_ids"] for record in records]


def test_the_answer_goes_to_stdout_and_the_figures_to_stderr(cli):
    run = cli("generate", *FIRST, "--chain", 3, "--compare", "--trace")
    text = Tokenizer.from_file(str(GEMMA / "tokenizer.json")).decode(CASES[0]["token_ids"])
    assert (run.code, run.out) == (0, text + "\n")
    assert re.search(r"rounds 10, tau 1.50, alpha 0.\d\d 0.00, [\d.]+ tokens/s", run.err)
    assert "lossless: identical to plain decoding; speed-up" in run.err
    assert f"round 1: proposed {CASES[0]['rounds'][0]['proposed']}, accepted 0" in run.err


def test_compare_reports_the_first_difference_and_its_logit_gap(cli, monkeypatch, gemma_oracle):
    logits = Vocabulary.logits

    def drifting(self, hidden):
        """A kernel whose result depends on the rows beside it."""
        scores = logits(self, hidden)
        scores[:, 600 % scores.shape[1]] += 100 * (scores.shape == (4, 1024))
        return scores

    monkeypatch.setattr(Vocabulary, "logits", drifting)
    flags = *FIRST, "--chain", 3, "--compare", "--no-graphs"  # `drifting` cannot be recorded
    run = cli("generate", *flags, "--json", "--no-exact")
    report = json.loads(run.out)["compare"]
    first, second = CASES[0]["token_ids"][:2]
    row = gemma_oracle(input_ids=torch.tensor([[*CASES[0]["prompt_ids"], first]])).logits[0, -1]
    assert (run.code, report["lossless"], report["first_difference"]) == (0, False, 1)
    assert report["logit_gap"] == pytest.approx((row[second] - row[600]).item(), abs=1e-3)
    assert cli("generate", *flags).code == 1


def test_a_prompts_file_gives_a_json_line_each(cli, prompts):
    run = cli("generate", "--prompts", prompts, "--json")
    assert (run.code, tokens_in(run.out)) == (0, [case["token_ids"] for case in CASES[:4]])


def test_a_refused_prompt_leaves_the_others_alone(cli, prompts):
    prompts.write_text(prompts.read_text() + '\n{"prompt_token_ids": [5000]}')
    run = cli("generate", "--prompts", prompts, "--json")
    assert (run.code, tokens_in(run.out)) == (2, [*(case["token_ids"] for case in CASES[:4]), []])
    assert "line 6: the prompt has id 5000" in run.err


def test_an_output_file_resumes_after_a_write_was_cut_short(cli, prompts, tmp_path):
    output = tmp_path / "out.jsonl"
    assert cli("generate", "--prompts", prompts, "--output", output).code == 0
    lines = output.read_text().splitlines(keepends=True)
    failed = json.dumps(json.loads(lines[2]) | {"error": "a rank died"}) + "\n"
    output.write_text(lines[0] + failed + lines[1] + lines[3][:40])
    run = cli("generate", "--prompts", prompts, "--output", output, "--json")
    assert len(run.out.splitlines()) == 2 and output.read_text().startswith(lines[0] + lines[1])
    assert tokens_in(output.read_text()) == [case["token_ids"] for case in CASES[:4]]
    assert "Loading" not in cli("generate", "--prompts", prompts, "--output", output).err


def test_an_output_file_in_the_first_format_is_resumed_whole(cli, prompts, tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_bytes(STORED.read_bytes())
    assert cli("generate", "--prompts", prompts, "--output", output).code == 0
    assert output.read_bytes().startswith(STORED.read_bytes())
    assert tokens_in(output.read_text()) == [case["token_ids"] for case in CASES[:4]]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (lambda: b"my notes", [], "line 1 is not a result"),
        (STORED.read_bytes, ["--temperature", 1], "line 1 is for another prompt"),
        (STORED.read_bytes, ["--dtype", "bfloat16"], "line 1 is for another prompt"),
        (lambda: STORED.read_bytes().replace(b'"format": 1', b'"format": 9'), [], "has format 9"),
    ],
)
def test_a_file_from_elsewhere_is_left_as_it_is(cli, prompts, tmp_path, content, flags, message):
    output = tmp_path / "out.jsonl"
    output.write_bytes(content())
    run = cli("generate", "--prompts", prompts, "--output", output, *flags)
    assert run.code == 2 and message in run.err and output.read_bytes() == content()


def test_results_of_other_weights_under_the_same_name_are_not_resumed(cli, prompts, tmp_path):
    tuned = variant(GEMMA, tmp_path / GEMMA.name, tensors={EMBEDDING: torch.zeros(1024, 96)})
    output = shutil.copyfile(STORED, tmp_path / "out.jsonl")
    run = cli("generate", "--prompts", prompts, "--output", output, "--target", tuned)
    assert run.code == 2 and "is for another prompt, target" in run.err


def test_two_runs_cannot_share_an_output_file(cli, prompts, tmp_path):
    with open(tmp_path / "out.jsonl", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert (
            "another run is writing"
            in cli("generate", "--prompts", prompts, "--output", held.name).err
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --prompt TEXT or --prompts FILE"),
        (["--prompts", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--prompt", "a", "--config", "[bold]absent"], "cannot read [bold]absent"),
        (["--prompt", "a", "--temperature", "nan"], "parameter 'temperature' cannot be 'nan'"),
        (["--prompt", "a", "--stop-token-ids", "1,x"], "parameter 'stop_token_ids' cannot be 'x'"),
        (["--prompt", "a", "--draft-option", "quantize"], "takes KEY=VALUE"),
        (["--prompt", "a", "--draft-option", "quantise=none"], "did you mean 'quantize'"),
        (["--prompt", "a " * 99, "--max-seq-len", 20], "limited to 20"),
    ],
)
def test_a_mistake_exits_2_before_anything_loads(cli, arguments, message):
    run = cli("generate", *arguments)
    assert (run.code, run.out) == (2, "")
    assert message in run.err and "Loading" not in run.err


def test_a_trees_trace_shows_its_parents(cli):
    run = cli("generate", *FIRST, "--chain", 2, "--tree", 6, "--trace")
    assert run.code == 0 and re.search(r"round 1: proposed .*, parents \[-1(, -?\d){5}\]", run.err)
