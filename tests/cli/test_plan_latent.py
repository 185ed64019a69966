"""`plan` on the published configs of the MLA models, against their published sizes."""

import json
import math

import pytest

from dist_specdec.planning.memory import shard_bytes
from tests.builders import plan

LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 10000,
}
V3 = LATENT | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
V32 = V3 | {"model_type": "deepseek_v32", "index_topk": 2048, "index_head_dim": 128}
MOE = {"num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096}
MISTRAL = LATENT | {
    "dim": 7168,
    "n_layers": 61,
    "hidden_dim": 16384,
    "n_heads": 128,
    "norm_eps": 1e-6,
    "vocab_size": 131072,
    "max_position_embeddings": 294912,
    "moe": MOE | {"num_shared_experts": 1, "first_k_dense_replace": 3},
    "quantization": {"qformat_weight": "fp8_e4m3"},
}


def written(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / ("params.json" if "dim" in config else "config.json")).write_text(json.dumps(config))
    return folder


@pytest.fixture
def planning(tmp_path, run):
    def planning(config, *flags):
        target = written(tmp_path / "target", config)
        return json.loads(run("plan", "--target", target, "--json", "--tp", 8, *flags).out)

    return planning


def test_v3_has_671b_parameters_of_which_a_token_reads_37b(tmp_path):
    target = plan(written(tmp_path, V3), load_format="random").target
    count = sum(math.prod(tensor.shape) for tensor in target.tensors.values())
    assert count == pytest.approx(671e9, abs=0.1e9)
    widened = 58 * 256 * 7168  # the routers are held in four bytes a value
    read = shard_bytes(target, "bfloat16", 0, 1, rows=1) / 2 - widened
    assert read == pytest.approx(37e9, abs=0.5e9)


def test_v3_in_fp8_needs_more_than_eight_h100s(planning):
    found = planning(V3 | FP8)
    assert not found["fits"]
    # A scale of 4 bytes for 128 weights; each rank has all of the two matrices that make latents.
    assert found["ranks"][0]["target_bytes"] == pytest.approx(
        671e9 / 8 * 33 / 32 + 1.6e9, rel=0.005
    )


def test_v3_in_groups_holds_as_much_as_in_slices_and_an_expert_more_for_each_spare(planning):
    config = V3 | FP8 | {"num_hidden_layers": 5}  # two with experts
    sliced = planning(config)
    grouped = planning(config, "--expert-parallel", 8, "--spare-experts", 4)
    spares = 2 * 3 * 2048 * 7168 * 33 // 32
    added = [rank["target_bytes"] - sliced["ranks"][0]["target_bytes"] for rank in grouped["ranks"]]
    assert added == [spares] * 4 + [0] * 4
    assert "busiest group" in grouped["caveat"]


def test_v32s_speed_counts_the_routed_experts_and_the_chosen_keys(planning):
    flags = "--memory", "139GiB", "--kv-cache-memory", "30GiB", "--context", "100000"
    found = planning(V32 | FP8, *flags)
    assert found["batch"] == 30 * 2**30 // (100_000 * 61 * (512 + 64 + 128) * 2)
    idle = 58 * (256 - 8) * 3 * 2048 * 7168 * 33 / 32 / 8 + 129280 * 7168 * 2 / 8
    kv = 61 * 2 * (100_000 * 128 + 2048 * (512 + 64))
    read = found["ranks"][0]["target_bytes"] - idle + kv
    assert found["plain_tokens_per_s"] == pytest.approx(3000e9 / read, rel=0.001)


def test_mistral_large_3_and_its_head_fit_eight_h200s(planning, tmp_path):
    head = MISTRAL | {"n_layers": 1, "moe": MOE | {"num_shared_experts": 1}}
    found = planning(MISTRAL, "--draft", written(tmp_path / "head", head), "--memory", "139GiB")
    assert found["fits"]
    assert found["ranks"][0]["target_bytes"] == pytest.approx(673e9 / 8 + 1.6e9, rel=0.005)
    assert found["ranks"][0]["draft_bytes"] == pytest.approx(12e9 / 8 + 0.4e9, rel=0.05)
    # Four rows choose nearly four times the experts of one.
    assert 0.3 < found["rounds_per_s"] / found["plain_tokens_per_s"] < 0.6
