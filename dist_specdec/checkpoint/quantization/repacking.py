"""Reading a slice of a quantized matrix from its file, into the layout that `Quantized` has."""

import torch
from torch import Tensor

from dist_specdec.checkpoint.quantization import gptq_awq_words
from dist_specdec.checkpoint.quantization.gptq_awq_words import Read
from dist_specdec.checkpoint.quantization.slicing import covering
from dist_specdec.config.tensors import GPTQ_AND_AWQ, StoredTensor

Parts = tuple[Tensor, Tensor, Tensor | None]  # codes, scales and zeros


def read_parts(
    stored: StoredTensor, read: Read, rows: range, inputs: range, groups: range
) -> Parts:
    """The codes, scales and zeros of some outputs and inputs, which lie in these groups.

    They are on the CPU, with any strides, and the zeros have any type.
    """
    how, nibbles = stored.quantization, stored.dtype == "I4"
    assert how
    if how.dialect in GPTQ_AND_AWQ:
        return gptq_awq_words.read_parts(stored, read, rows, inputs, groups)
    columns = covering(inputs, 1 + nibbles)
    codes = read(stored, rows)
    codes = (codes.view(torch.uint8) if nibbles else codes)[:, columns.start : columns.stop]
    zeros = None
    if how.dialect == "executorch" and how.zeros:
        scales, zeros = (
            read(part, groups, rows).T if nibbles else read(part, rows, groups)
            for part in (how.scales, how.zeros)
        )
        zeros = zeros if nibbles or zeros.any() else None
    else:
        outputs = torch.arange(rows.start, rows.stop)
        grid = read(how.scales).view(-(-stored.shape[0] // how.tile), -1)
        scales = grid[outputs // how.tile, groups.start : groups.stop]
        if how.zeros:  # eight outputs to a word
            words = read(how.zeros)[outputs // 8, groups.start : groups.stop]
            zeros = words >> (4 * (outputs % 8))[:, None].int() & 15
    return codes, scales, zeros
