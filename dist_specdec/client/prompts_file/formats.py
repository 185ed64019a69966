"""Telling a prompts file's format, by its name or else by its text."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file import csv_items, sharegpt
from dist_specdec.client.prompts_file.columns import Columns
from dist_specdec.client.prompts_file.csv_header import find_header
from dist_specdec.client.prompts_file.json_items import filled_lines, json_items
from dist_specdec.client.prompts_file.parquet_items import parquet_items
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
    # A table's cell may hold a line of JSON, so a header counts for more than the look of a line.
    if suffix not in _JSON and not text.lstrip().startswith(("{", "[")):
        header = find_header(text, column)
        if header and (suffix in _TABLE or column or header.is_unmistakable):
            return csv_items.below_header(path, text, header, column)
    if (items := json_items(text, named_json=suffix in _JSON)) is not None:
        return ((line, _from_json(item, column)) for line, item in items)
    if suffix in _TABLE or column:
        return csv_items.without_header(path, text, column)

    lines = filled_lines(text)
    if all("\t" in line.strip() for _, line in lines):
        log.warning("%s: each whole line is a prompt; if it is a table, give --prompt-column", path)
    return lines


def _from_json(item: Any, column: str | None) -> Any:
    """A JSON item. One with a chosen key, or from ShareGPT, is read as a table's row is."""
    if not isinstance(item, dict):
        return item
    if not (column := column or next((key for key in sharegpt.KEYS if key in item), None)):
        return item
    try:
        return Columns.among(tuple(item), column).item(item)
    except RequestError as error:
        return error
