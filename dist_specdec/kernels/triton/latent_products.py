"""Latent attention's two products with `kv_b_proj`, in which each head has a matrix of its own.

Both read the one packed matrix, plain or quantized: `absorb` sums over a head's key rows, and
`expand` along its value rows. Tiles have one shape for any number of rows or heads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.latent import LatentHeads
from dist_specdec.kernels.triton.latent_entries import load_rotated
from dist_specdec.kernels.triton.launching import TYPES, Launch, blocks, power_of_two
from dist_specdec.kernels.triton.matrices import Matrix, read_tile

_ROWS = 32  # of the batch, in a tile; too few for `wgmma`, whose operands need guarding
_MATRIX_ROWS = 32  # few, so that one row's 16 heads at TP 8 still make 64 programs
_PLAIN_COLUMNS = 64  # a quantized matrix is read by its own blocks


def absorb(
    launch: Launch,
    queries: Tensor,
    rotation: Tensor,
    heads: LatentHeads,
    batch: Batch,
    dtype: torch.dtype,
) -> Tensor:
    shape, rows = heads.shape, len(queries)
    y = queries.new_empty(rows, heads.count * (shape.rank + shape.rope_dim), dtype=dtype)
    constants = _constants(heads, dtype)
    launch(
        _absorb,
        (blocks(rows, _ROWS), heads.count, blocks(shape.rank, constants["K"]) + 1),
        *(y, queries, *heads.matrix.arguments, rows, rotation, batch.positions),
        *(float(heads.scale), float(shape.growth), shape.growth_period),
        **constants,
        ROPE=shape.rope_dim,
        INTERLEAVED=shape.interleaved,
        R=power_of_two(shape.rope_dim),
        enable_fp_fusion=False,  # so that each of a thread's rows is rounded alike
    )
    return y


def expand(launch: Launch, mixed: Tensor, heads: LatentHeads, dtype: torch.dtype) -> Tensor:
    rows = len(mixed)
    y = mixed.new_empty(rows, heads.count * heads.value_dim, dtype=dtype)
    launch(
        _expand,
        (blocks(rows, _ROWS), heads.count, blocks(heads.value_dim, _MATRIX_ROWS)),
        *(y, mixed, *heads.matrix.arguments, rows),
        **_constants(heads, dtype),
    )
    return y


def _constants(heads: LatentHeads, dtype: torch.dtype) -> dict[str, Any]:
    """What both kernels are compiled for."""
    matrix: Matrix = heads.matrix
    return matrix.constants | {
        "NOPE": heads.shape.nope_dim,
        "VALUE": heads.value_dim,
        "DTYPE": TYPES[dtype],
        "M": _ROWS,
        "N": _MATRIX_ROWS,
        "K": matrix.block if matrix.bits else _PLAIN_COLUMNS,
    }


@triton.jit(do_not_specialize=["rows", "positions", "period"])
def _absorb(
    y: tl.tensor,
    queries: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    rank: tl.tensor,
    rows: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    growth: tl.tensor,
    period: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """K columns of one head's queries for M rows, from N of the matrix's rows at a time.

    The last program along the columns takes the rotary part instead. R is ROPE padded.
    """
    head = tl.program_id(1)
    m = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    live = m < rows
    entry = m.to(tl.int64) * tl.num_programs(1) + head
    queries += entry * (NOPE + ROPE)
    y += entry * (rank + ROPE)
    periods = tl.load(positions + m, live, 0) // period
    factor = scale * (1 + growth * tl.log(1 + periods.to(tl.float32)))
    start = tl.program_id(2) * K
    if start < rank:
        total = tl.full((M, K), 0, tl.float32)
        for first in range(0, NOPE, N):
            d = first + tl.arange(0, N)
            n = head * (NOPE + VALUE) + d
            to_key = read_tile(
                data, scales, zeros, outputs, rank, n, d < NOPE, start, BITS, FLOATING, GROUP, N, K
            )
            fixed = tl.load(queries + d[None, :], live & (d < NOPE)[None, :], 0.0)
            total = tl.dot(fixed.to(DTYPE), to_key.to(DTYPE), total, input_precision="ieee")
        k = start + tl.arange(0, K)[None, :]
        tl.store(y + k, total * factor, live & (k < rank))
    else:
        r = tl.arange(0, R)[None, :]
        inside = live & (r < ROPE)
        rotated = load_rotated(queries + NOPE, rotation + m * ROPE, r, inside, ROPE, INTERLEAVED)
        tl.store(y + rank + r, rotated * factor, inside)


@triton.jit(do_not_specialize=["rows"])
def _expand(
    y: tl.tensor,
    mixed: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    rank: tl.tensor,
    rows: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    DTYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """N of one head's values for M rows, from K columns of the latent at a time."""
    head = tl.program_id(1)
    m = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    live = m < rows
    entry = m.to(tl.int64) * tl.num_programs(1) + head
    d = tl.program_id(2) * N + tl.arange(0, N)
    n = head * (NOPE + VALUE) + NOPE + d
    total = tl.full((M, N), 0, tl.float32)
    for start in range(0, rank, K):
        to_value = read_tile(
            data, scales, zeros, outputs, rank, n, d < VALUE, start, BITS, FLOATING, GROUP, N, K
        )
        k = start + tl.arange(0, K)[None, :]
        latent = tl.load(mixed + entry * rank + k, live & (k < rank), 0.0)
        total = tl.dot(
            latent.to(DTYPE), tl.trans(to_value.to(DTYPE)), total, input_precision="ieee"
        )
    tl.store(y + entry * VALUE + d[None, :], total, live & (d < VALUE)[None, :])
