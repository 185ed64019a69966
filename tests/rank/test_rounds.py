"""Rollback, stops, limits and counts, with drafts that the test dictates where it must."""

import itertools

import pytest

from dist_specdec.cache.levels import all_levels
from dist_specdec.config.caches import PAGE
from tests.builders import (
    EMBEDDING,
    dictate_chains,
    local,
    random_ids,
    read_tensors,
    threaded,
    variant,
)
from tests.models import oracles
from tests.models.oracles import WHOLE_ROWS, assert_matches
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)
TEXT = CASES[7]["prompt_ids"]
STOP_IDS = [1, 106, 50]


class Script:
    """Proposes `right` drafts from a known output, and then the token `wrong`."""

    def __init__(self):
        self.right, self.wrong, self._known = 0, 0, {}

    def learn(self, prompt, output):
        self._known[len(prompt)] = prompt + output

    def attach(self, setup):
        self._kernels = setup.shard.kernels
        return self

    def prepare(self, layout):
        drafts = []
        for w in layout.drafting:
            ahead = self._known.get(layout.sequences[w.slot].prompt_len, [])[w.end :]
            drafts += (ahead[: self.right] + [self.wrong] * w.chain)[: w.chain]
        return (layout.table(drafts, layout.chain), all_levels(layout)) if drafts else None

    def propose(self, tables, tree):
        drafts, chains = tables
        self._kernels.copy_rows(tree.tokens, drafts, target_rows=chains.children)


@pytest.fixture
def script(monkeypatch):
    """Stands in for any separate model that an engine is given as its draft."""
    script = Script()
    monkeypatch.setattr("dist_specdec.drafters.model.drafter.ModelDrafter", script.attach)
    return script


def assert_no_page_is_reused_while_needed(ranks, window):
    """Values alone would miss this: a page's new owner starts at the rows that left the window."""
    tables = {}
    for step in ranks.steps:
        for update in step.pages:
            if not (group := ranks.plan.cache_groups[update.group]).draft and group.window:
                for index, page in enumerate(update.pages, update.first):
                    tables[update.slot, index] = page
        needed = {
            (work.slot, row // PAGE)
            for work in step.work
            for row in range(max(0, work.start - window + 1), work.end + work.chain)
        }
        assert len({tables[entry] for entry in needed}) == len(needed)


def test_a_rejection_at_any_depth_leaves_the_sliding_window_intact(script, tmp_path):
    folder = variant(GEMMA, tmp_path / "target", {"text_config.sliding_window": 8})
    oracle = oracles.load(folder)
    # In one batch, so that a page which is let go too early goes to a neighbour.
    prompts = [TEXT[:length] for length in (7, 8, 9, 30, 12, 19)]
    with threaded(folder, draft=folder, chain=4) as (engine, ranks):
        plain = engine.generate_many(prompts, max_tokens=48, chain=0, **WHOLE_ROWS)
        for result in plain:
            assert_matches(result, oracle)
            script.learn(result.prompt_token_ids, result.token_ids)
        for script.right in range(5):
            results = engine.generate_many(prompts, max_tokens=48, trace=True, **WHOLE_ROWS)
            for result, expected in zip(results, plain, strict=True):
                assert {each["accepted"] for each in result.trace[:-1]} == {script.right}
                assert result.logprobs == expected.logprobs
    assert_no_page_is_reused_while_needed(ranks, window=8)


def test_sliding_layers_hold_only_their_window_and_the_rows_in_flight(gemma_oracle):
    options = {"draft": GEMMA_HEAD, "chain": 4, "max_batch_tokens": 16}
    with threaded(GEMMA, **options) as (engine, ranks):
        result = engine.generate(TEXT, max_tokens=200, **WHOLE_ROWS)
    assert_matches(result, gemma_oracle)
    # A block is one sliding page, five full ones or ten of the head's. 395 rows are 25 pages, and
    # 31 earlier rows and 16 new ones lie in four at most.
    groups = ranks.plan.cache_groups
    updates = [update for step in ranks.steps for update in step.pages]
    touched = {page // groups[u.group].pages_per_block for u in updates for page in u.pages}
    assert 5 + 3 < len(touched) <= 4 + 5 + 3


def test_a_long_prompt_fits_in_memory_that_could_not_hold_it_in_every_layer(gemma_oracle):
    # A row takes 1 KiB in the full layers and 5 KiB in the sliding ones.
    with local(GEMMA, kv_cache_memory="2.2MiB", max_seq_len=1300, max_batch_tokens=64) as engine:
        result = engine.generate(random_ids(1200), max_tokens=4, **WHOLE_ROWS)
    assert_matches(result, gemma_oracle)


@pytest.mark.parametrize("stop", STOP_IDS)
def test_an_accepted_eos_inside_a_chain_ends_stream_result_and_counts(stop, tmp_path):
    prompt, (first, second, third, *_) = CASES[0]["prompt_ids"], CASES[0]["token_ids"]
    table = read_tensors(GEMMA)[EMBEDDING]
    table[[stop, third]] = table[[third, stop]]  # the model now says `stop` for `third`
    folder = variant(GEMMA, tmp_path / "target", tensors={EMBEDDING: table})
    with local(folder, draft=folder, chain=4) as engine:
        deltas = list(engine.stream(prompt, trace=True, logprobs=0))
        before = engine.generate(prompt, max_tokens=2, chain=0)
    result = deltas[-1].result
    assert [each["accepted"] for each in result.trace] == [4]
    assert [delta.token_ids for delta in deltas] == [[first], [second, stop]]
    assert result.token_ids == [each.token_id for each in result.logprobs] == [first, second, stop]
    assert "".join(delta.text for delta in deltas) == result.text == before.text
    assert (result.finish_reason, result.stats.rounds, result.stats.tau) == ("stop", 1, 2)


def test_a_rejected_eos_ends_nothing(script):
    case = CASES[0]
    script.learn(case["prompt_ids"], case["token_ids"])
    script.right = 1
    with local(GEMMA, draft=GEMMA, chain=3) as engine:
        for script.wrong in STOP_IDS:
            result = engine.generate(case["prompt_ids"], max_tokens=16, trace=True)
            assert script.wrong in result.trace[0]["proposed"]
            assert (result.token_ids, result.finish_reason) == (case["token_ids"], "length")


@pytest.mark.parametrize("draft", [GEMMA, GEMMA_HEAD], ids=["model", "eagle3"])
@pytest.mark.parametrize(("length", "first_chain"), [(63, None), (62, 0), (61, 1), (57, 5)])
def test_the_length_limit_shortens_the_chain(length, first_chain, draft, gemma_oracle):
    with local(GEMMA, draft=draft, chain=5, max_seq_len=64) as engine:
        result = engine.generate(TEXT[:length], trace=True, **WHOLE_ROWS)
    assert (len(result.token_ids), result.finish_reason) == (64 - length, "length")
    assert next((len(each["proposed"]) for each in result.trace), None) == first_chain
    assert_matches(result, gemma_oracle)


@pytest.mark.parametrize(
    ("source", "section", "longest"),
    [(GEMMA, "text_config", 33), (GEMMA_HEAD, "transformer_layer_config", 34)],
    ids=["model", "eagle3"],
)
def test_decoding_goes_on_plainly_past_the_drafts_own_limit(
    source, section, longest, tmp_path, gemma_oracle
):
    """32 rows can guess the 33rd token, or the 34th if each reads one token ahead."""
    draft = variant(source, tmp_path / "draft", {f"{section}.max_position_embeddings": 32})
    with local(GEMMA, draft=draft, chain=5) as engine:
        beyond = engine.generate(TEXT[:40], max_tokens=10, trace=True, **WHOLE_ROWS)
        across = engine.generate(TEXT[:29], max_tokens=30, trace=True, **WHOLE_ROWS)
    assert beyond.trace == [{"proposed": [], "accepted": 0, "parents": []}] * 9
    reach = [known + len(drafts) for known, drafts in oracles.proposals(across).items()]
    assert max(reach) == longest
    assert len(across.token_ids) == 30
    assert_matches(beyond, gemma_oracle)
    assert_matches(across, gemma_oracle)


def test_metrics_are_raw_counts_per_request_and_depth_while_the_chain_changes(script, monkeypatch):
    chains = itertools.chain([4, 1, 0, 2], itertools.repeat(4))
    dictate_chains(monkeypatch, chains)
    case = CASES[0]
    script.learn(case["prompt_ids"], case["token_ids"])
    script.right = 2
    with local(GEMMA, draft=GEMMA, chain="auto") as engine:
        requests = [
            {"prompt": case["prompt_ids"], "max_tokens": 16},
            {"prompt": case["prompt_ids"], "max_tokens": 5, "chain": 1},
        ]
        long, short = engine.generate_many(requests, trace=True)
    sizes = [(len(each["proposed"]), each["accepted"]) for each in long.trace]
    assert sizes == [(4, 2), (1, 1), (0, 0), (2, 2), (4, 2), (2, 2)]
    assert (long.stats.reached, long.stats.accepted) == ([5, 4, 2, 0], [5, 4, 0, 0])
    assert long.stats.alpha == [1, 1, 0, 0]
    assert (long.stats.rounds, long.stats.tau) == (6, 15 / 6)  # with bonus, without the first token
    assert (short.stats.rounds, short.stats.tau, short.stats.reached) == (2, 2, [2])


def test_alpha_divides_by_the_drafts_that_were_reached(gemma):
    case = CASES[5]  # ends at a stop token, so no chain is shortened
    stats = gemma.generate(case["prompt_ids"], max_tokens=case["max_tokens"]).stats
    at_least = [sum(each["accepted"] >= n for each in case["rounds"]) for n in range(4)]
    assert (stats.reached, stats.accepted) == (at_least[:3], at_least[1:])
    assert stats.alpha == [at_least[n + 1] / at_least[n] for n in range(3)]
    assert stats.tau == (len(case["token_ids"]) - 1) / len(case["rounds"])
