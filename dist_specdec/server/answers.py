"""The engine's deltas, in the shapes of OpenAI's responses and chunks."""

import secrets
import time
from collections import Counter

from dist_specdec.protocol import depths_of
from dist_specdec.results import Delta, Result
from dist_specdec.server.chat_choice import ChatChoice
from dist_specdec.server.model import ServedModel
from dist_specdec.server.parsing import ParsedRequest
from dist_specdec.server.prompt_logprobs import render_prompt_logprobs
from dist_specdec.server.rendering import ChoiceRenderer
from dist_specdec.server.text_choice import TextChoice
from dist_specdec.server.validation import Json

# A chunk is sent only if its choice has something under one of these keys.
_VISIBLE = (
    *("delta", "text", "reasoning_content", "finish_reason"),
    *("logprobs", "prompt_logprobs", "token_ids"),
)
_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


def proposed_by_depth(result: Result) -> Counter[int]:
    """How many drafts its rounds proposed at each depth."""
    return Counter(depth for entry in result.trace or [] for depth in depths_of(entry["parents"]))


class Answer:
    """Renders one HTTP request's response, whole or as a stream's chunks, for its handler."""

    def __init__(self, parsed: ParsedRequest, model: ServedModel) -> None:
        self._parsed = parsed
        self._model = model
        self._results: dict[int, Result] = {}  # of the choices that have ended
        self._generated: dict[int, int] = {}  # tokens so far, of the choices that have begun
        self._fingerprints: set[str] = set()  # of the choices that have ended
        self._choices = [self._renderer(index) for index in range(len(parsed.requests))]
        chat_object = "chat.completion.chunk" if parsed.streams else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if parsed.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if parsed.chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    def repeats_a_prompt(self, deltas: dict[int, Delta]) -> bool:
        """Whether these deltas bring a prompt's text or logprobs, which take long to render."""
        asked = bool(self._parsed.echoes) or self._parsed.prompt_logprobs is not None
        return asked and not deltas.keys() <= self._generated.keys()

    def chunks(self, deltas: dict[int, Delta]) -> list[Json]:
        """The chunks for a delta of each of some choices. One with nothing to see gets none.

        A chat's choice opens with its role alone: OpenAI's client, gathering a stream, would count
        that chunk's logprobs twice.
        """
        chunks = []
        for index, delta in deltas.items():
            if self._parsed.chat and index not in self._generated:
                opening = self._chunk({"index": index} | _OPENING, delta)
                chunks.append(opening | (self._prompt_logprobs(delta) if index == 0 else {}))
            choice = self._choice(index, delta)
            if any(map(choice.get, _VISIBLE)):
                chunks.append(self._chunk(choice, delta))
        return chunks

    def usage_chunk(self) -> Json:
        return self._stamped(self._fingerprints) | {"choices": [], "usage": self._usage()}

    def whole(self, deltas: dict[int, Delta]) -> Json:
        """The response that is not streamed, from each choice's one delta."""
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        response = self._stamped(self._fingerprints) | {"choices": choices, "usage": self._usage()}
        return response | (self._prompt_logprobs(deltas[0]) if self._parsed.chat else {})

    def _renderer(self, index: int) -> ChoiceRenderer:
        parsed = self._parsed
        if parsed.chat:
            return ChatChoice(parsed.requests[index], self._model)
        echo = parsed.echoes[index // parsed.n] if parsed.echoes else None
        return TextChoice(parsed.requests[index], self._model, echo)

    def _stamped(self, fingerprints: set[str]) -> Json:
        """The envelope with its `system_fingerprint`, unless an update came between two choices."""
        if len(fingerprints) > 1:
            return self._envelope
        return self._envelope | {"system_fingerprint": min(fingerprints)}

    def _chunk(self, choice: Json, delta: Delta) -> Json:
        """A choice in its envelope. Continuous usage counts that choice alone, as in vLLM."""
        chunk = self._stamped({delta.fingerprint}) | {"choices": [choice]}
        if self._parsed.continuous_usage:
            prompt = self._parsed.requests[choice["index"]].prompt
            chunk["usage"] = _token_counts(len(prompt), self._generated.get(choice["index"], 0))
        elif self._parsed.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, index: int, delta: Delta) -> Json:
        choice = {"index": index} | self._choices[index].render(delta)
        if not self._parsed.chat and index not in self._generated:
            choice |= self._prompt_logprobs(delta)
        self._generated[index] = self._generated.get(index, 0) + len(delta.token_ids)
        if self._parsed.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if result := delta.result:
            self._results[index] = result
            self._fingerprints.add(delta.fingerprint)
            choice["seed"] = result.seed
            if self._parsed.return_token_ids:
                choice["prompt_token_ids"] = result.prompt_token_ids
        return choice

    def _prompt_logprobs(self, first: Delta) -> Json:
        """The field of that name, if it is asked for, from a choice's first delta.

        vLLM has it in each choice of a completion, but once beside a chat's choices.
        """
        if (top_count := self._parsed.prompt_logprobs) is None:
            return {}
        return {"prompt_logprobs": render_prompt_logprobs(first, top_count, self._model)}

    def _usage(self) -> Json:
        """OpenAI's `usage`. A prompt counts once, however many choices it has."""
        results = [self._results[index] for index in sorted(self._results)]
        first_choices = results[:: self._parsed.n]
        prompt = sum(len(result.prompt_token_ids) for result in first_choices)
        cached = sum(result.stats.cached_tokens for result in first_choices)
        completion = sum(len(result.token_ids) for result in results)
        proposed = sum(proposed_by_depth(result).total() for result in results)
        accepted = sum(sum(result.stats.accepted) for result in results)
        return _token_counts(prompt, completion) | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": proposed - accepted,
            },
        }


def _token_counts(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
