"""From a prompt to token ids."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.errors import RequestError
from dist_specdec.text.tokenizer import read_tokenizer
from dist_specdec.text.translation import Sources

_BARE_TEXT = "{{ messages | map(attribute='content') | join('\\n') }}"


class PromptTooLong(RequestError):
    """It leaves no room for a token of output."""


class PromptEncoder:
    def __init__(self, plan: Plan) -> None:
        folder = Folder(plan.tokenizer_source, random=plan.options.load_format == "random")
        self.tokenizer = read_tokenizer(folder)
        self._vocab, self._limit = plan.target.shape.vocab, plan.max_seq_len
        self.sources = Sources(self.tokenizer, plan.target.shape)
        self._has_encoder = bool(plan.target.shape.encoder)
        config = folder.json("tokenizer_config.json", required=False)
        self._named_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        file, template = folder.path / "chat_template.jinja", config.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        template = file.read_text("utf-8-sig") if file.is_file() else template
        fallback = plan.target.chat_template or (_BARE_TEXT if folder.random else None)
        self._source: str | None = fallback if template is None else template
        added = self.tokenizer.encode("").ids
        bos = self.tokenizer.token_to_id(self._named_tokens.get("bos_token") or "")
        self._bos = bos if added[:1] == [bos] else plan.target.required_bos
        if self._has_encoder:  # `sources` frames the text
            self._bos = None

    def encode(self, request: Request) -> list[int]:
        """The prompt's ids, which are the source if the target has an encoder."""
        prompt, params = request.prompt, request.params
        self.sources.check(params)
        if self._has_encoder:
            ids = self.sources.encode(request, self._tokenize)
        elif isinstance(prompt, str):
            turn = [{"role": "user", "content": prompt}]
            text = prompt if params.raw else self.render(turn, params.chat_template_kwargs)
            ids = self._tokenize(text)
        elif prompt and isinstance(prompt[0], dict):
            ids = self._tokenize(self.render(prompt, params.chat_template_kwargs))
        else:
            ids = [token for token in prompt if isinstance(token, int)]
        if not ids:
            raise RequestError("the prompt is empty")
        if self._has_encoder:
            if len(ids) > self._limit or len(self.sources.start(params)) >= self._limit:
                raise PromptTooLong(
                    f"the source has {len(ids)} tokens, but source and output are each limited to "
                    f"{self._limit} (max_seq_len); translate it a sentence at a time"
                )
        elif len(ids) >= self._limit:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, but prompt and output together are limited to "
                f"{self._limit}; shorten it, or raise max_seq_len or kv_cache_memory"
            )
        for name, tokens in (("the prompt", ids), ("stop_token_ids", params.stop_token_ids)):
            if stray := [token for token in tokens if not 0 <= token < self._vocab]:
                raise RequestError(f"{name} has id {stray[0]}; ids run from 0 to {self._vocab - 1}")
        return ids

    def _tokenize(self, text: str) -> list[int]:
        """With exactly one BOS if the model has one, whether or not the text brings its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error.reason}") from None
        # The batch call releases the GIL, so a long prompt does not stall other requests.
        ids: list[int] = self.tokenizer.encode_batch([text], add_special_tokens=False)[0].ids
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def render(self, messages: list[Any], extra: dict[str, Any]) -> str:
        if self._source is None:
            raise RequestError("the target has no chat template; use --raw-prompt (raw=True)")
        variables = {**self._named_tokens, "add_generation_prompt": True, **extra}
        try:
            return self._template.render({**variables, "messages": messages})
        except Exception as error:  # a template can raise whatever its expressions can
            raise RequestError(f"the chat template refused the prompt: {error}") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda v, **how: json.dumps(v, **{"ensure_ascii": False, **how})
        sandbox.globals["raise_exception"] = _raise
        sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        # `generation` blocks only mark spans for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", self._source or "")
        return sandbox.from_string(source)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
