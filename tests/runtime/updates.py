"""For tests of `update_weights`: fine-tunes, and real ranks on threads at the end of real links."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import dist_specdec
from dist_specdec.driver import loop
from dist_specdec.driver.update import WeightUpdate
from dist_specdec.rank import loading
from dist_specdec.runtime import rank_service
from dist_specdec.runtime.link import LOOPBACK, Listener
from dist_specdec.runtime.linked_ranks import LinkedRanks
from tests.builders import ThreadRanks, plan, random_ids, read_tensors, variant

REQUESTS = [
    {"prompt": random_ids(20, index), "temperature": index % 2, "seed": index}  # over a page each
    for index in range(3)
]
PARAMS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 2}
OPTIONS = {"tp": 2, "prefix_cache": True, "chain": 3}
PATIENCE = 60  # seconds for what takes a fraction of one


def tuned(source, folder, seed=0):
    """Save a checkpoint with every weight moved by about a tenth, over whatever `folder` held."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: (old * (1 + 0.1 * torch.randn(old.shape, generator=generator))).to(old.dtype)
        for name, old in sorted(read_tensors(source).items())
        if old.is_floating_point()
    }
    shutil.rmtree(folder, ignore_errors=True)
    return variant(source, folder, tensors=tensors)


def outputs(results):
    assert [result.error for result in results] == [None] * len(results)
    return [(result.token_ids, result.logprobs) for result in results]


def answers(engine):
    return outputs(engine.generate_many(REQUESTS, **PARAMS))


def open_streams(engine):
    return [engine.stream(**request, **PARAMS) for request in REQUESTS]


def came_from(checkpoint, streams):
    """Whether the streams give this checkpoint's answers, each delta under its fingerprint."""
    assert {delta.fingerprint for stream in streams for delta in stream} == {checkpoint.id}
    return outputs([stream.result for stream in streams]) == checkpoint.answers


def begin_update(engine, **sources):
    """Call `update_weights` on a thread. Returns its future, once new requests wait for it."""
    accepted = threading.Event()

    def announced(*arguments):  # the driver calls this under the lock that `submit` takes
        accepted.set()
        return WeightUpdate(*arguments)

    pool = ThreadPoolExecutor(1)
    with mock.patch.object(loop, "WeightUpdate", announced):
        future = pool.submit(engine.update_weights, **sources)
        assert accepted.wait(PATIENCE)
    pool.shutdown(wait=False)
    return future


class Gate:
    """A place where threads wait while it is shut."""

    def __init__(self):
        self._open, self._reached = threading.Event(), threading.Event()
        self._open.set()

    def pass_through(self):
        if not self._open.is_set():
            self._reached.set()
        assert self._open.wait(PATIENCE)

    def await_arrival(self):
        assert self._reached.wait(PATIENCE)

    @contextmanager
    def shut(self):
        self._reached.clear()
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()


class LinkedThreads(LinkedRanks):
    """Replaceable ranks, each a thread named `rank N`. Every step passes `gate` first."""

    replaceable = True

    def __init__(self, plan, own_plans):
        super().__init__(plan.options.step_timeout)
        self._own_plans = own_plans  # by rank, for those that planned for themselves
        self.plan, self.gate, self.ends = plan, Gate(), {}

    def spawn(self, progress):
        self.peers = ThreadRanks(self.plan)
        listeners = [Listener(LOOPBACK, PATIENCE) for _ in self.plan.placement.world]
        for index, listener in enumerate(listeners):
            threading.Thread(
                target=self._serve, args=(listener, index), name=f"rank {index}", daemon=True
            ).start()
        return [listener.endpoint for listener in listeners]

    def restart_on(self, plan):
        self.plan = self.plan.with_weights_of(plan)

    def step(self, step, meanwhile):
        self.gate.pass_through()
        return super().step(step, meanwhile)

    def kill(self, rank):
        self.ends[rank].close()

    def stop(self):
        super().stop()
        for barrier, _ in self.peers._meetings.values():
            barrier.abort()

    def _serve(self, listener, index):
        link = self.ends[index] = rank_service.accept_driver(listener)
        rank_service.serve_rank(
            link, self._own_plans.get(index, self.plan), index, 0, 1, lambda: None
        )


@contextmanager
def linked(target, own_plans=None, **options):
    """Yields a handle on an engine at TP 2 with a prefix cache, and its `LinkedThreads`."""
    ranks = LinkedThreads(plan(target, **OPTIONS | options), own_plans or {})
    with (
        mock.patch.object(loading, "form_groups", lambda *given: ranks.peers._groups(*given)),
        mock.patch("torch.set_num_threads"),
        mock.patch("torch.get_num_threads", return_value=1),
        ExitStack() as stack,
    ):
        driver = loop.Driver(ranks.plan, ranks)
        stack.callback(driver.close)
        assert driver.wait_until_ready(PATIENCE)
        with dist_specdec.Engine(driver, stack) as engine:
            yield engine, ranks
