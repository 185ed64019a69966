"""Small random dense models of any family, and comparing their logits with transformers'."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.builders import local, random_ids, threaded
from tests.models.oracles import WHOLE_ROWS, assert_matches
from tests.support import GEMMA

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
WINDOW = 20
PROMPT = random_ids(3 * WINDOW)


def random_text_model(model_type, folder, original_names=True, **config):
    """A text-only model with gemma4-tiny's tokenizer."""
    return _save(
        AutoConfig.for_model(model_type, **SIZES | config),
        folder,
        save_original_format=original_names,
    )


def random_multimodal_model(model_type, folder, text, original_names=True, **config):
    """A text stack beside media encoders, under the published tensor names or transformers' own."""
    whole = AutoConfig.for_model(model_type, text_config=SIZES | text, **config)
    return _save(whole, folder, save_original_format=original_names)


def _save(config, folder, **options):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = _auto_class(config).from_config(config)
        perturb(model)
    model.save_pretrained(folder, **options)
    shutil.copyfile(GEMMA / "tokenizer.json", folder / "tokenizer.json")
    return folder


def perturb(model):
    """Move every weight that starts at a neutral value."""
    for name, weight in model.state_dict().items():
        if "norm" in name or name.endswith("layer_scalar"):  # they start at 0 or at 1
            weight.add_(torch.rand_like(weight) - 0.5)
        elif name.endswith("per_expert_scale"):
            weight.uniform_(0.3, 2)
        elif name.endswith("router.scale"):  # so large that the experts' weights differ
            weight.uniform_(3, 12)
        elif name.endswith(".bias"):
            weight.normal_(0, 0.5)


def _auto_class(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def load(folder, dtype=torch.float32):
    """transformers' model, which must find all of its tensors."""
    auto = _auto_class(AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False)


def generate(folder, prompt=PROMPT, **options):
    with threaded(folder, **options) as (engine, _):
        return engine.generate(prompt, max_tokens=4, **WHOLE_ROWS)


def assert_runs_like_transformers(folder, degrees=(1, 2), **options):
    """At each TP degree, the log-probabilities after a prompt of three windows are theirs."""
    oracle = load(folder)
    for tp in degrees:
        assert_matches(generate(folder, tp=tp, **options), oracle)


def assert_drafts_for_itself(folder):
    """As its own draft model it has every draft accepted, up to and past the window."""
    with local(folder, draft=folder, chain=4) as engine:
        result = engine.generate(PROMPT[:9], max_tokens=31, **WHOLE_ROWS)
    assert result.stats.accepted == [6] * 4
    assert_matches(result, load(folder))
