"""A checkpoint's Jinja chat template, which turns messages into the text of a prompt."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.errors import RequestError

# For random weights that come without a template: the messages' contents, one a line.
_CONTENTS_ONLY = "{{ messages | map(attribute='content') | join('\\n') }}"
_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})")


class ChatTemplate:
    """The chat template in a tokenizer's folder, or else the family's `fallback`.

    `PromptEncoder` renders prompts with it, and the server tries out tool calls on it. A template
    that is missing or broken fails only the requests that need it.
    """

    def __init__(self, folder: Folder, fallback: str | None) -> None:
        config = folder.json("tokenizer_config.json", required=False)
        # Such as `bos_token`. They are variables of the template.
        self.named_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._text = _read_template(folder, config)
        if self._text is None:
            self._text = fallback or (_CONTENTS_ONLY if folder.random else None)

    def render(self, messages: list[Any], variables: dict[str, Any]) -> str:
        """The prompt for `messages`, ending with the opening of the model's turn by default."""
        if self._text is None:
            raise RequestError("the target has no chat template; use --raw-prompt (raw=True)")
        defaults = {**self.named_tokens, "add_generation_prompt": True}
        try:
            return self._compiled.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # a template can raise whatever its expressions can
            raise RequestError(f"the chat template refused the prompt: {error}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """The template in a sandbox, with the functions that transformers gives templates."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        # `generation` blocks only mark spans for training, so a plain `with` block stands in.
        return sandbox.from_string(_GENERATION_TAG.sub(r"\1with", self._text or ""))


def _read_template(folder: Folder, config: dict[str, Any]) -> str | None:
    """The text of chat_template.jinja, or else of the default template in the `config`."""
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    file = folder.path / "chat_template.jinja"
    return file.read_text("utf-8-sig") if file.is_file() else template


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
