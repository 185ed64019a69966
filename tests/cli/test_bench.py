import json
from statistics import median

import pytest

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
