"""Checks of every Triton kernel: against the torch reference, and for row-invariance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.sharding import head_share
from dist_specdec.config.summation import in_rank_order
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, Kernels, PagedKv
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel.group import Group

Case = tuple[str, Callable[[], None]]  # a name, and a function that raises if it fails
BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn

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
_ROWS_AT_ONCE = 8192  # of a matrix, so that its fp64 copy stays small

# A format's codes, its group (0 for a whole row), its scales' type, and whether it has zeros.
FORMATS = {
    "int4 g32": (torch.uint8, 32, BF16, False),
    "int4 g16 zeros": (torch.uint8, 16, FP32, True),
    "int4 g128 zeros": (torch.uint8, 128, torch.float16, True),
    "int8 row": (torch.int8, 0, FP32, False),
    "int8 g32 zeros": (torch.int8, 32, BF16, True),
    "fp8 row": (FP8, 0, BF16, False),
    "fp8 g128": (FP8, 128, FP32, False),
}


def cases(device: torch.device, full: bool) -> Iterator[Case]:
    """Named checks that raise AssertionError. `full` adds gemma4-31B's shapes, for a GPU."""

    def case(name: str, check: Callable[..., None], dtype: torch.dtype, *details: object) -> Case:
        def run() -> None:
            from dist_specdec.kernels.triton.backend import TritonKernels

            torch.manual_seed(0)
            with device:
                check(TritonKernels(device, dtype, exact=check is not _inexact_product), *details)

        return f"{name}, {str(dtype).removeprefix('torch.')}", run

    def product(kind: str, dtype: torch.dtype, size: tuple[int, int], *rows: int) -> Case:
        return case(f"linear {kind} {size[0]}x{size[1]}", _product, dtype, kind, size, rows)

    for dtype in BF16, FP32:
        yield product("plain", dtype, (67, 202), 70, 1, 17, 33)
        yield product("plain", dtype, (40, 1100), 33, 1, 17)
        yield product("int4 g32", dtype, (70, 96), 17, 1)
        yield case("linear without exact", _inexact_product, dtype, (96, 160))
        yield case("embed plain", _embedding, dtype, "plain", (70, 200))
    for kind in FORMATS:
        yield product(kind, BF16, (70, 1152), 33, 2)
        yield product(kind, FP32, (10, 144), 2, 1)  # padded, with a short last group
        yield case(f"embed {kind}", _embedding, BF16, kind, (70, 192))
    yield case("linear stored lossily", _lossy_product, BF16, (70, 160))
    yield case("rowwise", _rowwise, FP32, 5, 2202)
    yield case("sum over ranks", _rank_sum, FP32)
    yield case("rotation", _rotation, FP32, 40)
    yield case("float8 rounding", _float8_rounding, BF16)
    yield case("best", _best, FP32, 5001)
    yield case("gumbel", _gumbel, FP32, 3001)

    cut = AttentionShape(heads=9, kv_heads=3, head_dim=80, rope=Rope(()), scale=0.11, window=7)
    small = [
        ("16 wide", FP32, FP32, replace(SLIDING, heads=4, kv_heads=2, head_dim=16, window=140)),
        ("32 wide", FP32, FP8, replace(GLOBAL, heads=4, kv_heads=1, head_dim=32)),
        ("64 wide", BF16, FP8, replace(cut, heads=3, kv_heads=1, head_dim=64, window=None)),
        ("512 wide", BF16, BF16, replace(GLOBAL, heads=2, kv_heads=1)),
    ]
    for name, dtype, pool, shape in small:
        lengths = (530, 9, 130) if shape.window else (140, 9, 33)
        yield case(f"store_kv {name}", _storing, dtype, _heads(shape, 0, 1), pool)
        yield case(f"attend {name}", _attending, dtype, _heads(shape, 0, 1), pool, lengths, 9)
    through_groups = Heads(
        cut, queries=range(2, 7), kv=range(3), q_norm=None, k_norm=None, eps=1e-6
    )
    yield case("store_kv cut groups", _storing, BF16, through_groups, BF16)
    yield case("attend cut groups", _attending, BF16, through_groups, BF16, (260, 9, 40), 9)
    for window in None, 20:
        shape = replace(cut, heads=4, kv_heads=2, head_dim=32, scale=0.2, window=window)
        heads = _heads(shape, 0, 1)
        yield case(f"attend to horizons, window {window}", _horizons, FP32, heads)
    if not full:
        return

    counts = 512, 1, 4, 16, 17, 40, 100, 129
    for size in *MATRICES[1], *MATRICES[8], (VOCAB, HIDDEN):
        yield product("plain", BF16, size, *counts)
    for kind in FORMATS:
        for size in MATRICES[1][-1], MATRICES[8][0]:
            yield product(kind, BF16, size, *counts)
    yield product("int8 row", BF16, (VOCAB, HIDDEN), 17, 1)
    yield product("plain", FP32, MATRICES[1][2], 512, 1, 17)
    yield case("linear without exact, 31B", _inexact_product, BF16, MATRICES[1][0])
    for kind in "plain", "int4 g32":
        yield case(f"embed {kind}, 31B", _embedding, BF16, kind, (VOCAB, HIDDEN))
    yield case("rowwise, 31B", _rowwise, FP32, 40, HIDDEN)
    yield case("best, 31B", _best, FP32, VOCAB)
    yield case("gumbel, 31B", _gumbel, FP32, VOCAB)
    for tp, dtype, pool in (1, BF16, BF16), (8, BF16, BF16), (1, BF16, FP8), (8, FP32, FP32):
        for shape in SLIDING, GLOBAL:
            name = f"{shape.head_dim} wide, TP {tp}" + (" float8" if pool == FP8 else "")
            heads = _heads(shape, tp - 1, tp)
            lengths = (20000, 512, 1100)
            yield case(f"store_kv {name}", _storing, dtype, heads, pool)
            yield case(f"attend {name}", _attending, dtype, heads, pool, lengths, 512)


def random_matrix(kind: str, size: tuple[int, int], dtype: torch.dtype) -> Tensor | Quantized:
    """A random matrix in one of `FORMATS`, or "plain".

    Its products with unit noise are of about unit size.
    """
    outputs, inputs = size
    if kind == "plain":
        return torch.randn(size, dtype=dtype).mul_(inputs**-0.5)
    code, group, scale_type, has_zeros = FORMATS[kind]
    spread = {torch.uint8: 5, torch.int8: 74, FP8: 100}[code]  # of random codes' values
    group = group or inputs
    row_bytes = inputs // 2 if code == torch.uint8 else inputs
    codes = torch.randint(256, (outputs, row_bytes), dtype=torch.uint8)
    if code == FP8:
        codes.masked_fill_(codes & 127 == 127, 0)  # NaN
    scales = (torch.rand(outputs, -(-inputs // group)) + 0.5) / spread / inputs**0.5
    zeros = (torch.rand(scales.shape) * 15).to(scale_type) if has_zeros else None
    return Quantized(codes.view(code), scales.to(scale_type), zeros, group)


def _heads(shape: AttentionShape, rank: int, size: int) -> Heads:
    """The heads that one of `size` ranks computes."""
    return Heads(shape, *head_share(shape, rank, size), q_norm=None, k_norm=None, eps=1e-6)


def _reference(kernels: Kernels) -> Kernels:
    return TorchKernels(kernels.device, kernels.dtype)


def _expect_close(found: Tensor, exact: Tensor, absolute: float, relative: float = 0) -> None:
    error = (found.double() - exact).abs()
    allowed = absolute + relative * exact.double().abs()
    if found.shape != exact.shape or not (error <= allowed).all():
        raise AssertionError(
            f"{int((~(error <= allowed)).sum())} of {error.numel()} values are wrong, by up to "
            f"{error.max():.3g} where {absolute:.3g} + {relative:.3g} x the value is allowed"
        )


def _expect_same(found: Tensor, exact: Tensor, when: str) -> None:
    if not torch.equal(found, exact):
        raise AssertionError(
            f"{int((found != exact).sum())} of {found.numel()} values differ {when}, "
            f"by up to {(found.double() - exact.double()).abs().max():.3g}"
        )


def _exact_product(x: Tensor, weight: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
    """The product in fp64, because the torch backend rounds its sums to the engine's dtype."""
    parts = (weight[n : n + _ROWS_AT_ONCE] for n in range(0, len(weight), _ROWS_AT_ONCE))
    plain = (part.expand() if isinstance(part, Quantized) else part for part in parts)
    return torch.cat([x.to(dtype).double() @ part.to(dtype).double().T for part in plain], 1)


def _sum_error(inputs: int) -> float:
    """The error allowed in a sum of `inputs` terms.

    A tensor core truncates, so its error grows with the number of terms and not its root.
    """
    return 1e-5 + 6e-8 * inputs


def _product(kernels: Kernels, kind: str, size: tuple[int, int], rows: Sequence[int]) -> None:
    """Check a product at the first of `rows`, and that each other count gives the same bits."""
    weight = random_matrix(kind, size, kernels.dtype)
    x = torch.randn(rows[0], size[1])
    packed = kernels.pack(weight)
    whole = kernels.linear(x, packed)
    _expect_close(whole, _exact_product(x, weight, kernels.dtype), _sum_error(size[1]))
    for count in rows[1:]:
        _expect_same(kernels.linear(x[-count:], packed), whole[-count:], f"among {count} rows")


def _inexact_product(kernels: Kernels, size: tuple[int, int]) -> None:
    weight = random_matrix("plain", size, kernels.dtype)
    x = torch.randn(40, size[1])
    found = kernels.linear(x, kernels.pack(weight))
    _expect_close(found, _exact_product(x, weight, kernels.dtype), _sum_error(size[1]))


def _lossy_product(kernels: Kernels, size: tuple[int, int]) -> None:
    """Check the weights of a matrix packed with `quantize`, read back through an identity."""
    weight = (torch.randn(size) * torch.logspace(-3, 1, size[0])[:, None]).to(kernels.dtype)
    read = kernels.linear(torch.eye(size[1]), kernels.pack(weight, quantize=True)).T
    largest = weight.float().abs().amax(1, keepdim=True)
    _expect_close(read / largest, weight / largest, 1 / 250, 2**-8)


def _embedding(kernels: Kernels, kind: str, size: tuple[int, int]) -> None:
    """Check lookups in a rank's part of a table, at its edges and beyond them."""
    weight = random_matrix(kind, size, kernels.dtype)
    first = 10
    last = first + size[0] - 1
    edges = torch.tensor([first - 1, first, last, last + 1])
    tokens = torch.cat([edges, torch.randint(last + 10, (15,))]).int()
    found = kernels.embed(tokens, kernels.pack_table(weight, kernels.pack(weight)), first, 73.5)
    _expect_same(found, _reference(kernels).embed(tokens, weight, first, 73.5), "from the table")


def _rowwise(kernels: Kernels, rows: int, width: int) -> None:
    x = torch.randn(rows, width) * torch.logspace(-2, 2, rows)[:, None]
    weight = torch.rand(width)
    runs: list[Callable[[Kernels, Tensor], Tensor]] = [
        lambda k, x: k.rms_norm(x, weight, 1e-3),
        lambda k, x: k.add(x, x * x, 0.7),
        lambda k, x: k.add(x, weight),
        lambda k, x: k.gated(x, "silu"),
        lambda k, x: k.gated(x, "gelu_tanh"),
        lambda k, x: k.soft_cap(x, 30.0),
        lambda k, x: k.concat([x, -x]),
    ]
    for run in runs:
        whole = run(kernels, x)
        _expect_close(whole, run(_reference(kernels), x), 1e-5, 5e-6)
        _expect_same(torch.cat([run(kernels, row) for row in x.split(1)]), whole, "in a row alone")


def _rank_sum(kernels: Kernels) -> None:
    """Check the all-reduce's order of sums, on parts that no real peers sent."""
    parts = torch.randn(8, 1, 3, 203)

    class Gathered(Group):
        """A group whose peers all sent `parts`."""

        def all_gather(self, x: Tensor) -> Tensor:
            return parts.flatten(2)

    group = Gathered(0, len(parts))
    arguments = parts[0], group, in_rank_order(len(parts))
    exact = _reference(kernels).all_reduce(*arguments)
    _expect_same(kernels.all_reduce(*arguments), exact, "from the sum in rank order")


def _rotation(kernels: Kernels, pairs: int) -> None:
    positions = torch.tensor([0, 1, 1023, 77777, 262143]).int()
    arguments = positions, 1e4 ** -(torch.arange(pairs) / pairs), 1.2
    _expect_close(kernels.rotation(*arguments), _reference(kernels).rotation(*arguments), 3e-7)


def _batch(runs: Sequence[tuple[int, range]]) -> Tensor:
    """A `Batch`'s data, from each sequence's slot and positions."""
    return torch.tensor([(0, at, slot) for slot, run in runs for at in run]).T.int().contiguous()


def _poisoned(heads: Heads, dtype: torch.dtype, slots: int, length: int) -> PagedKv:
    """A cache of shuffled pages that are full of NaN, so that a stray read shows."""
    pages = slots * pages_for(length)
    size = pages, len(heads.kv), 2, PAGE * heads.shape.head_dim
    table = torch.randperm(pages).int().view(slots, -1)
    return PagedKv(torch.full(size, torch.nan).to(dtype), table)


def _storing(kernels: Kernels, heads: Heads, pool: torch.dtype) -> None:
    """Check `store_kv`: whole, row by row, with queries alone, and with K and V alone."""
    shape = heads.shape
    data = _batch([(1, range(14, 19)), (0, range(31, 33))])
    if shape.head_norms:
        heads = replace(heads, q_norm=torch.rand(shape.head_dim), k_norm=torch.rand(shape.head_dim))
    rotation = _reference(kernels).rotation(data[1], torch.rand(shape.head_dim // 2), 1.0)
    q = torch.randn(7, len(heads.queries) * shape.head_dim)
    projections = 1 if shape.values_from_keys else 2
    entries = torch.randn(7, len(heads.kv) * projections * shape.head_dim)
    qkv = torch.cat([q, entries], 1)
    blank = _poisoned(heads, pool, 2, 40)

    def run(backend: Kernels, x: Tensor, share: Heads, size: int = 7) -> tuple[Tensor, Tensor]:
        kv = replace(blank, pool=blank.pool.clone())
        parts = zip(x.split(size), rotation.split(size), data.split(size, 1), strict=True)
        queries = [backend.store_kv(x, angles, share, kv, Batch(rows)) for x, angles, rows in parts]
        return torch.cat(queries), kv.pool.float().nan_to_num(999)

    queries, stored = run(kernels, qkv, heads)
    exact_queries, exact_stored = run(_reference(kernels), qkv, heads)
    _expect_close(queries, exact_queries, 5e-6)
    step = torch.finfo(pool).eps  # a value near a tie may round the other way
    _expect_close(stored, exact_stored, 2**-9 if pool == FP8 else 5e-6, step)
    for found, whole in zip(run(kernels, qkv, heads, 1), (queries, stored), strict=True):
        _expect_same(found, whole, "in a row alone")
    only_queries, untouched = run(kernels, q, replace(heads, kv=range(0)))
    _expect_close(only_queries, exact_queries, 5e-6)
    _expect_same(untouched, torch.full_like(untouched, 999), "in a pool that is only read")
    only_stored = run(kernels, entries, replace(heads, queries=range(0)))[1]
    _expect_close(only_stored, exact_stored, 2**-9 if pool == FP8 else 5e-6, step)


def _float8_rounding(kernels: Kernels) -> None:
    """Check rounding to float8: every value, every tie and its neighbours, and beyond the range."""
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (steps + torch.cat([steps[1:], torch.tensor([480.0])])) / 2
    beyond = torch.tensor([1e-20, 500, 1e9, 3e38])
    values = torch.cat([steps, ties, ties * (1 - 2**-23), ties * (1 + 2**-23), beyond])
    values = torch.stack([values, -values])
    shape = AttentionShape(heads=1, kv_heads=1, head_dim=512, rope=Rope(()), scale=1.0)
    heads = Heads(shape, queries=range(0), kv=range(1), q_norm=None, k_norm=None, eps=0)
    kv = _poisoned(heads, FP8, 1, 2)
    no_rotation = (torch.arange(512) < 256).float().repeat(2, 1)
    kernels.store_kv(values.repeat(1, 2), no_rotation, heads, kv, Batch(_batch([(0, range(2))])))
    stored = kv.pool.float().view(2, PAGE, 512)[:, :2]
    _expect_same(stored, values.clamp(-448, 448).to(FP8).float().expand(2, -1, -1), "from torch's")


def _filled(heads: Heads, dtype: torch.dtype, runs: Sequence[tuple[int, range]]) -> PagedKv:
    """A cache that holds only what the queries at `runs` may read, and maps no page before that."""
    kv = _poisoned(heads, FP32, len(runs), max(run.stop for _, run in runs) + 200)
    rows = kv.pool.unflatten(-1, (PAGE, -1))
    for slot, run in runs:
        first = max(0, run.start - (heads.shape.window or run.stop) + 1)
        at = torch.arange(first, run.stop)
        entries = torch.randn(len(at), len(heads.kv), 2, heads.shape.head_dim)
        rows[kv.table[slot, at // PAGE], :, :, at % PAGE] = entries
        kv.table[slot, : first // PAGE] = kv.table[slot, -1]
    return replace(kv, pool=kv.pool.to(dtype))


def _attend_and_compare(
    kernels: Kernels, heads: Heads, kv: PagedKv, data: Tensor
) -> tuple[Tensor, Tensor]:
    """Check attention for random queries against the reference. Returns them and the result."""
    dim = heads.shape.head_dim
    queries = torch.randn(data.shape[1], len(heads.queries) * dim) * 2 / dim**0.5
    found = kernels.attend(queries, heads, kv, Batch(data))
    rounded = queries.to(kernels.dtype).float()
    wide = replace(kv, pool=kv.pool.float())
    exact = _reference(kernels).attend(rounded, heads, wide, Batch(data))
    # The softmax's weights are rounded to the engine's dtype, and multiply values of up to 5.
    _expect_close(found, exact, 1e-2 if kernels.dtype == BF16 else 2e-5)
    error = (found - exact).norm() / exact.norm()
    allowed = 3e-3 if kernels.dtype == BF16 else 1e-5
    if not error < allowed:
        raise AssertionError(f"the error is {error:.3g} of the whole, where {allowed} is allowed")
    return queries, found


def _attending(
    kernels: Kernels, heads: Heads, pool: torch.dtype, lengths: Sequence[int], chunk: int
) -> None:
    """Check attention, and that a few rows alone give the same bits.

    The batch is a prefill chunk at the end of each of two sequences, and then a third's newest row.
    """
    counts = chunk, chunk, 1
    runs = [(2 - i, range(length - counts[i], length)) for i, length in enumerate(lengths)]
    kv = _filled(heads, pool, runs)
    data = _batch(runs)
    queries, whole = _attend_and_compare(kernels, heads, kv, data)
    for start, stop in (0, 1), (3, 7), (chunk - 1, chunk + 2), (2 * chunk - 1, 2 * chunk + 1):
        found = kernels.attend(queries[start:stop], heads, kv, Batch(data[:, start:stop]))
        _expect_same(found, whole[start:stop], f"among {stop - start} rows")


def _horizons(kernels: Kernels, heads: Heads) -> None:
    """Check attention for rows that see past their own positions, or stop short of them."""
    runs = [(0, range(250, 260))]
    kv = _filled(heads, FP32, runs)
    data = _batch(runs)
    for horizons in torch.full((10,), 259), torch.arange(249, 259):  # a block; a row behind
        _attend_and_compare(kernels, heads, kv, torch.cat([data, horizons.int()[None]]))


def _best(kernels: Kernels, width: int) -> None:
    """Check the argmax on ties, signed zeros and a row that is all -inf."""
    scores = -1 - torch.rand(6, width)
    ids = torch.arange(width) * 2 + 1000
    scores[0, [width - 1, 21, width // 2]] = -0.5
    scores[1, -2:] = 3
    scores[2, 5:7] = torch.tensor([-0.0, 0.0])
    scores[3] = -torch.inf
    scores[4] = torch.randn(width)
    _expect_same(kernels.best(scores, ids), _reference(kernels).best(scores, ids), "from torch's")


def _gumbel(kernels: Kernels, width: int) -> None:
    noise = partial(kernels.gumbel, [2**64 - 12345, 7])
    on_cpu = TorchKernels(torch.device("cpu"), FP32)
    exact = on_cpu.gumbel([2**64 - 12345, 7], torch.arange(width, device="cpu"))
    whole = noise(torch.arange(width))
    chosen = torch.randint(width, (2, 64))
    _expect_close(whole, exact.to(kernels.device), 1e-9, 2e-7)
    _expect_same(noise(chosen), whole.gather(1, chosen), "among other ids")
