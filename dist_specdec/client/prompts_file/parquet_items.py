"""Prompts files in Parquet, which need the `parquet` extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file.columns import Columns
from dist_specdec.errors import ConfigError, RequestError


def parquet_items(path: Path, column: str | None) -> Iterator[tuple[int, Any]]:
    """Each row's item, with its number from 1. Columns that are not used are not read."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError(
            f"{path}: Parquet needs pyarrow ({error}); install this package's `parquet` extra, "
            "or run `pip install pyarrow`"
        ) from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            columns = Columns.of_file(path, table.schema_arrow.names, column)
            rows = table.read(columns.needed).to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {path}: {reason}") from None
    for number, row in enumerate(rows, 1):
        try:
            yield number, columns.item({name: _without_nulls(cell) for name, cell in row.items()})
        except RequestError as error:
            yield number, error


def _without_nulls(value: Any) -> Any:
    """A cell without the null fields that Parquet adds to give all of a column's structs one type.

    A chat template would take a message's null `tool_calls` as present.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return value
