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
from dist_specdec.config.request import Request
from dist_specdec.errors import RequestError
from dist_specdec.protocol import ROOT
from dist_specdec.text.thoughts import PROMPT_TAIL, THOUGHT_SYNTAXES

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
    MAY_THINK = auto()  # the next token opens a thought or begins the answer
    THINKING = auto()
    ANSWERING = auto()


class Grammars:
    """What all of a target's grammars share: its vocabulary, stop tokens and thought tokens.

    The driver holds one. llguidance is loaded with the first schema.
    """

    def __init__(self, tokenizer: Tokenizer, target: Checkpoint) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = target.stop_ids
        self._vocab = max(target.shape.vocab, tokenizer.get_vocab_size())
        self.thought_start, self.thought_end = _thought_ids(tokenizer)

    @cached_property
    def _llguidance_tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        ends = sorted(token for token in self.stop_ids if token < self._vocab)
        return LLTokenizer(self._tokenizer.to_str(), self._vocab, ends or None)

    @cached_property
    def all_but_stops(self) -> bytes:
        """The mask inside a thought, where any token but a stop token may come."""
        allowed = (1 << self._vocab) - 1 & ~sum(1 << token for token in self.stop_ids)
        return allowed.to_bytes(-(-self._vocab // 8), "little")

    def for_request(self, request: Request, prompt: Sequence[int]) -> "Grammar | None":
        """The grammar that a request's output must follow, if any. `prompt` is its own, encoded."""
        schema = request.params.json_schema
        return None if schema is None else Grammar(self, schema, prompt)

    def matcher(self, schema: Mapping[str, Any]) -> Any:
        """A new llguidance `LLMatcher`, at the start of `schema`."""
        try:
            from llguidance import LLMatcher

            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_LAYOUT)
            return _on_deep_stack(
                partial(LLMatcher, self._llguidance_tokenizer, grammar, log_level=0)
            )
        except ImportError:
            raise RequestError("json_schema needs llguidance; install the `serve` extra") from None
        except ValueError as error:
            raise RequestError(f"json_schema cannot be used: {error}") from None


def _thought_ids(tokenizer: Tokenizer) -> tuple[int | None, int | None]:
    """The ids that open and close a thought, if the model has them."""
    for syntax in THOUGHT_SYNTAXES:
        opens, closes = map(tokenizer.token_to_id, syntax.delimiters)
        if opens is not None and closes is not None:
            return opens, closes
    return None, None


def _on_deep_stack(call: Callable[[], Any]) -> Any:
    """Run `call` on a thread with a large stack.

    llguidance follows `$ref`s by recursion, and an overflow would end the whole process.
    """
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(call)
            finally:
                threading.stack_size(usual)
        return future.result()


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Grammar:
    """One request's place in its JSON schema, which gives the masks of the tokens allowed next.

    The driver asks for a round's `masks`; the request's `Generation` then calls `push` for each
    accepted token, and `prepare`. A mask has a bit a token, lowest first. A model that thinks does
    so freely, and the schema starts where the thought ends.
    """

    def __init__(self, shared: Grammars, schema: Mapping[str, Any], prompt: Sequence[int]) -> None:
        self._shared = shared
        self._schema = schema
        self._matcher = shared.matcher(schema)
        self._answer: list[int] = []  # the committed tokens that the matcher has consumed
        thought_ids = (shared.thought_start, shared.thought_end)
        delimiters = [token for token in prompt[-PROMPT_TAIL:] if token in thought_ids]
        self._phase = _Phase.ANSWERING
        if delimiters[-1:] == [shared.thought_start]:
            self._phase = _Phase.THINKING
        elif shared.thought_start is not None and not delimiters:
            self._phase = _Phase.MAY_THINK
        self.next_mask = b""
        if self._mask(_Phase.ANSWERING) is None or self.prepare():
            raise RequestError(f"json_schema cannot be used: {self._problem()}")

    def push(self, token: int) -> bool:
        """Commit a token that its mask allowed. True if that completes the answer."""
        self._phase, consumed = self._advance(self._phase, token)
        if consumed:
            self._answer.append(token)
        return self._complete()

    def prepare(self) -> RequestError | None:
        """Work out the next mask, after a round's tokens. Returns why there is none, if so."""
        self.next_mask = self._mask(self._phase) or b""
        return None if self.next_mask else RequestError(f"json_schema failed: {self._problem()}")

    def masks(self, drafts: Sequence[int], parents: Sequence[int]) -> dict[int, bytes]:
        """The masks after `ROOT`, and after each draft of a tree that is legal and ends nothing.

        The matcher is rolled back afterwards, since the drafts are not yet accepted.
        """
        masks = {ROOT: self.next_mask}

        def visit(node: int, phase: _Phase, taken: list[int]) -> None:
            """`taken` has the drafts that the matcher has consumed on the way to `node`."""
            for child in (child for child, parent in enumerate(parents) if parent == node):
                token = drafts[child]
                if token in self._shared.stop_ids or not _allows(masks[node], token):
                    continue
                next_phase, consumed = self._advance(phase, token)
                if not self._complete() and (mask := self._mask(next_phase)):
                    masks[child] = mask
                    visit(child, next_phase, [*taken, token] if consumed else taken)
                if consumed and not self._matcher.rollback(1):  # it ran into one of its limits
                    self._matcher = self._shared.matcher(self._schema)
                    self._matcher.consume_tokens(self._answer + taken)

        visit(ROOT, self._phase, [])
        return masks

    def _advance(self, phase: _Phase, token: int) -> tuple[_Phase, bool]:
        """The next phase, and whether the token went to the matcher."""
        if phase == _Phase.THINKING:
            return (_Phase.ANSWERING if token == self._shared.thought_end else phase), False
        if phase == _Phase.MAY_THINK and token == self._shared.thought_start:
            return _Phase.THINKING, False
        self._matcher.consume_token(token)
        return _Phase.ANSWERING, True

    def _complete(self) -> bool:
        return bool(self._matcher.is_stopped() and not self._matcher.is_error())

    def _mask(self, phase: _Phase) -> bytes | None:
        """The tokens allowed next, or None if the matcher has failed or allows none."""
        if phase == _Phase.THINKING:
            return self._shared.all_but_stops
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error() or not mask.strip(b"\0"):
            return None
        if phase == _Phase.MAY_THINK and (opens := self._shared.thought_start) is not None:
            mask[opens >> 3] |= 1 << (opens & 7)
        return bytes(mask)

    def _problem(self) -> str:
        """Why the matcher has no mask, in one line."""
        first, *rest = str(self._matcher.get_error()).split("\n")
        if first.endswith(":"):  # a bad pattern is quoted, and then comes what is wrong with it
            first += next(
                (line.removeprefix("error:") for line in rest if line.startswith("error:")), ""
            )
        return "it allows no token" if first in ("", "NoExtensionBias") else first[:300]
