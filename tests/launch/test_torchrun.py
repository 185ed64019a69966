"""Real torchrun, on one host and on two."""

import json
import sys

import pytest

from tests.launch.lab import records, tokens
from tests.support import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("nothing_is_left")]

SCRIPT = ROOT / "launch" / "torchrun"
USER = """
import sys
import dist_specdec

with dist_specdec.start(config=sys.argv[1], draft_placement="dedicated") as engine:
    print([rank.role for rank in engine.status().ranks])
    print(engine.generate("A function", raw=True, max_tokens=16).token_ids)
"""


def on_both(lab, work, *arguments, ranks=(1, 1), masters=("n1", "n1"), options=((), ())):
    return [
        host.start(
            *[SCRIPT, "--nnodes", 2, "--node-rank", node, "--nproc-per-node", ranks[node]],
            *options[node],
            *["--master-addr", masters[node], "generate", "--config", work.config, *arguments],
        )
        for node, host in enumerate(lab.hosts)
    ]


def test_one_host_gives_the_local_tokens_and_only_rank_0_prints(lab, work, nothing_is_left):
    arguments = ["--config", work.config, "--prompts", work.prompts, "--json"]
    run = lab.n1.run(SCRIPT, "--nproc-per-node", 2, "generate", *arguments)
    assert tokens(map(json.loads, run.out.splitlines())) == work.expected
    assert run.err.count("3 prompts") == run.err.count("Generating: 100%") == 1
    nothing_is_left()


def test_a_python_program_runs_on_rank_0_with_a_dedicated_draft_rank(lab, work, tmp_path):
    (tmp_path / "user.py").write_text(USER)
    run = lab.n1.run(
        *[sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2],
        *[tmp_path / "user.py", work.config],
    )
    assert run.out.splitlines() == ["['target', 'draft']", str(work.expected[0])]


def test_two_hosts_give_the_local_tokens_though_the_first_knows_itself_as_loopback(
    lab, work, tmp_path
):
    """Debian maps a host's own name to 127.0.1.1. The target spans both hosts."""
    arguments = ["--prompts", work.prompts, "--json", "--draft-placement=dedicated", "--draft-tp=1"]
    # The ranks' stderr goes to files, apart from that of torchrun's own agent.
    options, masters = ((), ("--redirects", 2, "--log-dir", tmp_path)), ("127.0.1.1", "n1")
    first, second = on_both(lab, work, *arguments, ranks=(1, 2), masters=masters, options=options)
    assert tokens(map(json.loads, first.ends().out.splitlines())) == work.expected
    assert second.ends().out == ""
    one, other = (file.read_text() for file in tmp_path.rglob("stderr.log"))
    # torch misses a name server.
    assert [line for line in (one + other).splitlines() if "[c10d]" not in line] == []


def test_a_killed_rank_fails_every_rank_fast(lab, work, tmp_path, nothing_is_left):
    output = tmp_path / "results"
    first, second = on_both(lab, work, "--prompts", work.endless, "--output", output, ranks=(1, 2))
    first.until(lambda: records(output))
    (victim,) = (each for each in lab.n2.processes() if each.environ().get("RANK") == "2")
    victim.kill()
    assert "error: rank " in first.ends(1, within=25).err  # step_timeout is 120 s
    assert "rank 2 was killed by signal 9" in second.ends(1, within=5).err
    nothing_is_left()


def test_a_mistake_that_only_rank_0_sees_exits_2_and_ends_the_other_host(lab, work):
    first, second = on_both(lab, work, "--prompts", "missing.jsonl")
    assert "missing.jsonl" in first.ends(2).err
    assert "Traceback" not in first.err
    assert "torchrun on the first node has ended" in second.ends(1, within=45).err


def test_a_cut_link_is_an_error_on_both_hosts_within_the_deadline(lab, work, tmp_path):
    output = tmp_path / "results"
    arguments = ["--prompts", work.endless, "--output", output, "--step-timeout", 4]
    first, second = on_both(lab, work, *arguments)
    first.until(lambda: records(output))
    with lab.cut():
        assert "rank 1 (target+draft" in first.ends(1, within=4 + 20).err
        second.ends(1, within=30)
