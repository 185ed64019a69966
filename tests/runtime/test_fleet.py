"""Where a client puts its requests, and where it moves them, over drivers that the test scripts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import dist_specdec
from dist_specdec import Engine, EngineError, QueueFullError, RequestError
from dist_specdec.config.plan import Edition
from dist_specdec.runtime import remote_driver
from dist_specdec.runtime.replicas import replica
from tests.runtime.faults import eventually
from tests.runtime.fleets import PROMPT_IDS, InProcess, ScriptedDriver, fleet_of
from tests.support import GEMMA

pytestmark = pytest.mark.timeout(60)

NEW = {"fingerprint": "new", "checksum": "new", "edition": Edition(1, "a")}


@pytest.fixture(autouse=True)
def patient_statuses(monkeypatch):
    """However busy the machine is, a status is then an answer and not an earlier report."""
    monkeypatch.setattr("dist_specdec.runtime.replicas.fleet._STATUS_S", 30)
    monkeypatch.setattr("dist_specdec.runtime.replicas.fleet._LAGGARD_S", 30)


@contextmanager
def replicas(count):
    processes = [InProcess(ScriptedDriver) for _ in range(count)]
    with fleet_of(*processes) as fleet, Engine(fleet, ExitStack()) as engine:
        eventually(lambda: len(engine.status().driver_pids) == count)
        yield engine, *processes


@pytest.fixture
def pair():
    with replicas(2) as made:
        yield made


@pytest.fixture
def begun(pair):
    """A stream that has had token 1 from the first replica."""
    engine, first, _ = pair
    stream = engine.stream("Hello")
    first.driver.open[0].emit(1)
    assert next(stream).token_ids == [1]
    return stream


def arrival(process):
    return eventually(lambda: process.driver.open)[0]


def settle(engine):
    """Once this returns, the client has acted on every report so far."""
    return engine.status()


FAULTS = {
    "the driver dies": lambda process: process.kill(),
    "the driver freezes": lambda process: process.freeze(),
    "a rank is lost": lambda process: process.driver.become(state="recovering"),
    "a rank freezes": lambda process: process.driver.become(silent_ranks=[0]),
    "it fails for good": lambda process: process.driver.become(state="failed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stream_goes_on_in_the_other_replica(pair, begun, fault):
    _, first, second = pair
    [left] = first.driver.open
    FAULTS[fault](first)
    moved = arrival(second)
    assert (moved.request.progress.prompt, moved.request.progress.tokens) == (PROMPT_IDS, (1,))
    assert moved.request.params.seed == left.request.params.seed is not None
    eventually(lambda: not left.is_open)
    moved.emit(2)
    moved.end()
    assert [delta.token_ids for delta in begun] == [[2], []]
    result = begun.result
    assert (result.token_ids, result.text, result.stats.preemptions) == ([1, 2], "<1><2>", 1)


def test_what_a_driver_sends_after_its_request_has_left_is_ignored(pair, begun):
    engine, first, second = pair
    [left] = first.driver.open
    left.end = lambda *_: None  # it has not heard of the cancellation
    first.driver.become(silent_ranks=[0])
    moved = arrival(second)
    left.emit(2)
    settle(engine)
    moved.emit(2)
    moved.end()
    list(begun)
    assert begun.result.token_ids == [1, 2]


def test_with_one_replica_requests_wait_for_the_next_driver():
    with replicas(1) as (engine, only), ThreadPoolExecutor() as pool:
        engine._driver.use_variant(2)
        answer, cancelled = pool.submit(engine.generate, "Hello"), engine.stream("Never mind")
        eventually(lambda: len(only.driver.open) == 2)
        for each in only.driver.open:
            each.emit(1)
        settle(engine)
        only.kill()
        eventually(lambda: engine.status().waiting == 2)
        status = engine.status()
        assert (status.state, status.ranks, status.driver_pids) == ("recovering", [], [])
        cancelled.cancel()
        assert list(cancelled)[-1].finish_reason == "cancelled"
        assert cancelled.result.token_ids == [1]
        only.restart()
        resumed = arrival(only)
        resumed.emit(2)
        resumed.end()
        assert (answer.result().token_ids, only.driver.variant) == ([1, 2], 2)
        assert len(only.driver.requests) == 1


def test_a_link_that_breaks_is_dialled_again():
    with replicas(1) as (engine, only):
        stream = engine.stream("Hello")
        only.cut_links()
        again = eventually(lambda: only.driver.requests[1:])[0]
        again.emit(1)
        assert next(stream).token_ids == [1]


def test_a_request_that_may_be_crashing_ranks_moves_once_until_it_is_well_past_the_place(
    pair, begun
):
    engine, first, second = pair
    first.driver.become(state="recovering")
    moved = arrival(second)
    moved.emit(2)  # as any prefill does
    first.driver.become(state="ready")
    second.driver.become(state="recovering")
    settle(engine), settle(engine)
    assert moved.is_open and not first.driver.open
    second.driver.become(state="ready")
    for token in range(3, 40):
        moved.emit(token)
    second.driver.become(state="recovering")
    assert arrival(first).request.progress.tokens == tuple(range(1, 40))


def test_a_request_that_waits_on_a_recovering_replica_goes_to_the_first_that_is_ready(pair):
    engine, first, second = pair
    for each in (first, second):
        each.driver.become(state="recovering")
    settle(engine)
    stream = engine.stream("Hello")
    second.driver.become(state="ready")
    arrival(second).emit(1)
    assert next(stream).token_ids == [1]


def test_a_request_that_kills_every_driver_that_reads_it_fails_alone():
    def doomed():
        def on_submit(request):
            if request.prompt == "poison":
                killed.append(request)
                only.kill()
                only.restart()

        driver = ScriptedDriver()
        driver.on_submit = on_submit
        return driver

    killed, only = [], InProcess(doomed)
    with fleet_of(only) as fleet, Engine(fleet, ExitStack()) as engine:
        bystander = engine.stream("Hello")
        with pytest.raises(RequestError, match="3 drivers in a row died"):
            engine.generate("poison")
        eventually(lambda: engine.status().running == 1)
        arrival(only).emit(1)
        assert (next(bystander).token_ids, len(killed)) == ([1], 3)


def test_the_engine_fails_only_with_its_last_replica(pair, begun):
    engine, first, second = pair
    assert engine._driver.wait_until_ready(0)
    first.driver.become(state="failed")
    arrival(second)
    status = engine.status()
    assert [each.state for each in (status, *status.replicas)] == ["ready", "failed", "ready"]
    assert engine._driver.wait_until_ready(0)
    second.driver.become(state="failed")
    for call in (lambda: list(begun), lambda: engine.generate("Hello")):
        with pytest.raises(EngineError, match="used up"):
            call()
    assert (begun.result.token_ids, engine.status().state) == ([1], "failed")


def test_a_first_start_needs_every_replica_but_attaching_needs_one(pair):
    engine, first, second = pair
    second.driver.become(state="failed")
    settle(engine)
    with pytest.raises(EngineError, match="used up"):
        engine._driver.wait_until_ready(0)
    with fleet_of(first, second, is_starting=False) as attached:
        assert attached.wait_until_ready(0)


def test_a_full_queue_is_an_error_only_if_every_replica_has_one(pair):
    engine, first, second = pair

    def refuse(request):
        raise QueueFullError("the queue is full")

    first.driver.on_submit = refuse
    streams = [engine.stream("Hello") for _ in range(3)]
    assert len(second.driver.open) == len(streams)
    second.driver.on_submit = refuse
    with pytest.raises(QueueFullError):
        engine.stream("Hello")


def test_load_is_shared_and_another_clients_counts(pair):
    engine, first, second = pair
    for _ in range(4):
        first.driver.submit(None, lambda delta: None)
    first.driver.become()
    settle(engine)
    streams = [engine.stream(f"Question {number}") for number in range(6)]
    assert (len(first.driver.open), len(second.driver.open)) == (5, len(streams) - 1)


def test_the_status_sums_the_replicas_up(pair, begun):
    engine, _, second = pair
    second.driver.become(silent_ranks=[0])
    status = engine.status()
    assert [(rank.replica, rank.rank) for rank in status.ranks] == [(0, 0), (1, 0)]
    assert (status.max_batch, status.running, status.silent_ranks) == (16, 1, [1])
    assert [(each.running, each.silent_ranks) for each in status.replicas] == [(1, []), (0, [0])]


def test_a_frozen_driver_shows_as_silent_ranks_and_cannot_hold_up_a_cancellation(monkeypatch):
    with replicas(1) as (engine, only):
        stream = engine.stream("Hello")
        only.driver.open[0].end = lambda *_: None
        only.freeze()
        monkeypatch.setattr(replica, "SILENT_S", 0.1)
        stream.cancel()
        assert next(stream).finish_reason == "cancelled"
        assert engine.status().silent_ranks == [0]


def test_a_driver_is_killed_only_if_it_stays_frozen(monkeypatch):
    monkeypatch.setattr(replica, "SILENT_S", 0.1)
    with replicas(1) as (engine, only):
        only.freeze()
        eventually(lambda: engine._driver._replicas[0].is_silent)
        only.kill()  # as another client may have it
        eventually(lambda: engine.status().state == "recovering" and only.patience)
        assert only.patience == replica.START_S
        monkeypatch.setattr(remote_driver, "SILENCE_S", 2)
        only.restart()
        eventually(lambda: engine.status().driver_pids)
        frozen, only.hangs = only.driver, True
        only.freeze()
        eventually(lambda: only.driver is not frozen)


@pytest.mark.parametrize("fingerprint", ["new", "old"])  # which may miss a change to a few values
def test_a_stream_never_goes_on_with_other_weights(pair, begun, fingerprint):
    engine, first, second = pair
    second.driver.become(**NEW | {"fingerprint": fingerprint})
    settle(engine)
    first.driver.become(state="recovering", updating=True)
    settle(engine), settle(engine)
    assert not second.driver.requests  # it waits for the replica that has its weights
    first.kill()
    arrival(second).emit(2)
    with pytest.raises(EngineError, match="weights that it began on"):
        next(begun)
    assert begun.result.token_ids == [1]


def test_an_update_holds_new_requests_and_returns_once_every_replica_has_followed(pair):
    engine, first, second = pair
    loaded = threading.Event()

    def update_weights(target, draft):
        first.driver.become(updating=True)
        loaded.wait()
        first.driver.become(updating=False, **NEW)

    first.driver.update_weights = update_weights
    with ThreadPoolExecutor() as pool:
        update = pool.submit(engine.update_weights, "org/tuned")
        eventually(
            lambda: all(each.report.status.updating for each in engine._driver._replicas[:1])
        )
        streams = [engine.stream("Hello") for _ in range(2)]
        loaded.set()
        eventually(lambda: engine.status().replicas[0].fingerprint == "new")
        streams += [engine.stream("Hello") for _ in range(2)]
        assert engine.status().updating and not update.done()
        second.driver.become(**NEW)
        update.result()
    assert (len(first.driver.open), engine.status().updating) == (len(streams), False)


def test_replicas_need_ray():
    with pytest.raises(dist_specdec.ConfigError, match="replicas need the ray runtime"):
        dist_specdec.start(GEMMA, runtime="local", replicas=2)
