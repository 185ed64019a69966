"""The scheduler over simulated ranks that check every KV row they read."""

import random
from dataclasses import replace

import pytest

from dist_specdec.config.caches import PAGE, CacheGroup
from dist_specdec.driver import scheduler as scheduling
from dist_specdec.driver.block_table import BlockTable, PageKeys
from dist_specdec.driver.draft_cursor import MAX_LAG, DraftCursor
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.driver.sequence import RunningSequence
from dist_specdec.protocol import Outcome, StepResult
from tests.driver.simulation import KINDS, VOCAB, Costs, Simulation, plain_output, simulated_plan

DRAFTERS = [None, "eagle3", "model"]
# Groups with unequal pages, so that a block holds several of the smaller: full, sliding, or both.
UNEQUAL = [(32,) * 5 + (None,), (20,) + (None,) * 3, (17,) * 2 + (None,) * 3, (None,) * 4]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=count)


def random_simulation(rng, drafter, **ranks):
    plan = simulated_plan(
        drafter,
        **ranks,
        windows=rng.choice([(None,), (8, None), (32, None), (17, 33, None), (20,), *UNEQUAL]),
        draft_windows=rng.choice([(None,), (None,), (16, None), (24,)]),
        draft_placement=rng.choice(["colocated", "colocated", "dedicated"]),
        draft_limit=rng.choice([4096, 4096, 70]),
        blocks=rng.choice([14, 24, 40, 100]),
        chain=rng.choice(["auto", "auto", 1, 4, 16]),
        max_batch=rng.choice([1, 3, 8]),
        max_batch_tokens=rng.choice([2, 7, 16, 64]),
        min_match=rng.choice([0, 0, 1, 3]),
        prefix_cache=rng.random() < 0.85,
    )
    costs = Costs(draft=rng.choice([1e-3, 20e-3]))
    return Simulation(plan, rng.choice([0, 0.5, 0.9, 1]), costs, stops=rng.random() < 0.5)


def random_prompt(rng, jobs, longest):
    """Often an earlier conversation, continued, cut near a page's edge or with one edit."""
    stem = rng.choice(jobs).generation.tokens if jobs and rng.random() < 0.8 else []
    stem = stem[PAGE * (rng.random() < 0.1) :]  # the same pages, after other tokens
    cut = rng.choice([len(stem), PAGE * rng.randint(1, 6) + rng.randint(-1, 1)])
    fresh = tokens(rng.choice([0, 1, 5, 40]), rng.random())
    prompt = (stem[:cut] + fresh)[:longest] or [1]
    if rng.random() < 0.2:
        prompt[rng.randrange(len(prompt))] = 1
    return prompt


def random_traffic(drafter, seed, **ranks):
    rng = random.Random(seed)
    simulation = random_simulation(rng, drafter, **ranks)
    scheduler, plan = simulation.scheduler, simulation.plan
    jobs, expected, cancelled = [], [], set()
    for _ in range(20_000):
        if len(jobs) < 14 and rng.random() < 0.15:
            prompt = random_prompt(rng, jobs, min(plan.max_seq_len - 1, 200))
            seed, count = rng.randrange(2), rng.choice([1, 2, 9, 40, 120])
            chain = rng.choice([None, None, None, 0, 2, 7, "auto"])
            shape = {"chain": chain, "tree": rng.choice([None, None, None, None, 0, 5, 40])}
            jobs.append(simulation.submit(prompt, seed=seed, max_tokens=count, **shape))
            expected.append(plain_output(prompt, seed, min(count, plan.max_seq_len - len(prompt))))
        if jobs and rng.random() < 0.02:
            generation = rng.choice(jobs).generation
            cancelled |= set() if generation.finished else {generation}
            scheduler.end(generation, "cancelled")
        if rng.random() < 0.004:
            simulation.crash()
        if scheduler.busy:
            simulation.step()
            simulation.audit()
        elif len(jobs) == 14:
            break
    assert not scheduler.busy, "requests that never end"
    simulation.audit()
    assert simulation.ranks.most_taps <= MAX_LAG + plan.options.max_batch_tokens + 2 * 17
    for job, plain in zip(jobs, expected, strict=True):
        output = job.result.token_ids
        assert len(job.deltas) == 1
        assert (job.result.finish_reason == "cancelled") == (job.generation in cancelled)
        assert output == (plain[: len(output)] if job.generation in cancelled else plain)
    return [job.result for job in jobs]


@pytest.mark.parametrize("drafter", [None, *KINDS])
def test_random_traffic_ends_with_plain_output_and_no_page_leaked_or_misused(drafter):
    results = [result for seed in range(100) for result in random_traffic(drafter, seed)]
    assert {result.finish_reason for result in results} == {"stop", "length", "cancelled"}
    assert sum(result.stats.preemptions > 0 for result in results) > 50
    assert sum(result.stats.cached_tokens > 0 for result in results) > 50
    assert sum(any(result.stats.accepted) for result in results) >= 50 * bool(drafter)


FAULTS = {
    "a draft page's key omits the next token": (
        PageKeys, "key", lambda real: lambda self, index, _: real(self, index, 0)
    ),
    "a page's key omits the pages before it": (
        PageKeys, "key", lambda _: lambda self, i, n: tuple(self._tokens[i * PAGE :][: PAGE + n])
    ),
    "the window moves a row early": (
        CacheGroup, "first_needed", lambda real: lambda self, position: real(self, position + 1)
    ),
    "a page is shared without being held": (
        PagePool, "hold", lambda _: lambda self, block: block
    ),
    "a sequence goes on in a block that another is filling": (
        PagePool, "unused_from", lambda _: lambda *_: True
    ),
    "a page's key omits its group": (
        BlockTable, "_key", lambda real: lambda self, index: real(self, index)[1]
    ),
    "pages are never given back": (
        BlockTable, "release", lambda _: lambda self: None
    ),
    "the last draft counts as read by the drafter": (
        RunningSequence, "commit",
        lambda real: lambda self, p: real(self, replace(p, work=replace(p.work, scratch=99))),
    ),
    "a head's guessed rows are kept": (
        DraftCursor, "commit",
        lambda real: lambda self, w, drafting, n, limit: real(
            self, replace(w, draft_end=w.draft_end + n), drafting, n, limit
        ),
    ),
    "a tree's scratch rows are kept as if they were a chain's": (
        DraftCursor, "commit", lambda real: lambda self, w, _, *rest: real(self, w, None, *rest)
    ),
    "rows that will be rewritten count as final": (
        BlockTable, "__init__",
        lambda real: lambda self, i, group, *rest: real(self, i, replace(group, rewrites=0), *rest),
    ),
    "cached pages outlive their ranks": (
        Simulation, "crash", lambda _: lambda self: self.scheduler.running or self.ranks.wipe()
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_random_traffic_notices_an_injected_fault(fault, monkeypatch):
    owner, name, break_it = FAULTS[fault]
    monkeypatch.setattr(owner, name, break_it(getattr(owner, name)))
    with pytest.raises(AssertionError, match=r"wrong KV row|leaked page|no such tap"):
        for seed in range(1000):  # it ends at the first that notices, and some faults show rarely
            random_traffic("eagle3", seed)
            random_traffic("model", seed)
            random_traffic("mtp", seed)


@pytest.mark.parametrize("drafter", [*DRAFTERS, "mtp"])
@pytest.mark.parametrize("windows", [(None,), (20,), (20, None), *UNEQUAL[:3]])
@pytest.mark.parametrize("chain", ["auto", 16])
def test_the_longest_sequence_fits_alone(drafter, windows, chain):
    options = {"chain": chain, "max_batch": 1, "max_batch_tokens": 4, "max_seq_len": 300}
    plan = simulated_plan(drafter, windows, windows, **options)
    simulation = Simulation(plan, accuracy=0.2, costs=Costs(draft=1))
    result = simulation.generate(tokens(150), max_tokens=999, ignore_eos=True)
    assert result.token_ids == plain_output(tokens(150), 0, 150, ignore_eos=True)
    assert (result.finish_reason, result.stats.preemptions) == ("length", 0)


def test_a_last_chunk_and_the_guess_that_it_verifies_fit_alone():
    options = {"max_batch": 1, "max_batch_tokens": 35, "max_seq_len": 200, "min_match": 9}
    simulation, prompt = Simulation(simulated_plan(windows=(32,), **options)), tokens(4 * 35)
    plain = plain_output(prompt, 0, 20, ignore_eos=True)
    job = simulation.submit(prompt, max_tokens=20, ignore_eos=True)
    job.generation.request = replace(job.generation.request, guess=tuple(plain))
    assert [simulation.step().work[0].rows for _ in range(4)] == [35, 35, 35, 35 + 16]


def test_requests_join_and_leave_between_rounds_each_with_its_own_chain():
    simulation = Simulation(simulated_plan("eagle3", max_batch_tokens=12))
    for chain, count in [(5, 90), (0, 8), (2, 90)]:
        simulation.submit(tokens(3, chain), chain=chain, max_tokens=count, ignore_eos=True)
    simulation.step()
    simulation.submit(tokens(30), max_tokens=1)
    shapes = [[(w.end - w.start, w.chain) for w in step.work] for step in simulation.run()]
    decoding = [(1, 5), (1, 0), (1, 2)]
    assert shapes[:4] == [[*decoding, (chunk, 0)] for chunk in (9, 9, 9, 3)]
    assert shapes[4:8] == [decoding] * 3 + [[(1, 5), (1, 2)]]


def test_results_reach_their_sequences_by_slot_whatever_their_order():
    simulation = Simulation(simulated_plan("model", chain=3))
    prompts = [tokens(5 + n, n) for n in range(3)]
    jobs = [simulation.submit(prompt, max_tokens=30, ignore_eos=True) for prompt in prompts]
    while simulation.scheduler.busy:
        step = simulation.scheduler.schedule()
        step.work.reverse()
        simulation.scheduler.complete(step, simulation.ranks.step(step), 1.0)
    for job, prompt in zip(jobs, prompts, strict=True):
        assert job.result.token_ids == plain_output(prompt, 0, 30, ignore_eos=True)


@pytest.mark.parametrize(
    ("drafter", "catches_up", "catches_up_next"),
    [("model", (9, 10), (11, 12)), ("eagle3", (8, 9), (9, 11))],
)
def test_a_rejection_trims_by_moving_the_next_start(drafter, catches_up, catches_up_next):
    """The examples in the docstrings of protocol.py and `DraftCursor`."""
    simulation = Simulation(simulated_plan(drafter, chain=3), accuracy=0)
    simulation.submit(tokens(8), max_tokens=20, ignore_eos=True)
    simulation.step()
    simulation.step()  # no draft is right, so 10 tokens are committed

    step = simulation.scheduler.schedule()
    (work,) = step.work
    assert (work.start, work.end, work.chain, work.scratch) == (9, 10, 3, 2)
    assert (work.draft_start, work.draft_end) == catches_up
    outcome = Outcome(drafts=[1, 2, 3], tokens=[1, 7, 8, 9])
    simulation.scheduler.complete(step, StepResult([outcome]), 1.0)

    (work,) = simulation.scheduler.schedule().work
    assert (work.start, work.end, work.new_tokens) == (11, 12, [1, 7])
    assert (work.draft_start, work.draft_end) == catches_up_next


def test_the_youngest_gives_way_and_the_queue_keeps_its_order():
    simulation = Simulation(simulated_plan(blocks=8))
    jobs = [simulation.submit(tokens(30, n), max_tokens=90, ignore_eos=True) for n in range(6)]
    finished = []
    while simulation.scheduler.busy:
        simulation.step()
        finished += [n for n, job in enumerate(jobs) if job.result and n not in finished]
    assert finished == list(range(6))
    assert [job.result.stats.preemptions > 0 for job in jobs[:4]] == [False, True, True, True]


def test_a_prompt_that_waits_for_pages_is_not_looked_up_every_round(monkeypatch):
    lookups = []

    def look_up(*arguments):
        lookups.append(arguments)
        return RunningSequence(*arguments)

    monkeypatch.setattr(scheduling, "RunningSequence", look_up)
    simulation = Simulation(simulated_plan(blocks=40))
    for n in range(2):
        simulation.submit(tokens(400, n), max_tokens=200, ignore_eos=True)
    assert len(simulation.run()) >= 400
    assert len(lookups) < 10


def test_cancelling_the_request_that_blocks_the_queue_lets_the_next_one_in():
    simulation = Simulation(simulated_plan(blocks=40))
    _, large, small = (
        simulation.submit(tokens(n, n), max_tokens=50, ignore_eos=True) for n in (400, 401, 5)
    )
    assert [len(simulation.step().work) for _ in range(3)] == [1, 1, 1]
    simulation.scheduler.end(large.generation, "cancelled")
    simulation.step()
    assert simulation.scheduler.running[-1].generation is small.generation


def test_a_window_holds_a_bounded_number_of_pages():
    simulation = Simulation(simulated_plan("eagle3", windows=(32,), draft_windows=(32,), chain=4))
    job, pool = (
        simulation.submit([1], max_tokens=900, ignore_eos=True),
        simulation.scheduler.groups.pools[0],
    )
    while not job.result:
        simulation.step()
        assert pool.size - pool.free <= 2 * 3


def test_a_hit_needs_the_window_before_it():
    plan = simulated_plan(windows=(32, None), max_batch=1, max_batch_tokens=16, max_seq_len=400)
    simulation, prompt = Simulation(plan), tokens(330)
    assert plan.kv_pools[0].blocks == 25 + 5  # so the window's early pages are overwritten
    simulation.generate(prompt, max_tokens=1)
    assert simulation.generate([*prompt, 1], max_tokens=1).stats.cached_tokens == 320
    assert simulation.generate([*prompt[:100], 1], max_tokens=1).stats.cached_tokens == 0


def test_pages_that_were_computed_again_count_as_recently_used():
    simulation, prompt = Simulation(simulated_plan("eagle3", blocks=2 * 14)), tokens(65)
    simulation.generate(prompt, chain=0, max_tokens=1)
    simulation.generate(tokens(65, 1), chain=0, max_tokens=1)
    assert simulation.generate(prompt, chain=3, max_tokens=4).stats.cached_tokens == 0
    simulation.generate(tokens(150, 2), chain=0, max_tokens=1)  # leaves room for one of the two
    assert simulation.generate(prompt, chain=3, max_tokens=4).stats.cached_tokens == 64


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_requests_for_one_token_share_their_prefix(drafter):
    simulation = Simulation(simulated_plan(drafter, chain=3))
    cached = [simulation.generate(tokens(50), max_tokens=1).stats.cached_tokens for _ in range(2)]
    assert cached == [0, 48]


def test_rows_that_will_be_rewritten_are_not_published_and_move_no_window():
    group, pool = CacheGroup(True, 17, {}, 64, rewrites=3), PagePool(8)
    table = BlockTable(0, group, pool, PageKeys(tokens(99)))
    table.grow(2 * PAGE + 3, slot=0)
    seen = []
    for length in (2 * PAGE + 2, 2 * PAGE + 3):
        table.commit(length)
        seen.append((table.hits(2), table.first))
    assert seen == [([True, True, False], 0), ([True, True, True], 1)]
