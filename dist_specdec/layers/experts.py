"""A mixture of experts: a router, the experts that it chooses among, and any shared expert."""

from torch import Tensor

from dist_specdec.config.shapes import ExpertsShape, ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import RouterWeights
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.mlp import GatedMlp, Mlp, ReluMlp
from dist_specdec.layers.routed_experts import RoutedExperts
from dist_specdec.layers.shard import Shard


class Experts:
    """A mixture-of-experts block, in an MLP's place: `[rows, hidden]` to `[rows, hidden]`.

    The router is whole on every rank, so all ranks choose alike.
    """

    def __init__(self, shard: Shard, module: str, model: ModelShape, shape: ExpertsShape) -> None:
        self._kernels = shard.kernels
        bias = shard.tensor(f"{module}.gate.e_score_correction_bias") if shape.biased else None
        self._router = RouterWeights(shape, shard.tensor(f"{module}.gate.weight"), bias)
        self._routed = RoutedExperts(shard, f"{module}.experts", shape, model.activation)
        self._shared: Mlp | None = None
        if shape.shared and shape.gated:
            self._shared = GatedMlp(shard, f"{module}.shared_experts", model.activation)
        elif shape.shared:
            self._shared = ReluMlp(shard, f"{module}.shared_experts", squared=True)
        self._narrow = self._widen = None
        if shape.latent:  # both are whole on every rank
            self._narrow = Linear(shard, f"{module}.fc1_latent_proj")
            self._widen = Linear(shard, f"{module}.fc2_latent_proj")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        routing = self._kernels.experts.route(x, self._router)
        y = self._routed(self._narrow(x) if self._narrow else x, routing, batch)
        if self._widen:
            y = self._widen(y)
        return self._kernels.add(y, self._shared(x)) if self._shared else y
