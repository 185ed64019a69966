"""Checks of the kernels for mixtures of experts, and the shapes at which they run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dist_specdec.config.shapes import ExpertsShape
from dist_specdec.config.sharding import INPUTS, by_feature_run, expert_ranks
from dist_specdec.config.summation import separate_leaves
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import (
    STEP,
    TICKET_STRIDE,
    TICKETS,
    RouterWeights,
    Routing,
    Stack,
)
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.tools.gpu_check.kernels.cases import Case, triton_case
from dist_specdec.tools.gpu_check.kernels.comparison import (
    BF16,
    FP32,
    expect_close,
    expect_same,
    reference,
)
from dist_specdec.tools.gpu_check.kernels.matrices import (
    FORMATS,
    exact_product,
    random_matrix,
    sum_error,
)

# Published mixtures, each with the width of its rows.
MIXTURES = {
    "Gemma 4 26B-A4B": (ExpertsShape(128, 8, 704, scoring="softmax", biased=False), 2816),
    "Qwen3-235B": (ExpertsShape(128, 8, 1536, scoring="softmax", biased=False), 4096),
    "DeepSeek-V3": (ExpertsShape(256, 8, 2048, groups=8, chosen_groups=4, scale=2.5), 7168),
}
_HELD = 3  # experts that have matrices, as if the rest were other ranks'
_PADDING_SLOT = 1
_PADDING_ROWS = slice(3, None, 4)
_REPEATS = 200  # of each full-size pass
_ROUTER_ERROR = 1e-4  # of a weight, relative: fp32's, in a logit's sum and its exponential


def cases(device: torch.device, full: bool) -> Iterator[Case]:
    """Named checks that raise AssertionError. `full` adds published shapes, for a GPU."""
    case = partial(triton_case, device)
    softmax = ExpertsShape(6, 3, 80, scoring="softmax", biased=False)
    grouped = ExpertsShape(15, 4, 80, groups=5, chosen_groups=2, renormalise=False, scale=2.5)
    yield case("route by softmax", routing, BF16, softmax, 1100, (4, 1))
    yield case("route by groups", routing, BF16, grouped, 40, (6, 1))
    yield case("experts plain", products, BF16, "plain", softmax, 70, (40, 1, 20))
    yield case("experts int4 g16 zeros", products, BF16, "int4 g16 zeros", softmax, 32, (2,))
    yield case("experts fp8 row", products, FP32, "fp8 row", softmax, 32, (2,))
    yield case("experts in many blocks", products, FP32, "plain", softmax, 16, (400,))
    yield case("experts that move", moving, BF16, "int4 g16 zeros", softmax, 32, 4, 4)
    if not full:
        return

    for name, (shape, width) in MIXTURES.items():
        yield case(f"route, {name}", routing, BF16, shape, width, (2048, 1, 17, 300))
        # The last two leave an expert's mean share at 16 and at 32 pairs.
        rows = 2048, 1, 17, 2 * shape.count, 4 * shape.count
        kinds = ["plain", *FORMATS] if name == "Qwen3-235B" else ["plain", "int4 g32", "fp8 g128"]
        for kind in kinds:
            details = kind, shape, width, rows, _REPEATS
            yield case(f"experts {kind}, {name}", products, BF16, *details)
    shape, width = MIXTURES["Gemma 4 26B-A4B"]
    yield case("experts plain, Gemma 4 26B-A4B", products, FP32, "plain", shape, width, (300, 1))
    shape, width = MIXTURES["DeepSeek-V3"]
    # So many slots that the last lies past 2^31 bytes.
    yield case("experts that move, DeepSeek-V3", moving, BF16, "plain", shape, width, 40, 40)


def routing(kernels: Kernels, shape: ExpertsShape, width: int, rows: Sequence[int]) -> None:
    """Check the routing of the first of `rows`, and that each other count gives the same bits."""
    router = RouterWeights(
        shape,
        matrix=torch.randn(shape.count, width) * width**-0.5,
        bias=torch.randn(shape.count) / 4 if shape.biased else None,
        scales=None if shape.biased else torch.rand(shape.count) + 0.5,
    )
    x = torch.randn(rows[0], width)
    x[0] = 0  # without a bias, all experts tie
    found, exact = kernels.experts.route(x, router), reference(kernels).experts.route(x, router)
    # Two experts of about one row in 10,000 are so close that fp32's rounding orders them.
    agree = (found.experts == exact.experts).all(1)
    if not agree[0] or (~agree).sum() > len(x) // 200:
        raise AssertionError(f"{int((~agree).sum())} of {len(x)} rows chose other experts")
    expect_close(found.weights[agree], exact.weights[agree], 0, _ROUTER_ERROR)
    for count in rows[1:]:
        for part, whole in zip(kernels.experts.route(x[-count:], router), found, strict=True):
            expect_same(part, whole[-count:], f"among {count} rows")
    broken = torch.tensor([[torch.nan], [torch.inf]]).repeat(1, width)
    for experts in kernels.experts.route(broken, router).experts.tolist():
        if len(set(experts) & set(range(shape.count))) != shape.chosen:
            raise AssertionError(f"a row that is not finite chose {experts}")


class _Mixture:
    """Random rows, some of them padding, their routing, and the first `_HELD` experts."""

    def __init__(
        self, kernels: Kernels, kind: str, shape: ExpertsShape, width: int, rows: int
    ) -> None:
        self._kernels = kernels
        self.shape = shape
        features, dtype = shape.intermediate, kernels.dtype
        self.inward = [random_matrix(kind, (2 * features, width), dtype) for _ in range(_HELD)]
        self.down = [random_matrix(kind, (width, features), dtype) for _ in range(_HELD)]
        self.split = by_feature_run(features, expert_ranks(features), INPUTS)
        self.x = torch.randn(rows, width)
        merits = torch.rand(rows, shape.count)
        merits[:, 0] += 1  # every row chooses the first, which so fills several blocks
        merits[:, 1] += 0.5
        experts = merits.topk(shape.chosen).indices.int()
        self.routing = Routing(experts, torch.rand(experts.shape))
        self.batch = Batch.of_runs([(0, 0, [0] * rows)], kernels.device)
        self.batch.slots[_PADDING_ROWS] = _PADDING_SLOT
        self.is_real = self.batch.slots != _PADDING_SLOT
        self.loads = torch.zeros(shape.count, dtype=torch.int32)

    def stacks(self, slots: int, places: dict[int, int], rank: int, size: int) -> list[Stack]:
        """The inward and the down stack of one of `size` ranks. `places` has experts' slots."""
        features = self.shape.intermediate
        [held] = self.split.spans(features, rank, size)
        both = torch.tensor([*held, *(features + each for each in held)])
        inward = [matrix[both] for matrix in self.inward]
        down = [_inputs(matrix, held) for matrix in self.down]
        leaves = separate_leaves(self.split, features, rank, size)
        stacks = []
        for matrices, sums in (inward, None), (down, leaves):
            stacks.append(self._kernels.experts.stack(slots, matrices[0], False, sums))
            for expert, slot in places.items():
                stacks[-1].put(slot, matrices[expert])
        return stacks

    def shares(self, places: dict[int, int]) -> Tensor:
        """The table by which a rank serves all rows of these experts, from these slots."""
        table = torch.zeros(self.shape.count, 3, dtype=torch.int32)
        for expert, slot in places.items():
            table[expert] = torch.tensor([slot, 0, TICKETS])
        return table

    def run(
        self, stacks: list[Stack], shares: Tensor, slots: int, last: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The inward products, the features and the sums: of all rows, or the `last` so many."""
        kernels, rows = self._kernels, slice(-last, None)
        chosen = Routing(*(each[rows] for each in self.routing))
        batch = Batch(self.batch.data[:, rows])
        pairs = kernels.experts.dispatch(chosen, batch, shares, slots, self.loads, _PADDING_SLOT)
        product = stacks[0].multiply(self.x[rows], pairs)
        features = kernels.sum_and_gate(product, "silu")
        sums = kernels.experts.zero_sums(*self.x[rows].shape)
        stacks[1].accumulate(sums, features, pairs)
        return kernels.summed(product), features, sums


def _inputs(matrix: Tensor | Quantized, held: range) -> Tensor | Quantized:
    """Some of a matrix's inputs. They start at a group, unless the matrix has only one."""
    if isinstance(matrix, Tensor):
        return matrix[:, held.start : held.stop]
    per_byte = 1 + matrix.nibbles
    codes = matrix.codes[:, held.start // per_byte : held.stop // per_byte]
    groups = slice(held.start // matrix.group, -(-held.stop // matrix.group))
    zeros = None if matrix.zeros is None else matrix.zeros[:, groups]
    return replace(matrix, codes=codes, scales=matrix.scales[:, groups], zeros=zeros)


def products(
    kernels: Kernels,
    kind: str,
    shape: ExpertsShape,
    width: int,
    rows: Sequence[int],
    repeats: int = 0,
) -> None:
    """Check both products at the first of `rows`, and that each other count gives the same bits.

    Each count is run `repeats` more times, so that a race would show.
    """
    mixture, dtype = _Mixture(kernels, kind, shape, width, rows[0]), kernels.dtype
    places, slots = {0: 2, 1: 0, 2: 3}, 4  # one slot stays empty
    stacks, shares = mixture.stacks(slots, places, 0, 1), mixture.shares(places)
    inward, features, sums = mixture.run(stacks, shares, slots)
    weights = mixture.routing.weights.flatten()
    exact, loads = torch.zeros_like(sums), torch.zeros_like(mixture.loads)
    for expert in places:
        is_computed = (mixture.routing.experts == expert) & mixture.is_real[:, None]
        [pairs] = is_computed.flatten().nonzero(as_tuple=True)
        own = pairs // shape.chosen
        wanted = exact_product(mixture.x[own], mixture.inward[expert], dtype)
        expect_close(inward[pairs], wanted, sum_error(width))
        result = exact_product(features[pairs], mixture.down[expert], dtype)
        exact[own] += weights[pairs, None] * result
        loads[expert] = len(pairs)
    expect_close(sums, exact, _HELD * sum_error(shape.intermediate))
    expect_same(sums, (sums / STEP).round() * STEP, "from multiples of the fixed point's step")
    expect_same(mixture.loads, loads, "among the experts' loads")
    expect_same(kernels.experts.total(sums.clone(), Group()), sums.float(), "in the total")
    for count in rows:
        runs = repeats + (count < len(sums))
        spoiled = torch.zeros((), dtype=torch.int64)  # on the device, so that runs follow closely
        for _ in range(runs):
            spoiled += (mixture.run(stacks, shares, slots, count)[-1] != sums[-count:]).any()
        if spoiled:
            raise AssertionError(f"{int(spoiled)} of {runs} runs of {count} rows differ")


def moving(
    kernels: Kernels, kind: str, shape: ExpertsShape, width: int, rows: int, slots: int
) -> None:
    """Ranks' slices, and copies that a captured pass finds in spare slots, give the same sums."""
    mixture = _Mixture(kernels, kind, shape, width, rows)
    places = {expert: expert for expert in range(_HELD)}
    home, shares = mixture.stacks(_HELD, places, 0, 1), mixture.shares(places)
    whole = mixture.run(home, shares, _HELD)[-1]
    slices = (mixture.stacks(_HELD, places, rank, 2) for rank in range(2))
    halves = [mixture.run(stacks, shares, _HELD)[-1] for stacks in slices]
    expect_same(halves[0] + halves[1], whole, "between ranks' slices and whole experts")

    away, away_shares = mixture.stacks(slots, {}, 0, 1), mixture.shares({})

    def program() -> tuple[Tensor, ...]:
        return mixture.run(away, away_shares, slots)

    expect_same(program()[-1], torch.zeros_like(whole), "from zero on a rank without pairs")
    pool = GraphPool(kernels.device)
    replay = pool.capture(program)
    for source, copy in zip(home, away, strict=True):
        copy.adopt(slots - 1, source.export(0))
    shares[0, 2] = TICKETS // 2
    away_shares[0] = torch.tensor([slots - 1, TICKETS // 2, TICKETS])
    mixture.loads.zero_()
    moved = replay()[-1]
    served = mixture.is_real & (mixture.batch.positions * TICKET_STRIDE % TICKETS >= TICKETS // 2)
    expect_same(mixture.loads[0], served.sum().int(), "in the copy's load")
    expect_same(mixture.run(home, shares, _HELD)[-1] + moved, whole, "once an expert has a copy")
    pool.release()
