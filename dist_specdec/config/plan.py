"""Everything that is settled before a rank starts."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dist_specdec.config.caches import CacheGroup
from dist_specdec.config.options import MAX_CHAIN, Options
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import Placement

FINAL = -1  # the tap for the target's last state, after its final norm
_BITS = {"I4": 4, "I8": 8, "F8_E4M3": 8, "BF16": 16, "F16": 16, "F32": 32, "I32": 32, "I64": 64}


@dataclass(frozen=True)
class Quantization:
    """How a quantized matrix's codes are scaled, and where its scales and zeros are."""

    dialect: Literal["executorch", "compressed-tensors"]
    group: int  # inputs that share a scale; at most all of them
    tile: int  # outputs that share a scale
    scales: "StoredTensor"
    zeros: "StoredTensor | None"


@dataclass(frozen=True)
class StoredTensor:
    """A quantized matrix has its codes' file and name, its logical shape, and I4, I8 or F8_E4M3."""

    source: str  # an absolute folder or a hub id
    file: Path | None  # None for random values
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    row_order: tuple[int, ...] = ()  # if set, each run of so many rows is read in this order

    @property
    def nbytes(self) -> int:
        """As stored; if quantized, as held in memory, where every output has its own scales."""
        size = math.prod(self.shape) * _BITS[self.dtype] // 8
        if how := self.quantization:
            groups = self.shape[0] * -(-self.shape[1] // how.group)
            size += groups * _BITS[how.scales.dtype] // 8 * (2 if how.zeros else 1)
        return size


@dataclass(frozen=True)
class Checkpoint:
    """A model whose tensors have been checked against its shape, under the project's names."""

    shape: ModelShape
    tensors: dict[str, StoredTensor]
    stop_ids: frozenset[int] = frozenset()
    required_bos: int | None = None  # set if the model needs one whatever its tokenizer does
    chat_template: str | None = None  # for when the tokenizer's folder has none
    has_drafter: bool = False  # its files also hold modules for multi-token prediction
    tied_copy: StoredTensor | None = None  # a stored head that equals the embedding; never loaded


@dataclass(frozen=True)
class Draft:
    """A drafter, as far as the driver and the rank need to know it."""

    method: str
    checkpoint: Checkpoint
    settings: Any  # the method's own; only its drafter reads them
    suggested_chain: int = 3
    taps: tuple[int, ...] = ()  # target layers whose inputs it reads, in this order
    lookahead: int = 0  # its row t reads token t + lookahead
    longest_chain: int = MAX_CHAIN
    parallel: bool = False  # one pass proposes the whole chain
    block: int = 0  # if set, that pass writes this many rows whatever the chain
    # Its last so many rows read drafts, so it writes them again when it next catches up. It then
    # writes nothing past them, and a finished row t has read token t + lookahead + rewrites.
    rewrites: int = 0
    needs_every_tap: bool = False  # it has no pages, so a cached prefix would leave it a gap
    wiring: dict[str, str] = field(default_factory=dict)  # how it was read, for people
    # Other plausible readings, for `check`: by description, the draft options that select each.
    rewirings: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def reads_target(self) -> bool:
        """Then only the target's pass can feed it."""
        return bool(self.taps)

    @property
    def keeps_guesses(self) -> bool:
        """Whether the rows of accepted drafts are what catching up would have written."""
        return not (self.taps or self.parallel)

    def scratch(self, chain: int) -> int:
        """The rows that proposing writes past the committed ones. The last draft is never fed."""
        return (self.block or chain - 1) if chain and not self.rewrites else 0


@dataclass(frozen=True)
class Plan:
    options: Options
    target: Checkpoint
    draft: Draft | None
    tokenizer_source: str
    dtype: str
    placement: Placement
    groups: tuple[CacheGroup, ...]
    max_seq_len: int
    draft_budget: int  # rows that the drafter may catch up on in one step
    min_match: int = 0  # the shortest suffix match that may be proposed; 0 turns that off
    min_fixed_match: int = 0  # the same, for a request whose chain is a number

    @property
    def speculates(self) -> bool:
        return bool(self.draft or self.min_match)
