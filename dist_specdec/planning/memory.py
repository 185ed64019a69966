"""What a rank needs in memory, from the plan alone."""

import math
from dataclasses import replace

from pydantic import ByteSize

from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.config.pools import size_pools
from dist_specdec.config.tensors import EMBEDDING
from dist_specdec.planning.working_memory import working_bytes

# Of the weights and the working memory, the share that torch's allocator loses between tensors.
_FRAGMENTATION = 0.01


def shard_bytes(checkpoint: Checkpoint, dtype: str, rank: int, size: int, rows: int = 0) -> int:
    """The size of one of `size` ranks' weights and spare slots, before a backend packs them.

    With `rows`, only what a decoding pass of so many rows reads. They are taken to choose their
    experts independently.
    """
    total = 0.0
    for name, number in checkpoint.alike_tensors:
        spec = checkpoint.manifest[name]
        times = 1 - (1 - spec.read_share) ** rows if rows else 1 + spec.spares
        total += number * times * _slice_bytes(checkpoint, name, dtype, rank, size)
    return round(total)


def _slice_bytes(checkpoint: Checkpoint, name: str, dtype: str, rank: int, size: int) -> float:
    """The size of a rank's slice of one tensor."""
    tensor, spec = checkpoint.tensors[name], checkpoint.manifest[name]
    if tensor.quantization and not spec.fp32:
        whole = tensor.nbytes
    else:
        is_wide = spec.fp32 or (dtype == "float32" and not spec.stays_bf16(tensor))
        whole = math.prod(tensor.shape) * (4 if is_wide else 2)
    return whole * spec.repeats * spec.held_share(rank, size)


def weight_bytes(plan: Plan, rank: int, draft: bool) -> int:
    """The size of the target's weights on a rank, or of the drafter's."""
    ranks = plan.placement.draft if draft else plan.placement.target
    if rank not in ranks:
        return 0
    checkpoint = plan.draft.checkpoint if draft and plan.draft else plan.target
    total = shard_bytes(checkpoint, plan.dtype, ranks.index(rank), len(ranks))
    return total - shared_embedding_bytes(plan, rank) if draft else total


def shared_embedding_bytes(plan: Plan, rank: int) -> int:
    """The size on a rank of an embedding that the drafter borrows, sliced like the target's."""
    if plan.draft is None or plan.placement.draft != plan.placement.target:
        return 0
    checkpoint = plan.draft.checkpoint
    borrows = checkpoint.tensors.get(EMBEDDING) == plan.target.tensors[EMBEDDING]
    if not borrows or checkpoint.shape.tied_head:
        return 0
    return round(_slice_bytes(checkpoint, EMBEDDING, plan.dtype, rank, plan.options.tp))


def kv_bytes(plan: Plan, rank: int) -> int:
    """The size of a rank's KV pool, with its spare blocks."""
    return sum(pool.bytes_on(rank) for pool in plan.kv_pools)


def room_for_kv(plan: Plan, free: int, weights: int) -> int:
    """The bytes left for KV on a device with `free` bytes, beside `weights`."""
    return max(0, free - round((1 + _FRAGMENTATION) * (weights + working_bytes(plan))))


def with_kv_memory(plan: Plan, memory: int) -> Plan:
    """The plan with its pools sized for this many bytes a rank."""
    options = plan.options.model_copy(update={"kv_cache_memory": ByteSize(memory)})
    kv = size_pools(plan.cache_groups, options, plan.target.shape.max_positions)
    return replace(
        plan, options=options, cache_groups=kv.groups, kv_pools=kv.pools, max_seq_len=kv.max_seq_len
    )


def as_settled(plan: Plan, memory: int | None) -> Plan:
    """The plan, resized to the KV `memory` that the ranks reported for each variant."""
    if memory is None or plan.options.kv_cache_memory is not None:
        return plan
    alternatives = tuple(with_kv_memory(each, memory) for each in plan.alternatives)
    return replace(with_kv_memory(plan, memory), alternatives=alternatives)


def gib(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
