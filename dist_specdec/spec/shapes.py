"""A model's geometry and arithmetic, free of any checkpoint dialect."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    """Pair (i, i + head_dim / 2) turns by position x frequencies[i], then grows by `scale`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int | None = None  # keys seen, the query's own included
    head_norms: bool = False  # RMS-norm each head of Q and K
    value_norm: bool = False  # and of V, without a weight
    values_from_keys: bool = False  # no v_proj: V starts as the raw k_proj output
    borrows: int | None = None  # no K or V of its own: it reads this target layer's cache


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    vocab: int
    hidden: int
    intermediate: int
    layers: tuple[AttentionShape, ...]
    eps: float
    activation: Activation
    max_positions: int
    tied_head: bool
    soft_cap: float | None = None

    @property
    def borrows_kv(self) -> bool:
        return any(layer.borrows is not None for layer in self.layers)
