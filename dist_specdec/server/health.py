"""What an engine's status means for the server's health, as /health and /metrics report it."""

from typing import get_args

from dist_specdec.results import State, Status

REPLICA_HEALTHS = (*get_args(State), "stuck")


def replica_health(replica: Status) -> str:
    """One replica's state, or "stuck" if it has a rank that seems frozen."""
    return "stuck" if replica.silent_ranks else replica.state


def engine_health(status: Status) -> str:
    """The whole engine's state. It is "ready" only while some replica can serve."""
    if any(replica_health(replica) == "ready" for replica in status.replicas):
        return status.state
    return "stuck" if status.silent_ranks else status.state
