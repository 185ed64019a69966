"""Checks of the kernels with which an attention group picks out its rows, and puts them back."""

import torch

from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels
from dist_specdec.tools.gpu_check.kernels.comparison import expect_same

_SLOTS = 9  # the last is the spare one


def own_rows(kernels: Kernels, rows: int, fields: int) -> None:
    """For groups with some rows, all and none, with and without room to spare."""
    data = torch.randint(1, 1000, (fields, rows), dtype=torch.int32)
    slots = Batch(data).slots.random_(_SLOTS - 1).tolist()
    for own in {0, 3, 4}, set(range(_SLOTS - 1)), set():
        wanted = torch.tensor([slot in own for slot in range(_SLOTS)], dtype=torch.int32)
        kept = [row for row, slot in enumerate(slots) if slot in own]
        places = torch.full([rows], -1)
        places[kept] = torch.arange(len(kept))
        for capacity in max(1, len(kept)), rows:
            found = kernels.partition.own_rows(Batch(data, capacity), wanted, _SLOTS - 1)
            padding = Batch(data.new_zeros(fields, capacity - len(kept)))
            padding.slots.fill_(_SLOTS - 1)
            expect_same(found.batch.data, torch.cat([data[:, kept], padding.data], 1), "in a batch")
            expect_same(found.rows, torch.tensor(kept + [-1] * len(padding)), "among the rows")
            expect_same(found.places, places, "among the places")


def gathering(kernels: Kernels, width: int) -> None:
    """Rows keep their bits, and a row of NaN that is left out leaves no trace."""
    x = torch.randn(3, 4, width).to(kernels.dtype)
    x[:, 2] = torch.nan
    x[:, 0, :2] = torch.tensor([0.0, -0.0])
    rows = torch.tensor([3, -1, 0, 1, -1], dtype=torch.int32)
    blank = torch.full_like(x[:, 0], -0.0)
    expected = torch.stack([x[:, 3], blank, x[:, 0], x[:, 1], blank], 1)
    found = kernels.partition.gather(x, rows)
    expect_same(found.view(torch.uint8), expected.view(torch.uint8), "among gathered rows' bytes")
