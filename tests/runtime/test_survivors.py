"""On Ray only a lost rank is replaced: the others keep their processes and their weights.

The driver runs in this process, so that a test can strike at a chosen point of a restart.
"""

import shutil
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
import ray
import torch

import dist_specdec
from dist_specdec import EngineError
from dist_specdec.driver.interfaces import RankLost
from dist_specdec.driver.loop import Driver
from dist_specdec.rank import loading
from dist_specdec.rank.models import Resident
from dist_specdec.runtime.linked_ranks import LinkedRanks, LoadCrashed
from dist_specdec.runtime.messages import Load
from dist_specdec.runtime.ray import ranks as ray_ranks
from dist_specdec.runtime.ray import reservation
from dist_specdec.runtime.ray.cluster import scratch_folder
from tests.builders import ThreadRanks, plan, threaded
from tests.runtime.faults import PROMPTLY, Newcomers, alive, eventually, inflict, rank_processes
from tests.runtime.updates import PATIENCE, answers, open_streams, outputs
from tests.support import GEMMA, GEMMA_HEAD

pytestmark = pytest.mark.native  # their bits are the same at every TP degree

TP = 4


class StrickenRanks(ray_ranks.RayRanks):
    """Each of `faults` runs once, at the point that its key names."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.faults = {}

    def strike(self, point):
        self.faults.pop(point, lambda: None)()

    def step(self, step, meanwhile):
        if any(work.start for work in step.work):  # requests are under way
            self.strike("step")
        return super().step(step, meanwhile)

    def spawn(self, progress):
        self.strike("spawn")
        endpoints = super().spawn(progress)
        self.strike("rejoin")
        return endpoints

    def _send(self, rank, message):
        if isinstance(message, Load):  # the ranks before this one are forming their groups
            self.strike(f"load {rank}")
        super()._send(rank, message)

    def switch_weights(self, to_staged):
        self.strike("switch")
        return super().switch_weights(to_staged)


def finished(streams):
    for stream in streams:
        list(stream)
    return outputs([stream.result for stream in streams])


def replaced(engine, before):
    return [rank for rank, process in enumerate(rank_processes(engine)) if process != before[rank]]


def bytes_read(process):
    """By Linux's count, from files and links alike."""
    return process.io_counters().read_chars


@pytest.mark.cluster
class TestOnRay:
    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, embedded_ray, saves):
        laid = plan(saves[0].folder, draft=GEMMA_HEAD, chain=3, tp=TP, threads=1, max_restarts=50)
        with ExitStack() as stack:
            ranks = StrickenRanks(laid, stack.enter_context(scratch_folder()))
            stack.callback(ranks.release)
            driver = Driver(laid, ranks)
            stack.callback(driver.close)
            assert driver.wait_until_ready(2 * PATIENCE)
            yield dist_specdec.Engine(driver, stack), ranks

    def test_survivors_keep_their_pids_and_read_no_weights_again(self, running, saves):
        engine, ranks = running
        before, infos = rank_processes(engine), engine.status().ranks
        assert answers(engine) == saves[0].answers  # after which nothing is left to import
        read = [bytes_read(process) for process in before]
        ranks.faults["step"] = lambda: inflict("kill", before[0])

        assert finished(open_streams(engine)) == saves[0].answers
        assert (replaced(engine, before), engine.status().restarts) == ([0], 1)
        assert engine.status().ranks[1:] == infos[1:]
        shard = (saves[0].folder / "model.safetensors").stat().st_size / TP
        assert all(bytes_read(before[rank]) - read[rank] < shard / 10 for rank in range(1, TP))

    def test_rejoining_leaks_nothing(self, running, saves):
        engine, ranks = running

        def false_alarm():
            raise RankLost("a rank that does not exist died", [TP])

        def holdings(process):
            segments = [each for each in process.memory_maps(False) if "collectives" in each.path]
            return process.num_fds(), process.num_threads(), len(segments)

        def rejoin():
            ranks.faults["step"] = false_alarm
            assert answers(engine) == saves[0].answers

        before = rank_processes(engine)
        rejoin()
        held = holdings(before[1])
        ranks.faults["load 0"] = ranks.faults["load 2"] = false_alarm  # two starts are given up
        rejoin()
        assert not ranks.faults
        rejoin()
        eventually(lambda: all(map(int.__le__, holdings(before[1]), held)), PROMPTLY, pause=0.2)
        assert replaced(engine, before) == []

    def test_ranks_lost_at_once_cost_one_restart_though_one_only_froze(self, running, saves):
        engine, ranks = running
        before, restarts = rank_processes(engine), engine.status().restarts
        ranks.faults["step"] = lambda: (inflict("suspend", before[1]), inflict("kill", before[3]))
        assert finished(open_streams(engine)) == saves[0].answers
        assert (replaced(engine, before), engine.status().restarts) == ([1, 3], restarts + 1)
        eventually(lambda: not alive([before[1]]), PROMPTLY)

    def test_survivors_go_back_from_an_update_and_outlast_a_rank_lost_as_it_joins(
        self, running, saves
    ):
        engine, ranks = running
        before, restarts, newcomers = rank_processes(engine), engine.status().restarts, Newcomers()
        ranks.faults["load 3"] = lambda: inflict("kill", newcomers.first("RankActor"))
        ranks.faults["switch"] = lambda: inflict("kill", before[3])
        with pytest.raises(EngineError, match="not updated"):
            engine.update_weights(saves[1].folder)
        assert answers(engine) == saves[0].answers
        assert (replaced(engine, before), engine.status().restarts) == ([3], restarts + 2)

    def test_a_failed_rejoin_becomes_a_full_restart_for_free_and_waits_for_late_resources(
        self, running, saves, monkeypatch, caplog
    ):
        engine, ranks = running
        before, restarts = rank_processes(engine), engine.status().restarts
        monkeypatch.setattr(reservation, "_FIRST_START_S", 0.2)
        monkeypatch.setattr(reservation, "SLOW_S", 0.4)  # so a first start would have given up

        def false_alarm():
            ranks.faults["rejoin"] = kill_a_survivor
            raise RankLost("a rank that does not exist died", [TP])

        def kill_a_survivor():
            inflict("kill", before[2])
            ranks.faults["spawn"] = lose_the_resources

        def lose_the_resources():
            ranks.release()
            tenant = ray.util.placement_group([{"CPU": 1}])  # all that an embedded Ray has
            assert tenant.wait(PATIENCE)
            threading.Thread(target=evict_once_the_wait_is_announced, args=[tenant]).start()

        def evict_once_the_wait_is_announced(tenant):
            try:
                eventually(lambda: "Waiting up to 600 s" in caplog.text)
            finally:
                ray.util.remove_placement_group(tenant)

        ranks.faults["step"] = false_alarm
        assert finished(open_streams(engine)) == saves[0].answers
        assert (replaced(engine, before), engine.status().restarts) == ([0, 1, 2, 3], restarts + 1)
        assert caplog.text.count("Waiting up to") == 1


def test_only_ranks_that_have_finished_a_start_count_as_survivors(monkeypatch):
    ranks, made = ray_ranks.RayRanks(plan(GEMMA, tp=TP, device="cpu"), None), []

    def start(self, failure):
        made.append(self._missing())
        self._actors |= dict.fromkeys(self._missing(), "an actor")
        if failure:
            raise failure
        return [mock.Mock(kv_cache_memory=1 << 20)]

    def ranks_made(failure=None):
        """By each attempt of one start."""
        made.clear()
        monkeypatch.setattr(LinkedRanks, "start", lambda self, _: start(self, failure))
        try:
            ranks.start(lambda share: None)
        except RankLost as lost:
            ranks.drop(lost)
        return made

    monkeypatch.setattr(ray_ranks.ray, "kill", mock.Mock())
    for failure in LoadCrashed("failed", [1]), LoadCrashed("failed", [1]), None:
        assert ranks_made(failure) == [[0, 1, 2, 3]]
    ranks.drop(RankLost("died", [1, 2]))
    assert ranks_made(RankLost("died while starting", [1])) == [[1, 2]]
    assert ranks_made() == [[1, 2]]


def test_kept_weights_serve_without_their_files_and_never_in_place_of_others(saves, tmp_path):
    resident = Resident()

    class Kept(ThreadRanks):
        def start(self, progress):
            super().start(progress)
            shutil.rmtree(self.doomed, ignore_errors=True)
            cpu = torch.device("cpu")
            self.ranks = [loading.Rank(self.plan, 0, cpu, None, progress, resident=resident)]
            return [self.ranks[0].info]

    folder, counts = shutil.copytree(saves[0].folder, tmp_path / "save"), []
    for source, doomed, save in [
        (folder, tmp_path / "nothing", saves[0]),
        (folder, folder, saves[0]),
        (saves[1].folder, tmp_path / "nothing", saves[1]),
    ]:
        Kept.doomed = doomed
        with threaded(source, Kept) as (engine, _):
            assert answers(engine) == save.answers
        counts.append(len(resident.weights))
    assert len(set(counts)) == 1
