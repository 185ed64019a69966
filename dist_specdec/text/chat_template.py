"""A checkpoint's Jinja chat template, which turns messages into the text of a prompt."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.errors import RequestError
from dist_specdec.text.content_parts import Message, fit_parts
from dist_specdec.text.jinja import render_template
from dist_specdec.text.length import PromptTooLong

# For random weights that come without a template: the messages' contents, one a line.
_CONTENTS_ONLY = "{{ messages | map(attribute='content') | join('\\n') }}"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # the first that is set counts
_CUT_HERE = "DIST_SPECDEC_CONTINUES_HERE"


class ChatTemplate:
    """The chat templates in a tokenizer's folder, or else the family's `fallback`.

    It renders as transformers' `apply_chat_template` does. `PromptEncoder` renders prompts with
    it, and the server tries out tool calls on it. A template that is missing or has a mistake
    fails only the requests that need it.
    """

    def __init__(
        self, folder: Folder, named_tokens: Mapping[str, str], fallback: str | None
    ) -> None:
        config = folder.json("tokenizer_config.json", required=False)
        self._named_tokens = named_tokens
        self._sanitizes = config.get("sanitize_control_tokens")
        self.texts = _read_templates(folder, config)
        self.is_built_in = not self.texts  # such a template leaves BOS to its caller
        if self.is_built_in and (fallback or folder.random):
            self.texts = {"default": fallback or _CONTENTS_ONLY}

    def render(
        self,
        messages: list[Any],
        variables: dict[str, Any],
        watch: Callable[[str], None] = lambda part: None,
    ) -> str:
        """The prompt for `messages`, ending with the opening of the model's turn by default.

        `watch` gets the prompt's parts as they are written, and may raise `PromptTooLong`.
        """
        variables = dict(variables)
        text = self._choose(variables.pop("chat_template", None), variables.get("tools"))
        if variables.pop("sanitize_control_tokens", self._sanitizes):
            raise RequestError(
                "sanitize_control_tokens is not implemented; set it to false in "
                "tokenizer_config.json or chat_template_kwargs"
            )
        continues = variables.pop("continue_final_message", False)
        if continues and (continues is not True or variables.get("add_generation_prompt")):
            raise RequestError(
                "continue_final_message must be true or false, and excludes add_generation_prompt"
            )
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        variables = {**self._named_tokens, **defaults, **variables}

        def parts_of(chat: list[Message]) -> Iterator[str]:
            return render_template(text, variables | {"messages": chat})

        def render_chat(chat: list[Message]) -> str:
            return "".join(parts_of(chat))

        try:
            chat = fit_parts([_normalized(message) for message in messages], render_chat)
            parts = [_render_unfinished(chat, render_chat)] if continues else parts_of(chat)
            written = []
            for part in parts:
                watch(part)
                written.append(part)
            return "".join(written)
        except PromptTooLong:
            raise
        except Exception as error:  # a template can raise whatever its expressions can
            raise RequestError(f"the chat template refused the prompt: {error}") from None

    def _choose(self, name: Any, tools: Any) -> str:
        """The text of the template called `name`, or of the one that suits the request."""
        if not self.texts:
            raise RequestError("the target has no chat template; use --raw-prompt (raw=True)")
        if name is None:
            name = "tool_use" if tools is not None and "tool_use" in self.texts else "default"
        if not (isinstance(name, str) and name in self.texts):
            raise RequestError(
                f"the target has no chat template named {name!r:.80}; set chat_template in "
                f"chat_template_kwargs to one of: {', '.join(sorted(self.texts))}"
            )
        return self.texts[name]


def _normalized(message: Message) -> Message:
    """A message without its nulls, and with its reasoning under the keys that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _render_unfinished(chat: list[Message], render: Callable[[list[Message]], str]) -> str:
    """The prompt up to the end of the last message's text, for the model to continue."""
    content = chat[-1].get("content")
    tag = _CUT_HERE + " "  # the space shows whether the template trims
    if isinstance(content, list):
        content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + tag}]
    elif content is not None:
        content += tag
    before, found, after = render([*chat[:-1], chat[-1] | {"content": content}]).rpartition(
        _CUT_HERE
    )
    if not found:
        raise ValueError("continue_final_message is set, but the last message's text is not shown")
    return before if after.startswith(" ") else before.rstrip()


def _read_templates(folder: Folder, config: dict[str, Any]) -> dict[str, str]:
    """The folder's templates by name, from the first place that has any.

    Those are the .jinja files, tokenizer_config.json, and a processor's chat_template.json.
    """
    files = {"default": folder.path / "chat_template.jinja"}
    files |= {file.stem: file for file in folder.path.glob("additional_chat_templates/*.jinja")}
    texts = {}
    for name, file in files.items():
        try:
            texts[name] = file.read_text("utf-8-sig")
        except FileNotFoundError:
            continue
        except (OSError, UnicodeError) as error:
            raise folder.error(f"cannot read {file.name}: {error}") from None
    if texts:
        return texts
    if config.get("chat_template") is not None:
        return _by_name(folder, "tokenizer_config.json", config["chat_template"])
    saved = folder.json("chat_template.json", required=False).get("chat_template", {})
    return _by_name(folder, "chat_template.json", saved)


def _by_name(folder: Folder, file: str, saved: Any) -> dict[str, str]:
    """Templates from a JSON value: one text, texts by name, or a list of names and texts."""
    if isinstance(saved, str):
        return {"default": saved}
    if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
        saved = {str(entry.get("name")): entry.get("template") for entry in saved}
    if not (isinstance(saved, dict) and all(isinstance(text, str) for text in saved.values())):
        raise folder.error(f"{file}'s chat_template must be a text, or a list of named templates")
    return saved
