"""What a recorded native pass may do besides calling kernels, and what is refused."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dist_specdec.kernels.native.guard import NotReplayableError
from dist_specdec.parallel.group import Group
from tests.kernels.test_kernels import make
from tests.support import ROOT

ROWS, WIDTH = 4, 16
DATA = torch.ones(3, ROWS, dtype=torch.int64)

# What a layer might do with its activations and its batch, and how the error names it.
FORBIDDEN = {
    "arithmetic": (lambda x, data: x * 2, "`mul`"),
    "joining": (lambda x, data: torch.cat([x, x]), "`cat`"),
    "gathering": (lambda x, data: x[data[0]], "`index`"),
    "in place": (lambda x, data: x.relu_(), "`relu_`"),
    "assigning": (lambda x, data: x.__setitem__(0, x[1]), "`copy_`"),
    "filled allocation": (lambda x, data: torch.zeros(2), "`zeros`"),
    "host values": (lambda x, data: torch.tensor([1.0]), "`tensor`"),
    "item": (lambda x, data: x[0, 0].item(), "`item`"),
    "int": (lambda x, data: int(data[0, 0]), "`item`"),
    "bool": (lambda x, data: bool(x[0, 0]), "`is_nonzero`"),
    "tolist": (lambda x, data: data.tolist(), "`tolist`"),
    "numpy": (lambda x, data: data.numpy(), "`numpy`"),
    "asarray": (lambda x, data: np.asarray(x), "`numpy`"),
    "slice by value": (lambda x, data: x[: data[0, 0]], "`item`"),
    "narrow by value": (lambda x, data: x.narrow(0, data[0, 0], 1), "`narrow`"),
    "split by value": (lambda x, data: x.tensor_split(data[0]), "`tensor_split`"),
    "clone": (lambda x, data: x.clone(), "`clone`"),
    "contiguous": (lambda x, data: x[:, :8].contiguous(), "`contiguous` to make a copy"),
    "reshape": (lambda x, data: x.T.reshape(-1), "`reshape` to make a copy"),
    "flatten": (lambda x, data: x.T.flatten(), "`flatten` to make a copy"),
    "to": (lambda x, data: x.to(torch.bfloat16), "`to` to make a copy"),
}


@pytest.mark.parametrize("inference", [True, False], ids=["inference mode", "default mode"])
@pytest.mark.parametrize("kind", FORBIDDEN)
def test_a_torch_operation_in_a_recorded_pass_is_refused_by_name(kind, inference):
    kernels = make("native")
    operation, name = FORBIDDEN[kind]

    def run(x, data):
        operation(kernels.add(x, x), data)
        return ()

    with torch.inference_mode(inference), pytest.raises(NotReplayableError, match=name) as caught:
        kernels.replayable(run, Group())(torch.randn(ROWS, WIDTH), DATA)
    assert "`Kernels`" in str(caught.value) and "not replayable" in str(caught.value)


@torch.inference_mode()
def test_a_refused_pass_is_refused_again_and_leaves_torch_and_the_kernels_working():
    kernels, x = make("native"), torch.randn(ROWS, WIDTH)
    replay = kernels.replayable(lambda x, data: (-kernels.add(x, x),), Group())
    for _ in range(2):
        with pytest.raises(NotReplayableError):
            replay(x, DATA)
    assert torch.equal(kernels.add(x, x), 2 * x)


@torch.inference_mode()
def test_views_are_replayed_with_fresh_values():
    kernels = make("native")

    def run(x, data):
        low, high = kernels.add(x, x).reshape(2 * ROWS, -1).contiguous().float().chunk(2)
        return (kernels.add(low[1:], high[:-1]).T,)

    replay = kernels.replayable(run, Group())
    for x in torch.randn(2, ROWS, WIDTH):
        assert torch.equal(replay(x, DATA)[0], run(x, DATA)[0])


@torch.inference_mode()
def test_a_buffer_that_torch_allocated_lives_as_long_as_the_recording():
    """The sampler allocates so. Were such a buffer freed, a replay would overwrite a stranger."""
    kernels, addresses = make("native"), []

    def copied(x):
        y = torch.empty(ROWS, WIDTH)
        kernels.copy_rows(y, x)
        return y

    def run(x, data):
        addresses.extend(copied(x).data_ptr() for _ in range(50))
        return (copied(x),)

    replay = kernels.replayable(run, Group())
    replay(torch.randn(ROWS, WIDTH), DATA)
    strangers = [torch.zeros(ROWS, WIDTH) for _ in range(200)]
    assert len({*addresses, *(tensor.data_ptr() for tensor in strangers)}) == 250
    x = torch.randn(ROWS, WIDTH)
    assert torch.equal(replay(x, DATA)[0], x)


def test_recordings_that_overlap_on_two_threads_bind_only_their_own():
    """The first to start is the first to end, which saved and restored flags would not survive."""
    x = torch.randn(ROWS, WIDTH)

    def record(kernels, started, finish):
        def run(x, data):
            started.set()
            assert finish.wait(60)
            return (kernels.add(x, x),)

        return kernels.replayable(run, Group())(x, DATA)[0]

    with ThreadPoolExecutor(2) as pool:
        recordings = []
        for _ in range(2):
            started, finish = threading.Event(), threading.Event()
            recordings.append((pool.submit(record, make("native"), started, finish), finish))
            assert started.wait(60)
        doubled = 2 * x
        for output, finish in recordings:
            finish.set()
            assert torch.equal(output.result(), doubled)
    assert not is_in_torch_dispatch_mode()


def test_the_guard_does_not_import_dynamo():
    code = """
import sys, torch
from dist_specdec.kernels.native.guard import views_and_allocations_only
with views_and_allocations_only([]):
    torch.empty(2, 2)[0]
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
