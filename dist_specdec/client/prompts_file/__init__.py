"""Prompts files: plain text, JSON, tables and ShareGPT conversations. See docs/cli.md.

Each format's module yields items: what `make_request` takes, with the line or row that it starts
on. A `RequestError` stands in for an item that cannot be read, so that all bad lines are listed.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file import formats
from dist_specdec.client.prompts_file.columns import ID_NAMES, is_empty
from dist_specdec.config.request import Request, make_params, make_request
from dist_specdec.errors import ConfigError, RequestError

_MOST_PROBLEMS = 10  # bad lines that an error lists

# Makes the requests of one line of an OpenAI batch file. The server knows how, and it lies above.
BatchReader = Callable[[Mapping[str, Any]], list[Request]]


@dataclass(frozen=True)
class Entry:
    """One prompt of a file, as `generate`, `bench` and `check` run it."""

    line: int  # on which it starts
    request: Request
    category: str = ""
    id: Any = None  # the file's own name for it, which its result repeats
    unit: str = "line"  # what `line` counts: Parquet has rows
    rendered_from: Any = None  # the messages of an OpenAI batch line, whose request has token ids

    @property
    def place(self) -> str:
        """Where it stands in the file, for a message."""
        return f"{self.unit} {self.line}"

    @property
    def as_written(self) -> Request:
        """The request before any chat template, which may print the date and so change its ids."""
        if self.rendered_from is None:
            return self.request
        return replace(self.request, prompt=json.dumps(self.rendered_from, sort_keys=True))


def read_prompts(
    path: Path,
    defaults: Mapping[str, Any],
    column: str | None = None,
    read_batch_line: BatchReader | None = None,
) -> list[Entry]:
    """Read all of a file's prompts, or raise one error that lists its bad lines.

    `defaults` are request parameters, which a prompt's own override. `column` names the column, or
    the key of JSON objects, that holds the prompts.
    """
    make_params(defaults)  # a bad flag is not the file's fault
    unit = "row" if formats.is_parquet(path) else "line"
    entries: list[Entry] = []
    problems = []
    for line, item in formats.read_items(path, column):
        try:
            requests = _requests(item, defaults, read_batch_line)
        except RequestError as error:
            problems.append(f"{path}, {unit} {line}: {error}")
            continue
        labels = item if isinstance(item, dict) else {}
        category = str(labels.get("category") or "")
        own_id = next((labels[key] for key in ID_NAMES if not is_empty(labels.get(key))), None)
        messages = labels.get("body", {}).get("messages")
        entries += [Entry(line, request, category, own_id, unit, messages) for request in requests]
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more bad {unit}s"]
    if problems or not entries:
        raise ConfigError("\n".join(problems) or f"{path} has no prompts")
    return entries


def _requests(
    item: Any, defaults: Mapping[str, Any], read_batch_line: BatchReader | None
) -> list[Request]:
    """An item's requests. Only an OpenAI batch line can have more than one."""
    if isinstance(item, RequestError):
        raise item
    if not isinstance(item, dict):
        return [make_request(item, defaults)]
    if read_batch_line and "body" in item and item.keys() & {"custom_id", "url"}:
        return read_batch_line(item)
    fields = {key: value for key, value in item.items() if key not in (*ID_NAMES, "system")}
    request = make_request(fields, defaults)
    return [_with_system(request, item["system"]) if item.get("system") else request]


def _with_system(request: Request, system: Any) -> Request:
    """The request as a chat that opens with this system message."""
    prompt = request.prompt
    if not prompt:  # the engine refuses it
        return request
    if isinstance(prompt, str) and not request.params.raw:
        prompt = [{"role": "user", "content": prompt}]
    first = prompt[0]
    if not isinstance(first, dict):
        raise RequestError("a raw prompt or token ids leave no place for 'system'")
    opening = {"role": "system", "content": system}
    if first == opening:
        return request
    if first["role"] == "system":
        raise RequestError("'system' differs from the conversation's own system message")
    return replace(request, prompt=make_request([opening, *prompt], {}).prompt)
