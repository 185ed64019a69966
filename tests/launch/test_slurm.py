"""The sbatch scripts on a real Slurm of two nodes."""

import os
import re
import shutil

import pytest

from tests.launch.lab import records, tokens, wait_for
from tests.launch.serving import SAMPLED, Served, paused, streamed_tokens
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


def ranks_of(lab, job):
    """A job's ranks, each with the name of its host."""
    return {
        process: host.name
        for host in lab.hosts
        for process, line in host.processes().items()
        if re.search("ray::RankActor| -u -m dist_specdec", line)
        and process.environ()["SLURM_JOB_ID"] == job.id
    }


def assert_nothing_is_open_to_strangers(lab, ray_clusters):
    # This is the process of Ray's that reports usage and asks cloud metadata hosts.
    assert not any("dashboard/dashboard.py" in line for line in lab.processes().values())
    for host in lab.hosts:
        listening = set(map(int, re.findall(r":(\d+) ", host.run("ss", "-Hltn").out)))
        assert {port for port in listening if port < 32768} <= {6817, 6818}  # Slurm's own
    heads = [each for each, line in lab.processes().items() if "/gcs_server " in line]
    assert [each.environ()["RAY_AUTH_MODE"] for each in heads] == ["token"] * ray_clusters


@pytest.mark.parametrize(
    ("script", "ending"),
    [("one-node", "CANCELLED"), ("torchrun", "CANCELLED"), ("ray-cluster", "TIMEOUT")],
)
def test_of_two_jobs_on_the_same_nodes_one_is_cut_short_and_a_server_drains(
    lab, work, sbatch, tmp_path, nothing_is_left, script, ending
):
    """Both start at once and are warned of their limit. The server's stream outlives the other.

    Slurm looks at limits only every 30 s, so two cases send its warning themselves.
    """
    hostile = "a $$ ${local_rank}; *"
    output, under_torchrun = tmp_path / hostile, script == "torchrun"
    batch = sbatch(script, "--prompts", work.endless, "--output", output, "--max-batch", 1)
    serving = ["serve", work.config, "--port=0", "--drain-timeout=100"]
    serving += ["--served-model-name", hostile, "--replicas", 1 if under_torchrun else 2]
    # On n2, though torchrun would put rank 0 on the node whose name sorts first.
    elsewhere = ["--constraint=early|late", "--batch=late"] * under_torchrun
    server = Job(lab, script, *serving, options=["--cpus-per-task=1", *elsewhere])
    server.until(lambda: f"Serving {hostile}\n" in server.log)
    served = Served(lab.n2 if under_torchrun else lab.n1, server.log)
    replicas = ["ready"] * (1 if under_torchrun else 2)
    served.until(lambda health: [each["status"] for each in health["replicas"]] == replicas)
    batch.until(lambda: len(records(output)) > 3)

    batch_ranks, server_ranks = ranks_of(lab, batch), ranks_of(lab, server)
    assert list(batch_ranks.values()) == (["n1"] if script == "one-node" else ["n1", "n2"])
    assert list(server_ranks.values()) == ["n1", "n1" if script == "one-node" else "n2"]
    for rank, host in (batch_ranks | server_ranks).items():
        assert rank.environ()["TRITON_CACHE_DIR"] == f"/run/tmp/dist-specdec-triton-0-{host}"
    assert_nothing_is_open_to_strangers(lab, ray_clusters=0 if under_torchrun else 2)

    # torchrun's rank 0 is the server itself.
    with paused([rank for rank in server_ranks if rank.environ().get("RANK") != "0"]):
        stream = served.stream()
        if ending == "TIMEOUT":
            server.control("update", f"JobId={server.id}", "EndTime=now+89")
            batch.control("update", f"JobId={batch.id}", "EndTime=now+1")
        else:
            lab.n1.run("scancel", "--batch", "--signal=USR1", server.id, batch.id)
            served.drains()
            done = len(records(output))
            batch.until(lambda: len(records(output)) > done + 3)
            lab.n1.run("scancel", batch.id)
        batch.ends(ending)
        served.drains()
        assert stream.running
    assert streamed_tokens(stream) == work.expected[SAMPLED]
    server.ends("COMPLETED")
    assert all(each["token_ids"] == work.expected[each["index"] % 3] for each in records(output))
    assert "restart" not in server.log + batch.log.partition("*** ")[0]  # until Slurm ended it
    nothing_is_left()
    assert scratch_folders(lab) == []


@pytest.mark.parametrize(
    ("script", "program"),
    [("one-node", "-m dist_specdec serve"), ("ray-cluster", "-m dist_specdec.runtime.ray.node")],
)
def test_a_server_that_is_warned_as_it_starts_ends_well(
    lab, work, nothing_is_left, script, program
):
    job = Job(lab, script, "serve", work.config, "--port=0")
    job.until(lambda: any(program in line for line in lab.processes().values()))
    lab.n1.run("scancel", "--batch", "--signal=USR1", job.id)
    job.ends("COMPLETED")
    nothing_is_left()
    assert scratch_folders(lab) == []


def test_every_script_asks_for_the_same_warning():
    for script in SCRIPTS:
        assert "\n#SBATCH --signal=B:USR1@60\n" in (ROOT / f"slurm/{script}.sbatch").read_text()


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


def test_a_batch_on_two_nodes_runs_to_its_end(lab, work, sbatch, tmp_path, nothing_is_left):
    jobs = {
        script: sbatch(script, "--prompts", work.prompts, "--output", tmp_path / script)
        for script in ("torchrun", "ray-cluster")
    }
    for script, job in jobs.items():
        job.ends("COMPLETED")
        assert tokens(records(tmp_path / script)) == work.expected
    nothing_is_left()
    assert scratch_folders(lab) == []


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
