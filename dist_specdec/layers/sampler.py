"""From vocabulary-parallel logits to one token that all ranks agree on.

The token at position p is argmax(logits / T + noise), and the noise depends only on the seed, p and
the token id. So a draft is checked by equality, and a drafter that samples alike tends to agree.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.cache.slots import SlotState
from dist_specdec.config.plan import SAMPLED_AT_ONCE
from dist_specdec.kernels.keys import key_ids, key_scores, sort_keys
from dist_specdec.kernels.sampling import Columns
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.results import Logprob


def turns(rows: int) -> list[slice]:
    """The parts in which so many rows' logits are computed."""
    return [slice(first, first + SAMPLED_AT_ONCE) for first in range(0, rows, SAMPLED_AT_ONCE)]


class Sampler:
    """Chooses tokens from one model's logits. Targets and drafters both have one.

    The arithmetic is the backend's: see `kernels/sampling.py`.
    """

    def __init__(self, shard: Shard, vocabulary: Vocabulary, state: SlotState) -> None:
        self._kernels = shard.kernels
        self._state = state
        self._columns = Columns(vocabulary.ids, tuple(vocabulary.widths), shard.group)

    def sample(self, logits: Tensor, tree: DraftTree, nodes: Tensor) -> Tensor:
        """The token after each of `nodes`, from `[nodes, this rank's tokens]`."""
        tallies = self._state.tallies
        return self._kernels.sampling.sample(logits, self._columns, tree, nodes, tallies)

    def best(self, logits: Tensor, tree: DraftTree, nodes: Tensor) -> Tensor:
        """The same with the runners-up and their scores: see `SamplingKernels.best`."""
        tallies = self._state.tallies
        return self._kernels.sampling.best(logits, self._columns, tree, nodes, tallies)

    def logprobs(self, logits: Tensor, token: int, count: int) -> Logprob:
        """The log-probabilities of `token` and of the `count` likeliest, from one row of logits."""
        # A copy, because on a GPU the order of the sum follows the row's alignment.
        values = self._gather(logits).clone().log_softmax(-1)
        top = sort_keys(values, self._columns.ids).topk(min(count, len(values))).values
        pairs = zip(key_ids(top).tolist(), key_scores(top).tolist(), strict=True)
        return Logprob(token, values[token].item(), dict(pairs))

    def _gather(self, logits: Tensor) -> Tensor:
        """A row of the whole vocabulary, from every rank's part."""
        _, widths, group = self._columns
        if group.size == 1:
            return logits
        parts = group.all_gather(F.pad(logits, (0, widths[0] - len(logits))))
        return torch.cat([part[:width] for part, width in zip(parts, widths, strict=True)])


SamplerFactory = Callable[[Shard, Vocabulary, SlotState], Sampler]
