"""Stop strings, templates and schemas that could take far more work than they should."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest
from jinja2.exceptions import SecurityError

from dist_specdec.config.request import make_request
from dist_specdec.protocol import ROOT
from dist_specdec.text import grammar, jinja, lark, stops
from dist_specdec.text.stream import TextStream
from tests.builders import plan
from tests.runtime.faults import eventually
from tests.support import GEMMA
from tests.text.test_stream import byte_fallback, byte_level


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


def test_multiples_whose_combination_llguidance_would_get_wrong_are_refused():
    first, second = ({"multipleOf": number} for number in (65537, 65539))
    for schema in [
        {"allOf": [first, second]},
        first | {"$ref": "#/$defs/a", "$defs": {"a": second}},
        {"allOf": [{"items": first}, {"items": second}]},
        {"allOf": [{"multipleOf": 6.5537}, second]},
    ]:
        with pytest.raises(lark.GrammarError, match="multipleOf"):
            lark.json_value(schema)
    apart = {"properties": {"a": first, "b": second, "c": {"patternProperties": {"^x": {}}}}}
    apart["anyOf"] = [{"required": ["a"]}, {"required": ["b"]}]
    for schema in [apart, {"anyOf": [first, second]}, {"allOf": [first, {"multipleOf": 0.5}]}]:
        lark.check(lark.Rules().grammar(lark.json_value(schema)))
