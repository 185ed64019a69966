"""What a rank remembers about each running sequence, besides its KV."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dist_specdec.kernels.transfer import upload
from dist_specdec.protocol import Admission


class SequenceState:
    """A rank's copy of one sequence: its committed tokens and how it samples.

    Drafts never enter it, so nothing here is rolled back when one is rejected.
    """

    def __init__(self, admission: Admission) -> None:
        self.prompt_len = admission.prompt_len
        self.sampling = admission.sampling
        self.source = admission.source
        self.tokens: list[int] = []
        self.masks: Sequence[bytes] = ()  # this step's `Work.masks`
        self._counts: Tensor | None = None
        self._counted = admission.prompt_len

    def token_counts(self, drafts: Tensor | None, vocab: int, device: torch.device) -> Tensor:
        """`[2, vocab]`: each token's count in the prompt, and in the output plus `drafts`."""

        def count(into: Tensor, ids: Tensor) -> None:
            into.index_add_(0, ids, into.new_ones(len(ids)))

        if self._counts is None:
            self._counts = torch.zeros(2, vocab, dtype=torch.float32, device=device)
            count(self._counts[0], upload(self.tokens[: self.prompt_len], device))
        if self._counted < len(self.tokens):
            count(self._counts[1], upload(self.tokens[self._counted :], device))
            self._counted = len(self.tokens)
        if drafts is None:
            return self._counts
        counts = self._counts.clone()
        count(counts[1], drafts)
        return counts


Sequences = Mapping[int, SequenceState]  # by slot
