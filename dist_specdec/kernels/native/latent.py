"""`LatentKernels` over the latent_*.c files. Arguments come in the order of their structs."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.config.shapes import LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.kernels.latent import EPS, IndexKeys, LatentHeads, LatentKernels
from dist_specdec.kernels.native.build import Unavailable
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.native.quantized import KINDS, SCALE_TYPES
from dist_specdec.kernels.quantized import Quantized

# The kernels' working space is on a thread's stack. Within these limits it is under 2 MB.
_MAX_ENTRY_WIDTH = 2048
_MAX_INDEXER_HEADS = 128
_ALL_KEYS = 2**31  # more than any row has
_PARTIAL_FLOATS = 1 << 22  # attention takes its rows in turns, whose partial results fit in these
_SHORTLIST_ROOM = 4  # latent_indexer.c takes so many sort keys for each one that is wanted
_KEY_WORDS = 2  # of a sort key


def check_latent(shape: LatentShape) -> None:
    """Raise `Unavailable` if a layer is too wide for these kernels."""
    if shape.width > _MAX_ENTRY_WIDTH:
        raise Unavailable(f"they need a latent and its keys to total up to {_MAX_ENTRY_WIDTH}")
    if shape.indexer and shape.indexer.heads > _MAX_INDEXER_HEADS:
        raise Unavailable(f"they need an indexer of up to {_MAX_INDEXER_HEADS} heads")


class _Stored(NamedTuple):
    """`kv_b_proj` as it was read: the first fields of latent_rows.c's `ByHead`."""

    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    kind: int
    float_type: int
    group: int


def _by_head(heads: LatentHeads) -> tuple[Tensor | int | None, ...]:
    """The fields of latent_rows.c's `ByHead`."""
    return *heads.matrix, heads.count, heads.shape.rank, heads.shape.nope_dim, heads.value_dim


def _entries(kv: PagedKv, batch: Batch) -> tuple[Tensor | int | None, ...]:
    """The fields of latent.h's `Entries`."""
    tensors = kv.pool, kv.table, batch.positions, batch.places, batch.slots
    sizes = kv.table.shape[1], len(batch), kv.pool.shape[2], kv.pool.element_size()
    if batch.branches:
        return *tensors, batch.anchors, batch.paths.data_ptr(), batch.paths.stride(0), *sizes
    return *tensors, None, None, 0, *sizes


class NativeLatent(LatentKernels):
    """Latent attention in C. All its products are in fp32."""

    def __init__(self, kernels: Kernels, call: Caller) -> None:
        self._kernels = kernels
        self._call = call
        self._lanes = call.constant("vector_lanes")
        self._segments = call.constant("latent_segments")

    def pack(self, weight: Tensor | Quantized) -> _Stored:
        self._kernels.weight_bytes += weight.nbytes
        if isinstance(weight, Tensor):
            return _Stored(weight.contiguous(), None, None, 0, SCALE_TYPES.index(weight.dtype), 0)
        scales = weight.scales.contiguous()
        return _Stored(
            values=weight.codes.contiguous(),
            scales=scales,
            zeros=None if weight.zeros is None else weight.zeros.to(scales.dtype).contiguous(),
            kind=KINDS[weight.codes.dtype],
            float_type=SCALE_TYPES.index(scales.dtype),
            group=weight.group,
        )

    def store(
        self,
        compressed: Tensor,
        norm: Tensor,
        index: IndexKeys | None,
        rotation: Tensor,
        shape: LatentShape,
        kv: PagedKv,
        batch: Batch,
    ) -> None:
        tensors = compressed, norm, rotation, *(index or (None, None, None))
        constants = shape.rank, shape.rope_dim, shape.interleaved, EPS
        parts = self._call.light_parts(compressed)
        self._call("store_entries", *_entries(kv, batch), *tensors, *constants, parts=parts)

    def absorb(self, queries: Tensor, rotation: Tensor, heads: LatentHeads, batch: Batch) -> Tensor:
        shape = heads.shape
        y = self._call.empty(len(queries), heads.count * (shape.rank + shape.rope_dim))
        tensors = y, queries, rotation, batch.positions
        sizes = len(y), shape.rope_dim, shape.interleaved, shape.growth_period
        factors = float(heads.scale), float(shape.growth)
        parts = self._call.heavy_parts(heads.count)
        self._call("absorb", *_by_head(heads), *tensors, *sizes, *factors, parts=parts)
        return y

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotation: Tensor,
        shape: LatentShape,
        kv: PagedKv,
        batch: Batch,
    ) -> Tensor:
        indexer, call, rows = shape.indexer, self._call, len(batch)
        assert indexer
        pieces = -(-call.threads // rows)  # of each row's keys, so that no thread is idle
        parts = call.heavy_parts(rows * pieces)
        candidates = call.empty(rows * pieces, _KEY_WORDS * indexer.chosen)
        room = call.empty(parts * _SHORTLIST_ROOM, _KEY_WORDS * indexer.chosen)
        chosen = call.empty(rows, indexer.chosen).view(torch.int32)
        selection = candidates, room, pieces, indexer.chosen
        scoring = queries, weights, rotation, indexer.heads, indexer.head_dim, shape.rope_dim
        call("score_keys", *_entries(kv, batch), *selection, *scoring, parts=parts)
        call("choose_keys", *selection, chosen, batch.positions, rows, parts=min(rows, parts))
        return chosen

    def attend(
        self, queries: Tensor, chosen: Tensor | None, heads: LatentHeads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        call, rank = self._call, heads.shape.rank
        y = call.empty(len(queries), heads.count * rank)
        vectors = -(-heads.count // self._lanes)
        row_floats = self._segments * vectors * self._lanes * (rank + 2)  # with a peak and a total
        turn = min(len(y), max(1, _PARTIAL_FLOATS // row_floats))
        partials = call.empty(turn, row_floats)
        most_keys = _ALL_KEYS if chosen is None else chosen.shape[1]
        sizes = most_keys, heads.count, rank, rank + heads.shape.rope_dim
        arguments = *_entries(kv, batch), partials, y, queries, chosen, *sizes
        for first in range(0, len(y), turn):
            rows = min(turn, len(y) - first)
            parts = call.heavy_parts(rows * self._segments)
            call("attend_segments", *arguments, first, rows, parts=parts)
            call("join_segments", *arguments, first, rows, parts=min(rows * vectors, call.threads))
        return y

    def expand(self, mixed: Tensor, heads: LatentHeads) -> Tensor:
        y = self._call.empty(len(mixed), heads.count * heads.value_dim)
        parts = self._call.heavy_parts(heads.count)
        self._call("expand", *_by_head(heads), y, mixed, len(y), parts=parts)
        return y

    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        self._call("keep_entries", *_entries(kv, batch), paths, paths.numel(), layers)
