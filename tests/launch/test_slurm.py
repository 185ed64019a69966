"""The sbatch scripts on a real Slurm of two nodes."""

import os
import re
import shutil

import pytest

from tests.launch.lab import records, tokens, wait_for
from tests.support import ROOT, skip_unless

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("nothing_is_left")]

# With one CPU a node, these make a rank on each node of the job.
SCRIPTS = {"one-node": ["--tp", 1], "torchrun": [], "ray-cluster": ["--tp", 2]}
CONFIG = """
ClusterName=lab
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation=/run/slurm-state
SlurmctldPidFile=/run/slurmctld.pid
SlurmdSpoolDir=/run/slurmd
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=n1 CPUs=10 RealMemory=65536 Features=early
NodeName=n2 CPUs=10 RealMemory=65536 Features=late
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module", autouse=True)
def slurm(lab):
    programs = ["munged", "slurmctld", "slurmd", "sbatch"]
    found = all(shutil.which(each, path=lab.env["PATH"]) for each in programs)
    skip_unless(found, "needs Slurm and munge, which .ci/system-packages installs")
    skip_unless(os.getuid() == 0, "slurmd needs root")
    config, key, socket = (lab.folder / n for n in ("slurm.conf", "munge.key", "munge.socket"))
    config.write_text(CONFIG.format(folder=lab.folder))
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    with pytest.MonkeyPatch.context() as patch, lab.tidied():
        patch.setitem(lab.env, "SLURM_CONF", str(config))
        patch.setitem(lab.env, "TMPDIR", "/run/tmp")
        files = ["--key-file", key, "--pid-file", "/run/munge.pid", "--seed-file", "/run/seed"]
        lab.n1.start("munged", "-F", "-f", "--socket", socket, *files).until(socket.exists)
        controller = lab.n1.start("slurmctld", "-D", "-c")
        controller.until(lambda: ":6817 " in lab.n1.run("ss", "-ltn").out)
        for host in lab.hosts:
            host.start("slurmd", "-D")
        controller.until(lambda: lab.n1.run("sinfo", "-h", "-o", "%t %D").out == "idle 2\n")
        yield


class Job:
    def __init__(self, lab, script, *arguments, options=("--cpus-per-task=1",)):
        self._host, self._log = lab.n1, lab.new_log()
        self.id = lab.n1.run(
            *["sbatch", "--parsable", *options, "--output", self._log],
            *["--nodelist=n1"] * (script == "one-node"),
            *[ROOT / "slurm" / f"{script}.sbatch", *arguments],
        ).out.strip()

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return re.search(rf" {name}=(\S+)", self.control("show", "job", self.id).out)[1]

    def control(self, *words):
        return self._host.run("scontrol", *words)

    @property
    def over(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def until(self, condition):
        wait_for(lambda: condition() or self.over, lambda: self.log, pause=0.4)
        assert condition(), self.log

    def ends(self, state):
        self.until(lambda: self.over)
        assert self.field("JobState") == state, self.log


@pytest.fixture
def sbatch(lab, work):
    yield lambda script, *arguments: Job(lab, script, work.config, *SCRIPTS[script], *arguments)
    lab.n1.run("scancel", "--user=root")


def scratch_folders(lab):
    return [folder for host in lab.hosts for folder in host.scratch.glob("job.*")]


@pytest.mark.parametrize(
    ("script", "ending"),
    [("one-node", "CANCELLED"), ("torchrun", "CANCELLED"), ("ray-cluster", "TIMEOUT")],
)
def test_two_jobs_share_their_nodes_and_one_that_is_cut_short_leaves_nothing(
    lab, work, sbatch, tmp_path, nothing_is_left, script, ending
):
    """Both start at once. One gives the local tokens and ends, which the other outlives."""
    short, long = tmp_path / "a $$ ${local_rank}; *", tmp_path / "long"
    brief = sbatch(script, "--prompts", work.prompts, "--output", short)
    lasting = sbatch(script, "--prompts", work.endless, "--output", long, "--max-batch", 1)
    brief.ends("COMPLETED")
    assert tokens(records(short)) == work.expected
    done = len(records(long))
    lasting.until(lambda: len(records(long)) > done + 3)
    assert "restart" not in lasting.log

    ranks = "ray::RankActor| -u -m dist_specdec"
    hosts = [h.name for h in lab.hosts for it in h.processes().values() if re.search(ranks, it)]
    assert hosts == (["n1"] if script == "one-node" else ["n1", "n2"])
    for host in lab.hosts:
        for rank in (each for each, line in host.processes().items() if re.search(ranks, line)):
            cache = f"/run/tmp/dist-specdec-triton-0-{host.name}"
            assert rank.environ()["TRITON_CACHE_DIR"] == cache
    # This is the process of Ray's that reports usage and asks cloud metadata hosts.
    assert not any("dashboard/dashboard.py" in line for line in lab.processes().values())
    for host in lab.hosts:
        listening = set(map(int, re.findall(r":(\d+) ", host.run("ss", "-Hltn").out)))
        assert {port for port in listening if port < 32768} <= {6817, 6818}  # Slurm's own
    heads = [each for each, line in lab.processes().items() if "/gcs_server " in line]
    modes = [each.environ()["RAY_AUTH_MODE"] for each in heads]
    assert modes == ["token"] * (script != "torchrun")

    if ending == "TIMEOUT":
        lasting.control("update", f"JobId={lasting.id}", "EndTime=now+1")
    else:
        lab.n1.run("scancel", lasting.id)
    lasting.ends(ending)
    nothing_is_left()
    assert scratch_folders(lab) == []


def test_torchruns_rank_0_is_where_the_script_runs_though_another_name_sorts_first(lab, work):
    options = "--cpus-per-task=1", "--constraint=early|late", "--batch=late"
    job = Job(lab, "torchrun", work.config, "--prompts", work.endless, options=options)

    def ranks():
        found = ((h.name, *process) for h in lab.hosts for process in h.processes().items())
        return {host: p.environ()["RANK"] for host, p, line in found if " -u -m dist_" in line}

    job.until(lambda: len(ranks()) == 2)
    assert (job.field("BatchHost"), ranks()) == ("n2", {"n2": "0", "n1": "1"})
    lab.n1.run("scancel", job.id)
    job.ends("CANCELLED")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_job_takes_its_cpus_and_memory_from_any_of_sbatchs_options(lab, script):
    def request(field, *options):
        job = Job(lab, script, options=["--hold", *options])
        found = job.field(field)
        lab.n1.run("scancel", job.id)
        return found

    assert request("MinCPUsNode") == "4"
    assert request("MinCPUsNode", "--cpus-per-task=10") == "10"
    assert request("MinMemoryCPU", "--mem-per-cpu=1G") == "1G"  # `--mem` would forbid it


def test_the_exit_code_is_that_of_generate(lab, sbatch, nothing_is_left):
    for job in [sbatch(script, "--prompts", "missing.jsonl") for script in SCRIPTS]:
        job.ends("FAILED")
        assert job.field("ExitCode") == "2:0", job.log
        assert "missing.jsonl" in job.log
    nothing_is_left()
    assert scratch_folders(lab) == []


def test_a_requeued_job_resumes_its_output(lab, work, sbatch, tmp_path):
    prompts, output, repeats = tmp_path / "prompts.jsonl", tmp_path / "results", 60
    prompts.write_text(work.prompts.read_text() * repeats)
    job = sbatch("one-node", "--prompts", prompts, "--output", output, "--max-batch", 1)
    wait_for(lambda: records(output), lambda: job.log)
    job.control("requeue", job.id)
    job.until(lambda: job.field("JobState") == "PENDING")
    before = records(output)
    assert len(before) < 3 * repeats
    # Slurm restarts it after cred_expire. Hurried into the second of its kill, slurmd refuses it.
    job.ends("COMPLETED")
    assert f"already has {len(before)} of {3 * repeats} results" in job.log
    assert records(output)[: len(before)] == before  # timings and all, so none was redone
    assert tokens(records(output)) == work.expected * repeats
