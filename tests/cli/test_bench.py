import json
from statistics import median

import pytest
import yaml

from dist_specdec.config.options import load_options
from tests.support import GEMMA, GEMMA_HEAD


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "questions.jsonl"
    topics = [("types", "Explain lists."), ("types", "Explain sets."), ("flow", "Explain loops.")]
    lines = [{"question_id": n, "category": c, "turns": [t]} for n, (c, t) in enumerate(topics)]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_sweep_reports_every_arm_by_category_and_concurrency(cli, prompts, tmp_path):
    output, plot = tmp_path / "bench.json", tmp_path / "bench.png"
    sweep = ["--draft", GEMMA, "--chain", "3,auto", "--concurrency", "1,4", "--num-prompts", 2]
    sampling = ["--max-tokens", 21, "--ignore-eos", "--temperature", 0.8]
    run = cli("bench", "--prompts", prompts, *sweep, *sampling, "--output", output, "--plot", plot)
    assert run.code == 0 and "gemma4-tiny-eagle3 x auto" in run.out
    assert plot.read_bytes().startswith(b"\x89PNG")

    report = json.loads(output.read_text())
    assert report["format"] == 1 and report["machine"]["gb_per_s"] > 0
    rows = {(r["draft"], r["chain"], r["concurrency"], r["category"]): r for r in report["rows"]}
    arms = [(None, 0), *((str(d), c) for d in (GEMMA_HEAD, GEMMA) for c in (3, "auto"))]
    cells = [(1, "all"), (1, "types"), (1, "flow"), (4, "all")]
    assert rows.keys() == {(*arm, *cell) for arm in arms for cell in cells}
    assert all(row["identical"] == row["requests"] for row in rows.values())

    plain, head, itself = (rows[*arm, 1, "all"] for arm in (arms[0], arms[1], arms[3]))
    assert (plain["tau"], itself["tau"], itself["alpha"]) == (1, 4, [1, 1, 1])
    assert 1 < head["tau"] < 4
    alone = [t for t in report["trials"] if len(t["requests"]) == 1]
    rates = [
        median(
            t["requests"][0]["stats"]["decode_tokens_per_s"]
            for t in alone
            if arm == (t["draft"], t["chain"])
        )
        for arm in arms[:2]
    ]
    assert head["speedup"] == pytest.approx(rates[1] / rates[0])
    assert (head["paired"]["samples"], plain["paired"]) == (2, None)
    assert rows[*arms[1], 4, "all"]["paired"]["verdict"] == "unknown"

    assert [winner["concurrency"] for winner in report["winners"]] == [1, 4]
    for winner in report["winners"]:
        assert {(each["draft"], each["chain"]) for each in [winner, *winner["leads"]]} == set(arms)
        assert all(lead["ratio"] >= 1 for lead in winner["leads"])
    printed = [yaml.safe_load(f"#{each}") for each in run.out.split("# Fastest")[1:]]
    assert printed == [winner["config"] for winner in report["winners"]]


@pytest.mark.parametrize("variant", ["plain", "unboosted", "boosted"])
def test_the_printed_config_runs_the_winner_with_the_users_own_options(
    cli, prompts, tmp_path, monkeypatch, variant
):
    """The bench's own changes stay out of it: no prefix cache, and a share of the KV memory."""
    fast = {"plain": (0, 0), "unboosted": (0, 2), "boosted": (1, 2)}[variant]
    rate = property(lambda trial: 20 if (trial.arm.variant, trial.arm.chain) == fast else 10)
    monkeypatch.setattr("dist_specdec.tools.bench.sweep.Trial.tokens_per_s", rate)
    monkeypatch.setattr("dist_specdec.cli.bench._ceiling", lambda ranks: None)
    sweep = ["--prompts", prompts, "--chain", "2,3", "--num-prompts", 1, "--repeats", 2]
    engine = ["--boost", "--draft-option", "min_match=3", "--kv-cache-memory", "32MiB"]
    run = cli("bench", *sweep, *engine, "--max-tokens", 2)
    (saved := tmp_path / "engine.yaml").write_text(run.out[run.out.index("# Fastest") :])

    expected = {"target": GEMMA, "runtime": "local", "dtype": "fp32", "kv_cache_memory": "32MiB"}
    if variant != "plain":
        expected |= {"draft": GEMMA_HEAD, "chain": 2}
    if variant == "boosted":
        expected |= {"boost": True, "draft_option": {"min_match": 3}}
    assert load_options(saved, {}).model_dump() == load_options(None, expected).model_dump()
    assert "beyond noise" in run.out and "kv_cache_memory: 32.0MiB" in run.out


def test_random_weights_have_no_winner(cli, prompts, monkeypatch):
    monkeypatch.setattr("dist_specdec.cli.bench._ceiling", lambda ranks: None)
    sweep = ["--prompts", prompts, "--chain", 2, "--num-prompts", 1, "--max-tokens", 3]
    report = json.loads(cli("bench", *sweep, "--load-format", "random", "--json").out)
    assert report["winners"] == [] and not report["options"]["prefix_cache"]


def test_chains_beyond_a_drafters_block_are_one_arm_under_the_length_that_ran(cli, prompts):
    sweep = ["--draft", f"{GEMMA}-dflash", "--chain", "2,9,12", "--num-prompts", 1]
    report = json.loads(cli("bench", "--prompts", prompts, *sweep, "--max-tokens", 4, "--json").out)
    assert [t["chain"] for t in report["trials"] if "dflash" in str(t["draft"])] == [2, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chain", "3,long"], "'chain' cannot be 'long'"),
        (["--concurrency", "1,99"], "from 1 to max_batch (32)"),
        (["--output", "absent/bench.json"], "cannot write absent/bench.json"),
        (["--plot", "bench.doc"], "--plot must end in"),
        (["--max-seq-len", 8], "line 1: the prompt has"),
        (["--max-tokens", 0], "line 1: max_tokens is 0"),
    ],
)
def test_a_mistake_is_found_before_the_measuring(cli, prompts, arguments, message):
    run = cli("bench", "--prompts", prompts, *arguments)
    assert run.code == 2 and message in run.err and "Loading" not in run.err


def test_a_report_that_cannot_be_stored_is_still_printed_and_drawn(cli, prompts, tmp_path):
    sweep = ["--prompts", prompts, "--chain", 3, "--max-tokens", 4, "--plot", tmp_path / "a.png"]
    run = cli("bench", *sweep, "--output", "/dev/full", "--json")
    assert run.code == 2 and run.err.endswith("cannot write /dev/full: No space left on device\n")
    assert json.loads(run.out)["rows"] and (tmp_path / "a.png").stat().st_size
