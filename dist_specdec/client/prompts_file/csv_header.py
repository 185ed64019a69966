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

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # for a table of one column: `read_text` lets no text hold it

_SEPARATOR_LINE = re.compile(r'"?sep=(?P<separator>[^"\n])"?[,;\t]*\n', re.IGNORECASE)  # Excel's
_TOP_ROWS = 10  # the header is among this many rows that are not empty


@dataclass(frozen=True)
class Row:
    """A row of a table, as one separator cuts it."""

    line: int  # on which it starts
    next_line: int  # the one after its last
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
    def is_unmistakable(self) -> bool:
        """Whether this header shows a table even in standard input or a `.txt` file.

        Excel's "Unicode Text" has that extension. A sentence with `, text,` in it is no header.
        """
        if self.names == ["prompt"]:
            return self.line == 1 or len(self.cells) > 1
        if all(name.isidentifier() for name in self.names) and self.known > 1:
            return self.line == 1 or self.separator == "\t" or "prompt" in self.names
        return len(self.names) > 1 and (self.separator == "\t" or "prompt" in self.cells)


def top_rows(text: str) -> list[list[Row]]:
    """The first rows that are not empty, for each separator that the text could have."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    stated = _SEPARATOR_LINE.match(text)
    separators = stated["separator"] if stated else SEPARATORS
    first_line = 2 if stated else 1
    return [
        list(islice(_filled_rows(text, separator, first_line), _TOP_ROWS))
        for separator in separators
    ]


def find_header(text: str, column: str | None) -> Row | None:
    """The first row that names the prompts' column, if only titles and comments stand above it."""
    wanted = {plain_name(column)} if column else set(PROMPT_NAMES)
    found = [row for rows in top_rows(text) for row in _possible_headers(rows, wanted)]
    found.sort(key=lambda row: (row.line, -row.known, -len(row.cells)))
    if not found:
        return None
    first = found[0]
    if len(first.names) == 1:  # it may be a title, such as "Prompts"
        for row in found:
            if row.line > first.line and (row.known > 1 or first.names[0] in PLURAL_NAMES):
                between = text.split("\n", row.line)[first.next_line - 1 : row.line - 1]
                return first if "".join(between).strip(SEPARATORS + ' "') else row
    return first


def _possible_headers(rows: list[Row], wanted: set[str]) -> Iterator[Row]:
    """The rows with a wanted name. Below a wide row, one such name may just be a cell's value."""
    below_wide_row = False
    for row in rows:
        if wanted.intersection(row.names) and (row.known > 1 or not below_wide_row):
            yield row
        is_comment = row.cells[0].startswith("# ")
        below_wide_row |= len(row.names) > 1 and not is_comment


def _filled_rows(text: str, separator: str, first_line: int) -> Iterator[Row]:
    """Rows read leniently, since the separator may be the wrong one."""
    lines = islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    line = first_line
    for cells in reader:
        next_line = first_line + reader.line_num
        if any(cell.strip() for cell in cells):
            yield Row(line, next_line, separator, cells)
        line = next_line
