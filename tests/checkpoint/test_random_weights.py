"""`load_format="random"`: a model from config.json alone."""

import shutil

import pytest
import torch

from dist_specdec.checkpoint import random_values
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.cli.output_file import fingerprints
from dist_specdec.config.request import Params, Request
from tests.builders import edit_json, local, plan, threaded
from tests.checkpoint.quantizing import group
from tests.support import GEMMA, GEMMA_HEAD

RANDOM = {"load_format": "random"}


def config_only(source, folder, scheme=None, changes=None):
    folder.mkdir()
    shutil.copyfile(source / "config.json", folder / "config.json")
    edit_json(folder / "config.json", changes or {})
    if scheme:
        how = {"quant_method": "compressed-tensors", "config_groups": {"all": group(scheme)}}
        edit_json(folder / "config.json", {"quantization_config": how})
    return folder


@pytest.mark.parametrize("scheme", [None, "w4a16-asym", "fp8-block"])
def test_the_model_is_the_same_at_any_degree_and_with_any_draft(scheme, tmp_path):
    target = config_only(GEMMA, tmp_path / "target", scheme)
    head, results = config_only(GEMMA_HEAD, tmp_path / "head", scheme), []
    for options in ({}, {"draft": head, "tp": 2}, {"draft": target}):
        with threaded(target, chain=3, **RANDOM, **options) as (engine, _):
            results.append(engine.generate("Hi", max_tokens=9, temperature=1, seed=0))
    assert results[0].token_ids == results[1].token_ids == results[2].token_ids
    assert len(set(results[0].token_ids)) > 3 and results[0].text
    assert results[2].stats.rounds == 2


@pytest.mark.parametrize("scheme", [None, "w4a16", "fp8-channel"])
def test_sixty_layers_in_bf16_give_a_spread_of_finite_logits(scheme, tmp_path):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 10
    deep = {"text_config.num_hidden_layers": 60, "text_config.layer_types": kinds}
    target = config_only(GEMMA, tmp_path / "target", scheme, deep)
    with local(target, dtype="bfloat16", **RANDOM) as engine:
        row = engine.generate([5, 6, 7], max_tokens=1, logprobs=1024).logprobs[0].top
    assert 0.5 < torch.tensor(list(row.values())).std() < 2


@pytest.mark.parametrize("scheme", [None, "w4a16", "fp8-block"])
def test_a_slice_is_part_of_the_whole_and_scaled_by_fan_in(scheme, tmp_path, monkeypatch):
    monkeypatch.setattr(random_values, "_AT_ONCE", 384 * 7)
    checkpoint = plan(config_only(GEMMA, tmp_path / "target", scheme), **RANDOM).target
    weights = Weights(checkpoint, torch.device("cpu"), lambda _: None)

    def read(*spans):
        part = weights.matrix("layers.3.mlp.down_proj.weight", torch.float32, *spans)
        return part.expand() if scheme else part

    assert torch.equal(read(range(10, 50), range(48, 200)), read()[10:50, 48:200])
    assert read().std().item() == pytest.approx(384**-0.5, rel=0.1)
    assert (weights.read("norm.weight", torch.float32) - 1).abs().max() < 0.2


def test_an_output_file_tells_random_weights_and_an_fp8_cache_from_the_real_thing():
    settings, requests = [{}, RANDOM, {"kv_cache_dtype": "float8"}], [Request("Hi", Params())]
    assert len({fingerprints(plan(GEMMA, **each), requests)[0] for each in settings}) == 3
