"""How many tokens a step may take on, so that healthy ranks finish it within `step_timeout`."""

import logging
import math
from collections.abc import Sequence

from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.results import RankInfo

log = logging.getLogger(__name__)

# Floating-point operations a second that one CPU thread is trusted to reach. The native kernels do
# several times as many, which leaves room for attention, the drafter and a busy host.
_THREAD_FLOPS = 20e9


def tokens_per_step(plan: Plan, ranks: Sequence[RankInfo]) -> int:
    """`max_batch_tokens`, or fewer for a large target on few CPU threads.

    A full prefill chunk of gemma4-31B takes two cores longer than the default timeout, so every
    long prompt would be taken for a hang. The size of a chunk never changes the output.
    """
    options = plan.options
    threads = sum(r.threads for r in ranks if r.device == "cpu" and r.rank in plan.placement.target)
    if not threads:
        return options.max_batch_tokens
    affordable = options.step_timeout * threads * _THREAD_FLOPS / _flops_per_token(plan.target)
    tokens = max(1, min(options.max_batch_tokens, int(affordable)))
    if tokens < options.max_batch_tokens and "max_batch_tokens" in options.model_fields_set:
        log.warning(
            "Steps take %d tokens, not max_batch_tokens; raise step_timeout for more", tokens
        )
    return tokens


def _flops_per_token(target: Checkpoint) -> float:
    """A multiplication and an addition for each weight that a token meets.

    An encoder reads a source's tokens in the same steps, so its weights count in full.
    """
    specs = (target.manifest[name] for name in target.tensors)
    return sum(2 * math.prod(spec.shape) * (spec.read_share or 1) for spec in specs)
