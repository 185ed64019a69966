"""Checks of a backend's kernels against the torch reference, and for row invariance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.summation import Reduction
from dist_specdec.kernels.batch import Batch, branching_row
from dist_specdec.kernels.interface import Heads, Kernels, PagedKv
from dist_specdec.kernels.sampling import Columns
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import IN_OUTPUT, NO_MASK, NO_PARENT, SETTINGS, DraftTree
from dist_specdec.parallel.group import Group, add_parts
from dist_specdec.rank.self_check import latent
from dist_specdec.rank.self_check.stand_in import LoadedStandIn, StandIn
from dist_specdec.rank.self_check.verdicts import require_close, require_same

# The share of a row's length by which two right results may differ, for each type that rounds them:
# a few times the most seen on CPUs. A broken kernel is off by about the whole length, and row
# invariance finds finer faults.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.06, torch.float8_e4m3fn: 0.1, torch.int8: 0.2}
_INEXACT_TOLERANCE = 0.15  # between passes that may sum in different orders, with any of those
_CHUNKS = 1, 16, 32, 64, 128  # rows; one count for each of the matmul's tiles
_TREE_DEPTH = 7
_TREE_ANCHOR = 1276  # where the sequence is that long: just short of a span's end in any backend
# Each sampled row's departures from plain sampling at temperature 1.
_SETTINGS: tuple[dict[str, float], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0, "repetition_penalty": 3, "presence_penalty": 2, "frequency_penalty": 1},
    {"top_k": 5},
    {"top_p": 0.3},
    {"min_p": 0.2},
    {"top_k": 40, "top_p": 0.8},
)
_UNTRUNCATED = 3  # the first so many, which a sampler may treat apart


class _Alone(Group):
    """A rank whose peers send zeros, so that it runs its own kernels and waits for nobody."""

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_zeros(self.size, *x.shape)
        gathered[self.rank] = x
        return gathered

    def all_reduce(
        self,
        parts: Tensor,
        reduction: Reduction,
        exact: bool,
        add: Callable[[Tensor, Reduction], Tensor] = add_parts,
    ) -> Tensor:
        return super().all_reduce(parts, reduction, True, add)  # the way that only gathers


def require_alike(
    stand_in: StandIn, found: Sequence[Tensor], wanted: Sequence[Tensor], complaint: str
) -> None:
    """Compare two results of one backend: bit for bit, unless the options give that up."""
    if stand_in.options.exact:
        require_same(found, wanted, complaint)
    else:
        require_close(found, wanted, _INEXACT_TOLERANCE, complaint)


def chunks(rows: int) -> Iterator[range]:
    """A sequence's positions in passes of every size, the smallest last, where most keys are."""
    sizes: list[int] = []
    for size in _CHUNKS:
        if sum(sizes) + size <= rows:
            sizes.append(size)
    start = 0
    for size in rows - sum(sizes), *reversed(sizes):
        if size:
            yield range(start, start + size)
        start += size


def check_layers(stand_in: StandIn, kernels: Kernels, trees: bool) -> None:
    """Run this rank's shard on one sequence: whole, in chunks, and perhaps as a tree's branch.

    No other rank takes part.
    """
    alone = replace(stand_in, group=_Alone(stand_in.group.rank, stand_in.group.size))
    model = LoadedStandIn(alone, TorchKernels(kernels.device, kernels.dtype, exact=False))
    whole = model.batch(model.own_tokens, range(model.rows))
    wanted = model.forward(whole)
    del model  # one copy of the weights at a time

    model = LoadedStandIn(alone, kernels)
    found = model.forward(whole)
    allowed = _TOLERANCES[kernels.dtype]
    if stand_in.options.kv_cache_dtype == "float8":
        allowed += _TOLERANCES[torch.float8_e4m3fn]
    if stand_in.quantize and kernels.dtype == torch.bfloat16:
        allowed += _TOLERANCES[torch.int8]
    require_close(found, wanted, allowed, "a layer's result differs from the reference's")
    for positions in chunks(model.rows):
        part = model.forward(model.batch(model.own_tokens, positions, slot=1))
        among_all = [each[positions.start : positions.stop] for each in found]
        sizes = f"passes of {len(positions)} and {model.rows} rows"
        require_alike(stand_in, part, among_all, f"a row's result differs between {sizes}")
    layers, kv_dtype = stand_in.checkpoint.shape.layers, stand_in.kv_dtype(kernels)
    for layer in layers:
        if layer.latent and layer.latent.indexer:
            latent.check_indexer(kernels, layer, kv_dtype, _TOLERANCES[kernels.dtype])
    if stand_in.attention_groups > 1:
        _check_partition(kernels)
    if not trees:
        return
    _check_branch(stand_in, model, whole, found)
    for dim in sorted({layer.head_dim for layer in layers if not layer.latent}):
        _check_compaction(kernels, dim, kv_dtype)
    for width in sorted({layer.latent.width for layer in layers if layer.latent}):
        latent.check_compaction(kernels, width, kv_dtype, *_accepted_comb(kernels.device))


def _check_partition(kernels: Kernels) -> None:
    """A stand-in's rows are all its group's. Here one sequence's are another's."""
    device = kernels.device
    runs = [(slot, 7 * slot, [slot] * 3) for slot in range(3)]
    batch = Batch(Batch.of_runs(runs, device).data, capacity=8)
    x = torch.arange(1.0, 1 + 4 * len(batch), device=device).view(1, -1, 4)
    results = []
    for backend in kernels.partition, TorchKernels(device, kernels.dtype).partition:
        own = backend.own_rows(batch, upload([1, 0, 1, 0], device), spare_slot=3)
        results.append([own.batch.data, backend.gather(backend.gather(x, own.rows), own.places)])
    require_same(results[0], results[1], "an attention group's rows are picked wrongly")


def _comb(tokens: Sequence[int], anchor: int, device: torch.device) -> Batch:
    """A tree in slot 0 whose even rows are a chain of `tokens`, the first of them at `anchor`.

    Each draft of the chain is stored after a sibling, so none is at its position.
    """
    rows = [branching_row(tokens[0], 0, anchor, [])]
    path: list[int] = []
    for token in tokens[1:]:
        rows.append(branching_row(tokens[0], 0, anchor, [*path, anchor + len(rows)]))
        path.append(anchor + len(rows))
        rows.append(branching_row(token, 0, anchor, path))
    return Batch(upload(list(zip(*rows, strict=True)), device))


def _check_branch(
    stand_in: StandIn, model: LoadedStandIn, whole: Batch, results: Sequence[Tensor]
) -> None:
    """Run some rows of the sequence in slot 0 again, among siblings, for the same `results`."""
    depth = min(_TREE_DEPTH, (model.rows - 1) // 2)
    anchor = min(_TREE_ANCHOR, model.rows - 1 - 2 * depth)
    chain = slice(anchor, anchor + depth + 1)
    found = model.forward(_comb(whole.tokens[chain].tolist(), anchor, whole.data.device))
    require_alike(
        stand_in,
        [each[::2] for each in found],
        [each[chain] for each in results],
        "a row's result differs between a tree and a chain",
    )


def _accepted_comb(device: torch.device) -> tuple[Batch, Tensor]:
    """A tree that crosses the end of its first page, and the path of its chain."""
    tree = _comb([0] * (1 + _TREE_DEPTH), anchor=PAGE - 4, device=device)
    path = [*range(0, len(tree), 2), *[-1] * (MAX_CHAIN - _TREE_DEPTH)]
    return tree, upload([path], device)


def _check_compaction(kernels: Kernels, dim: int, dtype: torch.dtype) -> None:
    """`keep_paths` must leave a pool as storing the path's rows at their positions does."""
    device = kernels.device
    shape = AttentionShape(heads=2, kv_heads=2, head_dim=dim, rope=Rope(()), scale=1.0)
    heads = Heads(shape, queries=range(0), kv=range(2), q_norm=None, k_norm=None, eps=0)
    tree, paths = _accepted_comb(device)
    entries = torch.randn(len(tree), 4 * dim, generator=torch.Generator().manual_seed(0)).to(device)
    angles = entries.new_ones(len(tree), dim)
    pools = [entries.new_zeros(2, 2, 2, PAGE * dim, dtype=dtype) for _ in range(2)]
    found, wanted = (PagedKv(pool, upload([[1, 0]], device)) for pool in pools)
    for kv in found, wanted:
        kernels.store_kv(entries, angles, heads, kv, tree)
    chain = Batch(tree.causal().data[:, ::2].contiguous())
    kernels.store_kv(entries[::2].contiguous(), angles, heads, wanted, chain)
    kernels.keep_paths(found, 1, tree, paths)
    complaint = "a tree's accepted rows are moved wrongly"
    require_same([found.pool.view(torch.uint8)], [wanted.pool.view(torch.uint8)], complaint)


def check_bookkeeping(kernels: Kernels) -> None:
    """The kernels with which a round moves its rows and times itself."""
    x = torch.arange(15.0, device=kernels.device).view(5, 3)
    rows = torch.tensor([4, 0, 2], dtype=torch.int32, device=kernels.device)
    require_same([kernels.take_rows(x, rows)], [x[rows]], "rows are copied wrongly")
    kernels.read_clock(np.zeros(1))


def check_sampler(kernels: Kernels, vocab: int, groups: Sequence[Group]) -> None:
    """Sample from logits that are split over each group, as the reference does from whole rows."""
    reference = TorchKernels(kernels.device, kernels.dtype)
    for found in [_sample(kernels, vocab, group) for group in groups]:
        wanted = _sample(reference, vocab, Group())
        require_same(found, wanted, "the sampler's tokens differ from the reference's")


def _sample(kernels: Kernels, vocab: int, group: Group) -> list[Tensor]:
    """The tokens chosen from seeded logits, and the tallies once they have been accepted."""
    device, generator = kernels.device, torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(len(_SETTINGS), vocab, generator=generator)).to(device)
    tallies = (IN_OUTPUT * torch.randint(3, (1, vocab), generator=generator)).int().to(device)
    shares = logits.tensor_split(group.size, 1)
    widths = tuple(share.shape[1] for share in shares)
    columns = Columns(torch.arange(vocab, device=device), widths, group)
    results = [tallies]
    for nodes in _UNTRUNCATED, len(_SETTINGS):
        tree, own = _chain(nodes, device), shares[group.rank][:nodes].contiguous()
        chosen = kernels.sampling.sample(own, columns, tree, None, tallies)
        kernels.sampling.accept(tree._replace(tokens=chosen.roll(1)), chosen, tallies)
        results.append(chosen)
    return results


def _chain(nodes: int, device: torch.device) -> DraftTree:
    """One sequence's root and drafts, with the first so many of `_SETTINGS`."""
    settings = np.zeros(nodes, SETTINGS)
    for field in "temperature", "top_p", "repetition_penalty":
        settings[field] = 1
    settings["mask"] = NO_MASK
    settings["stream"] = np.arange(nodes)
    for node, changes in enumerate(_SETTINGS[:nodes]):
        for field, value in changes.items():
            settings[field][node] = value
    return DraftTree(
        tokens=torch.arange(nodes, dtype=torch.int32, device=device),
        parents=torch.tensor([NO_PARENT, *range(nodes - 1)], dtype=torch.int32, device=device),
        settings=torch.from_numpy(settings.view(np.int32).reshape(nodes, -1)).to(device),
        masks=None,
        truncates=nodes > _UNTRUNCATED,
    )
