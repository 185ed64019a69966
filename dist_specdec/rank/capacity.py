"""How many rows of a pass an attention group computes, under `attention_dp`.

A group finds its rows on the device, but the host must size the kernels that read them. It counts
the busiest group's rows, so that all ranks agree and record the same rounds.
"""

from collections import Counter
from typing import Any

import torch

from dist_specdec.cache.slots import Sequences
from dist_specdec.rank.recording import MOST_CAPTURED_NODES
from dist_specdec.rank.tables import batches_in

# A capacity is a multiple of this, and saves at least as much. Each one is another size of round to
# record, and fewer rows are multiplied in about the time that reading the weights takes.
_CPU_STEP_ROWS = 8
_GPU_STEP_ROWS = 128


def set_capacities(
    tables: Any, sequences: Sequences, groups: int, device: torch.device, replays_passes: bool
) -> None:
    """Lower the `Batch.capacity` of each batch in `tables`, which are still on the host.

    A step that is not recorded whole `replays_passes`. A GPU has their graphs at full capacity
    only, so it keeps that for a pass which is too short to hide its launches.
    """
    on_cpu = device.type == "cpu"
    step = _CPU_STEP_ROWS if on_cpu else _GPU_STEP_ROWS
    for batch in batches_in(tables):
        keeps_graph = replays_passes and not on_cpu and len(batch) <= MOST_CAPTURED_NODES
        if keeps_graph or len(batch) < 2 * step:
            continue
        rows: Counter[int] = Counter()
        for slot, count in Counter(batch.slots.tolist()).items():
            if slot in sequences:  # padding is no group's
                rows[sequences[slot].attention_group] += count
        # At least an even share, so that the warm-up's padded rounds are those of an even batch.
        busiest = max([-(-len(batch) // groups), *rows.values()])
        capacity = -(-busiest // step) * step
        if capacity + step <= len(batch):
            batch.capacity = capacity
