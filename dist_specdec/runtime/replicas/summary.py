"""An engine's `Status`, from those of its replicas."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from dist_specdec.results import State, Status
from dist_specdec.runtime.replicas.replica import Replica

_BEST_FIRST: tuple[State, ...] = ("ready", "recovering", "loading", "failed", "closed")


def replica_status(replica: Replica, last: Status) -> Status:
    """A replica's status as its client knows it. `last` is the newest that a driver gave."""
    ranks = [replace(rank, replica=replica.index) for rank in last.ranks]
    status = replace(last, ranks=ranks, replicas=[])
    if replica.is_silent:
        return replace(status, silent_ranks=list(range(len(ranks))))
    if replica.driver:
        return status
    restarting: State = "recovering" if replica.report and replica.report.started else "loading"
    return replace(
        status,
        state="failed" if replica.failure else restarting,
        error=str(replica.failure) if replica.failure else None,
        ranks=[],
        silent_ranks=[],
        driver_pids=[],
        loaded=0.0,
        restarts=last.restarts if replica.report else 0,
        running=0,
        waiting=0,
        kv_usage=0.0,
        expert_imbalance=0.0,
        updating=False,
    )


def engine_status(statuses: Sequence[Status], unplaced: int) -> Status:
    """The sum of the replicas' statuses. So many requests more wait in the client for a driver."""
    best = min(statuses, key=lambda status: _BEST_FIRST.index(status.state))
    ranks = [(status, rank) for status in statuses for rank in status.ranks]
    return Status(
        state=best.state,
        ranks=[rank for _, rank in ranks],
        loaded=fmean(status.loaded for status in statuses),
        restarts=sum(status.restarts for status in statuses),
        running=sum(status.running for status in statuses),
        waiting=sum(status.waiting for status in statuses) + unplaced,
        kv_usage=max(status.kv_usage for status in statuses),
        max_seq_len=min(status.max_seq_len for status in statuses),
        max_batch=sum(status.max_batch for status in statuses),
        error=best.error,
        silent_ranks=[at for at, (own, rank) in enumerate(ranks) if rank.rank in own.silent_ranks],
        fingerprint=best.fingerprint,
        updating=any(status.updating for status in statuses),
        driver_pids=[pid for status in statuses for pid in status.driver_pids],
        replicas=list(statuses),
        expert_imbalance=max(status.expert_imbalance for status in statuses),
        expert_copies=sum(status.expert_copies for status in statuses),
    )
