"""`Status.fingerprint`: a short digest of what, besides a request, determines its output."""

from collections.abc import Sequence

from dist_specdec.checkpoint.checksums import short_digest
from dist_specdec.config.plan import Plan
from dist_specdec.config.summation import has_fixed_order
from dist_specdec.results import RankInfo
from dist_specdec.version import __version__

Identity = dict[str, str]  # what determines outputs, each fact under a name that an error can give


def fingerprint(plan: Plan, ranks: Sequence[RankInfo]) -> str:
    """A digest of the release, the arithmetic and the target's weights. It reads no file.

    The weights are known by their files' stamps, so a copy in another folder gives the same one.
    The drafter is left out, and so are the TP degree, `attention_dp` and `expert_parallel` where
    they change no output. Spare slots never do, since a copy of an expert is divided as its
    original is.
    """
    options, target = plan.options, plan.target
    tensors = target.tensors.values()
    parts = [part for tensor in tensors for part in tensor.with_parts()]
    computing = [rank for rank in ranks if rank.rank in plan.placement.target]
    facts = [
        __version__,
        sorted({(rank.kernels, rank.arithmetic) for rank in computing}),
        plan.dtype,
        options.kv_cache_dtype,
        options.quantize,
        options.exact,
        (options.tp, options.attention_dp) if _degree_matters(plan, computing) else None,
        None if _kernels_keep_order(plan, computing) else options.expert_parallel,
        target.shape,
        sorted(target.stop_ids),
        sorted({part.stamp.digest for part in parts if part.stamp}),
        sorted({part.dtype for part in parts}),  # all that tells random weights apart
        [tensor.update.scale for tensor in tensors if tensor.update],
    ]
    return short_digest(facts)


def _degree_matters(plan: Plan, ranks: Sequence[RankInfo]) -> bool:
    """Whether some sum of the target's is taken in an order that depends on the TP degree."""
    return not (_kernels_keep_order(plan, ranks) and has_fixed_order(plan.target.manifest))


def _kernels_keep_order(plan: Plan, ranks: Sequence[RankInfo]) -> bool:
    """Whether the kernels sum a slice of a matrix in the order that the whole one has."""
    return plan.options.exact and all(rank.kernels != "torch" for rank in ranks)
