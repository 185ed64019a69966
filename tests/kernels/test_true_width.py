"""gemma4-31B's layers on the native kernels give the same bits at every TP degree."""

import pytest
import torch

from dist_specdec.checkpoint import random_values
from dist_specdec.tools.gpu_check import degrees
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma

CASES = dict(degrees.cases(Gemma(layers=PERIOD, vocab=4096), torch.device("cpu"), kernels="native"))


@pytest.fixture(autouse=True)
def drawn_once(monkeypatch):
    """Otherwise each rank draws whole rows of random weights, to keep a few of their columns."""
    drawn, draw = {}, random_values._draw

    def sliced(stored, shape_values, dtype, device, spans, per_element=1):
        if stored.name not in drawn:
            whole = tuple(map(range, stored.shape))
            drawn[stored.name] = draw(stored, shape_values, dtype, device, whole, per_element)
        *rows, last = (slice(span.start, span.stop) for span in spans)
        columns = slice(last.start // per_element, last.stop // per_element)
        return drawn[stored.name][*rows, columns].contiguous()

    monkeypatch.setattr(random_values, "_draw", sliced)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("name", CASES)
def test_layer(name):
    CASES[name]()
