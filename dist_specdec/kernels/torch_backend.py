"""The torch backend: the reference for the other two, and the fallback on any device.

Torch picks a reduction order by shape. To stay row-invariant, matmuls here see one shape only (or
oneDNN's prepacked kernel, whose order is fixed), and everything else that rounds more than once
runs in fp64, whose reordering errors vanish when the result is rounded to fp32.

The order within a matmul is torch's own, so this backend's rounding depends on the TP degree.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.shapes import Activation
from dist_specdec.config.summation import PartialSums, Reduction
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import FLOAT8_MAX, Heads, Kernels, PagedKv
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.torch_blocks import TorchBlocks
from dist_specdec.kernels.torch_experts import TorchExperts
from dist_specdec.kernels.torch_latent import TorchLatent
from dist_specdec.kernels.torch_partition import TorchPartition
from dist_specdec.kernels.torch_sampling import TorchSampling
from dist_specdec.kernels.torch_search import TorchSearch
from dist_specdec.parallel.group import Group

_MAX_SCORES = 1 << 24  # attention scores held at once
_MAX_ENTRIES = 1 << 23  # of the keys or the values, widened at once
_MAX_EXPANDED = 1 << 22  # quantized weights expanded at once
_NO_WINDOW = 1 << 30
# The rows of every matmul. Fewer are padded, which costs a GPU little.
_GPU_TILE_ROWS = 64
_CPU_TILE_ROWS = (8, 12)


@cache
def _cpu_tile_rows() -> int:
    """The first tile size in which this CPU's BLAS rounds every row alike.

    With AVX2 on Intel, MKL takes six rows at a time, and sums the last two of eight another way.
    """
    # So small a product runs on one thread. Several could divide the rows and hide the difference.
    values = torch.randn(34, 64, generator=torch.Generator().manual_seed(0))
    row, weight = values[:1], values[1:]
    for rows in _CPU_TILE_ROWS:
        products = F.linear(row.repeat(rows, 1), weight)
        if (products == products[0]).all():
            break
    return rows


class TorchKernels(Kernels):
    """`Kernels` in plain torch operations: the easiest to read, and the slowest.

    Without `exact` it gives up row-invariance for speed: fp32 in place of fp64, matmuls of any
    shape, and the collective library's own all-reduce.
    """

    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        super().__init__(device, dtype)
        self._exact = exact
        self.blocks = TorchBlocks()
        self.partition = TorchPartition()
        self.experts = TorchExperts(self)
        self.latent = TorchLatent(self)
        self.sampling = TorchSampling(self)
        self.search = TorchSearch()
        self._wide = torch.float64 if exact else torch.float32
        self._tile = _GPU_TILE_ROWS if device.type == "cuda" else _cpu_tile_rows()
        self._onednn = (
            (device.type, dtype) == ("cpu", torch.bfloat16)
            and torch.backends.mkldnn.is_available()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    def pack(
        self, weight: Tensor | Quantized, quantize: bool = False, sums: PartialSums | None = None
    ) -> Tensor | Quantized:
        self.weight_bytes += weight.nbytes
        return weight if isinstance(weight, Quantized) else self._prepare(weight)

    def _prepare(self, weight: Tensor) -> Tensor:
        """A plain matrix in oneDNN's prepacked layout, where oneDNN is used."""
        return torch.ops.mkldnn._reorder_linear_weight(weight, 8) if self._onednn else weight

    def pack_table(self, weight: Tensor | Quantized, packed: Any = None) -> Tensor | Quantized:
        return weight

    def partial_sums(self, x: Tensor, weight: Tensor | Quantized) -> Tensor:
        """Always one part. The all-reduce takes any others that it expects to be zero."""
        return self.linear(x, weight)[None]

    def linear(self, x: Tensor, weight: Tensor | Quantized) -> Tensor:
        if isinstance(weight, Quantized):
            step = max(1, _MAX_EXPANDED // weight.shape[1])
            parts = (weight[n : n + step].expand() for n in range(0, len(weight), step))
            return torch.cat([self.linear(x, self._prepare(p.to(self.dtype))) for p in parts], 1)
        rows = len(x)
        x = x.to(self.dtype)
        if self._onednn:
            x = x.repeat(2, 1) if rows == 1 else x  # one row takes another code path
            y = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        elif self._exact:
            tiles = F.pad(x, (0, 0, 0, -rows % self._tile)).split(self._tile)
            y = torch.cat([F.linear(tile, weight) for tile in tiles])
        else:
            y = F.linear(x, weight)
        return y[:rows].float()

    def embed(self, tokens: Tensor, table: Tensor | Quantized, first: int, scale: float) -> Tensor:
        local = tokens - first
        held = (local >= 0) & (local < len(table))
        rows = table[local * held]
        if isinstance(rows, Quantized):
            rows = rows.expand().to(self.dtype)
        return rows.float() * scale * held[:, None]

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        x = x.to(self._wide)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        return (x if weight is None else x * weight).float()

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return x + y if scale == 1 else (x + y) * scale

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.to(self._wide).chunk(2, -1)
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
        return (gate * up).float()

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (torch.tanh(x.to(self._wide) / cap) * cap).float()

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = (positions[:, None] * frequencies).to(self._wide)
        return (torch.cat([angles.cos(), angles.sin()], -1) * scale).float()

    def store_kv(
        self, qkv: Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        dim = heads.shape.head_dim
        kv_heads = len(heads.kv)
        q, rest = qkv.unflatten(1, (-1, dim)).tensor_split([len(heads.queries)], 1)
        k, v = rest[:, :kv_heads], rest[:, -kv_heads:]  # the same, if values come from keys
        if heads.shape.head_norms:
            q = self.rms_norm(q, heads.q_norm, heads.eps)
            k = self.rms_norm(k, heads.k_norm, heads.eps)
        if heads.shape.value_norm:
            v = self.rms_norm(v, None, heads.eps)
        cos, sin = rotation[:, None].chunk(2, -1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        pages = kv.table[batch.slots, batch.places // PAGE]
        entries = torch.stack([rotate(k), v], 2)
        if kv.pool.dtype == torch.float8_e4m3fn:
            entries = entries.clamp(-FLOAT8_MAX, FLOAT8_MAX)
        rows = kv.pool.unflatten(-1, (PAGE, dim))
        rows[pages, :kv_heads, :, batch.places % PAGE] = entries.to(rows.dtype)
        return (rotate(q) * heads.shape.scale).flatten(1)

    def attend(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        outputs = []
        row = 0
        for slot, positions in batch.runs:
            keys = min(positions.stop, (heads.shape.window or positions.stop) + len(positions))
            step = max(1, _MAX_SCORES // (len(heads.queries) * keys))
            if batch.branches:  # each row gathers keys of its own
                path_entries = MAX_CHAIN * len(heads.kv) * heads.shape.head_dim
                step = max(1, min(step, _MAX_ENTRIES // path_entries))
            for start in range(0, len(positions), step):
                rows = slice(row, row + len(positions[start : start + step]))
                part = Batch(batch.data[:, rows])
                part.positions = batch.positions[rows]  # a block drafter may have moved them
                outputs.append(self._attend(queries[rows], heads, kv, slot, part))
                row = rows.stop
        return torch.cat(outputs)

    def _attend(self, q: Tensor, heads: Heads, kv: PagedKv, slot: int, rows: Batch) -> Tensor:
        """Attention for some rows of one sequence: `[rows, heads x head_dim]` in and out."""
        dim = heads.shape.head_dim
        window = heads.shape.window or _NO_WINDOW
        # The rows share the keys up to their horizons, or to their anchors if they have paths.
        oldest = (rows.positions - window + 1).clamp(min=0)[:, None]
        newest = (rows.anchors if rows.branches else rows.horizons)[:, None]
        end = int(newest.max()) + 1
        seen = torch.arange(min(int(oldest.min()), end), end, device=q.device)
        blocks = seen.split(max(1, _MAX_ENTRIES // (len(heads.kv) * dim)))

        def read(places: Tensor, plane: int) -> Tensor:
            """The K (0) or the V (1) at these places: `[..., kv heads, dim]`."""
            entries = kv.pool.unflatten(-1, (PAGE, dim))[:, :, plane]
            return entries[kv.table[slot, places // PAGE], :, places % PAGE].to(self._wide)

        # Pad the query heads to whole groups, so that each KV head is read once.
        before = heads.queries.start - heads.kv.start * heads.group
        after = heads.kv.stop * heads.group - heads.queries.stop
        q = F.pad(q.to(self._wide), (before * dim, after * dim))
        q = q.view(len(rows), len(heads.kv), heads.group, dim)
        scores = [torch.einsum("rhgd,khd->hrgk", q, read(keys, 0)) for keys in blocks]
        hidden = (seen < oldest) | (seen > newest)
        depth = int((rows.positions - rows.anchors).max()) if rows.branches else 0
        if depth:
            paths = rows.paths[:depth].T
            on_path = newest + 1 + torch.arange(depth, device=q.device)  # those keys' positions
            off_path = (on_path < oldest) | (on_path > rows.positions[:, None])
            scores.append(torch.einsum("rhgd,rkhd->hrgk", q, read(paths, 0)))
            hidden = torch.cat([hidden, off_path], 1)
        weights = torch.cat(scores, -1).masked_fill(hidden[:, None], -torch.inf).softmax(-1)
        parts = weights.split([part.shape[-1] for part in scores], -1)
        mixed = torch.zeros_like(q)
        for keys, part in zip(blocks, parts, strict=False):
            mixed += torch.einsum("hrgk,khd->rhgd", part, read(keys, 1))
        if depth:
            values = read(paths, 1).masked_fill(off_path[:, :, None, None], 0)  # those may be NaN
            mixed += torch.einsum("hrgk,rkhd->rhgd", parts[-1], values)
        return mixed.flatten(1, 2)[:, before : before + len(heads.queries)].flatten(1).float()

    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        rows = paths[paths >= 0]
        rows = rows[batch.places[rows] != batch.positions[rows], None]
        layer = torch.arange(layers, device=self.device)

        def index(places: Tensor) -> tuple[Tensor | slice, ...]:
            pages = kv.table[batch.slots[rows], places // PAGE] + layer
            return pages, slice(None), slice(None), places % PAGE

        entries = kv.pool.view(torch.uint8).unflatten(-1, (PAGE, -1))
        entries[index(batch.positions[rows])] = entries[index(batch.places[rows])]

    def all_reduce(self, parts: Tensor, group: Group, reduction: Reduction) -> Tensor:
        """On a CPU it is always exact, since a peer with the native kernels knows no other way."""
        return group.all_reduce(parts, reduction, self._exact or self.device.type == "cpu")

    def copy_rows(
        self,
        target: Tensor,
        source: Tensor,
        target_rows: Tensor | None = None,
        source_rows: Tensor | None = None,
    ) -> None:
        read = torch.arange(len(source), device=self.device) if source_rows is None else source_rows
        written = (
            torch.arange(len(read), device=self.device) if target_rows is None else target_rows
        )
        wanted = (read >= 0) & (written >= 0)
        target[written[wanted]] = source[read[wanted]]
