"""What can hold an output to a form, besides a JSON schema. text/grammar.py enforces these."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

LONGEST_CONSTRAINT = 1 << 17  # characters of a schema, of a regular expression or of all choices
_MOST_CHOICES = 4096


def _check_total_length(choices: list[str]) -> list[str]:
    if sum(map(len, choices)) > LONGEST_CONSTRAINT:
        raise ValueError(f"together they are longer than {LONGEST_CONSTRAINT:,} characters")
    return choices


Regex = Annotated[str, Field(min_length=1, max_length=LONGEST_CONSTRAINT)]
Choice = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(min_length=1, max_length=_MOST_CHOICES),
    AfterValidator(_check_total_length),
]


@dataclass(frozen=True)
class Calls:
    """The tool calls that a request's output may make. The server writes it for the driver.

    It takes the place of the request's `json_schema`, which its grammar includes.
    """

    grammar: str  # of all that follows a thought or free text, in llguidance's dialect of Lark
    opening: int | None = None  # the token that begins a call, in formats that have one
    after_text: bool = False  # free text may come before `opening`, or be the whole answer
    ends_thought: bool = False  # `opening` begins a call even inside a thought
