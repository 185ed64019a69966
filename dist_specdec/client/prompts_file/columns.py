"""What a table's columns mean, whether it is CSV, Parquet or JSON objects."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from dist_specdec.client.prompts_file import sharegpt
from dist_specdec.config.request import Params
from dist_specdec.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

ID_NAMES = ("id", "question_id", "custom_id")  # of those that a prompt has, the first counts

_LIST_NAMES = ("messages", "turns", "prompt_token_ids", *sharegpt.KEYS)  # a cell is a JSON list
_TEXT_NAMES = ("prompt", "question", "instruction", "input", "text", "query", "problem")
_LONGER_NAMES = ("user_prompt", "prompt_text", "user_message")
PLURAL_NAMES = ("prompts", "questions")
PROMPT_NAMES = (*_TEXT_NAMES, *_LONGER_NAMES, *PLURAL_NAMES, *_LIST_NAMES)
# The other columns that are read, each with its key in an item.
_KEYS = {name: name for name in (*ID_NAMES, "category", "system", *Params.model_fields)}
_KEYS |= {"system_prompt": "system", "system_message": "system"}
_KEYS |= {"max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}
KNOWN_NAMES = {*PROMPT_NAMES, *_KEYS}

_JSON_PARAMETERS = ("stop_token_ids", "chat_template_kwargs")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_THOUSANDS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def plain_name(heading: str) -> str:
    """A heading as a key: `Max Tokens `, `max-tokens` and `maxTokens` are all `max_tokens`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|ID)", " ", heading)
    return re.sub(r"[\s_-]+", "_", words.strip().lstrip("\ufeff")).casefold()


@dataclass(frozen=True)
class Columns:
    """The columns of one table that are read, by their headings. It turns rows into items."""

    prompt: str
    others: dict[str, str]  # by the key that each has in an item
    ignored: list[str]

    @staticmethod
    @lru_cache  # JSON objects each bring their own headings
    def among(headings: tuple[str, ...], chosen: str | None) -> "Columns":
        """Sort out a table's headings. `chosen` is the user's choice of the prompts' column."""
        prompt = _prompt_heading(headings, chosen)
        others: dict[str, str] = {}
        ignored = []
        for heading in headings:
            if heading == prompt or not heading.strip():
                continue
            if (key := _KEYS.get(plain_name(heading))) is None:
                ignored.append(heading)
            elif key in others:
                raise RequestError(f"the columns {others[key]!r} and {heading!r} both set {key}")
            else:
                others[key] = heading
        return Columns(prompt, others, ignored)

    @staticmethod
    def of_file(path: Path, headings: Sequence[str], chosen: str | None) -> "Columns":
        """`among` for a whole file. It says what is left out, so that a misspelt heading shows."""
        try:
            columns = Columns.among(tuple(headings), chosen)
        except RequestError as error:
            raise ConfigError(f"{path}: {error}") from None
        if columns.ignored:
            ignored = listed(columns.ignored)
            log.info("%s: the prompts are in %r; not used: %s", path, columns.prompt, ignored)
        return columns

    @property
    def needed(self) -> list[str]:
        """The headings of the cells that `item` looks at."""
        unsupported = [heading for heading in self.ignored if heading in sharegpt.UNSUPPORTED_KEYS]
        return [self.prompt, *self.others.values(), *unsupported]

    def item(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row as an item. An empty cell leaves its parameter to the flags."""
        item = {
            key: _value(key, row[heading])
            for key, heading in self.others.items()
            if not _is_empty(row[heading])
        }
        prompt = row[self.prompt]
        if _is_empty(prompt):
            raise RequestError(f"the column {self.prompt!r} is empty")
        name = plain_name(self.prompt)
        if name in _LIST_NAMES and isinstance(prompt, str) and prompt.lstrip().startswith("["):
            prompt = _decoded(self.prompt, prompt)
        if isinstance(prompt, str):
            return item | {"prompt": prompt}
        if name in sharegpt.KEYS or sharegpt.is_conversation(prompt):
            for key in sharegpt.UNSUPPORTED_KEYS:
                if row.get(key) not in (None, "", "[]", []):
                    raise RequestError(f"a conversation's {key!r} cannot be used, only its text")
            return item | {"prompt": sharegpt.prompt_messages(prompt)}
        return item | {"turns" if name == "turns" else "prompt": prompt}


def listed(headings: Sequence[str]) -> str:
    """Headings for a message. They are cut short, since they may be a row of prompts."""
    return ", ".join(repr(heading[:40]) for heading in headings if heading.strip())


def _prompt_heading(headings: Sequence[str], chosen: str | None) -> str:
    """The chosen column, else `prompt`, else the only one with a name that prompts go by."""

    def named(*names: str) -> list[str]:
        return [heading for heading in headings if plain_name(heading) in names]

    if chosen:
        found = [heading for heading in headings if heading == chosen] or named(plain_name(chosen))
        problem = f"{len(found) or 'no'} columns are named {chosen!r}"
    else:
        found = named("prompt") or named(*PROMPT_NAMES)
        problem = "it is not clear which column holds the prompts"
    if len(found) != 1:
        raise RequestError(
            f"{problem}. The columns are {listed(headings)}; name one with --prompt-column"
        )
    return found[0]


def _is_empty(cell: Any) -> bool:
    """Whether a cell has no value. pandas writes NaN for that."""
    if isinstance(cell, str):
        return not cell.strip(" ")  # a newline is a fair `stop`
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _value(key: str, cell: Any) -> Any:
    """A cell as its key takes it. Numbers and booleans stay text, which `Params` parses."""
    if key in ID_NAMES and not isinstance(cell, str | int | float):
        return str(cell)  # such as a UUID or a date, which JSON lacks
    if not isinstance(cell, str) or key not in Params.model_fields:
        return cell
    if key == "stop":
        return _decoded(key, cell) if cell.startswith('["') or cell == "[]" else cell
    text = cell.strip()
    if key in _JSON_PARAMETERS:
        return _decoded(key, text)
    if Params.model_fields[key].annotation is float:
        return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    if _THOUSANDS_POINT.fullmatch(text):
        raise RequestError(f"{key} is {text}, which reads in two ways; write only digits")
    return text


def _decoded(name: str, cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the column {name!r} is not valid JSON: {error}") from None
