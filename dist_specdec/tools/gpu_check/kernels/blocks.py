"""Checks of the kernels that some drafters add: convolutions, gates, candidates and clusters."""

import torch

from dist_specdec.kernels.batch import Batch, BatchRow
from dist_specdec.kernels.blocks import Codebooks
from dist_specdec.kernels.interface import Kernels
from dist_specdec.protocol import NO_DRAFT
from dist_specdec.tools.gpu_check.kernels.comparison import expect_close, expect_same, reference


def convolution(kernels: Kernels, width: int, lags: int, group_width: int) -> None:
    """Blocks of several lengths, one of which is a row that pads a batch."""
    blocks = (7, 4), (0, 1), (30, 2), (8, 5)  # each one's anchor and length
    rows = [
        BatchRow(0, position, slot, horizon=anchor + length - 1, anchor=anchor)
        for slot, (anchor, length) in enumerate(blocks)
        for position in range(anchor, anchor + length)
    ]
    batch = Batch.of_rows(rows, kernels.device)
    x, base = torch.randn(len(rows), width), torch.randn(lags, width)
    _, changes = torch.randn(len(rows), 2 * lags * width // group_width).chunk(2, 1)
    found = kernels.blocks.convolve(x, base, changes, batch)
    expect_close(found, reference(kernels).blocks.convolve(x, base, changes, batch), 1e-5)
    last = slice(-blocks[-1][1], None)
    alone = x[last], base, changes[last], Batch.of_rows(rows[last], kernels.device)
    expect_same(kernels.blocks.convolve(*alone), found[last], "in a block alone")


def blending(kernels: Kernels, width: int) -> None:
    gate = torch.randn(5, width) * torch.logspace(-1, 3, 5)[:, None]
    x = torch.randn(5, width)
    for other in None, torch.randn(5, width):
        exact = reference(kernels).blocks.blend(gate, x, other)
        expect_close(kernels.blocks.blend(gate, x, other), exact, 2e-6)


def candidates(kernels: Kernels, vocab: int, count: int, rank: int) -> None:
    """DFlash 2's selector over three ranks, of which the first has too few tokens for a list.

    The last tokens are a fine-tune's, which the codebooks lack.
    """
    ours, exact = kernels.blocks, reference(kernels).blocks
    logits = torch.randn(4, vocab)
    logits[0, [1, 40, vocab - 1]] = 9  # a tie, with a token of each rank
    logits[1] = logits[1].round()
    logits[2, count - 2 :] = torch.nan
    shares = range(3), range(3, vocab - 20), range(vocab - 20, vocab)
    parts = []
    for share in shares:
        arguments = logits[:, share.start : share.stop].contiguous(), share.start, count
        parts.append(ours.top_keys(*arguments))
        expect_same(parts[-1], exact.top_keys(*arguments), "among a rank's candidates")
    keys = ours.merge_keys(torch.stack(parts))
    expect_same(keys, exact.top_keys(logits, 0, count), "among all ranks' candidates")

    codebooks = Codebooks(*(torch.randn(vocab - 2, rank).to(kernels.dtype) for _ in range(2)))
    states = torch.randn(len(logits), rank) / rank**0.5
    rows = torch.tensor([3, 0, 0, 1, 2, 0], dtype=torch.int32)
    previous = torch.tensor([5, 0, vocab - 3, NO_DRAFT, 17, vocab - 1], dtype=torch.int32)
    for share in shares:
        found, expected = (
            each.rescore(keys, states, rows, previous, codebooks, share) for each in (ours, exact)
        )
        expect_same(found.isneginf().int(), expected.isneginf().int(), "in being candidates")
        expect_close(found.nan_to_num(neginf=0), expected.nan_to_num(neginf=0), 2e-5)


def clusters(kernels: Kernels, count: int, size: int, chosen: int, width: int) -> None:
    """A centroid head of `count` clusters of `size` tokens, against the whole product.

    Of three ranks the first has few tokens. The last tokens are ones that the target lacks.
    """
    vocab = count * size
    x, scores = torch.randn(3, width) / width**0.5, torch.randn(3, count)
    head = torch.randn(vocab, width).to(kernels.dtype)
    members = torch.randperm(vocab).int().view(count, size)
    is_chosen = torch.zeros(len(x), vocab, dtype=torch.bool)
    is_chosen.scatter_(1, members[scores.topk(chosen).indices].flatten(1).long(), True)
    exact = torch.where(is_chosen, x.double() @ head.double().T, 0)
    keys = kernels.blocks.top_keys(scores, 0, chosen)
    for share in slice(0, 3), slice(3, vocab // 2), slice(vocab // 2, vocab - 5):
        tables = members, head[share], share.start
        found = kernels.blocks.score_clusters(x, keys, *tables)
        expect_same(found.isneginf().int(), (~is_chosen[:, share]).int(), "in being left out")
        expect_close(found.nan_to_num(neginf=0), exact[:, share], 2e-5)
    alone = kernels.blocks.score_clusters(x[-1:], keys[-1:], *tables)
    expect_same(alone, found[-1:], "in a row alone")
