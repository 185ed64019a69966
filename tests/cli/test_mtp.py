"""`check`, `bench` and `plan` with `--method mtp`."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models.mtp_models import TRAINED
from tests.support import GEMMA

ENGINE = "--target", TRAINED, "--tokenizer-path", GEMMA, "--method", "mtp", "--runtime", "local"
_SHARED = {"head_dim": 128, "max_position_embeddings": 131072, "num_nextn_predict_layers": 1}
PUBLISHED = {  # GLM-4.5, K-EXAONE-236B-A23B and Nemotron 3 Super, with their billions of weights
    "glm4_moe": (355, {
        "vocab_size": 151552, "hidden_size": 5120, "intermediate_size": 12288,
        "num_hidden_layers": 92, "num_attention_heads": 96, "num_key_value_heads": 8,
        "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 3,
        "n_routed_experts": 160, "num_experts_per_tok": 8, "moe_intermediate_size": 1536,
    }),
    "exaone_moe": (236, {
        "vocab_size": 153600, "hidden_size": 6144, "intermediate_size": 18432,
        "num_hidden_layers": 48, "num_attention_heads": 64, "num_key_value_heads": 8,
        "sliding_window": 128, "sliding_window_pattern": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    }),
    "nemotron_h": (120, {
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 2688,
        "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
        "num_attention_heads": 32, "num_key_value_heads": 2, "n_routed_experts": 512,
        "num_experts_per_tok": 22, "moe_intermediate_size": 2688, "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    }),
}  # fmt: skip


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    path, texts = tmp_path / "prompts.jsonl", ("The return statement", "A class definition")
    path.write_text("\n".join(json.dumps({"prompt": text, "raw": True}) for text in texts))
    return "--prompts", path, "--max-tokens", 24, "--json"


def test_check_describes_the_modules_and_tries_the_other_state(run, prompts):
    code, out, _ = run("check", *ENGINE, *prompts, "--max-context", 0)
    report = json.loads(out)
    assert (code, report["wiring"]["method"], report["chain"]) == (0, "mtp", 3)
    assert all(depth["accepted"] for depth in report["depths"])
    configured, other = report["wirings"]
    assert other["options"] == {"final_norm": False} and other["logprob"] != configured["logprob"]


def test_bench_has_an_arm_for_the_modules(run, prompts, monkeypatch):
    monkeypatch.setattr("dist_specdec.cli.bench._ceiling", lambda ranks: None)
    rows = json.loads(run("bench", *ENGINE, *prompts, "--chain", 3).out)["rows"]
    assert {(row["draft"], row["tau"] > 1) for row in rows} == {(None, False), ("mtp", True)}
    assert all(row["identical"] == row["requests"] for row in rows)


@pytest.mark.parametrize("family", PUBLISHED)
def test_plan_fits_the_published_size_on_eight_ranks(family, run, tmp_path):
    billions, sizes = PUBLISHED[family]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | sizes | _SHARED))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(tmp_path)
        ).num_parameters()
    assert count == pytest.approx(billions * 1e9, rel=0.01)
    flags = "--method", "mtp", "--tp", 8, "--memory", "140GB", "--json"
    code, out, _ = run("plan", "--target", tmp_path, *flags)
    found = json.loads(out)
    assert (code, found["batch"]) == (0, 32)
    # Routers, latent projections and scarce KV heads are held more than once.
    assert 1 < sum(rank["target_bytes"] for rank in found["ranks"]) / (2 * count) < 1.04
    assert all(0 < rank["draft_bytes"] < rank["target_bytes"] / 20 for rank in found["ranks"])
