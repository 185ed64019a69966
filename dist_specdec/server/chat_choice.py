"""One choice of a chat, in OpenAI's shape."""

import secrets

from dist_specdec.config.request import Request
from dist_specdec.results import Delta, Logprob
from dist_specdec.server.model import ServedModel
from dist_specdec.server.rendering import IMPOSSIBLE, ChoiceRenderer
from dist_specdec.server.replies import CallPiece
from dist_specdec.server.validation import Json


class ChatChoice(ChoiceRenderer):
    """A chat's choice: a `message`, or in a stream a `delta` of one."""

    def __init__(self, request: Request, model: ServedModel) -> None:
        super().__init__(request, model)
        self._streams = request.streams

    def render(self, delta: Delta) -> Json:
        ends_itself = bool(delta.token_ids) and delta.token_ids[-1] in self._model.special_ids
        reply = self._parser.feed(delta.text, final=bool(delta.result), is_cut=not ends_itself)
        message: Json = {} if self._streams else {"role": "assistant", "refusal": None}
        if reply.content or not self._streams:
            message["content"] = reply.content or (None if reply.calls else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [self._call(piece) for piece in reply.calls]
        has_calls = self._parser.call_count and not self._parser.has_broken_call
        called = has_calls and delta.finish_reason == "stop"
        return {
            "delta" if self._streams else "message": message,
            "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }

    def _call(self, piece: CallPiece) -> Json:
        """An entry of `tool_calls`. In a stream, only a call's first has its id and its name."""
        entry: Json = {"index": piece.index} if self._streams else {}
        if piece.name is None:
            return entry | {"function": {"arguments": piece.arguments}}
        entry |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        return entry | {"function": {"name": piece.name, "arguments": piece.arguments}}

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
