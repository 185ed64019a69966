import gc
import os
from contextlib import ExitStack

import pytest

import dist_specdec
from tests.support import GEMMA, GEMMA_HEAD, SMOL, downloaded, native_library

os.environ.pop("RAY_ADDRESS", None)  # never run on a cluster that the developer happens to use

CLUSTER_FILES = pytest.StashKey[set]()


def pytest_configure():
    """Each worker keeps to cores of its own: ranks wait badly for one that a stranger displaces."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        own = cores[int(worker.removeprefix("gw")) % count :: count] or cores
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))


def pytest_collection_modifyitems(config, items):
    """The files with cluster tests are the long ones. They go first, so workers end together."""
    long = {item.path for item in items if item.get_closest_marker("cluster")}
    items.sort(key=lambda item: item.path not in long)
    config.stash[CLUSTER_FILES] = long


def pytest_runtest_setup(item):
    """Without a C compiler, tests that are marked `native` or ask for those kernels are skipped."""
    kernels = item.callspec.params.get("kernels") if hasattr(item, "callspec") else None
    if kernels == "native" or item.get_closest_marker("native"):
        native_library()


@pytest.fixture(scope="module", autouse=True)
def only_own_garbage():
    """Collections during a file pass over all that is older, such as torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def kept_for_cluster_files():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module", autouse=True)
def no_idle_ray(request, kept_for_cluster_files):
    """Ends the embedded Ray after the last file of cluster tests. Idle, it takes 3% of a core."""
    if request.path not in request.config.stash[CLUSTER_FILES]:
        kept_for_cluster_files.close()


@pytest.fixture(scope="module")
def embedded_ray(kept_for_cluster_files):
    """Keeps one embedded Ray up across files, so that each engine pays only for its own actors."""
    from dist_specdec.runtime.ray.cluster import connection

    kept_for_cluster_files.enter_context(connection.use(None))


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct's folder."""
    return downloaded(SMOL)


@pytest.fixture(scope="session")
def gemma():
    """gemma4-tiny with its head, in fp32 in this process, at chain 3."""
    with dist_specdec.start(
        GEMMA, draft=GEMMA_HEAD, chain=3, dtype="float32", runtime="local"
    ) as engine:
        yield engine


@pytest.fixture(scope="session")
def gemma_oracle():
    """transformers' gemma4-tiny, in fp32."""
    import torch
    from transformers import Gemma4ForConditionalGeneration

    model = Gemma4ForConditionalGeneration.from_pretrained(GEMMA, dtype=torch.float32)
    return model.eval().requires_grad_(False)
