"""Counting a replica's restarts against `max_restarts`."""

from dataclasses import dataclass

EARN_BACK_S = 600  # of health, for each restart that counts no longer


@dataclass
class Restarts:
    """A replica's restarts so far, over all of its drivers."""

    total: int = 0
    was_ready: bool = False  # its first start is over
