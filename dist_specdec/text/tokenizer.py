"""Reading a checkpoint's tokenizer."""

import os

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.models.reading import read_shape


def has_tokenizer(folder: Folder) -> bool:
    return os.path.isfile(folder.path / "tokenizer.json")


def read_tokenizer(folder: Folder) -> Tokenizer:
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
    return tokenizer


def _stand_in(vocab: int) -> Tokenizer:
    """A token for each byte, and ids beyond those that read as `<id>`."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{number}>" for number in range(len(tokens), vocab)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def check_same_tokens(target: Tokenizer, folder: Folder) -> None:
    """Every id that both tokenizers use must mean the same. Extra ids on either side are fine."""
    if folder.random:  # its ids mean nothing
        return
    theirs = {number: token for token, number in read_tokenizer(folder).get_vocab().items()}
    for number in sorted(theirs):
        if (ours := target.id_to_token(number)) not in (None, theirs[number]):
            raise folder.error(
                f"the draft's tokenizer is not the target's: id {number} is "
                f"{theirs[number]!r} here and {ours!r} there"
            )
