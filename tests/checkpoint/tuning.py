"""Adapters that PEFT itself saves, with every trained value far from where it starts."""

import warnings

import torch

from tests.models.oracles import load


def tuned(model, seed=0, vocab=None, **config):
    """A `PeftModel` around `model`, which it changes. `vocab` resizes the embedding first."""
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        if vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    return model.eval()


def save_lora(base, folder, pickled=False, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tuned(load(base), **settings).save_pretrained(folder, safe_serialization=not pickled)
    return folder
