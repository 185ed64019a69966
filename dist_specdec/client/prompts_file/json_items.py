"""Prompts files in JSON: JSON Lines, or one array."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from dist_specdec.client.prompts_file import sharegpt
from dist_specdec.config.request import PROMPT_KEYS
from dist_specdec.errors import RequestError

Lines = list[tuple[int, str]]  # those that are not blank, with their numbers


def filled_lines(text: str) -> Lines:
    """The lines of a text that are not blank, numbered from 1."""
    # Not splitlines(), which would also cut at separators that JSON allows inside a string.
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def json_items(text: str, named_json: bool) -> list[tuple[int, Any]] | None:
    """Each item with the line that it starts on, or None if the text is not meant as JSON.

    The first layout that fits is taken. A `RequestError` stands in for an item that does not parse.
    """
    lines = filled_lines(text)
    if not lines:
        return []
    whole = _parse(text)
    items: Iterable[tuple[int, Any]]
    if _is_array_of_prompts(whole):
        items = zip(_element_lines(text, len(whole)), whole, strict=True)
    elif _is_single_item(whole):
        first_line, _ = lines[0]
        items = [(first_line, whole)]
    elif _is_conversation_per_line(whole, lines):
        items = ((number, _parse(line)) for number, line in lines)
    elif _is_broken_document(whole, lines):
        items = [(whole.lineno, whole)]
    elif _is_json_lines(lines, named_json):
        # Files joined with `cat` keep each part's byte-order mark.
        items = ((number, _parse(line.lstrip("\ufeff"))) for number, line in lines)
    else:
        return None
    return [(number, _explained(item)) for number, item in items]


def _explained(item: Any) -> Any:
    """The item, or for a syntax error the refusal that a user sees."""
    if isinstance(item, json.JSONDecodeError):
        return RequestError(f"not valid JSON: {item.msg} (column {item.colno})")
    return item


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
        type(item) is int or (isinstance(item, dict) and "role" in item) or sharegpt.is_turn(item)
        for item in items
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
