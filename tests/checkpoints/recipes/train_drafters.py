"""Train gemma4-tiny's assistant and DFlash drafter, using transformers' and dflash's modules only.

Usage: python tests/checkpoints/recipes/train_drafters.py [OUTPUT_FOLDER]

Both learn the target's greedy replies. Seeds and step counts are fixed, but another CPU or Python
release (whose `pydoc_data` gives the prompts) makes other weights.
"""

import json
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature

CHECKPOINTS = Path(__file__).parents[1]
TARGET = CHECKPOINTS / "gemma4-tiny"
LENGTH, PROMPT_LENGTHS, PER_LENGTH = 96, (24, 32, 40, 48), 256
STEPS, BATCH, UNROLLED, ANCHORS = 450, 16, 3, 12
IGNORED, TAPPED = -100, [1, 5, 9]  # as z-lab counts: the outputs of these layers


@torch.no_grad()
def make_data(target):
    """Tensors whose first dimension is the conversation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    closing = tokenizer.encode("<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")[1:]

    def prompt(length):
        topic = random.choice(sorted(topics))
        ask = random.choice(["Explain {}.", "What is {}?", "Tell me about {}."]).format(topic)
        words = topics[topic].replace("*", "").split() * 60
        start = random.randrange(len(words) // 60)
        text = " ".join([ask, *words[start : start + 50]])
        return tokenizer.encode(f"<|turn>user\n{text}")[: length - len(closing)] + closing

    parts = []
    for length in PROMPT_LENGTHS:
        prompts = torch.tensor([prompt(length) for _ in range(PER_LENGTH)])
        ids = target.generate(prompts, do_sample=False, max_length=LENGTH)
        ids = F.pad(ids, (0, LENGTH - ids.shape[1]))
        seen = target.model.language_model(
            ids, use_cache=False, output_hidden_states=True, return_shared_kv_states=True
        )
        part = {
            "ids": ids,
            "labels": ids.masked_fill((ids == 0) | (torch.arange(LENGTH) < length), IGNORED),
            "final": seen.last_hidden_state,
            "taps": extract_context_feature(seen.hidden_states, TAPPED),
        }
        for kind in ("sliding_attention", "full_attention"):
            part[kind] = torch.stack(seen.shared_kv_states[kind], 1)
        parts.append(part)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def new_assistant():
    text = json.loads((TARGET / "config.json").read_text())["text_config"] | {
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "final_logit_softcapping": None,
        "use_bidirectional_attention": None,
        "vocab_size_per_layer_input": 0,
        "dtype": "float32",
    }
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=96)
    model = transformers.Gemma4AssistantForCausalLM(config)
    for layer, scalar in zip(model.model.layers, (0.8, 1.25, 0.6), strict=True):
        layer.layer_scalar.fill_(scalar)
    return model


def assistant_loss(model, target, batch):
    """A chain from every position at once. Its steps all have the first one's position and keys."""
    positions = torch.arange(min(PROMPT_LENGTHS), LENGTH - UNROLLED)
    age = (positions[:, None] - torch.arange(LENGTH))[None, None]
    window = model.config.text_config.sliding_window
    masks = {"full_attention": age > 0, "sliding_attention": (age > 0) & (age < window)}
    shared = {kind: batch[kind].unbind(1) for kind in masks}
    state, loss = batch["final"][:, positions - 1], 0
    for depth in range(UNROLLED):
        embedded = target.get_input_embeddings()(batch["ids"][:, positions + depth])
        hidden = model.model(
            inputs_embeds=model.pre_projection(torch.cat([embedded, state], -1)),
            attention_mask=masks,
            position_ids=positions[None],
            shared_kv_states=shared,
            use_cache=False,
        ).last_hidden_state
        state, labels = model.post_projection(hidden), batch["labels"][:, positions + depth + 1]
        loss += F.cross_entropy(model.lm_head(hidden).flatten(0, 1), labels.flatten()) / UNROLLED
    return loss


def new_dflash():
    config = transformers.Qwen3Config(
        vocab_size=1024,
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=3,
        head_dim=16,
        max_position_embeddings=4096,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=24,
        block_size=8,
        num_target_layers=12,
        final_logit_softcapping=30.0,
        dflash_config={"target_layer_ids": TAPPED, "mask_token_id": 4},
    )
    return DFlashDraftModel(config)


def dflash_loss(model, target, batch):
    """Several blocks a conversation. Each sees the context before its anchor, and itself."""
    size, context = model.block_size, torch.arange(LENGTH)
    starts = torch.randint(min(PROMPT_LENGTHS), LENGTH - size + 1, (ANCHORS,))
    anchors, offsets = starts.repeat_interleave(size), torch.arange(size).repeat(ANCHORS)
    positions, blocks = anchors + offsets, torch.arange(ANCHORS).repeat_interleave(size)
    keys = torch.cat([context, positions])
    full = torch.cat([context < anchors[:, None], blocks == blocks[:, None]], 1)
    age = positions[:, None] - keys
    sliding = full & (age >= 0) & (age < model.config.sliding_window)

    embed = target.get_input_embeddings()  # which multiplies by the root of the width
    x = embed(batch["ids"][:, positions].masked_fill(offsets > 0, model.mask_token_id))
    features = model.hidden_norm(model.fc(batch["taps"]))
    rotation = model.rotary_emb(x, keys[None])
    for layer in model.layers:
        mask = (sliding if layer.self_attn.sliding_window else full)[None, None]
        x = layer(features, x, mask, position_embeddings=rotation)
    masked = offsets > 0
    logits = model.compute_logits(model.norm(x[:, masked]), target.lm_head)
    labels = batch["labels"][:, positions[masked]]
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    weights = 0.7 ** offsets[masked] * (labels != IGNORED)  # later drafts are seldom reached
    return (losses * weights.flatten()).sum() / weights.sum()


def train(model, loss_of, target, data):
    matrices, others = [], []
    for name, weight in model.named_parameters():
        if weight.ndim == 1:  # far from 1, so that a test notices a norm that is skipped or swapped
            size = 0.4 if "q_norm" in name or "post_" in name else 1.0
            torch.nn.init.uniform_(weight, 0.6 * size, 1.4 * size)
        (matrices if weight.ndim == 2 and "embed" not in name else others).append(weight)
    optimizers = [
        torch.optim.Muon(matrices, 0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, weight_decay=0),
    ]
    for step in range(STEPS):
        chosen = torch.randint(len(data["ids"]), (BATCH,))
        loss = loss_of(model, target, {name: values[chosen] for name, values in data.items()})
        loss.backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 15, 1 - step / STEPS)
            optimizer.step()
            optimizer.zero_grad()
        if step % 50 == 49:
            print(f"{type(model).__name__} step {step + 1}: loss {loss.item():.2f}", flush=True)
    return model.bfloat16()


def main():
    output = Path(sys.argv[1]) if len(sys.argv) > 1 else CHECKPOINTS
    transformers.set_seed(0)
    target = transformers.Gemma4ForConditionalGeneration.from_pretrained(TARGET, dtype="float32")
    data = make_data(target.eval().requires_grad_(False))
    drafters = {
        "assistant": (new_assistant(), assistant_loss),
        "dflash": (new_dflash(), dflash_loss),
    }
    for name, (model, loss_of) in drafters.items():
        folder = output / f"gemma4-tiny-{name}"
        train(model, loss_of, target, data).save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
