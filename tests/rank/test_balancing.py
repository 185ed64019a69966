"""The choice of copies of experts, and of their shares, on made-up loads."""

import random
from collections import Counter

import pytest

from dist_specdec.config.expert_placement import Copy, ExpertPlacement
from dist_specdec.planning.balancing import TOLERANCE, decayed, rebalanced

TICKETS = 256


def at_home(experts, groups, spares, copyable=None):
    homes = tuple(expert % groups for expert in range(experts))
    copyable = frozenset(range(experts) if copyable is None else copyable)
    return ExpertPlacement(homes, (spares,) * groups, copyable, TICKETS)


def imbalance(placement, loads):
    work = [
        sum(loads[expert] * len(tickets) for expert, tickets in placement.served_by(group).items())
        for group in range(len(placement.spares))
    ]
    return max(work) * len(work) / sum(work)


def assert_sound(placement):
    """Each ticket of each expert is served once, and each slot has one expert from elsewhere."""
    served = [placement.served_by(group) for group in range(len(placement.spares))]
    for expert in {0, *(copy.expert for copy in placement.copies)}:
        assert sorted(t for own in served for t in own.get(expert, ())) == [*range(TICKETS)]
    slots = Counter((copy.group, copy.spare) for copy in placement.copies)
    assert all(n == 1 and spare < placement.spares[group] for (group, spare), n in slots.items())
    assert all(placement.homes[copy.expert] != copy.group for copy in placement.copies)
    assert all(copy.expert in placement.copyable for copy in placement.copies)


def settled(placement, loads):
    """The placement once no more is copied, and the number of copies made on the way."""
    for made in range(200):
        before = {copy[:3] for copy in placement.copies}
        placement, copy = rebalanced(placement, loads)
        assert_sound(placement)
        assert {each[:3] for each in placement.copies} - before == ({copy[:3]} if copy else set())
        if not copy:
            return placement, made
    raise AssertionError("it does not settle")


def zipf(experts, seed, power=1.0):
    loads = [round(100_000 / (1 + place) ** power) for place in range(experts)]
    random.Random(seed).shuffle(loads)
    return loads


def test_one_busy_expert_is_shared_in_proportion_to_each_groups_room():
    placement, _ = settled(at_home(3, 3, 1), [256, 64, 16])
    assert sorted(placement.copies) == [Copy(0, 1, 0, 48), Copy(0, 2, 0, 96)]


@pytest.mark.parametrize(("experts", "groups", "spares"), [(10, 4, 2), (128, 4, 2), (256, 8, 4)])
def test_skewed_loads_become_even(experts, groups, spares):
    for seed in range(8):
        loads, start = zipf(experts, seed), at_home(experts, groups, spares)
        assert imbalance(settled(start, loads)[0], loads) <= 1 + TOLERANCE


def test_copies_follow_a_load_that_moves():
    placement = at_home(64, 4, 2)
    for seed in range(12):
        loads = zipf(64, seed, power=1.3)
        placement, _ = settled(placement, loads)
        assert imbalance(placement, loads) < 1.1


def test_two_groups_that_are_equally_busy_are_both_eased():
    loads = [900, 900, 100, 100]
    assert imbalance(settled(at_home(4, 4, 1), loads)[0], loads) <= 1 + TOLERANCE


def test_even_loads_and_no_loads_change_nothing():
    start = at_home(8, 4, 1)
    for loads in [0] * 8, [104, 100, 98, 98] * 2:
        assert rebalanced(start, loads) == (start, None)


def test_only_experts_that_fit_the_slots_are_copied():
    placement, _ = settled(at_home(4, 2, 1, copyable=[1, 2, 3]), [900, 10, 300, 10])
    assert placement.copies == (Copy(2, 1, 0, TICKETS),)


def test_noise_does_not_make_experts_displace_each_other():
    """One slot cannot even these out, and eight experts are equally good for it."""
    draw, placement = random.Random(0), at_home(16, 2, 1)
    loads, made = [0] * 16, 0
    for _ in range(60):
        counts = Counter(draw.choices(range(16), [3, 1] * 8, k=2048))
        loads = decayed(loads, [counts[expert] for expert in range(16)])
        placement, copies = settled(placement, loads)
        made += copies
    assert made == 1 and imbalance(placement, loads) > 1.2


def test_old_counts_fade():
    loads = decayed([0, 0], [1000, 0])
    loads = decayed(loads, [0, 100])
    assert loads[0] > loads[1]
    for _ in range(30):
        loads = decayed(loads, [0, 100])
    assert loads[0] == 0 < loads[1]
