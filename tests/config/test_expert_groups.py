"""How `expert_parallel` and `spare_experts` are planned: who holds what, and what is refused."""

from dataclasses import replace

import pytest

from dist_specdec import ConfigError
from dist_specdec.planning.fingerprint import fingerprint
from dist_specdec.planning.grouping import uneven_experts
from dist_specdec.planning.memory import shard_bytes, weight_bytes
from dist_specdec.planning.updating import plan_update
from dist_specdec.rank.fitting import bytes_held, fit_gpus
from dist_specdec.results import RankInfo
from dist_specdec.text.prompts import PromptEncoder
from tests.builders import plan, variant
from tests.support import CHECKPOINTS, GEMMA

GLM = CHECKPOINTS / "glm4-moe-tiny"  # one layer of 4 experts, and the same in each MTP module
TOKENIZER = {"tokenizer_path": GEMMA}
EXPERT_BYTES = 3 * 64 * 32 * 4


def held_experts(checkpoint, rank, size):
    """The share that a rank holds of each expert of the last layer."""
    last = len(checkpoint.shape.layers) - 1
    names = (f"layers.{last}.mlp.experts.{expert}.up_proj.weight" for expert in range(4))
    return [checkpoint.manifest[name].held_share(rank, size) for name in names]


def test_experts_are_dealt_to_the_groups_and_divided_within_them():
    target = plan(GLM, tp=4, expert_parallel=2, **TOKENIZER).target
    even, odd = [0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5]
    assert [held_experts(target, rank, 4) for rank in range(4)] == [even, even, odd, odd]


def plan_with_width(width, folder, **options):
    """A plan for experts of this width, and heads enough for 32 ranks."""
    config = {"moe_intermediate_size": width, "num_attention_heads": 32, "head_dim": 16}
    return plan(variant(GLM, folder, config), load_format="random", **options, **TOKENIZER)


@pytest.mark.parametrize("width", [512, 1024, 1536, 2048, 5120])
def test_eight_ranks_hold_equal_slices_of_experts_of_the_usual_widths(width, tmp_path):
    laid = plan_with_width(width, tmp_path / "model", tp=8)
    assert {share for rank in range(8) for share in held_experts(laid.target, rank, 8)} == {1 / 8}
    assert uneven_experts(laid) is None


@pytest.mark.parametrize(("width", "tp", "excess"), [(768, 8, "1.33"), (2048, 32, "2.00")])
def test_unequal_slices_are_reported_with_groups_that_even_them_out(width, tp, excess, tmp_path):
    with pytest.raises(ConfigError, match=f"holds {excess} times .* expert_parallel to 2 evens"):
        fit_gpus(plan_with_width(width, tmp_path / "sliced", tp=tp, expert_parallel=1), [0] * tp)
    grouped = plan_with_width(width, tmp_path / "grouped", tp=tp, expert_parallel=2)
    assert len({sum(held_experts(grouped.target, rank, tp)) for rank in range(tp)}) == 1
    assert uneven_experts(grouped) is None


@pytest.mark.parametrize(
    ("width", "tp", "groups"), [(768, 8, 1), (2048, 16, 1), (2048, 32, 2), (1536, 16, 2)]
)
def test_more_than_eight_ranks_get_the_groups_that_even_out_slices(width, tp, groups, tmp_path):
    laid = plan_with_width(width, tmp_path / "model", tp=tp)
    assert laid.options.expert_parallel == groups
    assert held_experts(laid.target, 0, tp).count(0) == (2 if groups == 2 else 0)


def test_a_drafters_experts_are_grouped_only_on_the_targets_ranks():
    options = {"tp": 2, "expert_parallel": 2, "method": "mtp", "draft_option": {"depths": 1}}
    beside = plan(GLM, **options, **TOKENIZER).draft.checkpoint
    apart = plan(GLM, draft_placement="dedicated", **options, **TOKENIZER).draft.checkpoint
    assert held_experts(beside, 1, 2) == [0, 1, 0, 1]
    assert held_experts(apart, 1, 2) == [0.5] * 4


def test_spare_slots_take_memory_first_where_there_are_fewest_experts_and_are_not_read():
    without, spared = (
        plan(GLM, tp=3, expert_parallel=3, spare_experts=spares, method="mtp", **TOKENIZER)
        for spares in (0, 5)
    )

    def added(draft):
        return [weight_bytes(spared, r, draft) - weight_bytes(without, r, draft) for r in range(3)]

    assert added(draft=False) == [EXPERT_BYTES, 2 * EXPERT_BYTES, 2 * EXPERT_BYTES]
    assert added(draft=True) == [0, 0, 0]
    read = [shard_bytes(each.target, "float32", 1, 3, rows=1) for each in (without, spared)]
    assert read[0] == read[1]


def test_a_rank_that_has_its_own_experts_counts_as_fully_loaded():
    laid = plan(GLM, tp=2, expert_parallel=2, spare_experts=2, **TOKENIZER)
    foreign = (".experts.0.", ".experts.2.")
    held = {t for name, t in laid.target.tensors.items() if not any(f in name for f in foreign)}
    assert bytes_held(laid, 1, held) == weight_bytes(laid, 1, draft=False)


def test_new_weights_are_placed_as_the_old(tmp_path):
    old = plan(GLM, tp=2, expert_parallel=2, spare_experts=2, method="mtp", **TOKENIZER)
    new = plan_update(old, PromptEncoder(old), str(variant(GLM, tmp_path / "new")), None)
    assert new.target.tensors != old.target.tensors
    assert new.target.manifest == old.target.manifest
    assert new.draft.checkpoint.manifest == old.draft.checkpoint.manifest


@pytest.mark.parametrize(("kernels", "distinct"), [("native", 1), ("torch", 2)])
def test_the_fingerprint_has_the_groups_only_where_they_change_bits(kernels, distinct):
    info = RankInfo(0, "target", "host", 1, "cpu", kernels, 1, 0)
    plain, grouped, spared = (
        fingerprint(plan(GLM, tp=2, **options, **TOKENIZER), [info, replace(info, rank=1)])
        for options in ({}, {"expert_parallel": 2}, {"expert_parallel": 2, "spare_experts": 2})
    )
    assert grouped == spared and len({plain, grouped}) == distinct


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (GEMMA, {"tp": 2, "expert_parallel": 2}, r"the target \(gemma4\) has no experts"),
        (GLM, {"tp": 4, "expert_parallel": 3}, "does not divide tp"),
        (GLM, {"tp": 2, "spare_experts": 1}, "set expert_parallel"),
        (GLM, {"tp": 2, "expert_parallel": 2, "spare_experts": 5}, "spare_experts to 4 or less"),
    ],
)
def test_groups_that_cannot_work_are_refused(target, options, message):
    with pytest.raises(ConfigError, match=message):
        plan(target, **options, **TOKENIZER)


def test_more_groups_than_experts_are_refused(tmp_path):
    target = variant(GLM, tmp_path / "few", {"n_routed_experts": 3})
    with pytest.raises(ConfigError, match="expert_parallel to 3 or less"):
        plan(target, tp=4, expert_parallel=4, load_format="random", **TOKENIZER)
