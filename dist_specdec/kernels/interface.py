"""What layers may ask of a backend.

Activations are contiguous fp32 `[rows, width]`. A product rounds its inputs to the engine's dtype,
but need not round a quantized weight, and sums in fp32. Every kernel is row-invariant: a
row's result does not depend, by a single bit, on the rows beside it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dist_specdec.config.shapes import Activation, AttentionShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group

Pass = Callable[..., tuple[Tensor, ...]]
Keys = TypeVar("Keys", Tensor, int)
_LOW = 0xFFFFFFFF


@dataclass(frozen=True)
class Heads:
    """The heads of one attention layer that this rank computes."""

    shape: AttentionShape
    queries: range
    kv: range
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float

    @property
    def group(self) -> int:
        return self.shape.heads // self.shape.kv_heads


@dataclass(frozen=True)
class PagedKv:
    """The pool has the engine's dtype, or float8_e4m3fn: unscaled, and saturating at 448.

    A layer with latent attention has a pool of its own form: see `latent`.
    """

    pool: Tensor  # [pages, kv heads, 2, PAGE x head_dim]; the backend arranges the last dimension
    table: Tensor  # int32 [slots, pages per sequence]


def rank_keys(scores: Tensor, ids: Tensor) -> Tensor:
    """int64 keys that order fp32 scores, and equal scores by lowest id."""
    bits = (scores + 0.0).view(torch.int32)  # the sum turns -0 into +0
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) | (_LOW - ids)


def key_ids(keys: Keys) -> Keys:
    return _LOW - (keys & _LOW)


def key_scores(keys: Tensor) -> Tensor:
    bits = (keys >> 32).int()
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(torch.float32)


class Kernels(ABC):
    name: str
    capturable = False  # no kernel reads a value on the host, so a CUDA graph can hold a pass

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.weight_bytes = 0  # of the matrices packed so far: what a pass over them reads

    @abstractmethod
    def pack(self, weight: Tensor | Quantized, quantize: bool = False) -> Any:
        """Prepare `[outputs, inputs]` for `linear`. `quantize` permits a lossy format."""

    @abstractmethod
    def pack_table(self, weight: Tensor | Quantized, packed: Any = None) -> Any:
        """Prepare `[vocab, hidden]` for `embed`, reusing its `packed` form where that can serve."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """`[rows, inputs]` to `[rows, outputs]`."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: Any, first: int, scale: float) -> Tensor:
        """Scaled rows of a table that starts at id `first`; zeros for the ids that it lacks."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """(x + y) x scale. A `y` of shape `[width]` is added to every row."""

    @abstractmethod
    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """`[rows, gate | up]` to activation(gate) x up."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor: ...

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    @abstractmethod
    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """`[rows, cos | sin]` for RoPE."""

    @abstractmethod
    def store_kv(
        self, qkv: Tensor, rotation: Tensor, heads: Heads, kv: PagedKv, batch: Batch
    ) -> Tensor:
        """Norm and rotate `[rows, q | k | v]`, write K and V, and return the scaled queries.

        `heads.kv` may be empty, for a layer that reads another's cache, and so may `heads.queries`.
        """

    @abstractmethod
    def attend(self, queries: Tensor, heads: Heads, kv: PagedKv, batch: Batch) -> Tensor:
        """Attention over the stored rows: `[rows, heads x head_dim]` in and out."""

    @abstractmethod
    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        """Sum in rank order. May overwrite `x`."""

    @abstractmethod
    def best(self, scores: Tensor, ids: Tensor) -> Tensor:
        """Each row's greatest `rank_keys` value. `ids` ascend."""

    @abstractmethod
    def gumbel(self, streams: Sequence[int], ids: Tensor) -> Tensor:
        """Noise `[streams, n]`: from output `id + 1` of SplitMix64 seeded with the row's stream.

        `ids` is int64 `[n]` or `[streams, n]`.
        """

    def replayable(self, run: Pass, group: Group) -> Pass:
        """A faster `run`, which must compute with this backend's kernels and nothing else.

        Its arguments are tensors, the last of them a `Batch`'s data.
        """
        return run
