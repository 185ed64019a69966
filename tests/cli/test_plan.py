"""`plan` on gemma4-31B's config, against figures worked out by hand."""

import json
import shutil

import pytest

from dist_specdec.tools.gpu_check.models import Gemma
from tests.support import CHECKPOINTS, GEMMA


@pytest.fixture
def planning(tmp_path, run):
    for role, config in (("target", Gemma()._target()), ("draft", Gemma()._drafter())):
        (tmp_path / role).mkdir()
        (tmp_path / role / "config.json").write_text(json.dumps(config))
    return lambda *flags: run("plan", "--target", tmp_path / "target", *flags)


def test_one_h100_holds_the_31b_and_is_bound_near_49_tokens_a_second(planning):
    code, out, _ = planning("--context", "2", "--json")
    found = json.loads(out)
    assert (code, found["fits"]) == (0, True)
    assert found["ranks"][0]["target_bytes"] == pytest.approx(61.4e9, rel=0.002)
    assert found["plain_tokens_per_s"] == pytest.approx(48.8, abs=0.1)
    assert sum(value for key, value in found["ranks"][0].items() if "bytes" in key) < 78 * 2**30


def test_batch_and_speed_follow_the_kv_of_a_sequence(planning):
    flags = "--kv-cache-memory", "12GiB", "--context", "8192", "--json"
    found = json.loads(planning(*flags, "--max-seq-len", "8192")[1])
    each = 1024 * 800 * 1024 + 8192 * 80 * 1024
    assert 5 <= found["batch"] <= 12 * 2**30 // each
    assert found["plain_tokens_per_s"] == pytest.approx(3000e9 / (61.4e9 + each), rel=0.003)


def test_the_table_has_every_rank_and_calls_the_speed_an_estimate(planning, tmp_path):
    mapping = "--tp", "8", "--draft-tp", "1", "--draft-placement", "dedicated"
    code, out, _ = planning("--draft", tmp_path / "draft", *mapping, "--memory", "24GB")
    roles = [line.split()[1] for line in out.splitlines()[1:10]]
    assert (code, roles) == (0, ["target"] * 8 + ["draft"])
    assert "Estimate, not a measurement" in out and "rounds/s" in out


def test_a_chain_is_cut_to_what_the_drafter_can_propose(run):
    pair = "--target", GEMMA, "--draft", CHECKPOINTS / "gemma4-tiny-dflash"  # a block of 8 rows
    assert json.loads(run("plan", *pair, "--chain", 16, "--json").out)["chain"] == 7


def test_an_assistants_passes_read_the_targets_kv(run):
    def extra_bytes(context):
        pair = "--target", GEMMA, "--draft", CHECKPOINTS / "gemma4-tiny-assistant"
        found = json.loads(run("plan", *pair, "--chain", 3, "--context", context, "--json").out)
        return 3000e9 * (1 / found["rounds_per_s"] - 1 / found["plain_tokens_per_s"])

    # A row of either kind has 64 keys and 64 values. Two layers see 32 rows, and one sees all.
    rows = (2 * 32 + 1024) - 3 * 16
    assert extra_bytes(1024) - extra_bytes(16) == pytest.approx(3 * rows * 128 * 2)


def test_an_executorch_folder_is_counted_from_its_header_or_the_output_says_so(run, tmp_path):
    folder = CHECKPOINTS / "gemma4-tiny-int4"
    found = json.loads(run("plan", "--target", folder, "--json").out)
    size = (folder / "model.safetensors").stat().st_size
    assert found["ranks"][0]["target_bytes"] == pytest.approx(size, rel=0.05)
    assert found["caveat"] is None
    shutil.copy(folder / "config.json", tmp_path)
    assert "counted in bfloat16" in run("plan", "--target", tmp_path).out


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--memory", "40GB"], 1, "nothing is left for KV"),
        (["--max-seq-len", "262144"], 1, "262144 tokens needs"),
        (["--kv-cache-memory", "40GiB"], 1, "lower kv_cache_memory"),
        (["--memory", "plenty"], 2, "--memory takes a size"),
        (["--bandwidth", "0"], 2, "--bandwidth must be"),
    ],
)
def test_what_does_not_fit_is_said(flags, code, words, planning):
    found, out, err = planning(*flags)
    assert found == code and words in out + err
