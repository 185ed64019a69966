"""Peak memory (PSS) of a command and all of its descendants. Linux only.

python benchmarks/footprint.py dist-specdec generate --config configs/cpu-quickstart.yaml ...
"""

import contextlib
import sys
import time

import psutil


def total_pss(root: psutil.Process) -> int:
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main() -> None:
    command, peak = psutil.Popen(sys.argv[1:]), 0
    while command.poll() is None:
        peak = max(peak, total_pss(command))
        time.sleep(0.1)
    print(f"peak PSS {peak / 1e9:.2f} GB", file=sys.stderr)
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()
