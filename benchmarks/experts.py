"""Decoding with experts at Gemma 4 26B-A4B's true width, against dense steps and transformers.

    python benchmarks/experts.py FOLDER [TURNS]

The model is a tenth of the 26B: three layers and a tenth of the vocabulary, with random weights in
bf16. It takes turns with two dense twins of ours, and with transformers on its file and tokens.

- `bare` has no experts. What a step takes beyond it is charged to the experts, routing included.
- `wide` has an MLP that is wider by a token's experts, so its step reads as many bytes.

Tokens are sampled, so the routing varies. It needs the dev extra, 12 GB of memory, and 7 GB of disk
in FOLDER, where the weights stay for the next run.
"""

import json
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))

import dist_specdec
from benchmarks import true_width
from tests.builders import random_ids
from tests.support import GEMMA

BARE = true_width.TEXT | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "vocab_size": 26240,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
}
EXPERTS, CHOSEN, FEATURES = 128, 8, 704
ROUTED = {"num_experts": EXPERTS, "top_k_experts": CHOSEN, "moe_intermediate_size": FEATURES}
MODELS = {
    "experts": BARE | ROUTED | {"enable_moe_block": True},
    "wide": BARE | {"intermediate_size": BARE["intermediate_size"] + CHOSEN * FEATURES},
    "bare": BARE,
}
OPTIONS = {"runtime": "local", "device": "cpu", "dtype": "bfloat16", "tokenizer_path": GEMMA}
OPTIONS |= {"max_seq_len": 1024, "max_batch": 1, "max_batch_tokens": 512, "prefix_cache": False}
SAMPLED = {"temperature": 4.0, "ignore_eos": True}  # hot, or a tied head would repeat its input
THEIR_WAYS = "eager", "grouped_mm"  # transformers' third, batched_mm, copies each chosen expert
PROMPT_TOKENS, STEPS = 4, 16
PREFILL_TOKENS, PREFILL_TURNS = 512, 3


def write(folder, config):
    from transformers import Gemma4TextConfig, Gemma4TextModel

    with torch.device("meta"):
        shapes = Gemma4TextModel(Gemma4TextConfig(**config)).state_dict()
    torch.manual_seed(0)
    tensors = {f"model.{name}": random_like(name, like.shape) for name, like in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4_text", **config}))


def random_like(name, shape):
    if len(shape) == 3:  # rotations of one matrix, since drawing all experts would take minutes
        first = random_like(name, shape[1:])
        return torch.stack([first.roll(expert, 1) for expert in range(shape[0])])
    if len(shape) == 2:
        return (torch.randn(shape) * shape[1] ** -0.5).bfloat16()
    is_head_norm = name.endswith(("q_norm.weight", "k_norm.weight"))
    return torch.empty(shape).uniform_(*(0.15, 0.5) if is_head_norm else (0.5, 1.5)).bfloat16()


@torch.inference_mode()
def their_steps(model, prompt, tokens):
    """transformers' seconds a step on these tokens, with no sampling, and its logits."""
    output = model(torch.tensor([prompt]))
    logits, began = [output.logits[0, -1]], time.perf_counter()
    for token in tokens[:-1]:
        output = model(torch.tensor([[token]]), cache=output.cache)
        logits.append(output.logits[0, -1])
    return (time.perf_counter() - began) / len(tokens[:-1]), torch.stack(logits).float()


def describe_agreement(engine, model):
    """One untimed answer: whether both compute the same, and how much its routing varies."""
    prompt, choices = random_ids(PROMPT_TOKENS), defaultdict(list)
    result = engine.generate(prompt, max_tokens=4 * STEPS, seed=0, logprobs=0, **SAMPLED)
    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(
                layer.experts.register_forward_pre_hook(
                    lambda experts, inputs: choices[experts].append(set(inputs[1][-1].tolist()))
                )
            )
        _, logits = their_steps(model, prompt, result.token_ids)
    theirs = logits.log_softmax(1)[range(len(logits)), result.token_ids]
    ours = torch.tensor([entry.logprob for entry in result.logprobs])
    again = [len(a & b) for steps in choices.values() for a, b in pairwise(steps)]
    used = [len(set.union(*steps)) for steps in choices.values()]
    gap = (ours - theirs).abs().median()  # bf16's rounding may change which expert comes eighth
    print(f"Log-probabilities differ from transformers' by a median of {gap:.3f}")
    print(f"{len(ours)} steps use {used} of each layer's {EXPERTS} experts")
    print(f"{sum(again) / len(again):.1f} of a step's {CHOSEN} were in the step before")


def decoding_turn(engines, model, turn):
    """Each contestant's seconds a step."""
    prompt, seconds = random_ids(PROMPT_TOKENS, turn), {}
    results = {
        name: engine.generate(prompt, max_tokens=1 + STEPS, seed=turn, **SAMPLED)
        for name, engine in engines.items()
    }
    for way in THEIR_WAYS:
        model.set_experts_implementation(way)
        seconds[way], _ = their_steps(model, prompt, results["experts"].token_ids)
    return seconds | {name: 1 / each.stats.decode_tokens_per_s for name, each in results.items()}


def prefill_seconds(engine, turn):
    began = time.perf_counter()
    engine.generate(random_ids(PREFILL_TOKENS, turn, high=BARE["vocab_size"]), max_tokens=1)
    return time.perf_counter() - began


def report(what, values):
    low, _, high = quantiles(values)
    print(f"{what}: {median(values):.2f} ({low:.2f} to {high:.2f})")


def main(parent, turns="11"):
    from transformers import Gemma4ForCausalLM

    for name, config in MODELS.items():
        if not Path(parent, name, "config.json").exists():
            write(Path(parent, name), config)
    model = Gemma4ForCausalLM.from_pretrained(Path(parent, "experts"), dtype=torch.bfloat16).eval()
    for weight in model.parameters():  # they are mapped from the file: fault all pages in
        weight.detach().max()
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(dist_specdec.start(Path(parent, name), **OPTIONS))
            for name in MODELS
        }
        size = {name: each.status().ranks[0].weight_bytes / 1e9 for name, each in engines.items()}
        describe_agreement(engines["experts"], model)
        _, *steps = (decoding_turn(engines, model, turn) for turn in range(1 + int(turns)))
        _, *prefills = (
            prefill_seconds(engines["experts"], turn) / prefill_seconds(engines["wide"], turn)
            for turn in range(1 + PREFILL_TURNS)
        )

    print("GB a step:", ", ".join(f"{name} {each:.3f}" for name, each in size.items()))
    print(f"Medians of {turns} turns, with quartiles")
    for name in steps[0]:
        report(f"ms a step, {name}", [1e3 * turn[name] for turn in steps])

    def added_rates(name):
        return [(size[name] - size["bare"]) / (turn[name] - turn["bare"]) for turn in steps]

    chosen = added_rates("experts")
    report("GB/s of the chosen experts", chosen)
    for name, rates in (
        ("the dense step", [size["wide"] / turn["wide"] for turn in steps]),
        ("the dense MLP's added features", added_rates("wide")),
    ):
        report(f"GB/s of {name}", rates)
        report("  the experts' over that", [a / b for a, b in zip(chosen, rates, strict=True)])
    for way in THEIR_WAYS:
        report(f"Our speed over transformers' {way}", [t[way] / t["experts"] for t in steps])
    report(f"A prefill of {PREFILL_TOKENS} tokens, in the dense twin's times", prefills)


if __name__ == "__main__":
    main(*sys.argv[1:])
