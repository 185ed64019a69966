"""A mixture of experts. Each rank holds a slice of every expert, so ranks work equally hard."""

import torch
from torch import Tensor

from dist_specdec.config.shapes import ExpertsShape, ModelShape
from dist_specdec.kernels.transfer import download
from dist_specdec.layers.linear import ColumnParallel, GatedMlp, SquaredReluMlp
from dist_specdec.layers.shard import Shard


class Router:
    """Whole on every rank, and in fp32 whatever the engine's dtype.

    What rounds more than once runs in fp64, so that a row's choice is the same in any batch.
    """

    def __init__(self, shard: Shard, module: str, shape: ExpertsShape) -> None:
        self._shape, self._weight = shape, shard.weights.read(f"{module}.weight", torch.float32)
        bias = f"{module}.e_score_correction_bias"
        self._bias = shard.weights.read(bias, torch.float32) if shape.biased else 0.0

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights, both `[rows, chosen]`."""
        shape, logits = self._shape, x.double() @ self._weight.double().T
        scores = (logits.sigmoid() if shape.scoring == "sigmoid" else logits.softmax(-1)).float()
        merits = scores + self._bias
        if shape.chosen_groups < shape.groups:
            grouped = merits.unflatten(1, (shape.groups, -1))
            dropped = _descending(grouped.topk(2).values.sum(-1))[:, shape.chosen_groups :, None]
            merits = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf)
        chosen = _descending(merits.flatten(1))[:, : shape.chosen]
        weights = scores.gather(1, chosen).double()
        if shape.renormalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, (weights * shape.scale).float()


class Experts:
    def __init__(self, shard: Shard, module: str, model: ModelShape, shape: ExpertsShape) -> None:
        self._kernels, self._group = shard.kernels, shard.group
        mlp = GatedMlp if shape.gated else SquaredReluMlp
        self._router = Router(shard, f"{module}.gate", shape)
        before = shard.kernels.weight_bytes
        self._routed = [
            mlp(shard, f"{module}.experts.{index}", model, shape.intermediate)
            for index in range(shape.count)
        ]
        idle = 1 - shape.chosen / shape.count  # the share that a pass of one row does not read
        shard.kernels.weight_bytes -= round(idle * (shard.kernels.weight_bytes - before))
        self._shared = self._narrow = self._widen = None
        if shape.shared:
            self._shared = mlp(shard, f"{module}.shared_experts", model, shape.shared)
        if shape.latent:  # both are whole on every rank; being linear, the second can take a part
            self._narrow = ColumnParallel(shard, {f"{module}.fc1_latent_proj": range(shape.latent)})
            self._widen = ColumnParallel(shard, {f"{module}.fc2_latent_proj": range(model.hidden)})

    def __call__(self, x: Tensor) -> Tensor:
        y = self._mix(self._narrow(x) if self._narrow else x, *self._router(x))
        if self._widen:
            y = self._widen(y)
        if self._shared:
            y = self._kernels.add(y, self._shared.part(x))
        return self._kernels.all_reduce(y, self._group)

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """This rank's part. Every row adds up its experts in the order of their numbers."""
        y, order = torch.zeros_like(x), chosen.flatten().argsort(stable=True)
        counts = download(chosen.flatten().bincount(minlength=len(self._routed)))
        rows, weights, start = order // chosen.shape[1], weights.flatten()[order, None], 0
        for expert, count in zip(self._routed, counts, strict=True):
            if count:
                own, start = slice(start, start + count), start + count
                y.index_add_(0, rows[own], expert.part(x[rows[own]]) * weights[own])
        return y


def _descending(values: Tensor) -> Tensor:
    """Each row's columns, best first. Unlike `topk`, this settles ties one way: lowest first."""
    return values.argsort(dim=-1, descending=True, stable=True)
