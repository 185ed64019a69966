"""Finding the header row of a CSV or TSV file, which also tells the separator.

`csv.Sniffer` goes by how often characters occur, and prose misleads it. The right separator is the
one that leaves a heading such as `prompt` in a cell of its own.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from dist_specdec.client.prompts_file.columns import (
    KNOWN_NAMES,
    PLURAL_NAMES,
    PROMPT_NAMES,
    plain_name,
)

SEPARATORS = ",;\t"

_SEPARATOR_LINE = re.compile(r'"?sep=(?P<separator>[^"\n])"?[,;\t]*\n', re.IGNORECASE)  # Excel's
_MOST_WORDS = 3  # in a heading, where only the headings show that a file is a table
_TOP_ROWS = 30  # the header is among this many rows that are not empty


@dataclass(frozen=True)
class Row:
    """A row near the top of a table, as one separator cuts it."""

    line: int  # on which it starts
    next_line: int  # the one after its last
    text: str  # of its first line
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """Its cells that are not empty, as they would be named if it were the header."""
        return [plain_name(cell) for cell in self.cells if cell.strip()]

    @property
    def known(self) -> int:
        """How many of its cells are headings that have a meaning here."""
        return len(KNOWN_NAMES.intersection(self.names))

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows a separator, as in prose or a table that was typed."""
        return f"{self.separator} " in self.text

    @property
    def is_unmistakable(self) -> bool:
        """Whether this header shows a table even in standard input or a `.txt` file.

        Excel's "Unicode Text" has that extension. A sentence with `, text,` in it is no header.
        """
        names = self.names
        are_headings = all(name.isidentifier() and name.count("_") < _MOST_WORDS for name in names)
        if self.separator == "\t" and len(self.cells) > 1:
            return "prompt" in names or (are_headings and len(names) > 1)
        has_prompt_cell = "prompt" in names and not self.is_spaced
        return are_headings and self.line == 1 and (self.known > 1 or has_prompt_cell)


def top_rows(text: str) -> list[list[Row]]:
    """The first rows that are not empty, for each separator that the text could have."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the default is 128 KiB
    lines = io.StringIO(text).readlines()
    stated = _SEPARATOR_LINE.match(text)
    separators = stated["separator"] if stated else SEPARATORS
    first_line = 2 if stated else 1
    return [
        list(islice(_filled_rows(lines, separator, first_line), _TOP_ROWS))
        for separator in separators
    ]


def find_header(text: str, column: str | None) -> Row | None:
    """The first row that names the prompts' column and is not a title above a better one."""
    found = [row for rows in top_rows(text) for row in _possible_headers(rows, column)]
    found.sort(key=lambda row: (row.line, -row.known, -len(row.cells)))
    if not found:
        return None
    first = found[0]
    return next((row for row in found if row.line > first.line and _is_title(first, row)), first)


def _possible_headers(rows: list[Row], column: str | None) -> Iterator[Row]:
    """The rows that name the prompts' column, but not those in which the name may be a value."""
    for place, row in enumerate(rows):
        if column:
            if plain_name(column) in row.names:
                yield row
        elif set(row.names).intersection(PROMPT_NAMES) and _stands_out(row, rows[:place]):
            yield row


def _stands_out(row: Row, above: list[Row]) -> bool:
    """Whether the rows above are titles and notes, and not a table that this row is part of."""
    if not above or row.known > 1:
        return True
    if len(row.names) == 1:  # a list of words may well have `text` among them
        is_below_titles = len(above) == 1 or row.names[0] in ("prompt", "prompts")
        return is_below_titles and all(len(each.names) == 1 or each.is_spaced for each in above)
    is_below_empty_row = above[-1].next_line < row.line
    return is_below_empty_row or all(len(each.names) == 1 for each in above)


def _is_title(upper: Row, lower: Row) -> bool:
    """Whether a row such as `Prompts` or `Input,,Output` only stands above the real header."""
    if not all(name.isidentifier() for name in lower.names):
        return False
    is_plural = len(upper.names) == 1 and upper.names[0] in PLURAL_NAMES
    return lower.known > upper.known or (is_plural and not lower.is_spaced)


def _filled_rows(lines: list[str], separator: str, first_line: int) -> Iterator[Row]:
    """Rows read leniently, since the separator may be the wrong one."""
    rest = islice(lines, first_line - 1, None)
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=separator != " ")
    line = first_line
    for cells in reader:
        next_line = first_line + reader.line_num
        if lines[line - 1].strip(f'{separator}{SEPARATORS}" \n') or next_line > line + 1:
            yield Row(line, next_line, lines[line - 1].rstrip("\n"), separator, cells)
        line = next_line
