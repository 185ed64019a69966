"""The real 31B and its EAGLE-3 head, planned from headers and built on the meta device."""

import json
import struct
from collections import defaultdict

import pytest
import torch
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.layers.shard import Shard
from dist_specdec.models.gemma4.model import Gemma4
from dist_specdec.parallel.group import Group
from dist_specdec.planning.planner import lay_out
from dist_specdec.rank.loading import Rank
from tests.builders import edit_json, plan, read_json, variant
from tests.checkpoint.quantizing import group
from tests.support import GEMMA, GEMMA_HEAD

SHARED = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
}
TEXT = {
    **read_json(GEMMA / "config.json")["text_config"],
    **SHARED,
    "num_hidden_layers": 60,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "sliding_window": 1024,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
}
HEAD = {
    "embed_tokens.weight": (262144, 5376),
    "fc.weight": (5376, 16128),
    "layers.0.input_layernorm.weight": (5376,),
    "layers.0.hidden_norm.weight": (5376,),
    "layers.0.post_attention_layernorm.weight": (5376,),
    "layers.0.self_attn.q_proj.weight": (8192, 10752),
    "layers.0.self_attn.k_proj.weight": (4096, 10752),
    "layers.0.self_attn.v_proj.weight": (4096, 10752),
    "layers.0.self_attn.o_proj.weight": (5376, 8192),
    "layers.0.mlp.gate_proj.weight": (21504, 5376),
    "layers.0.mlp.up_proj.weight": (21504, 5376),
    "layers.0.mlp.down_proj.weight": (5376, 21504),
    "norm.weight": (5376,),
    "lm_head.weight": (32000, 5376),
}


def write_hollow(file, shapes):
    """A safetensors file of zeros that is all hole, and so takes no room."""
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, width = ("I64", 8) if name == "d2t" else ("BF16", 2)
        start, end = end, end + width * torch.Size(shape).numel()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with file.open("wb") as opened:
        opened.write(struct.pack("<Q", len(text)) + text)
        opened.truncate(opened.tell() + end)


@pytest.fixture(scope="module")
def text_tensors():
    with torch.device("meta"):
        model = Gemma4ForCausalLM(Gemma4TextConfig(**TEXT)).model
    return {f"model.language_model.{n}": tuple(t.shape) for n, t in model.state_dict().items()}


@pytest.fixture(scope="module")
def planned(text_tensors, tmp_path_factory):
    """The plan from each config spelling."""
    target = tmp_path_factory.mktemp("31b")
    (target / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": TEXT}))
    sizes = {f"transformer_layer_config.{key}": value for key, value in SHARED.items()}
    sizes |= {"draft_vocab_size": 32000, "eagle_aux_hidden_state_layer_ids": [2, 30, 57]}
    head = variant(GEMMA_HEAD, target / "head", sizes)
    options = {"draft": head, "tokenizer_path": GEMMA, "dtype": "auto", "kv_cache_memory": "8GiB"}
    try:
        write_hollow(target / "model.safetensors", text_tensors)
        write_hollow(head / "model.safetensors", HEAD | {"d2t": (32000,)})
        first = plan(target, **options)
        respelt = json.loads(Gemma4TextConfig(**TEXT).to_json_string())
        assert "global_head_dim" not in respelt
        edit_json(target / "config.json", {"text_config": respelt})
        return first, plan(target, **options)
    finally:
        for file in target.rglob("*.safetensors"):
            file.unlink()


def test_both_config_spellings_give_the_same_model(planned):
    assert planned[0] == planned[1]


def test_kv_takes_the_published_bytes_per_token(planned):
    groups = [each for each in planned[0].cache_groups if not each.draft]
    assert {g.window: g.page_bytes[0] / 16 / 1024 for g in groups} == {1024: 800, None: 80}


def expected_part(name, shape, rank, tp):
    """Megatron's layout, with whole KV heads replicated where the ranks outnumber them."""
    part = [range(size) for size in shape]
    if len(shape) == 2:
        axis = int(name.endswith(("o_proj.weight", "down_proj.weight", "fc.weight")))
        pieces = min(tp, 4) if "k_proj" in name and shape[0] == 4 * 512 else tp
        size, piece = shape[axis] // pieces, rank * pieces // tp
        assert size * pieces == shape[axis]
        part[axis] = range(piece * size, (piece + 1) * size)
    return part


@pytest.mark.parametrize("tp", [1, 2, 4, 8])
def test_the_shards_cover_the_832_text_tensors_and_the_head_exactly(
    tp, planned, text_tensors, monkeypatch
):
    assert len(text_tensors) == 832
    base, reads, read = planned[0], defaultdict(list), Weights.read
    laid = lay_out(base.options.model_copy(update={"tp": tp}), base.target, base.draft, "")

    def recorded(weights, name, dtype, *spans):
        stored, part = weights._tensors[name], read(weights, name, dtype, *spans)
        spans = [*spans, *map(range, stored.shape[len(spans) :])]
        assert part.is_meta
        assert list(part.shape) == [len(span) for span in spans]
        reads[stored.name].append(spans)
        return part

    monkeypatch.setattr(Weights, "read", recorded)
    monkeypatch.setattr(
        "dist_specdec.rank.loading.form_groups", lambda _, rank, *__: {range(tp): Group(rank, tp)}
    )
    for rank in range(tp):
        Rank(laid, rank, torch.device("meta"), None, lambda _: None)
    assert reads == {
        name: [expected_part(name, shape, rank, tp) for rank in range(tp)]
        for name, shape in (text_tensors | HEAD).items()
    }


@pytest.mark.parametrize(("scheme", "bits"), [("w4a16", 4.5), ("fp8-block", 8.125)])
def test_a_quantized_config_alone_builds_at_tp_8(scheme, bits, text_tensors, tmp_path):
    how = {"quant_method": "compressed-tensors", "config_groups": {"all": group(scheme)}}
    config = {"model_type": "gemma4", "text_config": TEXT, "quantization_config": how}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"tp": 8, "dtype": "auto", "load_format": "random", "tokenizer_path": GEMMA}
    checkpoint, meta = plan(tmp_path, **options).target, torch.device("meta")
    size = sum(
        torch.Size(shape).numel() * (bits if "_proj" in name else 16) / 8
        for name, shape in text_tensors.items()
    )
    assert sum(tensor.nbytes for tensor in checkpoint.tensors.values()) == size
    kernels, weights = TorchKernels(meta, torch.bfloat16), Weights(checkpoint, meta, lambda _: None)
    Gemma4(Shard(kernels, Group(7, 8), weights), checkpoint.shape)
    assert kernels.weight_bytes == pytest.approx(size / 8, rel=0.01)
