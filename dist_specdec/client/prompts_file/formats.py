"""Telling a prompts file's format, by its name or else by its text."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file import csv_items, sharegpt
from dist_specdec.client.prompts_file.columns import PROMPT_NAMES, Columns, plain_name
from dist_specdec.client.prompts_file.csv_header import find_header
from dist_specdec.client.prompts_file.json_items import filled_lines, json_items
from dist_specdec.client.prompts_file.parquet_items import parquet_items
from dist_specdec.config.request import PROMPT_KEYS
from dist_specdec.config.textfile import read_text
from dist_specdec.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

_JSON = (".json", ".jsonl", ".ndjson")
_TABLE = (".csv", ".tsv", ".tab")
_PARQUET = (".parquet", ".parq", ".pq")
# What is not read, and the remedy. As lines of text, these would give nonsense.
_REFUSED = {
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".fods", ".numbers"): "save the sheet as CSV UTF-8",
    (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".tgz"): "unpack it first",
    (".docx", ".doc", ".odt", ".rtf", ".pdf"): "save it as plain text, with a prompt on each line",
    (".arrow", ".feather", ".pkl", ".pickle"): "save the table as Parquet or CSV",
    (".yaml", ".yml", ".xml"): "convert it to JSON Lines, or name it .txt if each line is a prompt",
}


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET


def read_items(path: Path, column: str | None) -> Iterable[tuple[int, Any]]:
    """The file's items, each with its line or row. `column` is the user's choice, if any."""
    suffix = path.suffix.lower()
    for suffixes, remedy in _REFUSED.items():
        if suffix in suffixes:
            raise ConfigError(f"{path}: {suffix} files are not read; {remedy}")
    if is_parquet(path):
        return parquet_items(path, column)

    text = read_text(path)
    items = json_items(text, named_json=suffix in _JSON)
    # A table's cell may hold a line of JSON, so a header counts for more than the look of one line.
    if items is not None and (suffix in _JSON or _is_surely_json(text, items)):
        return _from_json(path, items, column)
    header = find_header(text, column)
    if header and (suffix in _TABLE or column or header.is_unmistakable):
        return csv_items.below_header(path, text, header, column)
    if items is not None and suffix not in _TABLE:
        return _from_json(path, items, column)
    if suffix in _TABLE or column:
        return csv_items.without_header(path, text, column)

    lines = filled_lines(text)
    if header or all("\t" in line.strip() for _, line in lines):
        log.warning("%s: each whole line is a prompt; if it is a table, give --prompt-column", path)
    return lines


def _is_surely_json(text: str, items: list[tuple[int, Any]]) -> bool:
    """Whether a text opens with an object, or all of it parses."""
    parses = not any(isinstance(item, RequestError) for _, item in items)
    return parses or text.lstrip().startswith("{")


def _from_json(
    path: Path, items: Iterable[tuple[int, Any]], column: str | None
) -> Iterator[tuple[int, Any]]:
    """JSON items, with those of other people's datasets read as a table's rows are."""
    by_keys: dict[frozenset[str], Columns] = {}  # each object brings its own headings
    for line, item in items:
        try:
            if sharegpt.is_conversation(item):
                item = sharegpt.prompt_messages(item)
            elif isinstance(item, dict) and (column or _is_dataset_row(item)):
                if (keys := frozenset(item)) not in by_keys:
                    by_keys[keys] = Columns.among(list(item), column)
                    by_keys[keys].explain(path)
                item = by_keys[keys].item(item)
        except RequestError as error:
            item = error
        yield line, item


def _is_dataset_row(item: dict[str, Any]) -> bool:
    """Whether an object has its prompt under another name than ours, or in ShareGPT's form."""
    if item.keys() & PROMPT_KEYS:
        return any(sharegpt.is_conversation(item.get(key)) for key in PROMPT_KEYS)
    return any(plain_name(key) in PROMPT_NAMES for key in item)
