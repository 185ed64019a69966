"""Framing: what surrounds a prompt's own tokens. A decoder-only model has a template and a BOS."""

from typing import Protocol

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Params, Request
from dist_specdec.errors import RequestError
from dist_specdec.notices import warn_once
from dist_specdec.text.chat_template import ChatTemplate
from dist_specdec.text.length import LengthGuard, PromptTooLong
from dist_specdec.text.tokenizer import LoadedTokenizer, tokenize


class Framing(Protocol):
    """All that `PromptEncoder` does differently for decoder-only and encoder-decoder targets."""

    guard: LengthGuard

    def encode(self, request: Request, any_length: bool = False) -> list[int]:
        """The prompt's token ids. Refuses the parameters that this target cannot honour.

        Raises `PromptTooLong` for a text far beyond `max_seq_len`, unless `any_length` will do.
        """

    def check_length(self, ids: list[int], params: Params) -> None:
        """Raise `PromptTooLong` unless `ids` fit `max_seq_len`, with a token of any output."""

    def start(self, params: Params) -> list[int]:
        """The decoder's start tokens if the prompt goes to an encoder, and otherwise none."""


class DecoderOnlyFraming:
    """The `Framing` of a model whose output continues its prompt."""

    def __init__(self, plan: Plan, loaded: LoadedTokenizer, template: ChatTemplate) -> None:
        self._tokenizer = loaded.tokenizer
        self.guard = LengthGuard(loaded.tokenizer, plan.max_seq_len)
        self._template = template
        self._architecture = plan.target.shape.architecture
        self._max_seq_len = plan.max_seq_len
        required_bos = self._required_bos = plan.target.required_bos
        self._leading = list(loaded.leading_ids or ([] if required_bos is None else [required_bos]))
        self._trailing = list(loaded.trailing_ids)

    def encode(self, request: Request, any_length: bool = False) -> list[int]:
        """Token ids stay as they are. Text is a user's message, unless it is `raw`."""
        prompt = request.prompt
        params = request.params
        for name in ("source_lang", "target_lang"):
            if getattr(params, name) is not None:
                raise no_language_codes(name, self._architecture)
        if isinstance(prompt, str):
            if params.raw:
                return [*self._with_bos(self.guard.tokenize(prompt, any_length)), *self._trailing]
            prompt = [{"role": "user", "content": prompt}]
        if prompt and isinstance(prompt[0], dict):
            count = self.guard.count(any_length)
            text = self._template.render(prompt, params.chat_template_kwargs, watch=count.add)
            ids = tokenize(self._tokenizer, text)
            if self._template.is_built_in:
                return self._with_bos(ids)
            if self._required_bos is not None and self._required_bos not in ids:
                warn_once(
                    f"a chat's prompt has no BOS, which a {self._architecture} model needs; "
                    "check its chat template, and bos_token in tokenizer_config.json"
                )
            return ids
        return [token for token in prompt if isinstance(token, int)]

    def check_length(self, ids: list[int], params: Params) -> None:
        if len(ids) + min(1, params.max_tokens) > self._max_seq_len:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, but prompt and output together are limited to "
                f"{self._max_seq_len}; shorten it, or raise max_seq_len or kv_cache_memory"
            )

    def start(self, params: Params) -> list[int]:
        return []

    def _with_bos(self, ids: list[int]) -> list[int]:
        """`ids` after the tokens that start any text, unless they bring those themselves."""
        return ids if ids[: len(self._leading)] == self._leading else [*self._leading, *ids]


def no_language_codes(name: str, architecture: str) -> RequestError:
    """The error for a language parameter that is given to a target without language tokens."""
    return RequestError(
        f"{name} cannot be used: this {architecture} target has no language codes; "
        "name the languages in the prompt"
    )
