"""The `LatentKernels` interface: multi-head latent attention (MLA), and its sparse indexer.

The cache holds one *entry* a token, which all heads read: latent | RoPE key | the indexer's key.
The heads' own keys and values are never made. `kv_b_proj`, which would make them from the latent,
is applied to the queries and to the attention's result instead:

    store(...)
    chosen = select(...), if there is an indexer
    y = expand(attend(absorb(queries, ...), chosen, ...), ...)

A pool is `[pages, PAGE, LatentShape.width]`. Widths are arbitrary, but for RoPE's, which is even.
A row attends to the positions up to its own, so `Batch.horizons` is not read. In a branching batch
it finds those past its anchor through its path. It reads no other entry: those may hold NaN.
Padding rows all have position 0 of one slot, so a slot's rows need not have distinct positions.

A product may round its inputs to the engine's dtype, so `absorb`, `attend` and `expand` may give
operands (see `interface.py`). A head's result depends on no other head and no other row, nor on
where its keys are stored.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from dist_specdec.config.shapes import LatentShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.quantized import Quantized

if TYPE_CHECKING:
    from dist_specdec.kernels.interface import PagedKv

EPS = 1e-6  # of the norms inside latent attention, whatever the model's others have


@dataclass(frozen=True)
class LatentHeads:
    """The heads of one layer that this rank computes."""

    shape: LatentShape
    count: int
    value_dim: int
    scale: float  # of the scores, before `LatentShape.growth`
    # `kv_b_proj`, from `LatentKernels.pack`. A head has `nope_dim` rows that make its key from the
    # latent, and then `value_dim` that make its value.
    matrix: Any


class IndexKeys(NamedTuple):
    """The indexer's keys as they were projected, and their LayerNorm's parameters."""

    keys: Tensor  # [rows, head_dim]
    weight: Tensor  # [head_dim]
    bias: Tensor  # [head_dim]


class LatentKernels(ABC):
    """A backend's kernels for latent attention, reached as `Kernels.latent`.

    RoPE leaves the two values of a pair half of `rope_dim` apart, even if they came interleaved.
    The indexer rotates the first `rope_dim` values of a query or key, which are never interleaved.
    """

    @abstractmethod
    def pack(self, weight: Tensor | Quantized) -> Any:
        """Prepare this rank's rows of `kv_b_proj`, and count them in `Kernels.weight_bytes`.

        The matrix stays as wide as it is given, which is what the memory plan counts.
        """

    @abstractmethod
    def store(
        self,
        compressed: Tensor,
        norm: Tensor,
        index: IndexKeys | None,
        rotation: Tensor,
        shape: LatentShape,
        kv: "PagedKv",
        batch: Batch,
    ) -> None:
        """Write each row's entry at its place, from `[rows, rank + rope_dim]`.

        The latent passes an RMSNorm whose weight is `norm`, and the rest is rotated. The indexer's
        key passes its LayerNorm and is then rotated.
        """

    @abstractmethod
    def absorb(self, queries: Tensor, rotation: Tensor, heads: LatentHeads, batch: Batch) -> Tensor:
        """`[rows, heads x (nope_dim + rope_dim)]` to `[rows, heads x (rank + rope_dim)]`.

        A query's first part is multiplied by its head's key rows, and its second is rotated. Both
        are then scaled by `heads.scale` and by the growth at the row's position.
        """

    @abstractmethod
    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        rotation: Tensor,
        shape: LatentShape,
        kv: "PagedKv",
        batch: Batch,
    ) -> Tensor:
        """The indexer's choice of positions for each row, ascending: int32 `[rows, chosen]`.

        `queries` is `[rows, heads x head_dim]`, not yet rotated, and `weights` is `[rows, heads]`.
        A key's score is the sum over heads of weight x relu(query . key), and ties go to the
        earliest. Only a row's first min(position + 1, chosen) entries have a meaning, and they are
        distinct positions up to its own whatever the scores are, NaN included.
        """

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        chosen: Tensor | None,
        heads: LatentHeads,
        kv: "PagedKv",
        batch: Batch,
    ) -> Tensor:
        """Attention for `absorb`'s queries, over `select`'s keys or all: `[rows, heads x rank]`.

        An entry's latent and RoPE key are the key, and its latent is the value.
        """

    @abstractmethod
    def expand(self, mixed: Tensor, heads: LatentHeads) -> Tensor:
        """Multiply `attend`'s result by each head's value rows: `[rows, heads x value_dim]`."""

    @abstractmethod
    def keep_paths(self, kv: "PagedKv", layers: int, batch: Batch, paths: Tensor) -> None:
        """`Kernels.keep_paths`, for pools of entries."""
