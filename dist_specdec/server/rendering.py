"""What the choices of chats and of completions share."""

from typing import cast

from dist_specdec.config.request import Request
from dist_specdec.results import Delta
from dist_specdec.server.model import ServedModel
from dist_specdec.server.replies import ReplyParser
from dist_specdec.server.validation import Json
from dist_specdec.text.thoughts import PROMPT_TAIL

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_PROMPT_END = 16  # tokens; enough for the opening of a thought


class ChoiceRenderer:
    """Renders one choice's deltas, in order, as entries of `choices`."""

    def __init__(self, request: Request, model: ServedModel) -> None:
        self._model = model
        self._prompt = cast(list[int], request.prompt)
        follows_schema = request.params.constrains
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
