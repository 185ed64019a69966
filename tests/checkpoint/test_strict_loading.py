"""A checkpoint or option that cannot be honoured gets one clear error, before anything starts."""

import pickle
import re

import pytest
import torch

import dist_specdec
from dist_specdec import CheckpointError, ConfigError, RequestError
from tests.builders import DROP, edit_json, local, random_llama, read_json, variant
from tests.support import GEMMA, GEMMA_HEAD

LAYER = "model.language_model.layers"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def refused(monkeypatch):
    def check(words, target=GEMMA, error=CheckpointError, **options):
        def launch(*_):
            pytest.fail("a runtime was started")

        monkeypatch.setattr("dist_specdec.client.starting.open_driver", launch)
        with pytest.raises(error, match=".*".join(map(re.escape, words))) as caught:
            dist_specdec.start(target, **options)
        assert "\n" not in str(caught.value)
        if error is CheckpointError:
            assert str(options.get("draft", target)) in str(caught.value)

    return check


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("3.mlp.up_proj.weight", DROP, ["missing", "layers.3.mlp.up_proj"]),
        ("0.layer_scalar", DROP, ["missing", "layers.0.layer_scalar"]),
        ("5.self_attn.v_proj.weight", torch.ones(64, 96), ["unexpected", "5.self_attn.v_proj"]),
        ("0.self_attn.q_proj.bias", torch.ones(128), ["unexpected", "q_proj.bias"]),
        ("5.self_attn.k_norm.weight", torch.ones(16), ["5.self_attn.k_norm", "[16]", "[32]"]),
        ("0.mlp.up_proj.weight", torch.ones(384, 96, dtype=torch.int8), ["up_proj", "I8"]),
    ],
)
def test_a_missing_unexpected_or_misshapen_tensor_is_named(name, value, words, refused, tmp_path):
    refused(words, variant(GEMMA, tmp_path / "model", tensors={f"{LAYER}.{name}": value}))


@pytest.mark.parametrize(
    ("name", "kept", "problem"),
    [
        ("model-00002-of-00002.safetensors", -1, "truncated"),
        ("model-00001-of-00002.safetensors", 100, "truncated"),
        ("model-00001-of-00002.safetensors", 0, "truncated"),
        ("model-00002-of-00002.safetensors", None, "missing"),
        ("config.json", 100, ""),
        ("config.json", None, "missing"),
        (INDEX, 100, ""),
        ("tokenizer.json", 100, ""),
        ("tokenizer.json", None, "--tokenizer-path"),
    ],
)
def test_a_truncated_or_absent_file_is_named(name, kept, problem, refused, tmp_path):
    file = variant(GEMMA, tmp_path / "model") / name
    if kept is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:kept])
    refused([name, problem], file.parent)


@pytest.mark.parametrize("weight_map", [["a"], {"a": 1}, {"a": "../model.safetensors"}])
def test_an_index_must_name_files_in_its_own_folder(weight_map, refused, tmp_path):
    folder = variant(GEMMA, tmp_path / "model")
    edit_json(folder / INDEX, {"weight_map": weight_map})
    refused(["model.safetensors"], folder)


def test_weights_under_another_name_are_pointed_out(llama, refused, tmp_path):
    folder = variant(llama, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    refused(["model.safetensors is missing", "gptq_model-4bit-128g.safetensors"], folder)


def test_a_path_that_is_no_folder_is_refused(refused, tmp_path):
    refused(["neither a checkpoint folder nor a hub id"], tmp_path / "absent")


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("model_type", "mamba", "mamba"),
        ("quantization_config", {"quant_method": "awq"}, None),
        ("text_config", "none", None),
        ("text_config.enable_moe_block", True, "num_experts"),
        ("text_config.hidden_size_per_layer_input", 8, "missing tensor embed_tokens_per_layer"),
        ("text_config.num_kv_shared_layers", 7, None),
        ("text_config.attention_bias", True, None),
        ("text_config.attn_logit_softcapping", 50, None),
        ("text_config.use_bidirectional_attention", "all", None),
        ("text_config.hidden_activation", "relu", None),
        ("text_config.rope_scaling", {"rope_type": "linear", "factor": 2}, None),
        ("text_config.rope_parameters.full_attention.rope_type", "longrope", "longrope"),
        ("text_config.rope_parameters.sliding_attention", DROP, "rope_theta"),
        ("text_config.per_layer_config", {"05": {"sliding_window": 4}}, "sliding_window"),
        ("text_config.num_key_value_heads", 3, "3 KV heads"),
        ("text_config.num_hidden_layers", 11, "layer_types"),
        ("text_config.hidden_size", DROP, None),
    ],
)
def test_a_gemma_config_that_would_be_misread_is_refused(key, value, word, refused, tmp_path):
    refused([word or key.split(".")[-1]], variant(GEMMA, tmp_path / "model", {key: value}))


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("attention_bias", True, None),
        ("mlp_bias", True, None),
        ("sliding_window", 16, None),
        ("hidden_act", "gelu", None),
        ("partial_rotary_factor", 0.5, None),
        ("rope_parameters.mrope_section", [2, 3, 3], None),
        ("rope_parameters.rope_type", "linear", "factor"),
    ],
)
def test_a_llama_config_that_would_be_misread_is_refused(
    key, value, word, llama, refused, tmp_path
):
    refused([word or key.split(".")[-1]], variant(llama, tmp_path / "model", {key: value}))


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("norm_before_fc", True, "missing tensor input_norm"),
        ("fc_norm", True, "missing tensor fc_norm.0"),
        ("eagle_config", {"use_aux_hidden_state": False}, "unexpected tensor fc"),
        ("eagle_config", {"eh_proj_before_attn": True}, "missing tensor enorm"),
        ("eagle_config", {"use_last_layernorm": False}, "use_last_layernorm"),
        ("eagle_config", {"use_mtp_layernorm": True}, "use_mtp_layernorm"),
        ("eagle_config", {"parallel_draft_step": 2}, "parallel_draft_step"),
        ("eagle_config", [2, 7, 10], None),
        ("speculators_model_type", "medusa", "medusa"),
        ("transformer_layer_config.num_hidden_layers", 2, "missing tensor layers.1"),
        ("transformer_layer_config.model_type", "qwen3", "q_norm"),
        ("transformer_layer_config.model_type", "gemma4_text", "gemma4_text"),
        ("transformer_layer_config.kv_lora_rank", 512, "qk_nope_head_dim"),
        ("transformer_layer_config.attention_bias", True, "q_proj.bias"),
        ("transformer_layer_config.layer_types", ["sliding_attention"], None),
        ("transformer_layer_config.rope_parameters", DROP, "rope_theta"),
        ("transformer_layer_config.hidden_size", 128, "another target"),
        ("transformer_layer_config.vocab_size", 2048, "another target"),
        ("eagle_aux_hidden_state_layer_ids", [2, 30, 57], "another target"),
        ("speculators_config.verifier.architectures", ["Qwen3ForCausalLM"], "another target"),
        ("eagle_aux_hidden_state_layer_ids", [2, 7], "fc.weight"),
    ],
)
def test_a_head_that_is_unimplemented_or_for_another_target_is_refused(
    key, value, word, refused, tmp_path
):
    head = variant(GEMMA_HEAD, tmp_path / "head", {key: value})
    refused([word or key.split(".")[-1]], draft=head)


@pytest.mark.parametrize(
    ("d2t", "words"),
    [
        (DROP, ["512 of 1024", "no d2t"]),
        (torch.full([512], 513), ["d2t", "outside"]),
        (torch.full([512], -1), ["d2t", "outside"]),
        (torch.zeros(512), ["d2t", "F32"]),
    ],
)
def test_a_reduced_draft_vocabulary_needs_a_sound_map(d2t, words, refused, tmp_path):
    refused(words, draft=variant(GEMMA_HEAD, tmp_path / "head", tensors={"d2t": d2t}))


def test_a_draft_whose_tokenizer_swaps_two_ids_is_refused(refused, tmp_path):
    file = variant(GEMMA, tmp_path / "draft") / "tokenizer.json"
    vocab = read_json(file)["model"]["vocab"]
    swapped = {token: {500: 501, 501: 500}.get(number, number) for token, number in vocab.items()}
    edit_json(file, {"model.vocab": swapped})
    refused(["tokenizer", "id 500"], draft=file.parent)


@pytest.mark.parametrize(
    ("option", "error", "words"),
    [
        ({"taps": [2, 7, 13]}, ConfigError, ["taps run from 0 to 12", "[2, 7, 13]"]),
        ({"taps": [2, 7]}, CheckpointError, ["fc.weight takes 288", "[2, 7] give 192"]),
        ({"taps": []}, ConfigError, ["taps"]),
        ({"embedding_scale": 0}, ConfigError, ["embedding_scale"]),
        ({"norm_before_residual": 7}, ConfigError, ["norm_before_residual"]),
    ],
)
def test_an_override_that_the_head_cannot_take_is_refused(option, error, words, refused):
    refused(words, error=error, draft=GEMMA_HEAD, draft_option=option)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, ["needs a mask token", "draft option mask_token_id"]),
        ({"pard_token": 1024}, ["mask token 1024", "outside"]),
        ({"pard_token": "<mask>"}, ["pard_token"]),
        ({"pard_token": 4, "spd_type": "pard2"}, ["pard2", "not implemented"]),
    ],
)
def test_pard_without_a_sound_mask_token_is_refused(config, words, llama, refused, tmp_path):
    refused(words, draft=variant(llama, tmp_path / "draft", config), method="pard")


def test_a_checkpoint_in_the_wrong_role_is_refused(refused):
    for kind in ("eagle3", "assistant", "dflash"):
        refused(["draft head", "pass it as the draft"], f"{GEMMA}-{kind}")
    refused(["suits method 'eagle3'"], draft=GEMMA_HEAD, method="model")
    refused(["suits method 'eagle3'"], draft=GEMMA_HEAD, method="pard")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp": 9}, ["tp is 9", "8 attention heads"]),
        ({"tp": 2, "draft_tp": 4}, ["draft_tp (4)", "tp (2)"]),
        ({"tp": 8}, ["draft_tp is 8", "4 attention heads"]),
        ({"tp": 2, "runtime": "local"}, ["local", "tp 1"]),
        ({"max_seq_len": 4097}, ["4097", "4096 positions"]),
        ({"max_seq_len": 4096, "kv_cache_memory": "1MiB"}, ["4096 tokens", "kv_cache_memory"]),
        ({"draft_option": {"quantise": "none"}}, ["quantise", "quantize"]),
    ],
)
def test_an_impossible_degree_or_capacity_is_refused(options, words, llama, refused):
    refused(words, error=ConfigError, draft=llama, **options)


def test_a_prompt_beyond_the_limit_is_refused_and_the_engine_goes_on():
    with local(GEMMA, max_seq_len=64) as engine:
        with pytest.raises(RequestError, match=r"64 tokens.*limited to 64"):
            engine.generate([2] * 64)
        assert len(engine.generate([2] * 63).token_ids) == 1


class LeavesAMark:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return self.mark.touch, ()


def test_a_targets_pickled_weights_are_never_opened(llama, refused, tmp_path):
    folder, mark = variant(llama, tmp_path / "model"), tmp_path / "mark"
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(LeavesAMark(mark)))
    refused(["only safetensors"], folder)
    assert not mark.exists()


def test_a_drafts_pickle_may_hold_nothing_but_tensors(refused, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, mark = variant(GEMMA_HEAD, tmp_path / "head"), tmp_path / "mark"
    (folder / "model.safetensors").unlink()
    torch.save({"fc.weight": LeavesAMark(mark)}, folder / "pytorch_model.bin")
    refused(["cannot convert pytorch_model.bin", "more than named tensors"], draft=folder)
    assert not mark.exists()


def test_a_checkpoints_own_code_is_never_run(llama, tmp_path):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    folder, mark = variant(llama, tmp_path / "model", {"auto_map": classes}), tmp_path / "mark"
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w').close()")
    with local(folder) as engine:
        engine.generate([2], max_tokens=1)
    assert not mark.exists()
