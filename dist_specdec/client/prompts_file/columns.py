"""What a table's columns mean, whether it is CSV, Parquet or JSON objects."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
# In a dataset these are the expected answer more often than a wish to constrain the output.
_ANSWER_NAMES = ("regex", "choice")
_PARAMETER_NAMES = [name for name in Params.model_fields if name not in _ANSWER_NAMES]
# The other columns that are read, each with its key in an item.
_KEYS = {name: name for name in (*ID_NAMES, "category", "system", *_PARAMETER_NAMES)}
_KEYS |= {"system_prompt": "system", "system_message": "system"}
_KEYS |= {"max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}
KNOWN_NAMES = {*PROMPT_NAMES, *_KEYS}

_FORMULA_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|ERROR!|DIV/0!|N/A)|Err:\d+")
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
    def among(headings: Sequence[str], chosen: str | None) -> "Columns":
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
        """`among` for a whole file. Its headings' faults are no one row's."""
        try:
            columns = Columns.among(headings, chosen)
        except RequestError as error:
            raise ConfigError(f"{path}: {error}") from None
        columns.explain(path)
        return columns

    def explain(self, path: Path) -> None:
        """Log how the columns are read, so that a misspelt heading or a chance match shows."""
        parameters = [heading for key, heading in self.others.items() if key in Params.model_fields]
        notes = [f"the prompts are in {self.prompt!r}"]
        if parameters:
            notes.append(f"parameters: {listed(parameters)}")
        if self.ignored:
            notes.append(f"not used: {listed(self.ignored)}")
        log.info("%s: %s", path, "; ".join(notes))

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
            if not is_empty(row[heading])
        }
        prompt = row[self.prompt]
        if is_empty(prompt):
            raise RequestError(f"the column {self.prompt!r} is empty")
        name = plain_name(self.prompt)
        if isinstance(prompt, str):
            if _FORMULA_ERROR.fullmatch(prompt):
                raise RequestError(f"the prompt is {prompt}: the sheet took its text for a formula")
            is_list = name in _LIST_NAMES and prompt.lstrip().startswith("[")
            if not is_list and name != "prompt_token_ids":
                return item | {"prompt": prompt}
            prompt = _decoded(self.prompt, prompt)
        for key in sharegpt.UNSUPPORTED_KEYS:
            if row.get(key) not in (None, "", "[]", []):
                raise RequestError(f"a conversation's {key!r} cannot be used, only its text")
        if name in sharegpt.KEYS or sharegpt.is_conversation(prompt):
            return item | {"prompt": sharegpt.prompt_messages(prompt)}
        return item | {"turns" if name == "turns" else "prompt": prompt}


def listed(headings: Sequence[str]) -> str:
    """Headings for a message. They are cut short, since they may be a row of prompts."""
    return ", ".join(repr(heading[:60]) for heading in headings if heading.strip())


def _prompt_heading(headings: Sequence[str], chosen: str | None) -> str:
    """The chosen column, else `prompt` or ShareGPT's, else the only one named as prompts are."""

    def named(*names: str) -> list[str]:
        return [heading for heading in headings if plain_name(heading) in names]

    if chosen:
        found = [heading for heading in headings if heading == chosen] or named(plain_name(chosen))
        problem = f"{len(found) or 'no'} columns are named {chosen!r}"
    else:
        found = named("prompt") or named("conversations") or named(*PROMPT_NAMES)
        problem = "it is not clear which column holds the prompts"
    if len(found) != 1:
        raise RequestError(
            f"{problem}. The columns are {listed(headings)}; name one with --prompt-column"
        )
    return found[0]


def is_empty(cell: Any) -> bool:
    """Whether a cell has no value. pandas writes NaN for that."""
    if isinstance(cell, str):
        return not cell.strip(" ")  # a newline is a fair `stop`
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _value(key: str, cell: Any) -> Any:
    """A cell as its key takes it. Numbers and booleans stay text, which `Params` parses."""
    if key in ID_NAMES and not isinstance(cell, str | int | float):
        return str(cell)  # such as a UUID or a date, which JSON lacks
    if not isinstance(cell, str) or key == "system":
        return cell
    if key == "stop":
        return _decoded(key, cell) if cell.startswith(('["', "['")) or cell == "[]" else cell
    text = cell.strip()
    if key not in Params.model_fields:
        return text
    if key == "stop_token_ids" or text.startswith("{"):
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
