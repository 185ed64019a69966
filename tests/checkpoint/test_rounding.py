"""The option `quantize`, against transformers on weights that NumPy rounded."""

import json

import numpy as np
import pytest
import torch

from dist_specdec import ConfigError
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.cli.output_file import fingerprints
from dist_specdec.config.request import make_request
from dist_specdec.planning.estimate import estimate
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.planning.working_memory import working_bytes
from tests.builders import (
    local,
    plan,
    random_ids,
    random_llama,
    random_qwen2,
    read_tensors,
    threaded,
    variant,
)
from tests.checkpoint.resident import matrix_bytes
from tests.checkpoint.tuning import save_lora
from tests.cli.test_fingerprints import CONFIGS
from tests.models import latent_models
from tests.models.oracles import WHOLE_ROWS, assert_matches, load
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD, expected_cases

PROMPT = random_ids(20)
UP = "model.layers.0.mlp.up_proj.weight"


def nearest(matrix, bits):
    """Each weight as the nearest level of its group, under Q4_0's or Q8_0's scale."""
    groups = []
    for start in range(0, matrix.shape[1], 32):
        values = matrix[:, start : start + 32].numpy()
        largest = np.take_along_axis(values, np.abs(values).argmax(1)[:, None], 1)
        scale = (largest / -8 if bits == 4 else np.abs(largest) / 127).astype(np.float16)
        levels = range(-8, 8) if bits == 4 else range(-127, 128)
        levels = np.array(sorted(levels, key=lambda level: level % 2), np.float32)  # ties to even
        ratios = np.divide(values, scale, out=np.zeros_like(values), where=scale != 0)
        groups.append(levels[np.abs(ratios[:, :, None] - levels).argmin(2)] * scale)
    return torch.from_numpy(np.hstack(groups))


def rounded(model, quantize):
    """A transformers model, changed to hold what the documentation says that the engine does."""
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            narrow = quantize == "int4" and ".layers." in name and weight.shape[1] % 2 == 0
            weight.data = nearest(weight.data, 4 if narrow else 8)
    return model


def answer(target, **options):
    with threaded(target, **options) as (engine, _):
        return engine.generate(PROMPT, max_tokens=4, **WHOLE_ROWS)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its rows end in a short group, its MLP has an odd width, and ranks cut `o_proj`'s groups."""
    sizes = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 1}
    return random_qwen2(tmp_path_factory.mktemp("uneven"), **sizes)


@pytest.mark.native
@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_every_degree_gives_the_logits_of_the_rounded_weights(uneven, quantize):
    whole = answer(uneven, quantize=quantize)
    assert_matches(whole, rounded(load(uneven), quantize))
    for tp in 2, 5:
        assert answer(uneven, quantize=quantize, tp=tp).logprobs == whole.logprobs, f"TP {tp}"


def test_a_tied_embedding_gets_eight_bits_on_the_torch_kernels_too(tmp_path):
    target = random_llama(tmp_path, tie_word_embeddings=True, intermediate_size=96)
    found = answer(target, quantize="int4", kernels="torch")
    assert_matches(found, rounded(load(target), "int4"))


def test_an_adapter_is_merged_first(uneven, tmp_path):
    from peft import PeftModel

    adapter = save_lora(uneven, tmp_path, target_modules="all-linear")
    merged = PeftModel.from_pretrained(load(uneven), adapter).merge_and_unload()
    found = answer(uneven, adapter=adapter, quantize="int4", tp=2)
    assert_matches(found, rounded(merged, "int4"))


@pytest.mark.parametrize("bits", [4, 8])
def test_groups_of_zeros_and_of_tiny_weights_are_rounded_like_others(uneven, bits, tmp_path):
    sizes = torch.tensor([0, 1e-9, 1e-6, 1e-4, 1, 1e4]).repeat(17)[:101, None]
    matrix = torch.randn(101, 72, generator=torch.Generator().manual_seed(0)) * sizes
    laid = plan(variant(uneven, tmp_path / "target", tensors={UP: matrix}), quantize=f"int{bits}")
    weights = Weights(laid.target, torch.device("cpu"), lambda _: None)
    found = weights.matrix(UP.removeprefix("model."), torch.float32).expand()
    assert torch.equal(found, nearest(matrix, bits))


def test_a_matrix_of_several_blocks_of_rows_is_rounded_whole(tmp_path):
    target = random_llama(tmp_path, intermediate_size=9000, num_hidden_layers=1)
    weights = Weights(plan(target, quantize="int4").target, torch.device("cpu"), lambda _: None)
    found = weights.matrix(UP.removeprefix("model."), torch.float32, range(100, 9000)).expand()
    assert torch.equal(found, nearest(load(target).get_parameter(UP)[100:], 4))


@pytest.mark.parametrize(
    "draft", [GEMMA_HEAD, CHECKPOINTS / "gemma4-tiny-assistant", CHECKPOINTS / "gemma4-tiny-dflash"]
)
def test_a_drafter_that_borrows_the_targets_tensors_still_drafts(draft):
    prompt = expected_cases(GEMMA_HEAD)[5]["prompt_ids"]
    with local(GEMMA, draft=draft, quantize="int4", dtype="bfloat16") as engine:
        plain, drafted = (engine.generate(prompt, max_tokens=24, chain=n) for n in (0, 3))
    assert drafted.token_ids == plain.token_ids and any(drafted.stats.accepted)


def test_experts_are_rounded_but_not_routers_or_the_latent_expansion(tmp_path):
    target, _ = latent_models.deepseek(tmp_path / "plain", "deepseek_v3")
    matrices = {
        name: nearest(weight, 8)
        for name, weight in read_tensors(target).items()
        if weight.dim() == 2 and not name.endswith(("mlp.gate.weight", "kv_b_proj.weight"))
    }
    oracle = load(variant(target, tmp_path / "rounded", tensors=matrices))
    assert_matches(answer(target, quantize="int8"), oracle)


def test_the_plan_counts_what_a_rank_holds(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
    target = random_llama(tmp_path, **sizes)
    laid = plan(target, quantize="int4")
    layer, tables, norms = 128 * (2 * 128 + 2 * 64 + 3 * 256), 2 * 1024 * 128, 3 * 128
    expected = (layer * 4.5 + tables * 8.5 + norms * 32) / 8
    assert weight_bytes(laid, 0, draft=False) == expected
    token_ids, rope_frequencies = 1024 * 8, 16 * 4
    assert matrix_bytes(laid) == expected + token_ids + rope_frequencies
    assert plan(target, quantize="int4", dtype="auto").dtype == "float32"  # as its file is

    plain = plan(target)
    memory = round(1.01 * (working_bytes(plain) + weight_bytes(plain, 0, draft=False)))
    assert estimate(laid, memory, 1e9, 64).fits and not estimate(plain, memory, 1e9, 64).fits


def test_each_value_has_a_fingerprint_of_its_own(uneven):
    def fingerprint(**options):
        return fingerprints(plan(uneven, **options), [make_request("Hi", {})])[0]

    found = [fingerprint(quantize=each) for each in ("none", "int8", "int4")]
    assert found[0] == fingerprint() and len(set(found)) == 3


def test_random_weights_can_be_quantized(uneven):
    found = answer(uneven, load_format="random", quantize="int4")
    assert np.isfinite(list(found.logprobs[-1].top.values())).all()


def test_a_quantized_target_is_refused():
    with pytest.raises(ConfigError, match="quantize is int8, but the target is already quantized"):
        plan(CHECKPOINTS / "gemma4-tiny-int4", quantize="int8")


def test_an_encoder_decoder_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["t5"] | {"model_type": "t5"}))
    with pytest.raises(ConfigError, match="quantize is not implemented for an encoder-decoder"):
        plan(tmp_path, load_format="random", quantize="int8")


def test_vllms_name_is_answered_with_ours():
    with pytest.raises(ConfigError, match=r"recognised from its files.*use 'quantize'"):
        plan(GEMMA, quantization="fp8")
