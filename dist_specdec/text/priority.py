"""Keeping one request's slow work from the cores that the ranks need."""

import contextlib
import os
import sys
import threading

_NICENESS = 10  # a tenth of a busy core, so that the work still ends while the ranks never rest


def lower_priority(thread_id: int | None = None) -> None:
    """Lower the priority of this thread, or of the one with this native id, for good.

    Only Linux has a priority for each thread. The work should not hold the GIL.
    """
    if sys.platform == "linux":
        thread_id = thread_id or threading.get_native_id()
        with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
            usual = os.getpriority(os.PRIO_PROCESS, thread_id)
            os.setpriority(os.PRIO_PROCESS, thread_id, usual + _NICENESS)
