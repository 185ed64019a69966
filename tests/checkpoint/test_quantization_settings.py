"""Wherever a checkpoint declares a quantization, it is planned as that or refused by name."""

import json

import pytest

from dist_specdec import CheckpointError
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.quantization import formats
from dist_specdec.config.tensors import StoredTensor
from tests.builders import plan, random_ids, random_llama, read_json, threaded, variant
from tests.checkpoint.gptq_awq_files import AWQ, with_settings_file
from tests.checkpoint.quantizing import compress, group
from tests.models.oracles import WHOLE_ROWS, assert_matches, load
from tests.support import GEMMA, ROOT

PUBLISHED = ROOT.parent / "shared" / "reference" / "published"
FP8_BLOCKS = ("F8_E4M3", 128, 128)  # the codes' type, and the inputs and outputs that share a scale
# Of each published folder that is quantized: how a matrix is stored, or words of the refusal.
QUANTIZED = {
    "Qwen--Qwen3-32B-FP8": FP8_BLOCKS,
    "deepseek-ai--DeepSeek-R1": FP8_BLOCKS,
    "deepseek-ai--DeepSeek-V3": FP8_BLOCKS,
    "deepseek-ai--DeepSeek-V3.2": FP8_BLOCKS,
    "deepseek-ai--DeepSeek-V4-Flash": "expert_dtype.*fp4",
    "moonshotai--Kimi-K2-Instruct": FP8_BLOCKS,
    "nm-testing--llama7b-one-shot-2_4-w4a16-group128-packed": ("I4", 128, 1),
    "nvidia--Gemma-4-31B-IT-NVFP4": "modelopt.*NVFP4",
    "nvidia--Llama-3.1-70B-Instruct-FP8": "ModelOpt.*hf_quant_config.json.*FP8",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": "ModelOpt.*hf_quant_config.json.*FP8",
    "openai--gpt-oss-20b": "mxfp4",
}
DENSE = {"format": "dense", "global_sparsity": 0.5, "sparsity_structure": "2:4"}
MLX = {"group_size": 64, "bits": 4}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_llama(tmp_path_factory.mktemp("llama"), intermediate_size=128)


@pytest.fixture(scope="module")
def w4a16(llama, tmp_path_factory):
    return compress(llama, tmp_path_factory.mktemp("w4a16"), [group("w4a16")])


def stored_as(path):
    """How a folder's settings would have a projection stored, or None if plain."""
    matrix = StoredTensor("", None, "model.layers.0.mlp.up_proj.weight", (512, 512), "BF16")
    matrix = formats.as_declared(matrix, Folder(str(path), random=True).quantization())
    how = matrix.quantization
    return how and (matrix.dtype, how.group, how.tile)


def test_every_published_quantization_is_read_or_refused_by_name():
    if not PUBLISHED.exists():
        pytest.skip("the published configs are not part of this repository")
    folders = {config.parent.name: config.parent for config in PUBLISHED.glob("*/config.json")}
    assert folders.keys() >= QUANTIZED.keys()
    for name, path in folders.items():
        if isinstance(expected := QUANTIZED.get(name), str):
            with pytest.raises(CheckpointError, match=expected):
                stored_as(path)
            continue
        assert stored_as(path) == expected, name
        text = json.dumps([read_json(file) for file in path.glob("*config.json")])
        assert expected or "quant" not in text, name


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        *(
            ({"quantization_config": {"quant_method": method}}, method)
            for method in ("quanto", "hqq", "fbgemm_fp8", "auto-round", "exl2", "mxfp8", "quark")
        ),
        ({"quantization": MLX}, "MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, "MLX"),
        ({"quantization": {"quant_algo": "W8A16"}}, "W8A16"),
        ({"text_config.quantization": MLX}, "MLX"),
        ({"text_config.quantization_config": {"quant_method": "eetq"}}, "eetq"),
        ({"compression_config": {"quant_method": "sparseml"}}, "compression_config.*sparseml"),
        ({"compression_config": {"sparsity_config": {"format": "sparse-bitmask"}}}, "sparsity"),
        ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, "fp4"),
    ],
)
def test_a_foreign_quantization_in_the_config_is_refused_by_name(config, words, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(GEMMA, tmp_path / "model", config), load_format="random")


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "ModelOpt.*FP8"),
        ("quantization_map.json", {"lm_head": {"weights": "qint4"}}, "quanto"),
        ("quantize_config.json", {"quant_method": "qqq", "bits": 4}, "quantize_config.json.*qqq"),
        ("quantize_config.json", {"bits": 4, "desc_act": True}, "desc_act"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "gemv"),
        ("quant_config.json", {"weight_quant_params": {"nbits": 4}}, "quant_config.json"),
    ],
)
def test_a_foreign_quantization_in_another_file_is_refused(name, settings, words, llama, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(with_settings_file(llama, tmp_path / "model", name, settings), load_format="random")


def test_settings_under_text_config_are_read(tmp_path):
    folder = variant(GEMMA, tmp_path / "model", {"text_config.quantization_config": AWQ})
    assert stored_as(folder) == ("I4", 32, 1)


@pytest.mark.parametrize("form", ["quantized", "nested", "pruned only"])
def test_a_pruned_model_that_is_stored_dense_loads(form, w4a16, tmp_path):
    packed, plain = w4a16
    settings = read_json(packed / "config.json")["quantization_config"]
    source, key, rest = {
        "quantized": (packed, "quantization_config", settings),
        "nested": (packed, "compression_config", {"quantization_config": settings}),
        "pruned only": (plain, "quantization_config", {"quant_method": "compressed-tensors"}),
    }[form]
    config = {"quantization_config": None} | {key: rest | {"sparsity_config": DENSE}}
    with threaded(variant(source, tmp_path / "model", config)) as (engine, _):
        assert_matches(engine.generate(random_ids(20), max_tokens=4, **WHOLE_ROWS), load(plain))
