"""Prompts files: JSON Lines, one JSON array, or plain text with a prompt a line."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_specdec.config.request import PROMPT_KEYS, Request, make_params, make_request
from dist_specdec.config.textfile import read_text
from dist_specdec.errors import ConfigError, RequestError

_MOST_PROBLEMS = 10  # bad lines that an error lists

Lines = list[tuple[int, str]]  # those that are not blank, with their numbers


@dataclass(frozen=True)
class Entry:
    """One prompt of a file, as `generate`, `bench` and `check` run it."""

    line: int  # on which it starts
    request: Request
    category: str = ""


def read_prompts(path: Path, defaults: Mapping[str, Any]) -> list[Entry]:
    """Read all of a file's prompts, or raise one error that lists its bad lines.

    `defaults` are request parameters, which a prompt's own override.
    """
    make_params(defaults)  # a bad flag is not the file's fault
    entries = []
    problems = []
    named_json = path.suffix.lower() in (".json", ".jsonl")
    for line, item in _items(read_text(path), named_json):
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
    """Work out the file's layout, and yield each item with the line that it starts on.

    The first layout that fits is taken. A syntax error stands in for its item.
    """
    # Not splitlines(), which would also cut at separators that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return
    whole = _parse(text)
    if _is_array_of_prompts(whole):
        yield from zip(_element_lines(text, len(whole)), whole, strict=True)
    elif _is_single_item(whole):
        first_line, _ = lines[0]
        yield first_line, whole
    elif _is_conversation_per_line(whole, lines):
        yield from ((number, _parse(line)) for number, line in lines)
    elif _is_broken_document(whole, lines):
        yield whole.lineno, whole
    elif _is_json_lines(lines, named_json):
        # Files joined with `cat` keep each part's byte-order mark.
        yield from ((number, _parse(line.lstrip("\ufeff"))) for number, line in lines)
    else:  # plain text
        yield from lines


def _is_array_of_prompts(whole: Any) -> bool:
    """Whether the file is one JSON array, and that is more than one prompt's ids or messages."""
    return isinstance(whole, list) and not _is_one_prompt(whole)


def _is_single_item(whole: Any) -> bool:
    """Whether the file is one JSON object, one list of token ids or one conversation."""
    return isinstance(whole, dict) or (isinstance(whole, list) and _is_one_prompt(whole))


def _is_conversation_per_line(whole: Any, lines: Lines) -> bool:
    """Whether what looks like a broken document is really a JSON array on each line."""
    return _is_broken_document(whole, lines) and all(
        isinstance(_parse(line), list) for _, line in lines
    )


def _is_broken_document(whole: Any, lines: Lines) -> bool:
    """Whether the file opens like one JSON value over many lines, but does not parse."""
    _, first_line = lines[0]
    opening = "".join(first_line.split())
    opens_document = opening in ("[", "{") or opening.startswith("[{")
    return opens_document and isinstance(whole, json.JSONDecodeError)


def _is_json_lines(lines: Lines, named_json: bool) -> bool:
    """Whether each line is meant as JSON, by the file's name or by the look of any one line."""
    return named_json or any(_looks_like_a_request(line) for _, line in lines)


def _parse(text: str) -> Any:
    """The JSON value of this text, or the `JSONDecodeError` that says why it has none."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return error
    except (RecursionError, ValueError) as error:
        return json.JSONDecodeError(str(error), text, 0)


def _is_one_prompt(items: list[Any]) -> bool:
    """Whether an array holds one prompt's token ids or messages, rather than prompts."""
    return bool(items) and all(
        type(item) is int or (isinstance(item, dict) and "role" in item) for item in items
    )


def _looks_like_a_request(line: str) -> bool:
    """Whether a line is a JSON object, or a broken one that names a prompt's key."""
    named = any(f'"{key}"' in line for key in PROMPT_KEYS)
    return line.lstrip().startswith("{") and (named or isinstance(_parse(line), dict))


def _element_lines(array: str, count: int) -> Iterator[int]:
    """The line on which each of the `count` elements of a valid JSON array starts."""
    decoder = json.JSONDecoder()
    line = 1
    counted = 0  # newlines before this position are in `line`
    position = array.index("[") + 1
    for _ in range(count):
        while array[position] in ", \t\n":
            position += 1
        line += array.count("\n", counted, position)
        counted = position
        yield line
        _, position = decoder.raw_decode(array, position)
