"""The Jinja dialect of chat templates: a sandbox with what transformers adds to it."""

import json
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# A template is Python code, and holds the GIL. Its work is counted in look-ups, of some
# microseconds each. Gemma 4's makes millions of them for a chat of 2,000 messages.
_UNPACED_LOOKUPS = 10_000  # enough for a usual chat
_LOOKUPS_BETWEEN_RESTS = 200
_REST_S = 0.0005  # about as long as those take


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which a long rendering keeps letting go of the GIL.

    Another thread would wait 5 ms each time that it needs the GIL, which a step does often. Rests
    are taken in turn, so that any number of long renderings leave it free about half of the time.
    """

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._turn = threading.Lock()
        self._pace = _Pace()
        self._is_safe: dict[tuple[type, str], bool] = {}

    def begin_rendering(self) -> None:
        self._pace.until_rest = _UNPACED_LOOKUPS

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count_lookup()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict, which takes most of a look-up's time and depends only on the type."""
        key = (type(obj), attr)
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def _count_lookup(self) -> None:
        pace = self._pace
        pace.until_rest -= 1
        if not pace.until_rest:
            pace.until_rest = _LOOKUPS_BETWEEN_RESTS
            with self._turn:
                time.sleep(_REST_S)


class _Pace(threading.local):
    until_rest = _UNPACED_LOOKUPS  # of this thread's rendering


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def render_template(text: str, variables: Mapping[str, Any]) -> Iterator[str]:
    """What the template `text` writes, a part at a time."""
    sandbox, template = _compile(text)
    sandbox.begin_rendering()
    return template.generate(variables)


@lru_cache
def _compile(text: str) -> tuple[_Sandbox, jinja2.Template]:
    sandbox = _Sandbox()
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox, sandbox.from_string(text)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
