"""Dividing the rows that a drafter must catch up on: a few within the round, the rest before it."""

from collections.abc import Sequence
from typing import NamedTuple

from dist_specdec.cache.layout import Layout, Span
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Draft

# A drafter that keeps its drafts' rows lacks at most the last draft and the target's own token.
_ROWS_IF_DRAFTS_ARE_KEPT = 2


class Lag(NamedTuple):
    """The committed rows that a drafter has yet to read."""

    backlog: list[Span]  # of a prompt, or from a rest. A pass of their own reads them first
    recent: list[Span]  # one for each of `Layout.drafting`, from whose last row its chain starts
    most: int  # the most rows that one of `recent` may have


def divide_lag(layout: Layout, draft: Draft) -> Lag:
    """The round takes what one round may have committed. Of more, it takes only the last row."""
    most = 1 + MAX_CHAIN
    if layout.padding:
        keeps_drafts = draft.keeps_drafts and layout.width == 1
        most = _ROWS_IF_DRAFTS_ARE_KEPT if keeps_drafts else 1 + layout.depth
    backlog = []
    recent = {}
    for work in layout.work:
        rows = range(work.draft_start, work.draft_end)
        if work.chain:
            first = 0 if len(rows) <= most else len(rows) - 1
            recent[work.slot] = Span(work.slot, rows[first:])
            rows = rows[:first]
        if rows:
            backlog.append(Span(work.slot, rows))
    return Lag(backlog, [recent[work.slot] for work in layout.drafting], most)


def runs_of(
    spans: Sequence[Span], layout: Layout, lookahead: int
) -> list[tuple[int, int, list[int]]]:
    """The spans with the committed tokens that their rows read, for `Batch.of_runs`."""
    runs = []
    for slot, rows in spans:
        tokens = layout.sequences[slot].tokens[rows.start + lookahead : rows.stop + lookahead]
        runs.append((slot, rows.start, tokens))
    return runs
