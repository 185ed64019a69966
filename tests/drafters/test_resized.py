"""A base model's drafters, on fine-tunes whose vocabulary was resized."""

import logging
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from dist_specdec import CheckpointError
from tests.builders import DROP, EMBEDDING, local, plan, read_tensors, threaded, variant
from tests.drafters.logit_oracles import (
    ASSISTANT,
    DFLASH,
    TRACED,
    AssistantOracle,
    ZLabOracle,
    assert_logits_match,
    tokens_a_round,
)
from tests.drafters.watching import watched
from tests.models import oracles
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

BASE = 1024
SIZES = {"added": BASE + 3, "padded": BASE + 64, "trimmed": BASE - 101}
NEW = [BASE, BASE + 1, BASE + 2]
CASE = expected_cases(GEMMA_HEAD)[1]
SETUPS = [
    [("added", 2, "native"), ("trimmed", 1, "torch")],
    [("padded", 1, "torch"), ("trimmed", 2, "native")],
]
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 3}


def resize(folder, vocab):
    """gemma4-tiny with `vocab` tokens. Three new ones take the place of tokens that it likes."""
    table = read_tensors(GEMMA)[EMBEDDING]
    liked = torch.tensor(CASE["token_ids"]).bincount().topk(3).indices
    table = F.pad(torch.cat([table, 1.02 * table[liked]]), (0, 0, 0, 64))[:vocab]
    variant(GEMMA, folder, {"text_config.vocab_size": vocab}, {EMBEDDING: table})
    if vocab > BASE:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(["<a>", "<b>", "<c>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def prompt_for(vocab):
    return [
        token for token in CASE["prompt_ids"][:9] + NEW + CASE["prompt_ids"][9:] if token < vocab
    ]


def head_ids():
    offsets = read_tensors(GEMMA_HEAD)["d2t"]
    return torch.arange(len(offsets)) + offsets


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    root = tmp_path_factory.mktemp("targets")
    return {name: resize(root / name, vocab) for name, vocab in SIZES.items()}


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("drafts"), read_tensors(GEMMA_HEAD)["lm_head.weight"]
    every_row = rows.new_zeros(BASE, 96).index_copy(0, head_ids(), rows)
    unmapped, no_map = {"draft_vocab_size": DROP}, {"d2t": DROP, "t2d": DROP}
    no_table = {"embed_tokens.weight": DROP}
    changes = {
        "eagle3-borrowing": ({}, no_table),
        "eagle3-unmapped": (unmapped, no_map | {"lm_head.weight": every_row}),
        "eagle3-bare": ({"draft_vocab_size": BASE}, no_map | no_table | {"lm_head.weight": DROP}),
    }
    return {name: variant(GEMMA_HEAD, root / name, *each) for name, each in changes.items()} | {
        "eagle3": GEMMA_HEAD,
        "assistant": ASSISTANT,
        "dflash": DFLASH,
        "pard": variant(GEMMA, root / "pard", {"pard_token": 4}),
        "model": GEMMA,
    }


def answers(target, vocab, tp, kernels, **options):
    """A greedy request, a sampled one with penalties, and one with a grammar."""
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "min_tokens": 8}
    requests = [
        {"ignore_eos": True},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.95, **penalties},
        {"temperature": 0.7, "json_schema": SCHEMA},
    ]
    requests = [{"prompt": prompt_for(vocab), **each} for each in requests]
    with threaded(target, tp=tp, kernels=kernels, **options) as (engine, _):
        return engine.generate_many(requests, max_tokens=16, seed=5, trace=True)


plain_answers = cache(answers)
HEADS = ["eagle3", "eagle3-borrowing", "eagle3-unmapped", "eagle3-bare", "assistant", "dflash"]


@pytest.mark.parametrize(
    ("draft", "target", "tp", "kernels"),
    [  # each drafter meets a larger and a smaller vocabulary, and both degrees
        (draft, *case)
        for index, draft in enumerate([*HEADS, "pard", "model"])
        for case in SETUPS[index % len(SETUPS)]
    ],
)
def test_the_output_is_plain_decodings_and_drafts_are_accepted(
    draft, target, tp, kernels, targets, drafts
):
    setup = targets[target], SIZES[target], tp, kernels
    drafted = answers(*setup, draft=drafts[draft], chain=3)
    assert [each.token_ids for each in drafted] == [e.token_ids for e in plain_answers(*setup)]
    assert tokens_a_round(each.trace for each in drafted) > 1.1
    proposed = [token for each in drafted for step in each.trace for token in step["proposed"]]
    assert max(proposed) < SIZES[target]
    if target != "trimmed":
        assert all(set(NEW) & set(each.token_ids) for each in drafted[:2])


@pytest.mark.parametrize("draft", ["eagle3", "assistant", "dflash", "pard", "model"])
def test_added_tokens_that_never_come_up_change_no_round(draft, drafts, tmp_path):
    table = read_tensors(GEMMA)[EMBEDDING]
    table = torch.cat([table, table.mean(0).expand(3, -1)])  # as transformers starts them
    config = {"text_config.vocab_size": BASE + 3}
    traces = []
    for target in (GEMMA, variant(GEMMA, tmp_path / "target", config, {EMBEDDING: table})):
        with local(target, draft=drafts[draft], chain=3) as engine:
            traces.append(engine.generate(CASE["prompt_ids"], **TRACED | {"max_tokens": 24}).trace)
    assert traces[0] == traces[1]


@pytest.mark.parametrize("target", ["added", "trimmed"])
@pytest.mark.parametrize("draft", ["eagle3", "eagle3-bare"])
def test_an_eagle3_head_embeds_zeros_for_new_tokens_and_drops_lost_ones(
    draft, target, targets, drafts
):
    vocab = SIZES[target]
    oracle = oracles.EagleHead(drafts[draft], oracles.load(targets[target]), [2, 7, 10])
    if draft == "eagle3":
        oracle.weights["embed_tokens"] = F.pad(oracle.weights["embed_tokens"], (0, 0, 0, 3))
        oracle.weights["lm_head"] = oracle.weights["lm_head"][head_ids() < vocab]
    with local(targets[target], draft=drafts[draft], chain=3) as engine:
        result = engine.generate(prompt_for(vocab), **TRACED | {"max_tokens": 20})
    assert oracles.proposals(result) == oracle.expected(result)


@pytest.mark.parametrize(("draft", "oracle"), [(ASSISTANT, AssistantOracle), (DFLASH, ZLabOracle)])
def test_a_borrowed_embedding_has_the_new_tokens(draft, oracle, targets):
    target = targets["added"]
    with watched(target, target_ids=False, draft=draft, chain=3, tp=2) as (engine, logits):
        result = engine.generate(prompt_for(BASE + 3), **TRACED | {"max_tokens": 14})
    assert set(NEW) & set(result.token_ids[:-2])
    assert_logits_match(logits, result, oracle(draft, oracles.load(target)))


@pytest.mark.parametrize("draft", ["eagle3", "model"])
def test_a_drafter_in_eight_bits_drafts_on_after_a_token_that_it_lacks(draft, targets, drafts):
    prompt = [BASE, *prompt_for(BASE + 3)]
    with local(targets["added"], draft=drafts[draft], chain=3, dtype="bfloat16") as engine:
        drafted, plain = (engine.generate(prompt, **TRACED, **o) for o in ({}, {"chain": 0}))
    assert drafted.token_ids == plain.token_ids
    assert tokens_a_round([drafted.trace]) > 1.2


def test_a_draft_model_without_a_tokenizer_is_judged_by_its_vocabularys_size(targets, tmp_path):
    draft = variant(GEMMA, tmp_path / "draft")
    (draft / "tokenizer.json").unlink()
    wiring = plan(targets["added"], draft=draft).draft.wiring
    assert wiring["vocabulary"].startswith("1024 of 1027 tokens")
    with pytest.raises(CheckpointError, match="far from the target's, and it has no tokenizer"):
        plan(resize(tmp_path / "other", BASE - 513), draft=draft)


def test_an_unsorted_map_never_proposes_a_trimmed_token(targets, tmp_path):
    ids, vocab = head_ids().flip(0), SIZES["trimmed"]
    rows = read_tensors(GEMMA_HEAD)["lm_head.weight"].flip(0)
    rows[0] = 2 * rows[ids == CASE["token_ids"][2]]  # a lost token, which now wins at times
    tensors = {"lm_head.weight": rows, "d2t": ids - torch.arange(len(ids))}
    head = variant(GEMMA_HEAD, tmp_path / "head", tensors=tensors)
    setup = targets["trimmed"], vocab, 1, "torch"
    drafted = answers(*setup, draft=head, chain=3)
    assert [each.token_ids for each in drafted] == [e.token_ids for e in plain_answers(*setup)]
    assert max(map(max, oracles.proposals(drafted[0]).values())) == vocab - 1 < ids[0]


def test_dflash_warns_and_runs_if_its_mask_token_was_trimmed(targets, tmp_path, caplog):
    draft = variant(DFLASH, tmp_path / "dflash", {"dflash_config.mask_token_id": BASE - 1})
    setup = targets["trimmed"], SIZES["trimmed"], 1, "torch"
    with caplog.at_level(logging.WARNING, "dist_specdec"):
        drafted = answers(*setup, draft=draft, chain=3)
    assert "mask token 1023 was trimmed" in caplog.text
    assert [each.token_ids for each in drafted] == [e.token_ids for e in plain_answers(*setup)]


@pytest.mark.parametrize("draft", [GEMMA_HEAD, ASSISTANT, DFLASH])
@pytest.mark.parametrize("vocab", [BASE - 513, BASE + 513])
def test_a_far_different_vocabulary_is_another_target(draft, vocab, tmp_path):
    target = variant(GEMMA, tmp_path / "target", {"text_config.vocab_size": vocab})
    with pytest.raises(
        CheckpointError, match=f"another target.* vocabulary 1024 .* 96 and {vocab}"
    ):
        plan(target, draft=draft, load_format="random")
