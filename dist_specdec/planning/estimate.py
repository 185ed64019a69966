"""For `dist-specdec plan`: what fits in a given memory, and how fast decoding can be."""

from dataclasses import dataclass
from typing import Literal

from dist_specdec.config.caches import CacheGroup
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Plan
from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import ConfigError
from dist_specdec.planning.memory import (
    gib,
    kv_bytes,
    room_for_kv,
    shard_bytes,
    weight_bytes,
    with_kv_memory,
)
from dist_specdec.planning.working_memory import working_bytes


@dataclass(frozen=True)
class RankBytes:
    """What one rank holds, in bytes."""

    rank: int
    role: str
    target_bytes: int
    draft_bytes: int
    kv_bytes: int
    work_bytes: int


@dataclass(frozen=True)
class Estimate:
    """Whether a plan fits its devices, and if so, its capacity and bounds on its speed."""

    ranks: list[RankBytes]
    fits: bool
    problem: str | None = None
    max_seq_len: int = 0
    context: int = 0
    batch: int = 0  # sequences of `context` tokens that run without preemption
    batch_limit: Literal["memory", "max_batch"] | None = None  # what keeps it from being larger
    plain_tokens_per_s: float = 0.0  # upper bounds, for one stream at `context`
    chain: int = 0
    rounds_per_s: float = 0.0


def estimate(plan: Plan, memory: int, bandwidth: float, context: int) -> Estimate:
    """Estimate a plan on ranks that each have `memory` bytes and `bandwidth` bytes a second."""
    world = plan.placement.world
    weights = max(weight_bytes(plan, r, False) + weight_bytes(plan, r, True) for r in world)
    room = room_for_kv(plan, memory, weights)
    wanted = plan.options.kv_cache_memory
    try:
        if not room:
            raise ConfigError("nothing is left for KV; raise tp or use a quantized checkpoint")
        plan = with_kv_memory(plan, wanted or room)
        if max(kv_bytes(plan, rank) for rank in world) > room:
            raise ConfigError(f"{gib(room)} is left for KV; lower kv_cache_memory")
    except ConfigError as error:
        return Estimate(_ranks(plan), fits=False, problem=str(error))

    context = min(context, plan.max_seq_len)
    batch = _sequences_that_fit(plan, context)
    # The pages that a decoding sequence reads.
    held = [
        group.covering(context) - group.first_needed(context - 1) for group in plan.cache_groups
    ]

    def seconds(draft: bool, rows: int = 1) -> float:
        """The time to read what one pass of the target or the drafter needs."""
        checkpoint = plan.draft.checkpoint if draft and plan.draft else plan.target
        ranks = plan.placement.draft if draft else plan.placement.target
        read: float = shard_bytes(checkpoint, plan.dtype, 0, len(ranks), rows)
        part = _part_of_kv_read(checkpoint.shape, context, rows)
        for group, pages in zip(plan.cache_groups, held, strict=True):
            if group.draft == (draft and not checkpoint.shape.borrows_kv):
                times = _readers(group, checkpoint.shape) / len(group.layers)
                read += times * part * pages * group.page_bytes[ranks[0]]
        return read / bandwidth

    chain = 0
    if draft := plan.draft:
        asked = plan.options.chain
        chain = min(draft.suggested_chain if asked == "auto" else asked, draft.longest_chain)
    passes = plan.draft.passes(chain) if plan.draft else 0
    return Estimate(
        _ranks(plan),
        fits=True,
        max_seq_len=plan.max_seq_len,
        context=context,
        batch=min(batch, plan.options.max_batch),
        batch_limit="max_batch" if batch > plan.options.max_batch else "memory",
        plain_tokens_per_s=1 / seconds(False),
        chain=chain,
        rounds_per_s=1 / (seconds(False, 1 + chain) + passes * seconds(True)) if chain else 0.0,
    )


def _sequences_that_fit(plan: Plan, context: int) -> int:
    """How many sequences of `context` tokens are sure to run at once in the pools' memory.

    Each attention group's newest is taken to be in its prefill, when a sliding group also holds a
    whole chunk.
    """
    round_rows = 1 + MAX_CHAIN * plan.speculates
    counts = []
    for index, pool in enumerate(plan.kv_pools):
        groups = [group for group in plan.cache_groups if group.pool == index]
        # A drafter writes the last round's rows, and then its drafts'.
        decoding = sum(g.blocks_held(context, round_rows * (1 + g.draft)) for g in groups)
        prefilling = sum(group.blocks_held(context) for group in groups)
        each = 1 + (pool.fitting_blocks - prefilling) // min(decoding, prefilling)
        counts.append(pool.copies * each)
    return min(counts)


def _readers(group: CacheGroup, shape: ModelShape) -> int:
    """How many of a model's layers read this group's pages: their own, or ones that they borrow."""
    return sum(
        (index if layer.borrows is None else layer.borrows) in group.layers
        for index, layer in enumerate(shape.layers)
    )


def _part_of_kv_read(shape: ModelShape, context: int, rows: int) -> float:
    """The share of the cache that a pass reads.

    An indexer reads all of its own keys, and attention then reads only the rows it chose.
    """
    latent = next((layer.latent for layer in shape.layers), None)
    if not (latent and latent.indexer):
        return 1.0
    skipped = max(0.0, 1 - latent.indexer.chosen / context) ** rows
    return 1 - skipped * (latent.rank + latent.rope_dim) / latent.width


def _ranks(plan: Plan) -> list[RankBytes]:
    return [
        RankBytes(
            rank,
            plan.placement.role(rank),
            weight_bytes(plan, rank, draft=False),
            weight_bytes(plan, rank, draft=True),
            kv_bytes(plan, rank),
            working_bytes(plan),
        )
        for rank in plan.placement.world
    ]
