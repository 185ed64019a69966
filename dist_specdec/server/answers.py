"""The engine's deltas, in the shapes of OpenAI's responses and chunks."""

import codecs
import secrets
import time
from collections import Counter
from typing import Any, cast

from dist_specdec.config.request import Request
from dist_specdec.protocol import depths_of
from dist_specdec.results import Delta, Logprob, Result
from dist_specdec.server.model import ServedModel
from dist_specdec.server.parsing import ParsedRequest
from dist_specdec.server.replies import ReplyParser
from dist_specdec.server.validation import Json
from dist_specdec.text.thoughts import PROMPT_TAIL

_PROMPT_END = 16  # tokens; enough for the opening of a thought
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
# A chunk is sent only if its choice has something under one of these keys.
_VISIBLE = ("delta", "text", "reasoning_content", "logprobs", "token_ids", "finish_reason")
_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


def proposed_by_depth(result: Result) -> Counter[int]:
    """How many drafts its rounds proposed at each depth."""
    return Counter(depth for entry in result.trace or [] for depth in depths_of(entry["parents"]))


class Answer:
    """Renders one HTTP request's response, whole or as a stream's chunks, for its handler."""

    def __init__(self, parsed: ParsedRequest, model: ServedModel) -> None:
        self._parsed = parsed
        self._results: dict[int, Result] = {}  # of the choices that have ended
        self._opened: set[int] = set()  # the choices whose role has been sent
        kind = _ChatChoice if parsed.chat else _TextChoice
        self._choices = [kind(request, model) for request in parsed.requests]
        chat_object = "chat.completion.chunk" if parsed.streams else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if parsed.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if parsed.chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        """The chunks for a delta of choice `index`; none if it leaves nothing to see.

        A chat's choice opens with its role alone: OpenAI's client, gathering a stream, would count
        that chunk's logprobs twice.
        """
        choices = [self._choice(index, delta)]
        if self._parsed.chat and index not in self._opened:
            self._opened.add(index)
            choices.insert(0, {"index": index} | _OPENING)
        envelope = self._envelope | ({"usage": None} if self._parsed.include_usage else {})
        visible = [choice for choice in choices if any(map(choice.get, _VISIBLE))]
        return [envelope | {"choices": [choice]} for choice in visible]

    def usage_chunk(self) -> Json:
        return self._envelope | {"choices": [], "usage": self._usage()}

    def whole(self, deltas: dict[int, Delta]) -> Json:
        """The response that is not streamed, from each choice's one delta."""
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def _choice(self, index: int, delta: Delta) -> Json:
        choice = {"index": index} | self._choices[index].render(delta)
        if self._parsed.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if result := delta.result:
            self._results[index] = result
            choice["seed"] = result.seed
            if self._parsed.return_token_ids:
                choice["prompt_token_ids"] = result.prompt_token_ids
        return choice

    def _usage(self) -> Json:
        """OpenAI's `usage`. A prompt counts once, however many choices it has."""
        results = [self._results[index] for index in sorted(self._results)]
        first_choices = results[:: self._parsed.n]
        prompt = sum(len(result.prompt_token_ids) for result in first_choices)
        cached = sum(result.stats.cached_tokens for result in first_choices)
        completion = sum(len(result.token_ids) for result in results)
        proposed = sum(proposed_by_depth(result).total() for result in results)
        accepted = sum(sum(result.stats.accepted) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": proposed - accepted,
            },
        }


class _Choice:
    """Renders one choice's deltas, in order, as entries of `choices`."""

    def __init__(self, request: Request, model: ServedModel) -> None:
        self._model = model
        self._prompt = cast(list[int], request.prompt)
        follows_schema = request.params.json_schema is not None
        if follows_schema:  # begin where the grammar does
            names = map(model.tokenizer.id_to_token, self._prompt[-PROMPT_TAIL:])
            end = "".join(name for name in names if name in request.kept_tokens)
        else:
            end = model.tokenizer.decode(self._prompt[-_PROMPT_END:], skip_special_tokens=False)
        self._parser = ReplyParser(
            request.kept_tokens,
            call_syntax=model.tool_format.syntax if model.tool_format else None,
            prompt_end=end,
            follows_schema=follows_schema,
        )

    def render(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _token_text(self, token: int) -> str:
        data = self._model.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, spelt as OpenAI spells it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _ChatChoice(_Choice):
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
            "logprob": max(_IMPOSSIBLE, logprob),
            "bytes": data,
        }


class _TextChoice(_Choice):
    """A completion's choice: `text`, with logprobs in that route's own layout."""

    def __init__(self, request: Request, model: ServedModel) -> None:
        super().__init__(request, model)
        self._offset = 0  # characters of the tokens whose logprobs have been rendered
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._first_token: int | None = None  # of the tokens that have text
        self._begun = False

    def render(self, delta: Delta) -> Json:
        reply = self._parser.feed(self._spaced(delta), final=bool(delta.result))
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        choice = {"text": reply.content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return choice | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})

    def _spaced(self, delta: Delta) -> str:
        """The delta's text, with any first space put back, so that it can follow the prompt."""
        if self._first_token is None:
            with_text = (token for token in delta.token_ids if token not in self._model.special_ids)
            self._first_token = next(with_text, None)
        if self._begun or self._first_token is None or not delta.text:
            return delta.text
        self._begun = True
        if self._model.lost_space(self._prompt, self._first_token):
            return " " + delta.text
        return delta.text

    def _logprobs(self, positions: list[Logprob]) -> dict[str, list[Any]]:
        return {
            "tokens": [self._token_text(position.token_id) for position in positions],
            "token_logprobs": [max(_IMPOSSIBLE, position.logprob) for position in positions],
            "top_logprobs": [self._top(position) for position in positions],
            "text_offset": [self._advance(position.token_id) for position in positions],
        }

    def _top(self, position: Logprob) -> dict[str, float]:
        """The top logprobs and the chosen token's, by text. Of two alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (position.top | {position.token_id: position.logprob}).items():
            top.setdefault(self._token_text(token), max(_IMPOSSIBLE, logprob))
        return top

    def _advance(self, token: int) -> int:
        """Move past a token, and return where it starts in the choice's text."""
        start = self._offset
        if token not in self._model.special_ids:
            self._offset += len(self._decoder.decode(self._model.token_bytes(token)))
        return start
