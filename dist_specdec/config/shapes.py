"""A model's shape: its sizes and its variant of each layer, whatever checkpoint it came from.

With random weights, the `repr` of a shape is part of a stored result's fingerprint (see
cli/output_file.py). So names and order are a stored format, and a new field needs `repr=False`.
"""

from dataclasses import dataclass, field
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]
Mixer = Literal["attention", "mamba", "mlp"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, reduced to a frequency for each pair of a head's features.

    Pair (i, i + head_dim / 2) turns by position x frequencies[i], then grows by `scale`.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0

    @classmethod
    def none(cls, head_dim: int) -> "Rope":
        """For a layer without RoPE: every pair stays as it is."""
        return cls((0.0,) * (head_dim // 2))


@dataclass(frozen=True)
class IndexerShape:
    """DeepSeek-V3.2's sparse attention: a small scorer that picks the keys for each query."""

    heads: int
    head_dim: int
    chosen: int  # the keys that a query attends to


@dataclass(frozen=True)
class LatentShape:
    """Multi-head latent attention (MLA).

    All heads' keys and values come from one latent a token, and their rotary part from one key.
    """

    rank: int  # the latent's width; a rank as in low-rank, not a process
    query_rank: int | None  # likewise, if queries pass through a latent too
    nope_dim: int  # of a query or key, the part that RoPE leaves alone
    rope_dim: int
    interleaved: bool  # RoPE's pairs are adjacent
    indexer: IndexerShape | None = None
    # Queries grow by 1 + growth x ln(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 1

    @property
    def width(self) -> int:
        """The width of a token's row in the cache: latent, rotary key and indexer's key."""
        return self.rank + self.rope_dim + (self.indexer.head_dim if self.indexer else 0)


@dataclass(frozen=True)
class AttentionShape:
    """One layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    window: int | None = None  # keys seen, the query's own included
    head_norms: bool = False  # RMS-norm each head of Q and K
    value_norm: bool = False  # and of V, without a weight
    values_from_keys: bool = False  # no v_proj: V starts as the raw k_proj output
    biased: bool = False  # q_proj, k_proj and v_proj have biases
    # If set, it has no K or V of its own, and reads the cache of the layer with this number. That
    # is an earlier layer of its model, or of the target if all of a drafter's layers borrow.
    borrows: int | None = None
    latent: LatentShape | None = None  # then there is one KV head, and `head_dim` is the values'


@dataclass(frozen=True)
class ExpertsShape:
    """A mixture of experts, in place of a layer's MLP or, in Gemma 4, beside it."""

    count: int
    chosen: int  # for each token
    intermediate: int  # of one expert
    shared: int = 0  # the width of an MLP that every token goes through as well
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    biased: bool = True  # a bias sways the choice of experts, but not their weights
    groups: int = 1
    chosen_groups: int = 1  # a token's experts come from the groups whose best two score highest
    renormalise: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0
    gated: bool = True  # otherwise an expert is down(relu(up(x))^2)
    latent: int | None = None  # the routed experts work at this width, between two projections


@dataclass(frozen=True)
class MambaShape:
    """A Mamba-2 mixer. The heads of a group share their B, their C and their outputs' norm."""

    heads: int
    head_dim: int
    groups: int
    state: int
    kernel: int  # rows that the convolution reads
    conv_bias: bool
    step_limits: tuple[float, float]

    @property
    def inner(self) -> int:
        """The width of all heads together."""
        return self.heads * self.head_dim

    @property
    def convolved(self) -> int:
        """The width of what the convolution reads: x, B and C."""
        return self.inner + 2 * self.groups * self.state


@dataclass(frozen=True)
class EncoderShape:
    """An encoder with the decoder's width and heads, and what both stacks do differently."""

    layers: int
    intermediate: int
    start: int  # the decoder's first token
    end: int  # a source's last token
    pad: int
    gated: bool = False  # otherwise an MLP is down(relu(up(x)))
    biased: bool = False  # LayerNorm in place of RMSNorm, and a bias on every linear
    embedding_scale: float = 1.0
    head_scale: float = 1.0
    buckets: int = 0  # of distances, each with a bias on scores; 0 adds sinusoids to the embedding
    max_distance: int = 0  # any greater one shares its bucket


@dataclass(frozen=True)
class PerLayerShape:
    """Gemma 4's per-layer embeddings: a table that gives each token a vector for every layer."""

    vocab: int  # the table's rows
    width: int  # of one layer's vector


@dataclass(frozen=True)
class ModelShape:
    """A whole model. A family's `read_shape` makes one from a config; layers are built from it."""

    architecture: str  # a `model_type` of its family
    vocab: int
    hidden: int
    intermediate: int
    layers: tuple[AttentionShape, ...]
    eps: float
    activation: Activation
    max_positions: int
    tied_head: bool  # the embedding is the output head too
    soft_cap: float | None = None  # logits become cap x tanh(logits / cap)
    experts: tuple[ExpertsShape | None, ...] = ()  # by layer; empty if all are dense
    mixers: tuple[Mixer, ...] = ()  # by layer, if each is one mixer and not attention then an MLP
    mamba: MambaShape | None = None
    encoder: EncoderShape | None = None  # then every layer also attends to a request's source
    # The length that its RoPE scaling is made for. YaRN added by hand leaves `max_positions` less.
    stretched_positions: int = field(default=0, repr=False)
    per_layer: PerLayerShape | None = field(default=None, repr=False)
    double_wide: bool = field(default=False, repr=False)  # see `intermediate_at`

    @property
    def position_limit(self) -> int:
        """The longest sequence that a user may ask for. `max_positions` is only the default."""
        return max(self.max_positions, self.stretched_positions)

    def attends(self, index: int) -> bool:
        """Whether this layer has attention. If not, its `AttentionShape` is a placeholder."""
        return not self.mixers or self.mixers[index] == "attention"

    def mamba_at(self, index: int) -> MambaShape | None:
        return self.mamba if self.mixers and self.mixers[index] == "mamba" else None

    def intermediate_at(self, index: int) -> int:
        """The number of features in this layer's MLP."""
        doubled = self.double_wide and self.layers[index].borrows is not None
        return 2 * self.intermediate if doubled else self.intermediate

    def experts_at(self, index: int) -> ExpertsShape | None:
        return self.experts[index] if self.experts else None

    @property
    def caching_layers(self) -> int:
        """How many layers a row must go through to leave its KV. Any after those only borrow."""
        own = [index for index, layer in enumerate(self.layers) if layer.borrows is None]
        return max(own, default=-1) + 1

    @property
    def borrows_kv(self) -> bool:
        """Whether this is a drafter that attends to the target's KV cache."""
        return bool(self.layers) and all(layer.borrows is not None for layer in self.layers)
