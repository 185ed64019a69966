"""What a change does to latent attention: `against_checkout.py`, on a model that is mostly that.

    git worktree add ../before HEAD~1
    python benchmarks/latent_attention.py ../before [TURNS]

The weights are random. Each head has DeepSeek-V3's widths, and there are as many as one of 8 ranks
holds. The MLPs are small and dense.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from against_checkout import compare

TOKENIZER = Path(__file__).parents[1] / "tests/checkpoints/gemma4-tiny/tokenizer.json"
MODEL = {
    "model_type": "deepseek_v3",
    "vocab_size": 1024,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "n_routed_experts": 256,  # these three are required, but no layer has experts
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
}
ENGINE = {"load_format": "random", "dtype": "bfloat16", "runtime": "local", "max_batch": 1}


def request(context: int, tokens: int) -> dict[str, object]:
    return {"prompt": [n % MODEL["vocab_size"] for n in range(context)], "max_tokens": tokens}


CASES = {
    "a step at 16": request(16, 33),
    "a step at 2048": request(2048, 33),
    "a prefill of 256": request(256, 1),
}


def main(other: str, turns: str = "4") -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(TOKENIZER, folder)
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        config = Path(folder, "engine.yaml")
        config.write_text(json.dumps(ENGINE | {"target": folder}))
        compare(Path(other), config, int(turns), CASES)


if __name__ == "__main__":
    main(*sys.argv[1:])
