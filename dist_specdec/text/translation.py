"""An encoder-decoder's two inputs: the source, and the tokens that its decoder starts with."""

import difflib
import re

from tokenizers import Tokenizer

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import CONSTRAINTS, Params, Request
from dist_specdec.errors import RequestError
from dist_specdec.text.content_parts import joined
from dist_specdec.text.framing import no_language_codes
from dist_specdec.text.length import LengthGuard, PromptTooLong

_LANGUAGE_TOKEN = re.compile(r"([a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")  # NLLB's, or M2M-100's


class EncoderDecoderFraming:
    """The `Framing` of T5 and NLLB, whose prompt is the source: the encoder's input.

    The source is `[source language] text END`, and the decoder starts with
    `START [target language]`. Only a tokenizer with language codes has the bracketed tokens.
    """

    def __init__(self, plan: Plan, tokenizer: Tokenizer) -> None:
        shape = plan.target.shape
        assert shape.encoder
        self.guard = LengthGuard(tokenizer, plan.max_seq_len)
        self._architecture = shape.architecture
        self._start_token = shape.encoder.start
        self._end_token = shape.encoder.end
        self._max_seq_len = plan.max_seq_len
        self._language_ids: dict[str, int] = {
            match[1] or match[2]: token_id
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if (match := _LANGUAGE_TOKEN.fullmatch(token.content)) and token_id < shape.vocab
        }

    def encode(self, request: Request, any_length: bool = False) -> list[int]:
        """Token ids are the whole source as they stand; text gets its language and its end."""
        self._check_params(request.params)
        prompt = request.prompt
        if not isinstance(prompt, str):
            messages = [item for item in prompt if isinstance(item, dict)]
            if not messages:
                return [token for token in prompt if isinstance(token, int)]
            if [message["role"] for message in messages] != ["user"]:
                raise RequestError("an encoder-decoder target takes one user message, not a chat")
            prompt = joined(messages[0].get("content") or "")
        language = self._language("source_lang", request.params.source_lang)
        ids = self.guard.tokenize(prompt, any_length)
        return [*language, *ids, self._end_token] if ids else []

    def check_length(self, ids: list[int], params: Params) -> None:
        if len(ids) > self._max_seq_len or len(self.start(params)) >= self._max_seq_len:
            raise PromptTooLong(
                f"the source has {len(ids)} tokens, but source and output are each limited to "
                f"{self._max_seq_len} (max_seq_len); translate it a sentence at a time"
            )

    def start(self, params: Params) -> list[int]:
        return [self._start_token, *self._language("target_lang", params.target_lang)]

    def _check_params(self, params: Params) -> None:
        if params.source_lang is not None:  # a source of token ids needs none
            self._language("source_lang", params.source_lang)
        self._language("target_lang", params.target_lang)
        for name in CONSTRAINTS:
            if getattr(params, name) is not None:
                raise RequestError(f"{name} is not implemented for encoder-decoder targets")
        if params.prompt_logprobs is not None:
            raise RequestError(
                "an encoder-decoder target cannot score its prompt, which it reads and does not "
                "predict; logprobs scores its output",
                param="prompt_logprobs",
            )

    def _language(self, name: str, code: str | None) -> list[int]:
        """The token for `code`, the value of the parameter `name`; none if there are no codes."""
        if not self._language_ids:
            if code is not None:
                raise no_language_codes(name, self._architecture)
            return []
        if code is None:
            flag = name.replace("_", "-")
            example = min(self._language_ids)
            raise RequestError(f"this target needs {name} (--{flag}), a code like {example!r}")
        if code not in self._language_ids:
            nearest = ", ".join(self._nearest_codes(code))
            raise RequestError(f"unknown {name} {code!r}; the nearest codes are {nearest}")
        return [self._language_ids[code]]

    def _nearest_codes(self, code: str) -> list[str]:
        """The codes to suggest for an unknown one, preferring those that begin as it does."""
        by_lowercase = {known.lower(): known for known in sorted(self._language_ids)}
        alike = [known for known in by_lowercase if known.startswith(code.lower()[:3])]
        nearest = difflib.get_close_matches(code.lower(), alike or by_lowercase, n=3, cutoff=0)
        return [by_lowercase[known] for known in nearest]
