"""Ranks on threads that act as processes do: rounds are recorded, and survivors keep weights."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from dist_specdec.driver.interfaces import RankLost
from dist_specdec.parallel.abort import Abort, Aborted
from dist_specdec.parallel.group import Group
from dist_specdec.parallel.shared_memory import SharedMemory, create_segment
from dist_specdec.rank import loading
from dist_specdec.rank.models import Resident
from tests.builders import ThreadRanks


class SharedRanks(ThreadRanks):
    """Their collectives go through shared memory, as those of one host's CPU ranks do."""

    replaceable = True

    def __init__(self, plan, *samplers):
        super().__init__(plan, *samplers)
        self.residents = [Resident() for _ in plan.placement.world]
        self._lock = threading.Lock()

    def _groups(self, store, rank, members, *_):
        groups = {}
        for ranks in (ranks for ranks in members if rank in ranks):
            with self._lock:
                if ranks not in self._segments:
                    self._segments[ranks] = create_segment(len(ranks))
            path, index = f"/proc/self/fd/{self._segments[ranks]}", ranks.index(rank)
            shared = SharedMemory(path, index, len(ranks), 60, self._abort)
            groups[ranks] = Group(index, len(ranks), None, shared, self._abort)
        return groups

    def start(self, progress):
        def load(rank):
            resident = self.residents[rank]
            return loading.Rank(
                self.plan, rank, torch.device("cpu"), None, progress, None, resident
            )

        self._segments, self._abort, self._killed = {}, Abort(), None
        self._pool = ThreadPoolExecutor(len(self.residents))
        with (
            mock.patch("torch.get_num_threads", return_value=1),
            mock.patch.object(loading, "form_groups", self._groups),
        ):
            self.ranks = list(self._pool.map(load, self.plan.placement.world))
        for segment in self._segments.values():
            os.close(segment)
        return [rank.info for rank in self.ranks]

    def die(self, rank):
        """For a rank's own thread to call in a step. Its successor reads the files again."""
        self._killed, self.residents[rank] = rank, Resident()
        self._abort.set()
        raise Aborted

    def step(self, step, meanwhile):
        try:
            return super().step(step, meanwhile)
        except Exception:
            self._abort.set()
            if self._killed is None:
                raise
            raise RankLost(f"rank {self._killed} died", [self._killed]) from None

    def stage_weights(self, served, updated):
        refusals = list(self._pool.map(lambda r: r.stage_weights(served, updated), self.ranks))
        return next(filter(None, refusals), None)

    def switch_weights(self, to_staged):
        list(self._pool.map(lambda rank: rank.switch_weights(to_staged), self.ranks))
        return [rank.info for rank in self.ranks]

    def restart_on(self, plan):
        self.plan = self.plan.with_weights_of(plan)
