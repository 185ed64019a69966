"""Showing a benchmark's report as tables and as a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from dist_specdec.tools.bench.report import ALL, PARTS, Row

_ALPHA_SHOWN = 5  # depths whose acceptance rates fit in a column


def print_tables(rows: Sequence[Row], tree: int | None, ceiling: float | None) -> None:
    """Print the speeds, then where a round's time goes. `ceiling` is the memory's GB/s."""
    console = Console(markup=False, emoji=False, highlight=False, width=200)
    speeds = (
        [
            row.category,
            _label(row, rows, tree),
            str(row.concurrency),
            f"{row.tokens_per_s:.1f}",
            f"{row.speedup:.2f}x" if row.speedup else "-",
            f"{1e3 * row.ttft_s:.0f}",
            f"{row.tau:.2f}",
            " ".join(f"{rate:.2f}" for rate in row.alpha[:_ALPHA_SHOWN]),
            f"{row.identical}/{row.requests}",
        ]
        for row in sorted(rows, key=lambda row: row.category == ALL)
    )
    headers = ["category", "arm", "streams", "tokens/s", "speed-up", "TTFT ms", "tau", "alpha"]
    console.print(_table([*headers, "identical"], speeds))
    costs = (
        [
            _label(row, rows, tree),
            str(row.concurrency),
            *(f"{row.round_ms[part]:.2f}" for part in PARTS),
            f"{row.weight_gb_per_s:.1f}" + (f" of {ceiling:.1f}" if ceiling else ""),
        ]
        for row in rows
        if row.category == ALL
    )
    console.print(_table(["arm", "streams", *(f"{p} ms" for p in PARTS), "weights GB/s"], costs))


def _label(row: Row, rows: Sequence[Row], tree: int | None) -> str:
    """An arm's name: its drafter's folder, or whole path where that is ambiguous, and its shape."""
    if row.draft is None:
        return "plain"
    name = Path(row.draft).name
    namesakes = {other.draft for other in rows if other.draft and Path(other.draft).name == name}
    shape = f"{row.chain}, tree {tree}" if tree else row.chain
    return f"{name if name and len(namesakes) == 1 else row.draft} x {shape}"


def _table(headers: Sequence[str], lines: Iterable[Sequence[str]]) -> Table:
    table = Table(*headers, box=box.MARKDOWN)
    for line in lines:
        table.add_row(*line)
    return table


def plot(rows: Sequence[Row], tree: int | None, path: Path) -> None:
    """Save bar charts of each arm's speed and of the parts of its rounds."""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.category == ALL]
    figure = Figure(figsize=(11, 1.4 + 0.35 * len(rows)), layout="constrained")
    speed, cost = figure.subplots(1, 2, sharey=True)
    places = range(len(rows))
    bars = speed.barh(places, [row.tokens_per_s for row in rows], color="slategray")
    speed.bar_label(bars, [f"{row.speedup or 0:.2f}x" for row in rows], padding=3)
    labels = [
        _label(row, rows, tree) + (f", {row.concurrency} streams" if row.concurrency > 1 else "")
        for row in rows
    ]
    speed.set_yticks(places, labels, parse_math=False)
    speed.set(xlabel="tokens/s", xmargin=0.15)
    for index, part in enumerate(PARTS):
        before = [sum(row.round_ms[earlier] for earlier in PARTS[:index]) for row in rows]
        cost.barh(places, [row.round_ms[part] for row in rows], left=before, label=part)
    cost.set(xlabel="ms a round")
    figure.legend(loc="outside upper right", ncols=len(PARTS), frameon=False)
    figure.savefig(path, dpi=120)
