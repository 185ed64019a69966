"""What Triton's compiler makes of the launches that the backend issues at gemma4-31B's shapes.

Tensors are on the meta device, so a kernel that read a value on the host would fail here too.
"""

import re
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from dist_specdec.config.caches import PAGE
from dist_specdec.config.sharding import INPUTS, by_feature_run, head_share
from dist_specdec.config.summation import divide_sum
from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.blocks import Codebooks
from dist_specdec.kernels.interface import Heads, PagedKv
from dist_specdec.layers.residual import Residual
from dist_specdec.models.gemma4.model import Gemma4Layer
from dist_specdec.tools.gpu_check.degrees import RanksInTurn
from dist_specdec.tools.gpu_check.kernels.cases import GLOBAL, HIDDEN, MATRICES, SLIDING, VOCAB
from dist_specdec.tools.gpu_check.kernels.matrices import FORMATS, random_matrix
from tests.kernels import meta_layers
from tests.support import skip_unless

pytestmark = pytest.mark.slow

# The most that a program may have. sm_86 and sm_89 take sm_80's path, and allow 99 KiB, not 163.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
BF16_MMA = r"(\w*mma)\.\S*m\d+n\d+k16\S*\.f32\.bf16\.bf16"


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def chip(request):
    """Makes backends that compile each launch, specialised as a real launch would be."""
    skip_unless(find_spec("triton"), "Triton is not installed")
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from dist_specdec.kernels.triton.backend import TritonKernels

    target = GPUTarget("cuda", request.param, 32)
    compiler = make_backend(target)

    class Compiling(TritonKernels):
        arch = request.param

        def __init__(self, dtype=torch.bfloat16, exact=True, only=None):
            super().__init__(torch.device("meta"), dtype, exact)
            self.shared_bytes = SHARED_BYTES[self.arch]
            self._built = {}
            self._only = only  # the kernels to compile, if not all

        def _launch(self, kernel, grid, *arguments, **constants):
            assert min(grid) > 0 and max(grid[1:], default=1) < 2**16
            if self._only and kernel.__name__ not in self._only:
                return
            bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
            bound = bind(*arguments, **constants)
            if (key := (kernel.__name__, repr(bound[1:]))) not in self._built:
                options, *source = kernel._pack_args(compiler, constants, *bound)
                built = triton.compile(ASTSource(kernel, *source), target, vars(options))
                assert built.metadata.shared <= self.shared_bytes
                # Weights are expanded by way of subnormals.
                if kernel.__name__ in ("_multiply", "_embed"):
                    assert ".ftz" not in built.asm["ptx"]
                self._built[key] = built

        def built(self, name):
            return [built.asm for (kernel, _), built in self._built.items() if kernel == name]

    with torch.device("meta"), triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # only a profiler reads it
        yield Compiling


def streams_from_memory(asm):
    """Loads are asynchronous, and 16 bytes wide."""
    return re.search(r"cp\.async\.cg\.shared\.global.*0x10", asm["ptx"])


def waits_once_a_step(asm):
    """A step's wgmmas are issued together, and have finished before the loop goes on.

    Waiting for each is slow. Not waiting lets the next step overwrite the weights that they read.
    """
    events = " ".join(re.findall(r"HGMMA|DEPBAR.LE gsb0, \w+|BRA", asm["sass"]))
    return re.fullmatch(r"(BRA )*(HGMMA )+DEPBAR.LE gsb0, 0x0( BRA)+", events)


@pytest.mark.parametrize("kind", ["plain", *FORMATS])
def test_products_use_one_tensor_core_instruction_and_order_for_any_rows(chip, kind):
    kernels = chip()
    rows = (1, 16, 32, 64, 512) if kind in ("plain", "int4 g32") else (1, 16, 512)
    for size in *MATRICES[1], *MATRICES[8], (VOCAB, HIDDEN), (VOCAB // 8, HIDDEN):
        packed = kernels.pack(random_matrix(kind, size, torch.bfloat16))
        for count in rows:
            assert kernels.linear(torch.empty(count, size[1]), packed).shape == (count, size[0])
    assert len(kernels.built("_multiply")) < len(rows)  # one a tile, whatever the matrix's shape
    assert_one_instruction_and_order(kernels)


def assert_one_instruction_and_order(kernels, name="_multiply"):
    variants = kernels.built(name)
    for asm in variants:
        assert set(re.findall(BF16_MMA, asm["ptx"])) == {"wgmma" if kernels.arch == 90 else "mma"}
        assert streams_from_memory(asm)
        assert kernels.arch != 90 or waits_once_a_step(asm)
    # kWidth says which inputs share an instruction, and so changes the rounding.
    assert len({frozenset(re.findall(r"kWidth = \d+", asm["ttgir"])) for asm in variants}) == 1


@pytest.mark.parametrize("kind", ["plain", "int4 g32"])
def test_row_parallel_products_use_one_instruction_and_order_at_any_degree(chip, kind):
    kernels, width = chip(), 4 * HIDDEN
    split = by_feature_run(width, SLIDING.heads, INPUTS)
    for tp in 1, 3, 8:
        sums, reduction = divide_sum(split, width, 0, tp)
        inputs = len(split.spans(width, 0, tp)[0])
        packed = kernels.pack(random_matrix(kind, (HIDDEN, inputs), torch.bfloat16), False, sums)
        for rows in 1, 512:
            parts = kernels.partial_sums(torch.empty(rows, inputs), packed)
            total = kernels.all_reduce(parts, RanksInTurn(0, tp), reduction)
            assert total.shape == (rows, HIDDEN)
    assert_one_instruction_and_order(kernels)
    for asm in kernels.built("_add_parts"):
        assert set(re.findall(r"\b(\w+)\.(?:rn\.)?f32\b", asm["ptx"])) == {"add"}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_prefill_that_parks_its_sums_fits_and_does_not_race(chip, kind):
    kernels, width = chip(), 4 * HIDDEN
    sums, _ = divide_sum(by_feature_run(width, SLIDING.heads, INPUTS), width, 0, 1)
    packed = kernels.pack(random_matrix(kind, (HIDDEN, width), torch.bfloat16), False, sums)
    kernels.partial_sums(torch.empty(meta_layers.PREFILL_ROWS, width), packed)
    assert_one_instruction_and_order(kernels)
    (asm,) = kernels.built("_multiply")
    assert asm["ttir"].count("tt.store") == 2  # to its scratch, and the result
    assert kernels.arch != 90 or not spills(asm)


def compile_layers(kernels, int4, cases):
    """Compile a layer of the 31B, following another, for each (index, TP degree, rows)."""
    checkpoint = meta_layers.gemma4_31b(int4)
    for index, tp, counts in cases:
        shard = meta_layers.shard_of(kernels, checkpoint, tp, peer_memory=False)
        layer = Gemma4Layer(shard, checkpoint.shape, index)
        for rows in counts:
            x, *context = meta_layers.layer_inputs(checkpoint.shape, index, tp, rows)
            layer.advance(layer.advance(Residual(kernels, x), *context), *context)


def spills(asm):
    return re.search(r"\b(STL|LDL)\b", asm["sass"])


@pytest.mark.parametrize("int4", [False, True], ids=["bf16", "INT4"])
def test_a_layers_products_keep_one_order_and_on_sm_90_neither_race_nor_spill(chip, int4):
    kernels = chip(only=["_multiply"])
    rows = (1, 32, 64, 256, 512, 2048) if kernels.arch == 90 else (1, 2048)
    compile_layers(kernels, int4, [(meta_layers.SLIDING_LAYER, tp, rows) for tp in (1, 8)])
    assert_one_instruction_and_order(kernels)
    assert kernels.arch != 90 or not any(map(spills, kernels.built("_multiply")))


def test_no_fused_kernel_leaves_its_rounding_to_the_compiler(chip):
    """They are compiled apart for each number of spans, and all must give the same bits."""
    fused = "_add_and_norm", "_store_kv", "_gated"
    kernels = chip(only=fused)
    layers = meta_layers.SLIDING_LAYER, meta_layers.GLOBAL_LAYER
    compile_layers(kernels, False, [(index, tp, (1, 2048)) for index in layers for tp in (1, 8)])
    for name in fused:
        assert len(kernels.built(name)) > 1
        for asm in kernels.built(name):
            # ptxas never merges operations that name their rounding.
            assert not re.search(r"\b(fma\.rn|mad\.rn|add|sub|mul)\.f32\b", asm["ptx"])
            summed = re.findall(r"\}\) : \(tensor<(?:\d+x)*(\d+)xf32", asm["ttgir"])
            assert len(summed) == asm["ttgir"].count('"tt.reduce"')
            assert set(summed) == (set() if name == "_gated" else {"2"})
            assert not spills(asm)


@pytest.mark.parametrize("kind", ["plain", "int4 g32", "fp8 row"])
def test_a_tied_table_is_read_from_the_heads_memory(chip, kind):
    kernels, weight = chip(), random_matrix(kind, (VOCAB, HIDDEN), torch.bfloat16)
    head = kernels.pack(weight)
    table = kernels.pack_table(weight, head)
    for rows in 1, 512:
        kernels.embed(torch.empty(rows, dtype=torch.int32), table, 0, 73.5)
    held = sum(part.nbytes for part in (head.data, head.scales) if part is not None)
    assert table is head and held == kernels.weight_bytes == weight.nbytes
    assert len(kernels.built("_embed")) == 1


def run_attention(kernels, shape, tp, pool, fields=3):
    dim, (queries, kv) = shape.head_dim, head_share(shape, tp - 1, tp)
    heads = Heads(shape, queries, kv, torch.empty(dim), torch.empty(dim), 1e-6)
    table = torch.empty(33, 262144 // PAGE, dtype=torch.int32)
    cache = PagedKv(torch.empty(40000, len(kv), 2, PAGE * dim, dtype=pool), table)
    for rows in 1, 5, 16, 512:
        batch = Batch(torch.empty(fields, rows, dtype=torch.int32))
        qkv = torch.empty(rows, (len(queries) + len(kv) * (2 - shape.values_from_keys)) * dim)
        rotation = kernels.rotation(batch.positions, torch.empty(dim // 2), 1.0)
        kernels.attend(kernels.store_kv(qkv, rotation, heads, cache, batch), heads, cache, batch)
    # The same machine code serves any number of rows, which is what keeps a row's bits.
    for name in "_rotation", "_store_kv", "_merge_lanes":
        assert len(kernels.built(name)) == 1
    (asm,) = kernels.built("_attend_lane")
    return asm


@pytest.mark.parametrize("pool", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("shape", [SLIDING, GLOBAL], ids=["sliding", "global"])
def test_attention_uses_tensor_cores_and_one_kernel_for_any_rows_and_degree(chip, shape, pool):
    kernels = chip()
    for tp in 1, 3, 8:
        asm = run_attention(kernels, shape, tp, pool)
    assert re.search(BF16_MMA, asm["ptx"]) and streams_from_memory(asm)


def block_arithmetic(asm):
    """The layouts of attention's products and sums, in order, and its operations on floats."""
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", asm["ttgir"], re.MULTILINE))
    results = re.findall(r"(?:tt.dot .*-> |\}\) : \()tensor<(\w+)xf32, (#\w+)>", asm["ttgir"])
    steps = Counter(re.findall(r"\b(?:mma|add|sub|mul|fma|max|ex2)\.\S*f32\S*", asm["ptx"]))
    return [(size, layouts[name]) for size, name in results], steps


def test_both_of_a_trees_loops_have_a_chains_arithmetic_and_load_ahead(chip):
    """One loop is over shared blocks, and one over paths. Each chip takes one kind of layer."""
    shape = SLIDING if chip.arch == 90 else GLOBAL
    chain = run_attention(chip(), shape, 1, torch.bfloat16)
    kernels = chip()
    for tp in 1, 8:
        tree = run_attention(kernels, shape, tp, torch.bfloat16, BRANCHING_FIELDS)
    layouts, steps = block_arithmetic(chain)
    assert len(layouts) == 4 and block_arithmetic(tree) == (layouts * 2, steps + steps)
    assert set(re.findall(r"kWidth = \d+", tree["ttgir"])) == {"kWidth = 2"}
    buffers = r"local_alloc : \(\) -> !ttg.memdesc<(\w+xbf16)"
    assert re.findall(buffers, tree["ttgir"]) == re.findall(buffers, chain["ttgir"]) * 2


def test_keep_paths_compiles_once_and_reads_before_it_writes(chip):
    kernels = chip()
    for tp, sequences in (1, 1), (8, 5):
        pool = torch.empty(40000, 16 // tp, 2, PAGE * 256, dtype=torch.bfloat16)
        cache = PagedKv(pool, torch.empty(33, 16384, dtype=torch.int32))
        batch = Batch(torch.empty(BRANCHING_FIELDS, 16 * sequences, dtype=torch.int32))
        kernels.keep_paths(cache, 10, batch, torch.empty(sequences, 17, dtype=torch.int32))
    (asm,) = kernels.built("_keep_paths")
    events = " ".join(re.findall(r"\b(?:LDG|BAR|STG)\b", asm["sass"]))
    assert re.fullmatch(r"((LDG|BAR) )*BAR( STG)+", events) and not spills(asm)


def test_global_attention_loads_further_ahead_where_it_fits_with_the_same_arithmetic(chip):
    small, large = chip(), chip()
    small.shared_bytes, large.shared_bytes = 99 << 10, 163 << 10  # sm_86's, and sm_80's
    shallow, deep = (run_attention(each, GLOBAL, 1, torch.bfloat16) for each in (small, large))

    def buffers(asm):
        return set(
            re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x32x512xbf16", asm["ttgir"])
        )

    def arithmetic(asm):
        """The tensor cores' layouts, and the operations on floats in their order."""
        layouts = re.findall(r"nvidia_mma<.*|kWidth = \d+", asm["ttgir"])
        steps = re.findall(r"\b(?:mma|add|sub|mul|fma|max|ex2)\.\S*f32\S*", asm["ptx"])
        return set(layouts), steps

    assert (buffers(shallow), buffers(deep)) == ({"1"}, {"2"})
    assert arithmetic(shallow) == arithmetic(deep)


def test_float32_is_never_rounded_for_a_tensor_core(chip):
    kernels = chip(torch.float32)
    attention = run_attention(kernels, GLOBAL, 1, torch.float32)
    weight = random_matrix("plain", MATRICES[1][0], torch.float32)
    kernels.linear(torch.empty(512, HIDDEN), kernels.pack(weight))
    for asm in attention, *kernels.built("_multiply"):
        assert not re.search(r"\bmma\.|wgmma", asm["ptx"])


def test_a_head_size_that_is_no_power_of_two_compiles(chip):
    run_attention(chip(), replace(SLIDING, head_dim=80, value_norm=False), 1, torch.bfloat16)


def test_without_exact_many_rows_go_to_cublas(chip):
    kernels = chip(exact=False)
    packed = kernels.pack(random_matrix("plain", MATRICES[1][0], torch.bfloat16))
    assert kernels.linear(torch.empty(512, HIDDEN), packed).dtype == torch.float32
    assert not kernels.built("_multiply")


def test_without_exact_attention_takes_its_lanes_from_the_ranks_heads(chip):
    whole, eighth = (run_attention(chip(exact=False), GLOBAL, tp, torch.bfloat16) for tp in (1, 8))
    assert whole["ptx"] != eighth["ptx"]


def test_light_kernels_compile_once_for_any_rows(chip):
    kernels = chip()
    for rows in 1, 16, 512:
        x, logits = torch.empty(rows, HIDDEN), torch.empty(rows, VOCAB)
        kernels.add(x, kernels.rms_norm(x, torch.empty(HIDDEN), 1e-6), 0.5)
        kernels.gated(torch.empty(rows, 43008), "gelu_tanh")
        kernels.soft_cap(logits, 30.0)
    for name in "_add", "_add_and_norm", "_gated", "_soft_cap":
        assert len(kernels.built(name)) == 1


def test_block_drafters_kernels_compile_once_for_any_rows(chip):
    kernels = chip()
    codebooks = Codebooks(*torch.empty(2, VOCAB, 256, dtype=torch.bfloat16))
    for rows in 1, 8, 112:
        x, states = torch.empty(rows, HIDDEN), torch.empty(rows, 256)
        batch = Batch(torch.empty(5, rows, dtype=torch.int32))
        _, changes = torch.empty(rows, 4 * HIDDEN // 16).chunk(2, 1)
        kernels.blocks.convolve(x, torch.empty(2, HIDDEN), changes, batch)
        kernels.blocks.blend(states, states, states)
        keys = kernels.blocks.top_keys(torch.empty(rows, VOCAB), 0, 16)
        kernels.blocks.rescore(keys, states, batch.slots, batch.tokens, codebooks, range(VOCAB))
        members = torch.empty(2048, 128, dtype=torch.int32)
        kernels.blocks.score_clusters(states, keys, members, codebooks.successors, 0)
    for name in "_convolve", "_blend", "_top_keys", "_merge_keys", "_rescore", "_score_clusters":
        assert len(kernels.built(name)) == 1


def test_an_attention_groups_kernels_compile_once_for_any_rows(chip):
    kernels = chip()
    for rows, capacity in (1, 1), (48, 48), (512, 128):
        batch = Batch(torch.empty(3, rows, dtype=torch.int32), capacity)
        own = kernels.partition.own_rows(batch, torch.empty(34, dtype=torch.int32), 33)
        kernels.partition.gather(torch.empty(1, rows, HIDDEN, dtype=torch.bfloat16), own.rows)
        kernels.partition.gather(torch.empty(2, capacity, HIDDEN), own.places)
    assert (len(kernels.built("_own_rows")), len(kernels.built("_gather"))) == (1, 2)
