"""The actor that hosts one replica's driver. It owns the rank actors, so they cannot outlive it."""

import logging
import os
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import ray

from dist_specdec.config.plan import Edition, Plan
from dist_specdec.driver.loop import Driver
from dist_specdec.driver.restarts import EARN_BACK_S
from dist_specdec.errors import Error
from dist_specdec.runtime.driver_server import DriverServer
from dist_specdec.runtime.forwarding import forward_warnings
from dist_specdec.runtime.link import Endpoint
from dist_specdec.runtime.messages import Notice
from dist_specdec.runtime.ray.ledger import RayLedger, erase_ledger
from dist_specdec.runtime.ray.rank_actor import listening_address
from dist_specdec.runtime.ray.ranks import RayRanks

log = logging.getLogger(__name__)

_FOLLOW_S = 0.25  # between looks at what the other replicas have written in the ledger


@dataclass(frozen=True)
class Post:
    """A driver's place in its engine, which it passes on to its successor."""

    engine: str  # unique in the cluster
    replica: int
    scratch: str | None  # see `RayRanks`

    @property
    def group_name(self) -> str:
        """The name of the placement group that holds its ranks."""
        return f"dist_specdec/{self.engine}/{self.replica}"


class _PublishingDriver(Driver):
    """A driver whose updates reach its successors and the other replicas, through the ledger."""

    def __init__(self, plan: Plan, ranks: RayRanks, ledger: RayLedger) -> None:
        self._shared = ledger
        super().__init__(plan, ranks, ledger)

    def update_weights(self, target: str | None, draft: str | None) -> None:
        super().update_weights(target, draft)
        self._shared.publish(self.plan())
        self._shared.note_change()  # so that no client takes it for still updating


class DriverActor:
    """Runs a `Driver` and serves it to clients. `launch` creates one for each replica.

    When it dies, Ray starts it again at the same `Post`, and the ledger has the rest. A client
    of any release finds and stops a named engine through `endpoint` and `close`, so those names
    must stay.
    """

    def __init__(self, post: Post) -> None:
        self._post = post
        self._ledger = RayLedger(post.engine, post.replica)
        plan = self._ledger.current_plan()
        self._has_peers = plan.options.replicas > 1
        self._closing = threading.Event()
        self._stack = ExitStack()
        self._server = DriverServer(listening_address(embedded=bool(post.scratch)))
        self._stack.enter_context(forward_warnings(self._notify))
        replacing = self._ledger.inherited_restarts() is not None
        ranks = RayRanks(plan, post.scratch, post.group_name, replacing)
        self._driver = _PublishingDriver(plan, ranks, self._ledger)
        self._stack.callback(ranks.release)
        self._stack.callback(self._server.close)
        self._server.serve(self._driver)
        self._ledger.on_change = self._on_change
        if self._has_peers:
            threading.Thread(target=self._follow_peers, daemon=True).start()

    def endpoint(self) -> Endpoint:
        return self._server.endpoint

    def close(self) -> None:
        """Stop this replica. Erasing the ledger stops the others."""
        self._closing.set()
        self._stack.close()
        erase_ledger(self._post.engine)

    def _notify(self, notice: Notice) -> None:
        whose = f"replica {self._post.replica}: " if self._has_peers else ""
        self._server.notify(Notice(whose + notice.text))

    def _on_change(self) -> None:
        self._server.report()
        status = self._driver.status()
        if status.state == "ready":
            self._ledger.save_kv_cache_memory(status.ranks[0].kv_cache_memory)
        elif status.state == "failed" and self._has_peers:  # no request need fail and say so
            log.warning("%s; it will be tried again in %d s", status.error, EARN_BACK_S)

    def _follow_peers(self) -> None:
        """Keep in step with the ledger. If this replica stays failed, give a successor a try."""
        alive_at = time.monotonic()
        while not self._closing.wait(_FOLLOW_S):
            has_failed = self._driver.status().state == "failed"
            if not has_failed:
                alive_at = time.monotonic()
            elif time.monotonic() > alive_at + EARN_BACK_S:
                _make_way()
            with suppress(ray.exceptions.RayError):  # the head may be out of reach for a while
                if not self._ledger.is_open:  # an older release stops the first replica alone
                    self.close()
                    ray.kill(ray.get_runtime_context().current_actor)
                elif not has_failed and (newer := self._ledger.plan_after(self._edition)):
                    self._follow(newer)

    @property
    def _edition(self) -> Edition:
        return self._driver.plan().edition

    def _follow(self, newer: Plan) -> None:
        try:
            self._driver.follow_update(newer)
        except Error as error:
            if self._driver.status().state not in ("failed", "closed"):
                log.warning("%s; starting again on the new weights", error)
                time.sleep(_FOLLOW_S)  # for the warning to be sent
                _make_way()
        self._server.report()


def _make_way() -> None:
    """End this process as a crash would, so that Ray starts a successor."""
    os._exit(1)
