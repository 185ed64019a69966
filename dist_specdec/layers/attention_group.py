"""Data-parallel attention on one rank: which rows of a batch its group attends to.

Under `attention_dp` every rank still carries all rows of a pass. Only an attention block divides
them: each group takes the rows of the sequences whose KV it holds, and the block's one all-reduce
gives every rank every row again.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from dist_specdec.config.caches import SPARE_SLOTS, padding_slot
from dist_specdec.config.options import Options
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.partition import OwnRows
from dist_specdec.kernels.transfer import upload
from dist_specdec.protocol import Admission


class AttentionGroup:
    """The ranks that hold the KV of the same sequences, as one of them sees them.

    The `Runner` tells it of admissions, and layers reach it through their `Shard`. The target and
    a drafter on the same ranks share it.
    """

    def __init__(self, options: Options, rank: int, device: torch.device) -> None:
        self.members = options.tp // options.attention_dp
        self.index, self.member = divmod(rank, self.members)
        self.foreign_slots: set[int] = set()  # whose last sequence was another group's
        slots = options.max_batch + SPARE_SLOTS
        self._padding_slot = padding_slot(options.max_batch)  # which is no group's
        self._is_own = torch.zeros(slots, dtype=torch.int32, device=device)
        self._own_rows: WeakKeyDictionary[Batch, OwnRows] = WeakKeyDictionary()

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Note which group has each new sequence."""
        is_own = {each.slot: each.attention_group == self.index for each in admissions}
        if not is_own:
            return
        self.foreign_slots -= is_own.keys()
        self.foreign_slots |= {slot for slot, own in is_own.items() if not own}
        slots, flags = upload([list(is_own), list(is_own.values())], self._is_own.device)
        self._is_own[slots] = flags

    def own_rows(self, batch: Batch, kernels: Kernels) -> OwnRows:
        """This group's rows of a pass. All layers share them, so each pass needs a new `Batch`."""
        if batch not in self._own_rows:
            own = kernels.partition.own_rows(batch, self._is_own, self._padding_slot)
            self._own_rows[batch] = own
        return self._own_rows[batch]
