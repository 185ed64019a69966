"""Starts real servers, and runs real clients against them. `run` starts this in its environment."""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import agent_checks
import measuring_checks
from recorder import recording

# A check is a function of the base URL and the model's name. It raises, or says what it saw.
MEASURING = {"lm-eval": measuring_checks.lm_eval, "guidellm": measuring_checks.guidellm}
AGENTS = {
    "agents-sdk": agent_checks.agents_sdk,
    "pydantic-ai": agent_checks.pydantic_ai,
    "instructor": agent_checks.instructor,
    "langchain": agent_checks.langchain,
}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT_MODEL = "HuggingFaceTB/SmolLM3-3B"
MAX_SEQ_LEN = 640  # agents set no max_tokens, so this is what ends a model that rambles


@contextlib.contextmanager
def serving(model, flags, log):
    """`dist-specdec serve` on a free port. Yields its base URL."""
    command = ["dist-specdec", "serve", "--target", model, "--port=0", "--runtime=local"]
    command += [f"--max-seq-len={MAX_SEQ_LEN}", *flags]
    environment = {key: value for key, value in os.environ.items() if key != "DIST_SPECDEC_API_KEY"}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors) as server,
    ):
        try:
            if not (url := server.stdout.readline().decode().strip()):
                sys.exit(f"{shlex.join(command)} failed:\n{log.read_text()}")
            yield url
        finally:
            server.terminate()


def run_check(name, check, url, model, log, record):
    """Run one check and print how it went. A refusal fails it, even if the client got over that."""
    logged, started = len(log.read_text()), time.monotonic()
    try:
        with recording(name, url) if record else contextlib.nullcontext(url) as base_url:
            seen = check(base_url, model)
            # lm-eval also probes for a route that is optional, and so is not counted.
            statuses = re.findall(r" route=/\S+ status=(\S+)", log.read_text()[logged:])
            assert set(statuses) == {"200"}, f"the server logged:\n{log.read_text()[logged:]}"
    except Exception:
        traceback.print_exc()
        print(f"FAILED {name}", flush=True)
        return False
    print(f"ok     {name} ({time.monotonic() - started:.0f} s): {seen}", flush=True)
    return True


def main():
    names = [*MEASURING, *AGENTS]
    parser = argparse.ArgumentParser(prog="tests/real_clients/run")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(names)}")
    parser.add_argument("--agent-model", default=AGENT_MODEL, help="one that can call tools")
    parser.add_argument("--record", action="store_true", help="rewrite recorded/, for pytest")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(names):
        parser.error(f"there is no check {min(unknown)}; there are {', '.join(names)}")
    servers = [(SMALL_MODEL, ["--dtype=float32"], MEASURING), (arguments.agent_model, [], AGENTS)]
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        for model, flags, checks in servers:
            if chosen := [name for name in checks if name in (arguments.checks or names)]:
                with serving(model, flags, log) as url:
                    for name in chosen:
                        outcome = run_check(name, checks[name], url, model, log, arguments.record)
                        passed.append(outcome)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
