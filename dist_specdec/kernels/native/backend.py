"""The `Kernels` interface over the C library. Arguments come in the order of the C structs."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.config.shapes import Activation
from dist_specdec.config.sharding import MAX_GRAIN
from dist_specdec.config.summation import PartialSums, Reduction
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, Kernels, PagedKv, Pass, Program
from dist_specdec.kernels.native.blocks import NativeBlocks
from dist_specdec.kernels.native.calls import THREADED_FLOATS, Caller
from dist_specdec.kernels.native.collective import segment
from dist_specdec.kernels.native.experts import NativeExperts
from dist_specdec.kernels.native.latent import NativeLatent
from dist_specdec.kernels.native.packing import Format, Packed, Packer
from dist_specdec.kernels.native.partition import NativePartition
from dist_specdec.kernels.native.quantized import PackedCodes, pack_codes, round_to_int8
from dist_specdec.kernels.native.sampling import NativeSampling
from dist_specdec.kernels.native.search import NativeSearch
from dist_specdec.kernels.native.summation import Order, product_order, reduction_terms
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group

_NO_WINDOW = 2**31 - 1  # the widest that attention.c's int32 holds


class Product(NamedTuple):
    """What `NativeKernels.pack` gives: a packed matrix, and the order of its sums."""

    matrix: Packed | PackedCodes
    order: Order


def _cache(kv: PagedKv, batch: Batch, heads: Heads | None = None) -> tuple[Tensor | int, ...]:
    """The fields of pages.h's `Cache`. Without `heads`: no queries, and all the pool's KV heads."""
    if heads:
        sizes = len(heads.queries), len(heads.kv), heads.shape.head_dim
    else:
        sizes = 0, kv.pool.shape[1], kv.pool.shape[3] // PAGE
    tensors = kv.pool, kv.table, batch.positions, batch.places, batch.slots
    return *tensors, kv.table.shape[1], len(batch), *sizes, kv.pool.element_size()


class NativeKernels(Kernels):
    """`Kernels` in C for x86-64 CPUs: the default on a CPU.

    A method only allocates its output and issues calls, and never touches a value. So the same code
    serves whether `Caller` runs those calls or records them.
    """

    name = "native"

    def __init__(self, dtype: torch.dtype, library: ctypes.CDLL) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._call = Caller(library)
        self._empty = self._call.empty
        self._packer = Packer(self._call)
        self.blocks = NativeBlocks(self._call)
        self.partition = NativePartition(self._call)
        self.experts = NativeExperts(self, self._call, self._packer, self._pack_matrix)
        self.latent = NativeLatent(self, self._call)
        self.sampling = NativeSampling(self, self._call)
        self.search = NativeSearch(self._call)

    def pack(
        self, weight: Tensor | Quantized, quantize: bool = False, sums: PartialSums | None = None
    ) -> Product:
        packed = self._pack_matrix(weight, quantize, sums)
        self.weight_bytes += packed.nbytes
        return Product(packed, product_order(sums, packed.inputs))

    def pack_table(
        self, weight: Tensor | Quantized, packed: Product | None = None
    ) -> Packed | PackedCodes:
        matrix = packed.matrix if packed else None
        if isinstance(weight, Quantized):
            return matrix or self._pack_codes(weight, MAX_GRAIN)
        lossless = isinstance(matrix, Packed) and matrix.format != Format.FLOAT8
        return matrix if matrix and lossless else self._packer.table(weight)

    def partial_sums(self, x: Tensor, weight: Product) -> Tensor:
        """Two calls: one stages `x` in the layout that the tiles read, and one multiplies."""
        matrix, order = weight
        rows = x.shape[0]
        y = self._empty(order.parts * rows, matrix.outputs)
        if isinstance(matrix, PackedCodes):
            stage, multiply = matrix.kernels
            size = matrix.codes.nbytes
            staged = self._empty(rows, matrix.staged_width)
            arguments = *matrix.fields, y, staged, x, rows, matrix.staged_width
        else:
            stage, multiply = "stage", "multiply"
            size = matrix.data.nbytes
            staged = self._empty(rows, self._packer.staged_width(matrix))
            arguments = y, staged, x, *matrix.tensors, rows, *matrix.numbers
        self._call(stage, *arguments, parts=self._call.light_parts(x))
        self._call(multiply, *arguments, *order, parts=self._call.product_parts(size, rows))
        return y.view(order.parts, rows, matrix.outputs)

    def embed(
        self, tokens: Tensor, table: Packed | PackedCodes, first: int, scale: float
    ) -> Tensor:
        y = self._empty(len(tokens), table.inputs)
        if isinstance(table, PackedCodes):
            self._call("embed_codes", *table.fields, y, tokens, len(y), first, float(scale))
        else:
            panel = 1 if table.row_major else self._packer.panel
            layout = table.outputs, first, table.steps, table.format, panel
            self._call("embed", y, tokens, *table.tensors, *y.shape, *layout, float(scale))
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rowwise("rms_norm", x, weight, x.shape[1], eps)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return self._rowwise("add" if y.ndim == 2 else "add_row", x, y, x.shape[1], scale)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._rowwise("gated", x, None, x.shape[1] // 2, activation == "gelu_tanh")

    def relu(self, x: Tensor, squared: bool) -> Tensor:
        return self._rowwise("relu", x, None, x.shape[1], squared)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._rowwise("soft_cap", x, None, x.shape[1], cap)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        y = self._empty(len(parts[0]), sum(part.shape[1] for part in parts))
        column = 0
        for part in parts:
            self._call("place", y, part, *part.shape, y.shape[1], column)
            column += part.shape[1]
        return y

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        rows = len(positions)
        pairs = len(frequencies)
        y = self._empty(rows, 2 * pairs)
        self._call("rotation", y, positions, frequencies, rows, pairs, float(scale))
        return y

    def store_kv(
        self, qkv: Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        shape = heads.shape
        q = self._empty(len(qkv), len(heads.queries) * shape.head_dim)
        tensors = q, qkv, rotation, heads.q_norm, heads.k_norm
        constants = shape.values_from_keys, shape.value_norm, float(heads.eps), float(shape.scale)
        self._call("store_kv", *_cache(kv, batch, heads), *tensors, *constants)
        return q

    def attend(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        y = self._empty(*queries.shape)
        reach = heads.shape.window or _NO_WINDOW, heads.group, heads.queries.start % heads.group
        paths = (batch.paths.data_ptr(), batch.paths.stride(0)) if batch.branches else (None, 0)
        self._call(
            "attend",
            *_cache(kv, batch, heads),
            y,
            queries,
            batch.anchors if batch.branches else batch.horizons,
            *reach,
            *paths,
            parts=self._call.heavy_parts(len(y) * len(heads.kv)),
        )
        return y

    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        self._call("keep_paths", *_cache(kv, batch), paths, *paths.shape, layers)

    def all_reduce(self, parts: Tensor, group: Group, reduction: Reduction) -> Tensor:
        if (shared := group.shared) is None:
            return group.all_reduce(parts, reduction, exact=True)
        y = self._empty(*parts.shape[1:])
        terms = reduction_terms(reduction)
        counts = len(terms), reduction.room, len(parts), y.numel()
        self._call("all_reduce", *segment(group, shared), y, parts, terms, *counts, parts=1)
        return y

    def all_gather(self, x: Tensor, group: Group) -> Tensor:
        if (shared := group.shared) is None:
            return group.all_gather(x)
        words = x.nbytes // 4
        y = self._empty(group.size, words)
        self._call("all_gather", *segment(group, shared), y, x, words, parts=1)
        return y.view(x.dtype).view(group.size, *x.shape)

    def broadcast(self, x: Tensor, group: Group, source: int) -> Tensor:
        return self.all_gather(x, group)[source] if group.shared else group.broadcast(x, source)

    def copy_rows(
        self,
        target: Tensor,
        source: Tensor,
        target_rows: Tensor | None = None,
        source_rows: Tensor | None = None,
    ) -> None:
        rows = len(source if source_rows is None else source_rows)
        width = source.shape[1] if source.ndim == 2 else 1
        tensors = target.data_ptr(), source.data_ptr(), target_rows, source_rows
        parts = 1 if rows * width < THREADED_FLOATS else self._call.threads
        strides = target.stride(0), source.stride(0)
        self._call("copy_rows", *tensors, rows, width, *strides, parts=parts)

    def empty_like(self, x: Tensor, rows: int) -> Tensor:
        width = x.shape[1] if x.ndim == 2 else 1
        return self._empty(rows, width).view(x.dtype).view(rows, *x.shape[1:])

    def read_clock(self, waited: np.ndarray) -> Tensor:
        microseconds = self._empty(1, 2).view(torch.int32)[0]
        self._call("read_clock", microseconds, waited, parts=1)
        return microseconds

    def recorder(self, group: Group) -> Callable[[Program], Program] | None:
        across_hosts = group.size > 1 and group.shared is None  # such collectives go through Python
        return None if across_hosts else self._call.record

    def replayable(self, run: Pass, group: Group) -> Pass:
        return self._call.replayable(run) if self.recorder(group) else run

    def reader(self, size: int) -> Callable[[], None]:
        """A function that reads `size` bytes from memory like the weights', and does no more."""
        data = self._packer.allocate(size).view(torch.float32).fill_(1)
        return partial(self._call, "read_all", self._empty(1, self._call.threads), data, len(data))

    def _pack_matrix(
        self, weight: Tensor | Quantized, quantize: bool, sums: PartialSums | None
    ) -> Packed | PackedCodes:
        in_integers = self.dtype == torch.bfloat16 and self._call.constant("multiplies_integers")
        if quantize and in_integers and isinstance(weight, Tensor) and weight.dtype == self.dtype:
            weight = round_to_int8(weight)  # there it is both faster and closer than `lossy`
        if isinstance(weight, Quantized):
            return self._pack_codes(weight, sums.grain if sums else MAX_GRAIN)
        return self._packer.lossy(weight) if quantize else self._packer.lossless(weight)

    def _pack_codes(self, weight: Quantized, grain: int) -> PackedCodes:
        return pack_codes(weight, self.dtype, grain, self._call, self._packer.allocate)

    def _rowwise(
        self, kernel: str, x: Tensor, other: Tensor | None, width: int, constant: float
    ) -> Tensor:
        """Call a kernel that takes rowwise.c's `Rows`, for an output of `[rows, width]`."""
        y = self._empty(x.shape[0], width)
        self._call(kernel, y, x, other, *y.shape, float(constant), parts=self._call.light_parts(x))
        return y
