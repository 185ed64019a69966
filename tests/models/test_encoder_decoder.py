from contextlib import suppress
from functools import cache

import pytest
import torch

from dist_specdec import CheckpointError, ConfigError, RequestError
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.kernels.native.build import Unavailable, load_library
from dist_specdec.models.encoder_decoder.model import Encoder
from dist_specdec.planning.memory import kv_bytes
from tests.builders import local, plan, read_tensors, threaded, variant
from tests.models import seq2seq_models as small
from tests.models.seq2seq_models import LANGUAGES, SOURCES
from tests.support import GEMMA, GEMMA_HEAD, downloaded

NOISE = 0.08
LONG = {"max_tokens": 24, "ignore_eos": True}


@cache
def expected(family, text):
    source, start = small.inputs(family, text)
    return small.generated(small.model(family), source, start, 24, eos_token_id=None)


def pair(family, **options):
    return threaded(small.folder(family), draft=small.folder(family, NOISE), **options)


def tokens(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize(
    ("family", "pickled", "options"),
    [
        ("m2m_100", 0, {"tp": 1}),
        ("m2m_100", 0, {"tp": 2, "kernels": "torch"}),
        ("m2m_100", 1, {"tp": 1}),
        ("m2m_100", 3, {"tp": 2}),
        ("t5", 0, {"tp": 1, "kernels": "torch"}),
        ("t5-gated", 0, {"tp": 2}),
    ],
)
def test_a_batch_of_sources_has_transformers_logits_and_output(
    family, pickled, options, tmp_path_factory, monkeypatch
):
    if pickled:  # for the converted copy
        with suppress(Unavailable):  # or the kernels would be compiled again
            load_library()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    target = small.folder(family, pickled=pickled)
    with threaded(target, **options) as (engine, _):
        results = engine.generate_many(SOURCES, logprobs=1024, **LONG, **small.parameters(family))
    stored = Folder(str(target), pickles=True).tensors().values()
    tables = [each for each in stored if each.shape == small.model(family).lm_head.weight.shape]
    assert len(tables) == 1 + (family == "t5-gated")  # a converted pickle keeps no tied copies
    for text, result in zip(SOURCES, results, strict=True):
        ids, logprobs = expected(family, text)
        assert result.prompt_token_ids == small.inputs(family, text)[0]
        assert result.token_ids == ids
        assert result.text == small.tokenizer(family).decode(ids, skip_special_tokens=True)
        ours = [[row.top[token] for token in range(logprobs.shape[1])] for row in result.logprobs]
        torch.testing.assert_close(torch.tensor(ours), logprobs, atol=2e-4, rtol=0)
    assert len({tuple(ids) for ids in tokens(results)}) > 2


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("m2m_100", {"tp": 2, "draft_tp": 1}),
        ("t5-gated", {"tp": 2, "draft_placement": "dedicated"}),
    ],
)
def test_proposals_are_the_draft_models_own_continuations(family, options):
    with pair(family, chain=3, **options) as (engine, _):
        results = engine.generate_many(SOURCES[:2], trace=True, **LONG, **small.parameters(family))
    counts = set()
    for text, result in zip(SOURCES, results, strict=False):
        assert result.token_ids == expected(family, text)[0]
        (source, start), known = small.inputs(family, text), 1
        for entry in result.trace:
            if count := len(entry["proposed"]):
                before = start + result.token_ids[:known]
                own, _ = small.generated(
                    small.model(family, NOISE), source, before, count, eos_token_id=None
                )
                assert entry["proposed"] == own
                counts.add(entry["accepted"])
            known += entry["accepted"] + 1
    assert {0, 3} <= counts


def test_each_encoder_runs_once_and_the_drafts_only_when_it_drafts(monkeypatch):
    encode, calls = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda *given: (calls.append(given[0]), encode(*given)))
    with pair("m2m_100", chain=3) as (engine, _):
        engine.generate(SOURCES[1], chain=0, **LONG, **LANGUAGES)
        assert len(calls) == 1
        result = engine.generate(SOURCES[1], **LONG, **LANGUAGES)
    assert [encoder is calls[0] for encoder in calls] == [True, True, False]
    assert result.stats.encode_s > 0


@pytest.mark.parametrize("family", ["m2m_100", "t5-gated"])
def test_preempted_requests_encode_their_sources_again(family):
    tight = {"max_seq_len": 64, "kv_cache_memory": 12288 * 4 * 8, "max_batch_tokens": 40}
    sources = sorted(SOURCES * 2, key=len)  # six start at once, and each outgrows its first page
    with pair(family, chain=3, **tight) as (engine, _):
        results = engine.generate_many(sources, **LONG, **small.parameters(family))
        assert engine.status().kv_usage == 0
    assert any(result.stats.preemptions for result in results)
    assert tokens(results) == [expected(family, text)[0] for text in sources]


def test_no_page_is_kept_for_another_source():
    with local(small.folder("m2m_100"), prefix_cache=True) as engine:
        results = [engine.generate(text, **LONG, **LANGUAGES) for text in SOURCES]
        assert not any(pool._block_of for pool in engine._driver._active.scheduler.groups.pools)
    assert tokens(results) == [expected("m2m_100", text)[0] for text in SOURCES]


@pytest.mark.parametrize("family", ["m2m_100", "t5-gated"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_bf16_logits_depend_on_neither_drafts_nor_batch_mates(family, kernels):
    params = {"temperature": 0.8, "seed": 3, "logprobs": 3, **LONG, **small.parameters(family)}
    with pair(family, chain=4, dtype="bfloat16", kernels=kernels) as (engine, _):
        together = engine.generate_many(SOURCES[:3], **params)
        alone = [engine.generate(text, chain=0, **params) for text in SOURCES[:3]]
    assert [result.logprobs for result in together] == [result.logprobs for result in alone]
    assert all(result.stats.tau > 1 for result in together)


def test_suffix_drafts_change_nothing():
    with local(small.folder("t5"), method="suffix", chain=3) as engine:
        results = engine.generate_many(SOURCES, **LONG)
    assert tokens(results) == [expected("t5", text)[0] for text in SOURCES]
    assert any(result.stats.reached for result in results)


def test_a_source_too_long_for_the_draft_is_decoded_plainly(tmp_path):
    short = {"max_position_embeddings": 32}
    draft = variant(small.folder("m2m_100", NOISE), tmp_path / "draft", short)
    with local(small.folder("m2m_100"), draft=draft, chain=3) as engine:
        results = engine.generate_many(SOURCES[:2], **LONG, **LANGUAGES)
    assert tokens(results) == [expected("m2m_100", text)[0] for text in SOURCES[:2]]
    assert [bool(result.stats.reached) for result in results] == [True, False]


def test_the_plan_counts_the_one_allocation_that_holds_all_of_a_ranks_kv():
    with pair("m2m_100", tp=2, kv_cache_memory="1MiB") as (_, ranks):
        for number, runner in ranks.runners.items():
            pools = [kv.pool for c in runner.caches for kv in c.layers + c.source]
            assert len(pools) == 8
            (size,) = {pool.untyped_storage().nbytes() for pool in pools}
            assert len({pool.untyped_storage().data_ptr() for pool in pools}) == 1
            assert size == kv_bytes(ranks.plan, number) <= 2**20


def test_a_head_that_fine_tuning_untied_is_used(tmp_path):
    head = small.model("m2m_100").lm_head.weight.roll(1, 0)
    target = variant(small.folder("m2m_100"), tmp_path / "target", tensors={"lm_head.weight": head})
    with local(target) as engine:
        result = engine.generate(SOURCES[0], max_tokens=1, **LANGUAGES)
    assert result.token_ids == [(expected("m2m_100", SOURCES[0])[0][0] + 1) % len(head)]


def test_an_activation_that_overrides_t5s_own_is_refused(tmp_path):
    target = variant(small.folder("t5-gated"), tmp_path / "target", {"dense_act_fn": "gelu"})
    with pytest.raises(CheckpointError, match="dense_act_fn = 'gelu' is not implemented"):
        plan(target)


@pytest.fixture(scope="module")
def nllb():
    with local(small.folder("m2m_100")) as engine:
        yield engine


@pytest.mark.parametrize(
    ("prompt", "changes", "words"),
    [
        (
            "a",
            {"target_lang": "zho"},
            "target_lang 'zho'; the nearest codes are zho_Han., zho_Han.",
        ),
        ("a", {"source_lang": "de"}, "unknown source_lang 'de'; the nearest codes are deu_Latn"),
        ("a", {"source_lang": "gng_Latn"}, "the nearest codes are eng_Latn"),
        ("a", {"source_lang": None}, "needs source_lang"),
        ([5, 2], {"target_lang": None}, "needs target_lang"),
        ("a " * 94 + "a", {}, "the source has 97 tokens, but .* limited to 96"),
        ("", {}, "the prompt is empty"),
        ([{"role": "system", "content": "a"}], {}, "one user message"),
        ("a", {"json_schema": {"type": "object"}}, "json_schema is not implemented"),
        ("a", {"choice": ["a"]}, "choice is not implemented"),
        ("a", {"prompt_logprobs": 0}, "cannot score its prompt"),
    ],
)
def test_a_bad_request_is_refused(prompt, changes, words, nllb):
    with pytest.raises(RequestError, match=words):
        nllb.generate(prompt, **LANGUAGES | changes)


def test_ids_and_a_user_message_are_sources_too(nllb):
    ids, _ = small.inputs("m2m_100", SOURCES[0])
    prompts = [ids, [{"role": "user", "content": SOURCES[0]}], "a " * 93 + "a"]
    results = nllb.generate_many(prompts, **LONG, **LANGUAGES)
    assert tokens(results) == [expected("m2m_100", t)[0] for t in (*SOURCES[:1] * 2, prompts[2])]


def test_m2m_100s_own_codes_are_spelt_without_their_underscores(tmp_path):
    target = variant(small.folder("m2m_100"), tmp_path / "target")
    file = target / "tokenizer.json"
    file.write_text(file.read_text().replace("eng_Latn", "__en__").replace("deu_Latn", "__de__"))
    with local(target) as engine:
        result = engine.generate(SOURCES[0], source_lang="en", target_lang="de", **LONG)
    assert result.token_ids == expected("m2m_100", SOURCES[0])[0]


def test_models_without_language_codes_refuse_them(gemma):
    with pytest.raises(RequestError, match=r"target_lang cannot be used: .* gemma4 target"):
        gemma.generate("a", target_lang="deu_Latn")
    with (
        local(small.folder("t5")) as engine,
        pytest.raises(RequestError, match="no language codes"),
    ):
        engine.generate("a", source_lang="eng_Latn")


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("t5", {"draft": GEMMA_HEAD}, "method 'eagle3' cannot draft for an encoder-decoder"),
        ("t5", {"method": "mtp"}, "method 'mtp' cannot draft"),
        ("t5", {"method": "pard", "draft": "t5"}, "method 'pard' cannot draft"),
        ("t5", {"method": "mine:Drafter"}, "method 'mine:Drafter' cannot draft"),
        ("t5", {"draft": GEMMA}, "a gemma4 model cannot draft for a t5 target"),
        ("t5", {"draft": "m2m_100"}, "a m2m_100 model cannot draft for a t5 target"),
        (GEMMA, {"draft": "t5"}, "a t5 model cannot draft for a gemma4 target"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_by_name(target, options, words):
    def located(value):
        return small.folder(value) if value in ("t5", "m2m_100") else value

    with pytest.raises(ConfigError, match=words):
        plan(located(target), **{key: located(value) for key, value in options.items()})


def test_copies_of_the_embedding_must_be_equal(tmp_path):
    source, name = small.folder("t5"), "encoder.embed_tokens.weight"
    table = read_tensors(source)["shared.weight"].clone()
    assert plan(variant(source, tmp_path / "tied", tensors={name: table})).target.shape.encoder
    table[-1, -1] += 1
    with pytest.raises(CheckpointError, match=f"{name} and shared.weight differ, but must be tied"):
        plan(variant(source, tmp_path / "untied", tensors={name: table}))


FLAN_SOURCES = [
    "translate English to German: The train was late, so we walked home.",
    "Answer in a sentence: why do <extra_id_0> turn yellow? ",
]


@pytest.fixture(scope="module")
def flan():
    """The two folders, and transformers' source ids, tokens and text for each source."""
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    base, draft = (downloaded(f"google/flan-t5-{size}") for size in ("base", "small"))
    oracle = T5ForConditionalGeneration.from_pretrained(base, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(base)
    sources = tokenizer(FLAN_SOURCES).input_ids
    ids = [small.generated(oracle, source, [0], 24)[0] for source in sources]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    return base, draft, list(zip(sources, ids, texts, strict=True))


@pytest.mark.hub
@pytest.mark.parametrize("tp", [1, 2])
def test_flan_t5_base_drafted_by_small_gives_transformers_output(tp, flan):
    base, draft, wanted = flan
    with threaded(base, draft=draft, tp=tp, chain=3) as (engine, _):
        results = engine.generate_many(FLAN_SOURCES, max_tokens=24)
    assert [(r.prompt_token_ids, r.token_ids, r.text) for r in results] == wanted
    assert results[0].stats.tau > 1.5
