"""Checks of the kernels that read a matrix: products and embedding lookups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_specdec.config.sharding import Split
from dist_specdec.config.summation import divide_sum
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.tools.gpu_check.kernels.comparison import (
    BF16,
    FP8,
    FP32,
    expect_close,
    expect_same,
    reference,
)

_ROWS_AT_ONCE = 8192  # of a matrix, so that its fp64 copy stays small

# A format's codes, its group (0 for a whole row), its scales' type, and whether it has zeros.
FORMATS = {
    "int4 g32": (torch.uint8, 32, BF16, False),
    "int4 g16 zeros": (torch.uint8, 16, FP32, True),
    "int4 g128 zeros": (torch.uint8, 128, torch.float16, True),
    "int8 row": (torch.int8, 0, FP32, False),
    "int8 g32 zeros": (torch.int8, 32, BF16, True),
    "fp8 row": (FP8, 0, BF16, False),
    "fp8 g128": (FP8, 128, FP32, False),
}


def random_matrix(kind: str, size: tuple[int, int], dtype: torch.dtype) -> Tensor | Quantized:
    """A random matrix in one of `FORMATS`, or "plain".

    Its products with unit noise are of about unit size.
    """
    outputs, inputs = size
    if kind == "plain":
        return torch.randn(size, dtype=dtype).mul_(inputs**-0.5)
    code, group, scale_type, has_zeros = FORMATS[kind]
    spread = {torch.uint8: 5, torch.int8: 74, FP8: 100}[code]  # of random codes' values
    group = group or inputs
    row_bytes = inputs // 2 if code == torch.uint8 else inputs
    codes = torch.randint(256, (outputs, row_bytes), dtype=torch.uint8)
    if code == FP8:
        codes.masked_fill_(codes & 127 == 127, 0)  # NaN
    scales = (torch.rand(outputs, -(-inputs // group)) + 0.5) / spread / inputs**0.5
    zeros = (torch.rand(scales.shape) * 15).to(scale_type) if has_zeros else None
    return Quantized(codes.view(code), scales.to(scale_type), zeros, group)


def exact_product(x: Tensor, weight: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
    """The product in fp64, because the torch backend rounds its sums to the engine's dtype."""
    parts = (weight[n : n + _ROWS_AT_ONCE] for n in range(0, len(weight), _ROWS_AT_ONCE))
    plain = (part.expand() if isinstance(part, Quantized) else part for part in parts)
    return torch.cat([x.to(dtype).double() @ part.to(dtype).double().T for part in plain], 1)


def sum_error(inputs: int) -> float:
    """The error allowed in a sum of `inputs` terms.

    A tensor core truncates, so its error grows with the number of terms and not its root.
    """
    return 1e-5 + 6e-8 * inputs


def product(
    kernels: Kernels,
    kind: str,
    size: tuple[int, int],
    rows: Sequence[int],
    repeats: int = 0,
    split: Split | None = None,
) -> None:
    """Check a product at the first of `rows`, and that each other count gives the same bits.

    Each count is run `repeats` more times, since a race may spoil only one run in a thousand. With
    a `split`, the matrix is row-parallel and follows that split's tree of sums.
    """
    weight = random_matrix(kind, size, kernels.dtype)
    x = torch.randn(rows[0], size[1])
    divided = divide_sum(split, size[1], 0, 1) if split else None
    packed = kernels.pack(weight, sums=divided[0] if divided else None)
    whole = kernels.linear(x, packed)
    expect_close(whole, exact_product(x, weight, kernels.dtype), sum_error(size[1]))
    for count in rows:
        expected = whole[-count:]
        if count < len(x):
            expect_same(kernels.linear(x[-count:], packed), expected, f"among {count} rows")
        operand = x[-count:].to(kernels.dtype)  # as a layer gives it
        spoiled = torch.zeros((), dtype=torch.int64)  # on the device, so that runs follow closely
        for _ in range(1 + repeats):
            spoiled += (kernels.summed(kernels.unsummed_linear(operand, packed)) != expected).any()
        if spoiled:
            raise AssertionError(f"{int(spoiled)} of {1 + repeats} runs of {count} rows differ")


def inexact_product(kernels: Kernels, size: tuple[int, int]) -> None:
    weight = random_matrix("plain", size, kernels.dtype)
    x = torch.randn(40, size[1])
    found = kernels.linear(x, kernels.pack(weight))
    expect_close(found, exact_product(x, weight, kernels.dtype), sum_error(size[1]))


def lossy_product(kernels: Kernels, size: tuple[int, int]) -> None:
    """Check the weights of a matrix packed with `quantize`, read back through an identity."""
    weight = (torch.randn(size) * torch.logspace(-3, 1, size[0])[:, None]).to(kernels.dtype)
    read = kernels.linear(torch.eye(size[1]), kernels.pack(weight, quantize=True)).T
    largest = weight.float().abs().amax(1, keepdim=True)
    expect_close(read / largest, weight / largest, 1 / 250, 2**-8)


def embedding(kernels: Kernels, kind: str, size: tuple[int, int]) -> None:
    """Check lookups in a rank's part of a table, at its edges and beyond them."""
    weight = random_matrix(kind, size, kernels.dtype)
    first = 10
    last = first + size[0] - 1
    edges = torch.tensor([first - 1, first, last, last + 1])
    tokens = torch.cat([edges, torch.randint(last + 10, (15,))]).int()
    found = kernels.embed(tokens, kernels.pack_table(weight, kernels.pack(weight)), first, 73.5)
    expect_same(found, reference(kernels).embed(tokens, weight, first, 73.5), "from the table")
