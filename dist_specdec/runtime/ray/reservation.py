"""The resources that Ray holds for one replica's ranks, and the wait for them."""

import contextlib
import logging
import math
import time
from collections.abc import Collection

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table

from dist_specdec.config.plan import Plan
from dist_specdec.errors import ConfigError
from dist_specdec.notices import SLOW_S

log = logging.getLogger(__name__)

# The defaults of `placement_timeout`. At a first start, a shortage is most likely a mistake. Later
# the resources are known to have been there, and an autoscaler needs minutes to bring a node.
_FIRST_START_S = 15
_REPLACEMENT_S = 600
_SLOW_PROCESS_S = 20  # a busy node may need nearly this long just to start a process


class Reservation:
    """A placement group with a bundle of resources for each rank. It outlasts restarts.

    The group is found by `name`, or else made with it. Ray keeps asking for any bundle that it
    lacks, at first or after a node's death, and that demand is what an autoscaler acts on.
    """

    def __init__(self, plan: Plan, bundle: dict[str, float], name: str, replacing: bool) -> None:
        self.replacing = replacing  # the ranks to come are not the engine's first
        self._options = plan.options
        self._ranks = len(plan.placement.world)
        self._bundle = bundle
        self._name = name
        self._group: PlacementGroup | None = None
        self._waiting_since = 0.0
        self._unplaced_for = 0  # whole seconds of this wait
        self._announced = False

    @property
    def group(self) -> PlacementGroup:
        if self._group is None and self._name:
            with contextlib.suppress(ValueError):  # no group has that name
                self._group = ray.util.get_placement_group(self._name)
                self.replacing = True  # a lost driver has left it
        if self._group is None:
            self._group = placement_group([self._bundle] * self._ranks, "PACK", self._name)
        return self._group

    def is_placed(self) -> bool:
        """Whether every bundle is on a node, as far as Ray knows."""
        return bool(placement_group_table(self.group).get("state") == "CREATED")

    def begin_wait(self) -> None:
        """Start the clock of `placement_timeout`."""
        self._waiting_since = time.monotonic()
        self._unplaced_for = 0
        self._announced = False

    def keep_waiting(self, ranks: Collection[int], patience: float) -> None:
        """Note that these ranks have no process yet. Tell the user once, and raise if time is up.

        Once the group is placed, however late, Ray has at least `patience` seconds to start them.
        """
        waited = time.monotonic() - self._waiting_since
        if waited < min(SLOW_S, self._timeout):
            return
        placed = self.is_placed()
        if not placed:
            self._unplaced_for = math.ceil(waited)
        limit = max(self._timeout, self._unplaced_for + patience) if placed else self._timeout
        if waited > limit:
            lack = self._explain_pending(ranks) if placed else self._explain_shortage()
            self.release()
            raise ConfigError(
                f"{lack}; gave up after {limit:g} s: raise placement_timeout to wait longer",
                param="placement_timeout",
            )
        if not self._announced and (not placed or waited > _SLOW_PROCESS_S):
            self._announced = True
            log.warning("Waiting up to %g s for Ray's resources (placement_timeout)", limit)

    def release(self) -> None:
        """Give the resources back, or withdraw the demand for them."""
        if self._group:
            ray.util.remove_placement_group(self._group)
            self._group = None

    @property
    def _timeout(self) -> float:
        default = _REPLACEMENT_S if self.replacing else _FIRST_START_S
        return self._options.placement_timeout or default

    def _explain_shortage(self) -> str:
        """What the bundles without a node want, and what the cluster has."""
        nodes = placement_group_table(self.group).get("bundles_to_node_id", {})
        lacking = self._ranks - sum(map(bool, nodes.values())) or self._ranks
        replicas = self._options.replicas
        free = ray.available_resources()
        total = ray.cluster_resources()

        def count(kind: str, amount: float) -> str:
            uses = f"{amount:g} for each rank"
            if replicas > 1:
                uses += f", {amount * self._ranks * replicas:g} for all replicas"
            return (
                f"wanted {amount * lacking:g} {kind} ({uses}), "
                f"available {free.get(kind, 0):g} of {total.get(kind, 0):g}"
            )

        ranks = f"{self._ranks} ranks" if self._ranks > 1 else "1 rank"
        if lacking < self._ranks:
            ranks = f"{lacking} of {ranks}"
        if replicas > 1:
            ranks += f" for one of {replicas} replicas"
        clauses = [count(kind, amount) for kind, amount in self._bundle.items()]
        if "GPU" in self._bundle and not self.replacing:
            clauses.append(
                f"lower {'replicas or tp' if replicas > 1 else 'tp'}, or use --device cpu"
            )
        return f"Ray cannot place {ranks}: {'; '.join(clauses)}"

    def _explain_pending(self, ranks: Collection[int]) -> str:
        names = " and ".join(f"rank {rank}" for rank in sorted(ranks))
        return (
            f"Ray has started no process for {names}: the node is out of reach, or a lost rank "
            "still holds its resources"
        )
