"""Structured output: which tokens a JSON schema allows next, also after drafts not yet accepted."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

from tokenizers import Tokenizer

from dist_specdec.config.plan import Checkpoint
from dist_specdec.errors import RequestError

PROMPT_TAIL = 4  # a template that opens or closes a thought does so in its last tokens
_THOUGHT_MARKS = [("<|channel>", "<channel|>"), ("<think>", "</think>")]
_STACK_BYTES = 256 << 20  # several times what the longest schema that is allowed can use
_stack_lock = threading.Lock()
# On one line, because a weak model can spend all of its tokens on optional white space.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


class _Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()


class Grammars:
    """What all of a target's grammars share. llguidance is loaded with the first schema."""

    def __init__(self, tokenizer: Tokenizer, target: Checkpoint) -> None:
        self._tokenizer, self.stop_ids = tokenizer, target.stop_ids
        self._size = max(target.shape.vocab, tokenizer.get_vocab_size())
        pairs = [tuple(map(tokenizer.token_to_id, marks)) for marks in _THOUGHT_MARKS]
        self.opens, self.closes = next((pair for pair in pairs if None not in pair), (None, None))

    @cached_property
    def _words(self) -> Any:
        from llguidance import LLTokenizer

        ends = sorted(token for token in self.stop_ids if token < self._size)
        return LLTokenizer(self._tokenizer.to_str(), self._size, ends or None)

    @cached_property
    def all_but_stops(self) -> bytes:
        allowed = (1 << self._size) - 1 & ~sum(1 << token for token in self.stop_ids)
        return allowed.to_bytes(-(-self._size // 8), "little")

    def matcher(self, schema: Mapping[str, Any]) -> Any:
        try:
            from llguidance import LLMatcher

            source = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_LAYOUT)
            return _on_deep_stack(partial(LLMatcher, self._words, source, log_level=0))
        except ImportError:
            raise RequestError("json_schema needs llguidance; install the `serve` extra") from None
        except ValueError as error:
            raise RequestError(f"json_schema cannot be used: {error}") from None


def _on_deep_stack(call: Callable[[], Any]) -> Any:
    """llguidance follows `$ref`s by recursion, and an overflow would end the whole process."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(call)
            finally:
                threading.stack_size(usual)
        return future.result()


class Grammar:
    """One request's place in its schema. A mask has a bit a token, lowest first.

    A model that thinks does so freely, and the schema starts where the thought ends.
    """

    def __init__(self, shared: Grammars, schema: Mapping[str, Any], prompt: Sequence[int]) -> None:
        self._shared, self._schema, self._matcher = shared, schema, shared.matcher(schema)
        self._answer: list[int] = []
        marks = [t for t in prompt[-PROMPT_TAIL:] if t in (shared.opens, shared.closes)]
        self._phase = _Phase.ANSWERING
        if marks[-1:] == [shared.opens]:
            self._phase = _Phase.THINKING
        elif shared.opens is not None and not marks:
            self._phase = _Phase.MAY_THINK
        self._next = b""
        if self._mask(_Phase.ANSWERING) is None or self.prepare():
            raise RequestError(f"json_schema cannot be used: {self._problem()}")

    def push(self, token: int) -> bool:
        """Commit a token that its mask allowed. True if that completes the answer."""
        self._phase, answers = self._advance(self._phase, token)
        self._answer += [token] * answers
        return self._complete()

    def prepare(self) -> RequestError | None:
        """Work out the next mask, after a round's tokens. Returns why there is none, if so."""
        self._next = self._mask(self._phase) or b""
        return None if self._next else RequestError(f"json_schema failed: {self._problem()}")

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """For the next token, and after each draft until one is illegal or ends the answer."""
        masks, phase, taken = [self._next], self._phase, 0
        for token in drafts:
            if token in self._shared.stop_ids or not masks[-1][token >> 3] >> (token & 7) & 1:
                break
            phase, answers = self._advance(phase, token)
            taken += answers
            if self._complete() or not (mask := self._mask(phase)):
                break
            masks.append(mask)
        if taken and not self._matcher.rollback(taken):  # a draft ran into one of its limits
            self._matcher = self._shared.matcher(self._schema)
            self._matcher.consume_tokens(self._answer)
        return masks

    def _advance(self, phase: _Phase, token: int) -> tuple[_Phase, bool]:
        """The next phase, and whether the token went to the matcher."""
        if phase == _Phase.THINKING:
            return (_Phase.ANSWERING if token == self._shared.closes else phase), False
        if phase == _Phase.MAY_THINK and token == self._shared.opens:
            return _Phase.THINKING, False
        self._matcher.consume_token(token)
        return _Phase.ANSWERING, True

    def _complete(self) -> bool:
        return bool(self._matcher.is_stopped() and not self._matcher.is_error())

    def _mask(self, phase: _Phase) -> bytes | None:
        if phase == _Phase.THINKING:
            return self._shared.all_but_stops
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error() or not mask.strip(b"\0"):
            return None
        if phase == _Phase.MAY_THINK and (opens := self._shared.opens) is not None:
            mask[opens >> 3] |= 1 << (opens & 7)
        return bytes(mask)

    def _problem(self) -> str:
        first, *rest = str(self._matcher.get_error()).split("\n")
        if first.endswith(":"):  # a bad pattern is quoted, and then comes what is wrong with it
            first += next((line[6:] for line in rest if line.startswith("error:")), "")
        return "it allows no token" if first in ("", "NoExtensionBias") else first[:300]
