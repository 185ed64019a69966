"""Small random models built like Gemma 4's 26B, E2B and E4B, their assistants, and true sizes."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models.dense_models import (
    SIZES,
    WINDOW,
    perturb,
    random_multimodal_model,
    random_text_model,
)


def layer_types(count, period):
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(count)]


_HEADS = {"sliding_window": WINDOW, "global_head_dim": 32}
_COMMON = _HEADS | {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 1024}
_SMALL = {
    "26B": {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 48,
    },
    # The last layer with a cache is a full one, and the last sliding one is not the first.
    "E2B": {
        "num_hidden_layers": 6,
        "layer_types": layer_types(6, 3),
        "num_key_value_heads": 1,
        "hidden_size_per_layer_input": 24,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
    },
    # Here it is a sliding one, and the table has spare rows.
    "E4B": {
        "num_hidden_layers": 6,
        "layer_types": layer_types(6, 2),
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 1100,
        "num_kv_shared_layers": 1,
    },
}
KINDS = list(_SMALL)
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_MEDIA = {
    "vision_config": _ENCODER
    | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
    | {"patch_size": 2, "position_embedding_size": 4},
    "audio_config": _ENCODER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
}

_TRUE = {
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_attention_heads": 8,
    "final_logit_softcapping": 30.0,
}
# Second-hand: these sizes are from other engines' tests, and not from the published configs.
TRUE_SIZES = {
    "E2B": _TRUE
    | {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
    | {"num_hidden_layers": 35, "layer_types": layer_types(35, 5)}
    | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "E4B": _TRUE
    | {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2}
    | {"num_hidden_layers": 42, "layer_types": layer_types(42, 6), "num_kv_shared_layers": 18},
}


def random_gemma(kind, folder):
    """E2B is beside image and audio encoders, as it is published. The others are text alone."""
    text = _COMMON | _SMALL[kind]
    if kind == "E2B":
        return random_multimodal_model("gemma4", folder, text, **_MEDIA)
    return random_text_model("gemma4_text", folder, **text)


def random_assistant(kind, folder):
    """An assistant for `random_gemma`. Those of E2B and E4B have centroids and fewer heads."""
    heads = ("attention_k_eq_v", "num_global_key_value_heads", "num_key_value_heads")
    text = SIZES | _HEADS | {key: value for key, value in _SMALL[kind].items() if key in heads}
    text |= {"hidden_size": 40, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    if kind != "26B":
        text["num_attention_heads"] //= 2
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=text | {"layer_types": layer_types(2, 2)},
        backbone_hidden_size=SIZES["hidden_size"],
        use_ordered_embeddings=kind != "26B",
        num_centroids=32,
        centroid_intermediate_top_k=12,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(config)
        perturb(model)
        if config.use_ordered_embeddings:
            model.masked_embedding.token_ordering.copy_(torch.randperm(SIZES["vocab_size"]))
    model.save_pretrained(folder)
    return folder
