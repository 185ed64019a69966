"""Each backend against fp64 arithmetic written out here, and against itself for row invariance."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dist_specdec.config.caches import PAGE
from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.config.summation import PartialSums, Sum
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv
from dist_specdec.kernels.native.backend import NativeKernels, Product
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.native.packing import Format, Packer
from dist_specdec.kernels.native.summation import product_order
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.kernels import matrices
from tests.support import ROOT, native_library

NATIVE = ["native", "haswell"]  # this machine's vectors, and AVX2
BACKENDS = [*NATIVE, "torch", "torch without oneDNN"]
DTYPES = [torch.float32, torch.bfloat16]


def make(backend, dtype=torch.bfloat16):
    torch.manual_seed(0)
    if backend in NATIVE:
        return NativeKernels(dtype, native_library(backend))
    kernels = TorchKernels(torch.device("cpu"), dtype)
    kernels._onednn &= backend == "torch"
    return kernels


def packed_by(method, backend, weight):
    """A matrix in a format of `Packer`'s, whether or not this machine would choose that one."""
    matrix = method(Packer(Caller(native_library(backend))), weight)
    return Product(matrix, product_order(None, weight.shape[1]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [(1, 1), (100, 77), (67, 202), (192, 1100)])
def test_a_product_is_right_and_the_same_among_any_rows(backend, dtype, size):
    kernels = make(backend, dtype)
    weight, x = (torch.randn(size) / size[1] ** 0.5).to(dtype), torch.randn(300, size[1])
    packed = kernels.pack(weight)
    whole = kernels.linear(x, packed)
    exact = x.to(dtype).double() @ weight.double().T
    rounds_output = dtype == torch.bfloat16 and backend not in NATIVE
    torch.testing.assert_close(whole.double(), exact, atol=2e-5, rtol=2**-8 * rounds_output)
    for count in (1, 2, 5, 6, 7, 12, 13, 33):
        assert torch.equal(kernels.linear(x[3 : 3 + count], packed), whole[3 : 3 + count])


def test_a_torch_product_is_the_same_among_any_rows_where_mkl_has_only_avx2():
    """MKL reads that variable once, and only on Intel's processors."""
    program = (
        "from tests.kernels.test_kernels import *\n"
        "test_a_product_is_right_and_the_same_among_any_rows('torch', torch.float32, (67, 202))"
    )
    env = os.environ | {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    subprocess.run([sys.executable, "-c", program], env=env, cwd=ROOT, check=True)


@pytest.mark.parametrize("backend", NATIVE)
def test_a_large_output_is_reused_only_once_no_view_of_it_is_left(backend):
    kernels, x = make(backend), torch.randn(64, 8192)
    replay = kernels.replayable(lambda x, data: (kernels.add(x, x),), Group())
    replay(x, torch.zeros(3, 64))
    held = kernels.add(x, x)[1:]
    kernels.add(-x, -x)
    replay(-x, torch.zeros(3, 64))
    assert torch.equal(held, 2 * x[1:])
    address = held.untyped_storage().data_ptr()
    del held
    assert kernels.add(x, x).data_ptr() == address


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("rows", [1, 5, 6, 7, 200])
def test_twelve_bit_storage_gives_back_every_bit(backend, rows):
    kernels = make(backend)
    weight = (torch.randn(150, 200) * 0.02).bfloat16()
    weight[0, :4] = torch.tensor([0, 1e-30, -3e-12, 1e-9])  # several patches in one step
    weight[64, 199] = weight[149, 0] = 0
    weight[70, 100] = 1e4  # leaves most of its row below the floor
    weight[71] = 0
    packed = packed_by(Packer.twelve_bits, backend, weight)
    assert packed.matrix.format == Format.BFLOAT12 and packed.matrix.nbytes < 0.8 * 192 * 200 * 2
    columns = [kernels.linear(part, packed) for part in torch.eye(200).split(rows)]
    assert torch.equal(torch.cat(columns).T, weight.float())


@pytest.mark.parametrize("backend", NATIVE)
def test_a_pruned_matrix_stays_in_sixteen_bits(backend):
    weight = torch.randn(64, 64).bfloat16() * (torch.rand(64, 64) > 0.5)
    assert packed_by(Packer.twelve_bits, backend, weight).matrix.format == Format.BFLOAT16


def test_twelve_bits_are_the_usual_choice_and_give_the_sums_of_sixteen():
    kernels = make("haswell")
    weight, x = torch.randn(70, 400).bfloat16(), torch.randn(150, 400)
    weight[torch.rand(70, 400) < 0.005] = 1e-6  # patches, in leaves that start inside a chunk
    sums = PartialSums((Sum(range(48)) + Sum(range(48, 208)) + Sum(range(208, 400)),), 16)
    twelve = kernels.pack(weight, sums=sums)
    sixteen = twelve._replace(matrix=packed_by(Packer.plain, "haswell", weight).matrix)
    assert twelve.matrix.format == Format.BFLOAT12
    for rows in (1, 4, 6, 7, 13, 150):
        assert torch.equal(kernels.linear(x[:rows], twelve), kernels.linear(x[:rows], sixteen))


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("rows", [1, 12, 200])
def test_eight_bit_weights_keep_four_bits_of_mantissa(backend, rows):
    """Both the format that this machine's drafters get, and the one that AVX-512's do."""
    kernels = make(backend)
    weight = (torch.randn(150, 200) * torch.logspace(-3, 1, 150)[:, None]).bfloat16()
    chosen = kernels.pack(weight, quantize=True)
    float8 = packed_by(Packer.lossy, backend, weight)
    assert float8.matrix.format == Format.FLOAT8 and chosen.matrix.nbytes < 1.05 * 192 * 200
    weight = weight.float()
    bound = torch.maximum(weight.abs() / 32, weight.abs().amax(1, keepdim=True) / 247)
    for packed in chosen, float8:
        read = torch.cat([kernels.linear(part, packed) for part in torch.eye(200).split(rows)]).T
        assert ((read - weight).abs() <= bound).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tied", "width"), [(True, 36), (True, 37), (False, 36), (False, 37)])
def test_a_table_gives_its_own_rows_and_zeros_for_the_rest(backend, dtype, tied, width):
    kernels = make(backend, dtype)
    weight = torch.randn(70, width).to(dtype)
    table = kernels.pack_table(weight, kernels.pack(weight) if tied else None)
    found = kernels.embed(torch.tensor([9, 10, 79, 80], dtype=torch.int32), table, 10, 2.0)
    assert torch.equal(found, F.pad(2 * weight[[0, 69]].float(), (0, 0, 1, 1)))


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_rowwise_kernels_are_right_and_the_same_among_any_rows(backend):
    kernels, weight = make(backend), torch.rand(202)
    x = torch.randn(90, 202) * torch.logspace(-2, 2, 90)[:, None]
    wide = x.double()
    gate, up = wide.chunk(2, -1)
    cases = [
        (
            lambda x: kernels.rms_norm(x, weight, 1e-3),
            F.rms_norm(wide, [202], weight.double(), 1e-3),
        ),
        (lambda x: kernels.add(x, x, 0.7), wide * 1.4),
        (lambda x: kernels.add(x, weight), wide + weight),
        (lambda x: kernels.gated(x, "silu"), F.silu(gate) * up),
        (lambda x: kernels.gated(x, "gelu_tanh"), F.gelu(gate, approximate="tanh") * up),
        (lambda x: kernels.relu(x, False), F.relu(wide)),
        (lambda x: kernels.relu(x, True), F.relu(wide) ** 2),
        (lambda x: kernels.soft_cap(x, 30.0), 30 * torch.tanh(wide / 30)),
        (lambda x: kernels.concat([x, -x]), torch.cat([wide, -wide], 1)),
    ]
    for run, exact in cases:
        torch.testing.assert_close(run(x).double(), exact, atol=5e-6, rtol=5e-6)
        assert torch.equal(torch.cat([run(part) for part in x.split(1)]), run(x))


@pytest.mark.parametrize("backend", BACKENDS[:3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "window"), [(16, None), (80, 7), (64, 300), (512, None)])
def test_attention_is_right_and_the_same_however_rows_are_split(backend, dtype, dim, window):
    """Query heads 2 to 6 of 9, so both ends of this rank's share cut through a group of three."""
    kernels, length = make(backend, dtype), 540
    shape = AttentionShape(9, 3, dim, Rope(()), dim**-0.5, window)
    heads = Heads(shape, range(2, 7), range(3), None, None, 1e-6)
    qkv = torch.randn(length, 11 * dim).to(dtype).float()
    still = torch.cat([torch.ones(length, dim // 2), torch.zeros(length, dim // 2)], 1)

    def run(sizes):
        pool = torch.full((40, 3, 2, PAGE * dim), torch.nan, dtype=dtype)  # stale rows are poison
        kv, outputs = PagedKv(pool, torch.randperm(40).int()[None]), []
        for rows in torch.arange(length).split(sizes):
            batch = Batch(torch.stack([rows, rows, 0 * rows]).int())
            queries = kernels.store_kv(qkv[rows], still[rows], heads, kv, batch)
            outputs.append(kernels.attend(queries, heads, kv, batch))
        return torch.cat(outputs)

    q, k, v = qkv.double().view(length, 11, dim).transpose(0, 1).split([5, 3, 3])
    age = torch.arange(length)[:, None] - torch.arange(length)
    visible, read = (age >= 0) & (age < (window or length)), [0, 1, 1, 1, 2]
    exact = F.scaled_dot_product_attention(q, k[read], v[read], visible).transpose(0, 1).flatten(1)
    whole = run([length])
    torch.testing.assert_close(whole.double(), exact, atol=2e-5, rtol=0)
    assert torch.equal(run([1, 1, 250, 3, 2, 1, 5, 245, 1, 4, 27]), whole)


@pytest.mark.parametrize("backend", BACKENDS[:3])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("horizons", [[259] * 10, range(249, 259)], ids=["block", "behind"])
def test_queries_alone_attend_up_to_their_horizons(backend, window, horizons, monkeypatch):
    monkeypatch.setattr("dist_specdec.kernels.torch_backend._MAX_ENTRIES", 7 * 64)  # seven keys
    kernels, dim = make(backend, torch.float32), 32
    shape = AttentionShape(4, 2, dim, Rope(()), dim**-0.5, window)
    heads = Heads(shape, range(4), range(2), None, None, 1e-6)
    kv = PagedKv(torch.full((20, 2, 2, PAGE * dim), torch.nan), torch.randperm(20).int()[None])
    rows, entries, q = torch.arange(260), torch.randn(260, 4 * dim), torch.randn(10, 4 * dim)
    still = torch.cat([torch.ones(260, dim // 2), torch.zeros(260, dim // 2)], 1)
    stored = Batch(torch.stack([rows, rows, 0 * rows]).int())
    kernels.store_kv(entries, still, replace(heads, queries=range(0)), kv, stored)
    last = Batch(torch.tensor([[0] * 10, range(250, 260), [0] * 10, horizons]).int())
    queries = kernels.store_kv(q, still[:10], replace(heads, kv=range(0)), kv, last)

    k, v = entries.view(260, 4, dim).transpose(0, 1).chunk(2)
    visible = (rows <= last.horizons[:, None]) & (last.positions[:, None] - rows < (window or 260))
    exact = F.scaled_dot_product_attention(
        q.view(10, 4, dim).transpose(0, 1), k, v, visible, enable_gqa=True
    )
    found = kernels.attend(queries, heads, kv, last)
    torch.testing.assert_close(found, exact.transpose(0, 1).flatten(1), atol=2e-5, rtol=0)


def test_a_replayed_pass_equals_the_eager_one_and_keeps_earlier_results():
    kernels = make("native")
    packed, traced = kernels.pack(torch.randn(128, 64).bfloat16()), []

    def run(x, data):
        traced.append(len(x))
        return (kernels.add(x, kernels.gated(kernels.linear(x, packed), "silu")),)

    replay = kernels.replayable(run, Group())
    inputs = [(torch.randn(rows, 64), torch.zeros(3, rows)) for rows in (3, 2, 3, 3, 2)]
    replayed = [replay(*each)[0] for each in inputs]
    assert traced == [3, 2]
    assert all(torch.equal(y, run(*each)[0]) for y, each in zip(replayed, inputs, strict=True))


def test_gpu_checks_repeats_find_a_product_that_is_wrong_once():
    class Racing(TorchKernels):
        runs = 0

        def unsummed_linear(self, x, weight):
            self.runs += 1
            product = self.linear(x, weight)
            if self.runs == 170:
                product[0, 5] = product[0, 5].nextafter(torch.tensor(9.0))
            return product

    kernels = Racing(torch.device("cpu"), torch.float32)
    with pytest.raises(AssertionError, match="1 of 100 runs of 2 rows differ"):
        matrices.product(kernels, "plain", (8, 32), (5, 2), repeats=99)
