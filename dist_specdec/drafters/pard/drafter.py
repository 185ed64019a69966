"""PARD: one causal pass over the new tokens and `chain - 1` masks proposes the whole chain."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from dist_specdec.cache.layout import Layout
from dist_specdec.cache.levels import Level, all_levels
from dist_specdec.drafters.common.backlog import divide_lag, runs_of
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.drafters.model.drafter import load_model
from dist_specdec.drafters.pard.config import PardSettings
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.tree import DraftTree


class PardTables(NamedTuple):
    """PARD's tables for one round."""

    batch: Batch  # each sequence's new tokens, and then its masks
    predicting: Tensor  # the rows whose logits give drafts
    levels: Level


class Pard:
    """A draft model that predicts a token from each of a run of mask tokens.

    The masks' rows lie past `draft_end`, so the next round overwrites them.
    """

    def __init__(self, setup: DrafterSetup[PardSettings]) -> None:
        model = load_model(setup)
        self._kernels = setup.shard.kernels
        self._draft = setup.draft
        self._grower = Grower(setup, model.vocabulary)
        self._run = setup.shard.replayable(partial(model.forward, setup.cache, ()))

    def prepare(self, layout: Layout) -> PardTables | None:
        backlog, recent, most = divide_lag(layout, self._draft)
        if backlog:
            self._run(Batch.of_runs(runs_of(backlog, layout, 0), self._kernels.device))
        if not recent:
            return None
        runs = runs_of(recent, layout, 0)
        predicting: list[int] = []
        end = 0
        for work, (_, _, tokens) in zip(layout.drafting, runs, strict=True):
            tokens += [self._draft.settings.mask_token] * (work.chain - 1)
            end += len(tokens)
            predicting += range(end - work.chain, end)
        return PardTables(
            batch=layout.batch_of_runs(runs, most + layout.chain - 1),
            predicting=layout.table(predicting, layout.chain),
            levels=all_levels(layout),
        )

    def propose(self, tables: PardTables, tree: DraftTree) -> None:
        (hidden,) = self._run(tables.batch)
        hidden = self._kernels.take_rows(hidden, tables.predicting)
        self._grower.grow(tree, tables.levels, hidden)
