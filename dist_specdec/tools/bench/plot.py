"""Drawing a benchmark's report. It needs matplotlib, so it is imported only for `--plot`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dist_specdec.tools.bench.display import label, streams
from dist_specdec.tools.bench.pairing import CONFIDENCE
from dist_specdec.tools.bench.report import ALL, PARTS, Row
from dist_specdec.tools.bench.winner import Winner

_DOTS_PER_INCH = 120
_MOST_SHOWN = 2  # times the longest bar: a wider interval is cut off, lest it flatten all bars


def draw(rows: Sequence[Row], winners: Sequence[Winner], target: str, tree: int | None) -> Figure:
    """Bar charts of each arm's speed-up and of the parts of its rounds."""
    rows = [row for row in reversed(rows) if row.category == ALL]
    figure = Figure(figsize=(12, 1.9 + 0.35 * len(rows)), dpi=_DOTS_PER_INCH, layout="constrained")
    name = Path(target).name or target
    figure.suptitle(f"Speculative decoding of {name}", parse_math=False, fontweight="bold")
    speed, cost = figure.subplots(1, 2, sharey=True)
    names = [f"{label(row, rows, tree)}, {streams(row.concurrency)}" for row in rows]
    speed.set_yticks(range(len(rows)), names, parse_math=False)
    _draw_speedups(speed, rows, winners)
    _draw_rounds(cost, rows)
    figure.legend(loc="outside lower center", ncols=3 + len(PARTS), frameon=False)
    return figure


def _draw_speedups(axes: Axes, rows: Sequence[Row], winners: Sequence[Winner]) -> None:
    """Paired speed-ups with their intervals, beside a line for plain decoding."""
    places = range(len(rows))
    ratios = [row.paired.ratio if row.paired else float(row.draft is None) for row in rows]
    bars = axes.barh(places, ratios, color="lightsteelblue")
    fastest = {(winner.arm.draft, winner.arm.chain, winner.concurrency) for winner in winners}
    won = [
        bars[n] for n in places if (rows[n].draft, rows[n].chain, rows[n].concurrency) in fastest
    ]
    for bar in won:
        bar.set_color("gold")
    if won:
        won[0].set_label("fastest")
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="plain decoding")

    ends = list(ratios)
    for place, row in enumerate(rows):
        if row.paired and row.paired.interval:
            ratio, (low, high) = row.paired.ratio, row.paired.interval
            errors = [[ratio - low], [high - ratio]]
            axes.errorbar(ratio, place, xerr=errors, color="black", capsize=3)
            ends[place] = high
    right = 1.05 * min(max(ends), _MOST_SHOWN * max(ratios))
    axes.set(xlim=(0, right), xlabel=f"paired speed-up, with its {CONFIDENCE:.0%} interval")
    figures = [f"{ratios[n]:.2f}x, {rows[n].tokens_per_s:.1f} tokens/s" for n in places]
    margin = axes.secondary_yaxis("right")
    margin.set_yticks(places, figures)
    margin.tick_params(length=0)


def _draw_rounds(axes: Axes, rows: Sequence[Row]) -> None:
    """The parts of a round's time, stacked."""
    for index, part in enumerate(PARTS):
        before = [sum(row.round_ms[earlier] for earlier in PARTS[:index]) for row in rows]
        axes.barh(range(len(rows)), [row.round_ms[part] for row in rows], left=before, label=part)
    axes.set(xlabel="ms a round")
