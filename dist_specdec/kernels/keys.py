"""Sort keys: a score and an id in one integer, so that no two candidates tie."""

import torch
from torch import Tensor

_ID_MASK = 0xFFFFFFFF  # a key's low half, which holds the id's complement


def sort_keys(scores: Tensor, ids: Tensor) -> Tensor:
    """Pack fp32 scores and their ids into int64 keys that order by score, then by lowest id.

    An argmax or top-k of keys has no ties, so it is the same however the vocabulary is sharded.
    """
    bits = (scores + 0.0).view(torch.int32)  # the sum turns -0 into +0
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) | (_ID_MASK - ids)


def key_ids(keys: Tensor) -> Tensor:
    """The ids that `sort_keys` packed."""
    return _ID_MASK - (keys & _ID_MASK)


def key_scores(keys: Tensor) -> Tensor:
    """The scores that `sort_keys` packed."""
    bits = (keys >> 32).int()
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(torch.float32)
