"""Hosting a drafter from outside the package. Nothing that it returns or raises is trusted."""

import importlib
import logging
import operator
from itertools import islice, takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dist_specdec.cache.layout import SKIP, Layout, Span
from dist_specdec.cache.slots import SequenceState
from dist_specdec.drafters.external.config import ExternalSettings
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.errors import ConfigError
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.shard import WeightKey
from dist_specdec.protocol import Work
from dist_specdec.results import DraftRequest

log = logging.getLogger(__name__)


class Proposed(NamedTuple):
    """Drafts that are already made, and their nodes."""

    drafts: Tensor
    nodes: Tensor


class External:
    """Adapts a user's class, as docs/drafter-protocol.md describes it, to `Drafter`.

    The class runs in `prepare`, so it is no part of a recorded round, and may do what it likes.
    """

    def __init__(self, setup: DrafterSetup[ExternalSettings]) -> None:
        settings = setup.draft.settings
        self._kernels = setup.shard.kernels
        self._vocab = setup.target_vocab
        self._taps = setup.taps if setup.draft.taps else None
        self._states: WeakKeyDictionary[SequenceState, dict[str, Any]] = WeakKeyDictionary()
        self._name = f"{settings.module}:{settings.name}"
        self._warned = False
        key = WeightKey((), repr(settings))  # it is made once, and outlasts the target's weights
        if key not in setup.shard.loaded:
            setup.shard.loaded[key] = self._make(settings)
        self._propose = setup.shard.loaded[key]

    def _make(self, settings: ExternalSettings) -> Any:
        """The `propose` method of a new instance of the user's class."""
        try:
            kind = getattr(importlib.import_module(settings.module), settings.name)
            return kind(device=self._kernels.device, **settings.arguments).propose
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ConfigError(f"the drafter {self._name} could not be made: {error!r}") from None

    def prepare(self, layout: Layout) -> Proposed | None:
        asking = [w for w in layout.work if w.chain or (self._taps and w.draft_end > w.draft_start)]
        if not asking:
            return None
        requests = [self._request(work, layout.sequences[work.slot]) for work in asking]
        drafts: list[int] = []
        nodes: list[int] = []
        try:
            for work, chain in zip(asking, list(self._propose(requests)), strict=True):
                valid = self._valid(chain, work)
                drafts += valid
                nodes += layout.nodes[work.slot][1:][: len(valid)]
        except Exception as error:
            if not self._warned:
                log.warning("The drafter %s failed; such rounds go plain: %r", self._name, error)
            self._warned = True
            drafts = []
            nodes = []
        if not (drafts or (layout.padding and layout.chain)):  # padded rounds are all of one form
            return None
        return Proposed(layout.table(drafts, layout.chain), layout.table(nodes, layout.chain, SKIP))

    def propose(self, tables: Proposed, tree: DraftTree) -> None:
        self._kernels.copy_rows(tree.tokens, tables.drafts, target_rows=tables.nodes)

    def _request(self, work: Work, sequence: SequenceState) -> DraftRequest:
        unread = Span(work.slot, range(work.draft_start, work.draft_end))
        return DraftRequest(
            tokens=sequence.tokens[: work.draft_end + 1],
            count=work.chain,
            features=self._taps.take([unread]) if self._taps else None,
            state=self._states.setdefault(sequence, {}),
        )

    def _valid(self, chain: Any, work: Work) -> list[int]:
        """At most `work.chain` of its drafts, up to the first that the target lacks."""
        ids = map(operator.index, islice(chain, work.chain))
        return list(takewhile(lambda token: 0 <= token < self._vocab, ids))
