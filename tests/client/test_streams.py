"""Cancellation, the queue bound and isolation, with the driver in this process or in an actor."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from dist_specdec import EngineError, QueueFullError, RequestError
from dist_specdec.client.streams import AsyncStream
from tests.client.engines import PROMPTS, REQUESTS, start, token_ids

ENDLESS = {"prompt": PROMPTS[0], "max_tokens": 4000, "ignore_eos": True, "chain": 0}


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.cluster)])
def engine(request):
    if request.param == "ray":
        request.getfixturevalue("embedded_ray")
    with start(runtime=request.param, max_batch=3, max_queue=2) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(gemma):
    return token_ids([gemma.generate(**request) for request in REQUESTS])


def assert_idle(engine):
    """Counted in rounds: a short request ends long before an endless one that was left running."""
    engine.generate(PROMPTS[0], max_tokens=8)
    status = engine.status()
    assert (status.running, status.waiting, status.kv_usage) == (0, 0, 0)


def test_deltas_add_up_to_the_result(engine, expected):
    async def read_async():
        return [delta async for delta in engine.astream(**REQUESTS[0], logprobs=1)]

    whole = engine.generate(**REQUESTS[0], logprobs=1)
    assert asyncio.run(engine.agenerate(**REQUESTS[0])).token_ids == expected[0]
    for deltas in list(engine.stream(**REQUESTS[0], logprobs=1)), asyncio.run(read_async()):
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [token for delta in deltas for token in delta.token_ids] == expected[0]
        assert [each for delta in deltas for each in delta.logprobs] == whole.logprobs
        reasons = [delta.finish_reason for delta in deltas]
        assert reasons == [None] * whole.stats.rounds + [whole.finish_reason]


def test_a_cancelled_stream_ends_with_what_it_had_and_spares_its_batch_mate(engine, expected):
    stream, mate = engine.stream(**ENDLESS), engine.stream(**REQUESTS[1])
    deltas = [next(stream)]
    assert engine.status().kv_usage > 0
    stream.cancel()
    deltas += stream
    assert deltas[-1].finish_reason == stream.result.finish_reason == "cancelled"
    assert [token for delta in deltas for token in delta.token_ids] == stream.result.token_ids
    assert list(mate)[-1].result.token_ids == expected[1]
    assert_idle(engine)


def test_an_abandoned_stream_frees_its_pages(engine):
    for _ in engine.stream(**ENDLESS):
        break
    assert_idle(engine)
    engine.stream(**ENDLESS)
    assert_idle(engine)
    with engine.stream(**ENDLESS) as stream:
        next(stream)
    assert_idle(engine)


def test_an_abandoned_or_closed_async_stream_frees_its_pages(engine):
    async def main():
        async for _ in engine.astream(**ENDLESS):
            break
        assert_idle(engine)
        stream = engine.astream(**ENDLESS)
        await anext(stream)
        await stream.aclose()
        assert_idle(engine)
        assert [delta async for delta in stream][-1].finish_reason == "cancelled"

    asyncio.run(main())


def test_an_async_stream_closed_before_its_first_read_never_runs(engine):
    async def main():
        stream = engine.astream(**ENDLESS)
        await stream.aclose()
        first = await anext(stream)
        assert (first.finish_reason, first.token_ids) == ("cancelled", [])

    asyncio.run(main())


def test_a_cancelled_task_frees_its_pages(engine):
    async def main():
        task = asyncio.create_task(engine.agenerate(**ENDLESS))
        while not engine.status().running:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        return task

    assert asyncio.run(main()).cancelled()
    assert_idle(engine)


def test_a_task_cancelled_while_it_submits_cancels_the_request():
    entered, proceed, cancelled = threading.Event(), threading.Event(), threading.Event()

    def submit(deliver):
        entered.set()
        proceed.wait()
        return cancelled.set

    async def main():
        task = asyncio.ensure_future(anext(stream))
        await asyncio.to_thread(entered.wait)
        task.cancel()
        await asyncio.wait([task])
        proceed.set()

    stream = AsyncStream(submit)
    asyncio.run(main())
    assert cancelled.is_set()


def test_a_refused_async_stream_is_over(engine):
    async def main():
        stream = engine.astream([5000])
        with pytest.raises(RequestError, match="5000"):
            await anext(stream)
        assert await asyncio.wait_for(anext(stream, None), 10) is None

    asyncio.run(main())


def test_a_request_past_the_queues_bound_is_refused_at_once(engine):
    with ExitStack() as stack:
        streams = [stack.enter_context(engine.stream(**ENDLESS)) for _ in range(5)]
        with pytest.raises(QueueFullError, match=r"max_batch 3 \+ max_queue 2"):
            engine.generate(PROMPTS[0])
        next(streams[2])
        assert (engine.status().running, engine.status().waiting) == (3, 2)
        streams[4].cancel()
        assert [(d.finish_reason, d.token_ids) for d in streams[4]] == [("cancelled", [])]
        streams[4] = stack.enter_context(engine.stream(**ENDLESS))
    assert [list(stream)[-1].finish_reason for stream in streams] == ["cancelled"] * 5
    assert_idle(engine)


def test_generate_many_keeps_order_and_waits_for_room_in_the_queue(engine, expected):
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(engine.generate_many, [REQUESTS] * 2):
            assert token_ids(results) == expected
            assert [result.index for result in results] == list(range(len(REQUESTS)))


def test_bad_requests_do_not_harm_the_good_ones_among_them(engine, expected):
    class Text(str):
        """Local, so that no other process could rebuild it."""

    bad = [
        ([2, 1024], "id 1024"),
        ([2] * 4096, "4096 tokens"),
        ("\ud800", "Unicode"),
        ({"prompt": "Hi", "top_p": 2}, "top_p"),
        ({"prompt": "Hi", "stop": "\ud800"}, "stop"),
        ({"prompt": "Hi", "chat_template_kwargs": {"tools": [lambda: 0]}}, "chat_template_kwargs"),
        ([{"role": "user", "content": "Hi", "lock": threading.Lock()}], "message 1"),
        ([{"role": "user", "content": "Hi", "x": json.loads("[" * 600 + "]" * 600)}], "nested"),
        (None, "a prompt is"),
    ]
    mixed = [item for pair in zip(REQUESTS, bad, strict=False) for item in (pair[0], pair[1][0])]
    results = engine.generate_many(mixed)
    assert token_ids(results[::2]) == expected[: len(bad)]
    for result, (_, cause) in zip(results[1::2], bad, strict=True):
        assert result.finish_reason == "error" and cause in result.error
    odd = [Text("Hi"), [{"role": Text("user"), "content": Text("Hi")}], "Hi"]
    results = engine.generate_many(odd, max_tokens=4, chat_template_kwargs={"a": Text("b")})
    assert token_ids(results) == [results[2].token_ids] * 3
    assert_idle(engine)


def test_closing_the_engine_ends_its_streams_with_an_error():
    with start() as engine:
        stream = engine.stream(**ENDLESS)
    with pytest.raises(EngineError, match="closed"):
        list(stream)
    with pytest.raises(EngineError, match="closed"):
        engine.generate(PROMPTS[0])
