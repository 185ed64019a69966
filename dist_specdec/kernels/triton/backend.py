"""The `Kernels` interface over the Triton kernels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.config.summation import PartialSums, Reduction
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, Kernels, Norm, PagedKv, Update
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.triton import (
    attention,
    matmul,
    movement,
    norms,
    peer_reduce,
    rotary,
    rowwise,
    summation,
)
from dist_specdec.kernels.triton.blocks import TritonBlocks
from dist_specdec.kernels.triton.experts import TritonExperts
from dist_specdec.kernels.triton.latent import TritonLatent
from dist_specdec.kernels.triton.matrices import Matrix, as_stored, lay_out
from dist_specdec.kernels.triton.partition import TritonPartition
from dist_specdec.kernels.triton.sampling import TritonSampling
from dist_specdec.kernels.triton.search import TritonSearch
from dist_specdec.kernels.triton.summation import SpanSums
from dist_specdec.parallel.group import Group

INTERPRETED = triton.knobs.runtime.interpret  # as it was when the kernels were decorated
_CUBLAS_ABOVE_ROWS = 16  # without `exact`; up to here, a product is bound by reading its weights
_LEAST_SHARED_BYTES = 99 << 10  # that any GPU from sm_80 on allows a program


class TritonKernels(Kernels):
    """`Kernels` in Triton: the default on a GPU. It launches on the current device and stream.

    Without `exact` it gives up row-invariance for speed: cuBLAS multiplies plain matrices by many
    rows, NCCL's own all-reduce sums over ranks, and attention's lanes follow the rank's heads.
    """

    name = "triton"
    capturable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        super().__init__(device, dtype)
        self._exact = exact
        self.blocks = TritonBlocks(self._launch)
        self.partition = TritonPartition(self._launch)
        self.experts = TritonExperts(self, self._launch)
        self.latent = TritonLatent(self, self._launch)
        self.sampling = TritonSampling(self, self._launch)
        self.search = TritonSearch(self._launch)
        if INTERPRETED:
            from dist_specdec.kernels.triton.interpreter import mend

            mend()

    def _launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        """Launch a kernel. All launches pass here, so that tests can compile them without a GPU."""
        kernel[tuple(grid)](*arguments, **constants)

    @cached_property
    def shared_bytes(self) -> int:
        """The shared memory that one program may have."""
        if self.device.type != "cuda":
            return _LEAST_SHARED_BYTES
        driver = triton.runtime.driver.active
        return driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]

    def pack(
        self, weight: Tensor | Quantized, quantize: bool = False, sums: PartialSums | None = None
    ) -> Matrix:
        weight = as_stored(weight, quantize, self.dtype)
        self.weight_bytes += weight.nbytes
        return lay_out(weight, sums)

    def pack_table(self, weight: Tensor | Quantized, packed: Any = None) -> Matrix:
        return lay_out(weight) if packed is None else packed

    def partial_sums(self, x: Tensor, weight: Matrix) -> Tensor:
        return summation.add_spans(self._launch, self._multiply(x, weight, fused=False))

    def unsummed_linear(self, x: Tensor, weight: Matrix) -> SpanSums:
        return self._multiply(x, weight, fused=True)

    def _multiply(self, x: Tensor, weight: Matrix, fused: bool) -> SpanSums:
        """A product's spans. It is `fused` if adding them will take no kernel of its own."""
        few_rows = len(x) <= _CUBLAS_ABOVE_ROWS
        if self._exact or weight.bits or few_rows or self.device.type == "cpu":
            return matmul.multiply(self._launch, x, weight, self.dtype, fused)
        if self.dtype == torch.float32:
            return SpanSums.of(x @ weight.data.T)
        return SpanSums.of(torch.mm(x.to(self.dtype), weight.data.T, out_dtype=torch.float32))

    def row_parallel(
        self, x: Tensor, weight: Matrix, group: Group, reduction: Reduction
    ) -> SpanSums | Tensor:
        if group.size == 1:
            return self.unsummed_linear(x, weight)
        fused = peer_reduce.takes(group, reduction.room * len(x) * weight.outputs)
        return self._reduce(self._multiply(x, weight, fused), group, reduction)

    def summed(self, product: SpanSums | Tensor) -> Tensor:
        return summation.add_spans(self._launch, SpanSums.of(product))[0]

    def embed(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        return matmul.embed(self._launch, tokens, table, first, scale, self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.add_and_norm(x, None, Norm(weight, eps), rounded=False)[1]

    def add_update(self, x: Tensor, update: Update) -> Tensor:
        return norms.add_and_norm(self._launch, x, update, None, torch.float32)[0]

    def add_and_norm(
        self, x: Tensor, update: Update | None, norm: Norm, rounded: bool
    ) -> tuple[Tensor, Tensor]:
        dtype = self.dtype if rounded else torch.float32
        return norms.add_and_norm(self._launch, x, update, norm, dtype)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return rowwise.add(self._launch, x, y, scale)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(self._launch, SpanSums.of(x), activation, torch.float32)

    def sum_and_gate(self, product: SpanSums | Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(self._launch, SpanSums.of(product), activation, self.dtype)

    def relu(self, x: Tensor, squared: bool) -> Tensor:
        return rowwise.relu(self._launch, x, squared)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return rowwise.soft_cap(self._launch, x, cap)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return rotary.rotation(self._launch, positions, frequencies, scale)

    def store_kv(
        self, qkv: Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        return self.sum_and_store_kv(qkv, rotation, heads, kv, batch)

    def sum_and_store_kv(
        self, qkv: SpanSums | Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        return rotary.store_kv(self._launch, SpanSums.of(qkv), rotation, heads, kv, batch)

    def attend(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        return self._attend(queries, heads, kv, batch, rounded=False)

    def attend_and_round(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        return self._attend(queries, heads, kv, batch, rounded=True)

    def _attend(
        self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch, rounded: bool
    ) -> Tensor:
        settings = self.dtype, self._exact, self.shared_bytes, rounded
        return attention.attend(self._launch, queries, heads, kv, batch, *settings)

    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        movement.keep_paths(self._launch, kv, layers, batch, paths)

    def all_reduce(self, parts: Tensor, group: Group, reduction: Reduction) -> Tensor:
        return self._reduce(SpanSums(parts, (0,) * len(parts)), group, reduction)

    def _reduce(self, product: SpanSums, group: Group, reduction: Reduction) -> Tensor:
        """The all-reduce of a product whose spans are still to be added."""
        _, rows, width = product.spans.shape
        if peer_reduce.takes(group, reduction.room * rows * width):
            return peer_reduce.all_reduce(self._launch, *product, group, reduction)
        parts = summation.add_spans(self._launch, product)
        return group.all_reduce(parts, reduction, self._exact, self._add_parts)

    def _add_parts(self, parts: Tensor, reduction: Reduction) -> Tensor:
        return summation.add_parts(self._launch, parts, reduction.places, reduction.additions)[0]

    def copy_rows(
        self,
        target: Tensor,
        source: Tensor,
        target_rows: Tensor | None = None,
        source_rows: Tensor | None = None,
    ) -> None:
        movement.copy_rows(self._launch, target, source, target_rows, source_rows)

    def read_clock(self, waited: np.ndarray) -> Tensor:
        if INTERPRETED:
            return super().read_clock(waited)
        return movement.read_clock(self._launch, self.device)
