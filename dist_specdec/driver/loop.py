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
from dist_specdec.driver.restarts import Restarts
from dist_specdec.driver.rounds import run_round
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.driver.update import WeightUpdate
from dist_specdec.driver.variant import Variant
from dist_specdec.errors import CheckpointError, EngineError, Error, QueueFullError, RequestError
from dist_specdec.planning.updating import plan_update
from dist_specdec.results import Delta, RankInfo, State, Status
from dist_specdec.text.grammar import Grammars
from dist_specdec.text.stream import TextStream, special_ids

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
    is lost, all are restarted, and open requests go on from the tokens that they have emitted.
    """

    def __init__(self, plan: Plan, ranks: Ranks, ledger: Ledger | None = None) -> None:
        self._ledger = ledger or Ledger()
        self._options = plan.options
        self._ranks = ranks
        self._variants = [Variant(index, variant) for index, variant in enumerate(plan.variants)]
        self._active = self._variants[0]
        self._special = special_ids(self._active.encoder.tokenizer)
        self._grammars = Grammars(self._active.encoder.tokenizer, plan.target)
        # Other threads reach the schedulers only through this. Its `put` is safe in a finaliser.
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._postponed: deque[Callable[[], None]] = deque()  # until the ranks are computing
        self._lock = threading.Lock()  # for `_open`, and for `_state` against `submit`
        self._open = 0  # requests that were submitted and have not finished
        self._state: State = "loading"
        self._closing = False
        self._started = threading.Event()  # the first start is over, for better or worse
        self._failure: Error | None = None
        self._infos: list[RankInfo] = []
        self._loaded = 0.0  # the share of loading that is done
        inherited = self._ledger.inherited_restarts()
        self._replaces_a_driver = inherited is not None
        self._restarts = inherited or Restarts()
        self._update: WeightUpdate | None = None  # the one that new requests wait for
        self._update_turn = threading.Lock()  # each update is planned on the last one's outcome
        self._last_update: WeightUpdate | None = None  # which may still be in the inbox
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

        scheduler = self._active.scheduler
        generation = self._make_generation(request, deliver_and_count)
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
        running = len(self._active.scheduler.running)
        pools = self._active.scheduler.pools
        status = Status(
            state=self._state,
            ranks=self._infos,
            loaded=self._loaded,
            restarts=self._restarts.total,
            running=running,
            waiting=max(0, self._open - running),
            kv_usage=max(1 - pool.free / pool.size for pool in pools),
            max_seq_len=self._active.plan.max_seq_len,
            max_batch=self._options.max_batch,
            error=str(self._failure) if self._failure else None,
            silent_ranks=self._ranks.silent(),
            fingerprint=self._active.fingerprint,
            updating=self._update is not None,
            driver_pids=[os.getpid()],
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

        self._update_to(planned)

    def follow_update(self, updated: Plan) -> None:
        """Load the weights that another replica has checked and switched to, and wait for that."""
        self._update_to(lambda served: served.with_weights_of(updated))

    def _update_to(self, planned: Callable[[Plan], Plan]) -> None:
        with self._update_turn:
            if self._last_update:  # it goes on even if its caller was interrupted
                self._last_update.over.wait()
            self._refuse_if_ended()
            plan = planned(self._active.plan)
            with self._lock:
                self._refuse_if_ended()
                update = self._last_update = WeightUpdate(plan, self._active, self._ranks)
                self._inbox.put(partial(self._begin_update, update))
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
        self._closing = True
        self._inbox.put(lambda: None)  # wakes an idle driver
        self._thread.join(timeout or self._options.step_timeout + _SHUTDOWN_GRACE_S)

    def _make_generation(self, request: Request, deliver: Deliver) -> Generation:
        encoder = self._active.encoder
        plan = self._active.plan
        text = TextStream(
            encoder.tokenizer, self._special, request.params.stop, request.kept_tokens
        )
        prompt = request.progress.prompt if request.progress else encoder.encode(request)
        if request.params.tree and plan.why_no_trees:
            raise RequestError(f"tree cannot be used: {plan.why_no_trees}")
        grammar = self._grammars.for_request(request, prompt)
        start = encoder.framing.start(request.params)
        postpone = self._postponed.append
        return Generation(request, prompt, plan, text, deliver, grammar, start, postpone)

    def _enqueue(self, scheduler: Scheduler, generation: Generation) -> None:
        (self._update.held if self._update else scheduler.waiting).append(generation)

    def _cancel(self, scheduler: Scheduler, generation: Generation) -> None:
        if self._update and generation in self._update.held:
            self._update.held.remove(generation)
            generation.finish("cancelled")
        else:
            scheduler.end(generation, "cancelled")

    def _begin_update(self, update: WeightUpdate) -> None:
        self._update = update

    def _end_update(self, update: WeightUpdate) -> None:
        self._update = None
        update.end()

    def _run(self) -> None:
        """The thread's whole life: start the ranks and serve, and do so again if one is lost."""
        try:
            self._ledger.save_restarts(self._restarts)
            if self._replaces_a_driver:
                self._prepare_restart(RankLost("the driver was lost"))
            while True:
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

    def _start_ranks(self) -> None:
        try:
            self._infos = self._ranks.start(self._on_progress)
        except CheckpointError as error:
            self._drain_inbox()
            if not (self._update and self._started.is_set()):
                raise
            self._ranks.stop()
            self._update.abandon_old_weights(error)
            self._infos = self._ranks.start(self._on_progress)
        for variant in self._variants:
            variant.fit_to(self._infos)
        self._state = "ready"
        self._announce_variant()
        self._started.set()
        self._restarts.was_ready = True
        self._ledger.save_restarts(self._restarts)
        self._ledger.note_change()
        if self._update and self._update.decided:
            self._end_update(self._update)

    def _announce_variant(self) -> None:
        if self._state == "ready":  # ranks that are still loading hear of it when they are done
            self._ranks.use_variant(self._active.index)

    def _serve(self) -> None:
        """Schedule a step, run it and take in its result, over and over until the driver closes."""
        send = partial(self._ranks.step, meanwhile=self._run_postponed)
        began = time.perf_counter()
        while not self._closing:
            self._drain_inbox()
            scheduler = self._active.scheduler
            if scheduler.busy:
                step = scheduler.schedule()
                grammars = {
                    sequence.slot: sequence.generation.grammar
                    for sequence in scheduler.running
                    if sequence.generation.grammar
                }
                result = run_round(step, grammars, send)
                ended = time.perf_counter()
                scheduler.complete(step, result, ended - began)
                began = ended  # so the time that `complete` took counts towards the next step
            elif self._update:
                self._update.load()
                self._loaded = 1.0  # weights that stayed as they were have not been read
                self._end_update(self._update)
                began = time.perf_counter()
            else:
                self._run_postponed()
                try:
                    self._inbox.get(timeout=_IDLE_CHECK_S)()
                except queue.Empty:
                    self._ranks.check()
                began = time.perf_counter()
        raise _Closing

    def _prepare_restart(self, lost: RankLost) -> None:
        """Stop the surviving ranks and requeue every request, or raise if no restart is allowed."""
        if self._closing:
            raise _Closing
        if not self._ranks.replaceable:
            raise lost
        if self._restarts.total >= self._options.max_restarts:
            raise EngineError(f"{lost}; max_restarts ({self._options.max_restarts}) is used up")
        self._restarts.total += 1
        self._state = "recovering" if self._restarts.was_ready else "loading"
        self._run_postponed()
        self._ledger.note_change()
        self._ledger.save_restarts(self._restarts)
        log.warning("%s; restart %d of %d", lost, self._restarts.total, self._options.max_restarts)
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
        if self._update:
            self._update.error = EngineError(self._reason())
            self._end_update(self._update)
        self._active.fail_requests(self._reason())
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
        if self._closing:
            raise _Closing
        self._loaded = share
        if self._state != "ready" or (self._update and self._update.loading):
            self._drain_inbox()  # no step is in flight, so a cancellation need not wait

    def _refuse_if_ended(self) -> None:
        if self._state in ("failed", "closed"):
            raise EngineError(self._reason())

    def _reason(self) -> str:
        return str(self._failure or "the engine is closed")
