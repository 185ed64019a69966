"""Which GPU a rank binds on a real embedded Ray, which is told of three that do not exist."""

import json
import sys

import pytest

from tests.support import GEMMA

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("nothing_is_left")]

# Another tenant holds the first GPU. The ranks' actors are real, up to where they would load.
PROGRAM = """
import functools, json, os, pathlib, sys, tempfile, time
from unittest import mock
import ray
from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import Options
from dist_specdec.runtime.ray import cluster, rank_actor, ranks

folder = pathlib.Path(tempfile.mkdtemp(dir="/run/tmp"))

def report(link, plan, rank, local_index, *_):
    (folder / str(rank)).write_text(json.dumps([local_index, os.getenv("CUDA_VISIBLE_DEVICES")]))
    (folder / str(rank)).rename(folder / f"{rank}.json")

class WithoutTorch(rank_actor.RankActor):
    def __init__(self):
        sys.modules["dist_specdec.parallel.rendezvous"] = mock.Mock()
        sys.modules["dist_specdec.runtime.rank_service"] = mock.Mock(serve_rank=report)

ranks.RankActor = WithoutTorch
ray.init = functools.partial(ray.init, num_gpus=3)
with cluster.connection.use(None):
    ray.get(ray.util.placement_group([{"GPU": 1}]).ready())
    placed = ranks.RayRanks(plan_for(Options(target=sys.argv[1], tp=2)), str(folder))
    placed.spawn(lambda _: None)
    while len(reports := list(folder.glob("*.json"))) < 2:
        time.sleep(0.05)
print(json.dumps(sorted(json.loads(each.read_text()) for each in reports)))
"""
NUMBERS, UUIDS = "5,0,2", "GPU-c,GPU-a,GPU-b"
NOSET = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


@pytest.mark.parametrize(
    ("environment", "bound"),
    [
        ({}, [[1, None], [2, None]]),
        ({"CUDA_VISIBLE_DEVICES": NUMBERS} | NOSET, [[1, NUMBERS], [2, NUMBERS]]),
        ({"CUDA_VISIBLE_DEVICES": UUIDS}, [[1, UUIDS], [2, UUIDS]]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b,MIG-c"}, [[0, "MIG-b"], [0, "MIG-c"]]),
    ],
    ids=["unset", "numbers on a cluster that hides none", "uuids", "instances of one GPU"],
)
def test_a_rank_sees_its_nodes_gpus_and_binds_the_one_that_ray_gave_it(lab, environment, bound):
    ended = lab.n1.run(sys.executable, "-c", PROGRAM, GEMMA, **environment)
    assert json.loads(ended.out) == bound
