"""The driver's thread: it takes requests, steps the ranks and outlives their failures."""

import logging
import os
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dist_specdec.config.plan import Edition, Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.generation import Deliver, Generation
from dist_specdec.driver.interfaces import RankLost, Ranks, Ticket
from dist_specdec.driver.ledger import Ledger
from dist_specdec.driver.recovery import Recovery
from dist_specdec.driver.rounds import run_round
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.driver.update import Updates, WeightUpdate
from dist_specdec.driver.variant import Variant
from dist_specdec.errors import CheckpointError, EngineError, Error, QueueFullError, RequestError
from dist_specdec.planning.updating import plan_update
from dist_specdec.results import Delta, RankInfo, State, Status

log = logging.getLogger(__name__)

_IDLE_CHECK_S = 0.5  # between checks on idle ranks, so that a lost one is replaced before a request
_SHUTDOWN_GRACE_S = 30  # for stopping the ranks, after the last step has had its time


class _Closing(BaseException):
    """Unwinds the driver's thread, from wherever it waits, once `close` has been called.

    It is no `Exception`, so that a rank in this process does not take it for a failed load.
    """


class Driver:
    """The engine's control loop, on a thread of its own. A runtime makes one over its `Ranks`.

    Clients use it through `DriverApi`, from any thread. The loop itself is `_serve`. When a rank
    is lost, `Recovery` replaces it, and open requests go on from the tokens that they have emitted.
    """

    def __init__(self, plan: Plan, ranks: Ranks, ledger: Ledger | None = None) -> None:
        self._ledger = ledger or Ledger()
        self._options = plan.options
        self._ranks = ranks
        self._variants = [Variant(index, variant) for index, variant in enumerate(plan.variants)]
        self._active = self._variants[0]
        # Other threads reach the schedulers only through this. Its `put` is safe in a finaliser.
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._postponed: deque[Callable[[], None]] = deque()  # until the ranks are computing
        self._lock = threading.Lock()  # for `_open`, and for `_state` against `submit`
        self._open = 0  # requests that were submitted and have not finished
        self._state: State = "loading"
        self._closing = threading.Event()
        self._started = threading.Event()  # the first start is over, for better or worse
        self._failure: Error | None = None
        self._infos: list[RankInfo] = []
        self._loaded = 0.0  # the share of loading that is done
        self._expert_imbalance = 0.0  # both as in `Status`
        self._expert_copies = 0
        self._updates = Updates()
        self._recovery = Recovery(ranks, self._ledger, plan.options.max_restarts)
        self._budget = self._recovery.budget
        self._take_over()
        self._thread = threading.Thread(target=self._run, name="dist-specdec-driver", daemon=True)
        self._thread.start()

    def submit(self, request: Request, deliver: Deliver) -> Ticket:
        """Tokenize and check a request in the caller's thread, and queue it for the driver's."""

        def deliver_and_count(delta: Delta) -> None:
            delta.fingerprint = self._active.fingerprint
            if delta.result:
                with self._lock:
                    self._open -= 1
            deliver(delta)

        variant = self._active
        scheduler = variant.scheduler
        generation = variant.make_generation(request, deliver_and_count, self._postponed.append)
        self._recovery.refuse_crasher(variant, generation)
        with self._lock:
            self._refuse_if_ended()
            is_full = self._open >= self._options.max_batch + self._options.max_queue
            if is_full and not request.progress:  # one that was accepted once stays so
                raise QueueFullError(
                    f"the queue is full: {self._open} requests are open (max_batch "
                    f"{self._options.max_batch} + max_queue {self._options.max_queue}); retry later"
                )
            self._open += 1
            self._inbox.put(partial(self._enqueue, scheduler, generation))
        cancel = partial(self._inbox.put, partial(self._cancel, scheduler, generation))
        return Ticket(cancel, generation.prompt)

    def status(self) -> Status:
        running = len(self._recovery.isolation.running(self._active.scheduler))
        status = Status(
            state=self._state,
            ranks=self._infos,
            loaded=self._loaded,
            restarts=self._budget.restarts.total,
            running=running,
            waiting=max(0, self._open - running),
            kv_usage=self._active.scheduler.groups.usage,
            max_seq_len=self._active.plan.max_seq_len,
            max_batch=self._options.max_batch,
            error=str(self._failure) if self._failure else None,
            silent_ranks=self._ranks.silent(),
            fingerprint=self._active.fingerprint,
            updating=self._updates.current is not None,
            driver_pids=[os.getpid()],
            expert_imbalance=self._expert_imbalance,
            expert_copies=self._expert_copies,
        )
        return replace(status, replicas=[status])

    def plan(self) -> Plan:
        return self._active.plan

    def use_variant(self, index: int) -> None:
        with self._lock:
            if self._open:
                raise RequestError("the drafter cannot be switched while requests are open")
            self._active = self._variants[index]
            self._inbox.put(self._announce_variant)

    def update_weights(self, target: str | None, draft: str | None) -> None:
        """Check the checkpoints in the caller's thread, and wait for the driver's to load them."""

        def planned(served: Plan) -> Plan:
            plan = plan_update(served, self._active.encoder, target, draft)
            return replace(plan, edition=Edition(served.edition.updates + 1, uuid.uuid4().hex))

        self._update_to(planned, follows=False)

    def follow_update(self, updated: Plan) -> None:
        """Load the weights that another replica has checked and switched to, and wait for that."""
        self._update_to(lambda served: served.with_weights_of(updated), follows=True)

    def _update_to(self, planned: Callable[[Plan], Plan], follows: bool) -> None:
        with self._updates.turn():
            self._refuse_if_ended()
            plan = planned(self._active.plan)
            with self._lock:
                self._refuse_if_ended()
                update = self._updates.last = WeightUpdate(plan, self._active, self._ranks, follows)
                self._inbox.put(partial(self._updates.begin, update))
        update.over.wait()
        if update.error:
            raise update.error

    def wait_until_ready(self, timeout: float) -> bool:
        started = self._started.wait(timeout)
        if self._state in ("failed", "closed"):
            raise self._failure or EngineError(self._reason())
        return started

    def close(self, timeout: float | None = None) -> None:
        """End open requests with an error, stop the ranks and wait for the driver's thread.

        The default `timeout` waits out a step that runs in this process.
        """
        self._closing.set()
        self._inbox.put(lambda: None)  # wakes an idle driver
        self._thread.join(timeout or self._options.step_timeout + _SHUTDOWN_GRACE_S)

    def _enqueue(self, scheduler: Scheduler, generation: Generation) -> None:
        self._updates.enqueue(scheduler, generation)
        if not self._updates.current:  # one that is held for an update cannot be put on trial
            self._recovery.inquiry.recognise_retries([generation])

    def _cancel(self, scheduler: Scheduler, generation: Generation) -> None:
        was_suspect = generation in self._recovery.inquiry.uncleared()
        self._updates.cancel(scheduler, generation)
        if was_suspect:  # its retry may have come first
            self._recovery.inquiry.recognise_retries(scheduler.waiting)

    def _take_over(self) -> None:
        """Settle what a driver that replaces another is, before any client can ask."""
        try:
            self._recovery.take_over(self._active)
        except Error as error:
            self._failure = error
            self._state = "failed"
        else:
            if self._budget.restarts.was_ready:
                self._state = "recovering"
                self._started.set()

    def _run(self) -> None:
        """The thread's whole life: start the ranks and serve, and do so again if one is lost."""
        try:
            while not self._failure:
                try:
                    self._start_ranks()
                    self._serve()
                except RankLost as lost:
                    self._prepare_restart(lost)
        except _Closing:
            pass
        except Error as error:
            self._failure = error
        except Exception as error:
            log.exception("The driver failed")
            self._failure = EngineError(f"the driver failed: {error!r}")
        finally:
            self._shut_down()
        if self._ranks.replaceable and not self._closing.wait(self._budget.retry_after_s):
            self._budget.allow_one_more()

    def _start_ranks(self) -> None:
        start = partial(self._recovery.start_ranks, self._active, self._on_progress)
        is_first = not self._budget.restarts.was_ready
        try:
            infos = start(self._active.plan.target.tensors.values() if is_first else ())
        except CheckpointError as error:
            self._drain_inbox()
            if not ((update := self._updates.current) and self._started.is_set()):
                raise
            self._ranks.stop()
            unproven = update.unproven_tensors()
            update.abandon_old_weights(error)
            infos = start(unproven)
        self._fit_to(infos)
        self._budget.note_ready()
        self._recovery.save_restarts()
        self._state = "ready"
        self._announce_variant()
        self._started.set()
        self._ledger.note_change()
        if (update := self._updates.current) and update.decided:
            self._updates.end(update)

    def _fit_to(self, infos: list[RankInfo]) -> None:
        self._infos = infos
        self._expert_imbalance = 0.0
        for variant in self._variants:
            variant.fit_to(infos)

    def _announce_variant(self) -> None:
        if self._state == "ready":  # ranks that are still loading hear of it when they are done
            self._ranks.use_variant(self._active.index)

    def _serve(self) -> None:
        """Schedule a step, run it and take in its result, over and over until the driver closes."""
        send = partial(self._ranks.step, meanwhile=self._run_postponed)
        isolation = self._recovery.isolation
        began = time.perf_counter()
        while not self._closing.is_set():
            self._drain_inbox()
            variant = self._active
            step = isolation.schedule(variant)
            if step and step.work:
                result = run_round(step, variant.scheduler.grammars, send)
                ended = time.perf_counter()
                self._expert_imbalance = result.expert_imbalance
                self._expert_copies += result.expert_copies
                isolation.complete(variant.scheduler, result, ended - began)
                began = ended  # so the time that `complete` took counts towards the next step
            else:
                self._run_postponed()
                if step is None:  # or else the open requests wait, as for their grammars
                    self._rest()
                began = time.perf_counter()
            self._budget.note_health()
            self._recovery.save_restarts()
        raise _Closing

    def _rest(self) -> None:
        """With no request to run: load a waiting update, or wait for a call and check the ranks."""
        if update := self._updates.current:
            self._load(update)
            return
        try:
            self._inbox.get(timeout=_IDLE_CHECK_S)()
        except queue.Empty:
            self._ranks.check()

    def _load(self, update: WeightUpdate) -> None:
        infos = update.load()
        self._recovery.check_ranks(self._active, infos)
        self._fit_to(infos)
        self._loaded = 1.0  # weights that stayed as they were have not been read
        self._ledger.note_change()  # so that clients know the weights before any delta of theirs
        self._updates.end(update)

    def _prepare_restart(self, lost: RankLost) -> None:
        """End the lost ranks and requeue every request, or raise if no restart is allowed."""
        if self._closing.is_set():
            raise _Closing
        self._run_postponed()
        self._recovery.note_loss(self._active, lost)
        self._state = "recovering" if self._budget.restarts.was_ready else "loading"
        self._ledger.note_change()
        self._recovery.save_restarts()
        self._ranks.drop(lost)
        for variant in self._variants:
            variant.scheduler.forget_ranks()

    def _shut_down(self) -> None:
        """Refuse further requests, end the open ones with an error, and stop the ranks."""
        with self._lock:
            self._state = "failed" if self._failure else "closed"
        self._started.set()
        self._ledger.note_change()
        self._drain_inbox()
        if update := self._updates.current:
            update.error = EngineError(self._reason())
            self._updates.end(update)
        self._active.fail_requests(self._reason())
        if self._failure:
            self._budget.save()
        self._ranks.stop()

    def _run_postponed(self) -> None:
        """Detokenize and deliver the last step's tokens."""
        while self._postponed:
            self._postponed.popleft()()

    def _drain_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _on_progress(self, share: float) -> None:
        """Note how far loading is. Every long wait calls this, so that closing can end it."""
        if self._closing.is_set():
            raise _Closing
        self._loaded = share
        update = self._updates.current
        if self._state != "ready" or (update and update.loading):
            self._drain_inbox()  # no step is in flight, so a cancellation need not wait

    def _refuse_if_ended(self) -> None:
        if self._state in ("failed", "closed"):
            raise EngineError(self._reason())

    def _reason(self) -> str:
        return str(self._failure or "the engine is closed")
