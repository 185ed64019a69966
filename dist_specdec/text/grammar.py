"""Constrained output: which tokens a grammar allows next, also after drafts not yet accepted."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from dist_specdec.config.constraints import Calls
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.request import CONSTRAINTS, Params, Request
from dist_specdec.errors import RequestError
from dist_specdec.protocol import ROOT
from dist_specdec.text import lark
from dist_specdec.text.free_text import FreeText
from dist_specdec.text.mask_budget import MaskBudget
from dist_specdec.text.priority import lower_priority
from dist_specdec.text.thoughts import PROMPT_TAIL, THOUGHT_SYNTAXES

# llguidance holds the GIL while it reads a vocabulary, for about 0.7 s per 100,000 tokens.
_LARGEST_VOCAB_READ_LATE = 100_000
_MOST_COMPILATIONS = 16  # at once; one cannot be interrupted, and may take hundreds of MB
_SLOW_COMPILATION_S = 0.25  # of processor time; even a long schema usually takes far less


class _Phase(Enum):
    MAY_THINK = auto()  # the next token opens a thought or begins the answer
    THINKING = auto()
    BEFORE_CALLS = auto()  # free text, which a call or a stop token ends
    ANSWERING = auto()  # the tokens go to the matcher


class _Place(NamedTuple):
    """All of an output's state that the matcher does not hold."""

    phase: _Phase
    begun: bytes = b""  # the start of a delimiter with which its free text ends


class Grammars:
    """What all of a target's grammars share: its vocabulary, stop tokens and thought tokens.

    The driver holds one. llguidance is loaded with the first constrained request, unless the
    vocabulary is so large that this would stall the others.
    """

    def __init__(self, tokenizer: Tokenizer, target: Checkpoint) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = target.stop_ids
        self._vocab = max(target.shape.vocab, tokenizer.get_vocab_size())
        self.thought_start, self.thought_end = _thought_ids(tokenizer)
        self.slow_masks = ThreadPoolExecutor(1, "dist-specdec-masks", initializer=lower_priority)
        self._compilations = threading.Semaphore(_MOST_COMPILATIONS)
        self._loading = threading.Lock()
        if tokenizer.get_vocab_size() > _LARGEST_VOCAB_READ_LATE:
            with contextlib.suppress(ValueError):  # then it is the constrained requests that fail
                self._load()

    def _load(self) -> None:
        """Build what the grammars share, only once however many requests come together."""
        with self._loading:
            _ = self._control_texts, self._llguidance_tokenizer, self.free_text

    @cached_property
    def _llguidance_tokenizer(self) -> Any:
        ends = sorted(token for token in self.stop_ids if token < self._vocab)
        return lark.make_tokenizer(self.tokenizer.to_str(), self._vocab, ends)

    @cached_property
    def _control_texts(self) -> list[str]:
        """The texts of the tokens that llguidance never takes as text, such as `<code>`.

        Where a grammar leaves no choice of text, it allows only the tokenizer's own cut of that.
        Such a token would then be the only one allowed, and yet be wrong.
        """
        added = self.tokenizer.get_added_tokens_decoder()
        is_control = self._llguidance_tokenizer.is_special_token
        return [token.content for number, token in added.items() if is_control(number)]

    @cached_property
    def free_text(self) -> FreeText:
        return FreeText(self.tokenizer, self._vocab, self.stop_ids)

    def for_request(self, request: Request, prompt: Sequence[int]) -> "Grammar | None":
        """The grammar that a request's output must follow, if any. `prompt` is its own, encoded."""
        given = [name for name in CONSTRAINTS if getattr(request.params, name) is not None]
        if not (request.calls or given):
            return None
        name = "tools" if request.calls else given[0]
        try:
            form = request.calls or Calls(_lark_for(request.params))
            self._load()
            with self._compilations:
                return Grammar(self, name, form, prompt)
        except lark.GrammarError as error:
            raise RequestError(f"{name} cannot be used: {error}", param=name) from None

    def matcher(self, grammar: str) -> tuple[Any, float]:
        """A new llguidance `LLMatcher` at the start of `grammar`, and the seconds that it cost."""
        unescaped = grammar.replace("\\", "")
        if any(text in unescaped for text in self._control_texts):
            grammar = lark.ANY_TOKENIZATION + grammar
        return lark.make_matcher(self._llguidance_tokenizer, grammar)


def _lark_for(params: Params) -> str:
    """The grammar of whichever of a schema, a regular expression and choices `params` has."""
    rules = lark.Rules()
    if params.json_schema is not None:
        return rules.grammar(lark.json_value(params.json_schema))
    if params.regex is not None:
        return rules.grammar(lark.regex(params.regex))
    choices = [lark.literal(choice) for choice in params.choice or ()]
    return rules.grammar(rules.terminal(lark.one_of(choices)))


def _thought_ids(tokenizer: Tokenizer) -> tuple[int | None, int | None]:
    """The ids that open and close a thought, if the model has them."""
    for syntax in THOUGHT_SYNTAXES:
        opens, closes = map(tokenizer.token_to_id, syntax.delimiters)
        if opens is not None and closes is not None:
            return opens, closes
    return None, None


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Grammar:
    """One request's place in its grammar, which gives the masks of the tokens allowed next.

    The driver asks for a round's `masks`; the request's `Generation` then calls `push` for each
    accepted token, and `prepare`. A mask has a bit a token, lowest first. A model that thinks does
    so freely, and the grammar starts where the thought ends, or at a call's opening token.

    While its `MaskBudget` is spent, drafts get no masks, and the next mask is worked out on another
    thread. The scheduler leaves the request out of its steps until it `is_ready`.
    """

    def __init__(self, shared: Grammars, name: str, form: Calls, prompt: Sequence[int]) -> None:
        """`name` is the parameter that errors blame. A `form` may have no calls, only a grammar."""
        self._shared = shared
        self._name = name
        self._form = form
        self._matcher, seconds = shared.matcher(form.grammar)
        self._compiles_slowly = seconds > _SLOW_COMPILATION_S
        if self._compiles_slowly:
            lark.free_apart(self._matcher, owner=self)
        self._budget = MaskBudget()
        self._pending: Future[bytes | None] | None = None  # the next mask, if it is slow
        self._answer: list[int] = []  # the committed tokens that the matcher has consumed
        self._after_thought = _Phase.BEFORE_CALLS if form.after_text else _Phase.ANSWERING
        thought_ids = (shared.thought_start, shared.thought_end)
        self._delimiters = [
            str(shared.tokenizer.id_to_token(token)).encode()
            for token in (*thought_ids, form.opening)
            if token is not None
        ]
        self._free_text = shared.free_text
        in_prompt = [token for token in prompt[-PROMPT_TAIL:] if token in thought_ids]
        self._place = _Place(self._after_thought)
        if in_prompt[-1:] == [shared.thought_start]:
            self._place = _Place(_Phase.THINKING)
        elif shared.thought_start is not None and not in_prompt and not form.after_text:
            self._place = _Place(_Phase.MAY_THINK)
        self._next_mask = self._mask(_Place(_Phase.ANSWERING)) and self._mask(self._place)
        if not self._next_mask:
            raise lark.GrammarError(self._problem())

    @property
    def next_mask(self) -> bytes:
        """The mask after the committed tokens, which is empty if there is none. This may wait."""
        self._settle()
        return self._next_mask or b""

    @property
    def is_ready(self) -> bool:
        """Whether there is a next mask, with no wait."""
        return not self._is_pending() and bool(self.next_mask)

    @property
    def takes_drafts(self) -> bool:
        """Whether drafts can get masks now. One can break the matcher, which is compiled again."""
        return not (self._compiles_slowly or self._budget.is_spent)

    def wait(self, timeout: float) -> None:
        """Wait until the next mask has been worked out, or for `timeout` seconds."""
        if self._pending:
            wait([self._pending], timeout)

    def failure(self) -> RequestError | None:
        """Why there is no next mask, once that is known."""
        if self._is_pending() or self.next_mask:
            return None
        return RequestError(f"{self._name} failed: {self._problem()}")

    def push(self, token: int) -> bool:
        """Commit a token that its mask allowed. True if that completes the answer."""
        self._settle()
        self._budget.earn_for_token()
        self._place, consumed = self._advance(self._place, token)
        if consumed:
            self._answer.append(token)
        return self._complete(self._place)

    def prepare(self) -> RequestError | None:
        """Work out the next mask after a round's tokens, or begin to. Returns its `failure`."""
        self._settle()
        if self._budget.is_spent:
            self._pending = self._shared.slow_masks.submit(self._paid_mask, self._place)
        else:
            self._next_mask = self._paid_mask(self._place)
        return self.failure()

    def masks(self, drafts: Sequence[int], parents: Sequence[int]) -> dict[int, bytes]:
        """The masks after `ROOT`, and after each draft of a tree that is legal and ends nothing.

        The matcher is rolled back afterwards, since the drafts are not yet accepted.
        """
        masks = {ROOT: self.next_mask}
        if not self.takes_drafts:
            return masks

        def visit(node: int, place: _Place, taken: list[int]) -> None:
            """`taken` has the drafts that the matcher has consumed on the way to `node`."""
            for child in (child for child, parent in enumerate(parents) if parent == node):
                if not self.takes_drafts:
                    return
                token = drafts[child]
                if token in self._shared.stop_ids or not _allows(masks[node], token):
                    continue
                next_place, consumed = self._advance(place, token)
                if not self._complete(next_place) and (mask := self._paid_mask(next_place)):
                    masks[child] = mask
                    visit(child, next_place, [*taken, token] if consumed else taken)
                if consumed and not self._matcher.rollback(1):  # it ran into one of its limits
                    self._rebuild_matcher(self._answer + taken)

        visit(ROOT, self._place, [])
        return masks

    def _rebuild_matcher(self, tokens: list[int]) -> None:
        """Compile the grammar again. A copy of the matcher would share its broken lexer."""
        self._matcher, seconds = self._shared.matcher(self._form.grammar)
        self._budget.spend(seconds)
        with self._budget.spending():
            self._matcher.consume_tokens(tokens)

    def _is_pending(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def _settle(self) -> None:
        """Wait for the other thread's mask, after which this one may use the matcher again."""
        if self._pending:
            self._next_mask = self._pending.result()
            self._pending = None

    def _paid_mask(self, place: _Place) -> bytes | None:
        with self._budget.spending():
            return self._mask(place)

    def _advance(self, place: _Place, token: int) -> tuple[_Place, bool]:
        """The place after `token`, and whether the token went to the matcher."""
        if place.phase == _Phase.THINKING:
            if token == self._shared.thought_end:
                return _Place(self._after_thought), False
            is_free = not (token == self._form.opening and self._form.ends_thought)
        elif place.phase != _Phase.ANSWERING and token == self._shared.thought_start:
            return _Place(_Phase.THINKING), False
        else:
            is_free = place.phase == _Phase.BEFORE_CALLS and token != self._form.opening
        if is_free:
            begun = self._free_text.extend(place.begun, token, self._delimiters)
            return _Place(place.phase, begun), False
        self._matcher.consume_token(token)
        return _Place(_Phase.ANSWERING), True

    def _complete(self, place: _Place) -> bool:
        is_stopped = self._matcher.is_stopped() and not self._matcher.is_error()
        return place.phase == _Phase.ANSWERING and bool(is_stopped)

    def _mask(self, place: _Place) -> bytes | None:
        """The tokens allowed next, or None if the matcher has failed or allows none."""
        if place.phase in (_Phase.THINKING, _Phase.BEFORE_CALLS):
            may_stop = place.phase == _Phase.BEFORE_CALLS
            return self._free_text.mask(place.begun, self._delimiters, may_stop)
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error() or not mask.strip(b"\0"):
            return None
        if place.phase == _Phase.MAY_THINK and (opens := self._shared.thought_start) is not None:
            mask[opens >> 3] |= 1 << (opens & 7)
        return bytes(mask)

    def _problem(self) -> str:
        """Why the matcher has no mask, in one line."""
        return lark.problem(str(self._matcher.get_error()))
