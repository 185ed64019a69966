"""Everything that is settled before a rank starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_specdec.spec.caches import CacheGroup
from dist_specdec.spec.options import Options
from dist_specdec.spec.shapes import ModelShape
from dist_specdec.spec.sharding import Placement


@dataclass(frozen=True)
class StoredTensor:
    source: str  # an absolute folder or a hub id
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Checkpoint:
    """A model whose tensors have been checked against its shape, under the project's names."""

    shape: ModelShape
    tensors: dict[str, StoredTensor]
    stop_ids: frozenset[int] = frozenset()
    required_bos: int | None = None  # set if the model needs one whatever its tokenizer does


@dataclass(frozen=True)
class Draft:
    """A drafter, as far as the driver and the rank need to know it."""

    method: str
    checkpoint: Checkpoint
    settings: Any  # the method's own; only its drafter reads them
    suggested_chain: int = 3
    taps: tuple[int, ...] = ()  # target layers whose inputs it reads
    lookahead: int = 0  # its row t reads token t + lookahead

    @property
    def reads_target(self) -> bool:
        """Then only the target's pass can feed it, and its chain's rows are never kept."""
        return bool(self.taps)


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
