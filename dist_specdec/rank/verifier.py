"""The target's half of a round: one pass over new tokens and drafts, and its own token for each."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.layout import Layout
from dist_specdec.config.plan import FINAL, SAMPLED_AT_ONCE, Plan
from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.sampler import Sampler, turns
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.results import Logprob

# A pass that leaves rows out is not recorded. With more than these to spare, a CPU's never was.
_FEW_ROWS = 64


class TargetTables(NamedTuple):
    """The target's tables for one round."""

    batch: Batch  # its nodes' tokens, and any paths, are yet to come from the tree
    nodes: Tensor  # [nodes]: 0, 1, and so on
    node_rows: Tensor | None  # [nodes]: their rows in the batch; None if every row is a node
    wants_logprobs: bool
    scores_prompts: bool = False
    # Each sequence's nodes, or else its last row. Set if many others are there only for their KV.
    last_rows: Tensor | None = None


class _Query(NamedTuple):
    """What to report of one row's log-probabilities."""

    row: int
    token: int
    top: int  # the number of likeliest tokens


def target_tables(layout: Layout) -> TargetTables:
    """Lay out prefill chunks, newest tokens and drafts.

    A sequence's rows take the positions from `Work.start` on. That overwrites the KV of any drafts
    that were rejected in its last round, which is how the target's cache is trimmed.
    """
    runs = []
    node_rows: list[int] = []
    last_rows: list[int] = []
    end = 0  # of the batch so far
    for work in layout.work:
        sequence = layout.sequences[work.slot]
        tokens = sequence.tokens[work.start : work.end] + [0] * work.drafts
        runs.append((work.slot, work.start, tokens))
        end += len(tokens)
        node_rows += range(end - len(layout.nodes[work.slot]), end)
        last_rows += range(end - min(max(len(layout.nodes[work.slot]), 1), len(tokens)), end)
    batch = layout.batch_of_runs(runs, layout.nodes_each)
    scores_prompts = any(work.scored for work in layout.work)
    spares_rows = end - len(last_rows) > _FEW_ROWS and not scores_prompts
    return TargetTables(
        batch=batch.branching() if layout.branches else batch,
        nodes=upload(range(layout.last_node + 1), batch.data.device),
        node_rows=layout.table(node_rows, layout.nodes_each) if len(node_rows) < end else None,
        wants_logprobs=_wants_logprobs(layout),
        scores_prompts=scores_prompts,
        last_rows=upload(last_rows, batch.data.device) if spares_rows else None,
    )


def blank_target_tables(layout: Layout, nodes: int) -> TargetTables:
    """Room for a pass over so many nodes and nothing else, which a search is yet to select."""
    batch = Batch(torch.zeros(BRANCHING_FIELDS, nodes, dtype=torch.int32))
    return TargetTables(
        batch, torch.arange(nodes, dtype=torch.int32), None, _wants_logprobs(layout)
    )


def _wants_logprobs(layout: Layout) -> bool:
    samplings = (layout.sequences[work.slot].sampling for work in layout.work if work.samples)
    return any(sampling.logprobs is not None for sampling in samplings)


def _prompt_queries(layout: Layout) -> list[_Query]:
    """A query for each scored row of the pass that `target_tables` lays out."""
    queries = []
    first_row = 0
    for work in layout.work:
        sequence = layout.sequences[work.slot]
        count = sequence.sampling.prompt_logprobs
        for position in work.scored:
            row = first_row + position - work.start
            queries.append(_Query(row, sequence.tokens[position + 1], count))
        first_row += work.rows
    return queries


def _stops_prompts_early(plan: Plan, device: torch.device) -> bool:
    """Whether a prompt's rows skip the target's last layers, where those keep no KV.

    A GPU would have to give up the graphs of its prefill for that.
    """
    shape, draft = plan.target.shape, plan.draft
    if device.type != "cpu" or shape.caching_layers == len(shape.layers):
        return False
    return not (draft and draft.taps) or (draft.newest_tap_only and draft.taps == (FINAL,))


class Verifier:
    """Runs the target on one rank. It reports tokens; the driver decides what is accepted."""

    def __init__(self, plan: Plan, model: Decoder, cache: KvCache, sampler: Sampler) -> None:
        self._kernels = model.shard.kernels
        self._vocabulary = model.vocabulary
        self._sampler = sampler
        taps = plan.draft.taps if plan.draft else ()
        self._forward = model.shard.replayable(partial(model.forward, cache, taps))
        self._model = model
        self._has_taps = bool(taps)
        self._stops_prompts_early = _stops_prompts_early(plan, self._kernels.device)
        self._most_nodes = plan.most_nodes
        self._cache = cache
        self._width = plan.target.shape.hidden
        self._states_to_score: Tensor | None = None  # from `verify`, for `prompt_logprobs`

    def verify(self, tables: TargetTables, tree: DraftTree) -> tuple[Tensor | None, Tensor | None]:
        """The target's token after each node, if there are any, and every row's taps, if any."""
        has_nodes = len(tables.nodes) > 0
        if tables.batch.branches:
            self._kernels.search.place_nodes(tables.batch, tree, None, tables.node_rows, 0)
        elif has_nodes:
            self._kernels.copy_rows(tables.batch.tokens, tree.tokens, target_rows=tables.node_rows)
        hidden, *taps = self._run(tables)
        if tables.scores_prompts:  # a step with a prefill is never recorded whole
            self._states_to_score = hidden
        chosen = self._choose(hidden, tables, tree) if has_nodes else None
        return chosen, taps[0] if taps else None

    def keep_paths(self, batch: Batch, paths: Tensor) -> None:
        """Move the accepted paths' KV to where chains would have left it."""
        for first_layer, layers in self._cache.groups:
            kernels = self._kernels.latent if first_layer.is_latent else self._kernels
            kernels.keep_paths(first_layer, layers, batch, paths)

    def logprobs(self, chosen: list[int], counts: dict[int, int]) -> dict[int, Logprob]:
        """By node, the last round's log-probabilities, with each node's count of top tokens."""
        queries = [_Query(node, chosen[node], count) for node, count in counts.items()]
        if len(chosen) > SAMPLED_AT_ONCE:
            found = self._from_states(self._kept_states, queries)
        else:
            found = self._from_logits(self._rows_of(self._kept_logits, queries), queries)
        return dict(zip(counts, found, strict=True))

    def prompt_logprobs(self, layout: Layout) -> list[Logprob]:
        """The log-probabilities for every `Work.scored` row of the last pass, end to end."""
        states = self._states_to_score
        assert states is not None
        self._states_to_score = None
        return self._from_states(states, _prompt_queries(layout))

    def _run(self, tables: TargetTables) -> tuple[Tensor, ...]:
        """The target's pass, as `Decoder.forward` gives it. Unread rows may be zeros."""
        if tables.last_rows is None or not self._stops_prompts_early:
            return self._forward(tables.batch)
        states = self._model.forward_for(self._cache, tables.batch, tables.last_rows)
        hidden = states.new_zeros(len(tables.batch), self._width)
        self._kernels.copy_rows(hidden, states, target_rows=tables.last_rows)
        return (hidden, hidden) if self._has_taps else (hidden,)

    def _from_states(self, states: Tensor, queries: list[_Query]) -> list[Logprob]:
        """Run the head on the queries' states in turns, so that only one turn's logits exist."""
        found = []
        for turn in turns(len(queries)):
            logits = self._vocabulary.logits(self._rows_of(states, queries[turn]))
            found += self._from_logits(logits, queries[turn])
            del logits  # before the next turn's are made
        return found

    def _from_logits(self, logits: Tensor, queries: list[_Query]) -> list[Logprob]:
        _, tokens, counts = zip(*queries, strict=True)
        return self._sampler.logprobs(logits, tokens, counts)

    def _rows_of(self, x: Tensor, queries: list[_Query]) -> Tensor:
        return self._kernels.take_rows(x, upload([query.row for query in queries], x.device))

    def _choose(self, hidden: Tensor, tables: TargetTables, tree: DraftTree) -> Tensor:
        """Sample after every node. `logprobs` gets the logits if few, and else what gives them."""
        states = self._kernels.take_rows(hidden, tables.node_rows)
        if len(states) <= SAMPLED_AT_ONCE:
            logits = self._vocabulary.logits(states)
            if tables.wants_logprobs:
                self._kernels.copy_rows(self._kept_logits, logits)
            return self._sampler.sample(logits, tree, tables.nodes)
        if tables.wants_logprobs:
            self._kernels.copy_rows(self._kept_states, states)
        chosen = self._kernels.empty_like(tree.tokens, len(states))
        for turn in turns(len(states)):
            logits = self._vocabulary.logits(states[turn])
            tokens = self._sampler.sample(logits, tree, tables.nodes[turn])
            self._kernels.copy_rows(chosen[turn], tokens)
            del logits  # before the next turn's are made
        return chosen

    # These two are made at their first use, and all recordings share them.

    @cached_property
    def _kept_logits(self) -> Tensor:
        return self._buffer(SAMPLED_AT_ONCE, len(self._vocabulary.local_ids))

    @cached_property
    def _kept_states(self) -> Tensor:
        return self._buffer(self._most_nodes, self._width)

    def _buffer(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self._kernels.device)
