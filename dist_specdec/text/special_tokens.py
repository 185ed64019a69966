"""The tokens that a folder declares beside its tokenizer's vocabulary, as transformers reads them.

They are spread over up to four files, since each release of transformers saved them differently.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from dist_specdec.checkpoint.folder import Folder

_STANDARD = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA = "extra_special_tokens"
_OLD_EXTRA = "additional_special_tokens"
_SPECIAL_OBJECT = {"__type": "AddedToken", "special": True}  # implied in special_tokens_map.json

Token = str | AddedToken  # bare text is a special token with no other flag; `str` gives any's text


@dataclass(frozen=True)
class SpecialTokens:
    """A folder's declared tokens. The tokenizer never splits one."""

    named: dict[str, Token]  # by role, such as `bos_token`: the chat template's variables
    extra: list[Token]  # special, but without a role
    listed: dict[int, Token]  # the added tokens, by the id that the files give them

    def add_to(self, tokenizer: Tokenizer, reset_flags: bool) -> None:
        """Add them all. One that is not in the vocabulary gets the next free id."""
        present = [*tokenizer.get_added_tokens_decoder().values(), *self.listed.values()]
        known = {str(token) for token in present}
        tokens = [token for _, token in sorted(self.listed.items())]
        special = [*self.named.values(), *self.extra]
        tokens += {repr(token): token for token in special if str(token) not in known}.values()
        added = [
            AddedToken(each, special=True) if isinstance(each, str) else each for each in tokens
        ]
        with_roles = {str(token) for token in self.named.values()}
        for token in added:
            if str(token) in with_roles:
                token.special = True
        tokenizer.add_tokens(added)
        if reset_flags:
            tokenizer.add_tokens([AddedToken(str(token), special=True) for token in special])


def read_special_tokens(
    folder: Folder, saved: Tokenizer, defaults: Mapping[str, str]
) -> SpecialTokens:
    """The tokens of a folder whose tokenizer.json is `saved`, and whose class has `defaults`.

    With `added_tokens_decoder`, tokenizer_config.json says it all. Without, the older
    special_tokens_map.json and added_tokens.json count too.
    """
    config = folder.json("tokenizer_config.json", required=False)
    with _reading(folder, "tokenizer_config.json"):
        if _OLD_EXTRA in config and not config.get(_EXTRA):
            config[_EXTRA] = config.pop(_OLD_EXTRA)
        # A model's own roles, such as `image_token`. The older file does not override them.
        own_roles = {
            key: _token(config.pop(key))
            for key, value in list(config.items())
            if key.endswith("_token") and key not in _STANDARD and isinstance(value, str)
        }
        own_roles |= _pop_extra_roles(config)
        named = _roles(dict(defaults) | config)
        extra = [_token(each) for each in config.get(_EXTRA, config.get(_OLD_EXTRA)) or []]
        if "added_tokens_decoder" in config:
            entries = config["added_tokens_decoder"].items()
            listed = {int(number): _token(entry) for number, entry in entries}
            return SpecialTokens(named | own_roles, extra, listed)

    older = folder.json("special_tokens_map.json", required=False)
    with _reading(folder, "special_tokens_map.json"):
        own_roles |= _pop_extra_roles(older)
        typed = {
            key: value | _SPECIAL_OBJECT if isinstance(value, dict) else value
            for key, value in older.items()
        }
        named = _roles(dict(defaults) | config | typed)
        # Only a token that is known by now makes its entry in added_tokens.json special.
        as_text = {key: value for key, value in config.items() if isinstance(value, str)}
        special = [token for role, token in _roles(as_text | typed).items() if role in _STANDARD]
        if _EXTRA in config or _EXTRA in older:
            extra = [_token(each) for file in (config, older) for each in file.get(_EXTRA) or []]
            special += extra
        elif _OLD_EXTRA in older:
            extra = [_token(each) for each in older[_OLD_EXTRA] or []]
    listed = _read_added_tokens(folder, {str(token) for token in special})
    return SpecialTokens(named | own_roles, extra, listed | saved.get_added_tokens_decoder())


def _read_added_tokens(folder: Folder, special: set[str]) -> dict[int, Token]:
    ids = folder.json("added_tokens.json", required=False)
    with _reading(folder, "added_tokens.json"):
        return {
            int(number): AddedToken(text, special=text in special, normalized=text not in special)
            for text, number in ids.items()
        }


def _roles(settings: Mapping[str, Any]) -> dict[str, Token]:
    """The tokens under keys such as `bos_token`, the standard ones first, as their ids run."""
    roles = [role for role in _STANDARD if settings.get(role) is not None]
    for key, value in settings.items():
        is_token = isinstance(value, str) or (isinstance(value, dict) and "__type" in value)
        if key.endswith("_token") and key not in _STANDARD and is_token:
            roles.append(key)
    return {role: _token(settings[role]) for role in roles}


def _pop_extra_roles(settings: dict[str, Any]) -> dict[str, Token]:
    """Take `extra_special_tokens` out of `settings` if it maps roles to tokens, and is no list."""
    if not isinstance(settings.get(_EXTRA), dict):
        return {}
    return {role: _token(value) for role, value in settings.pop(_EXTRA).items()}


def _token(entry: Any) -> Token:
    """A token from its text, or from an object with `content` and flags."""
    if isinstance(entry, str):
        return entry
    if not (isinstance(entry, dict) and isinstance(entry.get("content"), str)):
        raise ValueError(f"{entry!r:.80} is neither text nor an object with a 'content'")
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


@contextmanager
def _reading(folder: Folder, file: str) -> Iterator[None]:
    """Turn the error of a value that has the wrong form into one that names its file."""
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        raise folder.error(f"cannot read the tokens in {file}: {error}") from None
