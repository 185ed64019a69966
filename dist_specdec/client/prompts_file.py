"""Prompts files: JSON Lines, one JSON array, or plain text with a prompt a line."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_specdec.config.request import PROMPT_KEYS, Request, make_params, make_request
from dist_specdec.config.textfile import read_text
from dist_specdec.errors import ConfigError, RequestError

_MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Entry:
    line: int
    request: Request
    category: str = ""


def read_prompts(path: Path, defaults: Mapping[str, Any]) -> list[Entry]:
    """All of the file's prompts, or one error that lists its bad lines."""
    make_params(defaults)  # a bad flag is not the file's fault
    entries, problems = [], []
    for line, item in _items(read_text(path), path.suffix.lower() in (".json", ".jsonl")):
        try:
            if isinstance(item, json.JSONDecodeError):
                raise RequestError(f"not valid JSON: {item.msg} (column {item.colno})")
            category = str(item.get("category") or "") if isinstance(item, dict) else ""
            entries.append(Entry(line, make_request(item, defaults), category))
        except RequestError as error:
            problems.append(f"{path}, line {line}: {error}")
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more bad lines"]
    if problems or not entries:
        raise ConfigError("\n".join(problems) or f"{path} has no prompts")
    return entries


def _items(text: str, named_json: bool) -> Iterator[tuple[int, Any]]:
    """Each item with the line that it starts on. A syntax error stands in for its item."""
    # Not splitlines(), which would also cut at separators that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return
    whole, first = _parse(text), "".join(lines[0][1].split())
    if isinstance(whole, list) and not _is_one_prompt(whole):
        yield from zip(_element_lines(text, len(whole)), whole, strict=True)
    elif isinstance(whole, dict | list):
        yield lines[0][0], whole
    elif isinstance(whole, json.JSONDecodeError) and (first in "[{" or first.startswith("[{")):
        if all(isinstance(_parse(line), list) for _, line in lines):  # a conversation a line
            yield from ((number, _parse(line)) for number, line in lines)
        else:
            yield whole.lineno, whole
    elif named_json or any(_looks_like_a_request(line) for _, line in lines):
        # Files joined with `cat` keep each part's byte-order mark.
        yield from ((number, _parse(line.lstrip("\ufeff"))) for number, line in lines)
    else:
        yield from lines


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return error
    except (RecursionError, ValueError) as error:
        return json.JSONDecodeError(str(error), text, 0)


def _is_one_prompt(items: list[Any]) -> bool:
    """Token ids or messages, rather than an array of prompts."""
    return bool(items) and all(
        type(each) is int or (isinstance(each, dict) and "role" in each) for each in items
    )


def _looks_like_a_request(line: str) -> bool:
    named = any(f'"{key}"' in line for key in PROMPT_KEYS)
    return line.lstrip().startswith("{") and (named or isinstance(_parse(line), dict))


def _element_lines(array: str, count: int) -> Iterator[int]:
    decoder, line = json.JSONDecoder(), 1
    counted, position = 0, array.index("[") + 1
    for _ in range(count):
        while array[position] in ", \t\n":
            position += 1
        line, counted = line + array.count("\n", counted, position), position
        yield line
        position = decoder.raw_decode(array, position)[1]
