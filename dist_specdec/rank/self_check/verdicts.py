"""How one rank finds a result wrong, and how all ranks come to know of it."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dist_specdec.errors import ConfigError
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.peer_memory import Unreachable

log = logging.getLogger(__name__)


class WrongResult(Exception):
    """A check computed something other than it should."""


def require_same(found: Sequence[Tensor], wanted: Sequence[Tensor], complaint: str) -> None:
    """Every bit must agree. A NaN never does."""
    if not all(torch.equal(a, b) for a, b in zip(found, wanted, strict=True)):
        raise WrongResult(complaint)


def require_close(
    found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float, complaint: str
) -> None:
    """Each row of each `[rows, width]` may be off by this share of its length."""
    for a, b in zip(found, wanted, strict=True):
        error, length = (a.float() - b.float()).norm(dim=1), b.float().norm(dim=1)
        if not (error <= tolerance * length).all():
            raise WrongResult(f"{complaint}, by up to {(error / length).max():.1%}")


class Verdicts:
    """Runs checks on all ranks, and gives every rank the same answer, so all fall back alike."""

    def __init__(self, world: Group, device: torch.device) -> None:
        self._world = world
        self._device = device

    def failure(self, remedy: str, *checks: Callable[[], object]) -> str | None:
        """Why the first of the checks that fails on any rank does so, or None if all pass.

        The ranks agree after each check, so a later one may count on the earlier ones everywhere.
        If the device does not survive, a ConfigError ends the start and recommends `remedy`.
        """
        for check in checks:
            causes = self._world.exchange(self._attempt(check, remedy), self._device)
            for rank, cause in enumerate(causes):
                if cause:
                    return f"on rank {rank}, {cause}" if len(causes) > 1 else cause
        return None

    def warn(self, fallback: str, cause: str) -> None:
        """Tell the user once, however many ranks there are."""
        if self._world.rank == 0:
            log.warning("%s: %s", fallback, cause)

    def _attempt(self, check: Callable[[], object], remedy: str) -> str | None:
        runtime = torch.get_device_module(self._device)
        try:
            check()
            runtime.synchronize(self._device)
            return None
        except torch.OutOfMemoryError:  # says nothing about the code
            raise
        except Exception as error:
            log.debug("A check at the start failed", exc_info=True)
            cause = _summary(error)
        try:
            runtime.synchronize(self._device)  # fails for good after, say, an illegal address
            torch.cuda.empty_cache()  # may fail after a capture that never ended
        except RuntimeError:
            raise ConfigError(
                f"a check at the start left {self._device} unusable ({cause}); {remedy}"
            ) from None
        return cause


def _summary(error: Exception) -> str:
    """An error in one line. A compiler's message quotes source first, so the root cause serves."""
    if isinstance(error, WrongResult | ConfigError | Unreachable):
        return str(error)
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
