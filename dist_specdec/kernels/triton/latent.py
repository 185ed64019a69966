"""The `LatentKernels` interface over the Triton kernels."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from dist_specdec.config.shapes import LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.latent import IndexKeys, LatentHeads, LatentKernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.triton import (
    latent_attention,
    latent_entries,
    latent_indexer,
    latent_products,
    movement,
)
from dist_specdec.kernels.triton.launching import Launch
from dist_specdec.kernels.triton.matrices import Matrix

if TYPE_CHECKING:
    from dist_specdec.kernels.triton.backend import TritonKernels


class TritonLatent(LatentKernels):
    """Latent attention in Triton. `absorb`, `attend` and `expand` give operands."""

    def __init__(self, kernels: "TritonKernels", launch: Launch) -> None:
        self._kernels = kernels
        self._launch = launch
        self._dtype = kernels.dtype

    def pack(self, weight: Tensor | Quantized) -> Matrix:
        return self._kernels.pack(weight)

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
        latent_entries.store(self._launch, compressed, norm, index, rotation, shape, kv, batch)

    def absorb(self, queries: Tensor, rotation: Tensor, heads: LatentHeads, batch: Batch) -> Tensor:
        return latent_products.absorb(self._launch, queries, rotation, heads, batch, self._dtype)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotation: Tensor,
        shape: LatentShape,
        kv: PagedKv,
        batch: Batch,
    ) -> Tensor:
        return latent_indexer.select(
            self._launch, queries, weights, rotation, shape, kv, batch, self._dtype
        )

    def attend(
        self, queries: Tensor, chosen: Tensor | None, heads: LatentHeads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        settings = self._dtype, self._kernels.shared_bytes
        return latent_attention.attend(self._launch, queries, chosen, heads, kv, batch, *settings)

    def expand(self, mixed: Tensor, heads: LatentHeads) -> Tensor:
        return latent_products.expand(self._launch, mixed, heads, self._dtype)

    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        one_plane = kv.pool.flatten(1)[:, None, None]  # like a KV head that has keys alone
        movement.keep_paths(self._launch, replace(kv, pool=one_plane), layers, batch, paths)
