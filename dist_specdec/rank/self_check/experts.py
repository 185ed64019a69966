"""Stand-ins for a model's routed experts, and the check of its routers.

Rounding may change which experts a row chooses, after which two right results are far apart. So the
experts get a seeded routing, and the router is checked by itself.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.shapes import ExpertsShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import RouterWeights, Routing
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.layers.routed_experts import RoutedExperts
from dist_specdec.layers.shard import Shard
from dist_specdec.parallel.group import Group
from dist_specdec.rank.self_check.verdicts import WrongResult, require_close, require_same

_MODULE = "experts"
_DOWN = re.compile(r"(.+\.experts\.\d+)\.down_proj\.weight")  # see `routed_tensors`
_DISTINCT_ROWS = 97  # that a stand-in's tokens stand for, and that a router is checked on
# Two experts of about one row in 10,000 are so close that fp32's rounding orders them.
_NEAR_TIES = 2
_WEIGHT_TOLERANCE = 1e-3


class Mixture(NamedTuple):
    """A few random experts, stored and divided as some of a model's are."""

    shape: ExpertsShape  # the model's own
    checkpoint: Checkpoint


def _few(shape: ExpertsShape) -> ExpertsShape:
    """The shape with just so many experts that rows can choose differently."""
    return replace(shape, count=shape.chosen + 1, groups=1, chosen_groups=1)


def mixtures(model: Checkpoint, group: Group) -> tuple[Mixture, ...]:
    """One for each size and storage of the model's routed experts. This rank is home to all."""
    shapes = {shape.intermediate: shape for shape in model.shape.experts if shape}
    kinds = {}
    for found in filter(None, map(_DOWN.fullmatch, model.manifest)):
        parts = (f"{found[1]}.{part}_proj.weight" for part in ("gate", "up", "down"))
        names = [name for name in parts if name in model.tensors]
        kinds[tuple((model.tensors[n].shape, model.tensors[n].storage) for n in names)] = names

    def mixture(names: list[str]) -> Mixture:
        shape = shapes[model.tensors[names[-1]].shape[1]]
        tensors, manifest = {}, {}
        for expert in range(_few(shape).count):
            for name in names:
                own = ".".join([_MODULE, str(expert), *name.split(".")[-2:]])
                tensors[own] = replace(model.tensors[name], file=None, name=own)
                spec = model.manifest[name]
                home = spec.group_of(group.rank, group.size)
                manifest[own] = replace(spec, holder=home, spares=0)
        return Mixture(shape, Checkpoint(model.shape, tensors, manifest))

    return tuple(map(mixture, kinds.values()))


class LoadedMixture:
    """One rank's part of a `Mixture`. A row's token alone says what it holds and chooses."""

    def __init__(self, mixture: Mixture, kernels: Kernels, group: Group, quantize: bool) -> None:
        shape, model = _few(mixture.shape), mixture.checkpoint.shape
        weights = Weights(mixture.checkpoint, kernels.device, lambda _: None)
        shard = Shard(kernels, group, weights, quantize=quantize)
        self._layer = RoutedExperts(shard, _MODULE, shape, model.activation)
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(_DISTINCT_ROWS, shape.latent or model.hidden, generator=generator)
        best = torch.rand(_DISTINCT_ROWS, shape.count, generator=generator).topk(shape.chosen)
        self._by_token = [each.to(kernels.device) for each in (x, best.indices.int(), best.values)]

    def forward(self, batch: Batch) -> Tensor:
        """The sum of each row's experts, `[rows, width]`."""
        rows = batch.tokens % _DISTINCT_ROWS
        x, experts, weights = (each[rows] for each in self._by_token)
        return self._layer(x, Routing(experts, weights), batch)


def check_router(kernels: Kernels, shape: ExpertsShape, width: int) -> None:
    """Route seeded rows, with scales and without: as the reference does, and one as among all."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(kernels.device)

    x, matrix = noise(_DISTINCT_ROWS, width), noise(shape.count, width) * width**-0.5
    bias = noise(shape.count) / 4 if shape.biased else None
    reference = TorchKernels(kernels.device, kernels.dtype)
    for scales in None, noise(shape.count):
        router = RouterWeights(shape, matrix, bias, scales)
        found, wanted = kernels.experts.route(x, router), reference.experts.route(x, router)
        agree = (found.experts == wanted.experts).all(1)
        if (~agree).sum() > _NEAR_TIES:
            raise WrongResult("a router's experts differ from the reference's")
        complaint = "a router's weights differ from the reference's"
        require_close([found.weights[agree]], [wanted.weights[agree]], _WEIGHT_TOLERANCE, complaint)
        alone = kernels.experts.route(x[:1], router)
        require_same(alone, [each[:1] for each in found], "a row's routing differs among others")
