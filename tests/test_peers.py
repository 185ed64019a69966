"""The comparison with other engines, run on stand-in workers whose times are known."""

import argparse
import importlib
import json
import sys

import pytest

from tests.support import ROOT

SCRIPTS = ROOT / "benchmarks" / "peers"
# It refuses to start beside another. A prompt's first id is its answer's length, and a chain of 3
# doubles the rate, except on the longest answer.
WORKER = f"""#!{sys.executable}
import fcntl, sys
sys.path.insert(0, {str(SCRIPTS)!r})
from wire import Channel, Reply, parse_options

lock = open(sys.argv.pop(0).rsplit("/", 3)[0] + "/loads", "a")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
print(sys.argv[0].rsplit("/", 1)[1].removesuffix("_worker.py"), file=lock, flush=True)

def generate(request):
    length = request.prompt_token_ids[0]
    rate = 10 if not request.chain else 5 if length == 50 else 20
    return Reply([1] * length, len(request.prompt_token_ids) / 10, (length - 1) / rate)

Channel(parse_options(None)).serve(generate, dict())
"""


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    yield importlib.import_module("compare")
    for script in SCRIPTS.glob("*.py"):
        sys.modules.pop(script.stem, None)


def test_engines_load_one_at_a_time_in_changing_order(compare, tmp_path, monkeypatch, capsys):
    for engine in "ours", "vllm", "openvino":
        (python := tmp_path / engine / "bin" / "python").parent.mkdir(parents=True)
        python.write_text(WORKER)
        python.chmod(0o755)
    lengths = {1: 40, 2: 8, 3: 50, 4: 32}  # of the answers, by question
    prompts = [compare.Prompt(key, "", [length] * key) for key, length in lengths.items()]
    monkeypatch.setattr(compare, "load_prompts", lambda *_: prompts)
    names = ["dist_specdec:0", "vllm:3", "openvino:3", "dist_specdec:3,tree=0"]
    flags = {"peers": tmp_path, "python": tmp_path / "ours/bin/python", "output": tmp_path / "out"}
    flags = [f"--{name}={value}" for name, value in flags.items()]
    monkeypatch.setattr(sys, "argv", ["compare.py", "questions", *names, "--turns=3", *flags])
    compare.compare(compare.parse_options())

    # There and back, without loading twice in a row; and then from the second engine.
    loads = "dist_specdec vllm openvino vllm dist_specdec vllm openvino dist_specdec"
    assert (tmp_path / "loads").read_text().split() == loads.split()
    document = json.loads((tmp_path / "out").read_text())
    answered = sorted((run["contestant"], run["question_id"]) for run in document["runs"])
    assert answered == sorted((name, question) for name in names for question in lengths)
    drafted = document["summary"][-1]
    assert drafted["relative_rates"] == pytest.approx({"1": 2, "3": 0.5, "4": 2})
    assert drafted["longest_prompts_ttft_s"] == {"4": 0.4, "3": 0.3}
    row = capsys.readouterr().out.splitlines()[4]
    assert row.split() == [names[-1], "20.00", "0.50", "0.25", "0.40", "0.30", "4/4"]


def test_quantized_contestants_are_compared_with_their_own_plain_decoding(compare, tmp_path):
    names = "llama.cpp:0", "llama.cpp:0,quantize=q4_0", "llama.cpp:4,quantize=q4_0,ubatch-size=16"
    bf16, plain, drafted = map(compare.Contestant.parse, names)
    assert plain.is_plain_form_of(drafted) and not bf16.is_plain_form_of(drafted)
    options = argparse.Namespace(peers=tmp_path, threads=1, max_seq_len=8)
    command = drafted.command(options)
    assert f"--target={tmp_path}/llama.cpp/target-q4_0.gguf" in command
    assert '--settings={"ubatch-size": 16}' in command
