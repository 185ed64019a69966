"""Small random models with latent attention, saved as their publishers save them."""

import copy
import json
import re
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, Mistral4Config, Mistral4ForCausalLM

from tests.support import GEMMA

LATENT = {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
SIZES = LATENT | {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
}
DEEPSEEK_ROPE = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}}
# With few heads, ReLU leaves many keys tied at zero, and transformers settles ties its own way.
INDEXER = {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 20}


def perturbed(build, seed=0):
    """No norm, bias or scale is neutral, and every matrix is large enough to matter."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        module = build()
        for name, weight in module.state_dict().items():
            if "norm" in name and name.endswith("weight"):
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(0, 0.15)
    return module.eval().requires_grad_(False)


def deepseek(folder, model_type="deepseek_v3", **changes):
    sizes = copy.deepcopy(SIZES | EXPERTS | DEEPSEEK_ROPE | changes)
    config = AutoConfig.for_model(model_type, **sizes, eos_token_id=None)
    model = perturbed(lambda: AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    shutil.copyfile(GEMMA / "tokenizer.json", folder / "tokenizer.json")
    return folder, model


def to_fp8(weight, block):
    """Codes, a scale for each block, and the values that they stand for."""
    (outputs, inputs), (rows, columns) = weight.shape, block
    padded = F.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    scales = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)) / 448
    spread = torch.kron(scales, torch.ones(block))[:outputs, :inputs]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def mistral_config(apply_scale=False, **changes):
    gain = {"mscale": 1.0, "mscale_all_dim": 1.0} if apply_scale else {"attention_factor": 1.0}
    sizes = SIZES | EXPERTS | {"n_group": 1, "topk_group": 1} | changes
    rope = YARN | gain | {"llama_4_scaling_beta": 0.4}
    return Mistral4Config(**sizes, rope_parameters=rope, attn_implementation="eager")


def mistral_params(config):
    rope = config.rope_parameters
    original = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
    return LATENT | {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "head_dim": 20,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_attention_heads,
        "rope_theta": rope["rope_theta"],
        "norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "tied_embeddings": False,
        "max_position_embeddings": config.max_position_embeddings,
        "llama_4_scaling": original | {"beta": rope["llama_4_scaling_beta"]},
        "yarn": {
            **original,
            "factor": rope["factor"],
            "apply_scale": "mscale" in rope,
            "beta": rope["beta_fast"],
            "alpha": rope["beta_slow"],
        },
        "moe": {
            "route_every_n": 1,
            "first_k_dense_replace": config.first_k_dense_replace,
            "num_experts": config.n_routed_experts,
            "num_experts_per_tok": config.num_experts_per_tok,
            "num_expert_groups": 1,
            "num_expert_groups_per_tok": 1,
            "routed_scale": config.routed_scaling_factor,
            "expert_hidden_dim": config.moe_intermediate_size,
            "num_shared_experts": config.n_shared_experts,
        },
    }


_MISTRAL_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(q|kv)_a_layernorm": r"attention.\1_a_norm",
    r"self_attn\.(\w+)_proj": r"attention.w\1",
    r"mlp\.(\w+_proj)": r"feed_forward.\1",
    r"mlp\.": "",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def mistral_tensors(module):
    """Views of the module's own weights, by Mistral's names."""
    split = {}
    for name, tensor in module.state_dict().items():
        stem, _, leaf = name.rpartition(".")
        if not stem.endswith(".experts"):
            split[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                split[f"{stem}.{index}.{part}.weight"] = matrix
    for old, new in _MISTRAL_NAMES.items():
        split = {re.sub(old, new, name): tensor for name, tensor in split.items()}
    return split


def quantize_for_mistral(tensors, block=None):
    """With one scale a matrix, or else as compressed-tensors. The given weights are rounded too."""
    stored = dict(tensors)
    for name, weight in tensors.items():
        if re.search(r"\.(w\d|wo|wq_b|wkv_b)\.|eagle_linear", name):
            stem = name.removesuffix("weight")
            stored[name], scales, values = to_fp8(weight, block or weight.shape)
            weight.copy_(values)
            if block:
                stored[f"{stem}weight_scale"] = scales
            else:
                stored |= {f"{stem}qscale_weight": scales[0, 0], f"{stem}qscale_act": scales[0, 0]}
    if not block:
        return stored, {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": block}
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"FP8_BLOCK": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["re:.*kv_a_proj_with_mqa$", "re:.*q_a_proj$", "re:.*gate$", "lm_head"],
    }
    return stored, {"quantization_config": config}


def save_for_mistral(folder, params, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    files = [f"consolidated-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["consolidated.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({n: t.clone() for n, t in tensors.items() if places[n] == file}, folder / file)
    if shards > 1:
        index = json.dumps({"weight_map": places})
        (folder / "consolidated.safetensors.index.json").write_text(index)
    return folder


def mistral(folder, block=None, **changes):
    config = mistral_config(**changes)
    model = perturbed(lambda: Mistral4ForCausalLM(config))
    tensors, params = mistral_tensors(model), mistral_params(config)
    if block:
        tensors, quantization = quantize_for_mistral(tensors, block)
        params |= quantization
    tensors["vision_encoder.ln_pre.weight"] = torch.ones(8)
    save_for_mistral(folder, params, tensors, shards=2)
    shutil.copyfile(GEMMA / "tokenizer.json", folder / "tokenizer.json")
    return folder, model
