"""Finding out, cheaply, whether a resting drafter has become worth its time again."""

_SHARE = 0.005  # of the time, spent on probes
_SAVED_TOKENS = 1  # the most that may be saved up, in the time that a token takes


class Probing:
    """While a drafter rests, nothing is learned of it. So one sequence *probes* with a single draft
    now and then, paid for from a credit that grows with the time. `ChainPolicy` has one.
    """

    def __init__(self) -> None:
        self.under_way = False  # in this step
        self._again = False  # whatever the credit
        self._credit = 0.0  # seconds

    def begin(self, resting: bool) -> bool:
        """Begin a step, and say whether it probes."""
        self.under_way = resting and (self._credit >= 0 or self._again)
        return self.under_way

    def settle(self, wall: float, sequences: int, cost: float, accepted: int, lagged: bool) -> None:
        """End a step of `wall` seconds, of which any probe took `cost`.

        What a probe gains pays for more, so a wrong estimate cannot stop them. One that `lagged`,
        and first had to catch up, says nothing of the drafter's speed, and is followed by another.
        """
        self._again = self.under_way and lagged and not self._again
        self._credit += _SHARE * wall
        if self.under_way:
            self._credit += accepted * (wall - cost) / sequences - cost
        self._credit = min(self._credit, _SAVED_TOKENS * wall / sequences)
        self.under_way = False
