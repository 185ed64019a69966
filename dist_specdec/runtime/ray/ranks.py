"""Starting and replacing the rank actors."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.planning.memory import as_settled
from dist_specdec.results import RankInfo
from dist_specdec.runtime.host import default_threads
from dist_specdec.runtime.link import Endpoint
from dist_specdec.runtime.linked_ranks import POLL_S, LinkedRanks, LoadCrashed
from dist_specdec.runtime.ray.private import has_process
from dist_specdec.runtime.ray.rank_actor import SHOW_ALL_GPUS, Listening, RankActor
from dist_specdec.runtime.ray.reservation import Reservation

log = logging.getLogger(__name__)

_TOKEN_CPU = 0.001  # an embedded rank's reservation: next to nothing, but a bundle cannot be empty
_LEAVING_S = 10  # for a survivor to end its layer or its tensor, and to leave its groups
_PLACEMENT_POLL_S = 0.05


class RayRanks(LinkedRanks):
    """The driver's `Ranks` on Ray: an actor for each, of which only the lost ones are replaced.

    `drop` closes every link, at which the survivors leave their groups but keep their weights. The
    next `start` treats them and the new actors alike: all listen, are dialled and form new groups.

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
        shared = default_threads(options.tp * options.replicas)
        self._threads = options.threads or (shared if scratch else 1)
        self._bundle = {"CPU": _TOKEN_CPU if scratch else self._threads}
        if device == "cuda":
            self._bundle["GPU"] = 1
        self._reservation = Reservation(plan, self._bundle, group_name, replacing)
        self._actor_class = ray.remote(RankActor)
        self._actors: dict[int, Any] = {}  # by rank
        self._survivors: set[int] = set()  # the ranks whose actors have finished a start

    def start(self, progress: Callable[[float], None]) -> list[RankInfo]:
        """If the survivors and the new ranks fail to join, this starts all of them anew."""
        try:
            infos = super().start(progress)
        except (RankLost, ConfigError) as error:
            if not self._may_come_from_survivors(error):
                raise
            log.warning("Replacing all ranks, since the others could not rejoin: %s", error)
            self.stop()
            infos = super().start(progress)
        self._survivors = set(self._world)
        self._plan = as_settled(self._plan, infos[0].kv_cache_memory)  # a restart keeps its pools
        return infos

    def restart_on(self, plan: Plan) -> None:
        self._plan = self._plan.with_weights_of(plan)

    def spawn(self, progress: Callable[[float], None]) -> list[Endpoint]:
        """Create the missing actors, wait until all listen, and have them await the driver."""
        answers = self._await_listening(progress)
        store = os.path.join(self._scratch, uuid.uuid4().hex) if self._scratch else answers[0].store
        for rank, actor in self._actors.items():
            actor.serve.remote(self._plan, rank, self._threads, store)
        return [answers[rank].endpoint for rank in self._world]

    def drop(self, lost: RankLost) -> None:
        """End the lost ranks, and those that never finished a start and have little to keep."""
        self._reservation.replacing = True
        self._healthy = False
        for rank in self._world:
            if not lost.ranks or rank in lost.ranks or rank not in self._survivors:
                self._kill(rank)
        self._close_links()

    def stop(self) -> None:
        super().stop()
        for rank in self._world:
            self._kill(rank)

    def release(self) -> None:
        """Give the reserved resources back. They are kept across restarts."""
        self._reservation.release()

    def _may_come_from_survivors(self, error: RankLost | ConfigError) -> bool:
        """Whether a start that failed with this error might succeed without any survivor."""
        if not self._survivors:
            return False
        if isinstance(error, RankLost):  # a new rank that dies or freezes is a loss of its own
            return isinstance(error, LoadCrashed) or not error.ranks.isdisjoint(self._survivors)
        return not isinstance(error, CheckpointError) and error.param != "placement_timeout"

    def _await_listening(self, progress: Callable[[float], None]) -> dict[int, Listening]:
        """Call `listen` on an actor for every rank, and return the answers by rank.

        A survivor that fails to answer is replaced too. One that has answered waits with no limit.
        """
        calls = {rank: self._listen(rank) for rank in self._survivors}
        answers: dict[int, Listening] = {}
        # Ranks share cores, so each answer buys the new ones time. So does waiting for a process.
        began = last_heard = time.monotonic()
        self._reservation.begin_wait()
        while len(answers) < len(self._world):
            progress(0)
            if (missing := self._missing()) and self._reservation.is_placed():
                for rank in missing:
                    self._actors[rank] = self._create(rank)
                    calls[rank] = self._listen(rank)
            for rank, call in self._finished(calls):
                del calls[rank]
                last_heard = time.monotonic()
                try:
                    answers[rank] = ray.get(call)
                except ray.exceptions.RayError as error:
                    self._on_failed_listen(rank, error)
            if time.monotonic() > began + _LEAVING_S:
                for rank in self._survivors & calls.keys():
                    del calls[rank]
                    self._give_up_on_survivor(rank, f"did not leave its groups in {_LEAVING_S} s")
            new = calls.keys() - self._survivors
            pending = [rank for rank in new if not has_process(self._actors[rank])]
            if unplaced := self._missing() + pending:
                self._reservation.keep_waiting(unplaced, self._patience)
                last_heard = time.monotonic()
            elif new and time.monotonic() > last_heard + self._patience:
                raise self._lost(new, f"did not start within {self._patience:g} s")
        return answers

    def _on_failed_listen(self, rank: int, error: ray.exceptions.RayError) -> None:
        """Make way for another actor, unless this was a new process, whose death is a loss."""
        died = isinstance(error, ray.exceptions.RayActorError)
        if rank in self._survivors:
            cause = getattr(error, "cause", None) or error
            what = "died" if died else f"could not leave its groups: {cause}"
            self._give_up_on_survivor(rank, what)
        elif died and not has_process(self._actors[rank]):  # Ray had sent it to a dead node
            self._kill(rank)
        else:
            raise RankLost(f"rank {rank} died while starting: {error}", [rank]) from None

    def _finished(self, calls: dict[int, Any]) -> list[tuple[int, Any]]:
        """Wait a little for any of these calls, and return the finished ones with their ranks."""
        if not calls:
            time.sleep(_PLACEMENT_POLL_S)
            return []
        finished, _ = ray.wait(list(calls.values()), timeout=POLL_S)
        return [(rank, call) for rank, call in calls.items() if call in finished]

    def _missing(self) -> list[int]:
        return [rank for rank in self._world if rank not in self._actors]

    def _create(self, rank: int) -> Any:
        return self._actor_class.options(
            num_cpus=self._bundle["CPU"],
            num_gpus=self._bundle.get("GPU", 0),
            runtime_env={"env_vars": SHOW_ALL_GPUS} if "GPU" in self._bundle else None,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._reservation.group, rank),
        ).remote()

    def _listen(self, rank: int) -> Any:
        return self._actors[rank].listen.remote(rank, bool(self._scratch), self._timeout)

    def _give_up_on_survivor(self, rank: int, what: str) -> None:
        log.warning("Replacing rank %d too, which %s", rank, what)
        self._kill(rank)

    def _kill(self, rank: int) -> None:
        self._survivors.discard(rank)
        if actor := self._actors.pop(rank, None):
            ray.kill(actor)
