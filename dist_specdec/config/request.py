"""A request: a prompt and its parameters."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from dist_specdec.config.constraints import LONGEST_CONSTRAINT, Calls, Choice, Regex
from dist_specdec.config.options import Chain, Tree
from dist_specdec.config.validation import Settings, unknown, validate
from dist_specdec.errors import RequestError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages", "turns")
# Labels that Spec-Bench and people's own files carry. They do not affect generation.
LABEL_KEYS = ("question_id", "category", "reference", "id")

CONSTRAINTS = ("json_schema", "regex", "choice")  # parameters that give the output a grammar

_DEEPEST = 64  # levels of nesting in a user's JSON data
_SCALARS = frozenset([str, int, float, bool, type(None)])
_MOST_BIAS = 100  # OpenAI's bound, at which a token is as good as forced or banned
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")  # the vocabulary's range is checked with the prompt
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)


def _plain(value: Any, *, depth: int = 0) -> Any:
    """A copy in built-in types. Anything else may break the link to a driver in another process."""
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(each, depth=depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, depth=depth + 1) for each in value]
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))  # sheds any subclass
    raise ValueError(f"it holds a {type(value).__name__}, which is not JSON data")


def _schema(value: Any) -> Any:
    """A JSON schema from a mapping, or from JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
    value = _plain(value)
    if len(json.dumps(value)) > LONGEST_CONSTRAINT:
        raise ValueError(f"it is longer than {LONGEST_CONSTRAINT:,} characters")
    return value


def _biases(value: Any) -> dict[int, float]:
    """Biases by token id, from a mapping. JSON and flags can give its keys only as text."""
    if not isinstance(value, Mapping):
        raise ValueError("it takes a mapping from token id to bias")
    biases: dict[int, float] = {}
    for key, bias in value.items():
        is_id = isinstance(key, Integral) and not isinstance(key, bool)
        if not (is_id or (isinstance(key, str) and _TOKEN_ID.fullmatch(key))):
            raise ValueError(f"its keys are token ids, and {key!r:.40} is none")
        token = int(key)
        if token in biases:
            raise ValueError(f"it has token {token} twice")
        is_number = isinstance(bias, Real) and not isinstance(bias, bool)
        if not (is_number and -_MOST_BIAS <= bias <= _MOST_BIAS):
            raise ValueError(
                f"a bias is a number from {-_MOST_BIAS} to {_MOST_BIAS}, "
                f"and token {token} has {bias!r:.40}"
            )
        biases[token] = float(bias)
    return biases


class Params(Settings):
    """A request's parameters. Flags, prompts files and HTTP bodies all follow from these fields.

    One that changes how a token is chosen must also reach the ranks: see driver/sampling.py.
    """

    max_tokens: int = Field(256, ge=0, description="The most tokens to generate; 0 only scores.")
    min_tokens: int = Field(0, ge=0, description="Do not stop before this many tokens.")
    temperature: float = Field(0, ge=0, le=1000, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="Keep the k likeliest tokens; 0 or -1 keeps all.")
    top_p: float = Field(1, ge=0, le=1, description="Keep the likeliest tokens up to this mass.")
    min_p: float = Field(0, ge=0, le=1, description="Drop tokens below this share of the best.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Drawn if not given.")
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], _Listed] = Field(
        [], max_length=64, description="End before this text."
    )
    stop_token_ids: Annotated[list[StrictInt], _Listed] = Field([], description="End at this id.")
    ignore_eos: bool = Field(False, description="Run on past the model's end-of-text tokens.")
    repetition_penalty: float = Field(1, ge=0.01, le=100, description="Over prompt and output.")
    presence_penalty: float = Field(0, ge=-2, le=2, description="Once per distinct output token.")
    frequency_penalty: float = Field(0, ge=-2, le=2, description="Per occurrence in the output.")
    logit_bias: Annotated[dict[int, float], BeforeValidator(_biases)] = Field(
        {}, description="Added to a token's logit, as ID=BIAS."
    )
    logprobs: int | None = Field(None, ge=0, le=1024, description="Report this many top tokens.")
    prompt_logprobs: int | None = Field(
        None, ge=0, le=1024, description="Score the prompt, with this many top tokens."
    )
    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_schema)] = Field(
        None, description="The output is JSON that fits this schema."
    )
    regex: Regex | None = Field(None, description="The output matches this regular expression.")
    choice: Choice | None = Field(None, description="The output is one of these; repeat the flag.")
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_plain)] = Field(
        {}, description="For the template, as KEY=VALUE."
    )
    source_lang: str | None = Field(None, description="For NLLB, the prompt's, such as eng_Latn.")
    target_lang: str | None = Field(None, description="For NLLB, the output's, such as deu_Latn.")
    chain: Chain | None = Field(None, description="Overrides the engine's; 0 decodes plainly.")
    tree: Tree | None = Field(None, description="Overrides the engine's; 0 drafts a chain.")
    raw: bool = Field(False, description="Do not apply the chat template to a text prompt.")
    trace: bool = Field(False, description="Record each round's proposals.")

    @property
    def constrains(self) -> bool:
        """Whether a grammar holds the output to a form."""
        return bool(self._constraints())

    def _constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            )
        given = self._constraints()
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be given together")
        if given and (self.min_tokens or self.ignore_eos):
            raise ValueError(
                f"{given[0]} ends the output, so min_tokens and ignore_eos cannot apply"
            )
        return self


@dataclass(frozen=True)
class Progress:
    """How far a request had come under another driver, from where it is to go on."""

    prompt: list[int]  # as that driver tokenized it; a template may write today's date
    tokens: Sequence[int] = ()  # the output that the client has received


@dataclass(frozen=True)
class Request:
    """A checked prompt with its parameters, as a client submits it to the driver."""

    prompt: str | list[int] | list[dict[str, Any]]
    params: Params
    streams: bool = False  # deliver every round's delta, not only the last
    stride: int = 1  # but wait until one would have so many tokens
    kept_tokens: tuple[str, ...] = ()  # special tokens kept in the text, for a server to parse
    forced_tokens: tuple[int, ...] = ()  # for `check`: the output, dictated
    guess: tuple[int, ...] = ()  # a likely output, whose tokens serve as free drafts
    calls: Calls | None = None  # the tool calls that a grammar is to enforce
    progress: Progress | None = None  # set if it was accepted before, by a driver that was lost


def make_params(values: Mapping[str, Any]) -> Params:
    """Checked parameters from a user's values, in which None stands for the default."""
    known = Params.model_fields
    given = {key: value for key, value in values.items() if value is not None or key not in known}
    return validate(Params, given, RequestError, "parameter")


def make_request(item: Prompt | Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    """A request from a prompt, or from a mapping with a prompt and parameters of its own."""
    if not isinstance(item, Mapping):
        return Request(_checked(item), make_params(defaults))
    known = {*PROMPT_KEYS, *LABEL_KEYS, *Params.model_fields}
    for key in item:
        if key not in known:
            raise RequestError(unknown("key", key, known))
    present = [key for key in PROMPT_KEYS if item.get(key) is not None]
    if len(present) != 1:
        raise RequestError(f"give exactly one of {', '.join(PROMPT_KEYS)}")
    prompt = item[present[0]]
    if present != ["prompt"] and not (isinstance(prompt, list | tuple) and prompt):
        raise RequestError(f"{present[0]!r} must be a list that is not empty")
    params = {k: v for k, v in item.items() if k not in PROMPT_KEYS + LABEL_KEYS and v is not None}
    first = prompt[0] if present == ["turns"] else prompt
    return Request(_checked(first), make_params({**defaults, **params}))


def _checked(prompt: Any) -> str | list[int] | list[dict[str, Any]]:
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, str):
        return _plain(prompt)
    if isinstance(prompt, list | tuple):
        kinds = set(map(type, prompt))  # so that millions of ids take no time
        if all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
            return list(map(int, prompt))
        if all(isinstance(each, Mapping) for each in prompt):
            return [_message(each, number) for number, each in enumerate(prompt, 1)]
    raise RequestError(
        f"a prompt is a string, a list of token ids or a list of messages, not {prompt!r:.80}"
    )


def _message(message: Mapping[str, Any], number: int) -> dict[str, Any]:
    """A chat message, whose content is text or a list of text parts. One that calls needs none."""
    content = message.get("content")
    is_parts = isinstance(content, list) and all(_is_text_part(part) for part in content)
    only_calls = content is None and message.get("tool_calls")
    has_content = isinstance(content, str) or is_parts or only_calls
    if not (isinstance(message.get("role"), str) and has_content):
        raise RequestError(f"message {number} needs a 'role' and a 'content', both text")
    try:
        return dict(_plain(message))
    except ValueError as error:
        raise RequestError(f"message {number} cannot be used: {error}") from None


def _is_text_part(part: Any) -> bool:
    """Whether a part is text. An image may have a caption under that key, and is not."""
    has_text = isinstance(part, Mapping) and isinstance(part.get("text"), str)
    return has_text and str(part.get("type", "text")).endswith("text")  # also `input_text`
