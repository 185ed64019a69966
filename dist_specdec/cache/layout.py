"""The layout of a round, on the host: which node of the draft tree is whose, and the padding.

A round's kernels learn everything about its sequences from int32 tables. Those are made here, as
tensors on the CPU, and `rank/tables.py` brings them to the device.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.cache.slots import SlotState
from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.kernels.batch import Batch, BatchRow
from dist_specdec.kernels.search import Candidates
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import NO_MASK, NO_PARENT, SETTINGS, SETTINGS_WORDS, DraftTree
from dist_specdec.protocol import NO_DRAFT, ROOT, Sampling, Step, Work, depths_of

SKIP = -1  # in a table of rows for `Kernels.copy_rows`
_HOST = torch.device("cpu")


class Span(NamedTuple):
    """Consecutive positions of one sequence."""

    slot: int
    positions: range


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
    depths = depths_of(tree.parents.tolist())
    return [(slots[node], depths[node]) for node in nodes.tolist()]


class Layout:
    """One step's sequences, as the round's parts see them while they make their tables.

    A sequence that samples has a run of nodes in the `DraftTree`: its root, the drafter's nodes
    depth by depth, and then any given drafts.
    """

    def __init__(self, step: Step, state: SlotState, padding: Padding | None = None) -> None:
        self.step = step
        self.work = step.work
        self.verifies = step.verifies
        self.searches = step.searches  # the tree holds candidates, of which only some are verified
        self.branches = self.searches or any(work.parents for work in step.work)
        self.sequences = state.sequences
        self.padding = padding
        self._vocab = state.tallies.shape[1]
        # Longest first, so that those still drafting at any depth are a prefix of the list.
        self.drafting = sorted((w for w in step.work if w.chain), key=lambda w: -w.chain)
        self.chain = self.drafting[0].chain if self.drafting else 0  # the longest
        self.width = max(work.width for work in step.work)
        self.nodes: dict[int, range] = {}  # by slot
        end = 0
        for work in step.work:
            count = 1 + work.grown + len(work.given) if work.samples else 0
            self.nodes[work.slot] = range(end, end + count)
            end += count

        self.nodes_each = max(1, *map(len, self.nodes.values()))  # the most
        self.depth = min(self.nodes_each - 1, MAX_CHAIN)  # no path has more drafts
        if self.searches:  # in few sizes, and with a node to spare for padding to read
            given = MAX_CHAIN if any(work.given for work in step.work) else 0
            self.nodes_each = max(self.nodes_each, 1 + self.chain * self.width + given) + 1
            self.depth = max(self.chain, given)
        self.last_node = end + self.spare(end, self.nodes_each) - 1

    def spare(self, count: int, most: int) -> int:
        """The padding that a table of `count` entries needs, if a sequence has up to `most`."""
        return self.padding.sequences * most - count if self.padding else 0

    def table(self, values: list[int], most: int, filler: int = 0) -> Tensor:
        """A table of `values`, of which a sequence has up to `most`."""
        return upload(values + [filler] * self.spare(len(values), most), _HOST)

    def batch_of_runs(self, runs: Sequence[tuple[int, int, list[int]]], most: int) -> Batch:
        """As `Batch.of_runs`, where a sequence has up to `most` rows."""
        if self.padding:
            spare = self.spare(sum(len(tokens) for _, _, tokens in runs), most)
            runs = [*runs, *[(self.padding.slot, 0, [0])] * spare]
        return Batch.of_runs(runs, _HOST)

    def batch_of_rows(self, rows: list[BatchRow], most: int) -> Batch:
        """As `Batch.of_rows`, where a sequence has up to `most` rows."""
        if self.padding:
            filler = BatchRow(0, 0, self.padding.slot, horizon=0, anchor=0)
            rows = rows + [filler] * self.spare(len(rows), most)
        return Batch.of_rows(rows, _HOST)

    def drafting_at(self, depth: int) -> list[Work]:
        """The sequences whose chain goes on after so many drafts."""
        return [work for work in self.drafting if work.chain > depth]

    def nodes_at(self, work: Work, depth: int) -> range:
        """A sequence's root, or the nodes that the drafter fills in at a depth from 1."""
        nodes = self.nodes[work.slot]
        return nodes[1 + (depth - 1) * work.width :][: work.width] if depth else nodes[:1]

    def tree(self) -> DraftTree:
        """The nodes, with any drafts that the driver gave, and how to sample after each."""
        tokens: list[int] = []
        parents: list[int] = []
        settings: list[tuple[float, ...]] = []
        masks: list[bytes] = []
        masked: list[int] = []  # the node of each mask
        truncates = biased = False
        for work in (work for work in self.work if work.samples):
            sequence = self.sequences[work.slot]
            root = len(tokens)
            tokens += [sequence.tokens[-1], *[NO_DRAFT] * work.grown, *work.given]
            of_drafts = _parents(work)
            parents += [NO_PARENT, *(root + parent - ROOT for parent in of_drafts)]
            depths = [0, *(1 + depth for depth in depths_of(of_drafts))]
            by_depth = [
                self._settings(sequence.sampling, work.slot, len(sequence.tokens) + depth)
                for depth in range(max(depths) + 1)
            ]
            settings += [by_depth[depth] for depth in depths]
            masks += work.masks
            masked += range(root, root + len(work.masks))
            truncates |= sequence.sampling.truncates
            biased |= bool(sequence.sampling.logit_bias)
        if self.padding:
            spare = self.spare(len(tokens), self.nodes_each)
            settings += [self._settings(Sampling(), self.padding.slot, position=1)] * spare
        records = np.array(settings, SETTINGS)
        if masks:
            records["mask"][masked] = range(len(masks))
        return DraftTree(
            tokens=self.table(tokens, self.nodes_each),
            parents=self.table(parents, self.nodes_each, NO_PARENT),
            settings=torch.from_numpy(records.view(np.int32).reshape(-1, SETTINGS_WORDS)),
            masks=self._masks(masks) if masks else None,
            truncates=truncates,
            candidates=self._candidates() if self.searches else None,
            level_rows=self._level_rows() if self.width > 1 else None,
            biased=biased,
        )

    def _candidates(self) -> Candidates:
        """A search's start: roots are certain, and so are given drafts that must be verified."""
        chances = np.zeros(self.last_node + 1, np.float32)
        for work in (work for work in self.work if work.samples):
            nodes = self.nodes[work.slot]
            chances[nodes.start] = 1
            given = work.search.given_chances if work.search else 1
            chances[nodes.stop - len(work.given) : nodes.stop] = given
        choices = np.full((len(chances), 2 * CHOICES), NO_DRAFT, np.int32)
        return Candidates(torch.from_numpy(chances.view(np.int32)), torch.from_numpy(choices))

    def _level_rows(self) -> Tensor:
        rows = [0] * (self.last_node + 1)
        for depth in range(self.chain):
            nodes = (n for work in self.drafting_at(depth) for n in self.nodes_at(work, depth))
            for row, node in enumerate(nodes):
                rows[node] = row
        return upload(rows, _HOST)

    def _settings(self, sampling: Sampling, slot: int, position: int) -> tuple[float, ...]:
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
            NO_MASK,
            position - 1,
            bool(sampling.logit_bias),
        )

    def _masks(self, masks: list[bytes]) -> Tensor:
        """A grammar's masks, each cut or filled to the words that the vocabulary takes."""
        size = 4 * -(-self._vocab // 32)
        return upload([np.frombuffer(m[:size].ljust(size, b"\0"), np.int32) for m in masks], _HOST)


def _parents(work: Work) -> list[int]:
    """The parent of each of a sequence's drafts: an earlier one's index, or `ROOT`.

    Until the drafter fills a node in, its parent is the first node of the depth before.
    """
    grown = [max(ROOT, (node // work.width - 1) * work.width) for node in range(work.grown)]
    given = [ROOT if parent == ROOT else work.grown + parent for parent in work.given_parents]
    return grown + given
