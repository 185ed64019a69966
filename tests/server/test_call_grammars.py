"""What the grammars of tool calls admit, against jsonschema and pydantic. No model runs."""

import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from dist_specdec.protocol import ROOT
from dist_specdec.results import Delta
from dist_specdec.server.chat_choice import ChatChoice
from dist_specdec.server.errors import ApiError
from dist_specdec.text.grammar import Grammars
from dist_specdec.text.stream import TextStream
from dist_specdec.text.string_formats import OTHER_FORMATS, STANDARD_FORMATS
from tests.server.forced_calls import is_valid
from tests.server.tool_models import (
    SYNTAXES,
    call_text,
    chat_request,
    served_model,
    tool,
    tool_folder,
)

END = 106  # the end of a turn


class Speaker:
    """Feeds tokens to the grammars of a format's requests."""

    def __init__(self, syntax, plan, folder):
        self.syntax = syntax
        self.model = served_model(plan, tool_folder(folder, syntax))
        self.grammars = Grammars(self.model.tokenizer, plan.target)
        self.thought = self.model.thought_delimiters

    def call(self, name, **arguments):
        return call_text(self.syntax, name, arguments)

    def ids(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False).ids

    def start(self, **fields):
        request = chat_request(self.model, **fields)
        return request, self.grammars.for_request(request, request.prompt)

    def admits(self, text, **fields):
        """Whether the output may be `text`, in any tokens, or a list of just these tokens."""
        _, grammar = self.start(**fields)
        is_whole = False
        for token in self.ids(text) if isinstance(text, str) else text:
            # Where text is forced, a mask has only one of the ways to cut it into tokens.
            is_other_cut = isinstance(text, str) and len(allowed(grammar.next_mask)) == 1
            if is_whole or not (is_other_cut or token in allowed(grammar.next_mask)):
                return False
            is_whole = grammar.push(token)
            if not is_whole and grammar.prepare():
                return False
        return is_whole or END in allowed(grammar.next_mask)

    def babble(self, rng, **fields):
        """The message of random legal tokens, with a liking for those that end something."""
        request, grammar = self.start(**fields)
        endings = {self.ids(text)[-1] for text in (*'"}],@. <>', '<|"|>', self.thought[1])}
        text = TextStream(self.model.tokenizer, self.model.special_ids, [], request.kept_tokens)
        for _ in range(3000):
            legal = allowed(grammar.next_mask)
            ending = sorted(legal & {END, *endings})
            token = rng.choice(ending if ending and rng.random() < 0.4 else sorted(legal))
            if token in self.grammars.stop_ids:
                break
            text.push(token, may_stop=True)
            if grammar.push(token):
                break
            assert grammar.prepare() is None
        delta = Delta(text.take(final=True), [], None, "stop", result=True)
        return ChatChoice(request, self.model).render(delta)["message"]


def allowed(mask):
    bits = bin(int.from_bytes(mask, "little"))[::-1]
    return {match.start() for match in re.finditer("1", bits)}


@pytest.fixture(scope="module")
def speakers(plan_with, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    plan = plan_with()
    return {syntax: Speaker(syntax, plan, folder / syntax) for syntax in SYNTAXES}


@pytest.fixture(params=SYNTAXES)
def speaker(request, speakers):
    return speakers[request.param]


def taking(schema, **others):
    """The fields that force a call to `f`, whose one argument `x` has this schema."""
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]} | others
    return {"tools": [tool("f", parameters)], "tool_choice": "required"}


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
SHORT = TEXT | {"minLength": 1, "maxLength": 2}
TREE = {"type": "array", "items": {"$ref": "#/properties/x"}}
CLOSED = {"type": "object", "additionalProperties": False}
SCHEMAS = [
    {},
    {"type": ["integer", "null"], "minimum": -1, "exclusiveMaximum": 12},
    {"type": "number", "multipleOf": 1.5},
    SHORT,
    TEXT | {"pattern": "^a|b$"},
    TEXT | {"pattern": r"[|^]\d/", "maxLength": 5},
    TEXT | {"format": "date"},
    {"enum": ["", "a", 1, 12, None, [1, "a"], {"a": 1}]},
    {"type": "string", "enum": ["a", 1]},
    {"const": 'a\n\\"'},
    {"anyOf": [SHORT, INTEGER, {"type": "number", "maximum": 0}]},
    {"type": "string", "anyOf": [{"maxLength": 0}, {"const": "abc"}, {"type": "null"}]},
    {"oneOf": [TEXT, {"type": "array"}]},
    {"allOf": [{"type": "number", "minimum": 1}, INTEGER]},
    TREE,
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "maxItems": 0},
    {"type": "array", "prefixItems": [INTEGER, TEXT], "minItems": 1, "items": False},
    {"type": "array", "prefixItems": [INTEGER], "items": INTEGER, "minItems": 2},
    CLOSED | {"properties": {"a": INTEGER, "b": TEXT, "c": True}},
    CLOSED | {"properties": {"a": INTEGER, "b": TEXT, "c": False}, "required": ["b"]},
    {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": TEXT},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 1},
    {"type": "object", "propertyNames": {"enum": ["a", "c"]}, "additionalProperties": INTEGER},
]
VALUES = [
    *(None, True, -2, -1, 1, 3, 12, 1.5, -0.25),
    *("", "a", "é😀", "abc", "cab", "x^1/y", 'a\n\\"', "2024-02-29", "2023-13-01"),
    *([], [1], [1, 2], [1, "a"], [1, 2, 3], [[], [[]]]),
    *({}, {"a": 1}, {"a": "a"}, {"b": "a"}, {"a": 1, "b": "a"}, {"a": 1, "c": 1}),
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_gemmas_syntax_admits_just_the_values_that_jsonschema_does(speakers, schema):
    speaker, fields = speakers["gemma4"], taking(schema)
    parameters = fields["tools"][0]["function"]["parameters"]
    admitted = [value for value in VALUES if speaker.admits(speaker.call("f", x=value), **fields)]
    assert admitted == [value for value in VALUES if is_valid({"x": value}, parameters)]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Everything(BaseModel):
    path: Path
    key: pydantic.UUID4
    signed: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
    unsigned: Annotated[int, Field(ge=0, lt=2**64)]
    real: Annotated[float, Field(gt=-1.7e308, lt=1.7e308)]
    pet: Pet
    counts: dict[Size, bool]
    secret: pydantic.SecretStr
    address: pydantic.IPvAnyAddress
    pair: tuple[bool, None]
    day: datetime.date
    odd_key: bool = Field(alias="a: {b}")


def test_random_legal_tokens_make_a_call_that_pydantic_accepts(speaker):
    fields = {"tools": [tool("f", Everything.model_json_schema())], "tool_choice": "required"}
    for seed in range(3):
        message = speaker.babble(random.Random(seed), parallel_tool_calls=False, **fields)
        (call,) = message["tool_calls"]
        Everything.model_validate_json(call["function"]["arguments"])
        assert is_valid(json.loads(call["function"]["arguments"]), Everything.model_json_schema())


def test_a_recursive_model_may_be_the_arguments(speaker):
    fields = {"tools": [tool("f", Cat.model_json_schema())], "tool_choice": "required"}
    assert speaker.admits(speaker.call("f", kind="cat"), **fields)
    assert not speaker.admits(speaker.call("f", kind="dog"), **fields)


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [2**63 - 1024, 1024 - 2**63], [2**63]),
        ({"minimum": 0, "exclusiveMaximum": 2**60}, [0, 2**60 - 128], [2**60]),
        ({"minimum": 2**53 + 1, "maximum": 2**54 + 3}, [2**53 + 2], [2**53, 2**54 + 4]),
    ],
)
def test_huge_bounds_are_never_exceeded(speaker, bounds, inside, outside):
    fields = taking(INTEGER | bounds)
    numbers = [*inside, *outside]
    assert [x for x in numbers if speaker.admits(speaker.call("f", x=x), **fields)] == inside


READERS = {
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "date-time": datetime.datetime.fromisoformat,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipvanyinterface": ipaddress.ip_interface,
    "uuid": uuid.UUID,
    "uuid1": pydantic.TypeAdapter(pydantic.UUID1).validate_python,
    "base64": pydantic.TypeAdapter(pydantic.Base64Bytes).validate_python,
}


@pytest.mark.parametrize("name", STANDARD_FORMATS | OTHER_FORMATS)
def test_each_format_compiles_and_python_reads_what_it_admits(speakers, name):
    fields = taking(TEXT | {"format": name}) | {"parallel_tool_calls": False}
    for seed in range(4 if name in READERS else 1):
        (call,) = speakers["gemma4"].babble(random.Random(seed), **fields)["tool_calls"]
        text = json.loads(call["function"]["arguments"])["x"]
        assert re.fullmatch((STANDARD_FORMATS | OTHER_FORMATS)[name], text)
        READERS.get(name, str)(text)


STRICT = [tool("f", CLOSED | {"properties": {"x": INTEGER}}, strict=True), tool("g")]
NAMED = {"type": "function", "function": {"name": "f"}}


def test_tool_choice_decides_which_calls_and_how_many(speaker):
    f, g = speaker.call("f", x=1), speaker.call("g")
    texts = ["Hi.", f, g, f + g, speaker.call("f", x="1"), speaker.call("g", y=1)]
    texts.append(speaker.call("h"))
    both = [] if speaker.syntax == "llama3" else [f + g]
    only_g = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "g"}}]}

    def admitted(**fields):
        return [text for text in texts if speaker.admits(text, tools=STRICT, **fields)]

    assert admitted(tool_choice="required") == [f, g, *both]
    assert admitted(tool_choice="required", parallel_tool_calls=False) == [f, g]
    assert admitted(tool_choice=NAMED) == [f]
    assert not speaker.admits(f + f, tools=STRICT, tool_choice=NAMED)
    assert admitted() == ["Hi.", f, g, *both, texts[5]]  # g is not strict
    allowing = {"type": "allowed_tools", "allowed_tools": only_g}
    assert admitted(tool_choice=allowing) == ["Hi.", g, texts[5]]


def test_with_a_response_format_the_answer_is_a_call_or_the_json(speaker):
    schema = CLOSED | {"properties": {"name": TEXT}, "required": ["name"]}
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    texts = [speaker.call("f", x=1), '{"name": "f"}', '{"name": "Ada"}', '{"name": 1}', "Hi."]
    admitted = [text for text in texts if speaker.admits(text, tools=STRICT, response_format=form)]
    assert admitted == texts[:3]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_thought_may_come_first_and_does_not_free_the_call(speaker, choice):
    opens, closes = speaker.thought
    fields = {"tools": STRICT, "tool_choice": choice}
    assert speaker.admits(f"{opens}Hm.{closes}{speaker.call('f', x=1)}", **fields)
    assert not speaker.admits(f"{opens}Hm.{closes}{speaker.call('f', x='1')}", **fields)
    assert not speaker.admits(f"{opens}Hm.", **fields)
    ends_thought = speaker.admits(f"{opens}Hm.{speaker.call('f', x=1)}", **fields)
    assert ends_thought == (speaker.syntax == "gemma4")


def test_a_thought_may_mention_tags_that_are_not_reserved(speakers):
    speaker = speakers["qwen"]
    thought = "<think>Use <tool_call></tool_call> tags.</think>\n\n"
    assert speaker.admits(thought + speaker.call("g"), tools=STRICT, tool_choice="required")
    assert speaker.admits(thought + "No need.", tools=STRICT)


@pytest.mark.parametrize("syntax", ["gemma4", "qwen"])
def test_ordinary_tokens_cannot_spell_their_way_round_the_grammar(speakers, syntax):
    speaker = speakers[syntax]
    opens = speaker.model.tool_format.syntax([]).opens
    spelt = [token for letter in opens for token in speaker.ids(letter)]
    assert speaker.admits(spelt[:-1], tools=STRICT)
    assert not speaker.admits(spelt, tools=STRICT)
    assert not speaker.admits([*spelt[:3], 0, *spelt[3:]], tools=STRICT)  # <pad> leaves no text
    assert speaker.admits(f"Well.{speaker.call('f', x=1)}", tools=STRICT)


def test_a_string_cannot_spell_gemmas_quote(speakers):
    speaker = speakers["gemma4"]
    before, after = speaker.call("f", x="?").split("?")

    def admits(text):
        letters = [token for letter in text for token in speaker.ids(letter)]
        return speaker.admits([*speaker.ids(before), *letters, *speaker.ids(after)], **taking(TEXT))

    assert admits('<|"|') and not admits('<|"|>')


def test_a_tree_of_drafts_gets_the_masks_of_its_paths_and_leaves_no_trace(speaker):
    opens, closes = speaker.thought
    path = speaker.ids(f"{opens}<t{closes}{speaker.call('f', x=12)}")
    _, walker = speaker.start(tools=STRICT)
    expected = {ROOT: walker.next_mask}
    for node, token in enumerate(path):
        if token not in allowed(walker.next_mask) or walker.push(token):
            break
        walker.prepare()
        expected[2 * node] = walker.next_mask
    assert len(expected) > 8
    # Each draft has a twin, which is visited after it and all that follows it.
    drafts = [token for token in path for _ in range(2)]
    parents = [2 * node - 2 if node else ROOT for node in range(len(path)) for _ in range(2)]
    expected |= {node + 1: mask for node, mask in expected.items() if node != ROOT}
    _, grammar = speaker.start(tools=STRICT)
    assert grammar.masks(drafts, parents) == expected
    assert grammar.masks(drafts, parents) == expected


def test_nested_mappings_do_not_multiply(speaker):
    schema, value = INTEGER, 1
    for _ in range(12):
        keys = {"enum": list("abcdefghij")}
        schema = {"type": "object", "propertyNames": keys, "additionalProperties": schema}
        value = {"j": value}
    assert speaker.admits(speaker.call("f", x=value), **taking(schema))
    assert not speaker.admits(speaker.call("f", x={"k": {}}), **taking(schema))


def test_128_functions_compile(speakers):
    speaker = speakers["gemma4"]  # whose grammar has the most parts
    tools = [tool(f"f{n}", CLOSED | {"properties": {"x": {"maximum": n}}}) for n in range(128)]
    fields = {"tools": tools, "tool_choice": "required"}
    assert speaker.admits(speaker.call("f127", x=127), **fields)
    assert not speaker.admits(speaker.call("f12", x=13), **fields)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (TEXT | {"format": "phone"}, "format: phone"),
        (TEXT | {"pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"oneOf": [{"maximum": 2}, {"minimum": 1}]}, "oneOf"),
        ({"properties": 1}, "properties"),
        ({"const": "x" * 2**17}, "too long"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_tool_and_keyword(speaker, schema, words):
    tools = [tool("g"), *taking(schema)["tools"]]
    with pytest.raises(ApiError, match=words) as refusal:
        speaker.start(tools=tools, tool_choice="required")
    assert (refusal.value.status, refusal.value.param) == (400, "tools[1].function.parameters")
    assert speaker.start(tools=tools)[1] is None  # nothing asks for it to be enforced


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"patternProperties": {"^a": INTEGER}}, "patternProperties"),
        ({"allOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]}, "intersecting"),
        ({"enum": ["a", "abc"], "maxLength": 1}, "maxLength beside enum"),
    ],
)
def test_what_only_json_can_enforce_is_refused_for_gemma(speakers, schema, words):
    assert speakers["qwen"].start(**taking(schema))[1]
    with pytest.raises(ApiError, match=words):
        speakers["gemma4"].start(**taking(schema))
