"""What the engine hands back to callers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from dist_specdec.errors import Error

FinishReason = Literal["stop", "length", "cancelled", "error"]
State = Literal["loading", "ready", "recovering", "failed", "closed"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """The target's log-probabilities at one position, before bias, penalties and temperature."""

    token_id: int
    logprob: float  # of that token: the one emitted, or the prompt's
    top: dict[int, float]  # by token id, most likely first


@dataclass(slots=True)
class Stats:
    """One request's counts and timings, found in `Result.stats`.

    A round is one pass of the target that verifies the drafts, if any, and adds a token of its own.
    The prefill emits the first token and is not a round.
    """

    rounds: int = 0
    tau: float = 0.0  # tokens emitted per round, bonus included
    alpha: list[float] = field(default_factory=list)  # by depth j, accepted[j] / reached[j]
    reached: list[int] = field(default_factory=list)  # drafts at depth j after j acceptances
    accepted: list[int] = field(default_factory=list)  # those of them that were accepted
    cached_tokens: int = 0  # of the prompt, taken from the prefix cache
    preemptions: int = 0  # times it gave up its pages, for want of KV or after a lost rank
    ttft_s: float = 0.0  # from arrival to the first token, queueing included
    decode_tokens_per_s: float = 0.0  # of the tokens after the first pass
    # Seconds spent in this request's rounds, which batch-mates share. The four do not overlap.
    draft_s: float = 0.0
    verify_s: float = 0.0
    collectives_s: float = 0.0
    driver_s: float = 0.0
    encode_s: float = 0.0  # in encoders, the drafter's included; no part of those four


@dataclass(slots=True)
class Result:
    """A finished request: its output, why it ended, and its statistics.

    `Engine.generate` returns one, and the last `Delta` of a stream carries one.
    """

    finish_reason: FinishReason
    index: int = 0  # the prompt's place in a batch
    text: str = ""  # without special tokens, a final stop token or the stop string
    token_ids: list[int] = field(default_factory=list)  # the output, with a final stop token
    prompt_token_ids: list[int] = field(default_factory=list)
    seed: int | None = None  # as given or as drawn; passing it again repeats a sampled output
    logprobs: list[Logprob] | None = None  # if asked for, one for each token
    error: str | None = None  # why it failed, if `finish_reason` is "error"
    stats: Stats = field(default_factory=Stats)
    trace: list[dict[str, Any]] | None = None  # if asked for, each round's drafts
    # If asked for, one for each prompt token, and None for the first, which nothing predicts.
    prompt_logprobs: list[Logprob | None] | None = None


@dataclass(slots=True)
class Delta:
    """One item of a stream: what a round added to the output.

    Text is held back while it could be half a character or the start of a stop string. Only the
    last delta has a `finish_reason` and the whole `result`.
    """

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    result: Result | None = None
    prompt_logprobs: list[Logprob | None] | None = None  # as in `Result`, in the first delta only
    fingerprint: str = ""  # the engine's when this was computed; see `Status.fingerprint`


@dataclass(slots=True)
class FailedDelta(Delta):
    """The last delta of a request that failed. A stream raises `error` in its place."""

    error: Error = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class Translation:
    """The translation of a sentence so far, as `LiveSession.update` returns it."""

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
    """One rank, which is one worker that holds a shard of the models. Found in `Status.ranks`."""

    rank: int
    role: str  # "target", "draft" or "target+draft"
    host: str
    pid: int
    device: str
    kernels: str  # the backend's name
    threads: int
    weight_bytes: int  # that a pass reads of its target shard, or else of its draft shard
    kv_cache_memory: int | None = None  # as given, or as a GPU's free memory settled it
    replica: int = 0  # the copy of the engine that it belongs to; each counts its ranks from 0
    # A rank of the target that replaces another, or has its place in another replica, must match
    # it in `kernels` and in these two.
    arithmetic: str = ""  # what else may change its bits, such as the instruction set
    checksum: str = ""  # of all the bytes that it read for its shard
    draft_checksum: str = ""  # of the tensors that every rank of the drafter holds whole


@dataclass(frozen=True, slots=True)
class Status:
    """An engine's state and load at one moment, as `Engine.status` returns it.

    With several replicas it sums them up, and the engine is `ready` while any of them is.
    """

    state: State
    ranks: list[RankInfo]
    loaded: float  # share of the weights read so far
    restarts: int  # times that a lost rank or driver was replaced
    running: int  # requests in the batch
    waiting: int  # requests in the queue
    kv_usage: float  # of the fullest pool, over all attention groups; cached pages count as free
    max_seq_len: int  # the most tokens in a sequence, prompt included
    max_batch: int  # the most requests that run at once
    error: str | None  # why the engine failed
    silent_ranks: list[int] = field(default_factory=list)  # places in `ranks`; they seem frozen
    fingerprint: str = ""  # a digest of what determines outputs; empty until the ranks have loaded
    updating: bool = False  # new requests wait for `update_weights`
    driver_pids: list[int] = field(default_factory=list)  # of the replicas that have a driver
    replicas: list["Status"] = field(default_factory=list)  # each one's own; these list no others
    # With `expert_parallel`: the busiest rank's recent rows of experts over the mean rank's, or 0
    # until that is measured; and the copies made into `spare_experts` slots so far.
    expert_imbalance: float = 0.0
    expert_copies: int = 0
