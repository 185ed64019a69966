"""Where experts lie, and copying them while serving, changes not one bit of the output."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

import pytest
import torch

from dist_specdec import ConfigError
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import TICKETS, Routing
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.layers.routed_experts import RoutedExperts
from dist_specdec.parallel.group import Group
from dist_specdec.rank import balancer, recording
from tests.builders import ThreadRanks, random_ids, threaded, variant
from tests.checkpoint.quantizing import compress, group
from tests.models import gemma4_models, mtp_models
from tests.models.oracles import WHOLE_ROWS, assert_matches, load
from tests.rank.shared_ranks import SharedRanks
from tests.runtime.updates import tuned

pytestmark = pytest.mark.native

EXPERTS = 10
REQUESTS = [
    {"prompt": random_ids(24, 0), "max_tokens": 24},
    # So hot that the noise, which target and drafter share, makes even random weights agree.
    {"prompt": random_ids(24, 1), "max_tokens": 48, "temperature": 2, "seed": 1},
]
MTP = {"method": "mtp", "chain": 2}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Two layers of experts and an MTP module. Most rows choose one expert, another in each."""
    folder = tmp_path_factory.mktemp("experts")
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 96, "n_group": 1}
    mtp_models.Family(folder / "even", "glm4_moe", modules=1, topk_group=1, **sizes)
    return favouring(folder / "even", folder / "skewed", [0, 5])


def favouring(source, folder, favourites):
    biases = {
        f"model.layers.{layer}.mlp.gate.e_score_correction_bias": 0.5 * torch.eye(EXPERTS)[expert]
        for layer, expert in enumerate(favourites, 1)
    }
    return variant(source, folder, tensors=biases)


@pytest.fixture
def hurried(monkeypatch):
    """Loads are reviewed every few steps, an expert takes several, and rounds are recorded soon."""
    monkeypatch.setattr(balancer, "REVIEW_ROWS", 1)
    monkeypatch.setattr(balancer, "REVIEW_STEPS_A_LAYER", 2)
    monkeypatch.setattr(balancer, "WORDS_A_STEP", 10_000)
    monkeypatch.setattr(recording, "RECURRENCES", 0)


def logits(engine):
    results = engine.generate_many(REQUESTS, **WHOLE_ROWS)
    assert [len(result.logprobs) for result in results] == [24, 48]
    return [result.logprobs for result in results]


def on_one_rank(target, **options):
    with threaded(target, **options) as (engine, _):
        return logits(engine)


def assert_copies_served(ranks):
    """Experts were copied while streams were open, and rounds of those streams followed."""
    answers = [answer for answer, *_ in ranks.answers]
    first = next(index for index, answer in enumerate(answers) if answer.expert_copies)
    later = [outcome for answer in answers[first + 1 :] for outcome in answer.outcomes]
    assert len(later) > 8
    if ranks.plan.draft:
        assert any(each.drafts and each.drafts[0] == each.tokens[0] for each in later)


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_the_logits_are_the_same_in_any_groups_and_while_experts_are_copied(
    skewed, hurried, quantize
):
    expected = on_one_rank(skewed, quantize=quantize)
    for tp, groups, spares in (3, 1, 0), (4, 2, 2), (4, 4, 6):
        placed = {"tp": tp, "expert_parallel": groups, "spare_experts": spares}
        with threaded(skewed, SharedRanks, quantize=quantize, **placed, **MTP) as (engine, ranks):
            assert logits(engine) == expected, placed
        assert any(answer.recording_s for answer, *_ in ranks.answers)
        if spares:
            assert_copies_served(ranks)


def test_experts_that_are_stored_in_two_ways_are_copied_and_stay_right(skewed, hurried, tmp_path):
    """The commoner kind has zeros. Of the others, one is the only expert of its kind in a group."""
    scheme = group("w4a16-asym", r"re:.*layers\.[12]\.mlp\.experts\.[0-6]\..*")
    packed, plain = compress(skewed, tmp_path, [scheme])
    placed = {"tp": 4, "expert_parallel": 4, "spare_experts": 4}
    with threaded(packed, SharedRanks, **placed) as (engine, ranks):
        assert logits(engine) == on_one_rank(packed)
        assert_copies_served(ranks)
        assert_matches(engine.generate(random_ids(30), max_tokens=3, **WHOLE_ROWS), load(plain))


def test_experts_too_narrow_for_all_of_a_groups_ranks_are_copied(hurried, tmp_path):
    """The drafter has a rank of its own, which takes no part."""
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 16, "n_group": 1}
    mtp_models.Family(tmp_path / "even", "glm4_moe", modules=1, topk_group=1, **sizes)
    target = favouring(tmp_path / "even", tmp_path / "skewed", [0, 5])
    placed = {"tp": 4, "expert_parallel": 2, "spare_experts": 2}
    apart = {"draft_placement": "dedicated", "draft_tp": 1}
    with threaded(target, SharedRanks, **placed, **apart, **MTP) as (engine, ranks):
        assert logits(engine) == on_one_rank(target)
    assert_copies_served(ranks)


def test_experts_that_are_stored_as_one_tensor_are_grouped_and_copied(hurried, tmp_path):
    gemma4_models.random_gemma("26B", tmp_path)
    with threaded(tmp_path, SharedRanks, tp=4, expert_parallel=4, spare_experts=4) as (
        engine,
        ranks,
    ):
        assert logits(engine) == on_one_rank(tmp_path)
    assert_copies_served(ranks)


def test_with_torchs_kernels_a_copy_computes_as_its_original(skewed, hurried):
    options = {"tp": 2, "expert_parallel": 2, "kernels": "torch", "dtype": "bfloat16"}
    with threaded(skewed, **options) as (engine, _):
        expected = logits(engine)
    with threaded(skewed, spare_experts=2, **options) as (engine, ranks):
        assert logits(engine) == expected
    assert_copies_served(ranks)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_the_rows_that_pad_a_graph_cost_no_expert_a_pair(skewed, kernels, monkeypatch):
    """Five sequences are padded to six, and their prompts' 35 rows to 48."""
    layers, init = [], RoutedExperts.__init__
    monkeypatch.setattr(RoutedExperts, "__init__", lambda *a: layers.append(a[0]) or init(*a))

    def run():
        layers.clear()
        prompts = [random_ids(7, seed) for seed in range(5)]
        with threaded(skewed, kernels=kernels) as (engine, _):
            results = engine.generate_many(prompts, max_tokens=4, ignore_eos=True)
        return [each.token_ids for each in results], [each.loads.tolist() for each in layers]

    unpadded = run()
    monkeypatch.setattr(Kernels, "capturable", True)
    assert run() == unpadded and all(map(any, unpadded[1]))


def test_a_torch_stack_adopts_codes_scales_and_zeros_that_fill_no_whole_words():
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    codes = torch.arange(15, dtype=torch.uint8).view(3, 5) * 17
    matrix = Quantized(codes, *torch.arange(1, 7, dtype=torch.float16).view(2, 3, 1), 10)
    source, target = (kernels.experts.stack(2, matrix, False, None) for _ in range(2))
    source.put(0, matrix)
    target.adopt(1, source.export(0))
    routing = Routing(torch.zeros(10, 1, dtype=torch.int32), torch.ones(10, 1))
    shares, loads = torch.tensor([[1, 0, TICKETS]]), torch.zeros(1, dtype=torch.int32)
    batch = Batch.of_runs([(0, 0, [0] * 10)], kernels.device)
    pairs = kernels.experts.dispatch(routing, batch, shares, 2, loads, padding_slot=1)
    assert torch.equal(target.multiply(torch.eye(10), pairs), matrix.expand().T)


def test_a_rank_that_dies_in_mid_copy_changes_no_logit(skewed, hurried, monkeypatch):
    """By then the survivors have a copy in their slots, which the newcomer knows nothing of."""
    expected = on_one_rank(skewed)
    placed = {"tp": 3, "expert_parallel": 3, "spare_experts": 3}
    with threaded(skewed, SharedRanks, **placed, **MTP) as (engine, ranks):
        pieces, broadcast = count(), Group.broadcast

        def fatal(group, x, source):
            if group.rank == 2 and engine.status().expert_copies and next(pieces) == 1:
                ranks.die(2)
            return broadcast(group, x, source)

        monkeypatch.setattr(Group, "broadcast", fatal)
        assert logits(engine) == expected
        assert engine.status().restarts == 1
        assert logits(engine) == expected
        assert engine.status().expert_copies > 1


def test_spare_slots_are_refused_on_ranks_that_round_differently(skewed):
    class Mixed(ThreadRanks):
        def start(self, progress):
            first, second = super().start(progress)
            return [first, replace(second, arithmetic="another")]

    with (
        pytest.raises(ConfigError, match=r"rank 1 on .* \(another\); use hosts of one kind"),
        threaded(skewed, Mixed, tp=2, expert_parallel=2, spare_experts=1),
    ):
        pass


def test_no_copy_of_an_old_expert_serves_after_an_update(skewed, hurried, tmp_path):
    new = tuned(skewed, tmp_path / "new")
    with threaded(skewed, SharedRanks, tp=2, expert_parallel=2, spare_experts=2) as (engine, _):
        logits(engine)
        before = engine.status().expert_copies
        engine.update_weights(new)
        assert engine.status().expert_imbalance == 0
        assert logits(engine) == on_one_rank(new)
        assert engine.status().expert_copies > before > 0


def test_balancing_brings_the_busiest_of_four_ranks_near_the_mean(skewed, monkeypatch):
    """Pairs are counted apart from the balancer, and on prompts that it has not seen.

    A prompt's rows tend to choose alike, so it takes many prompts to show the mean.
    """
    placed = {"tp": 4, "expert_parallel": 4, "spare_experts": 4, "max_batch": 1}
    pairs, call = defaultdict(lambda: [0] * 4), RoutedExperts.__call__
    built, init = {}, RoutedExperts.__init__

    def noted(layer, shard, module, *shapes):
        built[layer] = module, shard.group.rank
        init(layer, shard, module, *shapes)

    def counted(layer, *inputs):
        (module, rank), before = built[layer], int(layer.loads.sum())
        y = call(layer, *inputs)
        pairs[module][rank] += int(layer.loads.sum()) - before
        return y

    def serve(seeds):
        """Each layer's busiest rank over its mean one, for so many prompts."""
        pairs.clear()
        engine.generate_many([random_ids(64, seed) for seed in seeds], max_tokens=1)
        assert [sum(each) for each in pairs.values()] == [2 * 64 * len(seeds)] * 2
        return [max(each) * 4 / sum(each) for each in pairs.values()]

    monkeypatch.setattr(RoutedExperts, "__init__", noted)
    monkeypatch.setattr(RoutedExperts, "__call__", counted)
    with threaded(skewed, graphs=False, **placed) as (engine, _):
        before = serve(range(16))  # up to the first review
        assert engine.status().expert_imbalance == pytest.approx(sum(before) / 2)
        serve(range(16, 80))
        after = serve(range(80, 128))
        status = engine.status()
    print(
        f"before {before}, after {after}, {status.expert_imbalance}, {status.expert_copies} copies"
    )
    assert min(before) > 1.5 and max(after) < 1.15
    # The status has the last 1,024 rows alone, in which chance plays a larger part.
    assert 1 < status.expert_imbalance < 1.25 and status.expert_copies <= 8
