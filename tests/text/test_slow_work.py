"""Stop strings, templates and schemas that could take far more work than they should."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from jinja2.exceptions import SecurityError

from dist_specdec.config.request import make_request
from dist_specdec.protocol import ROOT
from dist_specdec.text import grammar, jinja, lark, stops
from dist_specdec.text.mask_budget import MaskBudget
from dist_specdec.text.multiples import multiples_overflow
from dist_specdec.text.stream import TextStream
from tests.builders import plan
from tests.runtime.faults import eventually
from tests.support import GEMMA
from tests.text.test_stream import byte_fallback, byte_level

pytestmark = pytest.mark.timeout(120)


def test_a_near_match_of_long_stop_strings_takes_two_searches_a_character(monkeypatch):
    searches, bisect = [], stops.bisect_left
    monkeypatch.setattr(stops, "bisect_left", lambda *given: searches.append(1) or bisect(*given))
    tokenizer = byte_level()
    stream = TextStream(tokenizer, frozenset(), [f"{'x' * 1000}{n}!" for n in range(64)])
    text = "x" * 3000 + "63!"
    ended = [stream.push(tokenizer.token_to_id(letter), may_stop=True) for letter in text]
    assert (ended.index(True), stream.take(final=True)) == (len(text) - 1, "x" * 2000)
    assert len(searches) <= 2 * len(text)


def test_a_near_match_in_byte_tokens_is_not_decoded_again_for_each(monkeypatch):
    tokenizer, decoded = byte_fallback(), []
    stream = TextStream(tokenizer, frozenset(), ["x" + "😀" * 1000])
    decode = stream._decode
    monkeypatch.setattr(stream, "_decode", lambda tokens: decoded.extend(tokens) or decode(tokens))
    ids = tokenizer.encode("😀" * 900 + "x" + "😀" * 1000, add_special_tokens=False).ids
    assert [stream.push(token, True) for token in ids].index(True) == len(ids) - 1
    assert stream.take(final=True) == "😀" * 900
    assert len(decoded) <= 4 * len(ids)


@pytest.mark.parametrize("lookup", ["m.role", "m['role']"])
def test_only_a_long_rendering_keeps_letting_go_of_the_gil(lookup, monkeypatch):
    rests = []
    monkeypatch.setattr(jinja, "time", SimpleNamespace(sleep=rests.append))
    template = "{% for m in messages %}{{ " + lookup + " }}{% endfor %}"

    def render(count):
        return "".join(jinja.render_template(template, {"messages": [{"role": "a"}] * count}))

    assert (render(9000), render(9000), rests) == ("a" * 9000, "a" * 9000, [])
    assert (render(30_000), len(rests)) == ("a" * 30_000, 101)


def test_the_sandbox_judges_an_attribute_by_its_owner():
    template = "{{ each.pop() }}"
    harmless = SimpleNamespace(pop=lambda: "a")
    assert "".join(jinja.render_template(template, {"each": harmless})) == "a"
    with pytest.raises(SecurityError):
        "".join(jinja.render_template(template, {"each": ["a"]}))


def test_a_slow_compilation_gives_way_to_the_ranks(monkeypatch):
    lowered = []
    monkeypatch.setattr(lark, "lower_priority", lowered.append)

    def compile_until_lowered():
        while not lowered:
            time.sleep(0.01)
        return threading.get_native_id()

    assert [lark._compile(compile_until_lowered)[0]] == lowered


def test_a_grammar_that_compiled_slowly_takes_no_drafts_and_is_freed_apart(monkeypatch):
    shared = grammar.Grammars(byte_fallback(), plan(GEMMA).target)
    request, letter = make_request("", {"regex": "a+"}), shared.tokenizer.token_to_id("a")
    assert list(shared.for_request(request, []).masks([letter], [ROOT])) == [ROOT, 0]
    monkeypatch.setattr(grammar, "_SLOW_COMPILATION_S", -1)
    slow = shared.for_request(request, [])
    assert list(slow.masks([letter], [ROOT])) == [ROOT]
    matcher = slow._matcher
    assert not matcher.is_error()
    del slow

    def has_failed():
        with contextlib.suppress(RuntimeError):  # the other thread is using it
            return matcher.is_error()

    eventually(has_failed)


def test_a_step_compiles_again_while_submissions_hold_every_place(monkeypatch):
    monkeypatch.setattr(grammar, "_MOST_COMPILATIONS", 1)
    shared = grammar.Grammars(byte_fallback(), plan(GEMMA).target)
    running = shared.for_request(make_request("", {"regex": "a+"}), [])
    broken = running._matcher
    with shared._compilations:
        running._rebuild_matcher([])
    assert running._matcher is not broken


def test_first_requests_that_come_together_read_the_vocabulary_once(monkeypatch):
    reads, make = [], lark.make_tokenizer

    def slowly(*given):
        reads.append(time.sleep(0.05))
        return make(*given)

    monkeypatch.setattr(lark, "make_tokenizer", slowly)
    shared = grammar.Grammars(byte_fallback(), plan(GEMMA).target)
    requests = [make_request("", {"regex": "a+"})] * 4
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(shared.for_request, requests, [[]] * 4))
    assert len(reads) == 1


def test_many_slow_masks_cost_only_the_next_tokens_their_drafts():
    budget = MaskBudget()
    for _ in range(1000):
        budget.spend(0.03)
    assert budget.is_spent
    for _ in range(150):
        budget.earn_for_token()
    assert not budget.is_spent


FIRST, SECOND = {"multipleOf": 65537}, {"multipleOf": 65539}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [FIRST, SECOND]},
        {"allOf": [{"multipleOf": 70000}, {"multipleOf": 70000}]},
        {"allOf": [{"multipleOf": 6.5537}, SECOND]},
        {"allOf": [{"multipleOf": prime} for prime in (1999, 2003, 2011)]},
        FIRST | {"$ref": "#/$defs/a", "$defs": {"a": SECOND}},
        FIRST | {"anyOf": [{"type": "null"}, SECOND]},
        {"allOf": [{"items": FIRST}, {"prefixItems": [True, SECOND]}]},
        {"allOf": [{"properties": {"a": FIRST}}, {"additionalProperties": SECOND}]},
        {"allOf": [{"patternProperties": {"^a": each}} for each in (FIRST, SECOND)]},
        {"properties": {"a": {"allOf": [{"$ref": "#"}, FIRST]}}} | SECOND,
    ],
)
def test_multiples_whose_combination_llguidance_would_get_wrong_are_refused(schema):
    with pytest.raises(lark.GrammarError, match="multipleOf"):
        lark.json_value(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [FIRST, SECOND]},
        {"allOf": [{"multipleOf": 1000}] * 4},
        {"allOf": [FIRST, {"multipleOf": 0.5}]},
        {"properties": {"a": FIRST, "b": SECOND}, "anyOf": [{"required": [n]} for n in "ab"]},
        {"allOf": [{"properties": {"a": FIRST}}, {"properties": {"b": SECOND}}]},
        {"properties": {"a": FIRST, "b": SECOND}, "$ref": "#/$defs/c", "$defs": {"c": {}}},
        {"properties": {"a": FIRST}, "patternProperties": {"^b": SECOND}},
        {"properties": {"a": FIRST, "next": {"$ref": "#"}}, "additionalProperties": SECOND},
        {"allOf": [{"prefixItems": [FIRST, True]}, {"prefixItems": [True, SECOND]}]},
    ],
)
def test_multiples_that_never_meet_or_that_fit_are_accepted(schema):
    lark.check(lark.Rules().grammar(lark.json_value(schema)))


def test_the_search_for_multiples_ends_among_countless_combinations():
    unions = [{"anyOf": [{"minimum": number}, {"maximum": number}]} for number in range(60)]
    assert not multiples_overflow({"allOf": unions, "$defs": {"a": FIRST, "b": SECOND}})
