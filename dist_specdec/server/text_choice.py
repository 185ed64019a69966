"""One choice of a completion, in OpenAI's shape."""

import codecs
from typing import Any

from dist_specdec.config.request import Request
from dist_specdec.results import Delta, Logprob
from dist_specdec.server.model import ServedModel
from dist_specdec.server.rendering import IMPOSSIBLE, ChoiceRenderer
from dist_specdec.server.validation import Json


class TextChoice(ChoiceRenderer):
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
            "token_logprobs": [max(IMPOSSIBLE, position.logprob) for position in positions],
            "top_logprobs": [self._top(position) for position in positions],
            "text_offset": [self._advance(position.token_id) for position in positions],
        }

    def _top(self, position: Logprob) -> dict[str, float]:
        """The top logprobs and the chosen token's, by text. Of two alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (position.top | {position.token_id: position.logprob}).items():
            top.setdefault(self._token_text(token), max(IMPOSSIBLE, logprob))
        return top

    def _advance(self, token: int) -> int:
        """Move past a token, and return where it starts in the choice's text."""
        start = self._offset
        if token not in self._model.special_ids:
            self._offset += len(self._decoder.decode(self._model.token_bytes(token)))
        return start
