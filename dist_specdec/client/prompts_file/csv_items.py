"""Prompts files in CSV and TSV. A row that does not fit the header is refused, never mended."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file.columns import (
    KNOWN_NAMES,
    PROMPT_NAMES,
    Columns,
    listed,
    plain_name,
)
from dist_specdec.client.prompts_file.csv_header import SEPARATORS, Row, top_rows
from dist_specdec.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

_NO_SEPARATOR = "\0"  # for a table of one column: `read_text` lets no text hold it
_LONGEST_HEADING = 2  # words
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")  # with the Chinese and Japanese forms


def below_header(
    path: Path, text: str, header: Row, column: str | None
) -> Iterator[tuple[int, Any]]:
    """The item of each row below the header, with the line that it starts on."""
    if text.lstrip().startswith("```"):  # the closing fence would be a prompt
        raise ConfigError(f"{path}: the table is in a Markdown code block; remove the ``` lines")
    headings = [cell.strip() for cell in header.cells]
    columns = Columns.of_file(path, headings, column)
    if header.line > 1:
        log.info("%s: line %d is the header; what is above it is not used", path, header.line)
    # With one column, commas and semicolons are text: a sheet quotes only its own separator.
    separator = header.separator if len(headings) > 1 else _NO_SEPARATOR
    names = [plain_name(heading) for heading in headings]
    for line, cells in _rows(text, header.next_line, separator, _is_spaced(text, header)):
        if isinstance(cells, RequestError):
            yield line, cells
            continue
        try:
            if not _repeats_header(cells, names):
                _check_width(cells, headings, separator)
                yield line, columns.item(dict(zip(headings, cells, strict=False)))
        except RequestError as error:
            yield line, error


def without_header(path: Path, text: str, column: str | None) -> Iterator[tuple[int, Any]]:
    """The prompts of a table in which no header was found, if it is plainly one column of them."""
    by_separator = top_rows(text)
    rows = max(by_separator, key=_share_of_wide_rows)
    if not rows:
        return
    is_one_column = _share_of_wide_rows(rows) <= 0.5
    named = [row for each in by_separator for row in each if _may_be_header(row)]
    if column or named or not is_one_column or any(_is_heading(row.text) for row in rows[:2]):
        likeliest = max(rows[:2] if is_one_column else rows, key=lambda row: len(row.names))
        shown = named[0] if named else likeliest
        wanted = f"is named {column!r}" if column else "clearly holds the prompts"
        raise ConfigError(
            f"{path}: no column {wanted}. By line {shown.line}, the columns are "
            f"{listed(shown.cells)}; name one with --prompt-column. If that line is no header, "
            "add one with the heading 'prompt', or name the file .txt if each line is a prompt. "
            "State an unusual separator in a first line such as sep=|"
        )
    log.warning("%s has no header, so every row is a prompt, the first included", path)
    for line, cells in _rows(text, rows[0].line, _NO_SEPARATOR, spaced=False):
        yield line, cells if isinstance(cells, RequestError) else cells[0]


def _rows(
    text: str, first_line: int, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | RequestError]]:
    """The rows that are not empty. A stray quote ends them, since the rest cannot be trusted."""
    lines = islice(io.StringIO(text), first_line - 1, None)
    unmarked = (line.removeprefix("\ufeff") for line in lines)  # `cat` keeps each file's mark
    reader = csv.reader(unmarked, delimiter=separator, skipinitialspace=spaced, strict=True)
    filler = SEPARATORS if separator == _NO_SEPARATOR else ""
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip(filler).strip() for cell in cells):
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
    if not header.is_spaced or header.separator == " ":
        return False
    below = text.split("\n", header.next_line - 1)[-1]
    outside_quotes = re.sub(r'"[^"]*"', '"', below)
    followers = set(re.findall(f"(?<={re.escape(header.separator)}).", outside_quotes))
    return followers - {'"', header.separator} == {" "}


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Whether a row is the header again, as in joined files. Another header is refused."""
    own = [plain_name(cell) for cell in cells]
    if own == names and len(names) > 1:
        return True
    known = KNOWN_NAMES.intersection(own)
    prompts = [cell for cell, name in zip(own, names, strict=False) if name in PROMPT_NAMES]
    if "prompt" in prompts or (len(known) > 1 and known & set(PROMPT_NAMES)):
        raise RequestError(f"this row looks like a second header ({listed(cells)}); keep only one")
    return False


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
    return sum(map(_is_wide, rows)) / max(len(rows), 1)


def _is_wide(row: Row) -> bool:
    """Whether a row has several cells, and not just the commas of prose and of 1,000."""
    between_cells = re.escape(row.separator) + r"(?! |(?<=\d,)\d{3}\b)"
    return len(row.cells) > 1 and bool(re.search(between_cells, row.text))


def _may_be_header(row: Row) -> bool:
    return not row.is_spaced and not set(row.names).isdisjoint(PROMPT_NAMES)


def _is_heading(line: str) -> bool:
    """Whether a line could as well be a column's heading as a prompt."""
    text = line.strip('" ')
    return len(text.split()) <= _LONGEST_HEADING and not text.endswith(_SENTENCE_ENDS)
