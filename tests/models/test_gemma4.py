"""Gemma 4's arithmetic, config spellings and prompts against transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, Gemma4ForCausalLM, Gemma4TextConfig

from tests.builders import (
    DROP,
    EMBEDDING,
    edit_json,
    local,
    read_json,
    read_tensors,
    threaded,
    variant,
)
from tests.models import oracles
from tests.models.oracles import WHOLE_ROWS, assert_matches
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPT = expected_cases(GEMMA_HEAD)[5]["prompt_ids"]  # twice the window


def run(folder, **options):
    with local(folder, **options) as engine:
        return engine.generate(PROMPT, max_tokens=8, **WHOLE_ROWS)


def test_the_per_layer_config_spelling_gives_the_same_logits(tmp_path, gemma_oracle):
    folder = variant(GEMMA, tmp_path / "model")
    AutoConfig.from_pretrained(GEMMA).save_pretrained(folder)
    text = read_json(folder / "config.json")["text_config"]
    assert "05" in text["per_layer_config"]
    assert not {"global_head_dim", "num_global_key_value_heads"} & text.keys()
    assert_matches(run(folder), gemma_oracle)


def test_a_flat_text_only_checkpoint_gives_the_same_logits_on_eight_ranks(tmp_path, gemma_oracle):
    stored = read_tensors(GEMMA)
    text = {n.replace(".language_model", ""): t for n, t in stored.items() if "language_" in n}
    config = read_json(GEMMA / "config.json")
    flat = dict.fromkeys(config, DROP) | config["text_config"]
    folder = variant(GEMMA, tmp_path / "model", flat, dict.fromkeys(stored, DROP) | text)
    with threaded(folder, tp=8) as (engine, _):
        assert_matches(engine.generate(PROMPT, max_tokens=2, **WHOLE_ROWS), gemma_oracle)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_layer_scalars_and_logits_past_the_soft_cap_match(kernels, tmp_path):
    norm = "model.language_model.norm.weight"
    changes = {norm: read_tensors(GEMMA)[norm] * 4}
    for layer, value in [(0, 0.05), (5, 3.0), (11, 0.3)]:
        changes[f"model.language_model.layers.{layer}.layer_scalar"] = torch.tensor([value])
    folder = variant(GEMMA, tmp_path / "model", tensors=changes)
    oracle = oracles.load(folder)
    assert 30 * (oracles.logits(oracle, PROMPT)[-1].max() / 30).atanh() > 30
    assert_matches(run(folder, kernels=kernels), oracle)


@pytest.mark.parametrize("keys_as_values", [True, False])
def test_the_31bs_head_sizes_match_with_and_without_a_value_projection(keys_as_values, tmp_path):
    config = read_json(GEMMA / "config.json")["text_config"] | {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": keys_as_values,
    }
    torch.manual_seed(0)
    model = Gemma4ForCausalLM(Gemma4TextConfig(**config)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:  # attention is unscaled, so large queries and keys would saturate it
            weight.uniform_(0.5, 1.5).mul_(0.25 if "self_attn" in name else 1)
    model.save_pretrained(tmp_path)
    assert_matches(run(tmp_path, tokenizer_path=GEMMA), model)
    edit_json(tmp_path / "config.json", {"per_layer_config": DROP, **config})
    assert_matches(run(tmp_path, tokenizer_path=GEMMA), model)


def test_a_stored_head_is_used_even_if_the_config_says_it_is_tied(tmp_path):
    head = read_tensors(GEMMA)[EMBEDDING].flip(0)
    folder = variant(GEMMA, tmp_path / "model", tensors={"lm_head.weight": head})
    assert_matches(run(folder), oracles.load(folder))


@pytest.mark.parametrize("tokenizer_adds_bos", [True, False])
def test_raw_and_chat_prompts_have_exactly_one_bos(tokenizer_adds_bos, tmp_path):
    folder, text = variant(GEMMA, tmp_path / "model"), "Explain string methods."
    if not tokenizer_adds_bos:
        edit_json(folder / "tokenizer.json", {"post_processor": None})
    template = "{{ bos_token }}<|turn>asker\n{{ messages[0].content }}<turn|>"
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = AutoTokenizer.from_pretrained(GEMMA)
    with local(folder) as engine:
        for prompt, raw, rendered in [
            (text, True, text),
            (f"<bos>{text}", True, text),
            (text, False, f"<|turn>asker\n{text}<turn|>"),
        ]:
            ids = engine.generate(prompt, raw=raw, max_tokens=1).prompt_token_ids
            assert ids == [2, *tokenizer.encode(rendered, add_special_tokens=False)]
