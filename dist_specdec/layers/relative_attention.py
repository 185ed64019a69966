"""T5's attention, whose scores have a learnt bias by head and distance.

It is written in torch for every backend, and reduces in fp64 in order to stay row-invariant. A page
holds `[heads, 2, PAGE, head_dim]`, whatever the backend's own arrangement.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.shapes import AttentionShape, EncoderShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.shard import Shard


@dataclass(frozen=True)
class RelativePositions:
    """What all layers of a pass share: where its rows go, and what each sequence's rows read."""

    pages: Tensor
    offsets: Tensor
    runs: list[tuple[slice, Tensor, Tensor]]  # its rows, its pages, its bias `[heads, rows, keys]`


class DistanceBias:
    """T5's table of biases by head and distance, which gives a batch its `RelativePositions`."""

    def __init__(self, shard: Shard, module: str, shape: EncoderShape, causal: bool) -> None:
        self._reach = shape.max_distance
        learnt = shard.tensor(f"{module}.weight")  # [buckets, this rank's heads]
        table = learnt[_buckets(shape, causal).to(learnt.device)]
        self._bias = table.T.double().contiguous()  # by how far ahead the key is, from -reach on
        if causal:
            self._bias[:, self._reach + 1 :] = -torch.inf

    def __call__(self, batch: Batch, table: Tensor) -> RelativePositions:
        """`table` is the block table. In an encoder, each sequence must be whole in the batch."""
        runs = []
        row = 0
        for slot, positions in batch.runs:
            keys = torch.arange(positions.stop, device=table.device)
            ahead = (keys - keys[positions.start :, None]).clamp(-self._reach, self._reach)
            pages = table[slot, : pages_for(positions.stop)].long()
            runs.append(
                (slice(row, row + len(positions)), pages, self._bias[:, ahead + self._reach])
            )
            row += len(positions)
        pages = table[batch.slots, batch.positions // PAGE]
        return RelativePositions(pages.long(), batch.positions.long() % PAGE, runs)


def _buckets(shape: EncoderShape, causal: bool) -> Tensor:
    """The bucket of each distance, from -`max_distance` to +`max_distance`.

    A direction's first half has one distance each, and the rest widen geometrically.
    """
    ahead = torch.arange(-shape.max_distance, shape.max_distance + 1)
    count = shape.buckets if causal else shape.buckets // 2
    near, distance = count // 2, ahead.abs()
    # In fp32 and in this order, as in training: some distances fall right on a bucket's edge.
    octaves = (distance.clamp(min=near) / near).log() / math.log(shape.max_distance / near)
    far = (near + (octaves * (count - near)).long()).clamp(max=count - 1)
    return torch.where(distance < near, distance, far) + (ahead > 0) * (0 if causal else count)


class RelativeAttention:
    """One block of T5's self-attention, `[rows, hidden]` to `[rows, hidden]`."""

    def __init__(self, shard: Shard, module: str, shape: AttentionShape) -> None:
        shard.forbid_replay()
        self._dim = shape.head_dim
        self._qkv = Linear(shard, *(f"{module}.{name}_proj" for name in "qkv"))
        self._out = RowParallelLinear(shard, f"{module}.o_proj")

    def __call__(
        self, x: Tensor, positions: RelativePositions, kv: PagedKv, batch: Batch
    ) -> Tensor:
        qkv = self._qkv(x).view(len(x), 3, -1, self._dim)
        pool = kv.pool.unflatten(-1, (PAGE, self._dim))
        entries = qkv[:, 1:].transpose(1, 2)
        if pool.dtype == torch.float8_e4m3fn:
            largest = torch.finfo(pool.dtype).max
            entries = entries.clamp(-largest, largest)
        pool[positions.pages, :, :, positions.offsets] = entries.to(pool.dtype)
        queries = qkv[:, 0].transpose(0, 1).double()
        mixed = x.new_empty(len(x), len(queries), self._dim)
        for rows, pages, bias in positions.runs:
            stored = pool.index_select(0, pages).permute(2, 1, 0, 3, 4)
            stored = stored.to(torch.float64, memory_format=torch.contiguous_format)
            k, v = stored.flatten(2, 3)[:, :, : bias.shape[2]]
            weights = torch.baddbmm(bias, queries[:, rows], k.mT).softmax(-1)
            mixed[rows] = torch.bmm(weights, v).transpose(0, 1)
        return self._out(mixed.flatten(1))
