"""Turning pydantic's findings into one sentence that names the key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from dist_specdec.errors import Error

M = TypeVar("M", bound=BaseModel)


class Settings(BaseModel):
    """The base of models of what a user wrote: no unknown keys, no NaN, no `true` for a number."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("it takes a value, not true or false")
        return value


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A message for an unknown name, which suggests the nearest known one."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(str(name), names, n=1, cutoff=0.5):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; known: {', '.join(names) or 'none'}"


def validate(model: type[M], values: Mapping[str, Any], error: type[Error], kind: str) -> M:
    """Build `model`, or raise `error` about the first bad key, calling it a `kind`."""
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        # A misspelt key also makes the right one look missing; the spelling is the cause.
        problem = min(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden")
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        raise error(reason)
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        nested = len(problem["loc"]) > 1
        path = ".".join(map(str, problem["loc"]))
        raise error(
            f"unknown {kind} {path!r}" if nested else unknown(kind, key, model.model_fields)
        )
    if problem["type"] == "missing":
        raise error(f"the {kind} {problem['loc'][-1]!r} is required")
    raise error(
        f"{kind} {key!r} cannot be {problem['input']!r:.80}: {reason[0].lower()}{reason[1:]}",
        param=str(key),
    )
