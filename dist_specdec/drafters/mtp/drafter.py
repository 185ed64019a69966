"""Multi-token prediction: modules from the target's own checkpoint, in one of two forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_specdec.cache.layout import Layout, Span
from dist_specdec.cache.levels import Level, level_at
from dist_specdec.cache.slots import Sequences, SequenceState
from dist_specdec.config.plan import Draft
from dist_specdec.drafters.common.chain import ChainDrafter
from dist_specdec.drafters.common.growth import Grower
from dist_specdec.drafters.interface import Drafter, DrafterSetup
from dist_specdec.drafters.mtp.config import MtpSettings
from dist_specdec.drafters.mtp.shift import History, Runs, shift_runs
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.registry import FAMILIES
from dist_specdec.protocol import Work


def load_mtp(setup: DrafterSetup[MtpSettings]) -> Drafter:
    """The drafter for the form that the settings call for."""
    return PerDepth(setup) if setup.draft.settings.depths > 1 else Repeated(setup)


class _Module:
    """One MTP module: it mixes a token with a state, and runs layers of the target's kind."""

    def __init__(
        self, shard: Shard, draft: Draft[MtpSettings], index: int, vocabulary: Vocabulary
    ) -> None:
        shape = draft.checkpoint.shape
        name = f"modules.{index}"
        size = draft.settings.layers
        self._concat = shard.kernels.concat
        self._embed = vocabulary.embed
        self._token_norm, self._state_norm, self._norm = (
            RmsNorm(shard, f"{name}.{norm}", shape.eps) for norm in ("enorm", "hnorm", "norm")
        )
        self._mix = Linear(shard, f"{name}.eh_proj")
        layer = FAMILIES[shape.architecture].model_class().layer
        self._layers = [
            (layer(shard, shape, number), Rotary(shard, shape.layers[number].rope))
            for number in range(index * size, (index + 1) * size)
        ]

    def __call__(self, cache: Sequence[PagedKv], batch: Batch, state: Tensor) -> tuple[Tensor, ...]:
        """The output head's input, which is also the state that is carried on."""
        token = self._token_norm(self._embed(batch.tokens))
        x = self._mix(self._concat([token, self._state_norm(state)]))
        for (layer, rotary), kv in zip(self._layers, cache, strict=True):
            x = layer(x, rotary(batch), kv, batch)
        return (self._norm(x),) * 2


class Repeated(ChainDrafter):
    """MTP with one module and one cache, run again for each draft like an EAGLE head."""

    def __init__(self, setup: DrafterSetup[MtpSettings]) -> None:
        shard, draft, cache = setup.shard, setup.draft, setup.cache
        vocabulary = Vocabulary(shard, draft.checkpoint.shape)
        run = partial(_Module(shard, draft, 0, vocabulary), cache.layers)
        super().__init__(setup, vocabulary, run)


@dataclass
class _Past:
    """A sequence's part of a `History`, and what became of the drafts that its last rows read."""

    owner: SequenceState
    fields: Sequence[Tensor]
    count: int = 0
    chain: int = 0
    passes: int = 0  # of the target, since that chain

    def accepted(self, work: Work) -> int:
        """How many drafts of the last chain are known to have been accepted.

        That shows only if theirs is the one round that has been committed since.
        """
        return min(self.chain, work.draft_end - work.draft_start - 1) if self.passes == 1 else 0


class _Prepared(NamedTuple):
    """What `PerDepth.propose` needs. Its rows depend on the host, so no round is recorded whole."""

    runs: Runs
    known: Tensor  # [sequences x depths]: the committed token that each last row reads, or 0
    levels: tuple[Level, ...]


class PerDepth:
    """MTP with a module and a cache for each depth of the chain.

    At depth d, from 0, row t reads token t + 1 + d and the state that depth d - 1 gave at t. So the
    last d rows of that depth's cache read drafts, or a filler where there were none. Every depth
    runs whatever the chain, because its cache may have no gap.
    """

    def __init__(self, setup: DrafterSetup[MtpSettings]) -> None:
        shard, draft, cache = setup.shard, setup.draft, setup.cache
        settings = draft.settings
        shard.forbid_replay_of_rounds()
        self._device = shard.kernels.device
        self._vocabulary = Vocabulary(shard, draft.checkpoint.shape)
        self._grower = Grower(setup, self._vocabulary)
        modules = [_Module(shard, draft, n, self._vocabulary) for n in range(settings.modules)]
        size = settings.layers
        self._passes = [
            shard.replayable(partial(modules[d % len(modules)], cache.layers[d * size :][:size]))
            for d in range(settings.depths)
        ]
        self._rewrites = draft.rewrites
        self._taps = setup.taps
        self._pasts: dict[int, _Past] = {}
        self._blank = (  # an empty history: each row's token, position and slot, and its tap
            torch.zeros(settings.depths, 3, dtype=torch.int32, device=self._device),
            torch.zeros(settings.depths, draft.checkpoint.shape.hidden, device=self._device),
        )

    def prepare(self, layout: Layout) -> _Prepared | None:
        sequences, depths = layout.sequences, len(self._passes)
        resting = [w for w in layout.work if w.draft_end > w.draft_start and not w.chain]
        prepared = None
        if active := layout.drafting + resting:
            known = (sequences[w.slot].tokens[w.draft_end : w.draft_end + depths] for w in active)
            prepared = _Prepared(
                runs=self._rows_to_run(active, sequences),
                known=layout.table(
                    [t for ids in known for t in ids + [0] * (depths - len(ids))], depths
                ),
                levels=tuple(level_at(layout, depth) for depth in range(layout.chain)),
            )
        for work in layout.work:
            if layout.verifies and (past := self._pasts.get(work.slot)):
                past.passes += 1
        return prepared

    def propose(self, tables: _Prepared, tree: DraftTree) -> None:
        runs, levels = tables.runs, tables.levels
        known = tables.known.view(-1, len(self._passes))
        row_fields, state = runs.fields
        batch = Batch(row_fields.T.contiguous())
        last_rows = upload(runs.sizes.cumsum() - 1, self._device)
        for depth, run in enumerate(self._passes):
            batch.tokens.copy_(batch.tokens.roll(-1))
            batch.tokens[last_rows] = known[:, depth]
            if 0 < depth <= len(levels):
                drafted = levels[depth - 1].nodes + 1  # a chain's nodes follow each other
                batch.tokens[last_rows[: len(drafted)]] = tree.tokens[drafted]
            state = run(batch, state)[0]
            if depth < len(levels):
                hidden = state[last_rows[: len(levels[depth].nodes)]]
                self._grower.grow(tree, levels[depth], hidden)

    def _rows_to_run(self, work: Sequence[Work], sequences: Sequences) -> Runs:
        """Each sequence's rows to rewrite and then its new ones: their batch fields, and taps.

        The new rows get a blank tail, a row for each that must be rewritten, which `shift_runs`
        exchanges for rows of the history. A new sequence has no history, and so never writes the
        pages that it took from the prefix cache.
        """
        pasts, new_rows, taps, tails = [], [], [], []
        for item in work:
            sequence = sequences[item.slot]
            past = self._pasts.get(item.slot)
            if past is None or past.owner is not sequence:
                past = _Past(sequence, self._blank)
            tail = min(past.count, max(0, self._rewrites - past.accepted(item)))
            tokens = sequence.tokens[item.draft_start : item.draft_end] + [0] * tail
            unread = Span(item.slot, range(item.draft_start, item.draft_end))
            pasts.append(past)
            new_rows.append((item.slot, item.draft_start, tokens))
            taps += [self._taps.take([unread]), self._blank[1][:tail]]
            tails.append(tail)

        sizes = np.array([len(tokens) for _, _, tokens in new_rows])
        runs = Runs(
            fields=(Batch.of_runs(new_rows, self._device).data.T, torch.cat(taps)),
            sizes=sizes,
            last=sizes - 1 - tails,
            first_positions=np.array([item.draft_start for item in work]),
        )
        history = History(
            fields=[torch.stack(field) for field in zip(*(p.fields for p in pasts), strict=True)],
            counts=np.array([past.count for past in pasts]),
        )
        runs, history = shift_runs(runs, history)

        for index, item in enumerate(work):
            kept = [field[index].clone() for field in history.fields]  # a view would pin the pass
            count = int(history.counts[index])
            self._pasts[item.slot] = _Past(sequences[item.slot], kept, count, item.chain)
        return runs
