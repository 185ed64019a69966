"""What the choices of chats and of completions share."""

from typing import cast

from dist_specdec.config.request import Request
from dist_specdec.results import Delta
from dist_specdec.server.model import ServedModel
from dist_specdec.server.replies import ReplyParser
from dist_specdec.server.tool_formats.interface import CallSyntax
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
        if follows_schema or request.calls:  # begin where the grammar does
            names = map(model.tokenizer.id_to_token, self._prompt[-PROMPT_TAIL:])
            end = "".join(name for name in names if name in request.kept_tokens)
        else:
            end = model.tokenizer.decode(self._prompt[-_PROMPT_END:], skip_special_tokens=False)
        self._parser = ReplyParser(
            request.kept_tokens,
            call_syntax=_call_syntax(request, model),
            prompt_end=end,
            follows_schema=follows_schema,
            enforces_calls=request.calls is not None,
        )

    def render(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _token_text(self, token: int) -> str:
        data = self._model.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, spelt as OpenAI spells it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _call_syntax(request: Request, model: ServedModel) -> CallSyntax | None:
    """How to read the request's calls, or None if it offers the model no tools."""
    tools = request.params.chat_template_kwargs.get("tools")
    if not (tools and model.tool_format):
        return None
    return model.tool_format.syntax([tool["function"]["name"] for tool in tools])
