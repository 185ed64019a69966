"""ShareGPT's conversations: turns with `from` and `value`."""

from typing import Any

from dist_specdec.errors import RequestError

KEYS = ("conversations", "conversation")
# Keys beside a conversation that belong to its prompt, and that cannot be honoured.
UNSUPPORTED_KEYS = ("tools", "image", "images", "video", "videos", "audio", "audios")

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
}


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of ShareGPT's turns, whatever key it stands under."""
    return isinstance(value, list) and any(is_turn(each) for each in value)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "from" in value and "value" in value and "role" not in value


def prompt_messages(turns: Any) -> list[dict[str, Any]]:
    """The messages up to the user's last. What follows is the reference answer.

    Published sets have a few conversations in which no user speaks. Those give no messages, which
    the engine refuses as an empty prompt without holding up the rest.
    """
    if not isinstance(turns, list):
        raise RequestError("a conversation is a list of turns, each with 'from' and 'value'")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    return messages


def _message(turn: Any, number: int) -> dict[str, Any]:
    """One turn as a chat message. Some sets spell its keys `role` and `content` already."""
    fields = turn if isinstance(turn, dict) else {}
    speaker = fields.get("from", fields.get("role"))
    content = fields.get("value", fields.get("content"))
    if not isinstance(speaker, str) or content is None:
        raise RequestError(f"turn {number} needs a 'from' and a 'value'")
    if not (role := _ROLES.get(speaker.strip().lower())):
        raise RequestError(
            f"turn {number} is from {speaker!r:.80}; known speakers: {', '.join(_ROLES)}"
        )
    return {"role": role, "content": content}
