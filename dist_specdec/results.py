"""What the engine hands back to callers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from dist_specdec.errors import Error

FinishReason = Literal["stop", "length", "cancelled", "error"]
State = Literal["loading", "ready", "recovering", "failed", "closed"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """The target's log-probabilities at one position, before penalties and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # most likely first


@dataclass(slots=True)
class Stats:
    """One request's counts. The prefill emits the first token and is not a round."""

    rounds: int = 0
    tau: float = 0.0  # tokens emitted per round, bonus included
    alpha: list[float] = field(default_factory=list)  # accepted[j] / reached[j]
    reached: list[int] = field(default_factory=list)  # drafts at depth j after j acceptances
    accepted: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    preemptions: int = 0
    ttft_s: float = 0.0
    decode_tokens_per_s: float = 0.0
    # Seconds spent in this request's rounds, which batch-mates share. The four do not overlap.
    draft_s: float = 0.0
    verify_s: float = 0.0
    collectives_s: float = 0.0
    driver_s: float = 0.0
    encode_s: float = 0.0  # in encoders, the drafter's included; no part of those four


@dataclass(slots=True)
class Result:
    finish_reason: FinishReason
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    seed: int | None = None
    logprobs: list[Logprob] | None = None
    error: str | None = None
    stats: Stats = field(default_factory=Stats)
    trace: list[dict[str, Any]] | None = None


@dataclass(slots=True)
class Delta:
    """What one round added. The last delta of a stream carries the whole result."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    result: Result | None = None


@dataclass(slots=True)
class FailedDelta(Delta):
    """The last delta of a request that failed. A stream raises `error` in its place."""

    error: Error = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class Translation:
    """One update of a live session."""

    text: str
    stable: str  # the whole words at its start that the update before had too
    result: Result


@dataclass(frozen=True, slots=True)
class DraftRequest:
    """Experimental: what a drafter of your own is asked about one sequence."""

    tokens: list[int]  # the prompt and the output so far
    count: int  # the most drafts to propose; 0 if it is only being fed features
    # With taps: a tensor `[rows, taps x hidden]` of the target's states that it has not yet seen.
    # The last row is that of `tokens[-2]`.
    features: Any
    state: dict[str, Any]  # its own, for as long as the sequence runs without a break


@dataclass(frozen=True, slots=True)
class RankInfo:
    rank: int
    role: str  # "target", "draft" or "target+draft"
    host: str
    pid: int
    device: str
    kernels: str
    threads: int
    weight_bytes: int
    kv_cache_memory: int | None = None  # as given, or as a GPU's free memory settled it


@dataclass(frozen=True, slots=True)
class Status:
    state: State
    ranks: list[RankInfo]
    loaded: float  # share of the weights read so far
    restarts: int
    running: int
    waiting: int
    kv_usage: float  # of the fullest pool; pages that are merely cached count as free
    max_seq_len: int
    max_batch: int
    error: str | None
    silent_ranks: list[int] = field(default_factory=list)  # no sign of life for a few seconds
