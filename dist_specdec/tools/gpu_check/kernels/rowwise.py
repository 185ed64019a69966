"""Checks of the kernels that work row by row: norms, gates, sums, RoPE's angles and sampling."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dist_specdec.config.summation import in_rank_order
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.kernels.comparison import (
    FP32,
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


def best(kernels: Kernels, width: int) -> None:
    """Check the argmax on ties, signed zeros and a row that is all -inf."""
    scores = -1 - torch.rand(6, width)
    ids = torch.arange(width) * 2 + 1000
    scores[0, [width - 1, 21, width // 2]] = -0.5
    scores[1, -2:] = 3
    scores[2, 5:7] = torch.tensor([-0.0, 0.0])
    scores[3] = -torch.inf
    scores[4] = torch.randn(width)
    expect_same(kernels.best(scores, ids), reference(kernels).best(scores, ids), "from torch's")


def gumbel(kernels: Kernels, width: int) -> None:
    noise = partial(kernels.gumbel, [2**64 - 12345, 7])
    on_cpu = TorchKernels(torch.device("cpu"), FP32)
    exact = on_cpu.gumbel([2**64 - 12345, 7], torch.arange(width, device="cpu"))
    whole = noise(torch.arange(width))
    chosen = torch.randint(width, (2, 64))
    expect_close(whole, exact.to(kernels.device), 1e-9, 2e-7)
    expect_same(noise(chosen), whole.gather(1, chosen), "among other ids")
