"""Message content that is a list of text parts, which only some chat templates understand.

The others print the list as Python would, drop it or fail. Nothing in a template declares which
kind it is, and one may take parts from a user but not from a tool. So it is tried out.
"""

import itertools
import re
from collections.abc import Callable, Collection
from typing import Any

Message = dict[str, Any]

# Stands in for a part's text. A template that prints the list itself escapes the tab.
_PROBE = "probe\t{}."
_PROBES = re.compile(r"probe\t\d+\.")


def joined(content: str | list[dict[str, Any]]) -> str:
    """Content as one text, with a newline between parts."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def fit_parts(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """`messages` with parts for the roles whose parts `render` shows, and joined for the rest."""
    roles = {message["role"] for message in messages if isinstance(message.get("content"), list)}
    if not roles:
        return messages
    probes = _with_probes(messages)

    def shown(roles_with_parts: Collection[str]) -> set[str]:
        try:
            return set(_PROBES.findall(render(_join_except(probes, roles_with_parts))))
        except Exception:  # a template can raise whatever its expressions can
            return set()

    when_joined = shown(())

    def loses_nothing(roles_with_parts: Collection[str]) -> bool:
        with_parts = shown(roles_with_parts)
        return bool(with_parts) and with_parts >= when_joined

    if not loses_nothing(roles):
        roles = {role for role in roles if len(roles) > 1 and loses_nothing([role])}
    return _join_except(messages, roles)


def _with_probes(messages: list[Message]) -> list[Message]:
    """`messages` with a numbered probe as the text of each part."""
    numbers = itertools.count()
    probes = []
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            parts = [part | {"text": _PROBE.format(next(numbers))} for part in parts]
            message = message | {"content": parts}
        probes.append(message)
    return probes


def _join_except(messages: list[Message], roles: Collection[str]) -> list[Message]:
    """`messages` with the parts joined, except for `roles`. No parts at all are an empty text."""
    return [
        message | {"content": joined(content)}
        if isinstance(content := message.get("content"), list)
        and not (content and message["role"] in roles)
        else message
        for message in messages
    ]
