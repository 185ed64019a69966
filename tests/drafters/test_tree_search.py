"""Every drafter's trees, against a search written apart over independent code's logits."""

import pytest
import torch

from dist_specdec.confidence import CHOICES, Calibration
from dist_specdec.driver.speculation.calibration import Calibrator
from tests.builders import local, random_qwen3
from tests.drafters.logit_oracles import ASSISTANT, DFLASH, AssistantOracle, ZLabOracle
from tests.models import oracles
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

PROMPT = expected_cases(GEMMA_HEAD)[1]["prompt_ids"]
DEPTH, DRAFTS, WIDTH = 3, 7, 4
MASK = 4


def likeliest_texts(logits_after):
    """A beam search, and then its best nodes, each as the drafts that lead to it."""
    beam, found = [((), 1.0)], []
    for _ in range(DEPTH):
        offers = []
        for text, chance in beam:
            scores, ids = logits_after(text).topk(CHOICES)
            own = zip(ids.tolist(), Calibration().chances(scores.tolist()), strict=True)
            offers += [((*text, token), chance * share) for token, share in own]
        beam = sorted(offers, key=lambda offer: -offer[1])[:WIDTH]
        found += beam
    return {text for text, _ in sorted(found, key=lambda offer: -offer[1])[:DRAFTS]}


def texts_of(entry):
    texts = []
    for token, parent in zip(entry["proposed"], entry["parents"], strict=True):
        texts.append((*(texts[parent] if parent >= 0 else ()), token))
    return set(texts)


def assert_trees_match(target, draft, logits, monkeypatch):
    """`logits(committed, drafts)` is the oracle's row after both, by the target's ids."""
    monkeypatch.setattr(Calibrator, "observe", lambda *_: None)
    with local(target, draft=draft, chain=DEPTH, tree=DRAFTS) as engine:
        result = engine.generate(PROMPT, max_tokens=22, ignore_eos=True, trace=True)
    ids, known = PROMPT + result.token_ids, len(PROMPT) + 1
    rounds = 0
    for entry in result.trace:
        if len(ids) - known > DEPTH:
            expected = likeliest_texts(lambda text, known=known: logits(ids[:known], list(text)))
            assert texts_of(entry) == expected
            assert entry["proposed"][: entry["accepted"]] == ids[known:][: entry["accepted"]]
            assert tuple(ids[known:][: entry["accepted"] + 1]) not in expected
            rounds += 1
        known += entry["accepted"] + 1
    assert rounds >= 5


def test_eagle3(gemma_oracle, monkeypatch):
    head = oracles.EagleHead(GEMMA_HEAD, gemma_oracle, taps=(2, 7, 10))
    assert_trees_match(GEMMA, GEMMA_HEAD, head.logits, monkeypatch)


@pytest.mark.parametrize(("folder", "kind"), [(ASSISTANT, AssistantOracle), (DFLASH, ZLabOracle)])
def test_the_assistant_and_dflash(folder, kind, gemma_oracle, monkeypatch):
    oracle, states = kind(folder, gemma_oracle), {}

    def logits(committed, drafts):
        if len(committed) not in states:
            states[len(committed)] = oracle.read(committed)
        return oracle.logits(states[len(committed)], committed, len(drafts) + 1, [*drafts, 0])[-1]

    assert_trees_match(GEMMA, folder, logits, monkeypatch)


@pytest.mark.parametrize("is_pard", [False, True], ids=["model", "pard"])
@torch.no_grad()
def test_a_draft_model_and_pard_with_a_sliding_layer(is_pard, tmp_path, monkeypatch):
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    marks = {"pard_token": MASK, "spd_type": "pard"} if is_pard else {}
    target = random_qwen3(tmp_path / "target")
    draft = random_qwen3(tmp_path / "draft", **window, **marks)  # the same weights, so often right
    model = oracles.load(draft)

    def logits(committed, drafts):
        return oracles.logits(model, committed + ([MASK] * len(drafts) if is_pard else drafts))[-1]

    assert_trees_match(target, draft, logits, monkeypatch)
