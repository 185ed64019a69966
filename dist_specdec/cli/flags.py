"""Flags made from the pydantic models, so that flags, keys and arguments cannot drift apart."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from dist_specdec.config import vllm_names
from dist_specdec.drafters import registry
from dist_specdec.errors import ConfigError

Command = Callable[..., None]
Values = dict[str, Any]

Config = Annotated[Path | None, typer.Option(help="A YAML file of engine options; flags win.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_SPELLINGS = {
    "max_tokens": ["--max-tokens", "--num-gen"],
    "raw": ["--raw-prompt"],
    "trace": ["--trace"],
    "ignore_eos": ["--ignore-eos"],
}
_OPTIONAL_LISTS = {"choice"}  # whose flags are repeated too
_NOT_POSITIONAL = {"--target": "a model is given as --target", "--prompt": "text as --prompt"}


class HintingCommand(TyperCommand):
    """A command that answers vLLM's flags, and its `serve MODEL`, with the names used here."""

    allow_extra_args = True  # so that they are refused here

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {flag for parameter in self.params for flag in parameter.opts}
        try:
            extra = super().parse_args(ctx, list(args))  # the parser uses its list up
        except Exception as error:  # typer's releases differ in where NoSuchOption is defined
            flag = getattr(error, "option_name", "")
            for short, long in vllm_names.SHORT_FLAGS.items():
                if flag == short[:2] and short in args:  # read as two short flags
                    flag = long
            if flag not in flags and (advice := vllm_names.advice(flag)):
                raise ConfigError(f"unknown option {flag}; {advice}") from None
            raise
        if extra:
            hints = [hint for flag, hint in _NOT_POSITIONAL.items() if flag in flags]
            raise ConfigError("; ".join([f"unexpected argument {extra[0]!r}", *hints]))
        return extra


def flags_of(
    model: type[BaseModel], argument: str, panel: str, omit: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace the command's `argument` by a flag per field; it receives those that were given."""
    fields = {name: field for name, field in model.model_fields.items() if name not in omit}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def collect(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in fields}
            values = {
                name: _convert(name, fields[name], value)
                for name, value in given.items()
                if value not in (None, [])
            }
            command(**arguments, **{argument: values})

        parameters = inspect.signature(command).parameters.values()
        flags = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name != argument]
        flags += [_parameter(name, field, panel) for name, field in fields.items()]
        collect.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        collect.__annotations__ = {each.name: each.annotation for each in flags}
        return collect

    return decorate


def _parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """The function parameter from which typer makes a field's flag."""
    flag = name.replace("_", "-")
    kind: Any = str  # pydantic parses the text, so that a bad value reads the same from anywhere
    spellings = [f"--{flag}"]
    if field.annotation is bool:
        kind, spellings = bool, [f"--{flag}/--no-{flag}"]
    elif typing.get_origin(field.annotation) in (list, dict) or name in _OPTIONAL_LISTS:
        kind = list[str]
    default = field.default
    plain = field.is_required() or not default or kind is bool
    description = str(field.description).replace("{methods}", ", ".join(registry.NAMES))
    option = typer.Option(
        *_SPELLINGS.get(name, spellings),
        help=description if plain else f"{description} Default: {default}.",
        metavar="" if kind is bool else "VALUE",
        rich_help_panel=panel,
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _convert(name: str, field: FieldInfo, value: Any) -> Any:
    """A flag's text as its field takes it: a list of ids, a mapping from KEY=VALUE, or as it is."""
    if name == "stop_token_ids":
        return [int(each) if each.isdecimal() else each for ids in value for each in ids.split(",")]
    if typing.get_origin(field.annotation) is not dict:
        return value
    pairs = {}
    for item in value:
        key, equals, text = item.partition("=")
        if not equals:
            raise ConfigError(f"--{name.replace('_', '-')} takes KEY=VALUE, not {item!r}")
        try:
            pairs[key] = yaml.safe_load(text)
        except yaml.YAMLError:
            pairs[key] = text
    return pairs
