"""Folders as transformers, safetensors and PEFT save them give transformers' logits."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from dist_specdec import CheckpointError, ConfigError
from dist_specdec.checkpoint import merging
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.cli.output_file import fingerprints
from dist_specdec.config.request import Params, Request
from tests.builders import (
    edit_json,
    plan,
    random_ids,
    random_llama,
    random_qwen2,
    random_qwen3,
    read_tensors,
    threaded,
    variant,
)
from tests.checkpoint.tuning import save_lora, tuned
from tests.models import seq2seq_models
from tests.models.oracles import assert_matches, load
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice

PROMPT = random_ids(12)
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def assert_runs_as(model, target, prompt=PROMPT, **options):
    with threaded(target, kernels="torch", **options) as (engine, _):
        result = engine.generate(prompt, max_tokens=4, logprobs=1000, ignore_eos=True)
    assert_matches(result, model)
    return result


def with_peft(base, adapter, vocab=None):
    """The adapter as PEFT loads and runs it, unmerged."""
    from peft import PeftModel

    model = load(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        "untied": random_llama(tmp_path_factory.mktemp("untied")),
        "tied": random_qwen2(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True),
    }


# Ways to store a model. Each is given the model, and a folder with other weights of its shape.


def in_one_file(model, folder):
    model.save_pretrained(folder)


def in_shards(model, folder):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")


def beside_older_shards(model, folder):
    in_shards(load(folder), folder)
    save_model(model, folder / "model.safetensors", {"format": "pt"})


def in_shards_beside_an_older_file(model, folder):
    older = (folder / "model.safetensors").read_bytes()
    in_shards(model, folder)
    (folder / "model.safetensors").write_bytes(older)


def by_safetensors(model, folder):
    save_model(model, folder / "model.safetensors", {"format": "pt"})


def as_a_state_dict(model, folder):
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")


def with_its_own_head(model, folder):
    tensors = {k: v.clone() for k, v in model.state_dict().items()}
    tensors["lm_head.weight"] = tensors["lm_head.weight"].flip(0)
    save_file(tensors, folder / "model.safetensors")


def under_a_name_in_the_config(model, folder):
    save_model(model, folder / "tuned.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", {"transformers_weights": "tuned.safetensors"})


def beside_a_variant(model, folder):
    model.save_pretrained(folder, variant="fp16")


def in_half_precision(model, folder):
    model.half().save_pretrained(folder)


def beside_an_adapter(model, folder):
    model.save_pretrained(folder)
    tuned(model, target_modules=LINEARS).save_pretrained(folder)


def as_an_adapter_alone(model, folder):
    (folder / "model.safetensors").unlink()
    (folder / "config.json").unlink()
    tuned(model, target_modules=["q_proj", "down_proj"]).save_pretrained(folder)


def merged_by_peft(model, folder):
    tuned(model, target_modules=LINEARS).merge_and_unload().save_pretrained(folder)


WAYS = [
    in_one_file,
    in_shards,
    beside_older_shards,
    in_shards_beside_an_older_file,
    by_safetensors,
    as_a_state_dict,
    with_its_own_head,
    under_a_name_in_the_config,
    beside_a_variant,
    in_half_precision,
    beside_an_adapter,
    as_an_adapter_alone,
    merged_by_peft,
]


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("save", WAYS)
def test_a_folder_gives_the_logits_that_transformers_gets_from_it(save, tied, tmp_path):
    choices = random.Random(f"{save.__name__} {tied}")
    build = choices.choice([random_llama, random_qwen2, random_qwen3])
    model = load(build(tmp_path / "tuned", seed=1, tie_word_embeddings=tied))
    folder = build(tmp_path / "folder", seed=2, tie_word_embeddings=tied)
    save(model, folder)
    assert_runs_as(load(folder), folder, tp=choices.choice([1, 2]))


def test_the_file_that_is_passed_over_is_named(bases, tmp_path, caplog):
    folder = variant(bases["untied"], tmp_path / "model")
    beside_older_shards(load(folder), folder)
    plan(folder)
    assert "reading model.safetensors" in caplog.text and "index.json" in caplog.text


def test_an_index_that_names_the_single_file_is_followed(bases, tmp_path, caplog):
    folder = variant(bases["untied"], tmp_path / "model")
    tensors = read_tensors(folder)
    save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, folder / "head.safetensors")
    save_file(tensors, folder / "model.safetensors")
    files = dict.fromkeys(tensors, "model.safetensors") | {"lm_head.weight": "head.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_runs_as(load(bases["untied"]), folder)
    assert "shards" not in caplog.text


def test_gemmas_tied_matrix_may_be_stored_as_the_head(gemma_oracle, tmp_path):
    folder = variant(GEMMA, tmp_path / "model")
    for file in folder.glob("model*"):
        file.unlink()
    save_model(gemma_oracle, folder / "model.safetensors")
    assert not any("embed_tokens" in name for name in read_tensors(folder))
    assert_runs_as(gemma_oracle, folder, draft=GEMMA_HEAD)


VOCABULARY = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "all linears": {"target_modules": "all-linear"},
    "rsLoRA": {"target_modules": LINEARS, "use_rslora": True},
    "DoRA": {"target_modules": [*LINEARS, "lm_head"], "use_dora": True},
    "patterns": {
        "target_modules": LINEARS,
        "rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\.up_proj": 1},
        "alpha_pattern": {r"0\.self_attn\.o_proj": 30, "^model.*down_proj": 2},
    },
    "one layer": {"target_modules": ["q_proj"], "layers_to_transform": [1]},
    "biases": {"target_modules": ["q_proj", "v_proj"], "bias": "all"},
    "the head": {"target_modules": ["lm_head"]},
    "the embedding": {"target_modules": ["embed_tokens"]},
    "both": {"target_modules": VOCABULARY},
    "both, kept tied": {"target_modules": VOCABULARY, "ensure_weight_tying": True},
    "whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["norm", "1.mlp"]},
    "a whole head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "a whole embedding": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    "a whole embedding, kept tied": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
    "new tokens": {"target_modules": ["q_proj"], "vocab": 1027},
    "new tokens, trained": {
        "target_modules": ["q_proj"],
        "modules_to_save": VOCABULARY,
        "vocab": 1027,
    },
    "new tokens, adapted": {"target_modules": VOCABULARY, "vocab": 1027},
}


@pytest.mark.parametrize("kind", ["untied", "tied"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_pefts_logits(name, kind, bases, tmp_path):
    settings = ADAPTERS[name]
    adapter = save_lora(bases[kind], tmp_path / "lora", **settings)
    oracle = with_peft(bases[kind], adapter, settings.get("vocab"))
    prompt = [*PROMPT, settings.get("vocab", 1024) - 1]
    tp = random.Random(name + kind).choice([1, 2, 3])
    assert_runs_as(oracle, bases[kind], prompt, adapter=adapter, tp=tp)


def test_an_adapter_on_gemma_drafts_with_its_bases_head(tmp_path):
    from transformers import Gemma4ForConditionalGeneration

    model = Gemma4ForConditionalGeneration.from_pretrained(GEMMA, dtype=torch.float32)
    modules = r".*(language_model.*(q_proj|k_proj|down_proj|embed_tokens)|vision.*linear)"
    model = tuned(model, lora_alpha=1, target_modules=modules).requires_grad_(False)
    model.save_pretrained(tmp_path)
    result = assert_runs_as(model, GEMMA, adapter=tmp_path, draft=GEMMA_HEAD, chain=2, tp=2)
    assert result.stats.rounds


def test_an_adapter_on_t5_changes_its_encoder_and_its_decoder(tmp_path):
    from transformers import AutoModelForSeq2SeqLM

    base = seq2seq_models.folder("t5-gated")
    model = tuned(AutoModelForSeq2SeqLM.from_pretrained(base), target_modules=["q", "v", "wo"])
    model.save_pretrained(tmp_path / "lora")
    model.merge_and_unload().save_pretrained(merged := variant(base, tmp_path / "merged"))
    rows = []
    for target, adapter in [(base, tmp_path / "lora"), (merged, None), (base, None)]:
        with threaded(target, adapter=adapter, kernels="torch") as (engine, _):
            top = engine.generate("A source", max_tokens=1, logprobs=1024).logprobs[0].top
        rows.append(torch.tensor([top[token] for token in sorted(top)]))
    assert (rows[0] - rows[1]).abs().max() < 1e-3 < (rows[0] - rows[2]).abs().max() / 10


def test_a_draft_model_may_be_an_adapter(bases, tmp_path):
    adapter = save_lora(bases["tied"], tmp_path, target_modules=LINEARS)
    options = {"draft": adapter, "chain": 3, "draft_option": {"quantize": "none"}}
    with threaded(adapter, kernels="torch", **options) as (engine, _):
        result = engine.generate(PROMPT, max_tokens=9, ignore_eos=True)
    assert result.stats.rounds == 2


@pytest.mark.parametrize("name", ["DoRA", "both"])
def test_a_merged_slice_has_the_bits_of_the_whole(name, bases, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_VALUES_AT_ONCE", 500)
    adapter = save_lora(bases["untied"], tmp_path, **ADAPTERS[name])
    checkpoint = plan(bases["untied"], adapter=adapter).target
    weights = Weights(checkpoint, torch.device("cpu"), lambda _: None)
    merged = [name for name, tensor in checkpoint.tensors.items() if tensor.update]
    assert merged
    for name in merged:
        part = weights.read(name, torch.bfloat16, range(5, 31), range(7, 40))
        assert torch.equal(part, weights.read(name, torch.bfloat16)[5:31, 7:40])


def test_an_adapters_fp32_embedding_leaves_the_engine_in_its_bases_dtype(bases, tmp_path):
    base = variant(bases["tied"], tmp_path / "base")
    load(bases["tied"]).bfloat16().save_pretrained(base)
    adapter = save_lora(base, tmp_path / "lora", **ADAPTERS["a whole embedding"])
    assert plan(base, adapter=adapter, dtype="auto").dtype == "bfloat16"


def test_an_adapters_tokenizer_is_the_one_that_is_used(bases, tmp_path):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(GEMMA / "tokenizer.json"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    save_lora(bases["tied"], tmp_path, **ADAPTERS["new tokens"])
    with threaded(bases["tied"], adapter=tmp_path, kernels="torch") as (engine, _):
        result = engine.generate("a<new>", raw=True, max_tokens=1)
    assert result.prompt_token_ids == tokenizer("a<new>").input_ids
    assert result.prompt_token_ids[-1] == 1024


def test_an_output_file_tells_adapters_apart(bases, tmp_path):
    base = variant(bases["tied"], tmp_path / "home")  # which sorts between `first` and `moved`
    first = save_lora(base, tmp_path / "first", **ADAPTERS["a whole head"])
    second = save_lora(bases["tied"], tmp_path / "second", seed=1, target_modules=["q_proj"])
    scaled, moved = (shutil.copytree(first, tmp_path / name) for name in ("scaled", "moved"))
    edit_json(scaled / CONFIG, {"lora_alpha": 7})
    found = [
        fingerprints(plan(base, adapter=adapter), [Request("Hi", Params())])[0]
        for adapter in (None, second, scaled, first, moved)
    ]
    assert len(set(found)) == 4 and found[-2] == found[-1]


@pytest.fixture(scope="module")
def lora(bases, tmp_path_factory):
    return save_lora(bases["untied"], tmp_path_factory.mktemp("lora"), target_modules=["q_proj"])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "loftq"),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("lora_bias", True),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("use_qalora", True),
        ("use_a_future_variant", True),
        ("arrow_config", {"top_k": 2}),
        ("lora_alpha", "large"),
        ("target_modules", ["v_proj"]),
        ("target_modules", r".*\.0\..*q_proj"),
        ("exclude_modules", ["1.self_attn.q_proj"]),
        ("layers_to_transform", 0),
        ("modules_to_save", ["lm_head"]),
    ],
)
def test_a_setting_that_cannot_be_merged_is_refused_by_name(key, value, bases, lora, tmp_path):
    adapter = shutil.copytree(lora, tmp_path / "lora")
    edit_json(adapter / CONFIG, {key: value})
    with pytest.raises(CheckpointError, match=f"{adapter}: .*{key}"):
        plan(bases["untied"], adapter=adapter)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: {}, "holds no tensors"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "implies lora_A, lo"),
        (lambda t: t | {f"{Q}.lora_B.weight": torch.zeros(0)}, "make no matrix"),
        (lambda t: t | {f"{Q}.lora_B.weight": torch.zeros(9, 4)}, r"\[9, 64\], not \[64, 64\]"),
        (lambda t: t | {f"{Q}.lora_E": torch.zeros(4)}, "lora_E is no part"),
        (lambda t: t | {"base_model.model.score.weight": torch.zeros(2, 64)}, "no score.weight"),
        (lambda t: {k.replace("s.1", "s.7"): v for k, v in t.items()}, "no model.layers.7"),
    ],
)
def test_tensors_that_do_not_fit_the_target_are_refused(change, words, bases, lora, tmp_path):
    adapter = shutil.copytree(lora, tmp_path / "lora")
    save_file(change(load_file(adapter / WEIGHTS)), adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match=words):
        plan(bases["untied"], adapter=adapter)


def test_an_adapter_is_not_merged_into_a_quantized_matrix(tmp_path):
    save_lora(GEMMA, tmp_path, target_modules=r".*language_model.*q_proj")
    with pytest.raises(CheckpointError, match=r"quantized .*q_proj.*unquantized target"):
        plan(CHECKPOINTS / "gemma4-tiny-int4", adapter=tmp_path)


def test_what_is_not_one_adapter_with_a_base_is_refused(bases, lora, tmp_path):
    base = bases["untied"]
    with pytest.raises(CheckpointError, match=f"{CONFIG} is missing"):
        plan(base, adapter=base)
    moved = shutil.copytree(lora, tmp_path / "moved")
    with pytest.raises(ConfigError, match="an adapter of its own"):
        plan(lora, adapter=moved)
    edit_json(moved / CONFIG, {"base_model_name_or_path": str(tmp_path / "gone")})
    with pytest.raises(CheckpointError, match=r"base as the target.*gone"):
        plan(moved)
    edit_json(moved / CONFIG, {"base_model_name_or_path": str(lora)})
    with pytest.raises(CheckpointError, match="an adapter too"):
        plan(moved)
    with pytest.raises(CheckpointError, match=f"there is one in {moved}"):
        plan(base, adapter=tmp_path)
    packed = variant(base, tmp_path / "bnb", {"quantization_config": {"load_in_4bit": True}})
    edit_json(moved / CONFIG, {"base_model_name_or_path": str(packed)})
    with pytest.raises(CheckpointError, match=r"name an unquantized base.*bitsandbytes"):
        plan(moved)
    edit_json(moved / CONFIG, {"alpha_pattern": {"(": 3}})
    with pytest.raises(CheckpointError, match="bad pattern"):
        plan(base, adapter=moved)


def test_an_adapters_leftover_files_are_warned_of(bases, lora, tmp_path, caplog):
    stray = variant(bases["untied"], tmp_path / "stray")
    shutil.copyfile(lora / CONFIG, stray / CONFIG)
    assert not any(tensor.update for tensor in plan(stray).target.tensors.values())
    assert f"no {WEIGHTS}, so none is applied" in caplog.text
    adapter = shutil.copytree(lora, tmp_path / "lora")
    (adapter / "chat_template.jinja").write_text("Hello")
    plan(bases["untied"], adapter=adapter)
    assert "chat_template.jinja is not used" in caplog.text


def test_a_wrappers_prefix_on_every_tensor_is_shown(bases, tmp_path):
    folder = variant(bases["untied"], tmp_path / "model")
    tensors = {f"_orig_mod.{name}": tensor for name, tensor in read_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"missing tensor .* it has _orig_mod\..* instead"):
        plan(folder)
