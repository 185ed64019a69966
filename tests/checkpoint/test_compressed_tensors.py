"""Files that compressed-tensors wrote, against that library's own decompression of them."""

import pytest
import torch

from dist_specdec import CheckpointError, ConfigError
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.kernels.quantized import Quantized
from tests.builders import (
    DROP,
    local,
    plan,
    random_ids,
    random_llama,
    read_json,
    threaded,
    variant,
)
from tests.checkpoint.quantizing import SCHEMES, compress, group
from tests.checkpoint.resident import matrix_bytes
from tests.models.oracles import WHOLE_ROWS, assert_matches, load, proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.08}
UP = "model.layers.0.mlp.up_proj"
WEIGHTS = "quantization_config.config_groups.group_0.weights"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """At TP 2, `down_proj`'s inputs and the MLP's outputs are cut in the middle of a 128-block."""
    return random_llama(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(scope="module")
def written(llama, tmp_path_factory):
    """Each scheme's packed and decompressed folders. One matrix of a fused three stays plain."""
    ignore = ["lm_head", r"re:.*\.1\.self_attn\.k_proj"]
    return {
        name: compress(llama, tmp_path_factory.mktemp(name), [group(name)], ignore)
        for name in SCHEMES
    }


def weights(folder):
    return Weights(plan(folder).target, torch.device("cpu"), lambda _: None)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_any_slice_expands_to_the_librarys_values(scheme, dtype, llama, tmp_path):
    packed, plain = compress(llama, tmp_path, [group(scheme)], dtype=dtype)
    ours, theirs, name = weights(packed), weights(plain), "layers.1.mlp.down_proj.weight"
    for spans in [(), (range(3, 141), range(176, 384)), (range(250, 256), range(34, 60))]:
        part = ours.matrix(name, torch.float32, *spans)
        assert isinstance(part, Quantized) and part.scales.dtype == dtype
        assert torch.equal(part.expand().to(dtype), theirs.matrix(name, dtype, *spans))
    assert ours.matrix(name, dtype).nbytes == plan(packed).target.tensors[name].nbytes


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("tp", "kernels"), [(1, "native"), (2, "native"), (2, "torch")])
def test_a_target_matches_transformers_on_the_decompressed_file(scheme, tp, kernels, written):
    packed, plain = written[scheme]
    with threaded(packed, tp=tp, kernels=kernels) as (engine, _):
        assert_matches(engine.generate(random_ids(20), max_tokens=4, **WHOLE_ROWS), load(plain))


@pytest.mark.parametrize("scheme", ["w4a16-asym", "fp8-block"])
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("source", [GEMMA, GEMMA_HEAD], ids=["model", "eagle3"])
def test_a_draft_proposes_what_the_decompressed_one_does(source, tp, scheme, tmp_path):
    prompt, found = expected_cases(GEMMA_HEAD)[0]["prompt_ids"], []
    for draft in compress(source, tmp_path, [group(scheme)], ["re:.*vision.*"]):
        with threaded(GEMMA, draft=draft, chain=3, tp=tp) as (engine, ranks):
            found.append(proposals(engine.generate(prompt, max_tokens=16, trace=True)))
        tensors = ranks.plan.draft.checkpoint.tensors.values()
        assert any(each.quantization for each in tensors) == (draft.name == "packed")
    assert found[0] == found[1]


def test_groups_of_different_schemes_and_a_quantized_tied_embedding(tmp_path):
    source = random_llama(tmp_path / "tied", **SIZES, tie_word_embeddings=True)
    groups = [group("w4a16", "Linear", "Embedding"), group("fp8-channel", "re:.*v_proj", UP)]
    packed, plain = compress(source, tmp_path, groups)
    tensors = plan(packed).target.tensors
    names = "embed_tokens", "layers.0.mlp.up_proj", "layers.1.mlp.up_proj"
    assert [tensors[f"{name}.weight"].dtype for name in names] == ["I4", "F8_E4M3", "I4"]
    with threaded(packed, tp=2) as (engine, _):
        assert_matches(engine.generate(random_ids(20), max_tokens=4, **WHOLE_ROWS), load(plain))


@pytest.mark.parametrize("scheme", ["w4a16", "fp8-block"])
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_bf16_gemma_stays_packed_and_speculates_without_change(scheme, kernels, tmp_path):
    packed, _ = compress(GEMMA, tmp_path, [group(scheme)], ["re:.*vision.*"], torch.bfloat16)
    options, outputs = {"dtype": "bfloat16", "kernels": kernels}, []
    size = (packed / "model.safetensors").stat().st_size
    assert 0.9 * size < matrix_bytes(plan(packed, **options)) < 1.3 * size
    for draft in (None, GEMMA_HEAD):
        with local(packed, draft=draft, chain=3, **options) as engine:
            outputs.append(engine.generate("What is a list?", max_tokens=12).token_ids)
    assert outputs[0] == outputs[1]


def test_a_cut_that_cannot_be_served_names_the_degrees_that_can(written):
    packed = written["w4a16"][0]
    odd_heads = variant(packed, packed.parent / "odd-heads", {"head_dim": 40})
    with pytest.raises(ConfigError, match=r"tp is 3.*o_proj.*one of 1, 2$"):
        plan(odd_heads, tp=3, load_format="random")
    with pytest.raises(ConfigError, match=r"draft_tp is 4.*o_proj.*one of 1, 2$"):
        plan(GEMMA, draft=odd_heads, tp=4, load_format="random")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        *(
            ("quantization_config.quant_method", method, method)
            for method in ("gptq", "awq", "bitsandbytes", "torchao")
        ),
        ("quantization_config", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ("quantization_config", "int4", "JSON object"),
        ("quantization_config", DROP, "missing tensor"),
        ("quantization_config.format", "nvfp4-pack-quantized", "nvfp4"),
        ("quantization_config.format", "marlin-24", "marlin-24"),
        ("quantization_config.sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity"),
        ("quantization_config.transform_config", {"config_groups": {"u": {}}}, "transforms"),
        ("quantization_config.kv_cache_scheme", {"num_bits": 8}, "KV scales"),
        ("quantization_config.ignore", [UP], "up_proj is quantized, but"),
        ("quantization_config.ignore", ["re:("], "bad pattern"),
        ("quantization_config.config_groups.group_0.input_activations", {"num_bits": 8}, "input_"),
        ("quantization_config.config_groups.group_0.output_activations", {"num_bits": 8}, "output"),
        (f"{WEIGHTS}.num_bits", 8, "int8 weights"),
        (f"{WEIGHTS}.type", "float", "float4 weights"),
        (f"{WEIGHTS}.strategy", "tensor_group", "tensor_group"),
        (f"{WEIGHTS}.actorder", "group", "g_idx"),
        (f"{WEIGHTS}.group_size", 8, "groups of 8"),
        (f"{WEIGHTS}.group_size", 64, "weight_scale has shape"),
        (f"{WEIGHTS}.symmetric", False, "missing tensor.*weight_zero_point"),
    ],
)
def test_other_schemes_are_refused_by_name(key, value, words, written, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(written["w4a16"][0], tmp_path / "model", {key: value}))


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("weight_g_idx", torch.zeros(256, dtype=torch.int32), "activation ordering"),
        ("k_scale", torch.ones(1), "KV scales"),
        ("qweight", torch.ones(1), "GPTQ or AWQ"),
        ("weight_global_scale", torch.ones(1), "NVFP4"),
        ("weight_zero_point", torch.zeros(48, 8, dtype=torch.int32), "unexpected.*zero_point"),
        ("weight_shape", torch.tensor([384, 128]), "weight_packed has shape"),
        ("weight_scale", DROP, "missing tensor.*weight_scale"),
    ],
)
def test_parts_that_would_be_misread_are_refused_by_name(part, value, words, written, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(written["w4a16"][0], tmp_path / "model", tensors={f"{UP}.{part}": value}))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_config_alone_plans_the_same_tensors_as_the_files(scheme, written):
    packed = written[scheme][0]
    assert read_json(packed / "config.json")["quantization_config"]["ignore"]
    real, random = (
        {n: (t.shape, t.dtype, t.nbytes) for n, t in plan(packed, **how).target.tensors.items()}
        for how in ({}, {"load_format": "random"})
    )
    assert random == real
