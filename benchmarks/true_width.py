"""A sliding and a full layer at gemma4-31B's true width and vocabulary, against transformers.

    python benchmarks/true_width.py [FOLDER]

Both run in fp32 on the CPU, on random weights with norms and scalars far from 1. The prompt is
longer than the window; the engine prefills it in chunks and then decodes. Every logit of the last
prompt row and of the decoded rows is compared, at TP 1 and 2. It needs the dev extra, 16 GB of
memory, and 5 GB of disk in a temporary folder under FOLDER.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from safetensors import safe_open
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from dist_specdec.layers.vocabulary import Vocabulary
from tests.builders import random_ids, threaded
from tests.support import GEMMA

TEXT = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
PROMPT = random_ids(1100, high=TEXT["vocab_size"])
NEW_TOKENS, TOLERANCE = 4, 1e-3


def empty_model():
    from transformers import Gemma4ForCausalLM, Gemma4TextConfig

    with torch.device("meta"):
        return Gemma4ForCausalLM(Gemma4TextConfig(**TEXT)).eval().requires_grad_(False)


def write(folder):
    torch.manual_seed(0)
    tensors = {}
    for name, like in empty_model().model.state_dict().items():
        tensor = tensors[f"model.{name}"] = torch.empty(like.shape, dtype=torch.bfloat16)
        if like.ndim == 2:
            for part in tensor.split(1024):
                part.copy_(torch.randn(part.shape) * like.shape[1] ** -0.5)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.uniform_(0.15, 0.5)  # scores are unscaled; this lets many keys count
        else:
            tensor.uniform_(0.5, 1.5)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4_text", **TEXT}))


def engine_logits(folder, tp):
    """The tokens, and the rows of logits that they were chosen from."""
    found, logits = {}, Vocabulary.logits

    def watched(vocabulary, hidden):
        rows = logits(vocabulary, hidden)
        found.setdefault(int(vocabulary.local_ids[0]), []).append(rows.clone())
        return rows

    options = {"tp": tp, "tokenizer_path": GEMMA, "max_seq_len": 2048, "max_batch_tokens": 256}
    with mock.patch.object(Vocabulary, "logits", watched), threaded(folder, **options) as (llm, _):
        result = llm.generate(PROMPT, max_tokens=NEW_TOKENS, ignore_eos=True)
    shards = [torch.cat(found[first])[-NEW_TOKENS:] for first in sorted(found)]
    return result.token_ids, torch.cat(shards, 1).numpy()


def transformers_logits(folder, tokens):
    model = empty_model()
    decoder, weights = model.model, {}
    for name in decoder.state_dict():
        with safe_open(folder / "model.safetensors", "pt") as opened:
            weights[name] = opened.get_tensor(f"model.{name}").float()
    decoder.load_state_dict(weights, assign=True)
    # Neither of these is in a state dict, so they are still on the meta device.
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config)
    decoder.embed_tokens.embed_scale = torch.tensor(decoder.embed_tokens.scalar_embed_scale)
    model.lm_head.weight = decoder.embed_tokens.weight
    ids = torch.tensor([PROMPT + tokens[:-1]])
    with torch.inference_mode():
        return model(input_ids=ids, use_cache=False, logits_to_keep=NEW_TOKENS).logits[0].numpy()


def alone(function, *arguments):
    """In a process of its own, so that no two models are ever in memory together."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(parent=None):
    start, passed = time.perf_counter(), True
    with tempfile.TemporaryDirectory(dir=parent) as name:
        alone(write, folder := Path(name))
        runs = {tp: alone(engine_logits, folder, tp) for tp in (1, 2)}
        wanted = alone(transformers_logits, folder, runs[1][0])
    for tp, (tokens, logits) in runs.items():
        error, same = abs(logits - wanted).max(), tokens == wanted.argmax(1).tolist()
        passed &= same and error < TOLERANCE
        print(f"TP {tp}: largest logit error {error:.1e}; same tokens: {same}")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"{wanted.size} logits from {wanted.min():.1f} to {wanted.max():.1f}")
    print(f"{time.perf_counter() - start:.0f} s; peak resident memory {peak:.1f} GB")
    return not passed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
