"""`Status.fingerprint`: a short digest of what, besides a request, determines its output."""

import hashlib
from collections.abc import Sequence

from dist_specdec.config.plan import Plan
from dist_specdec.config.sharding import MIN_GRAIN
from dist_specdec.results import RankInfo
from dist_specdec.version import __version__

_DIGITS = 12

Identity = dict[str, str]  # what determines outputs, each fact under a name that an error can give


def fingerprint(plan: Plan, ranks: Sequence[RankInfo]) -> str:
    """A digest of the release, the arithmetic and the target's weights. It reads no file.

    The weights are known by their files' stamps, so a copy in another folder gives the same one.
    The drafter is left out, and so is the TP degree where it changes no output.
    """
    options, target = plan.options, plan.target
    tensors = target.tensors.values()
    parts = [part for tensor in tensors for part in tensor.with_parts()]
    facts = [
        __version__,
        ranks[0].kernels,
        ranks[0].device.partition(":")[0],
        plan.dtype,
        options.kv_cache_dtype,
        options.quantize,
        options.exact,
        options.tp if _degree_matters(plan, ranks[0].kernels) else None,
        target.shape,
        sorted(target.stop_ids),
        sorted({part.stamp.digest for part in parts if part.stamp}),
        sorted({part.dtype for part in parts}),  # all that tells random weights apart
        [tensor.update.scale for tensor in tensors if tensor.update],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGITS]


def _degree_matters(plan: Plan, kernels: str) -> bool:
    """Whether this is one of the cases in docs/architecture.md that round by TP degree."""
    shape = plan.target.shape
    widths = [layer.head_dim for layer in shape.layers]
    if shape.mamba:
        widths.append(shape.mamba.inner // shape.mamba.groups)
    has_odd_width = any(width % MIN_GRAIN for width in widths)
    return not plan.options.exact or kernels == "torch" or any(shape.experts) or has_odd_width
