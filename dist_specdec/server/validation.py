"""What the pydantic models of request bodies share: nulls, and refusals that name one field."""

from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from dist_specdec.server.errors import ApiError, invalid, unsupported

Json = dict[str, Any]
M = TypeVar("M", bound=BaseModel)

LONGEST_KEY = 80  # characters of a client's own key that a refusal quotes


class InvalidField(ValueError):
    """A validator's refusal of its value, or of the part of it that lies at `path`."""

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem)
        self.path = path

    @property
    def param(self) -> str:
        """The path as OpenAI spells it, such as `messages[0].content`."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".")

    def as_api_error(self) -> ApiError:
        return invalid(self.param, str(self))


class UnsupportedField(InvalidField):
    """The refusal of something that may be valid for OpenAI, but is not implemented here."""

    def as_api_error(self) -> ApiError:
        return unsupported(self.param, str(self))


class ApiObject(BaseModel):
    """A JSON object in a request. A null is the same as leaving the field out.

    Keys that are not declared are ignored, unless a subclass has a `check_keys`. Fields are checked
    in the order of their declaration, and a refusal names the first that is wrong.
    """

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Json:
        if not isinstance(given, dict):
            raise InvalidField("must be an object")
        fields = without_nulls(given)
        cls.check_keys(fields)
        return fields

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        """Refuse undeclared keys, before any field is checked."""


def without_nulls(given: Json) -> Json:
    return {key: value for key, value in given.items() if value is not None}


def only(*supported: Any, why: str) -> BeforeValidator:
    """A validator that refuses any other value as unsupported."""

    def check(value: Any) -> Any:
        if value not in supported:
            raise UnsupportedField(why)
        return value

    return BeforeValidator(check)


def parse(model: type[M], given: Any, *path: str | int) -> M:
    """Validate `given`, which lies at `path`, or raise `InvalidField` for its first fault.

    Validators that need to look ahead find `given` in `info.context`.
    """
    try:
        return model.model_validate(given, context=given)
    except ValidationError as error:
        first = error.errors()[0]
    path += first["loc"]
    if isinstance(cause := first.get("ctx", {}).get("error"), InvalidField):
        raise type(cause)(str(cause), *path, *cause.path)
    if first["type"] == "missing":
        raise InvalidField("is required", *path)
    raise InvalidField(first["msg"].removeprefix("Input "), *path)


def parse_list(model: type[M], given: Any) -> list[M]:
    """Validate a list up to its first fault. Pydantic's own lists would gather millions."""
    if not isinstance(given, list):
        raise InvalidField("must be a list")
    return [parse(model, item, index) for index, item in enumerate(given)]
