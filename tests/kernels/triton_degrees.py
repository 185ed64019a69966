"""Checks that the Triton kernels give the same bits at every TP degree, for the interpreter.

At gemma4-31B's true width they take most of an hour:

    TRITON_INTERPRET=1 python -m tests.kernels.triton_degrees

`CHECKS` are shorter. Their sums have the 31B's lengths, but there are fewer of them.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch

from dist_specdec.config.sharding import INPUTS, Split
from dist_specdec.config.summation import divide_sum
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.tools.gpu_check import degrees
from dist_specdec.tools.gpu_check.kernels.comparison import BF16, FP8
from dist_specdec.tools.gpu_check.kernels.matrices import random_matrix
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Cut(Gemma):
    """A Gemma whose MLP's width does not follow its hidden size."""

    intermediate: int = 21504

    def _sizes(self):
        return super()._sizes() | {"intermediate_size": self.intermediate}


def backend():
    from dist_specdec.kernels.triton.backend import TritonKernels

    return TritonKernels(CPU, BF16, exact=True)


@contextmanager
def few_programs():
    """The interpreter's time goes by the program. So tiles are 16 times as wide, on a GPU a 16th
    the size, and products are split as often as they really are."""
    from dist_specdec.kernels.triton import attention, launching, matmul

    def wide(rows, matrix, dtype, real=matmul._tile):
        tile = real(rows, matrix, dtype)
        times = min(16, launching.power_of_two(launching.blocks(matrix.outputs, tile.outputs)))
        return tile._replace(outputs=times * tile.outputs, warps=times * tile.warps)

    with (
        patch.multiple(matmul, _tile=wide, FULL_WAVE=launching.FULL_WAVE // 16),
        patch.object(attention, "_MAX_PROGRAMS", 1),
    ):
        yield


def same_bits(layer, kv_dtype, rows, tps, **sizes):
    model = Cut(layers=PERIOD, vocab=4096, **sizes).plan(kernels="torch").target
    with few_programs(), patch.object(degrees, "ROWS", rows):
        degrees.assert_same_at_every_degree(backend(), model, degrees.LAYERS[layer], kv_dtype, tps)


def any_number_of_spans_gives_the_trees_bits():
    """Against the tree written out, over the kernel's own sums of single leaves.

    A sum takes 8 registers here, so with few of them the others are parked.
    """
    from dist_specdec.kernels.triton import matmul

    kernels, x = backend(), torch.randn(2, 9 * 64)
    sums, _ = divide_sum(Split(INPUTS, 9), 9 * 64, 0, 1)
    for kind in "plain", "int4 g32":
        weight = random_matrix(kind, (16, 9 * 64), BF16)
        plain = weight.expand().bfloat16() if isinstance(weight, Quantized) else weight
        a, b, c, d, e, f, g, h, i = (
            kernels.partial_sums(inputs.contiguous(), kernels.pack(leaf.contiguous(), False, None))
            for inputs, leaf in zip(x.split(64, 1), plain.split(64, 1), strict=True)
        )
        tree = (((a + b) + c) + (d + e)) + ((f + g) + (h + i))
        for spans, registers in (1, 128), (2, 128), (1, 16), (1, 8), (2, 8), (4, 8), (9, 128):
            limits = {"_SLOT_REGISTERS_PLAIN": registers, "_SLOT_REGISTERS_QUANTIZED": registers}
            with patch.multiple(matmul, _MAX_WANTED_SPANS=spans, **limits):
                found = kernels.partial_sums(x, kernels.pack(weight, False, sums))
            assert torch.equal(found, tree), (kind, spans, registers)


CHECKS = {
    "down_proj": partial(same_bits, "MLP", BF16, (1,), (3, 8), hidden=32),
    "down_proj, INT4": partial(same_bits, "MLP", BF16, (33,), (3,), hidden=32, int4=True),
    "gate_proj": partial(same_bits, "MLP", BF16, (1,), (8,), intermediate=2048),
    "the head": partial(same_bits, "head", BF16, (1,), (3, 8)),
    "sliding attention": partial(same_bits, "sliding attention", FP8, (1,), (3,), hidden=32),
    "full attention": partial(same_bits, "full attention", BF16, (1,), (8,), hidden=32),
    "any number of spans": any_number_of_spans_gives_the_trees_bits,
}

if __name__ == "__main__":
    with few_programs():
        for name, check in degrees.cases(Gemma(layers=PERIOD, vocab=4096), CPU, kernels="triton"):
            check()
            print(name, flush=True)
