"""The target's half of a round: one pass over new tokens and drafts, and its own token for each."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.layout import Layout
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.sampler import Sampler
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.results import Logprob


class TargetTables(NamedTuple):
    """The target's tables for one round."""

    batch: Batch  # its nodes' tokens are yet to come from the tree
    node_rows: Tensor | None  # [nodes]: their rows in the batch; None if every row is a node
    keeps_logits: bool  # for `Verifier.logprobs`


def target_tables(layout: Layout) -> TargetTables:
    """Lay out prefill chunks, newest tokens and drafts.

    A sequence's rows take the positions from `Work.start` on. That overwrites the KV of any drafts
    that were rejected in its last round, which is how the target's cache is trimmed.
    """
    runs = []
    node_rows: list[int] = []
    end = 0  # of the batch so far
    keeps_logits = False
    for work in layout.work:
        sequence = layout.sequences[work.slot]
        tokens = sequence.tokens[work.start : work.end] + [0] * work.drafts
        runs.append((work.slot, work.start, tokens))
        end += len(tokens)
        node_rows += range(end - len(layout.nodes[work.slot]), end)
        keeps_logits |= work.samples and sequence.sampling.logprobs is not None
    return TargetTables(
        batch=layout.batch_of_runs(runs, layout.nodes_each),
        node_rows=layout.table(node_rows, layout.nodes_each) if len(node_rows) < end else None,
        keeps_logits=keeps_logits,
    )


class Verifier:
    """Runs the target on one rank. It reports tokens; the driver decides what is accepted."""

    def __init__(self, plan: Plan, model: Decoder, cache: KvCache, sampler: Sampler) -> None:
        self._kernels = model.shard.kernels
        self._vocabulary = model.vocabulary
        self._sampler = sampler
        taps = plan.draft.taps if plan.draft else ()
        self._forward = model.shard.replayable(partial(model.forward, cache, taps))
        self._kept_logits: dict[int, Tensor] = {}  # by their rows, a power of two

    def verify(self, tables: TargetTables, tree: DraftTree) -> tuple[Tensor | None, Tensor | None]:
        """The target's token after each node, if there are any, and every row's taps, if any."""
        batch, node_rows, keeps_logits = tables
        has_nodes = len(tree.tokens) > 0
        if has_nodes:
            self._kernels.copy_rows(batch.tokens, tree.tokens, target_rows=node_rows)
        hidden, *taps = self._forward(batch)
        chosen = None
        if has_nodes:
            logits = self._vocabulary.logits(self._kernels.take_rows(hidden, node_rows))
            chosen = self._sampler.sample(logits, tree)
            if keeps_logits:
                self._kernels.copy_rows(self._room_for_logits(len(logits)), logits)
        return chosen, taps[0] if taps else None

    def logprobs(self, chosen: list[int], nodes: range, count: int) -> list[Logprob]:
        """The log-probabilities after these nodes of the last round, which kept its logits."""
        logits = self._room_for_logits(len(chosen))
        return [self._sampler.logprobs(logits[node], chosen[node], count) for node in nodes]

    def _room_for_logits(self, nodes: int) -> Tensor:
        """A buffer that rounds of a similar size share, so that no recording holds its own."""
        rows = 1 << (nodes - 1).bit_length()
        if rows not in self._kept_logits:
            size = rows, len(self._vocabulary.local_ids)
            device = self._kernels.device
            self._kept_logits[rows] = torch.empty(size, dtype=torch.float32, device=device)
        return self._kept_logits[rows]
