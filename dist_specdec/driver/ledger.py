"""What a driver leaves to its successor, and shares with the drivers of the other replicas."""

from collections.abc import Collection

from dist_specdec.config.plan import Edition
from dist_specdec.driver.crashers import Crasher
from dist_specdec.driver.restarts import Restarts
from dist_specdec.planning.fingerprint import Identity


class Ledger:
    """A driver's memory of its restarts, and of what computed the engine's outputs so far.

    This one lasts as long as its process, which is enough for a driver that is never replaced.
    On Ray, `runtime/ray/ledger.py` keeps the same in the cluster.
    """

    def __init__(self) -> None:
        self._identities: dict[Edition, Identity] = {}

    def inherited_restarts(self) -> Restarts | None:
        """What the driver that this one replaces saved last. None for a replica's first driver."""
        return None

    def save_restarts(self, restarts: Restarts) -> None:
        """Leave these to a successor."""

    def first_identity(self, edition: Edition, identity: Identity) -> Identity:
        """The identity of the first ranks that loaded these weights: `identity`, if none had."""
        return self._identities.setdefault(edition, identity)

    def add_crasher(self, crasher: Crasher) -> None:
        """Tell other drivers of a request that crashes a rank, which spares them its trial."""

    def crashers(self) -> Collection[Crasher]:
        """What the engine's drivers have added. A driver asks only when it has lost a rank."""
        return ()

    def note_change(self) -> None:
        """The driver's state has changed, which its clients should hear at once."""
