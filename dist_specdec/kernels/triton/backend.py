"""The `Kernels` interface over the Triton kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from dist_specdec.config.shapes import Activation
from dist_specdec.config.summation import PartialSums, Reduction
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, Kernels, PagedKv
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.triton import (
    attention,
    matmul,
    movement,
    rotary,
    rowwise,
    sampling,
    summation,
)
from dist_specdec.kernels.triton.matrices import Matrix, lay_out, to_int8
from dist_specdec.kernels.triton.sampler import TritonSampling
from dist_specdec.parallel.group import Group

INTERPRETED = triton.knobs.runtime.interpret  # as it was when the kernels were decorated
_CUBLAS_ABOVE_ROWS = 16  # without `exact`; up to here, a product is bound by reading its weights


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
        self.sampling = TritonSampling(self, self._launch)
        if INTERPRETED:
            from dist_specdec.kernels.triton.interpreter import mend

            mend()

    def _launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        """Launch a kernel. All launches pass here, so that tests can compile them without a GPU."""
        kernel[tuple(grid)](*arguments, **constants)

    def pack(
        self, weight: Tensor | Quantized, quantize: bool = False, sums: PartialSums | None = None
    ) -> Matrix:
        if quantize and self.dtype == torch.bfloat16 and not isinstance(weight, Quantized):
            weight = to_int8(weight)
        self.weight_bytes += weight.nbytes
        return lay_out(weight, sums)

    def pack_table(self, weight: Tensor | Quantized, packed: Any = None) -> Matrix:
        return lay_out(weight) if packed is None else packed

    def partial_sums(self, x: Tensor, weight: Matrix) -> Tensor:
        few_rows = len(x) <= _CUBLAS_ABOVE_ROWS
        if self._exact or weight.bits or few_rows or self.device.type == "cpu":
            return matmul.partial_sums(self._launch, x, weight, self.dtype)
        if self.dtype == torch.float32:
            return (x @ weight.data.T)[None]
        return torch.mm(x.to(self.dtype), weight.data.T, out_dtype=torch.float32)[None]

    def embed(self, tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
        return matmul.embed(self._launch, tokens, table, first, scale, self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(self._launch, x, weight, eps)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return rowwise.add(self._launch, x, y, scale)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(self._launch, x, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return rowwise.soft_cap(self._launch, x, cap)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return rotary.rotation(self._launch, positions, frequencies, scale)

    def store_kv(
        self, qkv: Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        return rotary.store_kv(self._launch, qkv, rotation, heads, kv, batch)

    def attend(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        return attention.attend(self._launch, queries, heads, kv, batch, self.dtype, self._exact)

    def all_reduce(self, parts: Tensor, group: Group, reduction: Reduction) -> Tensor:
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

    def best(self, scores: Tensor, ids: Tensor) -> Tensor:
        return sampling.best(self._launch, scores, ids)

    def gumbel(self, streams: Sequence[int], ids: Tensor) -> Tensor:
        return sampling.gumbel(self._launch, streams, ids)
