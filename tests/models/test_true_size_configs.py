"""Configs of true size, against the weightless models that transformers builds from them."""

import json
import math

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

from dist_specdec import CheckpointError
from tests.builders import plan, read_json
from tests.models.gemma4_models import TRUE_SIZES
from tests.support import ROOT

# Copies of the hub's configs, each in a folder `owner--name`. They are not in the repository.
PUBLISHED = sorted((ROOT.parent / "shared/reference/published").glob("*/config.json"))
DRAFTERS = ("eagle", "ealge", "dflash", "domino", "dspark", "assistant")
TARGETS = [
    path for path in PUBLISHED if not any(word in path.parent.name.lower() for word in DRAFTERS)
]
REFUSED = {
    "Qwen--Qwen3.5-27B": "qwen3_5",
    "Qwen--Qwen3.5-35B-A3B": "qwen3_5_moe",
    "deepseek-ai--DeepSeek-V4-Flash": "deepseek_v4",
    "moonshotai--Kimi-K2-Instruct": "kimi_k2",
    "openai--gpt-oss-20b": "gpt_oss",
    "zai-org--GLM-5": "glm_moe_dsa",
}
SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 8,
    "num_hidden_layers": 7,
    "num_attention_heads": 64,
}
GEMMA_3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}
SPARSE = {
    "gemma3": {"text_config": GEMMA_3_4B},
    "gemma3_text": {},
    "gemma4_text": SIZES | {"hidden_size_per_layer_input": 0},
    "gemma4_unified": {"text_config": SIZES},
    "llama": SIZES,
    "ministral3": {},
    "mistral": {},
    "mistral3": {"text_config": {"head_dim": 64}},
    "qwen3": SIZES,
    "qwen3_moe": {k: v for k, v in SIZES.items() if k != "intermediate_size"}
    | {"decoder_sparse_step": 3},
    "smollm3": SIZES | {"vocab_size": 128_256},
}


def read(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return plan(folder, load_format="random").target


def weightless(folder):
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        return (AutoModelForSeq2SeqLM if config.is_encoder_decoder else auto).from_config(config)


def count_values(model):
    """Of the text stack and its head, with a tied matrix counted once."""
    stack = model.model if model.config.is_encoder_decoder else model.get_decoder()
    tensors = [*stack.state_dict(keep_vars=True).values(), model.lm_head.weight]
    return sum(tensor.numel() for tensor in set(tensors))


def assert_same_rope(rope, stack, kind, attention):
    if not (hasattr(stack, "rotary_emb") and getattr(attention, "use_rope", True)):
        assert not any(rope.frequencies)
        return
    rotary = type(stack.rotary_emb)(stack.config)
    prefix = "" if hasattr(rotary, "inv_freq") else f"{kind}_"
    frequencies = getattr(rotary, f"{prefix}inv_freq").tolist()
    assert list(filter(None, rope.frequencies)) == pytest.approx(
        list(filter(None, frequencies)), rel=1e-5
    )
    assert rope.scale == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


def assert_same_router(experts, block):
    router = getattr(getattr(block, "mlp", None) or getattr(block, "mixer", None), "gate", None)
    if beside := getattr(block, "router", None):  # Gemma's
        assert experts.chosen == beside.config.top_k_experts
        return
    assert bool(experts) == bool(router)
    if experts:
        assert (experts.chosen, experts.groups, experts.chosen_groups) == (
            router.top_k,
            getattr(router, "num_group", 1),
            getattr(router, "topk_group", 1),
        )
        assert (experts.renormalise, experts.scale) == (
            router.norm_topk_prob,
            getattr(router, "routed_scaling_factor", 1),
        )


def assert_read_as_by_transformers(config, folder):
    target, model = read(config, folder), weightless(folder)
    shape, stack = target.shape, model.get_decoder()
    assert sum(math.prod(spec.shape) for spec in target.manifest.values()) == count_values(model)
    assert shape.soft_cap == getattr(stack.config, "final_logit_softcapping", None)
    if config["model_type"] != "ministral3":
        assert shape.max_positions == stack.config.max_position_embeddings
    norm = [module for module in stack.children() if "Norm" in type(module).__name__][-1]
    assert shape.eps == (getattr(norm, "eps", None) or norm.variance_epsilon)
    window = getattr(stack.config, "sliding_window", None)
    kinds = getattr(stack.config, "layer_types", None)
    for index, (layer, block) in enumerate(zip(shape.layers, stack.layers, strict=True)):
        assert_same_router(shape.experts_at(index), block)
        attention = getattr(block, "self_attn", None) or block.mixer
        assert shape.attends(index) == hasattr(attention, "scaling")
        if shape.attends(index):
            kind = kinds[index] if kinds else "sliding_attention"
            assert layer.window == (window if kind == "sliding_attention" else None)
            assert layer.scale == pytest.approx(attention.scaling)
            assert_same_rope(layer.rope, stack, kind, attention)


@pytest.mark.parametrize("model_type", SPARSE)
def test_absent_keys_have_transformers_defaults(model_type, tmp_path):
    assert_read_as_by_transformers(SPARSE[model_type] | {"model_type": model_type}, tmp_path)


@pytest.mark.parametrize("size", TRUE_SIZES)
def test_the_other_sizes_of_gemma_4_are_read_rightly(size, tmp_path):
    assert_read_as_by_transformers(TRUE_SIZES[size] | {"model_type": "gemma4_text"}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", TARGETS, ids=[path.parent.name for path in TARGETS])
def test_a_published_target_is_read_rightly_or_refused_by_name(path, tmp_path):
    config = read_json(path)
    for key in ("quantization_config", "compression_config"):
        config.pop(key, None)
    if words := REFUSED.get(path.parent.name):
        with pytest.raises(CheckpointError, match=words):
            read(config, tmp_path)
    else:
        assert_read_as_by_transformers(config, tmp_path)
