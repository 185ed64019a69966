"""Small random Qwen3 checkpoints."""

import shutil

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from tests.support import GEMMA


def random_qwen3(folder, seed=0, **config):
    """With gemma4-tiny's tokenizer, and weights large enough for all to matter."""
    sizes = {
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "rope_theta": 1e6,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = Qwen3ForCausalLM(Qwen3Config(**sizes | config))
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    shutil.copyfile(GEMMA / "tokenizer.json", folder / "tokenizer.json")
    return folder
