"""Trying a format on a chat template, since one that knows nothing of tools drops them silently."""

from dist_specdec.errors import RequestError
from dist_specdec.server.tool_formats.interface import ToolFormat
from dist_specdec.server.validation import Json

DECLARED = "probe_declared"  # the name of the tool that is offered
CALLED = "probe_called"  # the name of the function that was called
RESULT = "probe_result"
QUESTION = {"role": "user", "content": "?"}

_TOOL = {"type": "function", "function": {"name": DECLARED, "description": "", "parameters": {}}}
_CALL = {"id": "a", "type": "function", "function": {"name": CALLED, "arguments": {}}}
_CHAT: list[Json] = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": RESULT, "tool_call_id": "a", "name": CALLED},
]


def render_probe(candidate: ToolFormat) -> str:
    """The prompt for a chat with a tool, a call and its result; empty if the tool is not in it."""
    try:
        messages = candidate.arrange_history(_CHAT)
        text = candidate.template.render(messages, candidate.declare([_TOOL]))
    except RequestError:
        return ""
    return text if DECLARED in text else ""
