"""Finding values of `multipleOf` that llguidance would combine wrongly.

Where several apply to one number, it finds their least common multiple by way of their product,
which it holds in 32 bits and lets wrap round silently.
"""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import product
from typing import Any

from dist_specdec.text.schemas import Schema, list_under, resolve, subschemas

_LARGEST_PRODUCT = 2**32 - 1
_MOST_WORK = 200_000  # schemas that are looked at; unions that intersect have no other bound


def multiples_overflow(root: Schema) -> bool:
    """Whether some number in a value of this schema gets multiples too large to combine."""
    has_several = len(_multiples(subschemas(root))) > 1
    return has_several and any(_overflow(_multiples(meeting)) for meeting in _meetings(root))


def _multiples(schemas: Iterable[Schema]) -> list[Decimal]:
    given = [schema.get("multipleOf") for schema in schemas]
    numbers: list[Any] = [each for each in given if type(each) in (int, float)]
    return [Decimal(str(number)) for number in numbers if 0 < number < math.inf]


def _overflow(multiples: list[Decimal]) -> bool:
    """Whether a product is too large, as these are combined in turn, all scaled to integers."""
    if len(multiples) < 2:
        return False
    places = max(0, *(-int(each.normalize().as_tuple().exponent) for each in multiples))
    common = 1
    for multiple in (int(each.scaleb(places)) for each in multiples):
        if common * multiple > _LARGEST_PRODUCT:
            return True
        common = math.lcm(common, multiple)
    return False


def _meetings(root: Schema) -> Iterator[list[Schema]]:
    """Each group of schemas that one value, at any depth, may have to fit at once."""
    seen: set[frozenset[int]] = set()  # since references may lead in a circle
    # Unfinished groups: the members so far by identity, and the schemas that have yet to join.
    groups: list[tuple[dict[int, Schema], list[Any]]] = [({}, [root])]
    work = 0
    while groups:
        members, joining = groups.pop()
        joining = [each for each in joining if isinstance(each, dict) and id(each) not in members]
        following: Iterable[tuple[dict[int, Schema], list[Any]]] = ()
        if joining:
            schema = joining.pop(0)
            members = members | {id(schema): schema}
            following = ((members, way + joining) for way in _ways_to_fit(schema, root))
        elif frozenset(members) not in seen:
            seen.add(frozenset(members))
            meeting = list(members.values())
            yield meeting
            following = (({}, inner) for inner in _inner_schemas(meeting))
        for group in following:
            groups.append(group)
            work += sum(map(len, group))
            if work > _MOST_WORK:
                return


def _ways_to_fit(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """The other schemas that a value of `schema` must fit, for each choice among its unions."""
    always = [resolve(schema.get("$ref"), root), *list_under(schema, "allOf")]
    unions = filter(None, [list_under(schema, "anyOf"), list_under(schema, "oneOf")])
    return ([*always, *branches] for branches in product(*unions))


def _inner_schemas(meeting: list[Schema]) -> Iterator[list[Any]]:
    """What these schemas together ask of each property and item of their value.

    A pattern counts as one more name: it is not matched against the others.
    """
    other_properties = [schema.get("additionalProperties") for schema in meeting]
    yield other_properties
    for keyword in ("properties", "patternProperties"):
        given = (schema.get(keyword) for schema in meeting)
        tables: list[Schema] = [each if isinstance(each, dict) else {} for each in given]
        for name in dict.fromkeys(name for table in tables for name in table):
            pairs = zip(tables, other_properties, strict=True)
            yield [table.get(name, other) for table, other in pairs]
    arrays = [_items(schema) for schema in meeting]
    for index in range(max(map(len, arrays), default=0)):
        yield [items[min(index, len(items) - 1)] for items in arrays]


def _items(schema: Schema) -> list[Any]:
    """The schemas of an array's first items, and then the one for all that follow."""
    if isinstance(items := schema.get("items"), list):  # as older drafts write it
        return [*items, schema.get("additionalItems")]
    return [*list_under(schema, "prefixItems"), items]
