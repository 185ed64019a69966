"""From vocabulary-parallel logits to one token that all ranks agree on.

The token at position p is argmax(logits / T + noise), and the noise depends only on the seed, p and
the token id. So a draft is checked by equality, and a drafter that samples alike tends to agree.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dist_specdec.cache.slots import SlotState
from dist_specdec.config.plan import SAMPLED_AT_ONCE
from dist_specdec.kernels.keys import key_ids, key_scores, sort_keys
from dist_specdec.kernels.sampling import Columns, gather_logits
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
        tables = self._slot_tables(tree)
        return self._kernels.sampling.sample(logits, self._columns, tree, nodes, *tables)

    def best(self, logits: Tensor, tree: DraftTree, nodes: Tensor) -> Tensor:
        """The same with the runners-up and their scores: see `SamplingKernels.best`."""
        tables = self._slot_tables(tree)
        return self._kernels.sampling.best(logits, self._columns, tree, nodes, *tables)

    def logprobs(
        self, logits: Tensor, tokens: Sequence[int], counts: Sequence[int]
    ) -> list[Logprob]:
        """For each row of logits, the log-probabilities of its token and of so many likeliest.

        A row's softmax is a call of its own on a fresh copy. On a GPU the order of its sum would
        otherwise follow the number of rows and the row's alignment.
        """
        ids, widths, _ = self._columns
        parts = gather_logits(self._kernels, logits, self._columns).unbind()
        of_tokens = logits.new_empty(len(logits))
        top_keys = ids.new_zeros(len(logits), min(max(counts), len(ids)))
        for row, (token, count) in enumerate(zip(tokens, counts, strict=True)):
            pieces = [part[row, :width] for part, width in zip(parts, widths, strict=True)]
            values = torch.cat(pieces).log_softmax(-1)
            of_tokens[row] = values[token]
            if count:
                top_keys[row, :count] = sort_keys(values, ids).topk(min(count, len(ids))).values
        tops = [
            dict(zip(top_ids[:count], top_values[:count], strict=True))
            for top_ids, top_values, count in zip(
                key_ids(top_keys).tolist(), key_scores(top_keys).tolist(), counts, strict=True
            )
        ]
        return list(map(Logprob, tokens, of_tokens.tolist(), tops))

    def _slot_tables(self, tree: DraftTree) -> tuple[Tensor, Tensor | None]:
        """The tallies, and the biases if any node reads them."""
        return self._state.tallies, self._state.biases if tree.biased else None


SamplerFactory = Callable[[Shard, Vocabulary, SlotState], Sampler]
