"""The drivers' `Ledger` on Ray: values in the cluster's key-value store.

ENGINE/first                    the plan that it started with, there until it is stopped
ENGINE/restarts/REPLICA         for a driver's successor
ENGINE/kv_cache_memory/REPLICA  likewise, as its GPUs settled it
ENGINE/identity/EDITION         what every replica must match
ENGINE/crashers                 the last requests that a driver found to crash a rank
ENGINE/plan/EDITION             after `update_weights`, the plan that every replica must serve
"""

import pickle
from collections.abc import Callable
from typing import Any

from dist_specdec.config.plan import Edition, Plan
from dist_specdec.driver.crashers import Crasher
from dist_specdec.driver.ledger import Ledger
from dist_specdec.driver.restarts import Restarts
from dist_specdec.errors import EngineError
from dist_specdec.planning.fingerprint import Identity
from dist_specdec.planning.memory import as_settled
from dist_specdec.runtime.ray import private

_CRASHERS_KEPT = 256


def open_ledger(engine: str, plan: Plan) -> None:
    """Store an engine's plan. As an actor's argument, it could be lost with its creator."""
    private.kv_put(f"{engine}/first", pickle.dumps(plan))


def erase_ledger(engine: str) -> None:
    private.kv_delete(f"{engine}/")


class RayLedger(Ledger):
    """One replica's view of its engine's ledger. Its `DriverActor` sets `on_change`."""

    def __init__(self, engine: str, replica: int) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._engine = engine
        self._replica = replica

    @property
    def is_open(self) -> bool:
        """False once the engine has been stopped."""
        return bool(private.kv_keys(f"{self._engine}/first"))

    def inherited_restarts(self) -> Restarts | None:
        return self._get(f"restarts/{self._replica}")

    def save_restarts(self, restarts: Restarts) -> None:
        self._put(f"restarts/{self._replica}", restarts)

    def first_identity(self, edition: Edition, identity: Identity) -> Identity:
        key = f"identity/{_spell(edition)}"
        self._put(key, identity, overwrite=False)
        return self._get(key) or identity

    def add_crasher(self, crasher: Crasher) -> None:
        """If two drivers do so at once, one is lost, which only costs another trial."""
        self._put("crashers", [*self.crashers(), crasher][-_CRASHERS_KEPT:])

    def crashers(self) -> list[Crasher]:
        return self._get("crashers") or []

    def note_change(self) -> None:
        self.on_change()

    def save_kv_cache_memory(self, size: int | None) -> None:
        self._put(f"kv_cache_memory/{self._replica}", size)

    def current_plan(self) -> Plan:
        """The plan that the engine started with, as it stands now."""
        if not (first := self._get("first")):
            raise EngineError("the engine is closed")
        newer = self.plan_after(first.edition)
        plan = first.with_weights_of(newer) if newer else first
        return as_settled(plan, self._get(f"kv_cache_memory/{self._replica}"))

    def publish(self, plan: Plan) -> None:
        """Make an updated plan every replica's, and drop what no replica should still need."""
        self._put(f"plan/{_spell(plan.edition)}", plan)
        for kind in ("plan", "identity"):
            for key in self._keys(kind)[:-2]:
                private.kv_delete(f"{self._engine}/{key}")

    def plan_after(self, edition: Edition) -> Plan | None:
        """The newest published plan, if it is newer than this edition."""
        while (newest := max(self._keys("plan"), default="")) > f"plan/{_spell(edition)}":
            if plan := self._get(newest):  # or else later updates have just dropped it
                return plan
        return None

    def _keys(self, kind: str) -> list[str]:
        """The keys of one kind, oldest edition first."""
        keys = private.kv_keys(f"{self._engine}/{kind}/")
        return sorted(key.removeprefix(f"{self._engine}/") for key in keys)

    def _get(self, key: str) -> Any:
        stored = private.kv_get(f"{self._engine}/{key}")
        return pickle.loads(stored) if stored else None

    def _put(self, key: str, value: object, overwrite: bool = True) -> None:
        private.kv_put(f"{self._engine}/{key}", pickle.dumps(value), overwrite)


def _spell(edition: Edition) -> str:
    """Text that sorts as editions do, and is the start of no other edition's."""
    return f"{edition.updates:012d}-{edition.tag}."
