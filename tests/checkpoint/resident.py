"""What a loaded model really holds."""

import gc
from dataclasses import is_dataclass

import torch

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.shard import Shard
from dist_specdec.models.registry import FAMILIES
from dist_specdec.parallel.group import Group


def matrix_bytes(plan):
    """Of every tensor that the target can reach. A view counts as all that it keeps alive.

    The native kernels' arena is the exception: only what has been taken from it is ever touched.
    """
    shape, cpu = plan.target.shape, torch.device("cpu")
    kernels = choose_kernels(plan.options, shape, cpu, getattr(torch, plan.dtype))
    shard = Shard(kernels, Group(), Weights(plan.target, cpu, lambda _: None))
    waiting, seen, held = (
        [FAMILIES[shape.architecture].model_class()(shard, shape)],
        {id(kernels)},
        {},
    )
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor) and item.is_mkldnn:
            held[id(item)] = item.nbytes
        elif isinstance(item, torch.Tensor):
            storage = item.untyped_storage()
            in_arena = storage.nbytes() >= 64 << 20
            owner = item if in_arena else storage
            held[owner.data_ptr()] = item.nbytes if in_arena else storage.nbytes()
        elif isinstance(item, list | tuple | dict):
            waiting += gc.get_referents(item)
        elif is_dataclass(item) or type(item).__module__.startswith("dist_specdec"):
            waiting += getattr(item, "__dict__", {}).values()
    return sum(held.values())
