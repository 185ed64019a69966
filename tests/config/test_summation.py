"""The expression that the ranks and the all-reduce compute together, written out as text."""

import pytest

from dist_specdec.config.sharding import INPUTS, Split, by_feature_run
from dist_specdec.config.summation import divide_sum, sum_tree
from dist_specdec.parallel.group import add_parts

HEAD = 16


class Text(str):
    def __add__(self, right):
        return Text(f"({self}+{right})")


def computed(split, inputs, size, unit=HEAD):
    """Each leaf is named by its first input in the whole matrix, counted in units."""
    places, reductions = {}, set()
    for rank in range(size):
        sums, reduction = divide_sum(split, inputs, rank, size)
        [held] = split.spans(inputs, rank, size)
        assert [i for leaf, _ in sums.leaves for i in leaf.inputs] == list(range(len(held)))
        stack = []
        for leaf, additions in sums.leaves:
            assert held[leaf.inputs.start] % sums.grain == 0
            stack.append(Text(held[leaf.inputs.start] // unit))
            for _ in range(additions):
                stack[-2:] = [stack[-2] + stack[-1]]
        assert len(stack) <= reduction.room
        places |= dict(enumerate(stack, rank * reduction.room))
        reductions.add((reduction, sums.grain))
    [(reduction, _)] = reductions
    return add_parts(places, reduction)


@pytest.mark.parametrize(
    ("heads", "expression"),
    [
        (1, "0"),
        (3, "((0+1)+2)"),
        (8, "(((0+1)+(2+3))+((4+5)+(6+7)))"),
        (9, "((((0+1)+2)+(3+4))+((5+6)+(7+8)))"),
        (12, "((((0+1)+2)+((3+4)+5))+(((6+7)+8)+((9+10)+11)))"),
    ],
)
def test_the_order_is_this_one(heads, expression):
    for size in range(1, heads + 1):
        assert computed(Split(INPUTS, heads), heads * HEAD, size) == expression


@pytest.mark.parametrize("heads", [*range(2, 17), 28, 32, 40, 42, 64])
def test_every_degree_computes_one_expression_and_powers_of_two_send_one_part(heads):
    widths = 101, 1536, 2000, 11008
    splits = [(by_feature_run(width, heads, INPUTS), width) for width in widths]
    for split, inputs in (Split(INPUTS, heads), heads * HEAD), *splits:
        assert len({computed(split, inputs, size) for size in range(1, min(heads, 17) + 1)}) == 1
        for size in 1, 2, 4, 8, 16, 32:
            assert size > heads or divide_sum(split, inputs, 0, size)[1].room == 1


def test_the_31bs_mlp_is_divided_evenly_and_between_groups_of_128():
    split = by_feature_run(21504, 32, INPUTS)
    for size in 2, 4, 8:
        assert {len(split.spans(21504, rank, size)[0]) for rank in range(size)} == {21504 // size}
    assert divide_sum(split, 21504, 0, 1)[0].grain == 128


def test_heads_that_kernels_cannot_stop_between_have_no_tree():
    assert sum_tree(Split(INPUTS, 4), 4 * 24) is None
    assert sum_tree(Split(INPUTS, 4), 4 * 80)
