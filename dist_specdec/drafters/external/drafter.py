"""Hosting a drafter from outside the package. Nothing that it returns or raises is trusted."""

import importlib
import logging
import operator
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dist_specdec.cache.sequence import Sequences, SequenceState
from dist_specdec.drafters.common.taps import TapBuffer
from dist_specdec.drafters.external.config import ExternalSettings
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.errors import ConfigError
from dist_specdec.kernels.transfer import upload
from dist_specdec.protocol import NO_DRAFT, Work
from dist_specdec.results import DraftRequest

log = logging.getLogger(__name__)


class External:
    """Adapts a user's class, as docs/drafter-protocol.md describes it, to `Drafter`."""

    def __init__(self, setup: DrafterSetup[ExternalSettings]) -> None:
        settings = setup.draft.settings
        self._device = setup.shard.kernels.device
        self._vocab = setup.target_vocab
        self._taps = TapBuffer() if setup.draft.taps else None
        self._states: WeakKeyDictionary[SequenceState, dict[str, Any]] = WeakKeyDictionary()
        self._name = f"{settings.module}:{settings.name}"
        self._warned = False
        try:
            kind = getattr(importlib.import_module(settings.module), settings.name)
            self._propose = kind(device=self._device, **settings.arguments).propose
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ConfigError(f"the drafter {self._name} could not be made: {error!r}") from None

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        assert self._taps
        self._taps.put(work, taps)

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        asking = [w for w in work if w.chain or (self._taps and w.draft_end > w.draft_start)]
        requests = [
            DraftRequest(
                tokens=sequences[w.slot].tokens[: w.draft_end + 1],
                count=w.chain,
                features=self._taps.take([w]) if self._taps else None,
                state=self._states.setdefault(sequences[w.slot], {}),
            )
            for w in asking
        ]
        try:
            chains = list(self._propose(requests)) if requests else []
            drafts = [t for w, ids in zip(asking, chains, strict=True) for t in self._fit(ids, w)]
        except Exception as error:
            if not self._warned:
                log.warning("The drafter %s failed; such rounds go plain: %r", self._name, error)
            self._warned = True
            drafts = [NO_DRAFT] * sum(w.chain for w in asking)
        return upload(drafts, self._device)

    def _fit(self, chain: Any, work: Work) -> list[int]:
        """Exactly `work.chain` entries: its drafts up to the first that the target lacks."""
        ids = map(operator.index, islice(chain, work.chain))
        valid = list(takewhile(lambda token: 0 <= token < self._vocab, ids))
        return valid + [NO_DRAFT] * (work.chain - len(valid))
