"""Checks of the fused kernels, which add a product's spans on their way to something else.

The number of spans follows the rows and the TP degree, and each number is compiled apart. So beyond
being right, every form of a product must give the very same bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.kernels.interface import Kernels, Norm, Unsummed, Update
from dist_specdec.tools.gpu_check.kernels.comparison import expect_close, expect_same, reference

_ABSOLUTE_ERROR = 1e-5
_RELATIVE_ERROR = 5e-6
_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")


def random_product(rows: int, width: int) -> tuple[Tensor, list[Any]]:
    """A product of about unit size, `[rows, width]`, and several ways to leave it in spans."""
    from dist_specdec.kernels.triton.summation import SpanSums

    a, b, c, d, e, f, g, h = leaves = torch.randn(8, rows, width) / 8**0.5
    left, right = (a + b) + (c + d), (e + f) + (g + h)
    return left + right, [
        SpanSums(torch.stack([left, right]), (0, 1)),
        SpanSums(torch.stack([left, e + f, g, h]), (0, 0, 0, 3)),
        SpanSums(leaves, (0, 1, 0, 2, 0, 1, 0, 3)),
    ]


def _check_forms(
    kernels: Kernels,
    rows: int,
    width: int,
    step: Callable[[Kernels, slice, Unsummed], tuple[Tensor, ...]],
) -> None:
    """Check `step(backend, some rows, their product)`, whose results have a row for each."""
    summed, products = random_product(rows, width)
    everything = slice(None)
    whole = step(kernels, everything, summed)
    for found, exact in zip(whole, step(reference(kernels), everything, summed), strict=True):
        rounding = torch.finfo(found.dtype).eps  # of an operand, which the reference keeps in fp32
        expect_close(found, exact, _ABSOLUTE_ERROR, _RELATIVE_ERROR + rounding)
    for product in products:
        when = f"from {len(product.spans)} spans"
        last_row = product._replace(spans=product.spans[:, -1:].contiguous())
        together, alone = (
            step(kernels, everything, product),
            step(kernels, slice(-1, None), last_row),
        )
        for expected, found, found_alone in zip(whole, together, alone, strict=True):
            expect_same(found, expected, when)
            expect_same(found_alone, expected[-1:], f"in a row alone, {when}")


def gating(kernels: Kernels, rows: int, features: int) -> None:
    """Check `sum_and_gate`."""

    def step(backend: Kernels, _: slice, product: Unsummed) -> tuple[Tensor, ...]:
        return tuple(backend.sum_and_gate(product, activation) for activation in _ACTIVATIONS)

    _check_forms(kernels, rows, 2 * features, step)


def between_blocks(kernels: Kernels, rows: int, width: int, norms_output: bool) -> None:
    """Check `add_and_norm` and `add_update`: as in Gemma if it `norms_output`, else as in Llama."""
    x = torch.randn(rows, width) * torch.logspace(-2, 2, rows)[:, None]
    output_norm = Norm(torch.rand(width), 1e-2) if norms_output else None
    scale = 0.7 if norms_output else 1.0
    norm = Norm(torch.rand(width), 1e-3)

    def step(backend: Kernels, some: slice, product: Unsummed) -> tuple[Tensor, ...]:
        update = Update(product, output_norm, scale)
        stream, operand = backend.add_and_norm(x[some], update, norm, rounded=True)
        _, normed = backend.add_and_norm(x[some], update, norm, rounded=False)
        expect_same(backend.add_update(x[some], update), stream, "without the second norm")
        expect_same(backend.rms_norm(stream, *norm), normed, "from the norm by itself")
        expect_same(operand, normed.to(operand.dtype), "once rounded")
        return stream, operand, normed

    _check_forms(kernels, rows, width, step)
