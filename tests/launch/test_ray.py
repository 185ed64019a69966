"""A real Ray cluster: the head n1 has one CPU and the worker n2 has two. Clients run on n1."""

import contextlib
import json
import re
import signal
import sys
import time

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.launch.conftest import PROMPTS
from tests.launch.lab import ADDRESSES, records, tokens, wait_for
from tests.launch.serving import SAMPLED, Served, answer, paused, send, streamed_tokens
from tests.support import GEMMA, ROOT

pytestmark = pytest.mark.cluster

SCRIPT = ROOT / "launch" / "ray-job"
CLI = [sys.executable, "-m", "dist_specdec"]
ADDRESS = f"{ADDRESSES['n1']}:6379"
# Waits until every client has attached, so that all of them are served at once.
CLIENT = """
import json, pathlib, sys, time
import dist_specdec

prompts, folder, me = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
with dist_specdec.connect("chat", address=sys.argv[4] or None) as engine:
    (folder / me).touch()
    while len(list(folder.iterdir())) < 3:
        time.sleep(0.05)
    results = engine.generate_many(map(json.loads, prompts.read_text().splitlines()))
print(json.dumps([result.token_ids for result in results]))
"""
# Runs a program and keeps its Ray job alive, whose end would free whatever the program leaked.
UNTIL_FREED = """
import runpy, sys, time
import ray

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("done", flush=True)
while ray.available_resources().get("CPU") != 1:
    time.sleep(0.2)
"""
# Keeps 16 checked streams open until a file appears. It prints a line whenever all have advanced.
SOAK = """
import os, sys, time
import dist_specdec
from benchmarks.soak import Streams

options = {"replicas": 3, "dtype": "bfloat16", "address": "auto"}
with dist_specdec.start(config=sys.argv[1], **options) as engine:
    print("hosts", *sorted(rank.host for rank in engine.status().ranks), flush=True)
    with Streams(engine, tokens=60) as streams:
        before = list(streams.tokens)
        while not os.path.exists(sys.argv[2]):
            streams.check()
            if all(map(int.__gt__, streams.tokens, before)):
                before = list(streams.tokens)
                print("advanced", flush=True)
            time.sleep(0.1)
print("resumed", sum(map(bool, streams.resumptions)))
"""
CROWD = """
import socket, sys, time

request = f"POST / HTTP/1.1\\r\\nHost: lab\\r\\nContent-Length: {len(sys.argv[1])}\\r\\n\\r\\n"
clients = [socket.create_connection(("127.0.0.1", 8000)) for _ in range(32)]
for client in clients:
    client.sendall((request + sys.argv[1]).encode())
time.sleep(600)
"""


@pytest.fixture(scope="module", autouse=True)
def cluster(lab):
    # With this file and these variables the head attempts no report and no metadata request.
    (lab.folder / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
    common = ["ray", "start", "--block", "--num-gpus=0", f"--object-store-memory={80 << 20}"]
    with pytest.MonkeyPatch.context() as patch, lab.tidied():
        patch.setitem(lab.env, "RAY_AUTH_TOKEN", lab.token)
        # For the examples, on one core: Ray would start 8 actors, and give a proxy 15 s to start.
        patch.setitem(lab.env, "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS", "1")
        patch.setitem(lab.env, "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
        head = lab.n1.start(*common, "--head", "--num-cpus=1", **quiet)
        head.until(lambda: "Ray runtime started" in head.out)
        worker = lab.n2.start(*common, "--address", ADDRESS, "--num-cpus=2", **quiet)
        worker.until(lambda: "Ray runtime started" in worker.out)
        yield


def engine_actors(lab):
    return [line for line in lab.processes().values() if re.match("ray::(Rank|Driver)Actor", line)]


def processes(lab, pattern):
    return [each for each, line in lab.processes().items() if re.search(pattern, line)]


def status(lab):
    return json.loads(lab.n1.run(*CLI, "status", "chat", "--json").out)


def test_a_job_across_two_hosts_gives_the_local_tokens(lab, work, tmp_path):
    """Its files are where only the submitter sees them, and its arguments look like shell."""
    hostile = f'it\'s "$(touch {tmp_path}/a)"; `touch {tmp_path}/b` $HOME *'
    output = tmp_path / "all $results; *.jsonl"
    config, prompts = (f"/run/tmp/my {each.name}" for each in (work.config, work.prompts))
    lab.n1.run("cp", work.config, config)
    lab.n1.run("cp", work.prompts, prompts)
    hide = ["unshare", "--mount", "sh", "-ec", 'mount --bind /run/tmp /mnt; exec "$@"', "sh"]
    job = lab.n1.run(
        *[*hide, SCRIPT, "generate", "--tp", 3, "--output", output, "--stop", hostile],
        *["--config", "/mnt/my a.yaml", "--prompts=/mnt/my b.jsonl"],
    )
    assert tokens(records(output)) == work.expected
    assert list(tmp_path.iterdir()) == [output]
    assert f"Results go to {output}" in job.err
    wait_for(lambda: not engine_actors(lab), "the engine ends with its job", 15)


def test_a_served_job_outlives_a_driver_and_drains_when_ray_stops_it(lab, work):
    job = lab.n1.start(
        *[SCRIPT, "serve", "--config", work.config, "--replicas", 2],
        *["--port", 0, "--drain-timeout", 100],
    )
    job.until(lambda: "Serving " in job.out)
    assert "2 replicas need 2 ranks, 2 CPUs and " in job.out
    served = Served(lab.n1, job.out)

    def both_are_ready(health):
        return [each["status"] for each in health["replicas"]] == ["ready", "ready"]

    served.until(both_are_ready)
    (server,) = processes(lab, r"^\S*python -m dist_specdec serve")
    ranks = processes(lab, "^ray::RankActor")
    for rank in ranks:  # which keeps a stream open on each replica
        rank.suspend()
    streams = [served.stream() for _ in range(2)]
    processes(lab, "^ray::DriverActor")[0].kill()
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):  # ranks end with their driver
            rank.resume()
    assert [streamed_tokens(each) for each in streams] == [work.expected[SAMPLED]] * 2
    wait_for(lambda: "dist_specdec_restarts_total 1.0" in served.metrics(), "a restart", pause=0.5)
    served.until(both_are_ready)

    with paused(processes(lab, "^ray::RankActor")):
        stream = served.stream()
        stop = lab.n1.start("ray", "job", "stop", re.search(r"raysubmit_\w+", job.out)[0])
        served.drains()
        with pytest.raises(psutil.TimeoutExpired):
            server.wait(4)  # left to itself, Ray kills it after 3 s
    assert streamed_tokens(stream) == work.expected[SAMPLED]
    stop.ends()
    job.ends()
    wait_for(lambda: not engine_actors(lab), "the engine ends with its job", 15)


def test_streams_go_on_in_the_replica_of_another_host(lab, work, tmp_path):
    run = lab.n1.start(sys.executable, "-c", SOAK, work.config, tmp_path / "enough")

    def all_streams_advance():
        before = run.out.count("advanced")
        run.until(lambda: run.out.count("advanced") > before + 2)

    all_streams_advance()
    assert "hosts n1 n2 n2" in run.out
    with lab.cut():
        all_streams_advance()
    assert "restart" not in run.err  # they did not wait for `step_timeout`
    for process, line in lab.n2.processes().items():
        if line.startswith("ray::RankActor"):
            process.kill()
    all_streams_advance()
    (tmp_path / "enough").touch()
    assert int(run.ends().out.split()[-1]) > 0
    wait_for(lambda: not engine_actors(lab), "the engine ends with its owner", 30)


def test_a_job_with_a_missing_file_is_refused_before_it_is_submitted(lab, work):
    job = lab.n1.run(SCRIPT, "generate", "--config", work.config, "--prompts", "none.txt", code=2)
    assert job.err == "error: cannot read none.txt: No such file or directory\n"


def test_a_job_server_that_is_not_there_is_reported_plainly(lab):
    job = lab.n2.run(SCRIPT, "status", "chat", code=2)
    assert job.err.startswith("error: cannot use Ray's job server at http://127.0.0.1:8265")


@pytest.mark.parametrize(
    ("address", "reason"),
    [("10.77.0.9:6379", "nothing answers"), ("127.0.0.1:8265", "not a Ray head")],
)
def test_an_address_that_is_not_the_heads_is_one_line(lab, address, reason):
    asked = lab.n1.run(*CLI, "status", "chat", "--address", address, code=2)
    assert reason in asked.err and asked.err.count("\n") == 1


def test_a_job_that_wants_too_much_fails_in_time_stating_wanted_and_available(lab, work):
    job = lab.n1.start(
        *[SCRIPT, "generate", "--config", work.config, "--prompt", "Hi"],
        *["--tp", 2, "--threads", 4, "--device", "cuda", "--placement-timeout", 2],
    )
    job.ends(1, within=60)
    assert "wanted 8 CPU (4 for each rank), available 3 of 3" in job.out
    assert "wanted 2 GPU (1 for each rank), available 0 of 0" in job.out


class TestNamedEngine:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def started(cls, lab, work):
        job = lab.n1.run(SCRIPT, "start", "chat", "--config", work.config, "--tp", 2)
        assert "chat is ready" in job.out
        attached = lab.n1.start(*CLI, "serve", "--attach=chat", "--port=0")
        yield Served(lab.n1, attached.until(lambda: attached.out).err)
        lab.n1.run(*CLI, "stop", "chat")
        assert "error: the " in attached.ends(1).err
        assert "no engine is named 'chat'" in lab.n1.run(*CLI, "status", "chat", code=2).err
        wait_for(lambda: not engine_actors(lab), "stop ends the driver and the ranks", 15)

    def test_ranks_pack_onto_the_one_node_that_holds_them_away_from_the_client(self, lab):
        current = status(lab)
        assert current["state"] == "ready"
        assert [rank["host"] for rank in current["ranks"]] == ["n2", "n2"]

    def test_several_processes_attach_at_once_and_closing_only_detaches(self, lab, work, tmp_path):
        before = status(lab)["ranks"]
        clients = [
            host.start(sys.executable, "-c", CLIENT, work.prompts, tmp_path, number, at, **env)
            for number, (host, at, env) in enumerate(
                [(lab.n1, "", {}), (lab.n1, "", {"RAY_ADDRESS": ADDRESS}), (lab.n2, ADDRESS, {})]
            )
        ]
        assert [json.loads(client.ends().out) for client in clients] == [work.expected] * 3
        shown = lab.n2.run(*CLI, "status", "chat", "--address", ADDRESS).out
        assert shown.startswith("chat: ready\n0 running, 0 waiting")
        assert all(f"on n2, pid {rank['pid']}," in shown for rank in before)

    def test_a_rank_is_replaced_after_the_job_that_started_the_engine_is_over(self, lab):
        def serving():
            return {each for each, line in lab.n2.processes().items() if "RankActor.serve" in line}

        before = serving()
        lab.n2.run("sh", "-c", 'kill -KILL "$0"', status(lab)["ranks"][0]["pid"])
        # Asking for the status starts a program, which would take the core from the new ranks.
        wait_for(lambda: serving() - before, "a new rank", pause=0.4)

        def recovered():
            asked = lab.n1.run("sh", "-c", '"$@" || true', "sh", *CLI, "status", "chat")
            return "chat: ready" in asked.out and "1 restarts" in asked.out

        wait_for(recovered, "the restart")
        assert len(serving() & before) == 1  # rank 0 hosted the ranks' store; rank 1 outlives it

    def test_so_is_the_driver_and_a_server_that_attached_before_answers(self, lab, started, work):
        (driver,) = processes(lab, "^ray::DriverActor")
        driver.kill()
        assert streamed_tokens(started.stream(model=str(GEMMA))) == work.expected[SAMPLED]

    def test_the_head_is_also_found_as_localhost(self, lab):
        assert "chat: " in lab.n1.run(*CLI, "status", "chat", "--address", "localhost:6379").out

    def test_a_name_is_taken_once(self, lab, work):
        again = lab.n1.run(*CLI, "start", "chat", "--config", work.config, code=2)
        assert "an engine named 'chat' is running" in again.err

    def test_a_client_without_the_token_is_refused(self, lab):
        asked = lab.n1.run(*CLI, "status", "chat", code=2, RAY_AUTH_TOKEN="mistyped")
        assert "token" in asked.err
        assert "Traceback" not in asked.err

    # The examples run here, since beside this engine a rank of theirs takes the cluster's last CPU.

    def test_the_ray_data_example_answers_each_row_and_frees_its_resources(
        self, lab, work, gemma, tmp_path
    ):
        prompts = ["Why is the sky blue?", None, "a " * 10_000, "What is a function?"]
        source, answers = tmp_path / "prompts.parquet", tmp_path / "answers"
        columns = {"id": range(4), "prompt": prompts, "generated_text": ["stale"] * 4}
        pq.write_table(pa.table(columns), source)
        run = lab.n1.start(
            *[sys.executable, "-c", UNTIL_FREED, ROOT / "examples" / "ray_data.py"],
            *[work.config, source, answers, "--max-tokens", 12],
        )
        run.until(lambda: "done\n" in run.out).ends(within=30)
        rows = pq.read_table(answers).sort_by("id").to_pylist()
        assert [row["prompt"] for row in rows] == prompts
        assert [bool(row["generated_error"]) for row in rows] == [False, True, True, False]
        for row in rows[0], rows[3]:
            expected = gemma.generate(row["prompt"], max_tokens=12)
            assert row["generated_text"] == expected.text
            assert row["generated_finish_reason"] == expected.finish_reason

    def test_the_ray_serve_example_streams_refuses_and_cancels(self, lab, work, gemma, tmp_path):
        config, url = tmp_path / "engine.yaml", "http://127.0.0.1:8000"
        config.write_text(work.config.read_text() + "max_batch: 1\n")
        others = engine_actors(lab)
        run = lab.n1.start(
            "serve", "run", "--address=auto", "examples.ray_serve:build", f"config={config}"
        )
        run.until(lambda: "is ready at" in run.err)

        status, body = answer(send(lab.n1, url, PROMPTS[1]))
        lines, expected = list(map(json.loads, body.splitlines())), gemma.generate(**PROMPTS[1])
        assert (status, "".join(line["text"] for line in lines)) == (200, expected.text)
        assert len(lines) > 1 and lines[-1]["finish_reason"] == expected.finish_reason
        for bad, cause in [({}, "prompt"), ({"prompt": "a " * 10_000}, "tokens")]:
            status, body = answer(send(lab.n1, url, bad))
            assert status == 400 and cause in json.loads(body)["error"]

        def open_requests():
            shown = json.loads(answer(send(lab.n1, url))[1])
            return shown["running"] + shown["waiting"]

        # One at a time, these would take minutes. One is streaming, and the others are queued.
        long = json.dumps({"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True})
        lab.n1.start(sys.executable, "-c", CROWD, long)
        wait_for(lambda: open_requests() > 16, "the crowd", pause=0.3)
        processes(lab, "create_connection")[0].kill()
        wait_for(lambda: not open_requests(), "clients that left are cancelled", 15, pause=0.3)

        processes(lab, "/serve run ")[0].send_signal(signal.SIGINT)
        run.ends()
        wait_for(lambda: len(engine_actors(lab)) == len(others), "its engine ends", 15)


def test_a_cut_link_is_survived_if_it_heals_and_is_an_error_if_not(lab, work, tmp_path):
    output, timeout = tmp_path / "results", 4
    run = lab.n1.start(
        *[*CLI, "generate", "--address", ADDRESS, "--config", work.config, "--tp", 3],
        *["--prompts", work.endless, "--output", output, "--max-batch", 3],
        *["--step-timeout", timeout, "--max-restarts", 1],
    )
    run.until(lambda: records(output))

    def near_ranks():
        return {each for each, line in lab.n1.processes().items() if "ray::RankActor" in line}

    (survivor,) = near_ranks()  # the cut leaves it waiting in gloo for peers that seem frozen
    with lab.cut():
        began = time.monotonic()
        run.until(lambda: "restart 1 of 1" in run.err)
        assert time.monotonic() - began < timeout + 10
        done = len(records(output))
    run.until(lambda: len(records(output)) > done + 6)
    assert near_ranks() == {survivor}
    with lab.cut():
        assert "max_restarts (1) is used up" in run.ends(1, within=timeout + 20).err
    assert " on n2) " in run.err
    assert all(each["token_ids"] == work.expected[each["index"] % 3] for each in records(output))
    wait_for(lambda: not engine_actors(lab), "ranks that were cut off end", 60)
