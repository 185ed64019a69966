"""The experts of Gemma 4's 26B, which work beside a layer's MLP and not in its place."""

from torch import Tensor

from dist_specdec.config.shapes import ExpertsShape, ModelShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.experts import RouterWeights
from dist_specdec.kernels.interface import Norm, Unsummed
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.routed_experts import RoutedExperts
from dist_specdec.layers.shard import Shard


class ExpertsBesideMlp:
    """Adds a layer's routed experts to its MLP's output, after an RMSNorm of each.

    The router and the experts read the residual stream, each through a norm of its own.
    """

    def __init__(self, shard: Shard, layer: str, model: ModelShape, shape: ExpertsShape) -> None:
        self._kernels = shard.kernels
        router_weight = shard.tensor(f"{layer}.router.scale") * model.hidden**-0.5
        self._before_router = Norm(router_weight, model.eps)
        self._router = RouterWeights(
            shape,
            shard.tensor(f"{layer}.router.proj.weight"),
            scales=shard.tensor(f"{layer}.router.per_expert_scale"),
        )
        self._routed = RoutedExperts(shard, f"{layer}.experts", shape, model.activation)
        self._before_experts = RmsNorm(shard, f"{layer}.pre_feedforward_layernorm_2", model.eps)
        self._after_mlp = RmsNorm(shard, f"{layer}.post_feedforward_layernorm_1", model.eps)
        self._after_experts = RmsNorm(shard, f"{layer}.post_feedforward_layernorm_2", model.eps)

    def __call__(self, x: Residual, from_mlp: Unsummed, batch: Batch) -> Tensor:
        """The sum, `[rows, hidden]`, given the stream that the MLP read and the MLP's output."""
        kernels = self._kernels
        dense = Residual(kernels, self._after_mlp(kernels.summed(from_mlp)))
        router_input = kernels.rms_norm(x.value(), *self._before_router)
        routing = kernels.experts.route(router_input, self._router)
        routed = self._routed(x.normed(self._before_experts), routing, batch)
        return dense.plus(routed, self._after_experts).value()
