"""The sampler in torch operations: the reference for the other two, written to be read.

It reads the tree on the host and takes one row at a time, sorting it if the node truncates.
"""

import numpy as np
import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.keys import key_ids, key_scores, sort_keys
from dist_specdec.kernels.sampling import Columns, SamplingKernels, gather_logits
from dist_specdec.kernels.tree import BANNED, IN_OUTPUT, NO_MASK, NO_PARENT, SETTINGS, DraftTree
from dist_specdec.protocol import NO_DRAFT

_NO_ID = 2**31 - 1  # of the keys that fill a row with too few tokens; it loses every tie


def gumbel_noise(stream: int, ids: Tensor) -> Tensor:
    """fp32 Gumbel noise for int64 `ids`, from output `id + 1` of SplitMix64 seeded with `stream`.

    Seeded outputs depend on it, so it never changes.
    """

    def signed(value: int) -> int:  # a uint64's bits as an int64, for torch's arithmetic
        return (value + 2**63) % 2**64 - 2**63

    def shifted(z: Tensor, bits: int) -> Tensor:  # without the sign's extension
        return (z >> bits) & ((1 << 64 - bits) - 1)

    z = (ids + 1) * signed(0x9E3779B97F4A7C15) + signed(stream)
    z = (z ^ shifted(z, 30)) * signed(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * signed(0x94D049BB133111EB)
    uniform = (shifted(z ^ shifted(z, 31), 12).double() + 0.5) * 2.0**-52
    return (-(-uniform.log()).log()).float()


class TorchSampling(SamplingKernels):
    """`SamplingKernels` in plain torch operations."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        return key_ids(self._keys(logits, columns, tree, nodes, tallies, biases, 1)[:, 0]).int()

    def best(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        keys = self._keys(logits, columns, tree, nodes, tallies, biases, CHOICES)
        settings = _on_host(tree)[2][slice(len(logits)) if nodes is None else nodes.tolist()]
        temperatures = logits.new_tensor([each or 1 for each in settings["temperature"]])
        scores = key_scores(keys) * temperatures[:, None]
        ids = key_ids(keys).int().masked_fill(scores == -torch.inf, NO_DRAFT)
        return torch.cat([ids, scores.view(torch.int32)], 1)

    def _keys(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None,
        count: int,
    ) -> Tensor:
        """The `sort_keys` values of each row's best tokens on all ranks: `[rows, count]`."""
        ids = columns.local_ids
        if tree.truncates:
            parts = zip(gather_logits(self._kernels, logits, columns), columns.widths, strict=True)
            logits = torch.cat([part[:, :width] for part, width in parts], 1)
            ids = columns.ids
        tokens, parents, settings = _on_host(tree)
        keys = sort_keys(logits.new_full([len(logits), count], -torch.inf), ids.new_tensor(_NO_ID))
        for row, node in enumerate(range(len(logits)) if nodes is None else nodes.tolist()):
            drafts = [tokens[draft] for draft in _drafts_up_to(node, parents)]
            scores = logits[row]
            if biases is not None and settings[node]["biased"]:
                scores = scores + biases[int(settings[node]["slot"]), ids]
            scores = _adjust(scores, ids, settings[node], drafts, tree.masks, tallies)
            kept = _noisy_keys(scores, ids, settings[node])
            keys[row, : len(kept)] = kept.topk(min(count, len(kept))).values
        if not tree.truncates and columns.group.size > 1:
            keys = torch.cat(self._kernels.all_gather(keys, columns.group).unbind(), 1)
        return keys.topk(count).values

    def accept(self, tree: DraftTree, chosen: Tensor, tallies: Tensor) -> None:
        tokens, parents, settings = _on_host(tree)
        after = chosen.tolist()
        for node, own in enumerate(settings):
            path = _drafts_up_to(node, parents)
            if _penalises(own) and all(tokens[draft] == after[parents[draft]] for draft in path):
                tallies[int(own["slot"]), after[node]] += IN_OUTPUT


def _on_host(tree: DraftTree) -> tuple[list[int], list[int], np.ndarray]:
    """The tree's tokens and parents, and its settings as `SETTINGS` records."""
    settings = tree.settings.cpu().numpy().view(SETTINGS)[:, 0]
    return tree.tokens.tolist(), tree.parents.tolist(), settings


def _drafts_up_to(node: int, parents: list[int]) -> list[int]:
    """The node and its ancestors, without the root."""
    path = []
    while parents[node] != NO_PARENT:
        path.append(node)
        node = parents[node]
    return path


def _penalises(settings: np.void) -> bool:
    additive = settings["presence_penalty"] or settings["frequency_penalty"]
    return bool(additive or settings["repetition_penalty"] != 1)


def _adjust(
    scores: Tensor,
    ids: Tensor,
    settings: np.void,
    drafts: list[int],
    masks: Tensor | None,
    tallies: Tensor,
) -> Tensor:
    """One row's scores after its penalties, its banned tokens and its grammar's mask."""
    slot = int(settings["slot"])
    if _penalises(settings):
        counts = tallies[slot, ids] & ~BANNED
        for draft in drafts:
            counts += IN_OUTPUT * (ids == draft)
        factor = scores.new_tensor(settings["repetition_penalty"])
        damped = torch.where(scores > 0, scores / factor, scores * factor)
        scores = torch.where(counts > 0, damped, scores)
        output = (counts // IN_OUTPUT).float()
        scores = scores - output * float(settings["frequency_penalty"])
        scores = scores - output.sign() * float(settings["presence_penalty"])
    if settings["bans"]:
        scores = scores.masked_fill(tallies[slot, ids] & BANNED != 0, -torch.inf)
    if masks is not None and settings["mask"] != NO_MASK:
        allowed = masks[int(settings["mask"]), ids // 32] >> (ids % 32) & 1
        scores = scores.masked_fill(allowed == 0, -torch.inf)
    return scores.masked_fill(scores.isnan(), -torch.inf)


def _noisy_keys(scores: Tensor, ids: Tensor, settings: np.void) -> Tensor:
    """The `sort_keys` values of one row's tokens, after temperature, truncation and noise."""
    if settings["temperature"]:
        # By a tensor, since a GPU would multiply by a number's reciprocal.
        scores = scores / scores.new_tensor(settings["temperature"])
        if settings["top_k"] or settings["top_p"] < 1 or settings["min_p"]:
            kept = _truncate(scores, ids, settings)
            scores, ids = scores[kept], ids[kept]
        scores = scores + gumbel_noise(int(settings["stream"]), ids)
    return sort_keys(scores, ids)


def _truncate(scores: Tensor, ids: Tensor, settings: np.void) -> Tensor:
    """The columns of a whole row that top-k, top-p and min-p keep, likeliest first."""
    count = min(int(settings["top_k"]) or len(ids), len(ids))
    order = sort_keys(scores, ids).topk(count).indices
    chances = scores[order].softmax(0, dtype=torch.float64)
    kept = chances >= float(settings["min_p"]) * chances[0]
    if settings["top_p"] < 1:
        kept &= chances.cumsum(0) - chances < float(settings["top_p"])
    kept[0] = True  # even where an infinite score has made the chances NaN
    return order[kept]
