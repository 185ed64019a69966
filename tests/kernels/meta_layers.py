"""One rank's layers on the meta device, where a pass has its shapes and launches but no values."""

from functools import cache

import torch

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.caches import PAGE
from dist_specdec.config.sharding import head_share
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.shard import Shard
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.peer_memory import PeerMemory
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma

META = torch.device("meta")
SLIDING_LAYER, GLOBAL_LAYER = 0, PERIOD - 1
PREFILL_ROWS = 2048


class AbsentPeers(Group):
    """A first rank whose all-reduces through the collective library launch nothing."""

    def __init__(self, size, peer_memory):
        super().__init__(0, size)
        if peer_memory and size > 1:
            self.peer_memory = PeerMemory(torch.empty(size, dtype=torch.int64, device=META))

    def all_reduce(self, parts, *_):
        return parts[0]


@cache
def gemma4_31b(int4=False):
    """The checkpoint of the 31B's first sliding layers and its first global one."""
    with torch.device("cpu"):
        return Gemma(layers=PERIOD, int4=int4).plan(kernels="torch").target


def shard_of(kernels, checkpoint, tp, peer_memory=True):
    return Shard(kernels, AbsentPeers(tp, peer_memory), Weights(checkpoint, META, lambda _: None))


def long_cache(attention, tp):
    """One layer's cache, with room for so many keys that attention takes all of its lanes."""
    _, held = head_share(attention, 0, tp)
    pool = torch.empty(
        9000, len(held), 2, PAGE * attention.head_dim, dtype=torch.bfloat16, device=META
    )
    return PagedKv(pool, torch.empty(18, 8192, dtype=torch.int32, device=META))


def batch_of(rows):
    return Batch(torch.empty(3, rows, dtype=torch.int32, device=META))


def layer_inputs(shape, index, tp, rows):
    """The arguments of a layer's pass: the states, the rotation, the cache and the batch."""
    attention = shape.layers[index]
    x = torch.empty(rows, shape.hidden, device=META)
    rotation = torch.empty(rows, attention.head_dim, device=META)
    return x, rotation, long_cache(attention, tp), batch_of(rows)
