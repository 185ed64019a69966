"""Prompts files in CSV and TSV. A row that does not fit the header is refused, never mended."""

import csv
import io
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file.columns import Columns, listed, plain_name
from dist_specdec.client.prompts_file.csv_header import NO_SEPARATOR, Row, top_rows
from dist_specdec.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

_LONGEST_HEADING = 3  # words
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")  # with the Chinese and Japanese forms


def below_header(
    path: Path, text: str, header: Row, column: str | None
) -> Iterator[tuple[int, Any]]:
    """The item of each row below the header, with the line that it starts on."""
    headings = [cell.strip() for cell in header.cells]
    columns = Columns.of_file(path, headings, column)
    if header.line > 1 or len(headings) == 1:
        log.info("%s: line %d is the header, and the prompts are below it", path, header.line)
    # With one column, commas and semicolons are text: a sheet quotes only its own separator.
    separator = header.separator if len(headings) > 1 else NO_SEPARATOR
    for line, cells in _rows(text, header.next_line, separator, _is_spaced(text, header)):
        if isinstance(cells, RequestError):
            yield line, cells
        elif not _repeats(cells, headings):
            try:
                _check_width(cells, headings, separator)
                yield line, columns.item(dict(zip(headings, cells, strict=False)))
            except RequestError as error:
                yield line, error


def without_header(path: Path, text: str, column: str | None) -> Iterator[tuple[int, Any]]:
    """The prompts of a table in which no header was found, if it is plainly one column of them."""
    rows = max(top_rows(text), key=_share_of_wide_rows)
    if not rows:
        return
    is_one_column = _share_of_wide_rows(rows) <= 0.5
    opening = text.split("\n", rows[:2][-1].line)
    if column or not is_one_column or any(_is_heading(opening[row.line - 1]) for row in rows[:2]):
        widest = max(rows, key=lambda row: len(row.names)) if not is_one_column else rows[0]
        wanted = f"is named {column!r}" if column else "clearly holds the prompts"
        raise ConfigError(
            f"{path}: no column {wanted}. By line {widest.line}, the columns are "
            f"{listed(widest.cells)}; name one with --prompt-column. If that line is no header, "
            "add one with the heading 'prompt'"
        )
    log.warning("%s has no header, so every row is a prompt, the first included", path)
    for line, cells in _rows(text, rows[0].line, NO_SEPARATOR, spaced=False):
        yield line, cells if isinstance(cells, RequestError) else cells[0]


def _rows(
    text: str, first_line: int, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | RequestError]]:
    """The rows that are not empty. A stray quote ends them, since the rest cannot be trusted."""
    lines = islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        problem = (
            "a cell opens a quote, but does not end with the closing one; "
            "put the whole cell in quotes, and double each quote inside it"
        )
        yield line, RequestError(problem)


def _is_spaced(text: str, header: Row) -> bool:
    """Whether a space follows each separator, as people type it. If not, a cell keeps its own."""
    if header.separator == " ":
        return False
    lines = islice(io.StringIO(text), header.line - 1, None)
    rows = (cells for cells in csv.reader(lines, delimiter=header.separator) if len(cells) > 1)
    return all(cells[1].startswith(" ") for cells in islice(rows, 2))


def _repeats(cells: list[str], headings: list[str]) -> bool:
    """Whether a row is the header again, as in files that were joined with `cat`."""
    pairs = zip(cells, headings, strict=False)
    return len(cells) == len(headings) > 1 and all(
        plain_name(cell) == plain_name(heading) for cell, heading in pairs
    )


def _check_width(cells: list[str], headings: list[str], separator: str) -> None:
    """Refuse a ragged row: an unquoted separator or line break may have cut its prompt short."""
    named = max(number for number, heading in enumerate(headings, 1) if heading)
    if not named <= len(cells) <= len(headings):
        problem = f"the header has {len(headings)} cells, but this row has {len(cells)}"
    elif any(cell.strip() for cell in cells[named:]):
        problem = "this row has text to the right of the last heading"
    else:
        return
    raise RequestError(f"{problem}; a cell with {separator!r} or a line break needs quotes")


def _share_of_wide_rows(rows: list[Row]) -> float:
    return sum(len(row.cells) > 1 for row in rows) / max(len(rows), 1)


def _is_heading(line: str) -> bool:
    """Whether a line could as well be a column's heading as a prompt."""
    text = line.strip('" ')
    return len(text.split()) <= _LONGEST_HEADING and not text.endswith(_SENTENCE_ENDS)
