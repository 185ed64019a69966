"""The layout of a round, on the host: which node of the draft tree is whose, and the padding.

A round's kernels learn everything about its sequences from int32 tables. Those are made here, as
tensors on the CPU, and `rank/tables.py` brings them to the device.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.cache.slots import SlotState
from dist_specdec.kernels.batch import Batch, BatchRow
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import NO_MASK, NO_PARENT, SETTINGS, SETTINGS_WORDS, DraftTree
from dist_specdec.protocol import NO_DRAFT, Sampling, Step, Work

SKIP = -1  # in a table of rows for `Kernels.copy_rows`
_HOST = torch.device("cpu")


class Span(NamedTuple):
    """Consecutive positions of one sequence."""

    slot: int
    positions: range


class Level(NamedTuple):
    """Nodes after which the drafter samples together, and those that it so fills in: `[rows]`."""

    nodes: Tensor
    children: Tensor


class Padding(NamedTuple):
    """Makes a round's tables as large as if it had so many sequences, all with its most drafts.

    Rounds of one size can then replay one CUDA graph.
    """

    sequences: int
    slot: int  # a spare one, whose first position every padding row has


def noise_stream(seed: int, position: int) -> int:
    """The seed of one position's Gumbel noise. Outputs depend on it, so it never changes."""
    message = (seed % 2**64).to_bytes(8, "little") + position.to_bytes(8, "little")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")


def locate_nodes(tree: DraftTree, nodes: Tensor) -> list[tuple[int, int]]:
    """The slot and the depth of each of `nodes`, read back from the device."""
    slots = tree.settings.cpu().numpy().view(SETTINGS)["slot"].ravel().tolist()
    depths: list[int] = []
    for parent in tree.parents.tolist():
        depths.append(0 if parent == NO_PARENT else depths[parent] + 1)
    return [(slots[node], depths[node]) for node in nodes.tolist()]


class Layout:
    """One step's sequences, as the round's parts see them while they make their tables.

    A sequence that samples has a run of nodes in the `DraftTree`: its root, and then its chain.
    """

    def __init__(self, step: Step, state: SlotState, padding: Padding | None = None) -> None:
        self.work = step.work
        self.verifies = step.verifies
        self.sequences = state.sequences
        self.padding = padding
        self._vocab = state.tallies.shape[1]
        # Longest first, so that those still drafting at any depth are a prefix of the list.
        self.drafting = sorted((w for w in step.work if w.chain), key=lambda w: -w.chain)
        self.chain = self.drafting[0].chain if self.drafting else 0  # the longest
        self.nodes_each = 1 + max(work.drafts for work in step.work)  # the most
        self.nodes: dict[int, range] = {}  # by slot
        end = 0
        for work in step.work:
            count = 1 + work.drafts if work.samples else 0
            self.nodes[work.slot] = range(end, end + count)
            end += count

    def table(self, values: list[int], most: int, filler: int = 0) -> Tensor:
        """A table of `values`, of which a sequence has up to `most`."""
        return upload(values + [filler] * self._spare(len(values), most), _HOST)

    def batch_of_runs(self, runs: Sequence[tuple[int, int, list[int]]], most: int) -> Batch:
        """As `Batch.of_runs`, where a sequence has up to `most` rows."""
        if self.padding:
            spare = self._spare(sum(len(tokens) for _, _, tokens in runs), most)
            runs = [*runs, *[(self.padding.slot, 0, [0])] * spare]
        return Batch.of_runs(runs, _HOST)

    def batch_of_rows(self, rows: list[BatchRow], most: int) -> Batch:
        """As `Batch.of_rows`, where a sequence has up to `most` rows."""
        if self.padding:
            filler = BatchRow(0, 0, self.padding.slot, horizon=0, anchor=0)
            rows = rows + [filler] * self._spare(len(rows), most)
        return Batch.of_rows(rows, _HOST)

    def every_node(self) -> Tensor:
        """The numbers of all the tree's nodes, with those that pad it."""
        count = sum(map(len, self.nodes.values()))
        return upload(range(count + self._spare(count, self.nodes_each)), _HOST)

    def drafting_at(self, depth: int) -> list[Work]:
        """The sequences whose chain goes on after so many drafts."""
        return [work for work in self.drafting if work.chain > depth]

    def level(self, depth: int) -> Level:
        """A row for each of `drafting_at(depth)`, to propose that draft."""
        return self._level((self.nodes[work.slot][depth] for work in self.drafting_at(depth)), 1)

    def whole_chains(self) -> Level:
        """A row for every draft of each of `drafting`, to propose them all at once."""
        nodes = (node for work in self.drafting for node in self.nodes[work.slot][: work.chain])
        return self._level(nodes, self.chain)

    def tree(self) -> DraftTree:
        """The nodes, with any drafts that the driver gave, and how to sample after each."""
        tokens: list[int] = []
        parents: list[int] = []
        settings: list[tuple[float, ...]] = []
        masks: list[bytes] = []
        truncates = False
        for work in (work for work in self.work if work.samples):
            sequence = self.sequences[work.slot]
            nodes = self.nodes[work.slot]
            tokens += [sequence.tokens[-1], *work.given, *[NO_DRAFT] * work.chain]
            parents += [NO_PARENT, *nodes[:-1]]
            for depth in range(len(nodes)):
                mask = len(masks) + depth if depth < len(work.masks) else NO_MASK
                position = len(sequence.tokens) + depth
                settings.append(self._settings(sequence.sampling, work.slot, position, mask))
            masks += work.masks
            truncates |= sequence.sampling.truncates
        if spare := self._spare(len(tokens), self.nodes_each):
            slot = self.padding.slot if self.padding else 0
            settings += [self._settings(Sampling(), slot, position=1, mask=NO_MASK)] * spare
        words = np.array(settings, SETTINGS).view(np.int32).reshape(-1, SETTINGS_WORDS)
        return DraftTree(
            tokens=self.table(tokens, self.nodes_each),
            parents=self.table(parents, self.nodes_each, NO_PARENT),
            settings=torch.from_numpy(words),
            masks=self._masks(masks) if masks else None,
            truncates=truncates,
        )

    def _settings(
        self, sampling: Sampling, slot: int, position: int, mask: int
    ) -> tuple[float, ...]:
        """The fields of `SETTINGS`, for sampling the token at `position`."""
        return (
            noise_stream(sampling.seed, position) if sampling.temperature else 0,
            sampling.top_p,
            sampling.min_p,
            sampling.temperature,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            min(sampling.top_k, self._vocab),
            slot,
            position < sampling.banned_until,
            mask,
            position - 1,
        )

    def _masks(self, masks: list[bytes]) -> Tensor:
        """A grammar's masks, each cut or filled to the words that the vocabulary takes."""
        size = 4 * -(-self._vocab // 32)
        return upload([np.frombuffer(m[:size].ljust(size, b"\0"), np.int32) for m in masks], _HOST)

    def _level(self, nodes: Iterable[int], most: int) -> Level:
        parents = list(nodes)
        children = [node + 1 for node in parents]
        return Level(self.table(parents, most), self.table(children, most, SKIP))

    def _spare(self, count: int, most: int) -> int:
        """The padding that a table of `count` entries needs."""
        return self.padding.sequences * most - count if self.padding else 0
