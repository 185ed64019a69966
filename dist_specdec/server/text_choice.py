"""One choice of a completion, in OpenAI's shape."""

import codecs
from itertools import islice
from typing import Any

from dist_specdec.config.request import Request
from dist_specdec.results import Delta, Logprob
from dist_specdec.server.model import ServedModel
from dist_specdec.server.prompt_logprobs import prompt_positions
from dist_specdec.server.rendering import IMPOSSIBLE, ChoiceRenderer
from dist_specdec.server.validation import Json


class TextChoice(ChoiceRenderer):
    """A completion's choice: `text`, with logprobs in that route's own layout.

    With an `echo`, which is the prompt's text, both begin with the prompt.
    """

    def __init__(self, request: Request, model: ServedModel, echo: str | None) -> None:
        super().__init__(request, model)
        self._echo = echo  # None once it is rendered
        self._top_count = request.params.logprobs
        self._offset = len(echo or "")  # where the next token of the output starts in the text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._first_token: int | None = None  # of the tokens that have text
        self._begun = False

    def render(self, delta: Delta) -> Json:
        reply = self._parser.feed(self._spaced(delta), final=bool(delta.result))
        text = reply.content
        positions: list[Logprob | None] = [*(delta.logprobs or ())]
        tokens = delta.token_ids if positions else []
        offsets = [self._advance(token) for token in tokens]
        if self._echo is not None:
            text = self._echo + text
            if self._top_count is not None:
                positions = prompt_positions(delta) + positions
                tokens = self._prompt + tokens
                offsets = self._prompt_offsets(self._echo) + offsets
            self._echo = None
        logprobs = self._logprobs(tokens, positions, offsets) if tokens else None
        choice = {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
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

    def _logprobs(
        self, tokens: list[int], positions: list[Logprob | None], offsets: list[int]
    ) -> dict[str, list[Any]]:
        """Nothing predicts a prompt's first token, so its position is None, and gives nulls."""
        return {
            "tokens": [self._token_text(token) for token in tokens],
            "token_logprobs": [each and max(IMPOSSIBLE, each.logprob) for each in positions],
            "top_logprobs": [each and self._top(each) for each in positions],
            "text_offset": offsets,
        }

    def _top(self, position: Logprob) -> dict[str, float]:
        """The top logprobs and the chosen token's, by text. Of two alike, the likelier stays."""
        likeliest = dict(islice(position.top.items(), self._top_count))
        top: dict[str, float] = {}
        for token, logprob in (likeliest | {position.token_id: position.logprob}).items():
            top.setdefault(self._token_text(token), max(IMPOSSIBLE, logprob))
        return top

    def _prompt_offsets(self, text: str) -> list[int]:
        """Where each of the prompt's tokens starts in its `text`.

        What the tokenizer added, such as BOS or SentencePiece's first space, takes no room.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = []
        at = 0
        for token in self._prompt:
            offsets.append(at)
            piece = decoder.decode(self._model.token_bytes(token))
            if not text.startswith(piece, at):
                piece = "" if token in self._model.special_ids else piece.removeprefix(" ")
            at = min(at + len(piece), len(text))
        return offsets

    def _advance(self, token: int) -> int:
        """Move past a token, and return where it starts in the choice's text."""
        start = self._offset
        if token not in self._model.special_ids:
            self._offset += len(self._decoder.decode(self._model.token_bytes(token)))
        return start
