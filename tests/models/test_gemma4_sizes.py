"""Gemma 4's 26B, E2B and E4B and their assistants: small random ones against transformers."""

import json
import math
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from jinja2 import Template
from safetensors.torch import save_file

from dist_specdec import CheckpointError
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.sharding import head_share
from dist_specdec.drafters.assistant.heads import divided_like
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.models.common.decoder import Decoder
from dist_specdec.planning.estimate import estimate
from dist_specdec.planning.memory import shard_bytes
from dist_specdec.rank import verifier
from dist_specdec.rank.loading import Rank
from tests.builders import DROP, local, plan, random_ids, read_tensors, threaded, variant
from tests.checkpoint.quantizing import compress, group
from tests.checkpoint.tuning import tuned
from tests.drafters.logit_oracles import AssistantOracle, assert_logits_match
from tests.drafters.watching import HOT, watched
from tests.models.dense_models import PROMPT, WINDOW, generate, load
from tests.models.gemma4_models import KINDS, TRUE_SIZES, random_assistant, random_gemma
from tests.models.oracles import WHOLE_ROWS, assert_matches

each_kind = pytest.mark.parametrize("kind", KINDS)
SHORT = PROMPT[: WINDOW - 4]  # its output outgrows the window
TABLE = "embed_tokens_per_layer.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def build(kind):
        target = random_gemma(kind, tmp_path_factory.mktemp(kind))
        assistant = random_assistant(kind, tmp_path_factory.mktemp("assistant"))
        return SimpleNamespace(target=target, assistant=assistant, oracle=load(target))

    return {kind: build(kind) for kind in KINDS}


@pytest.mark.native
@each_kind
def test_logits_match_and_have_the_same_bits_at_every_degree(kind, models):
    results = []
    for tp in 1, 2, 3:
        with threaded(models[kind].target, tp=tp, max_batch_tokens=32) as (engine, _):
            results.append(engine.generate_many([PROMPT, SHORT], max_tokens=7, **WHOLE_ROWS))
    for first, *others in zip(*results, strict=True):
        assert_matches(first, models[kind].oracle)
        assert all(each.logprobs == first.logprobs for each in others)


@pytest.mark.parametrize(
    ("kind", "tp", "backend"), [("26B", 2, "auto"), ("E2B", 2, "torch"), ("E4B", 3, "auto")]
)
def test_the_assistants_logits_match_and_change_no_token(kind, tp, backend, models):
    model, params = models[kind], HOT | {"max_tokens": 12}
    options = {"draft": model.assistant, "chain": 2, "tp": tp, "kernels": backend}
    with watched(model.target, **options) as (engine, logits):
        result = engine.generate(SHORT, **params)
        assert result.token_ids == engine.generate(SHORT, chain=0, **params).token_ids
    assert_logits_match(logits, result, AssistantOracle(model.assistant, model.oracle), False)
    scored = {int(row.isfinite().sum()) for row in logits.values()}
    assert scored == {1024 if kind == "26B" else 12 * 32}


@pytest.mark.native
@each_kind
def test_a_round_with_the_assistant_is_one_call_into_c(kind, models, monkeypatch):
    calls, rounds, run, step = [], [], Caller._run, Rank.step

    def counted(rank, message):
        calls.clear()
        result = step(rank, message)
        if all(work.start > len(SHORT) and work.chain for work in message.work):
            rounds.append(len(calls))
        return result

    monkeypatch.setattr(Caller, "_run", lambda *a: calls.append(a) or run(*a))
    monkeypatch.setattr(Rank, "step", counted)
    model = models[kind]
    with local(model.target, draft=model.assistant, chain=2, dtype="bfloat16") as engine:
        drafted = engine.generate(SHORT, **HOT)
        assert len(rounds) > 5 and sorted(rounds)[len(rounds) // 2] == 1
        assert drafted.token_ids == engine.generate(SHORT, chain=0, **HOT).token_ids


def test_shared_layers_follow_trees_rejections_and_the_prefix_cache(models):
    model = models["E2B"]
    options = {"draft": model.assistant, "tree": 6, "prefix_cache": True}
    with local(model.target, **options) as engine:
        drafted = engine.generate(PROMPT, **HOT | {"logprobs": 5})
        again = engine.generate(PROMPT + drafted.token_ids, max_tokens=2, **WHOLE_ROWS)
        plain = engine.generate(PROMPT, chain=0, **HOT | {"logprobs": 5})
    assert any(len(set(each["parents"])) < len(each["parents"]) for each in drafted.trace)
    assert {0, 1} <= {each["accepted"] for each in drafted.trace}
    assert drafted.logprobs == plain.logprobs
    assert again.stats.cached_tokens > len(PROMPT)
    assert_matches(again, model.oracle)


@pytest.mark.native
@pytest.mark.parametrize("options", [{"tree": 4}, {"tp": 4, "attention_dp": 2}], ids=str)
def test_a_long_prompt_skips_the_shared_layers_and_changes_no_bit(options, models, monkeypatch):
    """The first request decodes beside the second's chunks, of which the first samples nothing."""
    passes, forward_for = set(), Decoder.forward_for

    def noted(model, cache, batch, rows):
        passes.add((len(batch), len(rows)))
        return forward_for(model, cache, batch, rows)

    def outputs():
        results = engine.generate_many(
            [SHORT, random_ids(230)], **HOT | {"max_tokens": 6, "logprobs": 5}
        )
        return [(each.logprobs, each.trace) for each in results]

    monkeypatch.setattr(Decoder, "forward_for", noted)
    model = models["E2B"]
    options = options | {"draft": model.assistant, "chain": 2, "max_batch_tokens": 90}
    with threaded(model.target, **options) as (engine, _):
        skipping = outputs()
        assert len(passes) > 1 and all(kept <= 6 and rows > 64 for rows, kept in passes)
        monkeypatch.setattr(verifier, "_FEW_ROWS", 1000)
        assert outputs() == skipping


def test_a_model_with_shared_layers_drafts_from_its_own_cache(models):
    options = {"draft": models["E4B"].target, "chain": 3, "draft_tp": 1, "tp": 2}
    with threaded(models["E4B"].target, **options) as (engine, _):
        assert engine.generate(SHORT, max_tokens=9, ignore_eos=True).stats.accepted == [2] * 3


def test_encoders_and_the_shared_layers_own_keys_and_values_are_skipped(models, tmp_path):
    stored = read_tensors(models["E2B"].target)
    assert all(any(part in name for name in stored) for part in ("audio_tower", "vision_tower"))
    layer = "model.language_model.layers.{}.self_attn.{}.weight"
    unused = {
        layer.format(4, name): stored[layer.format(0, name)]
        for name in ("k_proj", "v_proj", "k_norm")
    }
    assert not unused.keys() & stored.keys()
    folder = variant(models["E2B"].target, tmp_path / "model", tensors=unused)
    assert plan(folder).target.manifest == plan(models["E2B"].target).target.manifest


def one_tensor_each(source, folder, module):
    """The checkpoint with its fused experts taken apart, as quantizers save them."""
    changes = {}
    for name, fused in read_tensors(source).items():
        layer, _, matrix = name.partition(".experts.")
        if matrix:
            changes[name] = DROP
            parts = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
            for expert, weight in enumerate(fused):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    changes[f"{layer}.{module}.{expert}.{part}.weight"] = rows
    assert changes
    return variant(source, folder, tensors=changes)


@pytest.mark.parametrize(("module", "quantize"), [("experts", "none"), ("moe.experts", "int4")])
def test_fused_experts_give_the_bits_of_separate_ones(module, quantize, models, tmp_path):
    fused = models["26B"].target
    separate = one_tensor_each(fused, tmp_path / "model", module)
    ours, theirs = (generate(each, SHORT, tp=2, quantize=quantize) for each in (fused, separate))
    assert ours.logprobs == theirs.logprobs


def test_a_quantized_release_gives_the_logits_of_its_decompressed_weights(models, tmp_path):
    separate = one_tensor_each(models["26B"].target, tmp_path / "model", "experts")
    packed, plain = compress(separate, tmp_path, [group("fp8-channel")])
    assert plan(packed).target.tensors["layers.0.router.proj.weight"].quantization
    ours, theirs = (generate(each, SHORT).logprobs[0].top for each in (packed, plain))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_fused_int4_experts_give_the_bits_of_separate_ones(models, tmp_path):
    one_each = one_tensor_each(models["26B"].target, tmp_path / "model", "experts")
    int4 = group("w4a16", r"re:.*\.experts\.")
    int4["weights"] = int4["weights"] | {"group_size": 16}
    separate, _ = compress(one_each, tmp_path, [int4])
    stored = read_tensors(separate)
    changes = {name: DROP for name in stored if ".experts." in name}
    fusions = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for module in {name.partition(".experts.")[0] + ".experts" for name in changes}:
        for (kind, matrices), part in product(fusions.items(), ["packed", "scale"]):
            parts = [stored[f"{module}.{n}.{m}.weight_{part}"] for n in range(6) for m in matrices]
            changes[f"{module}.{kind}_{part}"] = torch.cat(parts).unflatten(0, (6, -1))
    fused = variant(separate, tmp_path / "fused", tensors=changes)
    assert generate(fused, SHORT, tp=2).logprobs == generate(separate, SHORT, tp=2).logprobs
    with pytest.raises(CheckpointError, match=f"missing tensor {FUSED}_scale"):
        plan(variant(fused, tmp_path / "unscaled", tensors={f"{FUSED}_scale": DROP}))


@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
def test_a_quantizer_takes_the_per_layer_table_for_an_embedding(kind, models, tmp_path):
    packed, _ = compress(models["E4B"].target, tmp_path, [group("fp8-channel", kind)])
    for load_format in "auto", "random":
        table = plan(packed, load_format=load_format).target.tensors[TABLE]
        assert bool(table.quantization) == (kind == "Embedding")


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8"])
def test_other_quantizers_are_taken_to_leave_the_per_layer_table_plain(method, models, tmp_path):
    config = {"quantization_config": {"quant_method": method}, "intermediate_size": 128}
    folder = variant(models["E4B"].target, tmp_path / "model", config)
    tensors = plan(folder, load_format="random").target.tensors
    assert tensors["layers.0.mlp.up_proj.weight"].quantization and not tensors[TABLE].quantization


def test_quantizing_gives_the_per_layer_table_a_byte_a_value(models):
    target = models["E4B"].target
    rounded = plan(target, quantize="int4").target
    assert rounded.tensors[TABLE].dtype == "I8"
    weights, oracle = Weights(rounded, torch.device("cpu"), lambda _: None), load(target)
    for name, weight in oracle.model.named_parameters():
        if rounded.tensors[name].quantization:
            weight.copy_(weights.matrix(name, torch.float32).expand())
    assert_matches(generate(target, SHORT, tp=2, quantize="int4"), oracle)


def test_a_bf16_per_layer_table_stays_so_in_an_fp32_engine(models, tmp_path):
    source = models["E4B"].target
    table = read_tensors(source)[f"model.{TABLE}"].bfloat16()
    folder = variant(source, tmp_path / "model", tensors={f"model.{TABLE}": table})
    assert_matches(generate(folder, SHORT, tp=2), load(folder))
    wide, narrow = (shard_bytes(plan(each).target, "float32", 0, 2) for each in (source, folder))
    assert wide - narrow == table.nbytes // 2


@pytest.mark.parametrize(
    ("kind", "modules"),
    [
        ("26B", ["q_proj", "down_proj", "router.proj"]),
        ("E4B", ["k_proj", "per_layer_input_gate", "embed_tokens_per_layer"]),
    ],
)
def test_an_adapter_gives_pefts_logits(kind, modules, models, tmp_path):
    target = models[kind].target
    modules = rf".*(?<!experts)\.({'|'.join(modules)})"
    oracle = tuned(load(target), lora_alpha=1, target_modules=modules).requires_grad_(False)
    oracle.save_pretrained(tmp_path)
    assert_matches(generate(target, SHORT, adapter=tmp_path, tp=2), oracle)


def test_an_adapters_update_of_a_shared_layers_own_keys_is_skipped(models, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    name = "base_model.model.model.layers.{}.self_attn.k_proj.lora_{}.weight"
    shapes = {"A": (2, 64), "B": (32, 2)}
    tensors = {name.format(n, part): torch.ones(shapes[part]) for n in (0, 5) for part in shapes}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    stored = plan(models["E4B"].target, adapter=tmp_path).target.tensors
    assert [name for name in stored if stored[name].update] == ["layers.0.self_attn.k_proj.weight"]


def test_a_quantized_assistant_drafts_as_its_decompressed_weights_do(models, tmp_path):
    """Its head is expanded, and so are the matrices whose heads three ranks must repeat."""
    model, traces = models["E4B"], []
    groups = [group("fp8-channel", "Linear", "Embedding")]
    for draft in compress(model.assistant, tmp_path, groups):
        with threaded(model.target, draft=draft, chain=2, tp=3) as (engine, _):
            traces.append(engine.generate(SHORT, **HOT | {"max_tokens": 6}).trace)
    assert traces[0] == traces[1]


FUSED = "model.layers.0.experts.gate_up_proj"
NO_PER_LAYER_KEYS = {"vocab_size_per_layer_input": DROP, "hidden_size_per_layer_input": DROP}


@pytest.mark.parametrize(
    ("kind", "config", "tensors", "words"),
    [
        ("26B", {"top_k_experts": 7}, {}, "top_k_experts is 7, but num_experts is 6"),
        ("26B", {"num_experts": 7}, {}, r"missing tensor layers.0.experts.6.gate_proj"),
        ("26B", {"moe_intermediate_size": 32}, {}, r"each matrix of tensor .* \[\d+, \d+\]"),
        ("26B", {}, {FUSED: torch.ones(6, 64)}, r"not \[experts, 2 x outputs, inputs\]"),
        ("26B", {}, {FUSED: DROP, f"{FUSED}_packed": torch.ones(1)}, "quantized experts that are"),
        ("E4B", {"num_kv_shared_layers": 5}, {}, "leaves layer 1 no earlier layer of its type"),
        ("E4B", {"vocab_size_per_layer_input": 512}, {}, "leaves some of the 1024 tokens"),
        ("E4B", NO_PER_LAYER_KEYS, {}, "unexpected tensor .*per_layer"),
    ],
)
def test_a_checkpoint_that_cannot_be_run_is_refused(kind, config, tensors, words, models, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(models[kind].target, tmp_path / "model", config, tensors))


@pytest.mark.parametrize(("size", "lenders"), [("E2B", [13, 14]), ("E4B", [22, 23])])
def test_a_true_size_plan_counts_what_is_held_and_what_is_read(size, lenders, tmp_path):
    text = TRUE_SIZES[size] | {"model_type": "gemma4_text"}
    narrow = text | {"hidden_size": 256, "hidden_size_per_layer_input": 0, "num_hidden_layers": 2}
    narrow |= {"layer_types": text["layer_types"][-2:], "num_kv_shared_layers": 2}
    narrow |= {"num_attention_heads": 4}
    assistant = {"model_type": "gemma4_assistant", "use_ordered_embeddings": True}
    assistant |= {"backbone_hidden_size": text["hidden_size"], "text_config": narrow}
    for name, config in ("target", text), ("draft", assistant):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    options = {"load_format": "random", "dtype": "bfloat16", "tp": 2}
    laid = plan(tmp_path / "target", draft=tmp_path / "draft", **options)
    assert laid.draft.wiring["cache"] == f"that of target layers {lenders}"
    for tp in range(1, 9):
        divided = divided_like(laid.target.shape, laid.draft.checkpoint, tp)
        for layer, rank in product(divided.shape.layers, range(tp)):
            lender = laid.target.shape.layers[layer.borrows]
            assert head_share(layer, rank, tp)[1] == head_share(lender, rank, tp)[1]
            assert layer.heads == 4 or tp not in (1, 2, 4)
    assert sorted(n for each in laid.cache_groups for n in each.layers) == [*range(lenders[1] + 1)]

    def unread(checkpoint):
        held, read = (shard_bytes(checkpoint, "bfloat16", 0, 2, rows) for rows in (0, 1))
        return held - read

    # Each of two ranks has half of a table's values, at two bytes each.
    assert unread(laid.target) == 262_144 * text["num_hidden_layers"] * 256
    unread_rows = 262_144 - 32 * 128
    assert unread(laid.draft.checkpoint) == 262_144 * text["hidden_size"] + unread_rows * (256 + 4)

    # Every layer reads a cache, whether it has one or not: K and V of one head, in bf16.
    kv = sum(4 * (4096 * 512 if "full" in kind else 512 * 256) for kind in text["layer_types"])
    read = 1 / estimate(laid, 80 << 30, 1.0, 4096).plain_tokens_per_s
    assert math.isclose(read, shard_bytes(laid.target, "bfloat16", 0, 2, 1) + kv)


@pytest.mark.parametrize(
    ("kind", "ending"), [("E4B", ""), ("26B", "<|channel>thought\n<channel|>")]
)
def test_the_built_in_chat_format_has_an_empty_thought_on_larger_models(
    kind, ending, models, tmp_path
):
    folder = variant(models[kind].target, tmp_path / "model", {"eos_token_id": [1, 106]})
    template = Template(plan(folder).target.chat_template)
    text = template.render(messages=[{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert text == f"<|turn>user\nHi<turn|>\n<|turn>model\n{ending}"


def test_a_centroid_head_runs_with_random_weights(models):
    model = models["E4B"]
    with local(model.target, draft=model.assistant, chain=2, load_format="random") as engine:
        assert engine.generate(random_ids(5), max_tokens=5, ignore_eos=True).stats.rounds
