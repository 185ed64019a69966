"""From vocabulary-parallel logits to one token that all ranks agree on.

The token at position p is argmax(logits / T + noise), and the noise depends only on the seed, p and
the token id. So a draft is checked by equality, and a drafter that samples alike tends to agree.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.cache.sequence import SequenceState
from dist_specdec.kernels.interface import key_ids, key_scores, rank_keys
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Sampling
from dist_specdec.results import Logprob
from dist_specdec.spec.sharding import share

_LEAST_KEY = -(2**63)


class Row(NamedTuple):
    """Sample the token that follows a sequence's committed tokens and then `drafts`."""

    sequence: SequenceState
    drafts: Sequence[int]


def noise_stream(seed: int, position: int) -> int:
    message = (seed % 2**64).to_bytes(8, "little") + position.to_bytes(8, "little")
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")


class Sampler:
    def __init__(self, shard: Shard, vocabulary: Vocabulary, target_vocab: int) -> None:
        self._kernels, self._group, self._vocab = shard.kernels, shard.group, target_vocab
        self._all_ids = vocabulary.ids
        self._ids = vocabulary.ids[vocabulary.mine.start : vocabulary.mine.stop]
        size = shard.group.size
        self._widths = [len(share(len(self._all_ids), rank, size)) for rank in range(size)]

    def sample(self, logits: Tensor, rows: Sequence[Row]) -> list[int]:
        """`logits` is `[rows, this rank's tokens]`, and is left as it is."""
        keys = self._kernels.best(logits, self._ids)
        for index, row in enumerate(rows):
            sampling, position = row.sequence.sampling, len(row.sequence.tokens) + len(row.drafts)
            if sampling.temperature or sampling.penalises or position < sampling.banned_until:
                keys[index] = self._pick(logits[index], row, position)
        candidates = self._group.all_gather(keys).tolist()
        return [key_ids(max(column)) for column in zip(*candidates, strict=True)]

    def logprobs(self, logits: Tensor, token: int, count: int) -> Logprob:
        """For one row of the target's logits."""
        values = self._gather(logits).log_softmax(-1)
        top = rank_keys(values, self._all_ids).topk(min(count, len(values))).values
        pairs = zip(key_ids(top).tolist(), key_scores(top).tolist(), strict=True)
        return Logprob(token, values[token].item(), dict(pairs))

    def _pick(self, scores: Tensor, row: Row, position: int) -> Tensor:
        """The key of this rank's candidate."""
        sampling, ids = row.sequence.sampling, self._ids
        if sampling.penalises:
            scores = self._penalise(scores, row)
        if position < sampling.banned_until:
            scores = scores.masked_fill(
                torch.isin(ids, ids.new_tensor(sampling.banned)), -torch.inf
            )
        if sampling.temperature:
            scores = scores / sampling.temperature
            if sampling.truncates:
                scores, ids = self._truncate(scores, sampling)
            scores = scores + self._kernels.gumbel([noise_stream(sampling.seed, position)], ids)[0]
        if sampling.truncates:  # the survivors come by score, not by id
            return rank_keys(scores, ids).max()
        return self._kernels.best(scores[None], ids)[0]

    def _penalise(self, scores: Tensor, row: Row) -> Tensor:
        sampling = row.sequence.sampling
        prompt, output = row.sequence.tally(row.drafts, self._vocab, scores.device)[:, self._ids]
        if (factor := sampling.repetition_penalty) != 1:
            damped = torch.where(scores > 0, scores / factor, scores * factor)
            scores = torch.where(prompt + output > 0, damped, scores)
        scores = scores - output * sampling.frequency_penalty
        return scores - output.sign() * sampling.presence_penalty

    def _truncate(self, scores: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """The scores and ids, from all shards, that survive top-k, top-p and min-p."""
        if 0 < sampling.top_k < len(self._all_ids):
            count = min(sampling.top_k, max(self._widths))
            keys = F.pad(rank_keys(scores, self._ids), (0, 1), value=_LEAST_KEY).topk(count).values
            keys = self._group.all_gather(keys).flatten().topk(sampling.top_k).values
            scores, ids = key_scores(keys), key_ids(keys)
        else:
            scores, ids = self._gather(scores), self._all_ids
        if sampling.top_p == 1 and not sampling.min_p:
            return scores, ids
        chances = scores.softmax(-1).nan_to_num(1.0)  # NaN if every token is banned
        # Tokens below the second bound hold less than 1 - top_p together, so need no sorting.
        floor = max(sampling.min_p * chances.max().item(), (1 - sampling.top_p) / 2 / len(ids))
        kept = (chances >= floor).nonzero()[:, 0]
        if sampling.top_p < 1:
            kept = kept[rank_keys(scores[kept], ids[kept]).argsort(descending=True)]
            ordered = chances[kept].double()
            kept = kept[ordered.cumsum(0) - ordered < sampling.top_p]
        return scores[kept], ids[kept]

    def _gather(self, scores: Tensor) -> Tensor:
        if self._group.size == 1:
            return scores
        parts = self._group.all_gather(F.pad(scores, (0, self._widths[0] - len(scores))))
        return torch.cat([part[:width] for part, width in zip(parts, self._widths, strict=True)])
