"""Deciding what a chat asks of its tool calls, and writing the grammar that holds them to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from dist_specdec.config.constraints import LONGEST_CONSTRAINT, Calls
from dist_specdec.config.request import Params
from dist_specdec.server.errors import invalid, unsupported
from dist_specdec.server.tool_formats.interface import CallRules, CallSyntax, ToolFormat
from dist_specdec.server.tools import ToolFields
from dist_specdec.server.validation import Json
from dist_specdec.text import lark
from dist_specdec.text.schemas import Schema, close_objects, enforceable, resolve

_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_LONGEST_TOGETHER = 4 * LONGEST_CONSTRAINT  # characters of all enforced schemas


def needs_grammar(body: ToolFields, params: Params, syntax: CallSyntax) -> bool:
    """Whether the request asks for something that only a grammar can guarantee.

    A reserved closing token can end the output after one call, which is cheaper.
    """
    return (
        body.tool_choice.mode == "required"
        or body.tool_choice.names is not None
        or any(tool.function.strict for tool in body.tools)
        or params.constrains
        or not (body.parallel_tool_calls or syntax.is_reserved)
    )


def enforced_calls(
    body: ToolFields, params: Params, tool_format: ToolFormat, syntax: CallSyntax
) -> Calls:
    """The grammar of a chat's calls, and of the answer that may come in their place."""
    for name in ("regex", "choice", "min_tokens", "ignore_eos"):
        if getattr(params, name):
            raise unsupported(name, "it cannot be combined with tool calls that a grammar enforces")
    is_optional = body.tool_choice.mode == "auto"
    wanted = CallRules(
        functions=_argument_schemas(body, tool_format),
        many=body.parallel_tool_calls and not body.tool_choice.is_named,
        answer=params.json_schema if is_optional else None,
        allows_text=is_optional and params.json_schema is None,
    )
    if wanted.answer is not None:
        with _refusing("response_format"):
            _check_as_json(wanted.answer)
    opening = tool_format.tokenizer.token_to_id(syntax.opens) if syntax.opens else None
    with _refusing("tools"):
        grammar = _grammar(tool_format, wanted)
    after_text = wanted.allows_text and opening is not None
    return Calls(grammar, opening, after_text, ends_thought=syntax.is_reserved)


def _argument_schemas(body: ToolFields, tool_format: ToolFormat) -> dict[str, Schema]:
    """The schema of each function that may be called. It binds if strict, or if a call is forced.

    Each is compiled alone first, so that a refusal can name its tool.
    """
    choice = body.tool_choice
    schemas: dict[str, Schema] = {}
    room = _LONGEST_TOGETHER
    for index, tool in enumerate(body.tools):
        function = tool.function
        if choice.names is not None and function.name not in choice.names:
            continue
        if function.name in schemas:
            raise invalid(f"tools[{index}].function.name", "is also that of an earlier tool")
        schemas[function.name] = _ANY_ARGUMENTS
        if not (function.strict or choice.mode == "required"):
            continue
        parameters = function.parameters or _NO_ARGUMENTS
        param = f"tools[{index}].function.parameters"
        length = len(json.dumps(parameters))
        room -= length
        if length > LONGEST_CONSTRAINT or room < 0:
            limits = f"{LONGEST_CONSTRAINT:,} characters each and {_LONGEST_TOGETHER:,} in all"
            raise invalid(param, f"is too long: enforced schemas may have {limits}")
        with _refusing(param):
            schemas[function.name] = schema = _as_arguments(parameters)
            _check_as_json(schema)
            _grammar(tool_format, CallRules({function.name: schema}, many=False))
    return schemas


def _as_arguments(parameters: Json) -> Schema:
    """A function's `parameters` as the schema of an object with only the declared properties."""
    if parameters.get("type", "object") not in ("object", ["object"]):
        raise lark.GrammarError("its type must be object")
    schema = enforceable(parameters)
    # llguidance takes no keyword beside a recursive reference, so a needless one is left out.
    target = resolve(schema.get("$ref"), schema)
    if isinstance(target, dict) and target.get("type") == "object":
        schema.pop("type", None)
    else:
        schema["type"] = "object"
    close_objects(schema)
    return schema


def _check_as_json(schema: Schema) -> None:
    lark.check(lark.Rules().grammar(lark.json_value(schema)))


def _grammar(tool_format: ToolFormat, wanted: CallRules) -> str:
    rules = lark.Rules()
    return rules.grammar(tool_format.grammar(rules, wanted))


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    """A block in which what cannot be enforced is refused as the fault of `param`."""
    try:
        yield
    except lark.GrammarError as error:
        raise invalid(param, f"cannot be enforced: {error}") from None
    except RecursionError:
        raise invalid(param, "cannot be enforced: it is nested too deep") from None
