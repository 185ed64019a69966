"""Framing: what surrounds a prompt's own tokens. A decoder-only model has a template and a BOS."""

from typing import Protocol

from tokenizers import Tokenizer

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Params, Request
from dist_specdec.errors import RequestError
from dist_specdec.text.chat_template import ChatTemplate
from dist_specdec.text.tokenizer import tokenize


class PromptTooLong(RequestError):
    """The prompt leaves no room for a token of output."""


class Framing(Protocol):
    """All that `PromptEncoder` does differently for decoder-only and encoder-decoder targets."""

    def encode(self, request: Request) -> list[int]:
        """The prompt's token ids. Refuses the parameters that this target cannot honour."""

    def check_length(self, ids: list[int], params: Params) -> None:
        """Raise `PromptTooLong` unless `ids` and a token of output fit `max_seq_len`."""

    def start(self, params: Params) -> list[int]:
        """The decoder's start tokens if the prompt goes to an encoder, and otherwise none."""


class DecoderOnlyFraming:
    """The `Framing` of a model whose output continues its prompt."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._architecture = plan.target.shape.architecture
        self._max_seq_len = plan.max_seq_len
        bos = tokenizer.token_to_id(template.named_tokens.get("bos_token") or "")
        tokenizer_adds_bos = tokenizer.encode("").ids[:1] == [bos]
        self._bos = bos if tokenizer_adds_bos else plan.target.required_bos

    def encode(self, request: Request) -> list[int]:
        """Token ids stay as they are. Text is a user's message, unless it is `raw`."""
        prompt = request.prompt
        params = request.params
        for name in ("source_lang", "target_lang"):
            if getattr(params, name) is not None:
                raise no_language_codes(name, self._architecture)
        if isinstance(prompt, str):
            if params.raw:
                return self._tokenize(prompt)
            prompt = [{"role": "user", "content": prompt}]
        if prompt and isinstance(prompt[0], dict):
            return self._tokenize(self._template.render(prompt, params.chat_template_kwargs))
        return [token for token in prompt if isinstance(token, int)]

    def check_length(self, ids: list[int], params: Params) -> None:
        if len(ids) >= self._max_seq_len:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, but prompt and output together are limited to "
                f"{self._max_seq_len}; shorten it, or raise max_seq_len or kv_cache_memory"
            )

    def start(self, params: Params) -> list[int]:
        return []

    def _tokenize(self, text: str) -> list[int]:
        """Token ids with exactly one BOS if the model has one, whether or not `text` brings it."""
        ids = tokenize(self._tokenizer, text)
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]


def no_language_codes(name: str, architecture: str) -> RequestError:
    """The error for a language parameter that is given to a target without language tokens."""
    return RequestError(
        f"{name} cannot be used: this {architecture} target has no language codes; "
        "name the languages in the prompt"
    )
