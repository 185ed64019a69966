"""The CPU backends on quantized weights and an FP8 cache, against fp64 arithmetic."""

import pytest
import torch
import torch.nn.functional as F

from dist_specdec.config.caches import PAGE
from dist_specdec.config.shapes import AttentionShape, Rope
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Heads, PagedKv
from dist_specdec.kernels.native.packing import Format, Packer
from dist_specdec.kernels.quantized import Quantized
from tests.builders import local
from tests.kernels.test_kernels import DTYPES, NATIVE, make, packed_by
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

BACKENDS = [*NATIVE, "torch"]
FLOAT8 = torch.float8_e4m3fn
# outputs, inputs, group, the scales' type, and whether there are zeros
LAYOUTS = [
    (70, 202, 32, torch.bfloat16, True),
    (130, 1100, 1100, torch.float32, False),
    (64, 480, 192, torch.float16, True),
    (1, 2, 2, torch.bfloat16, False),
]


def quantized(kind, outputs, inputs, group, scale_type, has_zeros):
    """A matrix with every code there is, and its values in fp64."""
    if kind == "int4":
        values = torch.randint(16, (outputs, inputs))
        codes, middle = (values[:, ::2] + 16 * values[:, 1::2]).to(torch.uint8), 8
    else:
        codes, middle = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), 0
        if kind == "float8":
            codes = codes.masked_fill(codes & 127 == 127, 0).view(FLOAT8)  # all but the NaNs
        values = codes
    values, columns = values.double(), torch.arange(inputs) // group
    size = outputs, -(-inputs // group)
    scales = ((torch.rand(size) + 0.5) / values.std() / inputs**0.5).to(scale_type)
    zeros = (middle + torch.randn(size)).to(scale_type) if has_zeros else None
    exact = (values - (zeros[:, columns] if has_zeros else middle)) * scales[:, columns]
    return Quantized(codes, scales, zeros, group), exact


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["int4", "int8", "float8"])
def test_a_product_is_right_and_the_same_among_any_rows(backend, dtype, kind):
    kernels = make(backend, dtype)
    tolerance = 0.05 if (backend, dtype) == ("torch", torch.bfloat16) else 4e-5
    for layout in LAYOUTS:
        weight, exact = quantized(kind, *layout)
        packed, x = kernels.pack(weight, quantize=True), torch.randn(40, layout[1]) + 0.5
        whole = kernels.linear(x, packed)
        wanted = x.to(dtype).double() @ exact.T
        torch.testing.assert_close(whole.double(), wanted, atol=tolerance, rtol=0)
        for count in (1, 2, 3, 5, 6, 7, 13):
            assert torch.equal(kernels.linear(x[3 : 3 + count], packed), whole[3 : 3 + count])


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_inputs_of_any_size_keep_fifteen_bits_beside_the_largest_of_their_group(backend, kind):
    kernels = make(backend)
    weight, exact = quantized(kind, 70, 256, 32, torch.float32, False)
    x = torch.randn(8, 256) * torch.logspace(-25, 25, 8)[:, None]
    x[:, 5::64] *= 1000  # outliers, as real activations have
    x[:, 32:64] = 0
    x = x.bfloat16().double()
    largest = x.abs().view(8, -1, 32).amax(2).repeat_interleave(32, 1)
    error = kernels.linear(x.float(), kernels.pack(weight)) - x @ exact.T
    assert (error.abs() <= 2**-15 * largest @ exact.abs().T).all()


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_codes_and_inputs_do_not_overflow(backend, code):
    kernels = make(backend)
    weight = Quantized(torch.full((3, 512), code, dtype=torch.int8), torch.ones(3, 1), None, 512)
    x = torch.tensor([[255.0], [-255.0]]).repeat(1, 512)
    assert torch.equal(kernels.linear(x, kernels.pack(weight)), 512 * code * x[:, :3])


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(backend, kind):
    kernels, x = make(backend), torch.randn(3, 64)
    x[0, 7], x[2, 40] = torch.nan, -torch.inf
    weight, _ = quantized(kind, 9, 64, 32, torch.float32, False)
    finite = kernels.linear(x, kernels.pack(weight)).isfinite()
    assert finite.sum(1).tolist() == [0, 9, 0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["int4", "int8", "float8"])
def test_a_table_gives_its_own_rows_and_zeros_for_the_rest(backend, dtype, kind):
    kernels = make(backend, dtype)
    for layout in LAYOUTS:
        weight, exact = quantized(kind, *layout)
        torch.testing.assert_close(weight.expand(), exact.float())
        tokens = torch.arange(9, 11 + len(weight), dtype=torch.int32)
        found = kernels.embed(tokens, kernels.pack_table(weight), 10, 2.0)
        assert torch.equal(found, F.pad(2 * weight.expand().to(dtype).float(), (0, 0, 1, 1)))


@pytest.mark.parametrize("backend", NATIVE)
def test_a_tied_table_is_read_from_the_twelve_bit_head(backend):
    kernels = make(backend)
    weight = torch.randn(150, 200).bfloat16()
    weight[torch.rand(150, 200) < 0.005] = 1e-20
    head = packed_by(Packer.twelve_bits, backend, weight)
    table = kernels.pack_table(weight, head)
    assert table.format == Format.BFLOAT12 and table is head.matrix
    assert torch.equal(kernels.embed(torch.arange(150).int(), table, 0, 1.0), weight.float())


def attention(kernels, qkv, dim, sizes):
    """One KV head under two query heads, with no rotation. Returns the outputs and the pool."""
    shape = AttentionShape(2, 1, dim, Rope(()), dim**-0.5)
    heads, pages = Heads(shape, range(2), range(1), None, None, 1e-6), len(qkv) // PAGE
    still = torch.cat([torch.ones(len(qkv), dim // 2), torch.zeros(len(qkv), dim // 2)], 1)
    pool = torch.full((pages, 1, 2, PAGE * dim), torch.nan).to(FLOAT8)
    kv, outputs = PagedKv(pool, torch.arange(pages).int()[None]), []
    for rows in torch.arange(len(qkv)).split(sizes):
        batch = Batch(torch.stack([rows, rows, 0 * rows]).int())
        queries = kernels.store_kv(qkv[rows], still[rows], heads, kv, batch)
        outputs.append(kernels.attend(queries, heads, kv, batch))
    return torch.cat(outputs), pool


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_fp8_cache_holds_the_bytes_of_torchs_conversion(backend):
    """Every finite bf16, which takes in every tie, and the fp32 values on either side of each."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32).nan_to_num(0).view(-1, 512)
    _, pool = attention(make(backend), F.pad(values, (3 * 512, 0)), 512, len(values))
    wanted = values.clamp(-448, 448).to(FLOAT8).view(torch.uint8)
    assert torch.equal(pool.view(torch.uint8)[:, 0, 1].reshape(-1, 512), wanted)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dim", [16, 80])
def test_attention_over_an_fp8_cache_is_right_however_rows_are_split(backend, dim):
    kernels, qkv = make(backend), torch.randn(304, 4 * dim)
    q, stored = qkv.view(304, 4, dim).transpose(0, 1).chunk(2)
    k, v = stored.to(FLOAT8).double().chunk(2)
    exact = F.scaled_dot_product_attention(q.double(), k, v, is_causal=True, enable_gqa=True)
    whole, _ = attention(kernels, qkv, dim, 304)
    torch.testing.assert_close(whole.double(), exact.transpose(0, 1).flatten(1), atol=2e-5, rtol=0)
    assert torch.equal(attention(kernels, qkv, dim, [1, 250, 3, 2, 1, 47])[0], whole)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_an_fp8_cache_stays_near_bf16_and_speculation_changes_nothing(kernels):
    prompts, runs = [case["prompt_ids"] for case in expected_cases(GEMMA_HEAD)], []
    for cache, draft in (("auto", None), ("float8", None), ("float8", GEMMA_HEAD)):
        options = {"kv_cache_dtype": cache, "draft": draft, "chain": 3, "kernels": kernels}
        with local(GEMMA, dtype="bfloat16", **options) as engine:
            runs.append(engine.generate_many(prompts, max_tokens=8, logprobs=1024))
    wide, narrow, drafted = runs
    assert [each.token_ids for each in drafted] == [each.token_ids for each in narrow]
    assert [each.logprobs for each in drafted] == [each.logprobs for each in narrow]
    for ours, theirs in zip(narrow, wide, strict=True):
        p, q = (torch.tensor([r.logprobs[0].top[i] for i in range(1024)]) for r in (theirs, ours))
        assert 0 < (p.exp() * (p - q)).sum() < 0.05  # KL divergence, in nats
