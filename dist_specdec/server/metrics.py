"""Prometheus metrics: counts of this server's own requests, and the state of the whole engine."""

import time
from collections.abc import Iterator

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
from dist_specdec.server.answers import chains

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "dist_specdec_"
_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 3, 5)]


class Metrics(Collector):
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
        self._first = histogram("first_token_seconds", "From submission to the first token.")
        self._token = histogram("token_seconds", "A choice's mean time for each later token.")
        self._whole = histogram("request_seconds", "From a request's arrival to a choice's end.")

    def count(self, arrived: float, result: Result) -> None:
        stats = result.stats
        self._choices.labels(result.finish_reason).inc()
        self._prompt.inc(len(result.prompt_token_ids))
        self._cached.inc(stats.cached_tokens)
        self._output.inc(len(result.token_ids))
        self._rounds.inc(stats.rounds)
        self._preemptions.inc(stats.preemptions)
        lengths = chains(result)
        for depth, (reached, accepted) in enumerate(
            zip(stats.reached, stats.accepted, strict=True)
        ):
            self._proposed.labels(depth).inc(sum(length > depth for length in lengths))
            self._reached.labels(depth).inc(reached)
            self._accepted.labels(depth).inc(accepted)
        if result.token_ids:
            self._first.observe(stats.ttft_s)
        if stats.decode_tokens_per_s:
            self._token.observe(1 / stats.decode_tokens_per_s)
        if result.finish_reason in ("stop", "length"):
            self._whole.observe(time.monotonic() - arrived)

    def render(self, healthy: bool, held: int, status: Status | None) -> bytes:
        """Without a `status`, the engine's figures are left out rather than shown stale."""
        gauges: list[tuple[str, str, float]] = [
            ("healthy", "1 if /health answers 200.", healthy),
            ("choices_open", "Choices that are running, queued or not yet read.", held),
        ]
        if status:
            gauges += [
                ("running", "Sequences in the batch.", status.running),
                ("waiting", "Sequences in the queue.", status.waiting),
                ("kv_usage_ratio", "The share in use of the fullest KV pool.", status.kv_usage),
                ("silent_ranks", "Ranks that seem frozen.", len(status.silent_ranks)),
            ]
        self._gauges = [GaugeMetricFamily(_PREFIX + name, of, value) for name, of, value in gauges]
        if status:
            meaning = "Rebuilds after a lost rank."
            self._gauges.append(CounterMetricFamily(f"{_PREFIX}restarts", meaning, status.restarts))
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges
