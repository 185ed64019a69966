"""The window shift, against vLLM's cases and against a version that moves a row at a time."""

import json
import random

import numpy as np
import pytest
import torch

from dist_specdec.drafters.mtp.shift import History, Runs, shift_runs
from tests.support import ROOT

VECTORS = ROOT.parent / "shared" / "vectors" / "multi_layer_shift.json"
FIELDS = ("token_ids", "positions", "slot_mapping")


def test_it_reproduces_the_published_cases():
    if not VECTORS.exists():
        pytest.skip(f"{VECTORS.name} is not part of this repository")
    cases = json.loads(VECTORS.read_text())["cases"]
    assert cases
    for case in cases:
        layout, cache = case["common_attn_metadata"], case["initial_cache"]
        bounds, positions = np.array(layout["query_start_loc"]), np.array(case["target_positions"])
        rows = [torch.tensor(each) for each in (case["target_token_ids"], positions)]
        rows.append(torch.tensor(layout["slot_mapping"]))
        before = [torch.tensor([each[name] for each in cache]) for name in FIELDS]
        starts = bounds[:-1]
        last = case["token_indices_to_sample"] - starts
        windows, history = shift_runs(
            Runs([*rows, rows[0][:, None] / 2], np.diff(bounds), last, positions[starts]),
            History([*before, before[0][..., None] / 2], np.array([each["len"] for each in cache])),
        )
        kept = list(zip(FIELDS, history.fields, strict=False))
        assert case["expected"] == {
            "prev_token_ids": windows.fields[0].tolist(),
            "prev_positions": windows.fields[1].tolist(),
            "slot_mapping": windows.fields[2].tolist(),
            "token_indices_to_sample": (starts + windows.last).tolist(),
            "seq_lens": (layout["seq_lens"] - positions[starts] + windows.first_positions).tolist(),
            "cached": [
                {"len": count} | {name: field[index].tolist() for name, field in kept}
                for index, count in enumerate(history.counts)
            ],
        }, case["name"]
        for tokens, *_, states in (windows.fields, history.fields):
            assert torch.equal(states[..., 0], tokens / 2)


def row_by_row(window, last, position, earlier, capacity):
    window, earlier = list(window), list(earlier)
    while last < len(window) - 1 and position and earlier:
        window = [earlier.pop(), *window[:-1]]
        last, position = last + 1, position - 1
    return window, last, position, window[: last + 1][-capacity:]


def test_any_batch_moves_as_its_sequences_do_alone():
    rng, distances = random.Random(0), set()

    def fields(values):
        ids = torch.tensor(values)
        return [ids, ids[..., None] * torch.tensor([0.5, -1.0])]

    for _ in range(400):
        capacity, cases = rng.randint(1, 5), []
        for _ in range(rng.randint(1, 6)):
            window = rng.sample(range(1, 10**6), rng.randint(1, 8))
            earlier = rng.sample(range(1, 10**6), rng.randint(0, capacity))
            cases.append((window, rng.randrange(len(window)), rng.choice([0, 1, 2, 50]), earlier))

        def batched(cases, capacity=capacity):
            windows, last, positions, earlier = zip(*cases, strict=True)
            return [
                *fields([row for window in windows for row in window]),
                *map(np.array, (list(map(len, windows)), last, positions)),
                *fields([each + [0] * (capacity - len(each)) for each in earlier]),
                np.array(list(map(len, earlier))),
            ]

        given = batched(cases)
        moved, kept = shift_runs(Runs(given[:2], *given[2:5]), History(given[5:7], given[7]))
        ours = *moved.fields, moved.sizes, moved.last, moved.first_positions, *kept.fields
        expected = batched([row_by_row(*case, capacity) for case in cases])
        assert [each.tolist() for each in (*ours, kept.counts)] == [e.tolist() for e in expected]
        distances |= set(moved.last - given[3])
    assert distances == set(range(6))
