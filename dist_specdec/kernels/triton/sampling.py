"""The sampler's kernels: each row's argmax, and Gumbel noise."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.triton.launching import Launch, blocks

_BEST_BLOCK = 2048  # scores that one program reduces
_NOISE_BLOCK = 512  # fewer, since each takes two logarithms in fp64


def best(launch: Launch, scores: Tensor, ids: Tensor) -> Tensor:
    rows, width = scores.shape
    keys = scores.new_empty(rows, blocks(width, _BEST_BLOCK), dtype=torch.int64)
    launch(_best, keys.shape, keys, scores.contiguous(), ids.contiguous(), width, BLOCK=_BEST_BLOCK)
    return keys.amax(1)


def gumbel(launch: Launch, streams: Sequence[int], ids: Tensor) -> Tensor:
    width = ids.shape[-1]
    noise = ids.new_empty(len(streams), width, dtype=torch.float32)
    seeds = upload(np.array(streams, np.uint64).view(np.int64), ids.device, np.int64)
    grid = len(streams), blocks(width, _NOISE_BLOCK)
    stride = width if ids.dim() == 2 else 0  # between rows of `ids`
    launch(_gumbel, grid, noise, seeds, ids.contiguous(), width, stride, BLOCK=_NOISE_BLOCK)
    return noise


@triton.jit(do_not_specialize=["ids"])
def _best(
    keys: tl.tensor, scores: tl.tensor, ids: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The greatest `sort_keys` value in one block of a row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(scores + row * width + column, column < width)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 ties with +0
    order = tl.where(column < width, bits ^ ((bits >> 31) & 0x7FFFFFFF), -(2**31))
    top = tl.max(order, 0)
    token = tl.load(ids + tl.min(tl.where(order == top, column, width), 0))
    key = ((top.to(tl.int64) + 1) << 32) - 1 - token
    tl.store(keys + row * tl.num_programs(1) + tl.program_id(1), key)


@triton.jit(do_not_specialize=["ids", "width", "stride"])
def _gumbel(
    noise: tl.tensor,
    seeds: tl.tensor,
    ids: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One block of a row's noise: SplitMix64, to a uniform value, to -log(-log(u))."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z = (tl.load(ids + row * stride + column, column < width, 0) + 1).to(tl.uint64)
    z = z * 0x9E3779B97F4A7C15 + tl.load(seeds + row).to(tl.uint64)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    tl.store(noise + row * width + column, -tl.log(-tl.log(uniform)).to(tl.float32), column < width)
