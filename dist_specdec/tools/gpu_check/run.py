"""Running the checks in turn, and printing what they find."""

import time
import traceback
from collections.abc import Iterable
from functools import partial

import torch

from dist_specdec.rank.loading import choose_device
from dist_specdec.tools.bench.bandwidth import measure_ceiling
from dist_specdec.tools.gpu_check import degrees, engines, timing
from dist_specdec.tools.gpu_check.kernels.cases import cases
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma
from dist_specdec.tools.gpu_check.pair import check_pair

_SMALL = Gemma(layers=PERIOD, hidden=1024, heads=8, window=40, vocab=1024)  # the 31B's heads
_PROMPT = 512  # tokens, in the timed runs


def run_checks(checks: Iterable[engines.Check]) -> int:
    """Run every check, print its outcome, and return the number that failed."""
    failed = 0
    for name, check in checks:
        began = time.perf_counter()
        verdict = "ok"
        try:
            check()
        except Exception:
            traceback.print_exc()
            failed += 1
            verdict = "FAILED"
        print(f"{verdict:<7}{name} ({time.perf_counter() - began:.1f} s)", flush=True)
    return failed


def check_gpus(timed: bool) -> bool:
    """Run all checks on this machine's GPUs, and the timings if `timed`. True if all passed."""
    device = choose_device("cuda")
    gpus = torch.cuda.device_count()
    print(f"{gpus} x {torch.cuda.get_device_name(device)}, torch {torch.__version__}", flush=True)
    failed = run_checks(cases(device, full=True))
    failed += run_checks(degrees.cases(Gemma(layers=PERIOD), device))
    failed += run_checks(engines.cases(_SMALL, device))
    if gpus > 1:
        failed += run_checks([("NCCL: two ranks", partial(check_pair, _SMALL, device))])
    else:
        print("skipped NCCL: it needs two GPUs")
    if timed:
        ceiling = measure_ceiling(str(device), torch.get_num_threads())
        print(f"\nA plain read of memory reaches {ceiling:.0f} GB/s.")
        formats = {"bf16": Gemma(), "INT4": Gemma(int4=True)}
        failed += run_checks(
            (f"timing in {name}", partial(_time, name, model, device, ceiling))
            for name, model in formats.items()
        )
    print(f"\n{failed} failed." if failed else "\nAll passed.")
    return not failed


def _time(name: str, model: Gemma, device: torch.device, ceiling: float) -> None:
    """Print the round times of as many of the model's layers as the GPU holds."""
    if (fitting := timing.largest_that_fits(model, device)) is None:
        print(f"\nThis GPU cannot hold {PERIOD} layers of gemma4-31B in {name}.")
        return
    print(f"\ngemma4-31B in {name} with EAGLE-3, {fitting.layers} of its {model.layers} layers:")
    for line in timing.report(fitting, device, _PROMPT, ceiling):
        print(line, flush=True)
