"""What a rank remembers about each running sequence, besides its KV and its taps."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import BANNED, IN_OUTPUT, IN_PROMPT
from dist_specdec.protocol import Admission, Step


class SequenceState:
    """A rank's copy of one sequence: its committed tokens and how it samples.

    Drafts never enter it, so nothing here is rolled back when one is rejected.
    """

    def __init__(self, admission: Admission) -> None:
        self.prompt_len = admission.prompt_len
        self.sampling = admission.sampling
        self.source = admission.source
        self.attention_group = admission.attention_group
        self.tokens: list[int] = []


Sequences = Mapping[int, SequenceState]  # by slot


class SlotState:
    """A rank's sequences by slot, with their logit biases and the tallies that penalties read.

    Both are tables on the device, `[slots, vocabulary]`; `kernels/tree.py` describes the tallies.
    The host fills a slot's rows once, if the sequence needs them. From then on each round adds the
    tokens that it commits to the tallies.
    """

    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.sequences: dict[int, SequenceState] = {}
        self.tallies = torch.empty(slots, vocab, dtype=torch.int32, device=device)
        self.biases = torch.empty(slots, vocab, dtype=torch.float32, device=device)

    def update(self, step: Step) -> None:
        """Take in the new sequences, and the tokens committed since the last step."""
        for admission in step.admissions:
            self.sequences[admission.slot] = SequenceState(admission)
            if admission.sampling.logit_bias:
                self._set_biases(admission.slot, admission.sampling.logit_bias)
        for work in step.work:
            sequence = self.sequences[work.slot]
            is_new = not sequence.tokens
            sequence.tokens += work.new_tokens
            if is_new:
                self._start_tally(work.slot, sequence)

    def _set_biases(self, slot: int, logit_bias: Sequence[tuple[int, float]]) -> None:
        ids, values = zip(*logit_bias, strict=True)
        row = self.biases[slot].zero_()
        row.index_add_(0, upload(ids, row.device), upload(values, row.device, np.float32))

    def _start_tally(self, slot: int, sequence: SequenceState) -> None:
        """Tally a new sequence's tokens, which include some output if it is being resumed."""
        sampling, tokens = sequence.sampling, sequence.tokens
        if not (sampling.penalises or len(tokens) < sampling.banned_until):
            return
        tally = self.tallies[slot].zero_()

        def add(ids: Sequence[int], mark: int) -> None:
            if ids:
                tally.index_add_(0, upload(ids, tally.device), tally.new_full([len(ids)], mark))

        add([*set(tokens[: sequence.prompt_len])], IN_PROMPT)
        add([token for token in set(sampling.banned) if 0 <= token < len(tally)], BANNED)
        add(tokens[sequence.prompt_len :], IN_OUTPUT)
