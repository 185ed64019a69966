import random
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dist_specdec.driver import crashers, isolation, loop, restarts
from tests.driver.breakdowns import Clock, Rig
from tests.driver.simulation import TOKENIZER, simulated_plan


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Makes a `Rig` from `simulated_plan`'s options. Its tokenizer's folder is `tmp_path`."""
    clock = Clock()
    for module in (loop, restarts, crashers):
        monkeypatch.setattr(module, "time", clock)
    delays = random.Random(0)
    monkeypatch.setattr(isolation, "random", SimpleNamespace(SystemRandom=lambda: delays))
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")

    def make(drafter="eagle3", ledger=None, **options):
        options = {"chain": 3, "max_seq_len": 512, "max_batch_tokens": 64, **options}
        plan = simulated_plan(drafter, **options)
        both = range(2)
        placement = replace(plan.placement, target=both, draft=both if drafter else range(0))
        plan = replace(plan, tokenizer_source=str(tmp_path), placement=placement)
        made = Rig(plan, clock, ledger)
        stack.callback(made.driver.close)
        return made

    with ExitStack() as stack:
        yield make
