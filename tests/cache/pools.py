"""A rank's KV caches, without its models."""

import torch

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.pool import RankPool
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel.group import Group


def caches_on(plan, rank, kernels=None):
    """The target's cache and the drafter's, of those that this rank holds."""
    kernels = kernels or TorchKernels(torch.device("cpu"), getattr(torch, plan.dtype))
    pool, caches = RankPool(plan, rank, kernels), []
    for draft, ranks in ((False, plan.placement.target), (True, plan.placement.draft)):
        if rank in ranks:
            group = Group(ranks.index(rank), len(ranks))
            target_layers = caches[0].layers if caches else []
            caches.append(KvCache(plan, pool, draft, kernels, group, target_layers))
    return caches
