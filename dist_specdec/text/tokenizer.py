"""Reading, using and comparing checkpoints' tokenizers."""

import os
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.errors import RequestError
from dist_specdec.models.reading import read_shape


def has_tokenizer(folder: Folder) -> bool:
    return os.path.isfile(folder.path / "tokenizer.json")


def read_tokenizer(folder: Folder, architecture: str | None = None) -> Tokenizer:
    """The folder's tokenizer, which neither truncates nor pads. Random weights need no file.

    To encode text with it, give the target's `architecture`.
    """
    if not has_tokenizer(folder):
        if folder.random:
            return _stand_in(read_shape(folder).vocab)
        raise folder.error("tokenizer.json is missing; name its folder with --tokenizer-path")
    try:
        tokenizer = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise folder.error(f"cannot read tokenizer.json: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Flan's file would make a token of a space at the end or before a sentinel. Neither
    # SentencePiece nor transformers does.
    if architecture == "t5" and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        steps = [pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def tokenize(tokenizer: Tokenizer, text: str) -> list[int]:
    """The token ids of a prompt's text, with no special token added."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode: {error.reason}") from None
    # The batch call releases the GIL, so a long prompt does not stall other requests.
    return tokenizer.encode_batch([text], add_special_tokens=False)[0].ids


def has_added_tokens(tokenizer: Tokenizer, names: Iterable[str]) -> bool:
    """Whether all `names` are added tokens, which the tokenizer never splits."""
    return set(names) <= {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _stand_in(vocab: int) -> Tokenizer:
    """A tokenizer for random weights: a token for each byte, then ids that read as `<id>`."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{number}>" for number in range(len(tokens), vocab)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def check_same_tokens(target: Tokenizer, folder: Folder) -> None:
    """Refuse a draft whose tokenizer, in `folder`, gives any id another meaning than the target's.

    Extra ids on either side are fine.
    """
    if folder.random:  # its ids mean nothing
        return
    draft_tokens = {number: token for token, number in read_tokenizer(folder).get_vocab().items()}
    for number in sorted(draft_tokens):
        if (target_token := target.id_to_token(number)) not in (None, draft_tokens[number]):
            raise folder.error(
                f"the draft's tokenizer is not the target's: id {number} is "
                f"{draft_tokens[number]!r} here and {target_token!r} there"
            )
