"""What a rank needs in memory, from the plan alone."""

import math
from dataclasses import replace

from pydantic import ByteSize

from dist_specdec.config.caches import size_pools
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Checkpoint, Plan, StoredTensor
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.sharding import head_share, share

_LIBRARIES = 2 << 30  # NCCL's buffers, graphs and the kernels' scratch
_KV_SHARE = 0.95  # of what is left; the rest is for fragmentation
_EMBEDDING = "embed_tokens.weight"
_REPLICATED = (  # modules that are whole on every rank
    *("pre_projection", "post_projection", "eh_proj"),
    *("q_a_proj", "kv_a_proj_with_mqa", "wq_b", "wk", "weights_proj"),
    *("gate", "fc1_latent_proj", "fc2_latent_proj"),
)
_IN_FP32 = ("gate", "kv_b_proj")  # whatever the files and the engine have


def shard_bytes(checkpoint: Checkpoint, dtype: str, rank: int, size: int, rows: int = 0) -> int:
    """A rank's weights, before any packing that a backend does; or what a pass of `rows` reads.

    A pass reads the embedding only if that is the head too, and only the experts that its rows
    choose. They are taken to choose independently.
    """
    shape, total, experts = checkpoint.shape, 0.0, 0.0
    if routed := next(filter(None, shape.experts), None):
        experts = routed.count * (1 - (1 - routed.chosen / routed.count) ** rows if rows else 1)
    for name, tensor in checkpoint.tensors.items():
        if ".experts." in name:  # they are alike, so the first stands for all
            if ".experts.0." in name:
                total += experts * _held(shape, name, tensor, dtype, rank, size)
        elif rows and name.startswith("encoder."):  # it runs once a request
            continue
        elif not (rows and name == _EMBEDDING and not shape.tied_head):
            total += _held(shape, name, tensor, dtype, rank, size)
    return round(total)


def _held(
    shape: ModelShape, name: str, tensor: StoredTensor, dtype: str, rank: int, size: int
) -> float:
    values = math.prod(tensor.shape)
    if len(tensor.shape) < 2:
        return 4 * values
    path = name.split(".")
    module, part = path[-2], len(share(tensor.shape[0], rank, size)) / tensor.shape[0]
    if module in _REPLICATED:
        part = 1
    elif "self_attn" in path:
        layer = shape.layers[int(path[1])]
        queries, kv = head_share(layer, rank, size)
        keyed = module in ("k_proj", "v_proj")
        part = len(kv) / layer.kv_heads if keyed else len(queries) / layer.heads
    if module in _IN_FP32:
        return part * 4 * values
    item = 4 if dtype == "float32" else 2
    return part * (tensor.nbytes if tensor.quantization else item * values)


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
    rows = max(options.max_batch_tokens, plan.max_seq_len if shape.encoder else 0)  # a whole source
    width = (3 * shape.intermediate + 16 * shape.hidden) * (rows + sampled)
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


def as_settled(plan: Plan, memory: int | None) -> Plan:
    """The plan as ranks have sized it that report `memory` bytes of KV for each variant."""
    if memory is None or plan.options.kv_cache_memory is not None:
        return plan
    alternatives = tuple(with_kv_memory(each, memory) for each in plan.alternatives)
    return replace(with_kv_memory(plan, memory), alternatives=alternatives)


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
