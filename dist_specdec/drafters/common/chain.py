"""Drafting one depth at a time, as draft models and EAGLE heads do."""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.cache.levels import Level, fed_back, level_at
from dist_specdec.drafters.common.backlog import divide_lag, runs_of
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.shard import Forward
from dist_specdec.layers.vocabulary import Vocabulary


class ChainTables(NamedTuple):
    """A `ChainDrafter`'s tables for one round."""

    committed: Batch  # the rows to catch up on
    taps: Tensor | None  # their rows of the `TapBuffer`'s ring, if it reads taps
    newest: Tensor  # the last of each sequence among them, whose logits give its first draft
    levels: tuple[Level, ...]  # by depth
    fed_back: tuple[Batch, ...]  # for each level but the first, the rows that read its nodes


class ChainDrafter:
    """The base of drafters that run one pass for each depth, feeding it the drafts before.

    `forward(batch, *carried)` gives the output head's input, and then the state, if any, that a
    row carries to the next. For a committed row, that state is made from the target's taps.
    """

    def __init__(self, setup: DrafterSetup, vocabulary: Vocabulary, forward: Forward) -> None:
        self._kernels = setup.shard.kernels
        self._draft = setup.draft
        self._taps = setup.taps
        self._vocabulary = vocabulary
        self._grower = Grower(setup, vocabulary)
        self._run = setup.shard.replayable(forward)

    def state_from(self, taps: Tensor) -> Tensor:
        """The state that committed rows read, from their taps."""
        return taps

    def write_keys(self, batch: Batch, *carried: Tensor) -> None:
        """Run committed rows from which no chain starts, so that only their KV is needed."""
        self._run(batch, *carried)

    def prepare(self, layout: Layout) -> ChainTables | None:
        draft = self._draft
        backlog, recent, most = divide_lag(layout, draft)
        if backlog:
            batch = Batch.of_runs(runs_of(backlog, layout, draft.lookahead), self._kernels.device)
            carried = [self.state_from(self._taps.take(backlog))] if draft.taps else []
            self.write_keys(batch, *carried)
        if not recent:
            return None
        ends = accumulate(len(span.positions) for span in recent)
        return ChainTables(
            committed=layout.batch_of_runs(runs_of(recent, layout, draft.lookahead), most),
            taps=layout.table(self._taps.rows(recent), most) if draft.taps else None,
            newest=layout.table([end - 1 for end in ends], 1),
            levels=tuple(level_at(layout, depth) for depth in range(layout.chain)),
            fed_back=tuple(fed_back(layout, depth) for depth in range(1, layout.chain)),
        )

    def propose(self, tables: ChainTables, tree: DraftTree) -> None:
        kernels, grower = self._kernels, self._grower
        carried = []
        if tables.taps is not None:
            carried = [self.state_from(kernels.take_rows(self._taps.ring, tables.taps))]
        caught_up = self._run(tables.committed, *carried)
        hidden, *carried = (kernels.take_rows(state, tables.newest) for state in caught_up)
        grower.grow(tree, tables.levels[0], hidden)
        for level, batch in zip(tables.levels[1:], tables.fed_back, strict=True):
            if not grower.goes_on(tree, level):
                break
            grower.feed(batch, tree, level)
            inherited = (grower.inherit(state, tree, level) for state in carried)
            hidden, *carried = self._run(batch, *inherited)
            grower.grow(tree, level, hidden)
