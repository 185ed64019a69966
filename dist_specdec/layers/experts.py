"""A mixture of experts. Each rank holds a slice of every expert, so ranks work equally hard."""

import torch
from torch import Tensor

from dist_specdec.config.shapes import ExpertsShape, ModelShape
from dist_specdec.config.summation import in_rank_order
from dist_specdec.kernels.transfer import download
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.mlp import GatedMlp, Mlp, ReluMlp
from dist_specdec.layers.shard import Shard


class Router:
    """Chooses each row's experts. It is whole on every rank, so all ranks choose alike.

    What rounds more than once runs in fp64, so that a row's choice is the same in any batch.
    """

    def __init__(self, shard: Shard, module: str, shape: ExpertsShape) -> None:
        self._shape = shape
        self._weight = shard.tensor(f"{module}.weight")
        self._bias = shard.tensor(f"{module}.e_score_correction_bias") if shape.biased else 0.0

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights, both `[rows, chosen]`."""
        shape = self._shape
        logits = x.double() @ self._weight.double().T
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
    """A mixture-of-experts block, in an MLP's place: `[rows, hidden]` to `[rows, hidden]`."""

    def __init__(self, shard: Shard, module: str, model: ModelShape, shape: ExpertsShape) -> None:
        def mlp(name: str) -> Mlp:
            if shape.gated:
                return GatedMlp(shard, f"{module}.{name}", model.activation)
            return ReluMlp(shard, f"{module}.{name}", squared=True)

        shard.forbid_replay()  # which experts run depends on the values
        self._kernels = shard.kernels
        self._group = shard.group
        self._router = Router(shard, f"{module}.gate", shape)
        self._routed = [mlp(f"experts.{index}") for index in range(shape.count)]
        self._shared = mlp("shared_experts") if shape.shared else None
        self._narrow = self._widen = None
        if shape.latent:  # both are whole on every rank; being linear, the second can take a part
            self._narrow = Linear(shard, f"{module}.fc1_latent_proj")
            self._widen = Linear(shard, f"{module}.fc2_latent_proj")

    def __call__(self, x: Tensor) -> Tensor:
        y = self._mix(self._narrow(x) if self._narrow else x, *self._router(x))
        if self._widen:
            y = self._widen(y)
        if self._shared:
            y = self._kernels.add(y, self._shared.partial(x))
        return self._kernels.all_reduce(y[None], self._group, in_rank_order(self._group.size))

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """This rank's term of the routed experts' sum. A row adds them in order of number."""
        y = torch.zeros_like(x)
        order = chosen.flatten().argsort(stable=True)  # the (row, choice) pairs, by expert
        counts = download(chosen.flatten().bincount(minlength=len(self._routed))).tolist()
        rows = order // chosen.shape[1]
        weights = weights.flatten()[order, None]
        start = 0
        for expert, count in zip(self._routed, counts, strict=True):
            if count:
                pairs = slice(start, start + count)
                y.index_add_(0, rows[pairs], expert.partial(x[rows[pairs]]) * weights[pairs])
                start += count
        return y


def _descending(values: Tensor) -> Tensor:
    """Each row's columns, best first. Unlike `topk`, this settles ties one way: lowest first."""
    return values.argsort(dim=-1, descending=True, stable=True)
