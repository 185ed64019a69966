"""What a rank needs in memory, from the plan alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import ByteSize

from dist_specdec.spec.caches import size_pools
from dist_specdec.spec.options import MAX_CHAIN
from dist_specdec.spec.plan import Checkpoint, Plan
from dist_specdec.spec.sharding import head_share, share

_LIBRARIES = 2 << 30  # NCCL's buffers, graphs and the kernels' scratch
_KV_SHARE = 0.95  # of what is left; the rest is for fragmentation
_EMBEDDING = "embed_tokens.weight"
_REPLICATED = ("pre_projection.weight", "post_projection.weight")


def shard_bytes(
    checkpoint: Checkpoint, dtype: str, rank: int, size: int, read_in_a_pass: bool = False
) -> int:
    """A rank's weights, before any packing that a backend does.

    A pass reads all of them but the embedding, unless that is the head too.
    """
    shape, total = checkpoint.shape, 0.0
    for name, tensor in checkpoint.tensors.items():
        if read_in_a_pass and name == _EMBEDDING and not shape.tied_head:
            continue
        if len(tensor.shape) < 2:
            total += 4 * math.prod(tensor.shape)
            continue
        part = len(share(tensor.shape[0], rank, size)) / tensor.shape[0]
        if name in _REPLICATED:
            part = 1
        elif ".self_attn." in name:
            layer = shape.layers[int(name.split(".")[1])]
            queries, kv = head_share(layer, rank, size)
            keyed = name.endswith(("k_proj.weight", "v_proj.weight"))
            part = len(kv) / layer.kv_heads if keyed else len(queries) / layer.heads
        item = 4 if dtype == "float32" else 2
        total += part * (tensor.nbytes if tensor.quantization else item * math.prod(tensor.shape))
    return round(total)


def weight_bytes(plan: Plan, rank: int, draft: bool) -> int:
    ranks = plan.placement.draft if draft else plan.placement.target
    if rank not in ranks:
        return 0
    checkpoint = plan.draft.checkpoint if draft and plan.draft else plan.target
    table = plan.target.tensors[_EMBEDDING]
    if draft and ranks == plan.placement.target and not checkpoint.shape.tied_head:
        # A borrowed embedding that is sliced like the target's is held once.
        own = {n: t for n, t in checkpoint.tensors.items() if (n, t) != (_EMBEDDING, table)}
        checkpoint = replace(checkpoint, tensors=own)
    return shard_bytes(checkpoint, plan.dtype, ranks.index(rank), len(ranks))


def kv_bytes(plan: Plan, rank: int) -> int:
    return sum((group.pages + 1) * group.page_bytes.get(rank, 0) for group in plan.groups)


def working_bytes(plan: Plan) -> int:
    """A generous bound on the largest pass's activations and logits."""
    options, shape = plan.options, plan.target.shape
    sampled = options.max_batch * (1 + MAX_CHAIN * plan.speculates)
    width = (3 * shape.intermediate + 16 * shape.hidden) * (options.max_batch_tokens + sampled)
    return _LIBRARIES + 4 * (width + 3 * sampled * shape.vocab // options.tp)


def room_for_kv(plan: Plan, free: int, weights: int) -> int:
    return max(0, int(_KV_SHARE * (free - weights - working_bytes(plan))))


def with_kv_memory(plan: Plan, memory: int) -> Plan:
    """The plan with its pools sized for this many bytes a rank."""
    options = plan.options.model_copy(update={"kv_cache_memory": ByteSize(memory)})
    groups, max_seq_len = size_pools(
        plan.groups, memory, plan.target.shape.max_positions, options.max_seq_len, options.max_batch
    )
    return replace(plan, options=options, groups=tuple(groups), max_seq_len=max_seq_len)


def as_settled(plans: Sequence[Plan], memory: int | None) -> Sequence[Plan]:
    """The plans as ranks that report `memory` have sized them."""
    if memory is None or plans[0].options.kv_cache_memory is not None:
        return plans
    return [with_kv_memory(plan, memory) for plan in plans]


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
