"""A check of two ranks in processes of their own: the collectives, inside graphs and out."""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.multiprocessing

from dist_specdec.parallel.group import leave_groups
from dist_specdec.parallel.rendezvous import open_store
from dist_specdec.rank.graphs import release_graphs
from dist_specdec.rank.loading import choose_device
from dist_specdec.tools.gpu_check import engines
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import Gemma

_DEADLINE_S = 180  # a broken collective may hang rather than fail


def check_pair(model: Gemma, device: torch.device) -> None:
    """At TP 2, with the draft on one rank: logits equal TP 1's, and speculation changes no bit."""
    expected = engines.first_rows(InlineEngine(model.plan(**engines.OPTIONS), device))
    with TemporaryDirectory() as scratch:
        arguments = model, device.type, str(Path(scratch, "store")), expected.tolist()
        ranks = torch.multiprocessing.spawn(_run_rank, arguments, nprocs=2, join=False)
        deadline = time.monotonic() + _DEADLINE_S
        try:
            while not ranks.join(1):
                if time.monotonic() > deadline:
                    raise AssertionError(f"two ranks did not finish in {_DEADLINE_S} s")
        finally:
            for process in ranks.processes:
                process.kill()


def _run_rank(rank: int, model: Gemma, kind: str, store: str, expected: list[list[float]]) -> None:
    """One rank's process. `kind` is the device type, and `expected` is TP 1's `first_rows`."""
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    plan = model.plan(**engines.OPTIONS, tp=2, draft_tp=1)
    engine = InlineEngine(plan, choose_device(kind, rank), rank, open_store(store))
    found = engines.first_rows(engine)
    engines.assert_near(found, torch.tensor(expected))
    if engine.rank.info.kernels != "torch" and found.tolist() != expected:
        raise AssertionError("logits at TP 2 are close to TP 1's, but not the same bits")
    engines.assert_chains_change_nothing(engine)
    release_graphs()
    leave_groups()
