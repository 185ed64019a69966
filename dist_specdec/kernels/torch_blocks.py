"""The block drafters' kernels in plain torch: the reference for the other two backends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.blocks import NO_KEY, BlockKernels, Codebooks
from dist_specdec.kernels.keys import key_ids, key_scores, sort_keys


class TorchBlocks(BlockKernels):
    """`BlockKernels` in torch operations, which compute in fp64 and round once."""

    def convolve(self, x: Tensor, base: Tensor, changes: Tensor, batch: Batch) -> Tensor:
        changes = changes.double().unflatten(1, (len(base), -1))
        weights = base + changes.repeat_interleave(x.shape[1] // changes.shape[2], 2)
        rows_before = (batch.positions - batch.anchors)[:, None]
        terms = [
            torch.where(rows_before >= lag, weights[:, lag] * x.roll(lag, 0), 0)
            for lag in range(len(base))
        ]
        return torch.stack(terms).sum(0).float()

    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None) -> Tensor:
        share = gate.double().sigmoid()
        return (share * x + (1 - share) * (0 if other is None else other)).float()

    def top_keys(self, logits: Tensor, first: int, count: int) -> Tensor:
        ids = torch.arange(first, first + logits.shape[1], device=logits.device)
        keys = sort_keys(logits.masked_fill(logits.isnan(), -torch.inf), ids)
        return F.pad(keys, (0, count), value=NO_KEY).topk(count).values

    def merge_keys(self, keys: Tensor) -> Tensor:
        return keys.transpose(0, 1).flatten(1).topk(keys.shape[2]).values

    def rescore(
        self,
        keys: Tensor,
        states: Tensor,
        rows: Tensor,
        previous: Tensor,
        codebooks: Codebooks,
        tokens: range,
    ) -> Tensor:
        candidates = key_ids(keys[rows])
        context = _look_up(codebooks.predecessors, previous) * states[rows]
        fits = (_look_up(codebooks.successors, candidates) * context[:, None]).sum(-1)
        scores = (key_scores(keys[rows]) + fits).float()
        # Candidates that are not among the tokens go to a spare column.
        held = (candidates >= tokens.start) & (candidates < tokens.stop)
        columns = torch.where(held, candidates - tokens.start, len(tokens))
        logits = scores.new_full((len(rows), len(tokens) + 1), -torch.inf)
        return logits.scatter(1, columns, scores)[:, :-1].contiguous()

    def score_clusters(
        self, x: Tensor, clusters: Tensor, members: Tensor, head: Tensor, first: int
    ) -> Tensor:
        columns = members[key_ids(clusters)].flatten(1).long() - first
        held = (columns >= 0) & (columns < len(head))
        scores = (head[columns * held].double() * x[:, None]).sum(-1).float()
        logits = x.new_full((len(x), len(head) + 1), -torch.inf)  # the last is for other tokens
        return logits.scatter(1, columns.where(held, len(head)), scores)[:, :-1].contiguous()


def _look_up(codebook: Tensor, tokens: Tensor) -> Tensor:
    """The tokens' vectors in fp64, with zeros for those that the codebook lacks."""
    known = (tokens >= 0) & (tokens < len(codebook))
    return codebook[tokens * known].double() * known[..., None]
