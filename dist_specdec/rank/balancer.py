"""Load balancing among groups of experts, which the target's ranks do between rounds.

They count rows from the steps that they all get, and gather the same loads. So all of them come to
the same decisions and the same collectives, with no word from the driver. Nothing here outlasts a
`Rank`: after a restart or an update of the weights, all ranks start with empty spare slots.
"""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from dist_specdec.kernels.transfer import download
from dist_specdec.layers.routed_experts import RoutedExperts
from dist_specdec.parallel.group import Group
from dist_specdec.planning.balancing import Change, decayed, rebalanced
from dist_specdec.protocol import Step, StepResult

REVIEW_ROWS = 1024  # between two reviews of the loads. With fewer, chance would look like skew
# And so many steps for each layer, one of which plans it. Most steps then do nothing here.
REVIEW_STEPS_A_LAYER = 4
WORDS_A_STEP = 4 << 20  # 16 MiB, the most that is sent between two rounds: a few ms on a CPU


class Balancer:
    """Measures how evenly the groups work, and copies busy experts into spare slots.

    After each step it does at most one small thing: it sends a part of an expert, reviews the
    loads, or plans one layer.
    """

    def __init__(self, layers: Sequence[RoutedExperts], group: Group) -> None:
        self._layers = layers
        self._group = group
        self._members = group.size // len(layers[0].placement.spares)  # of each expert group
        self._loads = {layer: [0] * len(layer.loads) for layer in layers}
        self._unplanned: deque[RoutedExperts] = deque()
        self._transfer: _Transfer | None = None
        self._rows = 0  # since the last review
        self._steps = 0
        self._imbalance = 0.0
        for layer in layers:
            layer.loads.zero_()  # of the warm-up

    def after(self, step: Step, result: StepResult) -> None:
        """Take a turn, and report it in the step's result. All ranks call this together."""
        if not (step.verifies and step.work):
            return
        began = time.perf_counter()
        self._rows += step.rows
        self._steps += 1
        if self._rows >= REVIEW_ROWS and self._steps >= REVIEW_STEPS_A_LAYER * len(self._layers):
            self._review()
        elif self._transfer:
            if self._transfer.advance():
                self._transfer = None
                result.expert_copies = 1
        elif self._unplanned:
            self._plan(self._unplanned.popleft())
        result.expert_imbalance = self._imbalance
        result.balancing_s = time.perf_counter() - began

    def _review(self) -> None:
        """Gather and reset the counts, and queue the layers that have spare slots for planning."""
        local = torch.cat([layer.loads for layer in self._layers])
        # A group's members count alike. Only its first is sure to hold a slice of each expert.
        gathered = download(self._group.all_gather(local)[:: self._members])
        ends = np.cumsum([len(layer.loads) for layer in self._layers])
        by_layer = np.split(gathered, ends[:-1], axis=1)  # each [groups, experts]
        for layer, counts in zip(self._layers, by_layer, strict=True):
            layer.loads.zero_()
            self._loads[layer] = decayed(self._loads[layer], counts.sum(0).tolist())
            if any(layer.placement.spares) and layer not in self._unplanned:
                self._unplanned.append(layer)
        # Each layer waits for its own busiest group.
        pairs = np.stack([counts.sum(1) for counts in by_layer])
        self._imbalance = float(pairs.max(1).sum() / (pairs.mean(1).sum() or 1))
        self._rows = self._steps = 0

    def _plan(self, layer: RoutedExperts) -> None:
        change = rebalanced(layer.placement, self._loads[layer])
        if change.copy:
            self._transfer = _Transfer(layer, change, self._group, self._members)
            self._unplanned.append(layer)
        elif change.placement != layer.placement:
            layer.place(change.placement)


class _Transfer:
    """An expert on its way from each member of its home group to the same member of another.

    The slot's old expert serves until the whole new one has come. Then all ranks switch at once.
    """

    def __init__(self, layer: RoutedExperts, change: Change, group: Group, members: int) -> None:
        assert change.copy
        self._layer = layer
        self._placement = change.placement
        self._spare = change.copy.spare
        self._group = group
        self._device = layer.loads.device
        home = change.placement.homes[change.copy.expert]
        senders = range(home * members, (home + 1) * members)
        sent = layer.export(change.copy.expert) if group.rank in senders else []
        lengths = group.exchange([len(words) for words in sent], self._device)
        self._pieces = deque(
            (sender, range(start, min(start + WORDS_A_STEP, sum(lengths[sender]))))
            for sender in senders
            for start in range(0, sum(lengths[sender]), WORDS_A_STEP)
        )
        own_group, member = divmod(group.rank, members)
        self._peer = senders[member] if own_group == change.copy.group else None  # that it hears
        self._lengths = [] if self._peer is None else lengths[self._peer]
        self._words = torch.cat(sent) if sent else self._empty(sum(self._lengths))

    def advance(self) -> bool:
        """Send a step's worth of words. Returns whether the new placement is now in force."""
        budget = WORDS_A_STEP
        while self._pieces and len(self._pieces[0][1]) <= budget:
            sender, span = self._pieces.popleft()
            budget -= len(span)
            own = self._words[span.start : span.stop]
            piece = own if sender == self._group.rank else self._empty(len(span))
            piece = self._group.broadcast(piece, sender)
            if sender == self._peer:
                own.copy_(piece)
        if self._pieces:
            return False
        if self._lengths:
            self._layer.adopt(self._spare, self._words.split(self._lengths))
        self._layer.place(self._placement)
        return True

    def _empty(self, words: int) -> torch.Tensor:
        return torch.empty(words, dtype=torch.int32, device=self._device)
