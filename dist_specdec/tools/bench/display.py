"""Printing a benchmark's report: its tables, and its winners with their configs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from rich import box
from rich.console import Console
from rich.table import Table

from dist_specdec.tools.bench.pairing import CONFIDENCE, Comparison
from dist_specdec.tools.bench.report import ALL, PARTS, Row
from dist_specdec.tools.bench.sweep import PLAIN, Arm
from dist_specdec.tools.bench.winner import Winner

_ALPHA_SHOWN = 5  # depths whose acceptance rates fit in a column
_WIDTH = 1000  # a table is never wrapped, and takes only the columns that it needs


def print_tables(rows: Sequence[Row], tree: int | None, ceiling: float | None) -> None:
    """Print the speeds, then where a round's time goes. `ceiling` is the memory's GB/s."""
    console = Console(markup=False, emoji=False, highlight=False, width=_WIDTH)
    speeds = (
        {
            "category": row.category,
            "arm": label(row, rows, tree),
            "streams": str(row.concurrency),
            "tokens/s": f"{row.tokens_per_s:.1f}",
            "quartiles": "{:.1f}-{:.1f}".format(*row.quartiles) if row.quartiles else "-",
            "speed-up": f"{row.speedup:.2f}x" if row.speedup else "-",
            f"paired ({CONFIDENCE:.0%})": _ratio(row.paired) if row.paired else "-",
            "against plain": row.paired.verdict if row.paired else "-",
            "TTFT ms": f"{1e3 * row.ttft_s:.0f}",
            "tau": f"{row.tau:.2f}",
            "alpha": " ".join(f"{rate:.2f}" for rate in row.alpha[:_ALPHA_SHOWN]),
            "identical": f"{row.identical}/{row.requests}",
        }
        for row in sorted(rows, key=lambda row: row.category == ALL)
    )
    console.print(_table(speeds))
    costs = (
        {
            "arm": label(row, rows, tree),
            "streams": str(row.concurrency),
            **{f"{part} ms": f"{row.round_ms[part]:.2f}" for part in PARTS},
            "weights GB/s": f"{row.weight_gb_per_s:.1f}"
            + (f" of {ceiling:.1f}" if ceiling else ""),
        }
        for row in rows
        if row.category == ALL
    )
    console.print(_table(costs))


def print_winners(winners: Sequence[Winner], rows: Sequence[Row], tree: int | None) -> None:
    """Print each winner as a config file, whose comments say how sure its lead is."""
    for winner in winners:
        for sentence in _verdict(winner, rows, tree):
            print("#", *sentence.splitlines())  # a folder's name may hold a line break
        print(yaml.safe_dump(winner.config, sort_keys=False, allow_unicode=True))


def _verdict(winner: Winner, rows: Sequence[Row], tree: int | None) -> list[str]:
    """Two sentences: which arm won, and which of the others it is not clearly ahead of."""
    headline = f"Fastest with {streams(winner.concurrency)}: {label(winner.arm, rows, tree)}"
    if PLAIN in winner.leads:
        headline += f", at {_ratio(winner.leads[PLAIN])} the speed of plain decoding"
    unclear = [arm for arm, lead in winner.leads.items() if lead.verdict != "faster"]
    if any(lead.verdict == "unknown" for lead in winner.leads.values()):
        doubt = "One sample cannot tell its lead from noise. Raise --repeats or --num-prompts."
    elif unclear:
        names = "; ".join(label(arm, rows, tree) for arm in unclear)
        doubt = f"Its lead is within noise over: {names}."
    else:
        doubt = "Its lead over every other arm is beyond noise."
    return [f"{headline}.", doubt]


def streams(count: int) -> str:
    """A concurrency in words."""
    return "1 stream" if count == 1 else f"{count} streams"


def label(arm: Arm | Row, rows: Sequence[Row], tree: int | None) -> str:
    """An arm's name: its drafter's folder, or whole path where that is ambiguous, and its shape."""
    if arm.draft is None:
        return "plain"
    name = Path(arm.draft).name
    namesakes = {other.draft for other in rows if other.draft and Path(other.draft).name == name}
    shape = f"{arm.chain}, tree {tree}" if tree else arm.chain
    return f"{name if name and len(namesakes) == 1 else arm.draft} x {shape}"


def _ratio(comparison: Comparison) -> str:
    """A ratio, with its interval if it has one."""
    bounds = " ({:.2f}-{:.2f})".format(*comparison.interval) if comparison.interval else ""
    return f"{comparison.ratio:.2f}x{bounds}"


def _table(lines: Iterable[dict[str, str]]) -> Table:
    """A table of lines that each have their cells by heading."""
    first, *others = lines
    table = Table(*first, box=box.MARKDOWN)
    for line in first, *others:
        table.add_row(*line.values())
    return table
