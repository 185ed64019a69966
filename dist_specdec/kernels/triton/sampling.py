"""The best token of each row, and the sampler's noise."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.triton.launching import Launch, blocks


def best(launch: Launch, scores: Tensor, ids: Tensor) -> Tensor:
    (rows, width), block = scores.shape, 2048
    keys = scores.new_empty(rows, blocks(width, block), dtype=torch.int64)
    launch(_best, keys.shape, keys, scores.contiguous(), ids.contiguous(), width, BLOCK=block)
    return keys.amax(1)


def gumbel(launch: Launch, streams: Sequence[int], ids: Tensor) -> Tensor:
    width, block = ids.shape[-1], 512
    noise = ids.new_empty(len(streams), width, dtype=torch.float32)
    seeds = upload(np.array(streams, np.uint64).view(np.int64), ids.device, np.int64)
    grid, stride = (len(streams), blocks(width, block)), width * (ids.dim() - 1)
    launch(_gumbel, grid, noise, seeds, ids.contiguous(), width, stride, BLOCK=block)
    return noise


@triton.jit(do_not_specialize=["ids"])
def _best(
    keys: tl.tensor, scores: tl.tensor, ids: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The greatest `rank_keys` value in one block of a row."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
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
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z = (tl.load(ids + row * stride + column, column < width, 0) + 1).to(tl.uint64)
    z = z * 0x9E3779B97F4A7C15 + tl.load(seeds + row).to(tl.uint64)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    tl.store(noise + row * width + column, -tl.log(-tl.log(uniform)).to(tl.float32), column < width)
