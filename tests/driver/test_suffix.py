"""The suffix automaton against brute force, and the engine that drafts with it."""

import random

import pytest

from dist_specdec import ConfigError
from dist_specdec.drafters.suffix.automaton import SuffixAutomaton
from tests.builders import local, plan, threaded
from tests.driver import simulated_search, simulation
from tests.driver.simulation import Costs, Simulation, simulated_plan
from tests.models.oracles import proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPTS = [case["prompt_ids"] for case in expected_cases(GEMMA_HEAD)]
LONG = {"max_tokens": 100, "ignore_eos": True, "trace": True}


def brute_force(tokens, count):
    for length in range(len(tokens) - 1, 0, -1):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:]:
                copied = list(tokens)
                for at in range(end, end + count):  # which may copy what it has just written
                    copied.append(copied[at])
                return length, copied[len(tokens) :]
    return 0, []


@pytest.mark.parametrize("alphabet", [1, 2, 3, 12])
def test_the_match_is_the_longest_ending_at_its_earliest_place(alphabet):
    for seed in range(30):
        rng = random.Random(seed)
        tokens, end = rng.choices(range(alphabet), k=70), 0
        automaton = SuffixAutomaton(tokens)
        while end <= len(tokens):
            automaton.read_to(end)
            assert automaton.match(5) == brute_force(tokens[:end], 5)
            end += rng.choice([0, 1, 1, 4])


@pytest.mark.parametrize("loop", [[7], [7, 8], [7, 8, 9]])
def test_a_short_loop_is_drafted_at_full_length(loop):
    automaton = SuffixAutomaton([1, 2, *loop * 3])
    automaton.read_to(2 + 3 * len(loop))
    assert automaton.match(16)[1] == (loop * 16)[:16]


def fibonacci_word(length):
    word, before = [0, 1], [0]
    while len(word) < length:
        word, before = word + before, word
    return word[:length]


@pytest.mark.parametrize(
    "text",
    [
        lambda n: [0] * (n - 1) + [1],
        fibonacci_word,
        lambda n: random.Random(0).choices([0, 1], k=n),
    ],
    ids=["one run", "fibonacci", "random"],
)
@pytest.mark.parametrize("length", [500, 20_000])
def test_a_token_follows_a_bounded_number_of_links_however_long_the_text(text, length):
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    automaton = SuffixAutomaton(text(length))
    links = automaton._link = Counted(automaton._link)
    for end in range(1, length + 1):
        automaton.read_to(end)
        automaton.match(4)
    assert links.reads < 6 * length and len(links) < 2 * length
    assert sum(map(len, automaton._edges)) < 3 * length


@pytest.mark.parametrize("params", [{}, {"temperature": 0.5, "seed": 3, "presence_penalty": 0.2}])
def test_alone_it_proposes_what_brute_force_does_and_changes_nothing(params):
    with threaded(GEMMA, method="suffix", chain=4, tp=2, prefix_cache=True) as (engine, _):
        plain = engine.generate_many(PROMPTS[:5], chain=0, **LONG, **params)
        drafted = engine.generate_many(PROMPTS[:5], **LONG, **params)
    for ours, theirs in zip(drafted, plain, strict=True):
        assert ours.token_ids == theirs.token_ids and not theirs.stats.reached
        tokens, known = ours.prompt_token_ids + ours.token_ids, len(ours.prompt_token_ids) + 1
        for entry in ours.trace:
            assert (
                entry["proposed"] == brute_force(tokens[:known], min(4, len(tokens) - known - 1))[1]
            )
            known += entry["accepted"] + 1
    assert sum(sum(result.stats.accepted) for result in drafted) > 20


@pytest.mark.parametrize("draft", [GEMMA_HEAD, GEMMA], ids=["eagle3", "model"])
def test_the_booster_replaces_whole_chains_and_leaves_the_drafters_own_as_they_were(draft):
    with local(GEMMA, draft=draft, chain=3) as alone:
        with local(GEMMA, draft=draft, chain=3, boost=True) as engine:
            first = alone.generate_many(PROMPTS[:3], **LONG | {"max_tokens": 30})
            again = [r.prompt_token_ids + r.token_ids + r.prompt_token_ids for r in first]
            results = engine.generate_many(again, **LONG | {"max_tokens": 50})
        matched = drafted = 0
        for result in results:
            tokens = result.prompt_token_ids + result.token_ids
            for known, drafts in list(proposals(result).items())[:-2]:
                length, expected = brute_force(tokens[:known], 3)
                if length < 4:
                    fresh = alone.generate(tokens[: known - 1], **LONG | {"max_tokens": 5})
                    expected = fresh.trace[0]["proposed"]
                assert drafts == expected
                matched, drafted = matched + (length >= 4), drafted + (length < 4)
    assert matched > 10 and drafted > 10


def test_a_requests_fixed_chain_needs_the_same_match_whatever_the_engines_chain():
    """`bench` sets every arm's chain this way."""

    def traces(chain):
        with local(GEMMA, draft=GEMMA_HEAD, chain=chain, boost=True) as engine:
            results = engine.generate_many(PROMPTS[:2], chain=3, **LONG | {"max_tokens": 30})
        return [result.trace for result in results]

    assert traces("auto") == traces(3)


@pytest.mark.parametrize(("drafter", "copies"), [(None, True), (None, False), ("model", True)])
def test_auto_uses_matches_only_as_far_as_they_pay(drafter, copies, monkeypatch):
    """The simulated target either recites its prompt, or matches it only by chance."""
    prompt = random.Random(0).sample(range(1, 200), 150)
    if copies:
        hashes = simulation._extend([0], prompt * 4)
        following = dict(zip(hashes, prompt * 4, strict=False))
        for module in simulation, simulated_search:
            monkeypatch.setattr(module, "next_token", lambda prefix, _: following.get(prefix, 1))

    def seconds(min_match):
        laid = simulated_plan(drafter, min_match=min_match)
        run = Simulation(laid, 0.6, Costs(verify_row=1e-3))
        run.generate(prompt, max_tokens=440, ignore_eos=True)
        return run.clock

    assert seconds(0) / seconds(1) > (2 if copies else 0.97)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "suffix", "draft": GEMMA_HEAD}, "set boost"),
        ({"method": "suffix", "draft_option": {"min_match": 0}}, "min_match"),
        ({"method": "suffix", "draft_option": {"min_macth": 2}}, "did you mean 'min_match'"),
        ({"draft": GEMMA_HEAD, "draft_option": {"min_match": 2}}, "min_match"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        plan(GEMMA, **options)
