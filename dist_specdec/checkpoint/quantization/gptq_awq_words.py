"""Unpacking a slice of a GPTQ or AWQ matrix from its int32 words. `gptq_awq` has the shapes."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_specdec.checkpoint.quantization.checks import PER_WORD, unsupported
from dist_specdec.checkpoint.quantization.slicing import covering
from dist_specdec.config.tensors import Dialect, StoredTensor
from dist_specdec.errors import CheckpointError

# `read(tensor, *spans)` gives those spans of a tensor's leading dimensions, as its file has them.
Read = Callable[..., Tensor]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs is, from the lowest
_ONE_IN_EACH_NIBBLE = 0x11111111
_SYMMETRIC_ZERO = 8


def read_parts(
    stored: StoredTensor, read: Read, rows: range, inputs: range, groups: range
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and zeros of some outputs and inputs, as `Quantized` has them."""
    how = stored.quantization
    assert how
    _check_implied(stored, read, rows, groups)
    read_codes = _awq_codes if how.dialect == "awq" else _gptq_codes
    zeros = _zeros(how.zeros, how.dialect, read, rows, groups) if how.zeros else None
    return read_codes(stored, read, rows, inputs), read(how.scales, groups, rows).T, zeros


def _gptq_codes(stored: StoredTensor, read: Read, rows: range, inputs: range) -> Tensor:
    """`[rows, inputs / 2]`. A word has eight inputs in order, so its bytes are ours already."""
    span = covering(inputs, PER_WORD)
    words = read(stored, span, rows).T
    pairs = words.flatten().view(torch.uint8).view(len(rows), len(span) * PER_WORD // 2)
    return pairs.narrow(1, inputs.start % PER_WORD // 2, len(inputs) // 2)


def _awq_codes(stored: StoredTensor, read: Read, rows: range, inputs: range) -> Tensor:
    """`[rows, inputs / 2]`. A word has eight outputs, so each of our bytes comes from two words."""
    stored_bytes = read(stored, inputs, covering(rows, PER_WORD)).view(torch.uint8)
    even, odd = stored_bytes[::2], stored_bytes[1::2]
    pairs = torch.stack([even & 0x0F | odd << 4, even >> 4 | odd & 0xF0], 2).flatten(1)
    return _by_output(pairs, "awq", rows)


def _zeros(
    qzeros: StoredTensor, dialect: Dialect, read: Read, rows: range, groups: range
) -> Tensor:
    """`[rows, groups]` zero points.

    GPTQ's first format stores each less one, so that 0 becomes 15. GPTQModel subtracts from the
    whole word, where a 0 also borrows from the next output's zero.
    """
    words = read(qzeros, groups, covering(rows, PER_WORD)).long()
    if dialect == "gptqmodel":
        words = words + _ONE_IN_EACH_NIBBLE
    nibbles = (words[..., None] >> 4 * torch.arange(PER_WORD)).flatten(1)
    if dialect == "gptq":
        nibbles = nibbles + 1
    return _by_output(nibbles & 15, dialect, rows)


def _by_output(nibbles: Tensor, dialect: Dialect, rows: range) -> Tensor:
    """`[rows, n]`, from `[n, nibbles]` of the whole words that hold those outputs."""
    outputs = torch.arange(len(rows)) + rows.start % PER_WORD
    if dialect == "awq":
        outputs = outputs // PER_WORD * PER_WORD + torch.tensor(_AWQ_NIBBLES)[outputs % PER_WORD]
    return nibbles.T.contiguous()[outputs]


def _check_implied(stored: StoredTensor, read: Read, rows: range, groups: range) -> None:
    """Refuse a matrix if a part that is not held has other values than its settings imply."""
    how = stored.quantization
    assert how
    for part in how.implied:
        where = f"{part.source}: tensor {part.name}"
        if part.name.endswith(".g_idx"):
            if (read(part) != torch.arange(stored.shape[1]) // how.group).any():
                raise unsupported(f"{where} shows activation ordering (desc_act), which")
        elif part.name.endswith(".qzeros"):
            if (_zeros(part, how.dialect, read, rows, groups) != _SYMMETRIC_ZERO).any():
                raise CheckpointError(
                    f"{where} has zero points other than {_SYMMETRIC_ZERO}, though the settings "
                    "call it symmetric; correct their sym, zero_point or checkpoint_format "
                    "(gptq stores a zero point less one, and gptq_v2 stores it as it is)"
                )
        elif read(part).any():
            raise CheckpointError(f"{where} is not zero, but config.json describes no such bias")
