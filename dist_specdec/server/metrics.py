"""Prometheus metrics: counts of this server's own requests, and the state of the engine."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dist_specdec.results import Result, Status
from dist_specdec.server.answers import proposed_by_depth
from dist_specdec.server.health import REPLICA_HEALTHS, replica_health

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "dist_specdec_"
# The histograms' buckets: 1, 2, 3, 5, 10, 20, ... ms, up to 500 s.
_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 3, 5)]

_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]
# What is reported both for the whole engine and for each replica.
_FIGURES: list[tuple[str, _Family, str, Callable[[Status], float]]] = [
    ("running", GaugeMetricFamily, "Sequences in the batch.", lambda status: status.running),
    ("waiting", GaugeMetricFamily, "Sequences in the queue.", lambda status: status.waiting),
    (
        "kv_usage_ratio",
        GaugeMetricFamily,
        "The share in use of the fullest KV pool.",
        lambda status: status.kv_usage,
    ),
    (
        "silent_ranks",
        GaugeMetricFamily,
        "Ranks that seem frozen.",
        lambda status: len(status.silent_ranks),
    ),
    (
        "restarts",
        CounterMetricFamily,
        "Rebuilds after a lost rank or driver.",
        lambda status: status.restarts,
    ),
    (
        "expert_imbalance_ratio",
        GaugeMetricFamily,
        "The busiest rank's rows of experts over the mean rank's; 0 if not measured.",
        lambda status: status.expert_imbalance,
    ),
    (
        "expert_copies",
        CounterMetricFamily,
        "Experts copied into spare slots.",
        lambda status: status.expert_copies,
    ),
]


class Metrics(Collector):
    """What /metrics reports. `Service` holds it, and handlers count into it."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._gauges: list[Metric] = []
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("responses", "Completion requests, by how they ended.", "code")
        self._choices = counter("choices", "Choices that ended.", "finish_reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, for each choice.")
        self._cached = counter("cached_tokens", "Prompt tokens from the prefix cache.")
        self._output = counter("completion_tokens", "Tokens generated.")
        self._rounds = counter("rounds", "Passes after the prefill, for each choice.")
        self._preemptions = counter("preemptions", "Times that a choice gave up its pages.")
        self._proposed = counter("drafts_proposed", "Drafts proposed.", "depth")
        self._reached = counter("drafts_reached", "Drafts behind no rejected one.", "depth")
        self._accepted = counter("drafts_accepted", "Drafts accepted.", "depth")
        self._first_token_s = histogram(
            "first_token_seconds", "From submission to the first token."
        )
        self._token_s = histogram("token_seconds", "A choice's mean time for each later token.")
        self._request_s = histogram(
            "request_seconds", "From a request's arrival to a choice's end."
        )

    def count(self, arrived: float, result: Result) -> None:
        """Count a choice that has ended, whose request `arrived` at that monotonic time."""
        stats = result.stats
        self._choices.labels(result.finish_reason).inc()
        self._prompt.inc(len(result.prompt_token_ids))
        self._cached.inc(stats.cached_tokens)
        self._output.inc(len(result.token_ids))
        self._rounds.inc(stats.rounds)
        self._preemptions.inc(stats.preemptions)
        proposed = proposed_by_depth(result)
        for depth, (reached, accepted) in enumerate(
            zip(stats.reached, stats.accepted, strict=True)
        ):
            self._proposed.labels(depth).inc(proposed[depth])
            self._reached.labels(depth).inc(reached)
            self._accepted.labels(depth).inc(accepted)
        if result.token_ids:
            self._first_token_s.observe(stats.ttft_s)
        if stats.decode_tokens_per_s:
            self._token_s.observe(1 / stats.decode_tokens_per_s)
        if result.finish_reason in ("stop", "length"):
            self._request_s.observe(time.monotonic() - arrived)

    def render(self, healthy: bool, open_choices: int, status: Status | None) -> bytes:
        """All metrics, in Prometheus's text format.

        Without a `status`, the engine's figures are left out rather than shown stale.
        """
        gauges: list[tuple[str, str, float]] = [
            ("healthy", "1 if /health answers 200.", healthy),
            ("choices_open", "Choices that are running, queued or not yet read.", open_choices),
        ]
        self._gauges = [
            GaugeMetricFamily(_PREFIX + name, meaning, value) for name, meaning, value in gauges
        ]
        if status:
            self._gauges += [*_engine_figures(status), _replica_states(status)]
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges


def _engine_figures(status: Status) -> Iterator[Metric]:
    """Each figure of the whole engine, and the same by replica.

    Those have names of their own, so that a sum over labels counts nothing twice.
    """
    for name, family, meaning, figure in _FIGURES:
        yield family(_PREFIX + name, meaning, figure(status))
        by_replica = family(f"{_PREFIX}replica_{name}", meaning, labels=["replica"])
        for index, replica in enumerate(status.replicas):
            by_replica.add_metric([str(index)], figure(replica))
        yield by_replica


def _replica_states(status: Status) -> Metric:
    """A series for every replica and state, so that none goes missing when the state changes."""
    meaning = "1 for the state that /health shows for a replica, and 0 for the others."
    states = GaugeMetricFamily(f"{_PREFIX}replica_state", meaning, labels=["replica", "state"])
    for index, replica in enumerate(status.replicas):
        for state in REPLICA_HEALTHS:
            states.add_metric([str(index), state], state == replica_health(replica))
    return states
