"""Writing grammars in llguidance's dialect of Lark, and having llguidance compile them.

llguidance comes with the `serve` extra, so it is imported only when a request needs it.
"""

import json
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from dist_specdec.text.multiples import multiples_overflow
from dist_specdec.text.priority import lower_priority
from dist_specdec.text.schemas import enforceable

# A grammar's first line, if text that it dictates may be cut into tokens in any way.
ANY_TOKENIZATION = '%llguidance {"no_forcing": true}\n'

_STACK_BYTES = 256 << 20  # several times what the longest schema that is allowed can use
_stack_lock = threading.Lock()
_QUICK_COMPILATION_S = 0.1  # one that takes longer gives way to the ranks
_ILLEGAL_TOKEN = 2**31  # beyond any vocabulary
_LONGEST_PROBLEM = 300  # characters
_PLACE = re.compile(r"^(at \d+\(\d+\): |failed to compile JSON schema: )+")
# On one line, because a weak model can spend all of its tokens on optional white space.
_LAYOUT = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


class GrammarError(ValueError):
    """Something cannot be enforced. Its catcher knows which parameter or tool to name."""


def literal(text: str) -> str:
    """The expression for exactly `text`."""
    return json.dumps(text)


def token(number: int) -> str:
    """The expression for one token, which no spelling of its text can stand in for."""
    return f"<[{number}]>"


def regex(pattern: str) -> str:
    r"""The expression for what `pattern` matches whole. Its `\d` and `\w` are ASCII's."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which llguidance would drop
        raise GrammarError("a regular expression has a fault: it ends with a backslash")
    try:
        return f"/{_llguidance().regex_to_lark(pattern, 'dw')}/"
    except UnicodeEncodeError:
        raise GrammarError("it is not valid Unicode") from None


def one_of(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_value(schema: Mapping[str, Any]) -> str:
    """The expression for JSON text that fits `schema`."""
    own_options = schema.get("x-guidance")  # llguidance's keyword for them
    options = (own_options if isinstance(own_options, dict) else {}) | _LAYOUT
    rewritten = enforceable(schema)
    if multiples_overflow(rewritten):
        raise GrammarError("values of multipleOf that apply together are too large to combine")
    return "%json " + json.dumps(rewritten | {"x-guidance": options})


class Rules:
    """A grammar that is being written: its rules and terminals, under names that it makes up."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}  # by name
        self._names: dict[tuple[str, str], str] = {}  # by kind and definition

    def rule(self, definition: str) -> str:
        """The name of a rule for `definition`."""
        return self._named("rule", definition)

    def terminal(self, definition: str) -> str:
        """The name of a terminal, which has only regular expressions and may intersect them."""
        return self._named("TERMINAL", definition)

    def declare(self) -> str:
        """The name of a rule to `define` later, so that its definition can refer to it."""
        name = f"rule_{len(self._definitions)}"
        self._definitions[name] = ""
        return name

    def define(self, name: str, definition: str) -> None:
        self._definitions[name] = definition

    def grammar(self, start: str) -> str:
        """The whole text, in which `start` is the expression for the output."""
        definitions = {"start": start} | self._definitions
        return "".join(f"{name}: {definition}\n" for name, definition in definitions.items())

    def _named(self, kind: str, definition: str) -> str:
        name = self._names.setdefault((kind, definition), f"{kind}_{len(self._definitions)}")
        self._definitions[name] = definition
        return name


def make_tokenizer(saved: str, vocab: int, ends: list[int]) -> Any:
    """An `LLTokenizer`, from the text of a tokenizer.json."""
    return _llguidance().LLTokenizer(saved, vocab, ends or None)


def make_matcher(tokenizer: Any, grammar: str) -> tuple[Any, float]:
    """An `LLMatcher` at the start of `grammar`, and the processor time that it took to compile.

    The matcher reports a faulty grammar by `is_error`.
    """
    return _compile(partial(_llguidance().LLMatcher, tokenizer, grammar, log_level=0))


def free_apart(matcher: Any, owner: object) -> None:
    """Have a thread free a large matcher's memory once `owner` is gone, without holding the GIL.

    Dropping it would hold the GIL for tenths of a second, and so stall every request's step.
    """
    gone: queue.SimpleQueue[None] = queue.SimpleQueue()  # its `put` is safe in a finaliser
    weakref.finalize(owner, gone.put, None).atexit = False

    def free() -> None:
        gone.get()
        _fail_without_the_gil(matcher)

    threading.Thread(target=free, daemon=True).start()


def _fail_without_the_gil(matcher: Any) -> None:
    """Give a matcher an illegal token, at which it fails and frees its memory.

    llguidance releases the GIL only for a batch of two matchers or more. So a copy goes with it,
    which is cheap, since it shares the large part.
    """
    batch = [(each, _ILLEGAL_TOKEN) for each in (matcher, matcher.deep_copy())]
    _llguidance().LLExecutor(1).consume_token_par(batch)


def check(grammar: str) -> None:
    """Raise `GrammarError` unless `grammar` compiles."""
    error, _ = _compile(partial(_llguidance().LLMatcher.validate_grammar, grammar))
    if error:
        raise GrammarError(problem(error))


def problem(error: str) -> str:
    """One of llguidance's errors in a line, without the places in a grammar that no user wrote."""
    first, *rest = error.split("\n")
    first = _PLACE.sub("", first)
    if causes := [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]:
        first = f"a regular expression has a fault: {causes[0]}"
    return "it allows no token" if first in ("", "NoExtensionBias") else first[:_LONGEST_PROBLEM]


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise GrammarError("it needs llguidance; install the `serve` extra") from None
    return llguidance


def _compile(call: Callable[[], Any]) -> tuple[Any, float]:
    """Run `call` on a thread with a large stack. Returns its value and its processor time.

    llguidance follows `$ref`s by recursion, and an overflow would end the whole process. It
    releases the GIL meanwhile.
    """

    def timed() -> tuple[Any, float]:
        began = time.thread_time()
        return call(), time.thread_time() - began

    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                thread_id = pool.submit(threading.get_native_id)
            finally:
                threading.stack_size(usual)
        future = pool.submit(timed)
        if wait([future], _QUICK_COMPILATION_S).not_done:
            lower_priority(thread_id.result())
        try:
            return future.result()
        except ValueError as error:
            raise GrammarError(problem(str(error))) from None
