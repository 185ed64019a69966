"""The native kernels for experts, against arithmetic written out here and the torch reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from dist_specdec.config.shapes import ExpertsShape
from dist_specdec.config.summation import PartialSums, Sum
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import STEP, TICKETS, RouterWeights, Routing
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.torch_experts import TorchExperts
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.shared_memory import SLOT_FLOATS
from tests.kernels.test_kernels import NATIVE, make
from tests.kernels.test_quantized_weights import quantized
from tests.parallel.test_all_reduce import WAYS

EXPERTS, CHOSEN, WIDTH = 5, 3, 148  # the width ends within a panel, a chunk and a vector
EDGES = 0, 32, 96, 160, 176  # of the leaves of an expert's features
FEATURES = EDGES[-1]
LEAVES = PartialSums(tuple(Sum(range(*ends)) for ends in pairwise(EDGES)), grain=16)
SHAPES = {
    "softmax": ExpertsShape(37, 8, 0, scoring="softmax", biased=False),
    "unnormalised": ExpertsShape(6, 6, 0, scoring="softmax", renormalise=False, scale=1.5),
    "groups": ExpertsShape(24, 5, 0, groups=4, chosen_groups=2, scale=2.5),
}
# The engine's dtype, the kind of codes if any, and whether plain matrices may be stored lossily.
STORAGES = {
    "fp32": (torch.float32, None, False),
    "bf16": (torch.bfloat16, None, False),
    "a drafter's": (torch.bfloat16, None, True),
    "int4": (torch.bfloat16, "int4", False),
    "int8": (torch.bfloat16, "int8", False),
    "float8": (torch.bfloat16, "float8", False),
    "int4 in fp32": (torch.float32, "int4", False),
}


def router_of(shape):
    bias = torch.randn(shape.count) / 8 if shape.biased else None
    matrix = torch.randn(shape.count, WIDTH) / WIDTH**0.5
    return RouterWeights(shape, matrix, bias, torch.rand(shape.count) + 0.5)


def matrices(storage, outputs, inputs):
    """One for each expert. Plain ones differ in how well they compress, and so in size."""
    dtype, kind, _ = STORAGES[storage]
    if kind:
        scales = {"int4": torch.bfloat16, "int8": torch.float16, "float8": torch.float32}[kind]
        layout = outputs, inputs, 32, scales, kind != "float8"
        return [quantized(kind, *layout)[0] for _ in range(EXPERTS)]
    plain = (torch.randn(EXPERTS, outputs, inputs) / inputs**0.5).to(dtype)
    plain[1, ::7, ::31] = 0
    plain[2, :, ::2] = 0
    return list(plain)


def values(matrix):
    return (matrix.expand() if isinstance(matrix, Quantized) else matrix).double()


def random_routing(rows):
    """Expert 0 is in every row, and the last in few."""
    merits = torch.rand(rows, EXPERTS) + torch.tensor([9, 0, 0, 0, -0.5])
    return Routing(merits.topk(CHOSEN).indices.int(), torch.rand(rows, CHOSEN))


def batch_of(rows):
    return Batch.of_runs([(0, 0, [0] * rows)], torch.device("cpu"))


class Layer:
    """Experts with a squared ReLU. Expert e is in `slots[e]`, or elsewhere if that is None."""

    def __init__(self, kernels, storage, weights=None, slots=range(EXPERTS), room=EXPERTS):
        self.kernels, self.room = kernels, room
        self.weights = weights or (
            matrices(storage, FEATURES, WIDTH),
            matrices(storage, WIDTH, FEATURES),
        )
        self.stacks = [
            kernels.experts.stack(room, each[0], STORAGES[storage][2], leaves)
            for each, leaves in zip(self.weights, (None, LEAVES), strict=True)
        ]
        self.shares = torch.zeros(EXPERTS, 3, dtype=torch.int32)
        self.loads = torch.zeros(EXPERTS, dtype=torch.int32)
        for expert, slot in enumerate(slots):
            if slot is not None:
                self.shares[expert] = torch.tensor([slot, 0, TICKETS])
                for stack, each in zip(self.stacks, self.weights, strict=True):
                    stack.put(slot, each[expert])

    def sums(self, x, routing, batch=None):
        experts, (up, down) = self.kernels.experts, self.stacks
        batch = batch or batch_of(len(x))
        pairs = experts.dispatch(routing, batch, self.shares, self.room, self.loads, padding_slot=1)
        sums = experts.zero_sums(*x.shape)
        down.accumulate(sums, self.kernels.relu(up.multiply(x, pairs), squared=True), pairs)
        return sums


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_routing_matches_the_reference_and_is_the_same_among_any_rows(backend, shape):
    kernels = make(backend)
    router, x = router_of(shape), torch.randn(70, WIDTH)
    found, wanted = kernels.experts.route(x, router), TorchExperts(kernels).route(x, router)
    assert torch.equal(found.experts, wanted.experts)
    torch.testing.assert_close(found.weights, wanted.weights, atol=0, rtol=5e-6)
    alone = kernels.experts.route(x[9:10], router)
    assert all(torch.equal(part, whole[9:10]) for part, whole in zip(alone, found, strict=True))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_ties_go_to_the_lowest_expert_and_any_row_gets_distinct_ones(shape):
    kernels, x = make("native"), torch.zeros(4, WIDTH)
    x[1:, 3] = torch.tensor([torch.nan, torch.inf, 1e30])
    chosen = kernels.experts.route(x, router_of(replace(shape, biased=False))).experts.tolist()
    assert chosen[0] == list(range(shape.chosen))
    assert all(len(set(row) & set(range(shape.count))) == shape.chosen for row in chosen)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("storage", STORAGES)
def test_grouped_products_are_right_and_have_the_bits_of_dense_ones(backend, storage):
    dtype, _, lossy = STORAGES[storage]
    kernels = make(backend, dtype)
    layer, x, routing = Layer(kernels, storage), torch.randn(200, WIDTH), random_routing(200)
    found = layer.sums(x, routing)
    assert torch.equal(layer.loads, routing.experts.flatten().bincount().int())

    plain, dense = torch.zeros_like(found), torch.zeros_like(found)
    for expert, (up, down) in enumerate(zip(*layer.weights, strict=True)):
        weights = (routing.weights * (routing.experts == expert)).sum(1, keepdim=True)
        plain += weights * ((x.double() @ values(up).T).relu() ** 2 @ values(down).T)
        features = kernels.linear(x, kernels.pack(up, lossy)).relu() ** 2
        by_leaf = kernels.partial_sums(features, kernels.pack(down, lossy, LEAVES))
        dense += ((weights * by_leaf).double() / STEP).round().sum(0) * STEP
    assert torch.equal(found, dense)
    tolerance = 0.05 if lossy else 0.01 if dtype == torch.bfloat16 else 1e-6
    assert (found - plain).norm() < tolerance * plain.norm()


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("storage", ["bf16", "int4"])
def test_a_rows_bits_depend_on_no_batch_mate_thread_count_slot_or_rank(
    backend, storage, monkeypatch
):
    layer = Layer(make(backend), storage)
    x, routing = torch.randn(120, WIDTH), random_routing(120)
    whole = layer.sums(x, routing)
    for rows in slice(7, 8), slice(3, 10):
        assert torch.equal(layer.sums(x[rows], Routing(*(t[rows] for t in routing))), whole[rows])
    assert layer.sums(x[:0], Routing(*(t[:0] for t in routing))).shape == (0, WIDTH)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("dist_specdec.kernels.native.calls._PART_BYTES", 1)
    first = Layer(make(backend), storage, layer.weights, (6, None, 0, None, 3), room=8)
    second = Layer(make(backend), storage, layer.weights, (2, 1, None, 0, None))
    first.shares[0, 2] = second.shares[0, 1] = TICKETS // 4  # they divide expert 0's rows
    assert torch.equal(first.sums(x, routing) + second.sums(x, routing), whole)
    assert torch.equal(first.loads + second.loads, routing.experts.flatten().bincount().int())
    assert first.loads[0] == pytest.approx(len(x) / 4, abs=2)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("storage", ["bf16", "a drafter's", "int4", "float8"])
def test_a_recorded_pass_follows_its_routing_its_shares_and_adopted_slots(backend, storage):
    kernels = make(backend)
    owner, router = Layer(kernels, storage), router_of(ExpertsShape(EXPERTS, CHOSEN, 0))
    spare = Layer(kernels, storage, owner.weights, slots=(), room=2)
    x, batch = torch.empty(6, WIDTH), batch_of(6)

    def run(layer):
        sums = layer.sums(x, kernels.experts.route(x, router), batch)
        return (kernels.experts.total(sums, Group()),)

    replay = kernels.recorder(Group())(lambda: run(spare))
    x.normal_()
    assert not replay()[0].any()  # its slots are empty
    for expert in 0, 2, 1, 3:
        for source, target in zip(owner.stacks, spare.stacks, strict=True):
            words = source.export(expert)
            target.adopt(1, words)
            assert torch.equal(target.export(1), words)
            words.zero_()
        for layer, slot in (owner, expert), (spare, 1):
            layer.shares.zero_()[expert] = torch.tensor([slot, 0, TICKETS])
        x.normal_()
        (wanted,) = run(owner)
        assert wanted.any() and torch.equal(replay()[0], wanted)
    assert torch.equal(spare.loads, owner.loads)


def test_a_slot_that_is_adopted_again_takes_no_more_of_the_arena(monkeypatch):
    stack, _ = Layer(make("native"), "bf16").stacks
    small, large = sorted((stack.export(0), stack.export(2)), key=len)
    stack.adopt(4, large)
    monkeypatch.delattr("dist_specdec.kernels.native.packing.Packer.allocate")
    for words in small, large:
        stack.adopt(4, words)
        assert torch.equal(stack.export(4), words)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("storage", ["bf16", "int4"])
def test_a_row_of_nans_changes_no_bit_of_the_rows_that_share_its_experts(backend, storage):
    layer, x, routing = Layer(make(backend), storage), torch.randn(9, WIDTH), random_routing(9)
    wanted = layer.sums(x, routing)
    x[4] = torch.nan
    found, others = layer.sums(x, routing), torch.arange(9) != 4
    assert found[4].isnan().all() and torch.equal(found[others], wanted[others])


def test_a_nan_or_an_infinity_in_a_term_stays_one():
    layer, routing = Layer(make("native"), "bf16"), random_routing(3)
    routing.weights[:2, 0] = torch.tensor([torch.nan, torch.inf])
    finite = layer.sums(torch.randn(3, WIDTH), routing).isfinite()
    assert not finite[:2].any() and finite[2].all()


@pytest.mark.parametrize(("connect", "backends"), WAYS.values(), ids=WAYS)
def test_every_rank_gets_the_exact_total_however_many_turns_it_takes(connect, backends):
    steps = torch.randint(-(2**40), 2**40, (3, 2, SLOT_FLOATS // 2 + 5))

    def total(kernels, group):
        return kernels.experts.total(steps[group.rank].double() * STEP, group)

    kernels = [make(backends[rank % len(backends)]) for rank in range(len(steps))]
    with ThreadPoolExecutor(len(steps)) as pool:
        for found in pool.map(total, kernels, connect(len(steps))):
            assert torch.equal(found, (steps.sum(0).double() * STEP).float())
