"""A dress rehearsal of the main job at gemma4-31B's true size, on a CPU with random weights.

    python benchmarks/rehearsal.py FOLDER [GENERATE ARGUMENT...]

It writes an INT4 target and an EAGLE-3 head into FOLDER, where later runs find them, and runs
`dist-specdec generate` on Ray at TP 2, without the head and with it. It fails unless both give the
same tokens and log-probabilities within the memory limit. It needs 28 GB of disk and 24 GiB of
memory, and no extra.
"""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.footprint import total_pss
from benchmarks.rehearsal_files import Sizes, Values, write_head, write_target

KV_BYTES = 1 << 30  # for each rank
TP = 2
# Peak PSS may be so many times the weight files, plus KV, plus so many bytes.
FILES_FACTOR, ALLOWANCE = 1.15, 1.5e9
SAMPLE_S = 1.0  # measuring 20 GB of PSS takes time from the ranks, so it is not done more often
JOB = [
    *("--tp", TP, "--device", "cpu", "--kernels", "native", "--kv-cache-memory", KV_BYTES),
    *("--prompt", "Why is the sky blue?", "--max-tokens", 24, "--ignore-eos", "--logprobs", 5),
    *("--temperature", 1, "--seed", 7, "--max-restarts", 0, "--json"),
]


@dataclass(frozen=True)
class Run:
    """What one `generate` command gave and took."""

    result: dict
    ready_s: float  # from the command's start to the arrival of its request
    peak_bytes: int
    limit_bytes: float


def write_checkpoints(folder: Path, sizes: Sizes) -> tuple[Path, Path]:
    """The target's folder and the head's. A whole earlier pair of these sizes is kept."""
    target, head, stamp = folder / "target", folder / "head", folder / "written"
    if not (stamp.is_file() and stamp.read_text() == repr(sizes)):
        print(f"Writing the checkpoints into {folder}", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        values = Values()
        write_target(target, sizes, values)
        write_head(head, sizes, values)
        stamp.write_text(repr(sizes))
    return target, head


def generate(files: list[Path], arguments: list) -> Run:
    """Run the job on weights that are read from the disk, not from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    words = [sys.executable, "-m", "dist_specdec", "generate", *map(str, [*JOB, *arguments])]
    began, samples, answered = time.monotonic(), [0], threading.Event()
    with psutil.Popen(words, stdout=subprocess.PIPE) as command:

        def watch() -> None:
            while not answered.wait(SAMPLE_S):
                samples.append(total_pss(command))

        watcher = threading.Thread(target=watch)
        watcher.start()
        line, elapsed = command.stdout.readline(), time.monotonic() - began
        answered.set()
        watcher.join()
    if command.returncode:
        sys.exit(f"generate failed with exit code {command.returncode}")
    result = json.loads(line)
    stats, decoded = result["stats"], len(result["token_ids"]) - 1
    answering = stats["ttft_s"] + (decoded and decoded / stats["decode_tokens_per_s"])
    limit = FILES_FACTOR * sum(path.stat().st_size for path in files) + TP * KV_BYTES + ALLOWANCE
    return Run(result, elapsed - answering, max(samples), limit)


def rehearse(folder: Path, sizes: Sizes, arguments: list[str]) -> bool:
    """Print each run's figures. True if the runs agree and keep within their limits."""
    target, head = write_checkpoints(folder, sizes)
    files = [target / "model.safetensors", head / "model.safetensors"]
    drafter = ["--draft", head, "--chain", 3]
    plain = generate(files[:1], ["--target", target, *arguments])
    drafted = generate(files, ["--target", target, *drafter, *arguments])
    print("Files:", ", ".join(f"{path.stat().st_size / 1e9:.1f} GB" for path in files))
    for name, run in (("Plain", plain), ("With the head", drafted)):
        stats = run.result["stats"]
        print(
            f"{name}: ready in {run.ready_s:.0f} s; peak PSS {run.peak_bytes / 1e9:.1f} GB of "
            f"{run.limit_bytes / 1e9:.1f} allowed; {len(run.result['prompt_token_ids'])} prompt "
            f"tokens in {stats['ttft_s']:.1f} s; {stats['decode_tokens_per_s']:.2f} tokens/s; "
            f"tau {stats['tau']:.2f}"
        )
    same = all(plain.result[key] == drafted.result[key] for key in ("token_ids", "logprobs"))
    print(f"Tokens and log-probabilities are {'equal' if same else 'NOT equal'}")
    return same and all(run.peak_bytes <= run.limit_bytes for run in (plain, drafted))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sys.exit(not rehearse(Path(sys.argv[1]).absolute(), Sizes(), sys.argv[2:]))
