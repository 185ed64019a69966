"""Filling in a round's tree from a drafter's logits, whether it is a chain or a search."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_specdec.cache.levels import ChainLevel, Level, SearchLevel
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.sampler import turns
from dist_specdec.layers.vocabulary import Vocabulary


class Grower:
    """Does a drafter's work on the tree, so that the drafter need not know the tree's shape.

    One that runs a pass for each depth does this, with the tables of `cache/levels.py`:

        for level, batch in ...:
            if not grower.goes_on(tree, level):
                break
            grower.feed(batch, tree, level)
            hidden, state = run(batch, grower.inherit(state, tree, level))
            grower.grow(tree, level, hidden)
    """

    def __init__(self, setup: DrafterSetup, vocabulary: Vocabulary) -> None:
        self._kernels = setup.shard.kernels
        self._lookahead = setup.draft.lookahead
        self._vocabulary = vocabulary
        self._sampler = setup.sampler(vocabulary)

    def goes_on(self, tree: DraftTree, level: Level) -> bool:
        """Whether a level is worth its pass. Only a round that is not recorded ever stops."""
        if not (isinstance(level, SearchLevel) and level.toll and tree.candidates):
            return True
        return level.toll.pays(tree.candidates.chances.view(torch.float32).tolist())

    def feed(self, batch: Batch, tree: DraftTree, level: Level) -> None:
        """Make a batch's rows read the level's nodes."""
        if batch.branches:
            self._kernels.search.place_nodes(batch, tree, level.nodes, None, self._lookahead)
        else:
            self._kernels.copy_rows(batch.tokens, tree.tokens, source_rows=level.nodes)

    def inherit(self, state: Tensor, tree: DraftTree, level: Level) -> Tensor:
        """For each of a level's nodes, its parent's row of `state`, from the level before."""
        if isinstance(level, ChainLevel) or level.parent_rows is None:
            return state[: len(level.nodes)]  # the chains that go on come first
        kernels = self._kernels
        assert tree.level_rows is not None
        parents = kernels.take_rows(tree.parents, level.nodes)
        kernels.copy_rows(level.parent_rows, tree.level_rows, source_rows=parents)
        return kernels.take_rows(state, level.parent_rows)

    def grow(self, tree: DraftTree, level: Level, hidden: Tensor) -> None:
        """Fill in the children of a level's nodes, from the input of the drafter's output head."""
        self.grow_from(tree, level, lambda rows: self._vocabulary.logits(hidden[rows]))

    def grow_from(self, tree: DraftTree, level: Level, logits: Callable[[slice], Tensor]) -> None:
        """The same, from what gives the logits of some of the level's rows."""
        kernels = self._kernels
        if isinstance(level, ChainLevel):
            for rows in turns(len(level.nodes)):
                tokens = self._sampler.sample(logits(rows), tree, level.nodes[rows])
                kernels.copy_rows(tree.tokens, tokens, target_rows=level.children[rows])
            return
        assert tree.candidates
        choices = tree.candidates.choices
        for rows in turns(len(level.nodes)):
            best = self._sampler.best(logits(rows), tree, level.nodes[rows])
            kernels.copy_rows(choices, best, target_rows=level.nodes[rows])
        if level.copies is not None:
            kernels.copy_rows(choices, choices, *level.copies)
        for forks in level.forks:
            kernels.search.extend(tree, tree.candidates, forks)
