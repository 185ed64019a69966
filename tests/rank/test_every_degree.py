"""The TP degree changes not one bit of the output. The ranks are threads."""

import pytest

from dist_specdec.config.summation import in_rank_order
from dist_specdec.parallel.group import Group
from tests.builders import random_ids, random_llama, random_qwen2, threaded
from tests.checkpoint.quantizing import SCHEMES, compress, group
from tests.models import latent_models, mtp_models, seq2seq_models
from tests.models.oracles import WHOLE_ROWS, assert_matches, load
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD, SMOL_HEAD, expected_cases

pytestmark = pytest.mark.native

PROMPT = expected_cases(GEMMA_HEAD)[5]["prompt_ids"]
GREEDY = {}
SAMPLED = [
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 2},
    {"temperature": 1.3, "top_k": 200, "top_p": 0.95, "frequency_penalty": 0.3, "seed": 3},
]


def answers(target, requests, prompt=PROMPT, tokens=6, **options):
    """For each request, its tokens with the log-probabilities of 1024 others."""
    with threaded(target, **{"dtype": "bfloat16"} | options) as (engine, _):
        batch = [{"prompt": prompt} | request for request in requests]
        results = engine.generate_many(batch, max_tokens=tokens, **WHOLE_ROWS)
    assert all(len(result.logprobs) == tokens for result in results)
    assert ("draft" in options) == any(any(result.stats.accepted) for result in results)
    return [result.logprobs for result in results]


def assert_same_at(degrees, target, **options):
    """In fp32 by default: in a model this small, rounding to bf16 can hide a changed last bit."""
    requests, options = [GREEDY, SAMPLED[1]], {"dtype": "float32"} | options
    whole = answers(target, requests, tokens=4, **options)
    for tp in degrees:
        assert answers(target, requests, tokens=4, tp=tp, **options) == whole, f"TP {tp}"


@pytest.mark.parametrize(
    ("name", "kv"),
    [("gemma4-tiny", "auto"), ("gemma4-tiny-int4", "auto"), ("gemma4-tiny-int4", "float8")],
)
def test_gemma_gives_the_same_logits_and_samples_with_and_without_a_drafter(name, kv):
    target, requests = CHECKPOINTS / name, [GREEDY, *SAMPLED]
    whole = answers(target, requests, kv_cache_dtype=kv)
    with_and_without = [each | {"chain": chain} for chain in (0, 3) for each in requests]
    for tp in 1, 2, 3, 4, 8:
        found = answers(target, with_and_without, tp=tp, draft=GEMMA_HEAD, kv_cache_dtype=kv)
        assert found == 2 * whole, f"TP {tp}"


@pytest.mark.hub
def test_smollm_gives_the_same_logits_and_samples_with_and_without_a_drafter(smol):
    """Its 9 heads and 3 KV heads divide unevenly."""
    prompt, requests = "Why is the sky blue?", [GREEDY, SAMPLED[1]]
    whole = answers(smol, requests, prompt)
    with_and_without = [each | {"chain": chain} for chain in (0, 3) for each in requests]
    for tp in 1, 2, 3, 4, 8:
        found = answers(smol, with_and_without, prompt, tp=tp, draft=SMOL_HEAD)
        assert found == 2 * whole, f"TP {tp}"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_model_in_which_nothing_divides_gives_the_same_logits(dtype, tmp_path):
    """It has biases, and at TP 8 and 9 some ranks hold none of its MLP."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    sizes = {"hidden_size": 63, "vocab_size": 1021}
    target = random_qwen2(tmp_path, **heads, **sizes)
    assert_same_at(range(2, 10), target, prompt=random_ids(20, high=1021), dtype=dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_weights_give_the_same_logits_where_ranks_cut_their_groups(scheme, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
    source = random_qwen2(tmp_path / "source", num_attention_heads=8, head_dim=48, **sizes)
    packed, _ = compress(source, tmp_path, [group(scheme)])
    assert_same_at((2, 3, 7, 8), packed, prompt=random_ids(20))


@pytest.mark.parametrize("group_size", [16, 48, 192, 384])
def test_groups_that_are_out_of_step_with_the_leaves_give_the_same_logits(group_size, tmp_path):
    """The leaves are 128 wide, so some ranks hold only the start or the end of a group."""
    sizes = {"num_attention_heads": 8, "intermediate_size": 1152, "num_hidden_layers": 1}
    scheme = group("w4a16-asym", "re:.*down_proj")
    scheme["weights"] = scheme["weights"] | {"group_size": group_size}
    packed, _ = compress(random_llama(tmp_path / "source", **sizes), tmp_path, [scheme])
    assert_same_at((3, 8), packed, prompt=random_ids(20))


@pytest.mark.parametrize("family", ["t5", "m2m_100"])
def test_an_encoder_and_decoder_give_the_same_logits(family):
    languages = seq2seq_models.LANGUAGES if family == "m2m_100" else {}
    request = {"prompt": seq2seq_models.SOURCES[0], **languages}
    target = seq2seq_models.folder(family)
    whole, *split = (answers(target, [request], tp=tp, dtype="float32") for tp in (1, 2, 3))
    assert split == [whole, whole]


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32"])
def test_latent_attention_and_experts_give_the_same_logits(model_type, tmp_path):
    indexer = latent_models.INDEXER if model_type == "deepseek_v32" else {}
    target, _ = latent_models.deepseek(tmp_path, model_type, **indexer)
    assert_same_at((2, 3, 4), target, prompt=random_ids(40))


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_experts_give_the_same_logits(quantize, tmp_path):
    sizes = {"moe_intermediate_size": 104 if quantize == "none" else 128, "num_hidden_layers": 2}
    mtp_models.Family(tmp_path, "glm4_moe", **sizes)
    assert_same_at((2, 3, 4), tmp_path, prompt=random_ids(40), quantize=quantize)


def test_mamba_layers_and_ungated_experts_give_the_same_logits(tmp_path):
    """At TP 3, a rank holds nothing of the experts."""
    mtp_models.Family(tmp_path, "nemotron_h")
    assert_same_at((2, 3), tmp_path, prompt=random_ids(40))


def test_without_exact_each_rank_sends_one_part_and_the_logits_are_still_right(
    gemma_oracle, monkeypatch
):
    seen, real = set(), Group.all_reduce

    def watched(group, parts, reduction, *more, **options):
        seen.add((len(parts), reduction))
        return real(group, parts, reduction, *more, **options)

    monkeypatch.setattr(Group, "all_reduce", watched)
    with threaded(GEMMA, tp=3, exact=False) as (engine, _):
        assert_matches(engine.generate(PROMPT, max_tokens=4, **WHOLE_ROWS), gemma_oracle)
    assert seen == {(1, in_rank_order(3))}


def test_heads_that_have_no_tree_still_give_the_right_logits(tmp_path):
    target = random_llama(tmp_path, head_dim=24)
    with threaded(target, tp=3) as (engine, _):
        assert_matches(engine.generate(random_ids(20), max_tokens=4, **WHOLE_ROWS), load(target))
