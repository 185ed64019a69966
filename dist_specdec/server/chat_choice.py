"""One choice of a chat, in OpenAI's shape."""

import secrets

from dist_specdec.config.request import Request
from dist_specdec.results import Delta, Logprob
from dist_specdec.server.model import ServedModel
from dist_specdec.server.rendering import IMPOSSIBLE, ChoiceRenderer
from dist_specdec.server.validation import Json


class ChatChoice(ChoiceRenderer):
    """A chat's choice: a `message`, or in a stream a `delta` of one."""

    def __init__(self, request: Request, model: ServedModel) -> None:
        super().__init__(request, model)
        self._streams = request.streams
        self._call_count = 0

    def render(self, delta: Delta) -> Json:
        reply = self._parser.feed(delta.text, final=bool(delta.result))
        message: Json = {} if self._streams else {"role": "assistant"}
        if reply.content or not self._streams:
            message["content"] = reply.content or (None if reply.calls else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        for call in reply.calls:
            entry: Json = {"index": self._call_count} if self._streams else {}
            entry |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            entry["function"] = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append(entry)
            self._call_count += 1
        called = self._call_count and delta.finish_reason == "stop"
        return {
            "delta" if self._streams else "message": message,
            "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }

    def _logprobs(self, positions: list[Logprob]) -> Json:
        content = [
            self._entry(position.token_id, position.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in position.top.items()]}
            for position in positions
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._model.token_bytes(token))
        return {
            "token": self._token_text(token),
            "logprob": max(IMPOSSIBLE, logprob),
            "bytes": data,
        }
