"""Draft trees never change the output, down to the bits of every node's logits."""

import json
from contextlib import contextmanager

import jsonschema
import pytest

from dist_specdec import ConfigError, RequestError
from dist_specdec.driver.speculation.auto_chain import ChainPolicy
from dist_specdec.driver.speculation.calibration import Calibrator
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.rank import recording
from dist_specdec.rank.loading import Rank
from dist_specdec.rank.verifier import Verifier
from tests.builders import local, plan, random_ids, threaded
from tests.client.test_structured import random_requests
from tests.models.mtp_models import TRAINED
from tests.rank.node_logits import NodeLogits, assert_plain_bits, off_the_first_branch
from tests.rank.requests import DRAFTS, REQUESTS
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PARAMS = {"max_tokens": 30, "seed": 1, "trace": True, "ignore_eos": True}
TEXT = [token for case in expected_cases(GEMMA_HEAD) for token in case["token_ids"]]
# Unlike shapes in one batch. The third request decodes plainly, and the last drafts a chain.
MIXED = [
    request | {"tree": tree} for request, tree in zip(REQUESTS, (15, 4, 9, 63, 0), strict=True)
]


@contextmanager
def watching_the_target(**options):
    seen = NodeLogits()
    with threaded(GEMMA, target_sampler=seen.sampler, dtype="bfloat16", **options) as (engine, _):
        yield engine, seen


@pytest.fixture(scope="module")
def plain():
    with watching_the_target(prefix_cache=True) as watched:
        yield watched


@pytest.fixture(scope="module")
def plain_results():
    requests = [request | {"chain": 0} for request in REQUESTS]
    with local(GEMMA, dtype="bfloat16") as engine:
        return engine.generate_many(requests, logprobs=2, **PARAMS)


@pytest.mark.native
@pytest.mark.parametrize("tp", [1, 2])
def test_every_nodes_logits_are_those_of_plain_decoding_of_its_path(tp, plain):
    """Trees cross a page's edge at 16, the window's at 32 and that of a span of keys at 256."""
    prompts = [(TEXT * 4)[start:][:length] for start, length in enumerate((12, 14, 28, 30, 252))]
    with watching_the_target(draft=GEMMA_HEAD, tp=tp, chain=5, tree=15) as (engine, seen):
        results = engine.generate_many(prompts, **PARAMS | {"max_tokens": 9, "temperature": 1})
    found = seen.take()
    assert {15, 16, 17, 31, 32, 33, 34, 255, 256, 257, 258} <= set(map(len, found))
    assert len(found) > 200 and len(off_the_first_branch(results)) >= 5
    assert_plain_bits(found, *plain)


@pytest.mark.native
def test_without_compaction_the_output_would_change(plain_results, monkeypatch):
    monkeypatch.setattr(NativeKernels, "keep_paths", lambda *_: None)
    with local(GEMMA, draft=GEMMA_HEAD, dtype="bfloat16") as engine:
        result = engine.generate(**MIXED[0], logprobs=2, **PARAMS)
    assert result.logprobs != plain_results[0].logprobs


@pytest.mark.native
@pytest.mark.parametrize("name", DRAFTS)
def test_trees_give_plain_output_and_the_same_drafts_however_they_run(
    name, plain_results, monkeypatch
):
    monkeypatch.setattr(recording, "RECURRENCES", 0)
    monkeypatch.setattr(Calibrator, "observe", lambda *_: None)  # which follows the batch's order

    def traces(**options):
        with threaded(GEMMA, draft=DRAFTS[name], dtype="bfloat16", **options) as (engine, _):
            results = engine.generate_many(MIXED, logprobs=2, **PARAMS)
        assert [(r.token_ids, r.logprobs) for r in results] == [
            (r.token_ids, r.logprobs) for r in plain_results
        ]
        assert len(off_the_first_branch(results)) >= 5
        return [result.trace for result in results]

    recorded = traces()
    assert traces(graphs=False, max_batch_tokens=24) == recorded  # beside prefills, so in halves
    if name == "eagle3":
        assert traces(tp=2, draft_tp=1) == traces(draft_placement="dedicated") == recorded
    monkeypatch.setattr(Kernels, "capturable", True)  # padded, as on a GPU
    monkeypatch.setattr(recording, "_FREE_ROWS", 512)
    assert traces() == recorded


@pytest.mark.native
@pytest.mark.parametrize("name", DRAFTS)
def test_auto_gives_plain_output_when_it_stops_within_rounds(name, plain_results, monkeypatch):
    """Drafts are made to look cheap, as on these small models they are not."""
    economy = "dist_specdec.driver.speculation.economy.Economy"
    monkeypatch.setattr(f"{economy}.seconds_a_pass", lambda self, *_: 1e-5)
    monkeypatch.setattr(ChainPolicy, "stopping_pays", lambda *_: True)
    monkeypatch.setattr(f"{economy}.price_of_rows", lambda _, rows, added: 0.15 * added)
    monkeypatch.setattr("dist_specdec.driver.speculation.cost.PassCost.seconds", lambda *_: 1e-3)
    requests = [request | {"chain": "auto", "tree": None} for request in MIXED[:4]] + MIXED[4:]
    with threaded(GEMMA, draft=DRAFTS[name], dtype="bfloat16", boost=True) as (engine, ranks):
        results = engine.generate_many(requests, logprobs=2, **PARAMS)
    assert [r.logprobs for r in results] == [r.logprobs for r in plain_results]
    assert sum(bool(step.prices) for step in ranks.steps) >= 5
    assert len({len(each["proposed"]) for each in results[0].trace}) >= 3


def test_a_round_with_a_tree_is_one_call_into_c(monkeypatch):
    calls, rounds, run, step = [], [], Caller._run, Rank.step

    def counted(rank, message):
        calls.clear()
        result = step(rank, message)
        if message.searches and message.work[0].start > 8 and not message.pages:
            rounds.append(len(calls))
        return result

    monkeypatch.setattr(Caller, "_run", lambda *a: calls.append(a) or run(*a))
    monkeypatch.setattr(Rank, "step", counted)
    with local(GEMMA, draft=GEMMA_HEAD, chain=3, tree=7) as engine:
        sampled = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1, "max_tokens": 60}
        engine.generate(random_ids(8), **PARAMS | sampled)
    assert len(rounds) > 5 and set(rounds) == {1}


@pytest.mark.native
def test_trees_obey_a_grammar():
    requests = random_requests(12)
    with local(GEMMA, draft=GEMMA_HEAD, dtype="bfloat16", boost=True) as engine:
        expected = engine.generate_many(requests, chain=0, max_tokens=40)
        results = engine.generate_many(requests, chain=4, tree=15, max_tokens=40, trace=True)
    assert [r.token_ids for r in results] == [r.token_ids for r in expected]
    assert len(off_the_first_branch(results)) >= 10
    finished = [(r, q) for r, q in zip(results, requests, strict=True) if r.finish_reason == "stop"]
    assert len(finished) >= 6
    for result, request in finished:
        jsonschema.validate(json.loads(result.text), request["json_schema"])


@pytest.mark.native
@pytest.mark.parametrize(("name", "memory"), [("eagle3", "700KiB"), ("model", "1400KiB")])
def test_pages_that_trees_wrote_serve_the_prefix_cache_and_survive_preemption(name, memory):
    options = {"draft": DRAFTS[name], "dtype": "bfloat16", "chain": 5, "tree": 31}
    params = PARAMS | {"temperature": 1, "max_tokens": 60, "logprobs": 1}
    prompts = [TEXT[start:][:20] for start in range(0, 40, 10)]
    with local(GEMMA, prefix_cache=True, kv_cache_memory=memory, **options) as engine:
        firsts = engine.generate_many(prompts, **params)
        longer = prompts[-1] + firsts[-1].token_ids
        second = engine.generate(longer, **params)
    assert any(result.stats.preemptions for result in firsts) and second.stats.cached_tokens >= 48
    with local(GEMMA, dtype="bfloat16") as engine:
        expected = engine.generate_many([*prompts, longer], **params)
    assert [r.logprobs for r in (*firsts, second)] == [r.logprobs for r in expected]


def test_padding_takes_no_round_beyond_the_nodes_that_buffers_are_sized_for(monkeypatch):
    """Five trees of 25 would be padded to six, which is 156 nodes of 136."""
    monkeypatch.setattr(Kernels, "capturable", True)
    sizes, verify = [], Verifier.verify
    monkeypatch.setattr(Verifier, "verify", lambda *a: sizes.append(len(a[1].nodes)) or verify(*a))
    with local(GEMMA, draft=GEMMA_HEAD, max_batch=8, chain=4, tree=31, max_seq_len=64) as engine:
        engine.generate_many([random_ids(3, n) for n in range(5)], logprobs=1, max_tokens=12)
    assert 5 * 26 in sizes and max(sizes) <= 8 * 17


def test_a_tree_runs_up_to_the_last_position():
    with local(GEMMA, draft=GEMMA, max_seq_len=48, chain=8, tree=63) as engine:
        found, expected = (engine.generate(TEXT[:20], chain=c, ignore_eos=True) for c in (8, 0))
    assert found.token_ids == expected.token_ids and len(found.token_ids) == 28


def test_a_suffix_match_is_one_more_branch():
    """The target repeats ids that its head cannot say, or does not expect."""
    loop = random_ids(6)
    request = {"prompt": loop * 5, "max_tokens": 8, "trace": True, "chain": 3, "tree": 9}
    with local(GEMMA, draft=GEMMA_HEAD, boost=True) as engine:
        first = engine.generate(**request).token_ids[0]
        request["prompt"] = [*loop * 5, first, 7, 8, 9, *loop * 5]
        result = engine.generate(**request)
    proposed, parents = result.trace[0]["proposed"], result.trace[0]["parents"]
    assert result.token_ids[0] == first and len(proposed) == 9
    assert parents[proposed.index(7)] == -1 and parents[proposed.index(8)] == proposed.index(7)
    assert len(set(zip(parents, proposed, strict=True))) == 9 and parents.count(-1) > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "a tree needs a drafter"),
        ({"method": "suffix"}, "a tree needs a drafter"),
        ({"draft": GEMMA_HEAD, "tree": 64}, "tree.*63"),
        ({"method": "tests.drafters.test_external:Recorder"}, "proposes only chains"),
    ],
)
def test_a_tree_that_cannot_be_grown_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        plan(GEMMA, **{"tree": 7} | options)


def test_a_request_for_a_tree_is_refused_where_there_can_be_none():
    options = {"method": "mtp", "tokenizer_path": GEMMA, "draft_option": {"depths": 2}}
    with local(TRAINED, **options) as engine:
        with pytest.raises(RequestError, match=r"tree cannot be used: .* only chains"):
            engine.generate([2, 3], tree=4)
        assert engine.generate([2, 3], tree=0, max_tokens=4).finish_reason != "error"
