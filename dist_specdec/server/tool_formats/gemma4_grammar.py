"""From a JSON schema to a grammar of the same values in Gemma 4's syntax."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dist_specdec.server.tool_formats.gemma4_arguments import QUOTE
from dist_specdec.text import lark
from dist_specdec.text.schemas import Schema, resolve
from dist_specdec.text.string_formats import STANDARD_FORMATS

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
# Within one of these groups, a keyword's meaning depends on its neighbours.
_OBJECT_KEYWORDS = {"properties", "additionalProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems"}
_NOT_IMPLEMENTED = {"patternProperties", "additionalItems"}
_ASSERTIONS = {
    *("type", "enum", "const", "required", "minItems", "maxItems", "minProperties"),
    *("maxProperties", "$ref", "allOf", "anyOf", "oneOf"),
    *(*_NUMBER_KEYWORDS, *_STRING_KEYWORDS, *_OBJECT_KEYWORDS, *_ARRAY_KEYWORDS),
    *_NOT_IMPLEMENTED,
}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
}

_MOST_RULES = 10_000  # for one function; intersected unions multiply
_UNSATISFIABLE = "a part that no value fits"
_ANY_TEXT = "(?s:.*)"
_BARE_KEY = re.compile(r"[^\s{}\[\],:\"<]([^{}\[\],:\"<]*[^\s{}\[\],:\"<])?")
_UNLISTED_KEY = r'[^\s\x00-\x1f{}\[\],:"<]+:'
# The parts of a regular expression that hide or nest its `|`, `^` and `$`.
_REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class ValueRules:
    """Writes the rules for one function's arguments.

    `root` has been through `enforceable`, and llguidance has compiled it as JSON. So it is
    well-formed, has no keyword but those above, and its `oneOf`s have disjoint branches.
    """

    def __init__(self, rules: lark.Rules, root: Schema, quote: str) -> None:
        self._rules = rules
        self._root = root
        self._quote = quote  # the expression for the token
        self._names: dict[str, str] = {}  # of the rules for schemas, by their JSON text

    def expression(self) -> str:
        """The name of the rule for the arguments."""
        return self._value(self._root)

    def _value(self, schema: Any) -> str:
        """The name of the rule for `schema`. A schema that contains itself gets the same name."""
        schema = _assertions(schema)
        key = json.dumps(schema)
        if key not in self._names:
            if len(self._names) == _MOST_RULES:
                raise lark.GrammarError(f"it needs more than {_MOST_RULES:,} rules")
            self._names[key] = self._rules.declare()
            self._rules.define(self._names[key], self._define(schema))
        return self._names[key]

    def _define(self, schema: Schema) -> str:
        if unknown := schema.keys() & _NOT_IMPLEMENTED:
            raise _not_implemented(min(unknown))
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword in schema:
                siblings = {key: value for key, value in schema.items() if key != keyword}
                return self._combination(keyword, schema[keyword], siblings)
        types = _types(schema)
        if "const" in schema or "enum" in schema:
            if others := schema.keys() - {"const", "enum", "type"}:
                raise _not_implemented(f"{min(others)} beside enum or const")
            values = [
                value
                for value in schema.get("enum", [schema.get("const")])
                if value == schema.get("const", value)
                and any(type(value) in _PYTHON_TYPES[name] for name in types)
            ]
            return _any_of([self._constant(value) for value in values])
        return _any_of([self._of_type(name, schema) for name in types])

    def _combination(self, keyword: str, value: Any, siblings: Schema) -> str:
        if keyword == "$ref":
            if (target := resolve(value, self._root)) is None:
                raise _not_implemented(f"the reference {value!r:.80}")
            return self._value(_intersection(siblings, target))
        if keyword == "allOf":
            for part in value:
                siblings = _intersection(siblings, part)
            return self._value(siblings)
        branches = [_intersection(siblings, part) for part in value if part is not False]
        return _any_of([self._value(branch) for branch in branches if _types(branch)])

    def _of_type(self, name: str, schema: Schema) -> str:
        if name == "object":
            return self._object(schema)
        if name == "array":
            return self._array(schema)
        if name == "string":
            return self._string(schema)
        bounds = {keyword: schema[keyword] for keyword in _NUMBER_KEYWORDS if keyword in schema}
        return self._rules.rule(lark.json_value({"type": name} | bounds))  # as in JSON

    def _object(self, schema: Schema) -> str:
        """Listed properties come in the alphabetical order in which the template shows them."""
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        listed = dict.fromkeys(required, others) | schema.get("properties", {})
        # Each is a rule for the members from here on: with no member before it, and with one.
        first, later = self._unlisted(schema, listed)
        for name in sorted(listed, key=str.lower, reverse=True):
            if listed[name] is False and name not in required:
                continue
            member = f"{self._key(name)} {self._value(listed[name])}"
            if name in required:
                first = self._rules.rule(f"{member} {later}")
                later = self._rules.rule(f'"," {member} {later}')
            else:
                first = self._rules.rule(f"{member} {later} | {first}")
                later = self._rules.rule(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'

    def _unlisted(self, schema: Schema, listed: Schema) -> tuple[str, str]:
        """The expressions for an object's further members, without and with one before them."""
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        if (least or most is not None) and listed:
            raise _not_implemented("minProperties or maxProperties beside listed properties")
        others = schema.get("additionalProperties", True)
        if least and (others is False or (most is not None and least > most)):
            raise _not_implemented(_UNSATISFIABLE)
        if others is False:
            return '""', '""'
        key = lark.regex(_UNLISTED_KEY)
        if listed:
            key += " & ~" + lark.one_of([lark.literal(f"{name}:") for name in listed])
        member = self._rules.rule(f"{self._rules.terminal(key)} {self._value(others)}")
        return _separated(member, least, most), f'("," {member})*'

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        leading, rest = schema.get("prefixItems", [])[:most], schema.get("items", True)
        if isinstance(rest, list):
            raise _not_implemented("a list under items")
        if rest is False:
            most = len(leading)
        if most is not None and least > most:
            raise _not_implemented(_UNSATISFIABLE)
        items = '""'
        if most != len(leading):
            count = (max(0, least - len(leading)), most and most - len(leading))
            item = self._value(rest)
            items = _repeated(f'"," {item}', *count) if leading else _separated(item, *count)
        for index in reversed(range(len(leading))):
            comma = '"," ' if index else ""
            optional = "?" if index >= least else ""
            items = self._rules.rule(f"({comma}{self._value(leading[index])} {items}){optional}")
        return f'"[" {items} "]"'

    def _string(self, schema: Schema) -> str:
        """Its text may not spell the quote, at which the parser would end it."""
        patterns = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
        if "pattern" in schema:
            patterns.append(_as_whole_match(schema["pattern"]))
        if "format" in schema:
            if schema["format"] not in STANDARD_FORMATS:
                raise _not_implemented(f"the format {schema['format']!r:.80}")
            patterns.append(STANDARD_FORMATS[schema["format"]])
        with_quote = lark.regex(_ANY_TEXT + QUOTE.replace("|", "[|]") + _ANY_TEXT)
        text = self._rules.terminal(" & ".join([*map(lark.regex, patterns), f"~{with_quote}"]))
        return f"{self._quote} {text} {self._quote}"

    def _key(self, name: str) -> str:
        if _BARE_KEY.fullmatch(name):
            return lark.literal(f"{name}:")
        return f'{self._constant(name)} ":"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            if QUOTE in value:
                raise _not_implemented(f"a string that contains {QUOTE}")
            return f"{self._quote} {lark.literal(value)} {self._quote}"
        if isinstance(value, dict):
            members = [f"{self._key(key)} {self._constant(each)}" for key, each in value.items()]
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return lark.literal(json.dumps(value))


def _not_implemented(what: str) -> lark.GrammarError:
    return lark.GrammarError(f"{what} is not implemented for Gemma 4's calls")


def _any_of(expressions: list[str]) -> str:
    if not expressions:
        raise _not_implemented(_UNSATISFIABLE)
    return " | ".join(expressions)


def _assertions(schema: Any) -> Schema:
    """`schema` without its titles, descriptions and other keywords that constrain nothing."""
    if isinstance(schema, bool):
        return {} if schema else {"type": []}
    return {keyword: value for keyword, value in schema.items() if keyword in _ASSERTIONS}


def _types(schema: Schema) -> list[str]:
    types = schema.get("type", list(_PYTHON_TYPES))
    return [types] if isinstance(types, str) else types


def _intersection(schema: Schema, other: Any) -> Schema:
    """A schema for the values that fit both, if that takes no more than pooling their keywords."""
    other = _assertions(other)
    pooled = schema | other
    for group in (_OBJECT_KEYWORDS, _ARRAY_KEYWORDS):
        if schema.keys() & group and other.keys() & group:
            raise _not_implemented(f"intersecting two schemas that have {max(group)}")
    for keyword in schema.keys() & other.keys():
        if keyword == "required":
            pooled[keyword] = list(dict.fromkeys([*schema[keyword], *other[keyword]]))
        elif keyword == "type":
            pooled[keyword] = sorted(_with_integer(schema) & _with_integer(other))
        elif schema[keyword] != other[keyword]:
            raise _not_implemented(f"intersecting two schemas that have {keyword}")
    return pooled


def _with_integer(schema: Schema) -> set[str]:
    """The types that `schema` admits. Every integer is a number."""
    types = set(_types(schema))
    return types | {"integer"} if "number" in types else types


def _repeated(expression: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"({expression}){{{least},{'' if most is None else most}}}"


def _separated(item: str, least: int, most: int | None) -> str:
    """The expression for `least` to `most` of `item`, with commas between."""
    if most == 0:
        return '""'
    rest = _repeated(f'"," {item}', max(0, least - 1), most and most - 1)
    return f"({item} {rest})" + ("" if least else "?")


def _as_whole_match(pattern: str) -> str:
    """A schema's `pattern` may match anywhere in a string, but a terminal must match all of it."""
    branches = []
    for parts in _alternatives(pattern):
        before = "" if parts[:1] == ["^"] else _ANY_TEXT
        after = "" if parts[-1:] == ["$"] else _ANY_TEXT
        inner = parts[0 if before else 1 : None if after else -1]
        branches.append(f"{before}(?:{''.join(inner)}){after}")
    return "|".join(branches)


def _alternatives(pattern: str) -> Iterator[list[str]]:
    """The parts of each of a regular expression's outermost alternatives."""
    parts: list[str] = []
    depth = 0
    for part in _REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            yield parts
            parts = []
        else:
            parts.append(part)
    yield parts
