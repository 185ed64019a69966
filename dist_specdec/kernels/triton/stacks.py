"""Experts' matrices in GPU memory, and the grouped products that read them.

A program takes one block of pairs (see `dispatching`) and a tile of the outputs, with the dense
product's steps. So a pair has the bits that `linear` gives its row, in whatever block it lies.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.config.summation import PartialSums
from dist_specdec.kernels.experts import STEP, Stack
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.triton import matmul, summation
from dist_specdec.kernels.triton.dispatching import Blocks, read_block
from dist_specdec.kernels.triton.launching import Launch, blocks
from dist_specdec.kernels.triton.matmul import add_step, sum_span
from dist_specdec.kernels.triton.matrices import Matrix, as_stored, lay_out
from dist_specdec.kernels.triton.summation import LEAF_FIELDS, SpanSums

_ALIGNMENT = 128  # bytes: a cache line, at which each of a slot's tensors starts
# Beside this number, fp64's step is `STEP`. So adding it and taking it off again does the rounding.
_ROUNDER = tl.constexpr(1.5 * 2.0**52 * STEP)


class TritonStack(Stack):
    """One buffer with a row for each slot, which holds a `Matrix`'s tensors end to end.

    The buffer never moves, so a CUDA graph reads whatever its slots hold when it is replayed.
    """

    def __init__(
        self,
        kernels: Kernels,
        launch: Launch,
        slots: int,
        like: Tensor | Quantized,
        quantize: bool,
        leaves: PartialSums | None,
    ) -> None:
        self._kernels = kernels
        self._launch = launch
        self._quantize = quantize
        self._leaves = leaves
        matrix = lay_out(as_stored(like, quantize, kernels.dtype), leaves)
        tensors = _tensors(matrix)
        sizes = (blocks(each.nbytes, _ALIGNMENT) * _ALIGNMENT for each in tensors.values())
        *starts, size = accumulate(sizes, initial=0)
        self._bytes = matrix.data.new_zeros(slots, size, dtype=torch.uint8)
        self._by_slot = {  # each is [slots, ...]
            name: self._bytes[:, start : start + each.nbytes]
            .view(each.dtype)
            .unflatten(1, each.shape)
            for (name, each), start in zip(tensors.items(), starts, strict=True)
        }
        self._first = replace(matrix, **{name: each[0] for name, each in self._by_slot.items()})

    def put(self, slot: int, weight: Tensor | Quantized) -> None:
        matrix = self._kernels.pack(weight, self._quantize, self._leaves)
        if _form(matrix) != _form(self._first):
            raise ValueError(f"a stack of {_form(self._first)} cannot hold {_form(matrix)}")
        for name, tensor in _tensors(matrix).items():
            self._by_slot[name][slot] = tensor

    def export(self, slot: int) -> Tensor:
        return self._bytes[slot].view(torch.int32).clone()

    def adopt(self, slot: int, words: Tensor) -> None:
        self._bytes[slot].view(torch.int32).copy_(words)

    def multiply(self, x: Tensor, pairs: Blocks) -> SpanSums:
        """The result has a row for each pair, in the order of `Routing`."""
        matrix, dtype = self._first, self._kernels.dtype
        tiles, constants = self._tiling(pairs)
        spans = matmul.choose_spans(pairs.height, matrix, tiles, fused=True)
        count, rows = len(spans.additions), len(pairs.members)
        y = x.new_empty(count, rows, matrix.outputs, dtype=torch.float32)
        self._launch(
            _multiply_pairs,
            (tiles, count),
            *(y, matmul.operand(x, pairs.height, matrix, dtype), pairs.table, pairs.members),
            *(*matrix.arguments, self._bytes.stride(0), rows),
            *(spans.first_leaves, spans.edges, spans.leaves),
            **constants,
            CHOSEN=pairs.weights.shape[1],
            HELD=spans.slots,
        )
        return SpanSums(y, spans.additions)

    def accumulate(self, sums: Tensor, features: Tensor, pairs: Blocks) -> None:
        matrix, dtype = self._first, self._kernels.dtype
        tiles, constants = self._tiling(pairs)
        self._launch(
            _accumulate_pairs,
            (tiles,),
            *(sums, features.to(dtype), pairs.table, pairs.members, pairs.weights),
            *(*matrix.arguments, self._bytes.stride(0)),
            summation.deal(matrix.sums, 1, matrix.data.device).leaves,
            **constants,
            CHOSEN=pairs.weights.shape[1],
        )

    def _tiling(self, pairs: Blocks) -> tuple[int, dict[str, Any]]:
        """The number of tiles in all blocks, and the constants of `matmul.tiling`."""
        tile, constants = matmul.tiling(pairs.height, self._first, self._kernels.dtype)
        assert tile.rows == pairs.height
        return len(pairs.table) * blocks(self._first.outputs, tile.outputs), constants


def _tensors(matrix: Matrix) -> dict[str, Any]:
    """The tensors that a matrix has, by field."""
    fields = {"data": matrix.data, "scales": matrix.scales, "zeros": matrix.zeros}
    return {name: tensor for name, tensor in fields.items() if tensor is not None}


def _form(matrix: Matrix) -> dict[str, Any]:
    """What the matrices of a stack have in common."""
    tensors = {name: (each.dtype, *each.shape) for name, each in _tensors(matrix).items()}
    return tensors | matrix.constants


@triton.jit
def _in_slot(first: tl.tensor, slot: tl.tensor, slot_bytes: tl.tensor) -> tl.tensor:
    """From a tensor of slot 0 to the same of another slot, whose number is int64."""
    return (first.to(tl.pointer_type(tl.int8)) + slot * slot_bytes).to(first.dtype)


@triton.jit(do_not_specialize=["pairs"])
def _multiply_pairs(
    y: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    members: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    slot_bytes: tl.tensor,
    pairs: tl.tensor,
    first_leaves: tl.tensor,
    edges: tl.tensor,
    leaves: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    CHOSEN: tl.constexpr,
    HELD: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One span's sums for a block of up to M pairs, and N outputs."""
    tiles = (outputs + N - 1) // N
    slot, start, stop = read_block(table, tl.program_id(0) // tiles)
    if start >= stop:
        return
    live = start + tl.arange(0, M) < stop
    pair = tl.load(members + start + tl.arange(0, M), live, 0).to(tl.int64)
    n = tl.program_id(0) % tiles * N + tl.arange(0, N)
    data = _in_slot(data, slot, slot_bytes)
    if scales is not None:
        scales = _in_slot(scales, slot, slot_bytes)
    if zeros is not None:
        zeros = _in_slot(zeros, slot, slot_bytes)
    span = tl.program_id(1)
    total = sum_span(
        None, x + (pair // CHOSEN)[:, None] * inputs, live, data, scales, zeros, outputs, inputs, n,
        first_leaves + span, edges + span, leaves,
        BITS, FLOATING, GROUP, DTYPE, HELD, 0, M, N, K,
    )  # fmt: skip
    y += (span * pairs + pair)[None, :] * outputs + n[:, None]
    tl.store(y, total, (n < outputs)[:, None] & live[None, :])


@triton.jit
def _accumulate_pairs(
    sums: tl.tensor,
    features: tl.tensor,
    table: tl.tensor,
    members: tl.tensor,
    weights: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    slot_bytes: tl.tensor,
    leaf: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    CHOSEN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Add the terms of a block of up to M pairs to their rows of `sums`, for N outputs.

    Programs add atomically and in any order, which cannot change a sum in fixed point.
    """
    tiles = (outputs + N - 1) // N
    slot, start, stop = read_block(table, tl.program_id(0) // tiles)
    if start >= stop:
        return
    live = start + tl.arange(0, M) < stop
    pair = tl.load(members + start + tl.arange(0, M), live, 0).to(tl.int64)
    n = tl.program_id(0) % tiles * N + tl.arange(0, N)
    data = _in_slot(data, slot, slot_bytes)
    if scales is not None:
        scales = _in_slot(scales, slot, slot_bytes)
    if zeros is not None:
        zeros = _in_slot(zeros, slot, slot_bytes)
    features += pair[:, None] * inputs
    weight = tl.load(weights + pair, live, 0.0)[None, :]
    terms = tl.full((N, M), 0, tl.float64)
    total = tl.full((N, M), 0, tl.float32)
    leaf_stop = tl.load(leaf)
    for step in range((inputs + K - 1) // K):
        total = add_step(
            total, features, live, data, scales, zeros, outputs, inputs, n, step * K,
            BITS, FLOATING, GROUP, DTYPE, N, K,
        )  # fmt: skip
        # Using the sum in every step makes Triton wait for the product: see `sum_span`.
        weighted = total * weight
        if step * K + K >= leaf_stop:
            terms += weighted.to(tl.float64) + _ROUNDER - _ROUNDER
            total = tl.full((N, M), 0, tl.float32)
            leaf += LEAF_FIELDS
            leaf_stop = tl.load(leaf)
    sums += (pair // CHOSEN)[None, :] * outputs + n[:, None]
    tl.atomic_add(sums, terms, (n < outputs)[:, None] & live[None, :], sem="relaxed")
