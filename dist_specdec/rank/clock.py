"""Timing the parts of a step."""

import time
from itertools import pairwise

import torch


class Clock:
    """A stopwatch with laps. A GPU runs behind the host, so there it uses events in its queue."""

    def __init__(self, device: torch.device) -> None:
        self._queued = device.type == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        if self._queued:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        """Seconds between the marks, once the device has passed the last."""
        if not self._queued:
            return [end - start for start, end in pairwise(self._times)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
