"""Which checks run, and at which shapes and dtypes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import INPUTS, Split, by_feature_run, by_query_head, head_share
from dist_specdec.kernels.batch import BRANCHING_FIELDS
from dist_specdec.kernels.interface import Heads
from dist_specdec.tools.gpu_check.kernels import (
    attention,
    blocks,
    branches,
    fused,
    matrices,
    partition,
    rowwise,
)
from dist_specdec.tools.gpu_check.kernels.branches import Tree
from dist_specdec.tools.gpu_check.kernels.comparison import BF16, FP8, FP32

Case = tuple[str, Callable[[], None]]  # a name, and a function that raises if it fails

# gemma4-31B's attention layers and matrices, as [outputs, inputs] at TP 1 and 8.
SLIDING = AttentionShape(
    heads=32,
    kv_heads=16,
    head_dim=256,
    rope=Rope(()),
    scale=1.0,
    window=1024,
    head_norms=True,
    value_norm=True,
)
GLOBAL = replace(SLIDING, kv_heads=4, head_dim=512, window=None, values_from_keys=True)
MATRICES = {
    1: [(16384, 5376), (18432, 5376), (5376, 8192), (5376, 16384), (43008, 5376), (5376, 21504)],
    8: [(2048, 5376), (2560, 5376), (5376, 1024), (5376, 2048), (5376, 5376), (5376, 2688)],
}
VOCAB = 262144
HIDDEN = 5376
FEATURES = 21504
# Row counts that between them take every tile of the product, full and with rows to spare.
PRODUCT_ROWS = 512, 1, 16, 17, 40, 129
_PREFILL_ROWS = 2048  # so many that one program takes a whole tree of sums
_REPEATS = 2000  # of each full-size product
# Paths that cross the edge of a span (128 keys), start at that of a block, and have no history.
_SMALL_TREES = Tree(125, drafts=7), Tree(31, drafts=3, ordinary=3), Tree(0, drafts=3)
_LARGE_TREES = (
    Tree(20090, drafts=63),
    Tree(1020, drafts=31),  # the window begins to slide on the way down
    Tree(1151, drafts=63, depth=4),
    Tree(1100, drafts=0, ordinary=300),  # a prefill chunk
    Tree(2040, drafts=128, ordinary=0, earlier=120),  # a drafter's level
)


def triton_case(
    device: torch.device,
    name: str,
    check: Callable[..., None],
    dtype: torch.dtype,
    *details: object,
) -> Case:
    """`check(kernels, *details)` on a new Triton backend, seeded, with `device` as the default."""

    def run() -> None:
        from dist_specdec.kernels.triton.backend import TritonKernels

        kernels = TritonKernels(device, dtype, exact=check is not matrices.inexact_product)
        torch.manual_seed(0)
        with device:
            check(kernels, *details)

    return f"{name}, {str(dtype).removeprefix('torch.')}", run


def cases(device: torch.device, full: bool) -> Iterator[Case]:
    """Named checks that raise AssertionError. `full` adds gemma4-31B's shapes, for a GPU."""

    case = partial(triton_case, device)

    def product(
        kind: str,
        dtype: torch.dtype,
        size: tuple[int, int],
        *rows: int,
        repeats: int = 0,
        split: Split | None = None,
    ) -> Case:
        name = f"{'row-parallel' if split else 'linear'} {kind} {size[0]}x{size[1]}"
        return case(name, matrices.product, dtype, kind, size, rows, repeats, split)

    def fused_steps(name: str, rows: int, width: int, features: int) -> Iterator[Case]:
        yield case(f"gate of spans{name}", fused.gating, BF16, rows, features)
        for family, norms_output in ("Gemma", True), ("Llama", False):
            check = fused.between_blocks
            yield case(f"{family}'s residual{name}", check, BF16, rows, width, norms_output)

    for dtype in BF16, FP32:
        yield product("plain", dtype, (67, 202), 70, 1, 17, 33)
        yield product("plain", dtype, (40, 1100), 33, 1, 17)
        yield product("int4 g32", dtype, (70, 96), 17, 1)
        yield case("linear without exact", matrices.inexact_product, dtype, (96, 160))
        yield case("embed plain", matrices.embedding, dtype, "plain", (70, 200))
    for kind in matrices.FORMATS:
        yield product(kind, BF16, (70, 1152), 33, 2)
        yield product(kind, FP32, (10, 144), 2, 1)  # padded, with a short last group
        yield case(f"embed {kind}", matrices.embedding, BF16, kind, (70, 192))
    for kind in "plain", "int4 g32":  # a tree so deep that the wider tile parks some sums
        yield product(kind, BF16, (20, 72 * 32), 65, 1, split=Split(INPUTS, 72))
    yield from fused_steps("", 3, 202, 1100)
    yield case("linear stored lossily", matrices.lossy_product, BF16, (70, 160))
    yield case("rowwise", rowwise.layer_steps, FP32, 5, 2202)
    yield case("sum over ranks", rowwise.rank_sum, FP32)
    yield case("convolution in blocks", blocks.convolution, FP32, 1040, 3, 8)
    yield case("blend", blocks.blending, FP32, 70)
    for dtype in BF16, FP32:
        yield case("candidates", blocks.candidates, dtype, 2100, 5, 24)
        yield case("clusters", blocks.clusters, dtype, 7, 20, 2, 40)
        yield case("gathering rows", partition.gathering, dtype, 1101)
    yield case("a group's rows", partition.own_rows, FP32, 600, 3)
    yield case("a group's rows in trees", partition.own_rows, FP32, 9, BRANCHING_FIELDS)
    yield case("rotation", rowwise.angles, FP32, 40)
    yield case("float8 rounding", attention.float8_rounding, BF16)

    cut = AttentionShape(heads=9, kv_heads=3, head_dim=80, rope=Rope(()), scale=0.11, window=7)
    small = [
        ("16 wide", FP32, FP32, replace(SLIDING, heads=4, kv_heads=2, head_dim=16, window=140)),
        ("32 wide", FP32, FP8, replace(GLOBAL, heads=4, kv_heads=1, head_dim=32)),
        ("64 wide", BF16, FP8, replace(cut, heads=3, kv_heads=1, head_dim=64, window=None)),
        ("512 wide", BF16, BF16, replace(GLOBAL, heads=2, kv_heads=1)),
    ]
    for name, dtype, pool, shape in small:
        lengths = (530, 9, 130) if shape.window else (140, 9, 33)
        yield case(f"store_kv {name}", attention.storing, dtype, _heads(shape, 0, 1), pool)
        yield case(
            f"attend {name}", attention.attending, dtype, _heads(shape, 0, 1), pool, lengths, 9
        )
    for name, dtype, pool, shape in small if full else small[:2]:  # the rest are slow on a CPU
        heads = _heads(shape, 0, 1)
        yield case(f"trees {name}", branches.attending, dtype, heads, pool, _SMALL_TREES)
    through_groups = Heads(
        cut, queries=range(2, 7), kv=range(3), q_norm=None, k_norm=None, eps=1e-6
    )
    yield case("store_kv cut groups", attention.storing, BF16, through_groups, BF16)
    yield case(
        "attend cut groups", attention.attending, BF16, through_groups, BF16, (260, 9, 40), 9
    )
    level = [Tree(60, drafts=24, ordinary=0, earlier=20)]  # deeper than the window is wide
    yield case("trees cut groups", branches.attending, BF16, through_groups, BF16, level)
    wide = _heads(replace(cut, head_dim=96), 0, 1)  # more entries than one program moves
    yield case("keep_paths", branches.compacting, BF16, wide, BF16, 2)
    yield case("keep_paths float8", branches.compacting, BF16, _heads(cut, 0, 3), FP8, 1)
    for window in None, 20:
        shape = replace(cut, heads=4, kv_heads=2, head_dim=32, scale=0.2, window=window)
        heads = _heads(shape, 0, 1)
        yield case(f"attend to horizons, window {window}", attention.horizons, FP32, heads)
    if not full:
        return

    for size in *MATRICES[1], *MATRICES[8], (VOCAB, HIDDEN):
        yield product("plain", BF16, size, *PRODUCT_ROWS, repeats=_REPEATS)
    for kind in matrices.FORMATS:
        for size in MATRICES[1][-1], MATRICES[8][0]:
            yield product(kind, BF16, size, *PRODUCT_ROWS, repeats=_REPEATS)
    o_proj = MATRICES[1][2], by_query_head(SLIDING, INPUTS)
    down_proj = MATRICES[1][-1], by_feature_run(FEATURES, SLIDING.heads, INPUTS)
    for kind in "plain", "int4 g32":
        for size, split in o_proj, down_proj:
            rows = _PREFILL_ROWS, *PRODUCT_ROWS
            yield product(kind, BF16, size, *rows, repeats=_REPEATS, split=split)
    yield product("int8 row", BF16, (VOCAB, HIDDEN), 17, 1, repeats=_REPEATS)
    yield product("plain", FP32, MATRICES[1][2], 512, 1, 17)
    yield from fused_steps(", 31B", 40, HIDDEN, FEATURES)
    yield case("linear without exact, 31B", matrices.inexact_product, BF16, MATRICES[1][0])
    for kind in "plain", "int4 g32":
        yield case(f"embed {kind}, 31B", matrices.embedding, BF16, kind, (VOCAB, HIDDEN))
    yield case("convolution in blocks, 31B", blocks.convolution, FP32, HIDDEN, 2, 16)
    yield case("candidates, 31B", blocks.candidates, BF16, VOCAB, 16, 256)
    yield case("clusters, E4B's assistant", blocks.clusters, BF16, 2048, 128, 32, 256)
    yield case("rowwise, 31B", rowwise.layer_steps, FP32, 40, HIDDEN)
    for tp, dtype, pool in (1, BF16, BF16), (8, BF16, BF16), (1, BF16, FP8), (8, FP32, FP32):
        for shape in SLIDING, GLOBAL:
            name = f"{shape.head_dim} wide, TP {tp}" + (" float8" if pool == FP8 else "")
            heads = _heads(shape, tp - 1, tp)
            lengths = (20000, 512, 1100)
            yield case(f"store_kv {name}", attention.storing, dtype, heads, pool)
            yield case(f"attend {name}", attention.attending, dtype, heads, pool, lengths, 512)
            yield case(f"trees {name}", branches.attending, dtype, heads, pool, _LARGE_TREES)
            yield case(f"keep_paths {name}", branches.compacting, dtype, heads, pool, 10)


def _heads(shape: AttentionShape, rank: int, size: int) -> Heads:
    """The heads that one of `size` ranks computes."""
    return Heads(shape, *head_share(shape, rank, size), q_norm=None, k_norm=None, eps=1e-6)
