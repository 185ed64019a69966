"""The trained checkpoints against expected.json and transformers, in every mapping."""

import pytest
import torch

import dist_specdec
from dist_specdec.layers.vocabulary import Vocabulary
from tests.builders import local, random_ids, random_llama, read_tensors, threaded, variant
from tests.models import oracles
from tests.models.oracles import WHOLE_ROWS, assert_matches, assert_reproduces
from tests.support import GEMMA, GEMMA_HEAD, SMOL_HEAD, expected_cases

CASES = expected_cases(GEMMA_HEAD)
BOTH, TARGET, DRAFT = ["target+draft"], ["target"], ["draft"]


def assert_gemma_is_right(engine, oracle):
    assert_reproduces(engine, CASES)
    # Starts inside the window of 32 and ends well past it.
    assert_matches(engine.generate(CASES[1]["prompt_ids"], max_tokens=40, **WHOLE_ROWS), oracle)


@pytest.mark.parametrize(("kernels", "exact"), [("auto", True), ("torch", True), ("torch", False)])
def test_gemma_on_one_rank_gives_the_expected_rounds_and_logits(kernels, exact, gemma_oracle):
    with local(GEMMA, draft=GEMMA_HEAD, chain=3, kernels=kernels, exact=exact) as engine:
        assert kernels in ("auto", engine.status().ranks[0].kernels)
        assert_gemma_is_right(engine, gemma_oracle)


MAPPINGS = {
    "tp2": ({"tp": 2}, BOTH * 2),
    "tp4": ({"tp": 4}, BOTH * 4),
    "tp8-replicated-kv-heads": ({"tp": 8}, BOTH * 8),
    "tp4-draft1": ({"tp": 4, "draft_tp": 1}, BOTH + TARGET * 3),
    "tp4-draft2": ({"tp": 4, "draft_tp": 2}, BOTH * 2 + TARGET * 2),
    "tp1-dedicated1": ({"draft_placement": "dedicated"}, TARGET + DRAFT),
    "tp2-dedicated2": ({"tp": 2, "draft_placement": "dedicated"}, TARGET * 2 + DRAFT * 2),
    "tp2-dedicated1-torch": (
        {"tp": 2, "draft_tp": 1, "draft_placement": "dedicated", "kernels": "torch"},
        TARGET * 2 + DRAFT,
    ),
}


@pytest.mark.cluster
@pytest.mark.parametrize(("mapping", "roles"), MAPPINGS.values(), ids=MAPPINGS)
def test_gemma_on_ray_honours_the_draft_mapping_with_the_same_rounds_and_logits(
    mapping, roles, embedded_ray, gemma_oracle
):
    options = {"draft": GEMMA_HEAD, "chain": 3, "dtype": "float32", "device": "cpu", **mapping}
    with dist_specdec.start(GEMMA, **options) as engine:
        ranks = engine.status().ranks
        assert [rank.role for rank in ranks] == roles
        assert len({rank.pid for rank in ranks}) == len(roles)
        assert_gemma_is_right(engine, gemma_oracle)


@pytest.fixture(scope="module")
def smol_oracle(smol):
    return oracles.load(smol)


@pytest.mark.hub
@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.cluster)])
def test_smollm_with_a_borrowed_embedding_gives_the_expected_rounds_and_logits(
    tp, smol, smol_oracle, request
):
    if tp > 1:
        request.getfixturevalue("embedded_ray")
    options = {"tp": tp, "runtime": "ray" if tp > 1 else "local", "device": "cpu"}
    with dist_specdec.start(smol, draft=SMOL_HEAD, chain=3, dtype="float32", **options) as engine:
        assert_reproduces(engine, expected_cases(SMOL_HEAD))
        result = engine.generate("Why is the sky blue?", max_tokens=8, **WHOLE_ROWS)
    assert_matches(result, smol_oracle)


@pytest.fixture(scope="module")
def odd_llama(tmp_path_factory):
    """Nothing in it divides by two: 9 heads, 3 KV heads, 101 MLP units, 1021 tokens."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return random_llama(tmp_path_factory.mktemp("odd"), hidden_size=63, vocab_size=1021, **heads)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(("tp", "draft_tp"), [(2, 2), (4, 3), (5, 2), (9, 4)])
def test_heads_that_do_not_divide_are_split_unevenly(tp, draft_tp, kernels, odd_llama):
    options = {"tp": tp, "draft_tp": draft_tp, "kernels": kernels}
    with threaded(odd_llama, draft=odd_llama, chain=3, **options) as (engine, _):
        result = engine.generate(random_ids(20, high=1021), max_tokens=13, **WHOLE_ROWS)
    assert_matches(result, oracles.load(odd_llama))
    assert result.stats.accepted == [3, 3, 3]


@pytest.mark.parametrize(("nudge", "winner"), [(0, 0), (1e-5, 1), (-1e-5, 0)])
def test_ranks_agree_on_a_near_tie_when_one_ranks_logits_are_nudged(
    nudge, winner, tmp_path, monkeypatch
):
    plain = random_llama(tmp_path / "plain")
    half = read_tensors(plain)["lm_head.weight"][:512]
    twins = variant(plain, tmp_path / "twins", tensors={"lm_head.weight": torch.cat([half, half])})
    exact = Vocabulary.logits

    def nudged(vocabulary, hidden):
        return exact(vocabulary, hidden) + nudge * (vocabulary.local_ids[0] > 0)

    monkeypatch.setattr(Vocabulary, "logits", nudged)
    with threaded(twins, draft=twins, chain=3, tp=2) as (engine, ranks):
        result = engine.generate(random_ids(10), max_tokens=21)

    assert all(first.outcomes == second.outcomes for first, second in ranks.answers)
    rows = oracles.logits(oracles.load(twins), result.prompt_token_ids + result.token_ids[:-1])
    assert result.token_ids == (rows[-21:, :512].argmax(-1) + 512 * winner).tolist()
    assert result.stats.accepted == [5, 5, 5]
