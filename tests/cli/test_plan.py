"""`plan` on gemma4-31B's config, against figures worked out by hand."""

import json
import shutil

import pytest

from dist_specdec.config.options import load_options
from dist_specdec.protocol import Outcome, StepResult
from dist_specdec.rank.fitting import fit_gpus
from dist_specdec.tools.gpu_check.models import Gemma
from tests.driver.simulation import Simulation
from tests.support import CHECKPOINTS, GEMMA, ROOT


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


def test_one_h100_holds_14_sequences_of_1024_tokens_with_the_head(planning, tmp_path):
    flags = "--draft", tmp_path / "draft", "--context", 1024, "--json"
    found = json.loads(planning(*flags).out)
    assert found["batch"] >= 14 and found["batch_limit"] == "memory"
    assert "If it stores one, take 2.6 GiB off --memory" in found["caveat"]
    # The published head does store an embedding.
    config = "--config", ROOT / "configs" / "gemma4-31b-tp1.yaml"
    left = 78 * 2**30 - 262144 * 5376 * 2
    for options in (), config:
        assert json.loads(planning(*flags, *options, "--memory", left).out)["batch"] >= 14


@pytest.mark.parametrize(("tp", "short", "long"), [(1, 19, 11), (2, 32, 32), (8, 32, 32)])
def test_the_shipped_configs_fit_h100s_with_their_drafter(planning, tmp_path, tp, short, long):
    config = ROOT / "configs" / f"gemma4-31b-tp{tp}.yaml"
    assert load_options(config, {}).draft == "google/gemma-4-31B-it-assistant"
    (tmp_path / "draft" / "config.json").write_text(json.dumps(Gemma()._assistant()))
    for context, batch in (1024, short), (8192, long):
        flags = "--config", config, "--draft", tmp_path / "draft", "--context", context, "--json"
        found = json.loads(planning(*flags).out)
        assert found["batch"] >= batch and "embedding" not in found["caveat"]


def test_it_says_when_max_batch_and_not_memory_is_the_limit(planning):
    flags = "--context", 1024, "--kv-cache-memory", "8GiB"  # nine sequences of 880 MiB, and a bit
    for max_batch, batch, limit in [(8, 8, "max_batch"), (9, 9, "memory"), (10, 9, "memory")]:
        found = json.loads(planning(*flags, "--max-batch", max_batch, "--json").out)
        assert (found["batch"], found["batch_limit"]) == (batch, limit)
        out = planning(*flags, "--max-batch", max_batch).out
        assert ("limit is max_batch, not memory" in out) == (limit == "max_batch")


def run_together(plan, sequences, prompt, room):
    """The most sequences that decode in one step, and the preemptions. No draft is accepted."""
    simulation = Simulation(plan)
    scheduler = simulation.scheduler
    prompts = [[n] * prompt for n in range(sequences)]
    jobs = [simulation.submit(prompt, max_tokens=room, ignore_eos=True) for prompt in prompts]
    most = 0
    while scheduler.busy:
        step = scheduler.schedule()
        most = max(most, sum(work.samples for work in step.work))
        outcomes = [Outcome([1] * w.chain, [2] * w.samples * (1 + w.chain)) for w in step.work]
        scheduler.complete(step, StepResult(outcomes), 1.0)
    return most, sum(job.result.stats.preemptions for job in jobs)


@pytest.mark.parametrize(
    ("context", "options"),
    [
        (1024, {}),
        (8192, {"max_batch_tokens": 2048}),
        (4096, {"max_batch_tokens": 2048, "tp": 2, "max_batch": 64, "draft_tp": 1}),
    ],
)
def test_the_scheduler_runs_the_batch_that_it_prints(context, options, planning, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    out = planning("--draft", tmp_path / "draft", "--context", context, "--json", *flags).out
    batch = json.loads(out)["batch"]
    plan = Gemma().plan(chain=3, **options)
    plan = fit_gpus(plan, [78 * 2**30] * plan.options.tp)
    room = 6 * batch  # tokens to go, so that the first still runs when the last has been prefilled
    assert run_together(plan, batch, context - room, room) == (batch, 0)
    # The count allows for windows at their worst alignment, so a large one may be a little low.
    more = batch + 1 + batch // 50
    assert run_together(plan, more, context, room) != (more, 0)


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
