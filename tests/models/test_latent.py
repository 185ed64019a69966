"""DeepSeek-V3, V3.2 and Mistral Large 3, small and random, against transformers."""

import shutil
from functools import cache, partial

import pytest
import torch

from dist_specdec import CheckpointError
from dist_specdec.kernels import torch_latent
from dist_specdec.layers.routed_experts import RoutedExperts
from tests.builders import DROP, edit_json, local, plan, random_ids, read_tensors, threaded, variant
from tests.models import oracles
from tests.models.latent_models import INDEXER, deepseek, mistral, to_fp8
from tests.models.oracles import WHOLE_ROWS, assert_matches

MODELS = {
    "v3": deepseek,
    "v32": partial(deepseek, model_type="deepseek_v32", **INDEXER),
    "mistral": mistral,
    "v3-other-switches": partial(
        deepseek,
        q_lora_rank=None,
        rope_interleave=False,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        norm_topk_prob=False,
    ),
    "mistral-scaled-fp8": partial(mistral, apply_scale=True, block=(16, 32)),
}
PROMPT = random_ids(50)
PROMPTS = [PROMPT, random_ids(9, seed=1), random_ids(27, seed=2)]
EXPERT = "model.layers.2.mlp.experts.11.down_proj.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder and its transformers model, by name."""
    return cache(lambda name: MODELS[name](tmp_path_factory.mktemp(name)))


def assert_runs_like(folder, model, **options):
    with threaded(folder, max_batch_tokens=32, **options) as (engine, _):
        assert_matches(engine.generate(PROMPT, max_tokens=4, **WHOLE_ROWS), model)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match(name, tp, made):
    assert_runs_like(*made(name), tp=tp)


def test_ranks_with_unequal_shares_match_on_the_torch_kernels(made):
    assert_runs_like(*made("v32"), tp=3, kernels="torch")


@pytest.mark.parametrize("name", ["v3", "v32"])
def test_attention_cut_into_small_pieces_matches(name, made, monkeypatch):
    monkeypatch.setattr(torch_latent, "_KEYS_AT_ONCE", 7)
    monkeypatch.setattr(torch_latent, "_VALUES_AT_ONCE", 7 * 40 * 3)
    assert_runs_like(*made(name), kernels="torch")


def test_a_token_runs_only_its_own_experts(made, monkeypatch):
    layers, run = [], RoutedExperts.__call__
    monkeypatch.setattr(RoutedExperts, "__call__", lambda *x: layers.append(x[0]) or run(*x))
    with local(made("v3")[0], graphs=False) as engine:
        engine.generate(PROMPT, max_tokens=1)
    assert [int(layer.loads.sum()) for layer in layers] == [len(PROMPT) * 3] * 2


def test_the_published_config_keys_and_a_stored_mtp_layer_change_nothing(made, tmp_path):
    folder, model = made("v3")
    rope = dict(model.config.rope_parameters)
    older = {"rope_parameters": DROP, "rope_theta": rope.pop("rope_theta")}
    older |= {"rope_scaling": {"type": rope.pop("rope_type"), **rope}, "head_dim": DROP}
    older |= {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    mtp = {"model.layers.3.eh_proj.weight": torch.ones(64, 128)}
    assert_runs_like(variant(folder, tmp_path / "model", older, mtp), model)


@pytest.mark.parametrize(("tp", "kernels"), [(1, "auto"), (2, "auto"), (2, "torch")])
def test_block_scaled_fp8_matches_its_dequantized_weights(tp, kernels, made, tmp_path):
    source, coded, plain = made("v32")[0], {}, {}
    for name, weight in read_tensors(source).items():
        if weight.ndim == 2 and ".layers." in name and not name.endswith("gate.weight"):
            coded[name], coded[f"{name}_scale_inv"], plain[name] = to_fp8(weight, (16, 32))
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
    folder = variant(source, tmp_path / "fp8", {"quantization_config": scheme}, coded)
    assert plan(folder).target.tensors[EXPERT.removeprefix("model.")].dtype == "F8_E4M3"
    model = oracles.load(variant(source, tmp_path / "plain", tensors=plain))
    assert_runs_like(folder, model, tp=tp, kernels=kernels)


def test_a_float8_cache_matches_rounded_latents(made, monkeypatch):
    folder, model = made("v3")
    kind = type(model.model.layers[0].self_attn)
    expand = kind.expand_kv

    def rounding(self, *cached):
        return expand(self, *(each.to(torch.float8_e4m3fn).float() for each in cached))

    monkeypatch.setattr(kind, "expand_kv", rounding)
    assert_runs_like(folder, model, kv_cache_dtype="float8")


@pytest.mark.native  # on this prompt the torch kernels, like transformers in bf16, are 0.44 off
def test_bf16_logits_stay_close(made):
    folder, model = made("v3")
    with local(folder, dtype="bfloat16") as engine:
        top = engine.generate(PROMPT, max_tokens=1, **WHOLE_ROWS).logprobs[0].top
    exact = oracles.logits(model, PROMPT)[-1].log_softmax(-1)[list(top)]
    assert 0 < (torch.tensor(list(top.values())) - exact).std() < 0.2 * exact.std()


class Spoiler:
    """Knows the right texts, and gets a draft wrong at each depth in turn."""

    def __init__(self, device, texts):
        self.texts = texts

    def propose(self, requests):
        return [self._chain(each) for each in requests]

    def _chain(self, request):
        known = len(request.tokens)
        text = next(text for text in self.texts if text[:known] == request.tokens)
        wrong = request.state["wrong"] = (request.state.get("wrong", -1) + 1) % 4
        return [token ^ (n == wrong) for n, token in enumerate(text[known:][: request.count])]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v3", {"kernels": "torch", "kv_cache_dtype": "float8"}),
        ("v32", {"tp": 2}),
        ("mistral", {}),
    ],
)
def test_bf16_logits_are_bit_identical_across_chains_chunks_and_batch_mates(name, options, made):
    start = partial(threaded, made(name)[0], dtype="bfloat16", **options)
    request = {"max_tokens": 13, "trace": True, **WHOLE_ROWS}
    with start() as (engine, _):
        alone = [engine.generate(prompt, **request) for prompt in PROMPTS]
    texts = [each.prompt_token_ids + each.token_ids for each in alone]
    drafter = {"method": f"{__name__}:Spoiler", "draft_option": {"texts": texts}, "chain": 3}
    with start(max_batch_tokens=11, **drafter) as (engine, _):
        together = engine.generate_many(PROMPTS, **request)
    for ours, plain in zip(together, alone, strict=True):
        assert {each["accepted"] for each in ours.trace} == {0, 1, 2, 3}
        assert ours.token_ids == plain.token_ids
        assert (ours.logprobs == plain.logprobs) is True  # spares pytest a very long diff


def test_cached_prefixes_and_preempted_sequences_match(made):
    folder, model = made("v32")
    page = 16 * 3 * (32 + 8 + 12) * 4
    with local(folder, prefix_cache=True, kv_cache_memory=8 * page) as engine:
        engine.generate(PROMPT, max_tokens=1)
        prompts = [PROMPT[:40], random_ids(30, seed=3), random_ids(30, seed=4)]
        results = engine.generate_many(prompts, max_tokens=12, **WHOLE_ROWS)
    assert results[0].stats.cached_tokens == 32
    assert any(each.stats.preemptions for each in results)
    for result in results:
        assert_matches(result, model)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("v3", {"kv_lora_rank": DROP}, "'kv_lora_rank' is required"),
        ("v3", {"attention_bias": True}, "attention_bias"),
        ("v3", {"n_group": 5}, "12 experts cannot form n_group = 5"),
        ("v3", {"num_experts_per_tok": 7}, "has 6 experts to choose from"),
        ("v3", {"topk_method": "group_limited_greedy"}, "topk_method"),
        ("v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("v3", {"index_topk": 8}, "index_topk"),
        ("v3", {"n_routed_experts": 16}, "missing tensor layers.1.mlp.experts.12"),
        ("v3", {"model_type": "deepseek_v32"}, "missing tensor layers.0.self_attn.indexer"),
        ("v3", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        ("v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("v32", {"index_head_dim": 4}, "less than qk_rope_head_dim"),
        ("v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(name, config, words, made, tmp_path):
    with pytest.raises(CheckpointError, match=words):
        plan(variant(made(name)[0], tmp_path / "model", config))


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"kv_lora_rank": DROP}, "Mistral Large 3 only"),
        ({"dim": DROP}, "params.json key 'dim' is required"),
        ({"moe.route_every_n": 2}, "'moe' cannot be 2"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"quantization": {"qformat_weight": "int4"}}, "int4"),
    ],
)
def test_params_that_would_be_misread_are_refused(params, words, made, tmp_path):
    folder = shutil.copytree(made("mistral")[0], tmp_path / "model")
    edit_json(folder / "params.json", params)
    with pytest.raises(CheckpointError, match=words):
        plan(folder)


def test_a_degree_that_cuts_an_experts_blocks_matches(made):
    assert_runs_like(*made("mistral-scaled-fp8"), tp=3)
