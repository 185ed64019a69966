"""Reading, using and comparing checkpoints' tokenizers."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.location import OLDER_TOKENIZER
from dist_specdec.errors import RequestError
from dist_specdec.models.reading import read_shape
from dist_specdec.notices import warn_once
from dist_specdec.text.special_tokens import SpecialTokens, read_special_tokens
from dist_specdec.text.tokenizer_classes import (
    AS_SAVED,
    TokenizerClass,
    fix_mistral_regex,
    named_class,
)

log = logging.getLogger(__name__)

_FILE = "tokenizer.json"


@dataclass(frozen=True)
class LoadedTokenizer:
    """A folder's tokenizer as transformers' `AutoTokenizer` sets it up.

    It neither truncates nor pads.
    """

    tokenizer: Tokenizer
    named_tokens: dict[str, str] = field(default_factory=dict)  # by role, such as `bos_token`
    # What it puts around a plain text, such as BOS. A chat has only what its template writes.
    leading_ids: tuple[int, ...] = ()
    trailing_ids: tuple[int, ...] = ()

    def eos_ids(self, vocab: int) -> frozenset[int]:
        """The id of `eos_token`, if there is one that a model of `vocab` tokens can emit."""
        number = self.tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))
        return frozenset([number] if number is not None and number < vocab else [])


def has_tokenizer(folder: Folder) -> bool:
    return folder.holds(_FILE)


def load_tokenizer(folder: Folder) -> LoadedTokenizer:
    """Read all of a folder's tokenizer files. Random weights need none."""
    if folder.random and not has_tokenizer(folder):
        return LoadedTokenizer(_stand_in(read_shape(folder).vocab))
    config = folder.json("tokenizer_config.json", required=False)
    if config.get("fast_tokenizer_files"):
        raise folder.error("tokenizer_config.json's fast_tokenizer_files is not supported")
    saved = _read_saved(folder)
    kind = _fitting_class(folder, saved)
    declared = read_special_tokens(folder, saved, kind.default_tokens)
    tokenizer = kind.rebuild(saved, config) if kind.rebuild else saved
    declared.add_to(tokenizer, reset_flags=kind.resets_special_tokens)
    _warn_of_disagreement(folder, saved, declared, tokenizer)
    if config.get("fix_mistral_regex"):
        fix_mistral_regex(folder, tokenizer)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))

    named = {role: str(token) for role, token in declared.named.items()}

    def ids_of(*roles: str) -> tuple[int, ...]:
        ids = [tokenizer.token_to_id(named.get(role, "")) for role in roles]
        return tuple(each for each in ids if each is not None)

    if kind.leading_tokens is not None:
        return LoadedTokenizer(tokenizer, named, ids_of(*kind.leading_tokens))
    if has_tokenizer(folder):
        return LoadedTokenizer(tokenizer, named, *_ids_around_text(tokenizer))
    leading = ids_of("bos_token") if config.get("add_bos_token") else ()
    trailing = ids_of("eos_token") if config.get("add_eos_token") else ()
    return LoadedTokenizer(tokenizer, named, leading, trailing)


def _read_saved(folder: Folder) -> Tokenizer:
    """The tokenizer as it was saved, before a class and the other files have their say."""
    if not (has_tokenizer(folder) or all(map(folder.has, OLDER_TOKENIZER))):
        raise folder.error(
            f"{_FILE} is missing; name its folder with --tokenizer-path. tokenizer.model and "
            "tekken.json are not read: transformers' save_pretrained converts them"
        )
    if not has_tokenizer(folder):
        folder.fetch(OLDER_TOKENIZER)
    older = [str(folder.path / name) for name in OLDER_TOKENIZER]
    try:
        if has_tokenizer(folder):
            return Tokenizer.from_file(str(folder.path / _FILE))
        return _byte_level(models.BPE.from_file(*older))
    except Exception as error:  # tokenizers raises nothing narrower
        files = _FILE if has_tokenizer(folder) else " and ".join(OLDER_TOKENIZER)
        raise folder.error(f"cannot read {files}: {error}") from None


def _fitting_class(folder: Folder, saved: Tokenizer) -> TokenizerClass:
    """The folder's class, unless it is for another kind of vocabulary and would garble all text."""
    kind = named_class(folder)
    byte_level = "ByteLevel" in repr([saved.pre_tokenizer, saved.decoder])
    if kind.rebuild and not (isinstance(saved.model, kind.model) and kind.byte_level == byte_level):
        warn_once(f"{folder.name}: {kind.name} does not fit {_FILE}, which is used as it stands")
        kind = AS_SAVED
    if not (kind.rebuild or has_tokenizer(folder)):
        raise folder.error(f"{_FILE} is missing, and no tokenizer_class says how to use vocab.json")
    return kind


def _ids_around_text(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the tokenizer's post-processor puts before and after any text."""
    encoding = tokenizer.encode("a")
    own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    ids = tuple(encoding.ids)
    return (ids[: own[0]], ids[own[-1] + 1 :]) if own else (ids, ())


def _warn_of_disagreement(
    folder: Folder, saved: Tokenizer, declared: SpecialTokens, tokenizer: Tokenizer
) -> None:
    """Warn of an added token that does not get the id which a file gives it."""
    added = {token.content: at for at, token in tokenizer.get_added_tokens_decoder().items()}
    for number, token in [*declared.listed.items(), *saved.get_added_tokens_decoder().items()]:
        if (actual := added.get(str(token))) != number:
            fate = "ordinary text" if actual is None else f"id {actual}"
            warn_once(
                f"{folder.name}: its tokenizer files disagree: {str(token)!r} is listed as id "
                f"{number}, but is {fate}, as it is in transformers"
            )
            return


def tokenize(tokenizer: Tokenizer, text: str) -> list[int]:
    """The token ids of a prompt's text, with no special token added."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode: {error.reason}") from None
    # The batch call releases the GIL, so a long prompt does not stall other requests.
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def has_added_tokens(tokenizer: Tokenizer, names: Iterable[str]) -> bool:
    """Whether all `names` are added tokens, which the tokenizer never splits."""
    return set(names) <= {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _stand_in(vocab: int) -> Tokenizer:
    """A tokenizer for random weights: a token for each byte, then ids that read as `<id>`."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{number}>" for number in range(len(tokens), vocab)]
    return _byte_level(models.BPE({token: number for number, token in enumerate(tokens)}, []))


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def check_same_tokens(target: Tokenizer, folder: Folder) -> None:
    """Refuse a draft whose tokenizer, in `folder`, numbers ordinary tokens unlike the target's.

    Its drafts would be noise. Added and renamed tokens only cost a draft where they come up.
    """
    if folder.random:  # its ids mean nothing
        return
    draft = _read_saved(folder)
    added = {*draft.get_added_tokens_decoder(), *target.get_added_tokens_decoder()}
    renamed = []
    for number, token in sorted((number, token) for token, number in draft.get_vocab().items()):
        if (target_token := target.id_to_token(number)) in (None, token):
            continue
        difference = f"id {number} is {token!r} here and {target_token!r} there"
        moved_to = target.token_to_id(token)
        if moved_to is not None and added.isdisjoint((number, moved_to)):
            raise folder.error(f"the draft's tokenizer is not the target's: {difference}")
        renamed.append(difference)
    if renamed:
        log.warning(
            "%s: its tokenizer differs from the target's in %d of %d ids (%s); "
            "that can cost speed, but cannot change the output",
            *(folder.name, len(renamed), draft.get_vocab_size(), renamed[0]),
        )
