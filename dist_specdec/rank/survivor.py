"""What a rank's process keeps when its peers are lost, and how it lets go of the rest."""

import gc
import sys

import torch
import torch.distributed as dist

from dist_specdec.parallel.abort import Abort
from dist_specdec.parallel.group import leave_groups
from dist_specdec.parallel.peer_memory import can_meet_new_peers
from dist_specdec.rank.graphs import release_graphs
from dist_specdec.rank.models import Resident


class Survivor:
    """The part of a rank that outlasts its groups. A process that may be used again holds one.

    At each start of the ranks, such a process makes a new `Rank` on its `resident` weights. So it
    does all that a new process does, in the same order, but for reading them.
    """

    def __init__(self) -> None:
        self.resident = Resident()
        self.abort = Abort()  # for the groups of the present start
        self._excepthook = sys.excepthook

    def leave(self) -> None:
        """Free the last `Rank`, with its groups, KV and recordings. Nothing may refer to it still.

        If this raises or hangs, the process is of no further use.
        """
        if not can_meet_new_peers():  # a longer restart is better than slower sums ever after
            raise RuntimeError(f"torch {torch.__version__} cannot map a new peer's GPU memory")
        self.abort.set()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # which raises if a kernel has failed
        release_graphs()
        self.abort.finish()
        self.abort = Abort()
        leave_groups()
        if dist.get_pg_count():  # torch names groups by this count, so peers would not find them
            raise RuntimeError("it was interrupted while it joined its groups")
        sys.excepthook = self._excepthook  # torch wraps it again for each world
        gc.collect()  # models, caches and recordings refer to each other in cycles
        torch.cuda.empty_cache()
