"""The `Kernels` interface: the operations that layers may ask of a backend.

Activations are contiguous fp32 `[rows, width]`, with a row for each token of the batch. A product
rounds its inputs to the engine's dtype, but need not round a quantized weight, and sums in fp32.
An operand is an activation that only products read, so a backend may hold it in that dtype.

Every kernel is row-invariant (batch-invariant): a row's result does not depend, by a single bit, on
the rows beside it. That is why verifying several drafts in one pass gives the very logits that
plain decoding would.

Nor does a result depend on which outputs or heads a rank holds beside it, and a product that is cut
among ranks follows `config/summation.py`. That is why every TP degree gives the same logits. The
torch backend makes only the first promise.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from dist_specdec.config.shapes import Activation, AttentionShape
from dist_specdec.config.summation import PartialSums, Reduction
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.blocks import BlockKernels
from dist_specdec.kernels.experts import ExpertKernels
from dist_specdec.kernels.latent import LatentKernels
from dist_specdec.kernels.partition import PartitionKernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.sampling import SamplingKernels
from dist_specdec.kernels.search import SearchKernels
from dist_specdec.parallel.group import Group

# A forward pass, as a function of tensors. Its last argument is a `Batch`'s data.
Pass = Callable[..., tuple[Tensor, ...]]
# Kernel calls on buffers that stay where they are, so that they can be recorded and run again.
Program = Callable[[], tuple[Tensor, ...]]
# A `[rows, width]` product whose last additions may be left to the fused kernel that reads it: an
# activation, or a form of the backend's own.
Unsummed: TypeAlias = Any
CLOCK_PERIOD = 2**31  # microseconds, after which the readings of `read_clock` wrap around
FLOAT8_MAX = 448  # the greatest float8_e4m3fn, at which a float8 KV pool saturates


@dataclass(frozen=True)
class Heads:
    """The attention heads of one layer that this rank computes, with their norms.

    `queries` and `kv` number the whole layer's heads. The norms' weights are `[head_dim]`.
    """

    shape: AttentionShape
    queries: range
    kv: range
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.shape.heads // self.shape.kv_heads


@dataclass(frozen=True)
class PagedKv:
    """One layer's paged KV cache: its pool of pages, and the block table that maps them.

    The pool has the engine's dtype, or float8_e4m3fn: unscaled, and saturating at `FLOAT8_MAX`. A
    layer with latent attention has a pool of its own form: see `latent.py`.
    """

    pool: Tensor  # [pages, kv heads, 2, PAGE x head_dim]; the backend arranges the last dimension
    table: Tensor  # int32 [slots, pages per sequence]

    @property
    def is_latent(self) -> bool:
        """Whether the pool is latent attention's, `[pages, PAGE, width]`."""
        return self.pool.ndim == 3


class Norm(NamedTuple):
    """An RMSNorm's parameters."""

    weight: Tensor  # [width]
    eps: float


class Update(NamedTuple):
    """What a block does to the residual stream x, which becomes (x + norm(output)) x scale."""

    output: Unsummed
    norm: Norm | None
    scale: float


class Kernels(ABC):
    """A backend: the operations from which layers, drafters and the sampler are built.

    Layers reach it through their `Shard`. While loading they `pack` each matrix into a form that
    only the backend reads, and in a pass they hand that back to `linear` or `embed`. An attention
    layer calls `store_kv` and then `attend`.
    """

    name: str
    blocks: BlockKernels
    partition: PartitionKernels
    experts: ExpertKernels
    latent: LatentKernels
    sampling: SamplingKernels
    search: SearchKernels
    capturable = False  # no kernel reads a value on the host, so a CUDA graph can hold a pass

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.weight_bytes = 0  # of the matrices packed so far: what a pass over them reads

    @abstractmethod
    def pack(
        self, weight: Tensor | Quantized, quantize: bool = False, sums: PartialSums | None = None
    ) -> Any:
        """Prepare `[outputs, inputs]` for products. `quantize` permits a lossy format.

        Without `sums` a product has one part, in an order that depends on the inputs' count alone.
        """

    @abstractmethod
    def pack_table(self, weight: Tensor | Quantized, packed: Any = None) -> Any:
        """Prepare `[vocab, hidden]` for `embed`, reusing its `packed` form where that can serve."""

    @abstractmethod
    def partial_sums(self, x: Tensor, weight: Any) -> Tensor:
        """Multiply `[rows, inputs]` by a packed matrix, giving `[parts, rows, outputs]`."""

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """The product with a matrix that was packed without `sums`: `[rows, outputs]`."""
        return self.partial_sums(x, weight)[0]

    @abstractmethod
    def embed(self, tokens: Tensor, table: Any, first: int, scale: float) -> Tensor:
        """Look up `[rows]` ids in this rank's part of an embedding, as scaled `[rows, hidden]`.

        The table starts at id `first`. An id that it lacks gives zeros.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm of each row, times a `[width]` weight."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """(x + y) x scale. A `y` of shape `[width]` is added to every row."""

    @abstractmethod
    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """A gated MLP's activation: `[rows, gate | up]` to activation(gate) x up."""

    def relu(self, x: Tensor, squared: bool) -> Tensor:
        """An ungated MLP's activation: max(x, 0), or its square. It rounds alike on any backend."""
        return x.relu().square() if squared else x.relu()

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Logit soft-capping: cap x tanh(x / cap)."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Join `[rows, width]` tensors side by side."""

    @abstractmethod
    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """RoPE's table, `[rows, cos | sin]`, from `[rows]` positions and `[pairs]` frequencies."""

    @abstractmethod
    def store_kv(
        self, qkv: Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        """Norm and rotate `[rows, q | k | v]`, write K and V, and return the scaled queries.

        K and V go to `batch.places`. `heads.kv` may be empty, for a layer that reads another's
        cache, and so may `heads.queries`.
        """

    @abstractmethod
    def attend(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        """Attention over the stored rows: `[rows, heads x head_dim]` in and out.

        A row of a branching batch reads nothing past its anchor but the places on its path.
        """

    @abstractmethod
    def keep_paths(self, kv: PagedKv, layers: int, batch: Batch, paths: Tensor) -> None:
        """Compact a branching batch's KV: move the rows in `paths` from places to positions.

        `paths` is from `SearchKernels.accepted_paths`. `kv` is the first of a cache group's
        `layers`, of which layer n has its page at the table's entry plus n. Keys were rotated at
        their positions, so this only copies bytes. Within a path, one row's position may be an
        earlier row's place.
        """

    @abstractmethod
    def all_reduce(self, parts: Tensor, group: Group, reduction: Reduction) -> Tensor:
        """Sum all ranks' `[parts, rows, width]` to `[rows, width]`. May overwrite `parts`."""

    # The fused operations. Here each is defined by plain ones, a kernel for each step. A backend
    # whose launches cost more than such steps overrides them.

    def unsummed_linear(self, x: Tensor, weight: Any) -> Unsummed:
        """`linear`, for a fused operation to read."""
        return self.linear(x, weight)

    def row_parallel(self, x: Tensor, weight: Any, group: Group, reduction: Reduction) -> Unsummed:
        """The sum of all ranks' `partial_sums`, for a fused operation to read."""
        return self.all_reduce(self.partial_sums(x, weight), group, reduction)

    def summed(self, product: Unsummed) -> Tensor:
        """A product as an activation, for any other reader."""
        return product

    def sum_and_store_kv(
        self, qkv: Unsummed, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        """`store_kv` of a product."""
        return self.store_kv(self.summed(qkv), rotation, heads, kv, batch)

    def attend_and_round(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        """`attend`, giving an operand."""
        return self.attend(queries, heads, kv, batch)

    def sum_and_gate(self, product: Unsummed, activation: Activation) -> Tensor:
        """`gated` of a product, giving an operand."""
        return self.gated(self.summed(product), activation)

    def add_update(self, x: Tensor, update: Update) -> Tensor:
        """The residual stream after a block."""
        output = self.summed(update.output)
        if update.norm:
            output = self.rms_norm(output, *update.norm)
        return self.add(x, output, update.scale)

    def add_and_norm(
        self, x: Tensor, update: Update | None, norm: Norm, rounded: bool
    ) -> tuple[Tensor, Tensor]:
        """The residual stream after a block, if any, and its norm: an operand if `rounded`."""
        if update:
            x = self.add_update(x, update)
        return x, self.rms_norm(x, *norm)

    # What a round needs besides the layers.

    def all_gather(self, x: Tensor, group: Group) -> Tensor:
        """Stack every rank's contiguous `x` in rank order: `[...]` to `[size, ...]`."""
        return group.all_gather(x)

    def broadcast(self, x: Tensor, group: Group, source: int) -> Tensor:
        """The `x` of the member `source`. The others pass a buffer like it, which may be reused."""
        return group.broadcast(x, source)

    @abstractmethod
    def copy_rows(
        self,
        target: Tensor,
        source: Tensor,
        target_rows: Tensor | None = None,
        source_rows: Tensor | None = None,
    ) -> None:
        """`target[target_rows] = source[source_rows]`, but for pairs with a negative row.

        Both are `[rows]` or `[rows, width]` of one 32-bit type, and may be some columns of a wider
        tensor. The lists are int32, and None stands for 0, 1, and so on.
        """

    def take_rows(self, x: Tensor, rows: Tensor | None) -> Tensor:
        """`x[rows]`, or all of `x`, as a contiguous tensor."""
        if rows is None and x.is_contiguous():
            return x
        y = self.empty_like(x, len(x if rows is None else rows))
        self.copy_rows(y, x, source_rows=rows)
        return y

    def empty_like(self, x: Tensor, rows: int) -> Tensor:
        """A buffer for so many rows like those of `x`, whose type has 32 bits."""
        return x.new_empty(rows, *x.shape[1:])

    def read_clock(self, waited: np.ndarray) -> Tensor:
        """When the device gets here, and `Group.seconds` by then: int32 `[2]`, in microseconds."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        readings = [int(1e6 * seconds) % CLOCK_PERIOD for seconds in (time.monotonic(), waited[0])]
        return torch.tensor(readings, dtype=torch.int32, device=self.device)

    def recorder(self, group: Group) -> Callable[[Program], Program] | None:
        """What records a program, without running it, if the backend can with this group's ranks.

        The rules are those of `replayable`. A replay's results last until the next one of any.
        """
        return None

    def replayable(self, run: Pass, group: Group) -> Pass:
        """A faster form of the pass `run`, if the backend can record and replay one.

        `run` must compute with this backend's kernels and nothing else. Of torch it may use only
        views and uninitialised allocations, and it may read no value on the host. Its arguments are
        tensors, the last of them a `Batch`'s data.
        """
        return run
