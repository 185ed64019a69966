"""The opening and closing lines of a run."""

import math
from collections.abc import Sequence

from dist_specdec.cli.console import say
from dist_specdec.config.plan import Plan
from dist_specdec.planning.memory import gib, weight_bytes
from dist_specdec.results import Result, Stats
from dist_specdec.tools.bench.pooling import pooled_alpha, pooled_tau


def replicas_need(plan: Plan) -> str:
    """What all of a plan's replicas take together, in a sentence."""
    options = plan.options
    world = plan.placement.world
    ranks = options.replicas * len(world)
    weights = sum(weight_bytes(plan, rank, draft) for rank in world for draft in (False, True))
    needs = [f"{ranks} ranks"]
    if options.device == "cuda":
        needs.append(f"{ranks} GPUs")
    if options.threads:
        needs.append(f"{ranks * options.threads} CPUs")
    return (
        f"{options.replicas} replicas need {', '.join(needs)} and "
        f"{gib(options.replicas * weights)} for weights in all."
    )


def announce_replicas(plan: Plan) -> None:
    """Before several replicas start, say what they take, since Ray may have to wait for it."""
    if plan.options.replicas > 1:
        say(replicas_need(plan))


def speculation(stats: Sequence[Stats]) -> str:
    """Rounds, tokens per round (tau) and acceptance by depth (alpha), pooled over requests."""
    rounds = sum(request.rounds for request in stats)
    alpha = " ".join(f"{rate:.2f}" for rate in pooled_alpha(stats)) or "-"
    return f"rounds {rounds}, tau {pooled_tau(stats):.2f}, alpha {alpha}"


def describe(result: Result, sampled: bool) -> str:
    """One result's counts and speed in a line, with its seed if it was sampled."""
    stats = result.stats
    return (
        f"{len(result.token_ids)} tokens ({result.finish_reason}), {speculation([stats])}, "
        f"{stats.decode_tokens_per_s:.1f} tokens/s, first token after {stats.ttft_s:.2f} s"
    ) + (f", seed {result.seed}" if sampled else "")


def score_lines(result: Result) -> list[str]:
    """A line with the prompt's total log-probability, if any of its tokens were scored."""
    scores = [entry.logprob for entry in result.prompt_logprobs or () if entry]
    if not scores:
        return []
    total = math.fsum(scores)
    return [
        f"prompt: {len(scores)} tokens scored, log-probability {total:.4f}, "
        f"{total / len(scores):.4f} a token"
    ]


def trace_lines(result: Result) -> list[str]:
    """A line for each round of a result that has a trace."""
    lines = []
    for number, entry in enumerate(result.trace or (), 1):
        line = f"round {number}: proposed {entry['proposed']}, accepted {entry['accepted']}"
        branches = len(set(entry["parents"])) < len(entry["parents"])
        lines.append(f"{line}, parents {entry['parents']}" if branches else line)
    return lines
