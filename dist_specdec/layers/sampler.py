"""From vocabulary-parallel logits to one token that all ranks agree on.

The token at position p is argmax(logits / T + noise), and the noise depends only on the seed, p and
the token id. So a draft is checked by equality, and a drafter that samples alike tends to agree.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.cache.sequence import SequenceState
from dist_specdec.kernels.batch import take_rows
from dist_specdec.kernels.interface import key_ids, key_scores, sort_keys
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Sampling
from dist_specdec.results import Logprob

_LEAST_KEY = -(2**63)
_ROWS_AT_ONCE = 32  # bounds the memory that sorting whole rows takes


class SampledRow(NamedTuple):
    """A row of logits: it predicts what follows a sequence's tokens and `depth` drafts."""

    sequence: SequenceState
    depth: int = 0
    drafts: Tensor | None = None  # for the penalties, where they are known; more may follow

    @property
    def position(self) -> int:
        return len(self.sequence.tokens) + self.depth


def noise_stream(seed: int, position: int) -> int:
    """The seed of one position's Gumbel noise. Outputs depend on it, so it never changes."""
    message = (seed % 2**64).to_bytes(8, "little") + position.to_bytes(8, "little")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")


class Sampler:
    """Chooses tokens from logits that are split among ranks. Targets and drafters both use it.

    A request's `Sampling` takes effect here: `_adjust` changes one row's scores, and `_pick`
    applies temperature, truncation and noise to rows with the same `Sampling.shaping`.
    """

    def __init__(self, shard: Shard, vocabulary: Vocabulary, target_vocab: int) -> None:
        self._kernels = shard.kernels
        self._group = shard.group
        self._vocab = target_vocab
        self._all_ids = vocabulary.ids
        self._ids = vocabulary.local_ids
        self._widths = vocabulary.widths

    def sample(self, logits: Tensor, rows: Sequence[SampledRow]) -> Tensor:
        """Token ids, int32 `[rows]`, from `[rows, this rank's tokens]`. It waits for no device."""
        scores = logits
        alike: defaultdict[tuple[float, ...], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            sampling = row.sequence.sampling
            masked = row.position < sampling.banned_until or row.depth < len(row.sequence.masks)
            if sampling.penalises or masked:
                scores = logits.clone() if scores is logits else scores
                scores[index] = self._adjust(logits[index], row)
            alike[sampling.shaping].append(index)
        parts = [
            members[first : first + _ROWS_AT_ONCE]
            for members in alike.values()
            for first in range(0, len(members), _ROWS_AT_ONCE)
        ]
        if len(parts) == 1:
            keys = self._pick(scores, rows)
        else:
            keys = scores.new_empty(len(rows), dtype=torch.int64)
            for part in parts:
                picked = self._pick(take_rows(scores, part), [rows[index] for index in part])
                keys[upload(part, keys.device)] = picked
        if self._group.size > 1:
            keys = self._group.all_gather(keys).amax(0)
        return (~keys).int()  # as `key_ids`

    def logprobs(self, logits: Tensor, token: int, count: int) -> Logprob:
        """The log-probabilities of `token` and of the `count` likeliest, from one row of logits."""
        # A copy, because on a GPU the order of the sum follows the row's alignment.
        values = self._gather(logits).clone().log_softmax(-1)
        top = sort_keys(values, self._all_ids).topk(min(count, len(values))).values
        pairs = zip(key_ids(top).tolist(), key_scores(top).tolist(), strict=True)
        return Logprob(token, values[token].item(), dict(pairs))

    def _adjust(self, scores: Tensor, row: SampledRow) -> Tensor:
        """One row's scores after its penalties, its banned tokens and its grammar's mask."""
        sampling, device = row.sequence.sampling, scores.device
        if sampling.penalises:
            drafts = None if row.drafts is None else row.drafts[: row.depth]
            prompt, output = row.sequence.token_counts(drafts, self._vocab, device)[:, self._ids]
            if (factor := sampling.repetition_penalty) != 1:
                damped = torch.where(scores > 0, scores / factor, scores * factor)
                scores = torch.where(prompt + output > 0, damped, scores)
            scores = scores - output * sampling.frequency_penalty
            scores = scores - output.sign() * sampling.presence_penalty
        if row.position < sampling.banned_until:
            ids = upload([id_ for id_ in sampling.banned if id_ < self._vocab], device, np.int64)
            banned = scores.new_zeros(self._vocab, dtype=torch.bool).index_fill_(0, ids, True)
            scores = scores.masked_fill(banned[self._ids], -torch.inf)
        if row.depth < len(row.sequence.masks):
            bits = upload(np.frombuffer(row.sequence.masks[row.depth], np.uint8), device, np.uint8)
            scores = scores.masked_fill(
                bits[self._ids >> 3] >> (self._ids & 7) & 1 == 0, -torch.inf
            )
        return scores

    def _pick(self, scores: Tensor, rows: Sequence[SampledRow]) -> Tensor:
        """This rank's best candidate for each row, as a sort key. The rows share their settings."""
        sampling, ids = rows[0].sequence.sampling, self._ids
        if not sampling.temperature:
            return self._kernels.best(scores, ids)
        scores = scores / sampling.temperature
        if sampling.truncates:
            scores, ids = self._truncate(scores, sampling)
        streams = [noise_stream(row.sequence.sampling.seed, row.position) for row in rows]
        scores = scores + self._kernels.gumbel(streams, ids)
        if ids.ndim == 1:
            return self._kernels.best(scores, ids)
        return sort_keys(scores, ids).amax(-1)

    def _truncate(self, scores: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Candidates from all shards, with -inf for those that top-k, top-p or min-p drop."""
        if cut := 0 < sampling.top_k < len(self._all_ids):
            count = min(sampling.top_k, max(self._widths))
            keys = F.pad(sort_keys(scores, self._ids), (0, 1), value=_LEAST_KEY).topk(count).values
            keys = self._group.all_gather(keys).transpose(0, 1).flatten(1)
            keys = keys.topk(sampling.top_k).values
            scores, ids = key_scores(keys), key_ids(keys)
        else:
            scores, ids = self._gather(scores), self._all_ids
        if not sampling.filters_by_chance:
            return scores, ids
        # In fp64, so that the order of a sum does not show. NaN if every token is banned.
        chances = scores.softmax(-1, dtype=torch.float64).nan_to_num(1.0)
        if sampling.top_p < 1 and not cut:
            count = len(ids)
            if scores.device.type == "cpu":  # where looking costs no wait, and sorting is slow
                # Tokens below this bound hold less than 1 - top_p together.
                count = int((chances >= (1 - sampling.top_p) / 2 / count).sum(-1).max())
            order = sort_keys(scores, ids).topk(count).indices
            scores, chances, ids = scores.gather(1, order), chances.gather(1, order), ids[order]
        dropped = chances < sampling.min_p * chances.amax(-1, keepdim=True)
        if sampling.top_p < 1:
            dropped |= chances.cumsum(-1) - chances >= sampling.top_p
        return scores.masked_fill(dropped, -torch.inf), ids

    def _gather(self, scores: Tensor) -> Tensor:
        """The scores of the whole vocabulary, from every rank's part."""
        if self._group.size == 1:
            return scores
        parts = self._group.all_gather(F.pad(scores, (0, self._widths[0] - scores.shape[-1])))
        pairs = zip(parts, self._widths, strict=True)
        return torch.cat([part[..., :width] for part, width in pairs], -1)


SamplerFactory = Callable[[Shard, Vocabulary, int], Sampler]
