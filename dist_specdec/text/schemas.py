"""Rewriting the JSON schemas that pydantic and its like write into ones that llguidance enforces.

A rewritten schema may admit fewer values than the user's, but never more. Whatever has no such
rewriting is left as it is, for llguidance to refuse by name.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

from dist_specdec.text.string_formats import DESCRIPTIVE_FORMATS, OTHER_FORMATS

Schema = dict[str, Any]

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ENUMERATION_KEYWORDS = {"enum", "const", "type", "title", "description"}
_ASK_NOTHING = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}

# llguidance reads a bound as a double, and writes its range in 64-bit integers.
_EXACT_INTEGERS = 2**53
_LARGEST_BOUND = 2**63 - 1024  # the last double that is such an integer
# Each keyword, with the inclusive one of its side and the sign of the values that it excludes.
_BOUNDS = {
    "minimum": ("minimum", -1),
    "maximum": ("maximum", 1),
    "exclusiveMinimum": ("minimum", -1),
    "exclusiveMaximum": ("maximum", 1),
}

# These bound the work that a short schema can cause. What exceeds them is not rewritten.
_MOST_KEYS = 1024  # that are listed for all mappings together
_MOST_TAGS = 8  # properties that are tried as a union's tag
_LARGEST_UNION = 256  # objects
_DEEPEST_UNION = 8  # references and unions that are followed in search of a tagged object


def enforceable(schema: Mapping[str, Any]) -> Schema:
    """A copy of `schema` with formats, huge bounds, tagged unions and lists of keys rewritten."""
    root = copy.deepcopy(dict(schema))
    room_for_keys = _MOST_KEYS
    for part in list(subschemas(root)):
        part.pop("discriminator", None)  # a hint, which llguidance refuses in a recursive union
        for keyword, values in _ASK_NOTHING.items():
            if keyword in part and part[keyword] in values:
                del part[keyword]
        _rewrite_format(part)
        _rewrite_bounds(part)
        room_for_keys -= _rewrite_property_names(part, root, room_for_keys)
        _rewrite_tagged_union(part, root)
    return root


def close_objects(root: Schema) -> None:
    """Forbid unlisted properties in the objects that list some and say nothing of others.

    A function cannot take an argument that it does not declare. Schemas that are intersected stay
    open, since each may list only a part of the properties.
    """
    parts = list(subschemas(root))
    if any(map(_intersects, parts)):
        return
    for part in parts:
        listed = part.get("properties")
        if not isinstance(listed, dict) or not (listed or part is root):
            continue
        has_others = part.keys() & {"patternProperties", "minProperties"}
        if not has_others and all(name in list(listed) for name in list_under(part, "required")):
            part.setdefault("additionalProperties", False)


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and all that are written inside it. References are not followed."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in (*_HOLD_SCHEMAS, *_COMBINATORS):
            yield from subschemas(schema.get(keyword))
        for keyword in _NAME_SCHEMAS:
            if isinstance(named := schema.get(keyword), dict):
                yield from subschemas(list(named.values()))


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` such as `#/$defs/Cat` points to, or None if that is not in `root`."""
    if not (isinstance(reference, str) and (reference + "/").startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def list_under(schema: Schema, keyword: str) -> list[Any]:
    """The list under `keyword`. Anything else there is for llguidance to refuse."""
    return value if isinstance(value := schema.get(keyword), list) else []


def _intersects(schema: Schema) -> bool:
    """Whether an object may have to fit, or to miss, the properties of two schemas at once."""
    branches = schema.keys() & {"anyOf", "$ref"}
    own = schema.keys() & {"properties", "required", "minProperties"}
    return "oneOf" in schema or len(list_under(schema, "allOf")) + len(branches) + bool(own) > 1


def _rewrite_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if name in DESCRIPTIVE_FORMATS:
        del schema["format"]
    elif name in OTHER_FORMATS:
        del schema["format"]
        pattern = f"^(?:{OTHER_FORMATS[name]})$"
        if "pattern" in schema:
            schema["allOf"] = [*list_under(schema, "allOf"), {"pattern": pattern}]
        else:
            schema["pattern"] = pattern


def _rewrite_bounds(schema: Schema) -> None:
    """Move each huge bound inwards, to a number that llguidance holds exactly."""
    for keyword, (inclusive, outwards) in _BOUNDS.items():
        bound = schema.get(keyword)
        if not isinstance(bound, int | float) or abs(bound) < _EXACT_INTEGERS:
            continue
        if bound * outwards < -_LARGEST_BOUND:  # every value that it admits is out of reach
            continue
        reach = float(min(bound * outwards, _LARGEST_BOUND))
        if reach > bound * outwards or (reach == bound * outwards and keyword != inclusive):
            reach = math.nextafter(reach, -math.inf)
        del schema[keyword]
        reaches: list[float] = [int(reach)]  # llguidance would misread a float's last digits
        if isinstance(other := schema.get(inclusive), int | float):
            reaches.append(other * outwards)
        schema[inclusive] = min(reaches) * outwards


def _rewrite_property_names(schema: Schema, root: Schema, room: int) -> int:
    """List a mapping's properties, if an enumeration has its keys and they fit. Returns how many.

    They refer to one schema of their values, since copies of it would multiply at each level.
    """
    keys = schema.get("propertyNames")
    if isinstance(keys, dict) and keys.keys() == {"$ref"}:
        keys = resolve(keys["$ref"], root)
    is_enumeration = isinstance(keys, dict) and keys.keys() <= _ENUMERATION_KEYWORDS
    names = [name for name in _constants(keys, root) if isinstance(name, str)]
    has_others = schema.keys() & {"properties", "patternProperties"}
    if has_others or not (is_enumeration and 0 < len(names) <= room):
        return 0
    definitions = root.setdefault("$defs", {})
    name = f"values-of-mapping-{room}"
    if not isinstance(definitions, dict) or name in definitions:
        return 0
    definitions[name] = schema.get("additionalProperties", True)
    schema["properties"] = {key: {"$ref": f"#/$defs/{name}"} for key in names}
    schema["additionalProperties"] = False
    del schema["propertyNames"]
    return len(names)


def _rewrite_tagged_union(schema: Schema, root: Schema) -> None:
    """Turn a `oneOf` into an `anyOf`, if some property tells its objects apart, and require that.

    A tag that has a default is optional, and an object without it could fit two branches.
    """
    branches: list[list[Schema]] = []
    for branch in list_under(schema, "oneOf"):
        branches.append(_objects(branch, root))
        if not branches[-1] or sum(map(len, branches)) > _LARGEST_UNION:
            return
    if "anyOf" in schema or not branches:
        return
    first = branches[0][0]["properties"]
    tags = (name for name in first if _constants(first[name], root))
    for tag in islice(tags, _MOST_TAGS):
        values = [
            [_constants(each["properties"].get(tag), root) for each in branch]
            for branch in branches
        ]
        by_branch = [{value for each in branch for value in each} for branch in values]
        are_distinct = sum(map(len, by_branch)) == len(set().union(*by_branch))
        if are_distinct and all(map(all, values)):
            for member in (each for branch in branches for each in branch):
                if tag not in (required := list_under(member, "required")):
                    member["required"] = [*required, tag]
            schema["anyOf"] = schema.pop("oneOf")
            return


def _objects(schema: Any, root: Schema) -> list[Schema]:
    """The object schemas of which `schema` is the union; none if it may be anything else."""
    found: dict[int, Schema] = {}
    level = [schema]
    for _ in range(_DEEPEST_UNION):
        inner: list[Any] = []
        for part in level:
            if not isinstance(part, dict):
                return []
            if part.get("type") == "object" and isinstance(part.get("properties"), dict):
                found[id(part)] = part
            elif "$ref" in part:
                inner.append(resolve(part["$ref"], root))
            else:
                inner += list_under(part, "oneOf") or list_under(part, "anyOf") or [None]
        level = list({id(part): part for part in inner}.values())
        if len(level) > _LARGEST_UNION:
            break
    return [] if level else list(found.values())


def _constants(schema: Any, root: Schema) -> list[Any]:
    """The strings or integers that a `const` or an `enum` allows, also behind a reference."""
    if isinstance(schema, dict) and "$ref" in schema:
        schema = resolve(schema["$ref"], root)
    if not isinstance(schema, dict):
        return []
    values = [schema["const"]] if "const" in schema else list_under(schema, "enum")
    return (
        values
        if len(values) <= _MOST_KEYS and all(isinstance(value, str | int) for value in values)
        else []
    )
