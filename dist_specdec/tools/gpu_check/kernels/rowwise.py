"""Checks of the kernels that work row by row: norms, gates, sums and RoPE's angles."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_specdec.config.summation import in_rank_order
from dist_specdec.kernels.interface import Kernels
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.kernels.comparison import (
    expect_close,
    expect_same,
    reference,
)


def layer_steps(kernels: Kernels, rows: int, width: int) -> None:
    x = torch.randn(rows, width) * torch.logspace(-2, 2, rows)[:, None]
    weight = torch.rand(width)
    runs: list[Callable[[Kernels, Tensor], Tensor]] = [
        lambda k, x: k.rms_norm(x, weight, 1e-3),
        lambda k, x: k.add(x, x * x, 0.7),
        lambda k, x: k.add(x, weight),
        lambda k, x: k.gated(x, "silu"),
        lambda k, x: k.gated(x, "gelu_tanh"),
        lambda k, x: k.relu(x, squared=False),
        lambda k, x: k.relu(x, squared=True),
        lambda k, x: k.soft_cap(x, 30.0),
        lambda k, x: k.concat([x, -x]),
    ]
    for run in runs:
        whole = run(kernels, x)
        expect_close(whole, run(reference(kernels), x), 1e-5, 5e-6)
        expect_same(torch.cat([run(kernels, row) for row in x.split(1)]), whole, "in a row alone")


def rank_sum(kernels: Kernels) -> None:
    """Check the all-reduce's order of sums, on parts that no real peers sent."""
    parts = torch.randn(8, 1, 3, 203)

    class Gathered(Group):
        """A group whose peers all sent `parts`."""

        def all_gather(self, x: Tensor) -> Tensor:
            return parts.flatten(2)

    group = Gathered(0, len(parts))
    arguments = parts[0], group, in_rank_order(len(parts))
    exact = reference(kernels).all_reduce(*arguments)
    expect_same(kernels.all_reduce(*arguments), exact, "from the sum in rank order")


def angles(kernels: Kernels, pairs: int) -> None:
    positions = torch.tensor([0, 1, 1023, 77777, 262143]).int()
    arguments = positions, 1e4 ** -(torch.arange(pairs) / pairs), 1.2
    expect_close(kernels.rotation(*arguments), reference(kernels).rotation(*arguments), 3e-7)
