"""The attention groups as the driver sees them: each one's KV pools, and which takes a request."""

from collections.abc import Sequence
from dataclasses import dataclass

from dist_specdec.config.plan import Plan
from dist_specdec.driver.page_pool import PagePool

# A cached token makes up for so many tokens of a group's load. A prefix thus draws requests to its
# group, but one that all of them share spills over to the next group after this many.
_CACHED_TOKEN_WORTH = 4


@dataclass(eq=False)
class KvGroup:
    """The pages of one attention group. Without `attention_dp` there is one group.

    A sequence takes all its pages from one group's pools, and finds only that group's cached ones.
    """

    index: int
    pools: list[PagePool]  # as `Plan.kv_pools`; all groups share an undivided drafter's
    # Pages ran short. Looking a prompt up costs its length, so admission waits for a change.
    short_of_pages: bool = False


class KvGroups:
    """All groups of an engine, with empty pools. The `Scheduler` admits requests to them."""

    def __init__(self, plan: Plan) -> None:
        self._copies = [
            [PagePool(pool.blocks) for _ in range(pool.copies)] for pool in plan.kv_pools
        ]
        self._groups = [  # the one that has gone longest without an admission is first
            KvGroup(index, [copies[index % len(copies)] for copies in self._copies])
            for index in range(plan.options.attention_dp)
        ]

    @property
    def pools(self) -> list[PagePool]:
        """Every pool of every group, once."""
        return [pool for copies in self._copies for pool in copies]

    @property
    def usage(self) -> float:
        """The share in use of the fullest kind of pool, over all groups. Any thread may ask."""
        return max(
            1 - sum(pool.free for pool in copies) / sum(pool.size for pool in copies)
            for copies in self._copies
        )

    def admitting(self) -> list[KvGroup]:
        """The groups that may have room for a request, in the order that breaks ties."""
        return [group for group in self._groups if not group.short_of_pages]

    def note_admission(self, group: KvGroup) -> None:
        """Let equally good groups take turns, so that all their prefix caches are used."""
        self._groups.remove(group)
        self._groups.append(group)

    def note_change(self) -> None:
        """Have admission try every group again, since pages or the queue have changed."""
        for group in self._groups:
            group.short_of_pages = False


def admission_cost(cached: int, running: Sequence[int]) -> int:
    """How badly a group suits a request: by its `cached` tokens, and its sequences' lengths."""
    return sum(running) - _CACHED_TOKEN_WORTH * cached
