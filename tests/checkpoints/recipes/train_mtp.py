"""Train glm4-moe-tiny and its three MTP modules together, using transformers' modules only.

Usage: python tests/checkpoints/recipes/train_mtp.py [OUTPUT_FOLDER]

The text is Python's `pydoc_data`, in gemma4-tiny's tokens. The seed and the step count are fixed,
but another CPU or Python release makes other weights.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from transformers.modeling_layers import MtpModel

CHECKPOINTS = Path(__file__).parents[1]
MODULES, STEPS, BATCH, LENGTH = 3, 450, 8, 96
CONFIG = transformers.Glm4MoeConfig(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    attention_bias=True,
    use_qk_norm=True,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    max_position_embeddings=1024,
    num_nextn_predict_layers=MODULES,
)


def loss_of(model, mtp, ids):
    """The target learns the text, and each module what the target makes of the same text."""
    hidden = model.model(ids[:, :LENGTH], use_cache=False).last_hidden_state
    logits = model.lm_head(hidden)
    loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    chances, hidden = logits.detach().softmax(-1), hidden[:, :-MODULES]
    positions = torch.arange(LENGTH - MODULES)
    for depth in range(MODULES):
        ahead = positions + depth + 1
        hidden = mtp.forward_layer(depth, hidden, positions[None], None, input_ids=ids[:, ahead])
        guesses = model.lm_head(hidden).flatten(0, 1)
        loss = loss + 0.2 * F.cross_entropy(guesses, chances[:, ahead].flatten(0, 1))
    return loss


def main():
    output = Path(sys.argv[1]) if len(sys.argv) > 1 else CHECKPOINTS
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS / "gemma4-tiny")
    # Words only: the rules of its tables would be predicted by any drafter.
    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics[name] for name in sorted(topics)))
    text = torch.tensor(tokenizer.encode(" ".join(words)))
    model = transformers.Glm4MoeForCausalLM(CONFIG)
    mtp = MtpModel(model, MODULES)
    for name, weight in mtp.layers.named_parameters():
        if weight.ndim > 1:  # MtpModel leaves routers and experts as it found the memory
            torch.nn.init.normal_(weight, std=0.1 if "eh_proj" in name else 0.02)
    optimizer = torch.optim.AdamW([*model.parameters(), *mtp.layers.parameters()], 0, (0.9, 0.95))
    for step in range(STEPS):
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1))
        loss = loss_of(model, mtp, text[starts + torch.arange(LENGTH + 1)])
        loss.backward()
        optimizer.param_groups[0]["lr"] = 0.008 * min((step + 1) / 20, 1 - step / STEPS)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 49:
            print(f"step {step + 1}: loss {loss.item():.2f}", flush=True)

    for module in mtp.layers:  # on disk, the modules follow the target's layers
        block = module.mtp_block
        block.enorm, block.hnorm, block.eh_proj = module.enorm, module.hnorm, module.eh_proj
        block.shared_head = torch.nn.ModuleDict({"norm": module.post_norm})
        model.model.layers.append(block)
    model.bfloat16().save_pretrained(output / "glm4-moe-tiny")
    (output / "glm4-moe-tiny" / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
