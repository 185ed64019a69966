"""`update_weights` over links: an engine answers as one started on the weights that it serves."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_specdec import CheckpointError, ConfigError, EngineError
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.rank import room
from tests.builders import plan
from tests.runtime.faults import DEDICATED, STEP_TIMEOUT, engine_with, inflict, rank_processes
from tests.runtime.updates import (
    OPTIONS,
    PARAMS,
    PATIENCE,
    REQUESTS,
    Gate,
    answers,
    begin_update,
    came_from,
    linked,
    open_streams,
    tuned,
)
from tests.support import GEMMA, GEMMA_HEAD

pytestmark = pytest.mark.native  # their bits are the same at every TP degree


def save(checkpoint, folder):
    """Write a checkpoint over the files in `folder`, as a trainer does."""
    return shutil.copytree(
        checkpoint.folder, folder, copy_function=shutil.copyfile, dirs_exist_ok=True
    )


def serves(engine, checkpoint):
    status = engine.status()
    assert (status.state, status.updating, status.fingerprint) == ("ready", False, checkpoint.id)
    return answers(engine) == checkpoint.answers


def half_way_on_rank_1(monkeypatch, folder, act):
    """Call `act` once, when rank 1 has read half of the layers in `folder`."""
    read, pending = TensorFile.read, [act]

    def watched(file, name, *spans):
        here = threading.current_thread().name == "rank 1" and file.path.parent == folder
        if here and ".layers.6." in name and pending:
            pending.pop()()
        return read(file, name, *spans)

    monkeypatch.setattr(TensorFile, "read", watched)


def break_disk():
    raise OSError("the disk broke")


@pytest.mark.parametrize("options", [{"tp": 1}, {"tp": 2}, DEDICATED], ids=str)
def test_open_requests_finish_on_the_old_weights_and_later_ones_wait_for_the_new(
    options, saves, tmp_path
):
    old, new = saves
    with linked(save(old, tmp_path), draft=GEMMA_HEAD, max_batch=2, **options) as (engine, ranks):
        pids = [rank.pid for rank in engine.status().ranks]
        with ranks.gate.shut():
            earlier = open_streams(engine)  # the third is still in the queue
            ranks.gate.await_arrival()
            update = begin_update(engine, target=save(new, tmp_path))
            later = open_streams(engine)
        assert came_from(old, earlier)
        assert came_from(new, later)
        assert later[0].result.stats.cached_tokens == 0
        update.result(PATIENCE)
        assert engine.generate(**REQUESTS[0], **PARAMS).stats.cached_tokens > 0
        assert serves(engine, new)
        assert [rank.pid for rank in engine.status().ranks] == pids
        assert engine.status().restarts == 0


def test_a_restart_before_the_switch_keeps_to_the_old_weights_and_one_after_it_to_the_new(saves):
    old, new = saves
    with linked(old.folder) as (engine, ranks):
        with ranks.gate.shut():
            earlier = open_streams(engine)
            ranks.gate.await_arrival()
            update = begin_update(engine, target=new.folder)
            later = open_streams(engine)
            ranks.kill(1)
        assert came_from(old, earlier)
        assert came_from(new, later)
        update.result(PATIENCE)
        ranks.kill(0)
        assert answers(engine) == new.answers
        assert (engine.status().restarts, engine.status().fingerprint) == (2, new.id)


def test_a_restart_whose_weights_were_saved_over_takes_the_update_and_fails_open_requests(
    saves, tmp_path
):
    old, new = saves
    with linked(save(old, tmp_path)) as (engine, ranks):
        with ranks.gate.shut():
            earlier = open_streams(engine)
            ranks.gate.await_arrival()
            update = begin_update(engine, target=save(new, tmp_path))
            later = open_streams(engine)
            ranks.kill(1)
        for stream in earlier:
            with pytest.raises(EngineError, match=r"old weights are gone.*has changed"):
                list(stream)
        assert came_from(new, later)
        update.result(PATIENCE)
        assert serves(engine, new)

        # With no update to turn to, it may serve nothing.
        save(old, tmp_path)
        ranks.kill(1)
        with pytest.raises(EngineError, match=r"model\.safetensors has changed"):
            engine.generate(**REQUESTS[0], **PARAMS)


def test_a_failure_on_one_rank_leaves_the_old_weights_serving_though_their_files_are_gone(
    saves, tmp_path, monkeypatch
):
    old, new = saves
    head = shutil.copytree(GEMMA_HEAD, tmp_path / "head")
    folder = save(old, tmp_path / "target")
    with linked(folder, draft=head) as (engine, _):
        assert serves(engine, old)  # which fills the prefix cache
        shutil.rmtree(head)
        half_way_on_rank_1(monkeypatch, save(new, folder), break_disk)
        with pytest.raises(ConfigError, match=r"rank 1 could not load .*the disk broke"):
            engine.update_weights(folder)
        assert serves(engine, old)

        weights = folder / "model.safetensors"
        half_way_on_rank_1(monkeypatch, folder, lambda: os.truncate(weights, 1000))
        with pytest.raises(CheckpointError, match=r"could not load .*model\.safetensors"):
            engine.update_weights(folder)
        assert serves(engine, old)

        engine.update_weights(save(new, folder))
        assert serves(engine, new)
        assert engine.status().restarts == 0


def test_a_rank_that_planned_with_its_own_copy_as_under_torchrun_keeps_what_stays(
    saves, tmp_path, monkeypatch
):
    old, _ = saves
    own = plan(save(old, tmp_path / "copy"), draft=GEMMA_HEAD, **OPTIONS)
    monkeypatch.setattr(room, "free_memory", lambda device: 0)  # so it would need the old files
    with linked(old.folder, own_plans={1: own}, draft=GEMMA_HEAD) as (engine, _):
        shutil.rmtree(tmp_path / "copy")
        engine.update_weights(draft=tuned(GEMMA_HEAD, tmp_path / "head"))
        assert serves(engine, old)


def test_without_room_for_both_the_way_back_is_the_old_files(saves, tmp_path, monkeypatch):
    old, new = saves
    monkeypatch.setattr(room, "free_memory", lambda device: 0)
    with linked(old.folder, draft=GEMMA_HEAD) as (engine, _):
        half_way_on_rank_1(monkeypatch, save(new, tmp_path), break_disk)
        with pytest.raises(ConfigError, match="the disk broke"):
            engine.update_weights(tmp_path)
        assert serves(engine, old)
        engine.update_weights(tmp_path)
        assert serves(engine, new)

        monkeypatch.setattr(TensorFile, "read", lambda *_: pytest.fail("a weight was read"))
        with pytest.raises(ConfigError, match=r"no room .*has changed.*to a new folder"):
            engine.update_weights(save(old, tmp_path))
        assert serves(engine, new)


def test_a_slow_load_is_no_hang_and_a_second_update_waits_its_turn(saves, monkeypatch):
    old, new = saves
    loading = Gate()
    with linked(old.folder, step_timeout=STEP_TIMEOUT) as (engine, _), ThreadPoolExecutor() as pool:
        half_way_on_rank_1(monkeypatch, new.folder, loading.pass_through)
        with loading.shut():
            first = begin_update(engine, target=new.folder)
            loading.await_arrival()
            second = pool.submit(engine.update_weights, old.folder)
            waiting, (unwanted, *_) = open_streams(engine), open_streams(engine)
            unwanted.cancel()
            assert [delta.finish_reason for delta in unwanted] == ["cancelled"]
            time.sleep(STEP_TIMEOUT + 0.5)
            status = engine.status()
            assert (status.state, status.updating, status.silent_ranks) == ("ready", True, [])
            assert 0 < status.loaded < 1 and status.fingerprint == old.id
        assert came_from(new, waiting)
        first.result(PATIENCE)
        second.result(PATIENCE)
        assert serves(engine, old)
        assert engine.status().restarts == 0


def test_a_rank_lost_in_the_load_fails_the_update_and_closing_ends_one(saves, monkeypatch):
    old, new = saves
    loading = Gate()
    with linked(old.folder) as (engine, ranks):
        half_way_on_rank_1(monkeypatch, new.folder, lambda: ranks.kill(1))
        with pytest.raises(EngineError, match=r"not updated: rank 1 .* died"):
            engine.update_weights(new.folder)
        assert serves(engine, old)

        half_way_on_rank_1(monkeypatch, new.folder, loading.pass_through)
        with loading.shut():
            update = begin_update(engine, target=new.folder)
            loading.await_arrival()
            (stream, *_) = open_streams(engine)
            engine.close()
            for call in (update.result, lambda: list(stream), lambda: engine.update_weights(GEMMA)):
                with pytest.raises(EngineError, match="closed"):
                    call()


@pytest.mark.cluster
@pytest.mark.usefixtures("embedded_ray")
def test_on_ray_an_update_keeps_the_rank_and_outlasts_its_death(saves, tmp_path, monkeypatch):
    old, new = saves
    options = {"target": save(old, tmp_path / "save"), "tp": 1, "dtype": "float32"}
    with engine_with(**options) as engine:
        (rank,) = rank_processes(engine)
        with pytest.raises(CheckpointError, match="draft head"):
            engine.update_weights(GEMMA_HEAD)
        earlier = open_streams(engine)
        save(new, tmp_path / "save")
        monkeypatch.chdir(tmp_path)  # which is not the driver's working folder
        engine.update_weights("save", draft=tuned(GEMMA_HEAD, tmp_path / "head"))
        assert came_from(old, earlier)
        assert serves(engine, new) and rank_processes(engine) == [rank]
        inflict("kill", rank)
        assert answers(engine) == new.answers
        assert serves(engine, new) and engine.status().restarts == 1
