"""GPTQ and AWQ files, against transformers on the weights that they stand for."""

import pytest
import torch

from dist_specdec import CheckpointError, ConfigError
from dist_specdec.checkpoint.weights import Weights
from tests.builders import (
    DROP,
    local,
    plan,
    random_ids,
    random_llama,
    random_qwen2,
    read_tensors,
    threaded,
    variant,
)
from tests.checkpoint.gptq_awq_files import (
    ASYMMETRIC,
    AWQ,
    GPTQ,
    SCHEMES,
    projections,
    with_settings_file,
    write,
)
from tests.kernels.test_kernels import make
from tests.models.latent_models import deepseek
from tests.models.oracles import WHOLE_ROWS, assert_matches, load, proposals
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.08}
UP = "model.layers.0.mlp.up_proj"
DOWN = "layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """At TP 2 `down_proj` is cut inside a group of 128, and at TP 3 the head inside a word."""
    return random_llama(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(scope="module")
def written(llama, tmp_path_factory):
    """Each scheme's packed and dequantized folders."""
    return {name: write(llama, tmp_path_factory.mktemp(name), SCHEMES[name]) for name in SCHEMES}


def weights(folder):
    return Weights(plan(folder).target, torch.device("cpu"), lambda _: None)


def assert_runs_as(packed, plain, **options):
    with threaded(packed, **options) as (engine, _):
        assert_matches(engine.generate(random_ids(20), max_tokens=4, **WHOLE_ROWS), load(plain))


def summary(folder, **options):
    tensors = plan(folder, **options).target.tensors
    return {name: (each.shape, each.dtype, each.nbytes) for name, each in tensors.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_slice_expands_to_exactly_the_packed_values(scheme, written):
    ours, theirs = map(weights, written[scheme])
    for spans in [
        (),
        (range(3, 141), range(176, 384)),
        (range(250, 256), range(34, 60)),
        (range(9, 10), range(2, 4)),
        (range(9, 10),),
        (range(8, 8),),
    ]:
        part = ours.matrix(DOWN, torch.bfloat16, *spans)
        assert part.scales.dtype == torch.float16
        assert torch.equal(part.expand(), theirs.matrix(DOWN, torch.float32, *spans))
    assert ours.matrix(DOWN, torch.float32).nbytes == ours.stored(DOWN).nbytes


@pytest.mark.parametrize("scheme", ["awq-g128", "gptq", "gptq-channel", "gptq-short-last-group"])
@pytest.mark.parametrize(("tp", "kernels"), [(1, "native"), (3, "native"), (2, "torch")])
def test_a_target_matches_transformers_on_the_dequantized_file(scheme, tp, kernels, written):
    assert_runs_as(*written[scheme], tp=tp, kernels=kernels)


@pytest.mark.parametrize("settings", [AWQ, ASYMMETRIC], ids=["awq", "gptq"])
def test_biases_a_quantized_head_and_a_plain_matrix_among_fused_ones(settings, tmp_path):
    def wanted(module):
        return module == "lm_head" or (projections(module) and "1.self_attn.k_proj" not in module)

    source = random_qwen2(tmp_path / "qwen2", **SIZES)
    packed, plain = write(source, tmp_path, settings, wanted)
    assert summary(packed)["lm_head.weight"][1] == "I4"
    assert_runs_as(packed, plain, tp=3)


def test_experts_and_latent_attention_match(tmp_path):
    source, _ = deepseek(tmp_path / "deepseek")
    packed, plain = write(source, tmp_path, AWQ | {"group_size": 16})
    assert summary(packed)["layers.2.mlp.experts.11.down_proj.weight"][1] == "I4"
    assert_runs_as(packed, plain, tp=2)


def test_the_zero_biases_that_autogptq_adds_change_nothing_and_others_are_refused(
    written, tmp_path
):
    packed, plain = written["gptq"]
    biases = {
        name.replace("scales", "bias"): torch.zeros(scales.shape[1], dtype=torch.float16)
        for name, scales in read_tensors(packed).items()
        if name.endswith(".scales")
    }
    assert_runs_as(variant(packed, tmp_path / "zeros", tensors=biases), plain, tp=2)
    biases[f"{UP}.bias"][-1] = 0.5
    with pytest.raises(CheckpointError, match=f"{UP}.bias is not zero"):
        local(variant(packed, tmp_path / "other", tensors=biases))


def test_dynamic_settings_apply_to_the_modules_that_they_match(llama, tmp_path):
    finer = {"group_size": 16, "sym": False}
    settings = GPTQ | {"dynamic": {r"+:.*\.mlp\.": finer, r"-:.*\.0\.mlp": {}}}
    packed, plain = write(
        llama,
        tmp_path,
        settings,
        wanted=lambda module: projections(module) and ".0.mlp" not in module,
        changes=lambda module: finer if ".mlp." in module else {},
    )
    assert_runs_as(packed, plain)
    assert summary(packed, load_format="random") == summary(packed)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_fp16_scales_keep_every_bit_in_a_bf16_engine(kernels, written, tmp_path):
    """bf16 has neither the last bits of the large scales nor those of the subnormal ones."""
    name = f"model.{DOWN}".replace("weight", "scales")
    scales = torch.linspace(1, 0x3C00, 12 * 256).short().view(torch.float16).view(12, 256)
    folder = variant(written["awq"][0], tmp_path / "model", tensors={name: scales})
    matrix, backend = weights(folder).matrix(DOWN, torch.bfloat16), make(kernels, torch.bfloat16)
    assert torch.equal(matrix.scales, scales.T)
    found = backend.linear(torch.eye(384), backend.pack(matrix)).T
    # The torch kernels round each finished weight, as they would a plain one.
    exact = matrix.expand()
    assert torch.equal(found, exact.bfloat16().float() if kernels == "torch" else exact)


@pytest.mark.parametrize(("source", "settings"), [(GEMMA, AWQ), (GEMMA_HEAD, ASYMMETRIC)])
def test_a_draft_proposes_what_the_dequantized_one_does(source, settings, tmp_path):
    prompt, found = expected_cases(GEMMA_HEAD)[0]["prompt_ids"], []
    for draft in write(source, tmp_path, settings):
        with threaded(GEMMA, draft=draft, chain=3, tp=2) as (engine, ranks):
            found.append(proposals(engine.generate(prompt, max_tokens=16, trace=True)))
        tensors = ranks.plan.draft.checkpoint.tensors.values()
        assert any(each.quantization for each in tensors) == (draft.name == "packed")
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("scheme", "name", "settings"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq-asym", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("gptq_v2-asym", "quantize_config.json", SCHEMES["gptq_v2-asym"]),
    ],
)
def test_settings_in_the_quantizers_own_file_are_read(scheme, name, settings, written, tmp_path):
    packed, plain = written[scheme]
    folder = with_settings_file(packed, tmp_path / "model", name, settings)
    found = weights(folder).matrix(DOWN, torch.float32).expand()
    assert torch.equal(found, weights(plain).matrix(DOWN, torch.float32))
    assert summary(folder, load_format="random") == summary(packed)


def test_a_settings_file_left_beside_plain_weights_is_ignored(llama, tmp_path):
    folder = with_settings_file(llama, tmp_path / "model", "quantize_config.json", GPTQ)
    assert summary(folder) == summary(llama)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_config_alone_plans_the_same_tensors_as_the_files(scheme, written):
    assert summary(written[scheme][0], load_format="random") == summary(written[scheme][0])


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, lambda module: ".mlp." in module),
        (GPTQ | {"lm_head": True}, lambda module: "embed" not in module),
        (
            GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]},
            lambda module: "up_proj" in module,
        ),
    ],
)
def test_a_config_alone_says_which_matrices_are_quantized(settings, wanted, llama, tmp_path):
    packed, _ = write(llama, tmp_path, settings, wanted)
    assert summary(packed, load_format="random") == summary(packed)


def test_a_cut_that_cannot_be_served_names_the_degrees_that_can(written, tmp_path):
    odd_heads = variant(written["awq"][0], tmp_path / "model", {"head_dim": 40})
    with pytest.raises(ConfigError, match=r"tp is 3.*o_proj.*one of 1, 2$"):
        plan(odd_heads, tp=3, load_format="random")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (GPTQ | {"desc_act": True}, "activation ordering.*desc_act"),
        (GPTQ | {"bits": 8}, "8-bit"),
        (GPTQ | {"bits": "q4_k"}, "'bits' cannot be"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"group_size": 8}, "groups of 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"format": "bitblas"}, "bitblas"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"activation": {"mode": "w4afp8"}}, "quantized activations"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"dynamic": {".*down_proj": {"bits": 8}}}, "8-bit"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "bad pattern"),
        (AWQ | {"bits": 3}, "3-bit"),
        (AWQ | {"version": "GEMV"}, "'gemv'"),
        (AWQ | {"version": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"pack_method": "order"}, "pack_method"),
    ],
)
def test_other_settings_are_refused_from_the_config_alone(settings, words, llama, tmp_path):
    folder = variant(llama, tmp_path / "model", {"quantization_config": settings})
    with pytest.raises(CheckpointError, match=words):
        plan(folder, load_format="random")


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({"quantization_config": DROP}, {}, "GPTQ or AWQ without its settings"),
        ({"quantization_config": AWQ}, {}, "scales has shape"),
        ({"quantization_config.group_size": 64}, {}, "scales has shape"),
        ({}, {f"{UP}.qzeros": DROP}, "missing tensor.*qzeros"),
        ({}, {f"{UP}.g_idx": torch.zeros(8).int()}, "g_idx has shape"),
        ({}, {f"{UP}.weight": torch.zeros(384, 256)}, "stored twice"),
        ({}, {"model.layers.0.mlp.act.scales": torch.ones(384)}, "activation smoothing"),
    ],
)
def test_headers_that_belie_the_settings_are_refused(config, tensors, words, written, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(written["gptq"][0], tmp_path / "model", config, tensors))


@pytest.mark.parametrize(
    ("scheme", "config", "tensors", "words"),
    [
        ("gptq", {}, {f"{UP}.g_idx": torch.arange(256).int() % 8}, "g_idx shows activation order"),
        ("gptq_v2", {"quantization_config.format": "gptq"}, {}, "qzeros.*checkpoint_format"),
        ("gptq-asym", {"quantization_config.sym": True}, {}, "qzeros.*symmetric"),
    ],
)
def test_values_that_belie_the_settings_are_refused(
    scheme, config, tensors, words, written, tmp_path
):
    with pytest.raises(CheckpointError, match=words):
        local(variant(written[scheme][0], tmp_path / "model", config, tensors))
