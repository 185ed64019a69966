"""Checks of an engine over several ranks: the collectives, inside graphs and out.

Each rank's process runs the same checks in step, and compares with TP 1 on its own device.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from dist_specdec.config.request import Request
from dist_specdec.parallel.group import leave_groups
from dist_specdec.parallel.rendezvous import open_store
from dist_specdec.rank.graphs import release_graphs
from dist_specdec.rank.loading import choose_device
from dist_specdec.results import Result
from dist_specdec.tools.gpu_check.checks import Check
from dist_specdec.tools.gpu_check.engines import assert_fast_kernels
from dist_specdec.tools.gpu_check.exactness import OPTIONS, Baseline
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.isolation import Place
from dist_specdec.tools.gpu_check.models import DRAFTERS, DrafterName, Gemma


def cases(model: Gemma, tp: int, draft_tp: int, place: Place, **options: Any) -> Iterator[Check]:
    """One rank's named checks, with each drafter that can run on `draft_tp` of `tp` ranks."""
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    device = choose_device(place.kind, place.rank)
    # The assistant reads the target's KV cache, so it is on all of the target's ranks.
    drafters = [drafter for drafter in DRAFTERS if draft_tp == tp or drafter != "assistant"]

    @cache
    def alone() -> InlineEngine:
        return InlineEngine(model.plan(**OPTIONS, method="none"), device)

    @cache
    def engine() -> InlineEngine:
        plan = model.plan_with_each(drafters, **OPTIONS, **options, tp=tp, draft_tp=draft_tp)
        return InlineEngine(plan, device, place.rank, open_store(str(place.scratch / "store")))

    baseline = Baseline(lambda requests: alone().run(requests), model.vocab)

    def decode(drafter: DrafterName, requests: Sequence[Request]) -> list[Result]:
        engine().use_variant(drafters.index(drafter))
        return engine().run(requests)

    def start() -> None:
        assert_fast_kernels(alone().rank.info)
        assert_fast_kernels(engine().rank.info)

    def leave() -> None:
        release_graphs()
        leave_groups()

    first = partial(decode, drafters[0])
    yield "starts without falling back", start
    yield "batches have TP 1's bits", partial(baseline.assert_batching_changes_nothing, first)
    yield "every accepted length has them", partial(baseline.assert_guesses_change_nothing, first)
    for drafter in drafters:
        check = partial(baseline.assert_chains_change_nothing, partial(decode, drafter))
        yield f"accepted chains of {DRAFTERS[drafter]} have them", check
    yield "accepted trees have them", partial(baseline.assert_trees_change_nothing, first)
    yield "the ranks leave their groups", leave
