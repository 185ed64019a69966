"""From a round's report to each sequence's `Outcome`, on the host."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from dist_specdec.cache.layout import Layout
from dist_specdec.confidence import CHOICES
from dist_specdec.kernels.best_first import graft, share
from dist_specdec.kernels.tree import NO_PARENT
from dist_specdec.protocol import NO_DRAFT, ROOT, Choices, Drafting, Outcome, Work
from dist_specdec.rank.round import Report
from dist_specdec.rank.selection import quotas
from dist_specdec.rank.verifier import Verifier


def proposed(layout: Layout, report: Report) -> list[Outcome]:
    """The drafts of a step that did not verify. Of a search's, those that are worth their rows."""
    tokens, parents = report.grown.tokens.tolist(), report.grown.parents.tolist()
    kept: Iterator[Sequence[int]]
    if layout.searches:
        kept = iter(_worthwhile(layout, tokens, parents, report.grown.chances.tolist()))
    else:
        kept = (nodes[1:] for nodes in layout.nodes.values() if nodes)
    outcomes = []
    for work in layout.work:
        nodes = [layout.nodes[work.slot][0], *next(kept)] if work.samples else []
        outcome = _outcome(_filled(nodes, tokens), tokens, parents, chosen=[])
        if work.search:
            outcome.drafting = _drafting(layout, work, report, _texts(outcome))
        outcomes.append(outcome)
    return outcomes


def verified(layout: Layout, report: Report, verifier: Verifier | None) -> list[Outcome]:
    """Each sequence's drafts, accepted path first, and the target's token after each."""
    tokens, parents, chosen = report.tokens, report.parents, report.chosen
    roots = [node for node, parent in enumerate(parents) if parent == NO_PARENT]
    trees = (range(*ends) for ends in pairwise([*roots, len(parents)]))
    outcomes = []
    paths: list[list[int]] = []
    counts: dict[int, int] = {}  # of top tokens, by node
    for work in layout.work:
        nodes = _filled(next(trees), tokens) if work.samples else []
        path = nodes[:1]
        rejected: list[int] = []
        for node in nodes[1:]:
            is_accepted = parents[node] == path[-1] and tokens[node] == chosen[path[-1]]
            (path if is_accepted else rejected).append(node)
        outcome = _outcome(path + rejected, tokens, parents, chosen)
        if work.search:
            texts = [tuple(outcome.drafts[:depth]) for depth in range(len(path))]
            outcome.drafting = _drafting(layout, work, report, texts)
        if (count := layout.sequences[work.slot].sampling.logprobs) is not None:
            counts |= dict.fromkeys(path, count)
        outcomes.append(outcome)
        paths.append(path)
    if counts and verifier:
        logprobs = verifier.logprobs(chosen, counts)
        for outcome, path in zip(outcomes, paths, strict=True):
            outcome.logprobs = [logprobs[node] for node in path if node in counts] or None
    if verifier and any(work.scored for work in layout.work):
        scores = iter(verifier.prompt_logprobs(layout))
        for outcome, work in zip(outcomes, layout.work, strict=True):
            outcome.prompt_logprobs = list(islice(scores, len(work.scored)))
    return outcomes


def _worthwhile(
    layout: Layout, tokens: list[int], parents: list[int], chances: list[float]
) -> list[list[int]]:
    """The candidates to verify, for each sequence that samples."""
    sequences = quotas(layout)
    for quota in sequences:
        graft(tokens, parents, chances, quota)
    return share(chances, sequences, layout.step.drafts, layout.step.prices)


def _filled(nodes: Sequence[int], tokens: list[int]) -> list[int]:
    return [node for node in nodes if tokens[node] != NO_DRAFT]


def _outcome(nodes: list[int], tokens: list[int], parents: list[int], chosen: list[int]) -> Outcome:
    """The outcome with these nodes, of which the first is the root."""
    numbers = {node: number for number, node in enumerate(nodes, ROOT)}
    outcome = Outcome([tokens[node] for node in nodes[1:]], [chosen[n] for n in nodes if chosen])
    if any(parents[node] != before for before, node in pairwise(nodes)):
        outcome.parents = [numbers[parents[node]] for node in nodes[1:]]
    return outcome


def _texts(outcome: Outcome) -> list[tuple[int, ...]]:
    """The tokens that lead to the root, which are none, and to each draft."""
    texts: list[tuple[int, ...]] = [()]
    for token, parent in zip(outcome.drafts, outcome.every_parent, strict=True):
        texts.append((*texts[parent - ROOT], token))
    return texts


def _drafting(
    layout: Layout, work: Work, report: Report, texts: Sequence[tuple[int, ...]]
) -> Drafting:
    """What the drafter did for one sequence, with its choices after those `texts` that it read."""
    grown, root = report.grown, layout.nodes[work.slot].start
    drafts = slice(root + 1, root + 1 + work.grown)
    tokens, parents = grown.tokens[drafts].tolist(), grown.parents[drafts].tolist()
    best = [token for token in tokens[:: work.width] if token != NO_DRAFT]  # at each depth
    children = {pair: node for node, pair in enumerate(zip(parents, tokens, strict=True), root + 1)}
    nodes: dict[tuple[int, ...], int] = {}  # by text; -1 if the drafter did not grow it
    choices = {}
    for text in texts:
        node = nodes[text] = children.get((nodes[text[:-1]], text[-1]), -1) if text else root
        if node >= 0 and len(text) < len(best):
            row = grown.choices[node]
            choices[text] = Choices(row[:CHOICES].tolist(), row[CHOICES:].view(np.float32).tolist())
    return Drafting(len(best), best[:-1] if work.width == 1 else [], choices)
