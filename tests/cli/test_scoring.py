"""Scores, biases and choices through flags, prompts files and `--output`."""

import json
import re

import pytest
import torch

SCORE = ["--prompt-logprobs", 2, "--max-tokens", 0]


def oracle_scores(oracle, ids):
    rows = oracle(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return rows[range(len(rows)), ids[1:]].tolist()


def test_scores_go_to_the_output_file_which_resumes(cli, tmp_path, gemma_oracle):
    prompts, output = tmp_path / "prompts.csv", tmp_path / "scores.jsonl"
    prompts.write_text(
        'prompt,max_tokens,logit_bias\nOne two three,,\nFour five,2,"{""300"": 100}"\n'
    )
    flags = "--prompts", prompts, "--output", output, "--raw-prompt"
    assert cli("generate", *flags, *SCORE).code == 0
    records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda r: r["index"])
    assert [record["token_ids"] for record in records] == [[], [300, 300]]
    for record in records:
        first, *entries = record["prompt_logprobs"]
        expected = oracle_scores(gemma_oracle, record["prompt_token_ids"])
        assert first is None and all(len(entry["top"]) == 2 for entry in entries)
        assert [entry["logprob"] for entry in entries] == pytest.approx(expected, abs=1e-3)
    assert "already has 2 of 2" in cli("generate", *flags, *SCORE).err
    assert "set of parameters" in cli("generate", *flags, "--max-tokens", 0).err


def test_without_json_the_total_is_shown(cli, gemma, gemma_oracle):
    ids = gemma.generate("One two three", raw=True, max_tokens=0).prompt_token_ids
    run = cli("generate", "--prompt", "One two three", "--raw-prompt", *SCORE)
    count, total = re.search(r"(\d+) tokens scored, log-probability (\S+),", run.err).groups()
    assert int(count) == len(ids) - 1
    assert float(total) == pytest.approx(sum(oracle_scores(gemma_oracle, ids)), abs=1e-2)


def test_a_bias_is_a_repeated_flag(cli):
    biases = "--logit-bias", "300=100", "--logit-bias", "301=-2.5"
    run = cli("generate", "--prompt", "Hi", *biases, "--max-tokens", 2, "--json")
    assert json.loads(run.out)["token_ids"] == [300, 300]
    for bad, cause in ("1024=1", "has id 1024"), ("the=1", "keys are token ids"), ("3", "KEY="):
        run = cli("generate", "--prompt", "Hi", "--logit-bias", bad)
        assert run.code == 2 and cause in run.err


def test_a_choice_is_a_repeated_flag(cli):
    run = cli("generate", "--prompt", "Hi", "--choice", "yes, sir", "--choice", "no")
    assert run.out in ("yes, sir\n", "no\n")
