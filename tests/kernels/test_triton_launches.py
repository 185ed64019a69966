"""How many operations a layer asks of a GPU: Triton's launches and torch's own, casts included."""

import json
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dist_specdec.config.plan import FINAL
from dist_specdec.layers.residual import Residual
from dist_specdec.models.gemma4.model import Gemma4, Gemma4Layer
from dist_specdec.models.llama.model import LlamaLayer
from dist_specdec.tools.gpu_check.kernels.cases import HIDDEN, PRODUCT_ROWS
from dist_specdec.tools.gpu_check.kernels.matrices import random_matrix
from tests.builders import plan, random_llama
from tests.kernels.meta_layers import (
    GLOBAL_LAYER,
    META,
    PREFILL_ROWS,
    SLIDING_LAYER,
    batch_of,
    gemma4_31b,
    layer_inputs,
    long_cache,
    shard_of,
)
from tests.models.gemma4_models import TRUE_SIZES
from tests.support import skip_unless

ATTENTION = ["_multiply", "_store_kv", "_attend_lane", "_merge_lanes", "_multiply"]
MLP = ["_multiply", "_gated", "_multiply"]
TEN = ["_add_and_norm", *ATTENTION, "_add_and_norm", *MLP]
ROUND_ROWS = 1, 4, 16, 17, 64, 100, 256  # up to 16 sequences with 15 drafts each
WEIGHTS = {"bf16": False, "INT4": True}


class TorchOperations(TorchDispatchMode):
    """Notes torch's operations, but for views and allocations, which the device does not see."""

    def __init__(self, noted):
        super().__init__()
        self._noted = noted

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self._noted.append(SimpleNamespace(name=str(operation)))
        return operation(*arguments, **keywords or {})


@pytest.fixture
def kernels():
    skip_unless(find_spec("triton"), "Triton is not installed")
    from dist_specdec.kernels.triton.backend import TritonKernels

    class Tracing(TritonKernels):
        noted = None

        def _launch(self, kernel, grid, *arguments, **constants):
            if self.noted is not None:
                self.noted.append(SimpleNamespace(name=kernel.__name__, grid=grid, **constants))

        @contextmanager
        def trace(self):
            """The operations besides collectives, once the block has ended."""
            self.noted, operations = [], []
            with TorchOperations(self.noted):
                yield operations
            operations += (each for each in self.noted if each.name != "_peer_reduce")

    return Tracing(META, torch.bfloat16)


def traced_layer(kernels, layer_class, checkpoint, index, tp, peer_memory=True):
    """A function from rows to the operations of a layer that follows another."""
    layer = layer_class(shard_of(kernels, checkpoint, tp, peer_memory), checkpoint.shape, index)

    def operations(rows):
        x, *context = layer_inputs(checkpoint.shape, index, tp, rows)
        before = layer.advance(Residual(kernels, x), *context)
        with kernels.trace() as traced:
            layer.advance(before, *context)
        return traced

    return operations


def names(operations):
    return [operation.name for operation in operations]


@pytest.mark.parametrize("int4", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize("index", [SLIDING_LAYER, GLOBAL_LAYER], ids=["sliding", "global"])
def test_a_layer_of_the_31b_is_ten_kernels(kernels, index, tp, int4):
    operations = traced_layer(kernels, Gemma4Layer, gemma4_31b(int4), index, tp)
    takes_turns = (index, tp) == (GLOBAL_LAYER, 1)
    for rows in ROUND_ROWS if takes_turns else (*ROUND_ROWS, 390, 391, 512, 1000, PREFILL_ROWS):
        assert names(operations(rows)) == TEN, rows


def test_a_whole_global_layer_attends_to_a_prefill_chunk_in_eight_turns(kernels):
    operations = traced_layer(kernels, Gemma4Layer, gemma4_31b(), GLOBAL_LAYER, 1)
    turns = ["_attend_lane", "_merge_lanes"] * 8
    assert names(operations(PREFILL_ROWS)) == [*TEN[:3], *turns, *TEN[5:]]


def test_without_peer_memory_one_kernel_adds_the_spans_for_each_all_reduce(kernels):
    operations = traced_layer(kernels, Gemma4Layer, gemma4_31b(), SLIDING_LAYER, 8, False)
    assert names(operations(4)) == [*TEN[:6], "_add_parts", *TEN[6:], "_add_parts"]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_llama_layer_is_ten_kernels(kernels, tp, tmp_path):
    checkpoint = plan(random_llama(tmp_path / "llama")).target
    operations = traced_layer(kernels, LlamaLayer, checkpoint, 0, tp)
    assert names(operations(1)) == names(operations(40)) == TEN


@pytest.mark.parametrize("tp", [1, 8])
def test_taps_cost_a_pass_only_their_concatenation(kernels, tp):
    checkpoint = gemma4_31b()
    layers = checkpoint.shape.layers
    model = Gemma4(shard_of(kernels, checkpoint, tp), checkpoint.shape)
    cache = SimpleNamespace(layers=[long_cache(layer, tp) for layer in layers])
    arguments = cache, (0, 2, 3, len(layers), FINAL), batch_of(4)
    model.forward(*arguments)  # uploads the products' tables
    with kernels.trace() as operations:
        model.forward(*arguments)
    first, last = ["_rotation", "_rotation", "_embed"], ["_add_and_norm", "aten.cat.default"]
    assert names(operations) == [*first, *TEN * len(layers), *last]


EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
EXPERTS |= {"moe_intermediate_size": 704}


def test_gemmas_experts_and_per_layer_embeddings_read_no_value_on_the_host(kernels, tmp_path):
    """That would fail on the meta device. This is E2B, with experts like the 26B's added."""
    config = TRUE_SIZES["E2B"] | EXPERTS | {"model_type": "gemma4_text"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = plan(tmp_path, load_format="random", dtype="bfloat16").target
    layers = checkpoint.shape.layers
    shard = shard_of(kernels, checkpoint, 2)
    shard.recorder = lambda run: run  # which a layer that cannot be recorded would take away
    model = Gemma4(shard, checkpoint.shape)
    arguments = SimpleNamespace(layers=[long_cache(layer, 2) for layer in layers]), (), batch_of(4)
    model.forward(*arguments)  # uploads the products' tables
    with kernels.trace() as operations:
        model.forward(*arguments)
    from_torch = {name for name in names(operations) if "aten" in name}
    assert from_torch <= {"aten.cat.default", "aten.zeros.default"}  # the second for experts' sums
    assert model.shard.recorder


@pytest.mark.parametrize("int4", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("tp", [1, 8])
def test_a_prefill_chunk_sums_its_spans_inside_the_product(kernels, tp, int4):
    operations = traced_layer(kernels, Gemma4Layer, gemma4_31b(int4), SLIDING_LAYER, tp)
    spans = [each.grid[1] for each in operations(PREFILL_ROWS) if each.name == "_multiply"]
    assert spans == [1] * 4


@pytest.mark.parametrize("kind", ["plain", "int4 g32"])
def test_gpu_checks_products_take_every_tile(kernels, kind):
    with META:
        packed = kernels.pack(random_matrix(kind, (HIDDEN, HIDDEN), torch.bfloat16))

    def tiles(counts):
        with kernels.trace() as operations:
            for rows in counts:
                kernels.linear(torch.empty(rows, HIDDEN, dtype=torch.bfloat16, device=META), packed)
        products = (each for each in operations if each.name == "_multiply")
        return {(each.M, each.N, each.K, each.num_warps, each.num_stages) for each in products}

    assert tiles(PRODUCT_ROWS) == tiles([*range(1, 300), PREFILL_ROWS])
