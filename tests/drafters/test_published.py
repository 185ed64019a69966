"""Every published drafter config, with its target's: it is read as this table says, or refused.

The table is written from the trainers' code and the model cards, and not from the engine's answers.
"""

import copy
import json
import math
import re
from dataclasses import dataclass, field

import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from dist_specdec import CheckpointError
from dist_specdec.config.plan import FINAL
from tests.builders import plan, read_json
from tests.support import ROOT

PUBLISHED = ROOT.parent / "shared" / "reference" / "published"
pytestmark = pytest.mark.skipif(not PUBLISHED.exists(), reason="they are not in this repository")

GEMMA, DEEPSEEK = "google--gemma-4-31B-it", "deepseek-ai--DeepSeek-V3"
QWEN_8B, QWEN_32B = "Qwen--Qwen3-8B", "Qwen--Qwen3-32B"
LLAMA_8B, LLAMA_70B = "meta-llama--Llama-3.1-8B-Instruct", "meta-llama--Meta-Llama-3.1-70B"


def rope(theta, kind="default", **keys):
    return {"rope_type": kind, "rope_theta": theta, **keys}


@dataclass
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    rope: dict
    window: int | None = None  # keys that a query sees, its own included
    head_norms: bool = False
    scale: float | None = None  # of the scores, if not the usual one
    rotary_dim: int | None = None  # if not the whole head


@dataclass
class Reading:
    target: str
    method: str
    taps: tuple
    layers: list
    vocab: int  # tokens that it can propose
    embedding_scale: float = 1.0
    soft_cap: float | None = None
    settings: dict = field(default_factory=dict)
    target_changes: dict = field(default_factory=dict)  # if the target is a fine-tune of that one


def eagle3(target, taps, layer, vocab=32000, normed_residual=False, **more):
    settings = {"fused_layers": 1, "norm_before_residual": normed_residual, "norm_output": False}
    return Reading(target, "eagle3", taps, [layer], vocab, settings=settings, **more)


def block(mask_token, causal, anchored):
    return {"mask_token": mask_token, "first_row": 1, "causal": causal, "anchored": anchored}


QWEN_8B_HEAD = QWEN_8B, (2, 18, 33), Layer(32, 8, 128, rope(1e6))
QWEN_32B_HEAD = QWEN_32B, (2, 32, 61), Layer(64, 8, 128, rope(1e6))
LLAMA_8B_HEAD = LLAMA_8B, (2, 16, 29), Layer(32, 8, 128, rope(1e4))  # not its target's RoPE
FROM_4096 = {"original_max_position_embeddings": 4096}
LLAMA3 = rope(5e5, "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **FROM_4096)
YARN = rope(1e6, "yarn", factor=64.0, beta_fast=1.0, beta_slow=1.0, attention_factor=1, **FROM_4096)
LATENT = Layer(32, 1, 128, YARN, scale=(1 + 0.1 * math.log(64)) ** 2 / 192**0.5, rotary_dim=64)
QUARTER = rope(1e6, "proportional", partial_rotary_factor=0.25)

READINGS = {
    "AngelSlim--qwen3-8b-eagle3": eagle3(*QWEN_8B_HEAD),
    "AngelSlim--qwen3-32b-eagle3": eagle3(*QWEN_32B_HEAD),
    "AvitoTech--avibe-eagle": eagle3(*QWEN_8B_HEAD, target_changes={"vocab_size": 116394}),
    "RedHatAI--gemma-4-31B-it-speculator.eagle3": eagle3(
        GEMMA, (2, 30, 57), Layer(32, 16, 256, rope(1e4)), normed_residual=True
    ),
    "SafeAILab--traineagle3-llama3.1-8b": eagle3(*LLAMA_8B_HEAD),
    "SpecForge--deepseek-v3-671b-eagle3": eagle3(
        DEEPSEEK, (2, 30, 58), Layer(56, 8, 128, rope(1e4))
    ),
    "SpecForge--llama3-8B-eagle3": eagle3(*LLAMA_8B_HEAD),
    "SpecForge--llama3-70B-ealge3": eagle3(LLAMA_70B, (2, 40, 77), Layer(64, 8, 128, LLAMA3)),
    "SpecForge--qwen3-8b-eagle3": eagle3(*QWEN_8B_HEAD),
    "SpecForge--qwen3-32b-eagle3": eagle3(*QWEN_32B_HEAD),
    "TorchSpec--qwen3_8b_eagle3": eagle3(*QWEN_8B_HEAD),
    "TorchSpec--qwen3_8b_eagle3_mla": eagle3(QWEN_8B, (2, 18, 33), LATENT, vocab=151936),
    "nm-testing--EAGLE3-LLaMA3.1-Instruct-8B-converted": eagle3(*LLAMA_8B_HEAD),
    "RedHatAI--gemma-4-31B-it-speculator.dflash": Reading(
        GEMMA,
        "dflash",
        taps=(1, 17, 29, 47, 58),
        layers=[Layer(32, 16, 256, rope(1e4), head_norms=True)] * 5,
        vocab=32000,
        settings=block(4, causal=(False,) * 5, anchored=True),
    ),
    "SpecForge--qwen3-8b-dflash": Reading(
        QWEN_8B,
        "dflash",
        taps=(2, 10, 18, 26, 34),
        layers=[Layer(32, 8, 128, rope(1e6), head_norms=True)] * 5,
        vocab=151936,
        settings=block(151669, causal=(False,) * 5, anchored=False),
    ),
    "SpecForge--qwen3-8b-dspark": Reading(
        QWEN_8B,
        "dspark",
        taps=(2, 10, 18, 26, 34),
        layers=[Layer(32, 8, 128, rope(1e6), head_norms=True)] * 5,
        vocab=151936,
        settings=block(151669, causal=(False,) * 5, anchored=False)
        | {"first_row": 0, "markov_type": "vanilla"},
    ),
    "z-lab--gemma-4-31B-it-DFlash": Reading(
        GEMMA,
        "dflash",
        taps=(2, 13, 24, 36, 47, 58),
        layers=[Layer(64, 8, 128, rope(1e6), w, head_norms=True) for w in [2048] * 4 + [None]],
        vocab=262144,
        embedding_scale=73.32,
        soft_cap=30,
        settings=block(4, causal=(True,) * 4 + (False,), anchored=False),
    ),
    "google--gemma-4-31B-it-assistant": Reading(
        GEMMA,
        "assistant",
        taps=(FINAL,),
        layers=[Layer(32, 16, 256, rope(1e4), 1024, head_norms=True, scale=1)] * 3
        + [Layer(32, 4, 512, QUARTER, head_norms=True, scale=1)],
        vocab=262144,
        embedding_scale=73.32,
    ),
}
REFUSALS = {
    "SpecForge--qwen3-8b-domino": (QWEN_8B, "Domino drafters are not implemented"),
    "SpecForge--qwen3-8b-peagle": (QWEN_8B, "P-EAGLE drafters are not implemented"),
}


def planned(target, draft, tmp_path, target_changes=None):
    config = read_json(PUBLISHED / target / "config.json") | (target_changes or {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    return plan(tmp_path, draft=PUBLISHED / draft, load_format="random", dtype="bfloat16").draft


def assert_layer(found, expected):
    sizes = ("heads", "kv_heads", "head_dim", "window", "head_norms")
    assert [getattr(found, key) for key in sizes] == [getattr(expected, key) for key in sizes]
    assert found.scale == pytest.approx(expected.scale or expected.head_dim**-0.5)
    config = LlamaConfig(
        head_dim=expected.rotary_dim or expected.head_dim,
        rope_parameters=copy.deepcopy(expected.rope),
        max_position_embeddings=262144,
    )
    theirs = LlamaRotaryEmbedding(config)
    assert found.rope.frequencies == pytest.approx(theirs.inv_freq.tolist(), rel=1e-5)
    assert found.rope.scale == pytest.approx(theirs.attention_scaling)


def test_the_tables_list_every_drafter():
    signs = re.compile(r"eagle|draft|dflash|dspark|assistant|specul|medusa|pard_", re.IGNORECASE)
    drafters = set()
    for file in PUBLISHED.glob("*/config.json"):
        config = read_json(file)
        words = [file.parent.name, *config, config.get("architectures"), config.get("model_type")]
        if signs.search(str(words)) or config.get("num_hidden_layers") == 1:
            drafters.add(file.parent.name)
    assert drafters == {*READINGS, *REFUSALS}


@pytest.mark.parametrize("name", READINGS)
def test_a_published_drafter_is_read_as_it_was_trained(name, tmp_path):
    expected = READINGS[name]
    draft = planned(expected.target, name, tmp_path, expected.target_changes)
    shape = draft.checkpoint.shape
    assert (draft.method, draft.taps) == (expected.method, expected.taps)
    assert draft.checkpoint.manifest["lm_head.weight"].shape[0] == expected.vocab
    assert draft.wiring["vocabulary"].startswith(f"{expected.vocab} of ")
    assert shape.soft_cap == expected.soft_cap
    assert {key: getattr(draft.settings, key) for key in expected.settings} == expected.settings
    scale = draft.settings.embedding_scale or float(draft.wiring["embedding"].split()[-1])
    assert scale == pytest.approx(expected.embedding_scale, rel=1e-4)
    for found, layer in zip(shape.layers, expected.layers, strict=True):
        assert_layer(found, layer)


@pytest.mark.parametrize("name", REFUSALS)
def test_a_published_drafter_of_another_method_is_refused_by_name(name, tmp_path):
    target, message = REFUSALS[name]
    with pytest.raises(CheckpointError, match=message):
        planned(target, name, tmp_path)


@pytest.mark.parametrize("vocab", [151669, 151672, 152064])  # its tokens, three more, and padded
def test_qwens_head_takes_the_usual_resized_vocabularies(vocab, tmp_path):
    draft = planned(QWEN_8B, "SpecForge--qwen3-8b-eagle3", tmp_path, {"vocab_size": vocab})
    assert draft.wiring["vocabulary"].startswith(f"32000 of {vocab} ")


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (QWEN_8B, "SpecForge--llama3-8B-eagle3"),
        (QWEN_8B, "nm-testing--EAGLE3-LLaMA3.1-Instruct-8B-converted"),
        (LLAMA_8B, "AvitoTech--avibe-eagle"),
        (QWEN_32B, "SpecForge--qwen3-8b-eagle3"),
    ],
)
def test_the_head_of_another_published_target_is_refused(target, name, tmp_path):
    with pytest.raises(CheckpointError, match="made for another target"):
        planned(target, name, tmp_path)
