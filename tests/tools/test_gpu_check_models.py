"""The models that `gpu-check` makes up, against the published configs."""

import pytest
import torch

from dist_specdec.config.options import load_options
from dist_specdec.planning.planner import make_plan
from dist_specdec.tools.gpu_check.inline_engine import InlineEngine
from dist_specdec.tools.gpu_check.models import DRAFTERS, Gemma
from tests.support import ROOT

PUBLISHED = ROOT.parent / "shared" / "reference" / "published"
FOLDERS = {
    "eagle3": "RedHatAI--gemma-4-31B-it-speculator.eagle3",
    "assistant": "google--gemma-4-31B-it-assistant",
    "dflash": "z-lab--gemma-4-31B-it-DFlash",
}


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not at hand")
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_the_default_sizes_are_the_published_ones(drafter):
    folders = {
        "target": PUBLISHED / "google--gemma-4-31B-it",
        "draft": PUBLISHED / FOLDERS[drafter],
    }
    options = load_options(None, folders | {"load_format": "random"})
    published, ours = make_plan(options, needs_tokenizer=False), Gemma(drafter=drafter).plan()
    assert ours.target.shape == published.target.shape
    assert ours.draft.checkpoint.shape == published.draft.checkpoint.shape
    assert ours.draft.checkpoint.manifest == published.draft.checkpoint.manifest
    for field in ("method", "settings", "taps", "block", "suggested_chain"):
        assert getattr(ours.draft, field) == getattr(published.draft, field)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_each_drafter_shrinks_with_its_target_and_drafts(drafter):
    tiny = Gemma(layers=6, hidden=64, heads=8, head_dim=16, window=40, vocab=256, drafter=drafter)
    plan = tiny.plan(max_batch=2, max_seq_len=64, kv_cache_memory="16MiB")
    (result,) = InlineEngine(plan, torch.device("cpu")).decode([5], max_tokens=8, chain=3)
    assert plan.draft.method == drafter
    assert result.stats.reached[0] > 0
