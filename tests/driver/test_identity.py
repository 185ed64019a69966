"""Ranks and drivers that return serve only if they compute what the first did."""

import json
import os
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import save_file

from dist_specdec import CheckpointError, EngineError
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.plan import Edition
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.driver import loop
from tests.driver.breakdowns import PATIENCE, KeptLedger, Rig

FACTS = {"kernels": "kernel backend", "arithmetic": "arithmetic", "checksum": "checksum"}


def ready(engine):
    assert engine.go().submit(1).is_unchanged
    return engine


def updated(plan, new_target):
    tensors = {"w": StoredTensor("new", None, "w", (1,), "F32")} if new_target else {}
    target = replace(plan.target, tensors=tensors)
    return replace(plan, target=target, edition=Edition(1, "tag"))


@pytest.mark.parametrize("field", FACTS)
@pytest.mark.parametrize("returning", ["rank", "driver", "replica"])
def test_a_rank_that_differs_serves_no_step_and_is_named(rig, returning, field):
    ledger = KeptLedger()
    engine = ready(rig(ledger=ledger))
    if returning != "rank":
        engine = rig(ledger=ledger if returning == "driver" else ledger.replica())
    steps = len(engine.ranks.steps)
    engine.ranks.reports[1][field] = "other"
    call = engine.lose_once()
    engine.go()
    assert type(call.error) is EngineError
    assert f"rank 1 on node1 cannot serve: its {FACTS[field]}" in str(call.error)
    assert (engine.status().state, len(engine.ranks.steps)) == ("failed", steps)


def test_threads_a_process_and_a_drafters_own_rank_may_differ(rig):
    engine = rig()
    engine.ranks.reports[2] = {"role": "draft"}
    fingerprint = ready(engine).status().fingerprint
    engine.ranks.reports[1] = {"threads": 7, "pid": 2, "host": "elsewhere"}
    engine.ranks.reports[2] |= {"kernels": "torch", "arithmetic": "other"}
    assert engine.lose_once().is_unchanged and engine.status().fingerprint == fingerprint


def test_ranks_with_different_drafters_all_load_again_and_fail_if_that_does_not_help(rig):
    engine = ready(rig())
    ranks = engine.ranks

    def read_the_new_drafter():
        ranks.reports[1]["draft_checksum"] = "new"
        if ranks.stops:
            ranks.reports[0]["draft_checksum"] = "new"

    ranks.load_fault = read_the_new_drafter
    assert engine.lose_once().is_unchanged and (ranks.stops, engine.status().restarts) == (1, 1)
    ranks.load_fault = lambda: ranks.reports[1].update(draft_checksum="its host's own")
    assert "rank 1 on node1 has read other weights for the drafter" in str(engine.lose_once().error)


def test_after_an_update_the_new_weights_are_what_all_must_have(rig):
    ledger = KeptLedger()
    first, agreeing, straying = (ready(rig(ledger=ledger.replica())) for _ in range(3))
    plan = updated(first.driver.plan(), new_target=True)
    for engine in (first, agreeing):
        engine.ranks.reports[0]["checksum"] = "new"
        engine.driver.follow_update(plan)
        assert engine.lose_once().is_unchanged
    straying.ranks.reports[0]["checksum"] = "saved over since"
    with pytest.raises(EngineError, match=r"rank 0 on node0 .*checksum"):
        straying.driver.follow_update(plan)
    first.ranks.reports[0]["checksum"] = ""
    assert "rank 0 on node0" in str(first.lose_once().error)


def test_an_update_of_the_drafter_does_not_excuse_another_target(rig):
    engine = ready(rig())
    engine.ranks.reports[1]["checksum"] = "other"
    with pytest.raises(EngineError, match=r"rank 1 on node1 .*checksum"):
        engine.driver.follow_update(updated(engine.driver.plan(), new_target=False))


def test_a_save_during_a_targets_first_load_is_refused_and_a_later_touch_is_not(rig, tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"w": np.ones(1, np.float32)}, file)

    def on_file(plan):
        tensor = StoredTensor(str(tmp_path), file, "w", (1,), "F32", stamp=TensorFile(file).stamp)
        return replace(plan, target=replace(plan.target, tensors={"w": tensor}))

    def save_again(*plans):
        os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))

    engine = ready(rig())
    served = engine.driver.plan()
    starting = Rig(on_file(served), engine.clock, None)
    starting.ranks.load_fault = save_again
    with closing(starting.driver), pytest.raises(CheckpointError, match="has changed since"):
        starting.go().driver.wait_until_ready(PATIENCE)

    engine.ranks.stage_weights = save_again
    with (
        patch.object(loop, "plan_update", lambda *given: on_file(served)),
        pytest.raises(CheckpointError, match="has changed since"),
    ):
        engine.driver.update_weights(str(tmp_path), None)
    assert engine.driver.plan() == served and engine.submit(2).is_unchanged

    engine.driver.follow_update(replace(on_file(served), edition=Edition(1, "tag")))
    engine.ranks.load_fault = save_again
    assert engine.lose_once().is_unchanged


def swap_two_tokens(saved):
    saved["model"]["vocab"] |= {"1": 2, "2": 1}


def strip_spaces(saved):
    saved["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": True}


@pytest.mark.parametrize("edit", [None, swap_two_tokens, strip_spaces])
def test_a_new_driver_that_would_tokenize_otherwise_takes_no_request(rig, tmp_path, edit):
    ledger = KeptLedger()
    ready(rig(ledger=ledger))
    file = tmp_path / "tokenizer.json"
    saved = json.loads(file.read_text())
    file.write_text(json.dumps(saved, indent=8))
    ready(rig(ledger=ledger))

    if edit:
        edit(saved)
        file.write_text(json.dumps(saved))
    else:
        (tmp_path / "chat_template.jinja").write_text("User: {{ messages[0].content }}")
    fact = "tokenizer" if edit else "chat template"
    with pytest.raises(EngineError, match=f"the driver on .* cannot serve: its {fact}"):
        rig(ledger=ledger).submit(1)


def test_a_replica_that_starts_on_other_weights_is_a_checkpoint_error(rig):
    ledger = KeptLedger()
    ready(rig(ledger=ledger))
    other = rig(ledger=ledger.replica())
    other.ranks.reports[0]["checksum"] = "other"
    with pytest.raises(CheckpointError, match="that host has another copy"):
        other.go().driver.wait_until_ready(PATIENCE)
