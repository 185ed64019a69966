"""The engine's deltas, in the shapes of OpenAI's responses and chunks."""

import codecs
import secrets
import time
from typing import Any, cast

from dist_specdec.config.request import Request
from dist_specdec.results import Delta, Logprob, Result
from dist_specdec.server.fields import Job
from dist_specdec.server.messages import Json
from dist_specdec.server.model import Model
from dist_specdec.server.replies import ReplyParser
from dist_specdec.text.grammar import PROMPT_TAIL

_PROMPT_END = 16  # tokens; enough for the opening of a thought
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_VISIBLE = ("delta", "text", "reasoning_content", "logprobs", "token_ids", "finish_reason")
_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


def chains(result: Result) -> list[int]:
    """How many drafts each round proposed."""
    return [len(cast(list[int], entry["proposed"])) for entry in result.trace or []]


class Answer:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._results, self._opened = job, dict[int, Result](), set[int]()
        kind = _ChatChoice if job.chat else _TextChoice
        self._choices = [kind(request, model) for request in job.requests]
        chat = "chat.completion.chunk" if job.streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if job.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if job.chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        """A chat's choice opens with its role alone: OpenAI's client, gathering a stream, would
        count that chunk's logprobs twice. A delta that leaves nothing to see makes no chunk.
        """
        choices = [self._choice(index, delta)]
        if self._job.chat and index not in self._opened:
            self._opened.add(index)
            choices.insert(0, {"index": index} | _OPENING)
        head = self._head | ({"usage": None} if self._job.with_usage else {})
        return [head | {"choices": [each]} for each in choices if any(map(each.get, _VISIBLE))]

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def whole(self, deltas: dict[int, Delta]) -> Json:
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def _choice(self, index: int, delta: Delta) -> Json:
        choice = {"index": index} | self._choices[index].render(delta)
        if self._job.with_ids:
            choice["token_ids"] = delta.token_ids
        if result := delta.result:
            self._results[index], choice["seed"] = result, result.seed
            if self._job.with_ids:
                choice["prompt_token_ids"] = result.prompt_token_ids
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        results = [self._results[index] for index in sorted(self._results)]
        firsts = results[:: self._job.n]
        prompt = sum(len(result.prompt_token_ids) for result in firsts)
        completion = sum(len(result.token_ids) for result in results)
        accepted = sum(sum(result.stats.accepted) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.stats.cached_tokens for r in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(sum(chains(r)) for r in results) - accepted,
            },
        }


class _Choice:
    def __init__(self, request: Request, model: Model) -> None:
        self._model, self._prompt = model, cast(list[int], request.prompt)
        if literal := request.params.json_schema is not None:  # begin where the grammar does
            names = map(model.tokenizer.id_to_token, self._prompt[-PROMPT_TAIL:])
            end = "".join(name for name in names if name in request.marks)
        else:
            end = model.tokenizer.decode(self._prompt[-_PROMPT_END:], skip_special_tokens=False)
        self._parser = ReplyParser(request.marks, end, literal)

    def render(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        data = self._model.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, spelt as OpenAI spells it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _ChatChoice(_Choice):
    def __init__(self, request: Request, model: Model) -> None:
        super().__init__(request, model)
        self._streams, self._calls = request.streams, 0

    def render(self, delta: Delta) -> Json:
        reply = self._parser.feed(delta.text, final=bool(delta.result))
        message: Json = {} if self._streams else {"role": "assistant"}
        if reply.content or not self._streams:
            message["content"] = reply.content or (None if reply.calls else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        for call in reply.calls:
            entry: Json = {"index": self._calls} if self._streams else {}
            entry |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            entry["function"] = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append(entry)
            self._calls += 1
        called = self._calls and delta.finish_reason == "stop"
        return {
            "delta" if self._streams else "message": message,
            "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }

    def _logprobs(self, positions: list[Logprob]) -> Json:
        content = [
            self._entry(each.token_id, each.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in each.top.items()]}
            for each in positions
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._model.token_bytes(token))
        return {"token": self._name(token), "logprob": max(_IMPOSSIBLE, logprob), "bytes": data}


class _TextChoice(_Choice):
    def __init__(self, request: Request, model: Model) -> None:
        super().__init__(request, model)
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
        self._first: int | None = None  # of the tokens that have text
        self._begun = False

    def render(self, delta: Delta) -> Json:
        reply = self._parser.feed(self._spaced(delta), final=bool(delta.result))
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        choice = {"text": reply.content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return choice | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})

    def _spaced(self, delta: Delta) -> str:
        """A completion's text must be ready to append to its prompt."""
        if self._first is None:
            self._first = next((t for t in delta.token_ids if t not in self._model.special), None)
        if self._begun or self._first is None or not delta.text:
            return delta.text
        self._begun = True
        return " " * self._model.lost_space(self._prompt, self._first) + delta.text

    def _logprobs(self, positions: list[Logprob]) -> dict[str, list[Any]]:
        return {
            "tokens": [self._name(each.token_id) for each in positions],
            "token_logprobs": [max(_IMPOSSIBLE, each.logprob) for each in positions],
            "top_logprobs": [self._top(each) for each in positions],
            "text_offset": [self._advance(each.token_id) for each in positions],
        }

    def _top(self, position: Logprob) -> dict[str, float]:
        """With the chosen token. Of two tokens that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (position.top | {position.token_id: position.logprob}).items():
            top.setdefault(self._name(token), max(_IMPOSSIBLE, logprob))
        return top

    def _advance(self, token: int) -> int:
        """Where the token starts in the choice's text."""
        start = self._offset
        if token not in self._model.special:
            self._offset += len(self._decoder.decode(self._model.token_bytes(token)))
        return start
