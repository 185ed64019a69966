"""Placing, starting and replacing the rank actors."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.errors import ConfigError
from dist_specdec.planning.memory import as_settled
from dist_specdec.results import RankInfo
from dist_specdec.runtime.host import default_threads
from dist_specdec.runtime.link import Endpoint
from dist_specdec.runtime.linked_ranks import POLL_S, LinkedRanks
from dist_specdec.runtime.ray.rank_actor import SHOW_ALL_GPUS, Listening, RankActor

_PLACEMENT_S = 15  # Ray itself would wait for ever for resources that the cluster lacks
_TOKEN_CPU = 0.001  # an embedded rank's reservation: next to nothing, but a bundle cannot be empty


class RayRanks(LinkedRanks):
    """The driver's `Ranks` on Ray: an actor for each, in a placement group that outlasts restarts.

    `scratch` is a folder that all ranks see, given for an embedded cluster only. The placement
    group is found by `group_name`, or else made with it. `replacing` says that this driver replaces
    a lost one.
    """

    replaceable = True

    def __init__(
        self, plan: Plan, scratch: str | None, group_name: str = "", replacing: bool = False
    ) -> None:
        options = plan.options
        super().__init__(options.step_timeout)
        device = options.device
        if device == "auto":
            device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        self._plan = replace(plan, options=options.model_copy(update={"device": device}))
        self._world = plan.placement.world
        self._scratch = scratch
        # On a shared cluster a rank uses what it reserves. Embedded, the ranks share the machine.
        self._threads = options.threads or (
            default_threads(options.tp * options.replicas) if scratch else 1
        )
        self._bundle = {"CPU": _TOKEN_CPU if scratch else self._threads}
        if device == "cuda":
            self._bundle["GPU"] = 1
        self._group_name = group_name
        self._replacing = replacing
        self._group: PlacementGroup | None = None
        self._actors: list[Any] = []

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        infos = super().start(progress)
        self._plan = as_settled(self._plan, infos[0].kv_cache_memory)  # a restart keeps its pools
        return infos

    def restart_on(self, plan: Plan) -> None:
        self._plan = self._plan.with_weights_of(plan)

    def spawn(self, progress: Callable[[float], None]) -> list[Endpoint]:
        """Create the actors, wait until all of them listen, and have them start loading."""
        group = self._place(progress)
        self._actors = [
            ray.remote(RankActor)
            .options(
                num_cpus=self._bundle["CPU"],
                num_gpus=self._bundle.get("GPU", 0),
                runtime_env={"env_vars": SHOW_ALL_GPUS} if "GPU" in self._bundle else None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            )
            .remote()
            for rank in self._world
        ]
        answers = self._await_listening(progress)
        store = os.path.join(self._scratch, uuid.uuid4().hex) if self._scratch else answers[0].store
        for rank, actor in enumerate(self._actors):
            actor.serve.remote(self._plan, rank, self._threads, store)
        return [answers[rank].endpoint for rank in self._world]

    def stop(self) -> None:
        super().stop()
        while self._actors:
            ray.kill(self._actors.pop())

    def release(self) -> None:
        """Give the reserved resources back. They are kept across restarts."""
        if self._group:
            ray.util.remove_placement_group(self._group)
            self._group = None

    def _await_listening(self, progress: Callable[[float], None]) -> dict[int, Listening]:
        """Call `listen` on every actor, and return the answers by rank."""
        calls = {
            actor.listen.remote(rank, bool(self._scratch), self._timeout): rank
            for rank, actor in enumerate(self._actors)
        }
        answers = {}
        last_heard = time.monotonic()  # ranks share cores, so each answer buys the others time
        while calls:
            progress(0)
            if time.monotonic() > last_heard + self._patience:
                raise self._lost(calls.values(), f"did not start within {self._patience:g} s")
            finished, _ = ray.wait(list(calls), timeout=POLL_S)
            for call in finished:
                rank = calls.pop(call)
                last_heard = time.monotonic()
                try:
                    answers[rank] = ray.get(call)
                except ray.exceptions.RayError as error:
                    raise RankLost(f"rank {rank} died while starting: {error}", [rank]) from None
        return answers

    def _find_or_make_group(self) -> PlacementGroup:
        if self._group_name:
            with contextlib.suppress(ValueError):  # no group has that name
                return ray.util.get_placement_group(self._group_name)
        return placement_group([self._bundle] * len(self._world), "PACK", self._group_name)

    def _place(self, progress: Callable[[float], None]) -> PlacementGroup:
        """Reserve a bundle of resources for each rank, on few nodes, or say what is lacking."""
        self._group = self._group or self._find_or_make_group()
        deadline = time.monotonic() + _PLACEMENT_S
        while not self._group.wait(POLL_S):
            progress(0)
            if time.monotonic() > deadline:
                self.release()
                free = ray.available_resources()
                total = ray.cluster_resources()
                counts = "; ".join(
                    f"wanted {amount * len(self._world):g} {kind} ({amount:g} for each rank), "
                    f"available {free.get(kind, 0):g} of {total.get(kind, 0):g}"
                    for kind, amount in self._bundle.items()
                )
                remedy = "; lower tp, or use --device cpu" if "GPU" in self._bundle else ""
                raise ConfigError(f"Ray cannot place {len(self._world)} ranks: {counts}{remedy}")
        return self._group
