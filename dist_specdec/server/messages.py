"""OpenAI's messages and tools, checked and put as a chat template takes them."""

import json
import re
from typing import Any

from dist_specdec.server.errors import invalid, unsupported
from dist_specdec.server.options import MAX_MESSAGES, MAX_TOOLS

Json = dict[str, Any]

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_THOUGHT_KEYS = ("reasoning_content", "reasoning")
_KEYS = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("tool_calls", *_THOUGHT_KEYS, "annotations", "parsed"),
    "tool": ("tool_call_id",),
}


def read_messages(given: Any) -> list[Json]:
    if not (isinstance(given, list) and 1 <= len(given) <= MAX_MESSAGES):
        raise invalid("messages", f"must be a list of 1 to {MAX_MESSAGES} messages")
    messages: list[Json] = []
    unanswered: dict[str, str] = {}  # the last assistant message's calls: names by id
    for index, each in enumerate(given):
        where = f"messages[{index}]"
        each = _object(each, where)
        if not isinstance(role := each.get("role"), str) or role not in _KEYS:
            raise invalid(f"{where}.role", f"must be one of {', '.join(_KEYS)}")
        if stray := each.keys() - {"role", "content", "name", *_KEYS[role]}:
            raise unsupported(f"{where}.{min(stray):.80}", f"a {role} message has no such field")
        content = each.get("content", "" if role == "assistant" else None)
        message: Json = {
            "role": "system" if role == "developer" else role,
            "content": _content(content, f"{where}.content"),
        }
        for key in each.keys() & {"name", "tool_call_id", *_THOUGHT_KEYS}:
            message[key] = _text(each, key, where)
        if role == "tool":
            if (name := unanswered.pop(each.get("tool_call_id", ""), None)) is None:
                raise invalid(f"{where}.tool_call_id", "must name a call of the message before")
            message["name"] = name
        else:
            calls = _calls(each.get("tool_calls", []), f"{where}.tool_calls")
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
            message |= {"tool_calls": calls} if calls else {}
        messages.append(message)
    return messages


def fold_results(messages: list[Json]) -> list[Json]:
    """For Gemma 4's first template, which takes results only inside the message that called."""
    folded: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            result = {"name": message["name"], "response": message["content"]}
            folded[-1].setdefault("tool_responses", []).append(result)
        else:
            folded.append(dict(message))
    return folded


def read_tools(given: Any) -> list[Json]:
    if not (isinstance(given, list) and len(given) <= MAX_TOOLS):
        raise invalid("tools", f"must be a list of at most {MAX_TOOLS} tools")
    tools = []
    for index, each in enumerate(given):
        where = f"tools[{index}].function"
        function = _function(each, f"tools[{index}]")
        if function.pop("strict", False):
            raise unsupported(f"{where}.strict", "arguments are not held to their schema")
        if "description" in function:
            _text(function, "description", where)
        _object(function.get("parameters", {}), f"{where}.parameters")
        tools.append({"type": "function", "function": function})
    return tools


def _calls(given: Any, where: str) -> list[Json]:
    if not isinstance(given, list):
        raise invalid(where, "must be a list")
    calls = []
    for index, each in enumerate(given):
        function = _function(each, place := f"{where}[{index}]")
        try:
            # A template would print a string as it is, which is not the model's own syntax.
            arguments = json.loads(_text(function, "arguments", f"{place}.function") or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise invalid(f"{place}.function.arguments", "must be a JSON object, as text")
        function = {"name": function["name"], "arguments": arguments}
        calls.append({"id": _text(each, "id", place), "type": "function", "function": function})
    return calls


def _function(given: Any, where: str) -> Json:
    if _object(given, where).get("type", "function") != "function":
        raise unsupported(f"{where}.type", "only functions are")
    function = _object(given.get("function"), where := f"{where}.function")
    if not _NAME.fullmatch(_text(function, "name", where)):
        raise invalid(f"{where}.name", "must be 1 to 128 letters, digits, dots, _ or -")
    return function


def _content(given: Any, where: str) -> str:
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise invalid(where, "must be a string or a list of text parts")
    for index, part in enumerate(given):
        if _object(part, f"{where}[{index}]").get("type") != "text":
            raise unsupported(f"{where}[{index}].type", "the model takes only text")
    return "".join(_text(part, "text", f"{where}[{index}]") for index, part in enumerate(given))


def _object(given: Any, where: str) -> Json:
    """Without its nulls, which clients send for what they leave out."""
    if not isinstance(given, dict):
        raise invalid(where, "must be an object")
    return {key: value for key, value in given.items() if value is not None}


def _text(holder: Json, key: str, where: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise invalid(f"{where}.{key}", "must be a string")
    return value
