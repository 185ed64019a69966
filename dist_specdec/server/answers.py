"""The engine's deltas, in the shapes of OpenAI's responses and chunks."""

import secrets
import time
from collections import Counter

from dist_specdec.protocol import depths_of
from dist_specdec.results import Delta, Result
from dist_specdec.server.chat_choice import ChatChoice
from dist_specdec.server.model import ServedModel
from dist_specdec.server.parsing import ParsedRequest
from dist_specdec.server.text_choice import TextChoice
from dist_specdec.server.validation import Json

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
        kind = ChatChoice if parsed.chat else TextChoice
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
