"""`chain: auto`: the chain length that yields the most tokens a second, from what was measured."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import Draft
from dist_specdec.protocol import StepResult, Work

_PROBE_SHARE = 0.005  # of the time, spent on checking whether drafting pays again
_SAVED_TOKENS = 1  # the most that probing may save up, in the time that a token takes
_NEAR_TIE = 0.98
_EXPLORE_EVERY = 12  # rounds between tries of a neighbouring length
_MEMORY = 100  # drafts at a depth that its acceptance rate remembers
_STREAK_ODDS = 1e-4  # a run of first-draft outcomes this unlikely means the rate has changed


class Cost:
    """Seconds by size, as a level times a shape.

    The level follows quickly, since load and context length move all sizes together. So a size
    measured long ago stays comparable with one measured now.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._sizes: list[int] = []
        self._shape: dict[int, float] = {}
        self._seen: dict[int, int] = {}
        self._last = 0

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __call__(self, size: int) -> float:
        """Between measured sizes, a straight line. Beyond them, hopeful, so that they get tried."""
        sizes, shape = self._sizes, self._shape
        index = bisect_left(sizes, size)
        if index == len(sizes):
            return self._level * shape[sizes[-1]] * (size / sizes[-1]) ** 0.1
        if self._seen.get(size) == 1:  # that pass also paid for setting the size up
            return self._level * shape[size] * 0.75
        if index == 0:
            return self._level * shape[sizes[0]] * size / sizes[0]
        low, high = sizes[index - 1], sizes[index]
        return self._level * (shape[low] + (shape[high] - shape[low]) * (size - low) / (high - low))

    def observe(self, size: int, seconds: float) -> None:
        seen = self._seen[size] = self._seen.get(size, 0) + 1
        if seen == 1:
            self._sizes.insert(bisect_left(self._sizes, size), size)
            self._shape[size] = seconds / self._level
        elif seen <= 3:  # a first pass at a size is slow, and noise only ever adds
            self._shape[size] = min(self._shape[size], seconds / self._level)
        else:
            surprise = min(1.2, max(0.2, seconds / self(size)))
            if size == self._last:
                self._level *= surprise**0.3
            else:
                self._shape[size] *= surprise**0.25
                self._level *= surprise**0.1
        self._last = size


class Acceptance:
    """The chance that a draft is accepted once it is reached, by depth."""

    def __init__(self) -> None:
        self._reached = [0.0] * MAX_CHAIN
        self._accepted = [0.0] * MAX_CHAIN
        self._streak = 0  # of first drafts: positive for acceptances, negative for rejections
        self._odds = 1.0

    def rates(self) -> list[float]:
        rates, prior = [], 0.6
        for depth, (reached, accepted) in enumerate(
            zip(self._reached, self._accepted, strict=True)
        ):
            weight = 8 if depth else 2  # until a depth has its own record, it is like the last
            prior = (accepted + weight * prior) / (reached + weight)
            rates.append(prior)
        return rates

    def observe(self, chain: int, accepted: int) -> None:
        self._notice_change(accepted > 0)
        for depth in range(min(chain, accepted + 1, MAX_CHAIN)):
            self._reached[depth] += 1 - self._reached[depth] / _MEMORY
            self._accepted[depth] += (depth < accepted) - self._accepted[depth] / _MEMORY

    def _notice_change(self, hit: bool) -> None:
        if hit != (self._streak > 0):
            self._streak, self._odds = 0, 1.0
        rate = self.rates()[0]
        self._streak += 1 if hit else -1
        self._odds *= rate if hit else 1 - rate
        if self._odds < _STREAK_ODDS:  # start again from the streak alone
            self._reached = [abs(self._streak)] + [0.0] * (MAX_CHAIN - 1)
            self._accepted = [max(0, self._streak)] + [0.0] * (MAX_CHAIN - 1)
            self._odds = 1.0


class ChainPolicy:
    def __init__(self, draft: Draft | None) -> None:
        self._longest = draft.longest_chain if draft else 0
        self._suggested = min(draft.suggested_chain, self._longest) if draft else 0
        self._parallel = bool(draft and draft.flat_cost)
        self._verify = Cost()  # a pass and the driver's share, by rows
        self._draft = Cost()  # one of the drafter's passes, by sequences
        self._acceptance = Acceptance()
        self._credit = 0.0  # seconds that probing may spend
        self._asked = self._probing = self._untimed = False
        self._rounds = 0
        self._tokens = self._seconds = 0.0  # of recent rounds
        self._sizes = (1, 0)  # the sequences and other rows that were last chosen for

    def choose(self, sequences: int, other_rows: int) -> list[int]:
        """A chain for each of `sequences`, whose pass also has `other_rows`."""
        self._asked, self._probing, self._sizes = True, False, (sequences, other_rows)
        if not self._draft:  # nothing is known yet; one sequence finds out cheaply
            return [self._suggested] + [0] * (sequences - 1)
        speeds, tokens, reach = [], 1.0, 1.0
        for chain, rate in enumerate([*self._acceptance.rates()[: self._longest], 0]):
            seconds = self._verify(other_rows + sequences * (1 + chain))
            seconds += self._passes(chain) * self._draft(sequences)
            speeds.append((other_rows + sequences * tokens) / seconds)
            if speeds[-1] < 0.85 * max(speeds) and chain >= 3:
                break
            reach *= rate
            tokens += reach
        best = speeds.index(max(speeds))
        if best == 0:
            self._probing = self._credit >= 0 or self._untimed
            return [int(self._probing)] + [0] * (sequences - 1)
        # A drafter's later passes cost less than its first, so a near tie goes to the longer chain.
        if best + 1 < len(speeds) and speeds[best + 1] > _NEAR_TIE * speeds[best]:
            best += 1
        self._rounds += 1
        turn, phase = divmod(self._rounds, _EXPLORE_EVERY)
        if phase == 0:
            best = min(self._longest, best + (1 if turn % 2 else -1))
        return [best] * sequences

    def terms(self, running: int, chain: int) -> tuple[Callable[[int], float], float]:
        """For drafts that cost nothing to make: the price of verifying so many, and the net gain of
        the drafter's `chain` that they would displace. Time is priced in the tokens that it yields.
        """
        self._asked = True
        if not self._seconds:
            return lambda count: 0.2 * count, 0.0
        rate, (sequences, other_rows) = self._tokens / self._seconds, self._sizes
        rows = max(running, other_rows + sequences * (1 + chain)) - chain

        def price(count: int) -> float:
            return rate * max(0.0, self._verify(rows + count) - self._verify(rows))

        if not (chain and self._draft):
            return price, 0.0
        expected = sum(accumulate(self._acceptance.rates()[:chain], mul))
        drafting = rate * self._passes(chain) * self._draft(sequences) / sequences
        return price, max(0.0, expected - price(chain) - drafting)

    def _passes(self, chain: int) -> int:
        return min(chain, 1) if self._parallel else chain

    def observe(
        self, work: Sequence[Work], accepted: Sequence[int], result: StepResult, wall: float
    ) -> None:
        if not self._asked:
            return
        self._asked = False
        chains = [each.chain for each in work if each.chain]
        for each, count in zip(work, accepted, strict=True):
            if each.chain:
                self._acceptance.observe(each.chain, count)
        rows = sum(each.rows for each in work)
        self._verify.observe(_bucket(rows), (wall - result.draft_s) * _bucket(rows) / rows)
        if all(each.end - each.start == 1 for each in work):
            self._tokens += len(work) + sum(accepted) - self._tokens / _MEMORY
            self._seconds += wall - self._seconds / _MEMORY
        caught_up = all(each.draft_end - each.draft_start <= 1 + MAX_CHAIN for each in work)
        if chains and caught_up:
            self._draft.observe(len(chains), result.draft_s / self._passes(max(chains)))
        # A probe that first had to catch up says nothing of the cost, so another follows it.
        self._untimed = self._probing and not caught_up and not self._untimed
        self._credit += _PROBE_SHARE * wall
        if self._probing:  # what a probe gains pays for more, so a wrong estimate cannot stop them
            cost = result.draft_s + max(0, self._verify(rows) - self._verify(rows - 1))
            self._credit += sum(accepted) * (wall - cost) / len(work) - cost
        self._credit = min(self._credit, _SAVED_TOKENS * wall / len(work))


def _bucket(rows: int) -> int:
    """Exact for small passes, within 6% for large ones."""
    step = 1 << max(0, int(math.log2(rows)) - 4)
    return rows // step * step
