"""The fields that hold the output to a form: OpenAI's, vLLM's and the engine's own.

Each comes down to one of the engine's `json_schema`, `regex` and `choice`, whose values `Params`
checks.
"""

from typing import Any, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from dist_specdec.server.validation import (
    LONGEST_KEY,
    ApiObject,
    InvalidField,
    Json,
    UnsupportedField,
    parse,
)

_ANY_OBJECT = {"type": "object"}


class JsonSchema(ApiObject):
    """A `response_format.json_schema`. Its `name`, `description` and `strict` have no effect."""

    definition: Json = Field(alias="schema")  # pydantic's models have a `schema` of their own


class ResponseFormat(ApiObject):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        if fields.keys() - cls.model_fields.keys():
            raise InvalidField("has an unknown key")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidField("has a type that does not go with its json_schema")
        return self

    def output_schema(self) -> Json | None:
        """The JSON schema that the output must fit, or None for free text."""
        if self.json_schema:
            return self.json_schema.definition
        return _ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(ApiObject):
    """vLLM's `structured_outputs`. Its other keys are refused only if they are turned on."""

    definition: Any = Field(None, alias="json")  # pydantic's models have a `json` of their own
    json_object: StrictBool = False
    regex: Any = None
    choice: Any = None

    @classmethod
    def check_keys(cls, fields: Json) -> None:
        for key, value in fields.items():
            if value and key not in ("json", "json_object", "regex", "choice"):
                why = "only json, json_object, regex and choice are"
                raise UnsupportedField(why, key[:LONGEST_KEY])


class OutputFormFields(ApiObject):
    """The fields of a body that constrain its output. At most one may be given."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    # vLLM's older names
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    # The engine's
    json_schema: Any = None
    regex: Any = None
    choice: Any = None

    @field_validator("response_format", mode="plain")
    @classmethod
    def _parse_format(cls, given: Any) -> ResponseFormat:
        """Any fault in it is reported for the field as a whole."""
        try:
            return parse(ResponseFormat, given)
        except InvalidField:
            raise InvalidField("must be text, json_object, or json_schema with a schema") from None

    @model_validator(mode="after")
    def _refuse_two_forms(self) -> Self:
        if len(fields := list(self._forms())) > 1:
            raise InvalidField(f"cannot be given with {fields[0]}", fields[1])
        return self

    def output_form(self) -> Json:
        """The engine's parameter for the form that is asked for. Empty for free text."""
        return dict(self._forms().values())

    def _forms(self) -> dict[str, tuple[str, Any]]:
        """For each field that is given, the engine's parameter and its value."""
        structured = self.structured_outputs
        any_object = _ANY_OBJECT if structured.json_object else None
        forms = {
            "response_format": ("json_schema", self.response_format.output_schema()),
            "structured_outputs.json": ("json_schema", structured.definition),
            "structured_outputs.json_object": ("json_schema", any_object),
            "structured_outputs.regex": ("regex", structured.regex),
            "structured_outputs.choice": ("choice", structured.choice),
            "guided_json": ("json_schema", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
            "json_schema": ("json_schema", self.json_schema),
            "regex": ("regex", self.regex),
            "choice": ("choice", self.choice),
        }
        return {field: (name, value) for field, (name, value) in forms.items() if value is not None}
