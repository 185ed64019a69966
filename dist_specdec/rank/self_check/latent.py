"""Checks of what a stand-in leaves out of latent attention: an indexer's choice, and paths."""

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.shapes import AttentionShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.kernels.latent import LatentHeads
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.kernels.transfer import upload
from dist_specdec.rank.self_check.verdicts import require_close, require_same

_KEYS_PER_CHOSEN = 5  # so many that a backend cannot hold them all at once
_ROWS = 2  # of each sequence


def check_indexer(
    kernels: Kernels, layer: AttentionShape, kv_dtype: torch.dtype, tolerance: float, keys: int = 0
) -> None:
    """The indexer must choose the reference's very keys, and attention must read just those.

    Its inputs are small integers, and its angles quarter turns, so no score is rounded and some
    tie. One sequence has so many `keys`, and in another the rows first have to leave one out.
    """
    shape, device = layer.latent, kernels.device
    assert shape and shape.indexer
    indexer = shape.indexer
    keys = keys or _KEYS_PER_CHOSEN * indexer.chosen
    generator = torch.Generator().manual_seed(0)

    def integers(*size: int) -> Tensor:
        return torch.randint(-2, 3, size, generator=generator, dtype=torch.int8).to(device).float()

    pages = pages_for(keys)
    table = torch.stack([torch.randperm(pages, generator=generator) for _ in range(2)])
    kv = PagedKv(integers(pages, PAGE, shape.width).to(kv_dtype), table.int().to(device))
    runs = [(1, keys - _ROWS, [0] * _ROWS), (0, indexer.chosen - 1, [0] * _ROWS)]
    batch = Batch.of_runs(runs, device)
    rows = len(batch)
    angles = integers(rows, shape.rope_dim // 2) * (torch.pi / 2)
    rotation = torch.cat([angles.cos(), angles.sin()], 1).round()
    inputs = integers(rows, indexer.heads * indexer.head_dim), integers(rows, indexer.heads)

    backends = kernels.latent, TorchKernels(device, kernels.dtype).latent
    found, chosen = (each.select(*inputs, rotation, shape, kv, batch) for each in backends)
    require_same([found], [chosen], "the indexer's keys differ from the reference's")

    heads = LatentHeads(shape, layer.heads, layer.head_dim, layer.scale, matrix=None)
    width = shape.rank + shape.rope_dim
    queries = (integers(rows, heads.count * width) * width**-0.5).to(kernels.dtype).float()
    mixed, wanted = (each.attend(queries, chosen, heads, kv, batch) for each in backends)
    complaint = "attention to the indexer's keys differs from the reference's"
    require_close([mixed], [wanted], tolerance, complaint)


def check_compaction(
    kernels: Kernels, width: int, kv_dtype: torch.dtype, tree: Batch, paths: Tensor
) -> None:
    """`keep_paths` must move entries as the reference does, for a tree in two pages of slot 0."""
    device, layers = kernels.device, 2
    entries = torch.randn(2 * layers, PAGE, width, generator=torch.Generator().manual_seed(0))
    pools = []
    for backend in kernels, TorchKernels(device, kernels.dtype):
        kv = PagedKv(entries.to(device, kv_dtype, copy=True), upload([[layers, 0]], device))
        backend.latent.keep_paths(kv, layers, tree, paths)
        pools.append(kv.pool.view(torch.uint8))
    require_same(pools[:1], pools[1:], "a tree's accepted entries are moved wrongly")
