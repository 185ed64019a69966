"""A centroid head: an output head that scores only the tokens of the likeliest clusters."""

import torch
from torch import Tensor

from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.assistant.config import CENTROIDS, TOKEN_ORDERING
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary


class CentroidVocabulary(Vocabulary):
    """A `Vocabulary` whose logits are -inf outside the clusters whose centroids score highest.

    Every rank chooses the same clusters, and reads those of their tokens' rows that it holds.
    transformers gives the other tokens a finite logit, with which their sheer number would let one
    win under the sampler's noise.
    """

    def __init__(
        self, shard: Shard, shape: ModelShape, ids: Tensor, scale: float, chosen: int
    ) -> None:
        """`chosen` is the number of clusters that a row reads."""
        super().__init__(shard, shape, ids, scale)
        self._chosen = chosen
        self._first_column = sum(self.widths[: shard.group.rank])
        self._centroids = Linear(shard, CENTROIDS)
        self._members = _token_ordering(shard).view(shard.spec(CENTROIDS).shape[0], -1)

    def pack_head(self, shard: Shard, weight: Tensor | Quantized) -> Tensor:
        """Row by row, since only a few are read."""
        return weight.expand().to(shard.kernels.dtype) if isinstance(weight, Quantized) else weight

    def logits(self, hidden: Tensor) -> Tensor:
        blocks = self._kernels.blocks
        clusters = blocks.top_keys(self._centroids(hidden), 0, self._chosen)
        return blocks.score_clusters(
            hidden, clusters, self._members, self._head, self._first_column
        )


def _token_ordering(shard: Shard) -> Tensor:
    """All tokens, cluster by cluster: int32 `[vocab]`. With random weights they are in order."""
    stored = shard.weights.stored(TOKEN_ORDERING)
    if stored.file is None:
        return torch.arange(*stored.shape, dtype=torch.int32, device=shard.kernels.device)
    return shard.tensor(TOKEN_ORDERING, torch.int32)
