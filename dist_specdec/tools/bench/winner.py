"""The fastest arm at each concurrency, and the engine options that run it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import ByteSize, TypeAdapter

from dist_specdec.config.options import Options
from dist_specdec.tools.bench.pairing import Comparison, compare
from dist_specdec.tools.bench.sweep import PLAIN, Arm, Trial

# The options that plain decoding goes without.
_DRAFTING = {
    "draft",
    "draft_revision",
    "draft_option",
    "draft_tp",
    "draft_placement",
    "method",
    "boost",
    "chain",
    "tree",
}


@dataclass(frozen=True)
class Winner:
    """The fastest arm at one concurrency."""

    concurrency: int
    arm: Arm
    leads: dict[Arm, Comparison]  # over each of the other arms
    config: dict[str, Any]  # the engine options that run it

    def as_json(self) -> dict[str, Any]:
        """Its entry in the JSON report."""
        return {
            "concurrency": self.concurrency,
            "draft": self.arm.draft,
            "chain": self.arm.chain,
            "leads": [
                {"draft": arm.draft, "chain": arm.chain, **asdict(lead)}
                for arm, lead in self.leads.items()
            ],
            "config": self.config,
        }


def find_winners(trials: Sequence[Trial], variants: Sequence[Options]) -> list[Winner]:
    """At each concurrency, the arm with the highest paired speed-up, if any two arms compare.

    `variants` has the user's options for each `Arm.variant`.
    """
    by_concurrency: defaultdict[int, defaultdict[Arm, list[Trial]]]
    by_concurrency = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        by_concurrency[len(trial.entries)][trial.arm].append(trial)
    winners = []
    for concurrency, by_arm in by_concurrency.items():
        plains_leads = _leads(PLAIN, by_arm)
        if plains_leads:
            times = {PLAIN: 1.0} | {arm: lead.ratio for arm, lead in plains_leads.items()}
            best = min(times, key=times.__getitem__)  # a token's time, in plain decoding's
            leads = _leads(best, by_arm)
            winners.append(Winner(concurrency, best, leads, _config(best, variants[best.variant])))
    return winners


def _leads(arm: Arm, by_arm: Mapping[Arm, list[Trial]]) -> dict[Arm, Comparison]:
    """An arm's speed over each other arm's, where both have a rate."""
    return {
        other: lead
        for other, trials in by_arm.items()
        if other != arm and (lead := compare(by_arm[arm], trials))
    }


def _config(arm: Arm, options: Options) -> dict[str, Any]:
    """The options that run an arm, as a config file would hold them: without the defaults."""
    config = options.model_dump(mode="json", exclude_defaults=True)
    if memory := options.kv_cache_memory:
        rounded = memory.human_readable()
        if TypeAdapter(ByteSize).validate_python(rounded) == memory:
            config["kv_cache_memory"] = rounded
    if arm == PLAIN:
        return {key: value for key, value in config.items() if key not in _DRAFTING}
    return config | {"chain": arm.chain}
