"""Walk a newcomer's path: the wheel in an empty environment, used from another folder.

The dev extra narrows what gets installed, so the test suite cannot see what a user's install does.
This runs the main job with no extra, then a server with only `serve`, a plot and a Parquet file. It
does so with the newest versions that pyproject.toml allows, and with exactly the oldest.

Usage: python .ci/newcomer.py [newest] [oldest]     Each needs 6 GB of temporary space.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKPOINTS = ROOT / "tests" / "checkpoints"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ("serve", "plot", "parquet")
HUB_TARGET, HUB_HEAD = "HuggingFaceTB/SmolLM2-135M-Instruct", CHECKPOINTS / "smollm2-135m-eagle3"
TINY_HEAD = CHECKPOINTS / "gemma4-tiny-eagle3"
TINY = ["--target", CHECKPOINTS / "gemma4-tiny", "--draft", TINY_HEAD]
PATIENCE_S = 600
# Variables through which the checkout, its environment or a developer's cluster could show.
HIDDEN = ("PYTHONPATH", "VIRTUAL_ENV", "RAY_ADDRESS", "HF_HUB_CACHE", "DIST_SPECDEC_API_KEY")
# uv installs no bytecode, so with this one every process would compile torch's sources again.
HIDDEN += ("PYTHONDONTWRITEBYTECODE",)


class Newcomer:
    """A user with an empty environment, an empty hub cache and an empty working folder."""

    def __init__(self, folder: Path, wheel: Path, pins: list[str], uv: Callable[..., None]) -> None:
        self.folder, self._wheel, self._uv = folder, wheel, uv
        self._program = folder / "env" / "bin" / "dist-specdec"
        self._environment = {k: v for k, v in os.environ.items() if k not in HIDDEN}
        self._environment["HF_HOME"] = str(folder / "hub")
        (folder / "pins.txt").write_text("\n".join(pins))
        uv("venv", "--python", sys.executable, folder / "env")

    def install(self, extra: str = "") -> None:
        wanted = f"{self._wheel}[{extra}]" if extra else self._wheel
        pins = self.folder / "pins.txt"
        self._uv("pip", "install", "--python", self.folder / "env", "--constraints", pins, wanted)

    def start(self, *arguments: object) -> subprocess.Popen:
        words = [self._program, *map(str, arguments)]
        return subprocess.Popen(
            words, cwd=self.folder, env=self._environment, stdout=subprocess.PIPE, text=True
        )

    def run(self, *arguments: object) -> str:
        with self.start(*arguments) as command:
            try:
                output = command.communicate(timeout=PATIENCE_S)[0]
            finally:
                command.kill()
        expect(command.returncode, 0, f"the exit code of {arguments[0]}")
        return output


def install_uv(folder: Path) -> Callable[..., None]:
    """A function that runs the dev extra's uv, from an environment of its own in `folder`.

    So this script need not wait for the checkout's environment.
    """
    (wanted,) = (each for each in PROJECT["optional-dependencies"]["dev"] if each.startswith("uv>"))
    venv.create(folder, symlinks=True, with_pip=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", wanted], check=True)

    def uv(*arguments: object) -> None:
        command = [folder / "bin/uv", "--quiet", "--no-cache", *map(str, arguments)]
        subprocess.run(command, check=True)

    return uv


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        sys.exit(f"error: {what} is {found!r}, not {wanted!r}")


def requirements() -> list[str]:
    extras = PROJECT["optional-dependencies"]
    return [*PROJECT["dependencies"], *(each for name in EXTRAS for each in extras[name])]


def floors() -> list[str]:
    """Each requirement at exactly its lower bound, so a bound that cannot be installed fails."""
    bounds = (re.match(r"([\w-]+).*>=([\d.]+)", each).groups() for each in requirements())
    return [f"{name}=={version}" for name, version in bounds]


def first_case(head: Path) -> tuple[dict, list]:
    """A prompt with transformers' tokens for it, and the flags that ask for them."""
    case = next(
        c for c in json.loads((head / "expected.json").read_text())["cases"] if not c["raw"]
    )
    return case, ["--prompt", case["prompt"], "--max-tokens", case["max_tokens"]]


def check_main_job(user: Newcomer) -> None:
    expect(user.run("--version"), f"dist-specdec {PROJECT['version']}\n", "the version")
    expect("--target" in user.run("generate", "-h"), True, "whether the help has --target")
    case, request = first_case(HUB_HEAD)
    engine = ["--target", HUB_TARGET, "--draft", HUB_HEAD, "--tp", 2, "--device", "cpu"]
    line = user.run(
        "generate", *engine, "--kernels", "native", "--dtype", "fp32", *request, "--json"
    )
    expect(json.loads(line)["token_ids"], case["token_ids"], "the main job's output")
    # These kernels call private operators of torch's in bf16.
    engine = [*TINY, "--runtime", "local", "--device", "cpu", "--kernels", "torch"]
    line = user.run("generate", *engine, *request, "--compare", "--json")
    expect(json.loads(line)["compare"]["lossless"], True, "whether the torch kernels are lossless")


def check_server(user: Newcomer) -> None:
    user.install("serve")
    case, _ = first_case(TINY_HEAD)
    chat = {"model": "tiny", "messages": [{"role": "user", "content": case["prompt"]}]}
    chat |= {"temperature": 0, "max_tokens": case["max_tokens"]}
    chat |= {"chat_template_kwargs": {"enable_thinking": False}}
    schema = {"name": "answer", "schema": {"enum": ["only this"]}}
    options = ["--dtype", "fp32", "--device", "cpu", "--port", 0, "--served-model-name", "tiny"]
    with user.start("serve", *TINY, "--tp", 2, *options) as server:
        try:
            url = server.stdout.readline().strip()
            expect(url.startswith("http://127.0.0.1:"), True, "whether the server started")
            whole = json.loads(post(url, chat))
            events = re.findall(r"^data: ({.*})$", post(url, chat | {"stream": True}), re.MULTILINE)
            structured = {"response_format": {"type": "json_schema", "json_schema": schema}}
            constrained = json.loads(post(url, chat | structured))
        finally:
            server.terminate()
    expect(server.returncode, 0, "the server's exit code")
    expect(whole["usage"]["completion_tokens"], len(case["token_ids"]), "the answer's length")
    streamed = "".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events)
    expect(streamed, whole["choices"][0]["message"]["content"], "the streamed answer")
    expect(constrained["choices"][0]["message"]["content"], '"only this"', "the structured answer")


def post(url: str, body: dict) -> str:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=PATIENCE_S) as response:
        return response.read().decode()


def check_plot(user: Newcomer) -> None:
    user.install("plot")
    (user.folder / "prompts.txt").write_text("Why is the sky blue?\n")
    job = ["--runtime", "local", "--device", "cpu", "--prompts", "prompts.txt", "--max-tokens", 8]
    user.run("bench", *TINY, *job, "--plot", "bench.png")
    expect((user.folder / "bench.png").read_bytes()[:4], b"\x89PNG", "the plot's signature")


def check_parquet(user: Newcomer) -> None:
    user.install("parquet")
    write = (
        "import pyarrow, pyarrow.parquet\n"
        "pyarrow.parquet.write_table(pyarrow.table({'id': [7], 'prompt': ['Hi']}), 'p.parquet')"
    )
    subprocess.run([user.folder / "env/bin/python", "-c", write], cwd=user.folder, check=True)
    job = ["--runtime", "local", "--device", "cpu", "--prompts", "p.parquet", "--max-tokens", 1]
    expect(json.loads(user.run("generate", *TINY, *job, "--json"))["id"], 7, "the row's id")


def walk(end: str, wheel: Path, uv: Callable[..., None]) -> None:
    """Run every check in a new environment with the newest or the oldest versions."""
    pins = {"newest": [], "oldest": floors()}[end]
    with tempfile.TemporaryDirectory() as name:
        user = Newcomer(Path(name), wheel, pins, uv)
        user.install()
        check_main_job(user)
        check_server(user)
        check_plot(user)
        check_parquet(user)
        installed = sorted(path.stem for path in Path(name).glob("env/lib/*/*/*.dist-info"))
        print(f"== The {end} versions passed: {' '.join(installed)}", flush=True)


def main() -> None:
    """Walk at both ends at once, since each spends much of its time waiting for the disk."""
    ends = sys.argv[1:] or ["newest", "oldest"]
    with tempfile.TemporaryDirectory() as name:
        uv = install_uv(Path(name, "uv"))
        uv("build", "--wheel", "--python", sys.executable, "--out-dir", name, ROOT)
        (wheel,) = Path(name).glob("*.whl")
        with ThreadPoolExecutor() as pool:
            walks = {end: pool.submit(walk, end, wheel, uv) for end in ends}
    for end, walked in walks.items():
        if walked.exception():
            print(f"== The {end} versions failed", file=sys.stderr)
    for walked in walks.values():
        walked.result()


if __name__ == "__main__":
    main()
