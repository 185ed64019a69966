"""The sampler in torch operations."""

from torch import Tensor

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.sampling import Columns, SamplingKernels
from dist_specdec.kernels.tree import DraftTree


class TorchSampling(SamplingKernels):
    """The sampler in torch operations."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
    ) -> Tensor:
        raise NotImplementedError

    def accept(self, tree: DraftTree, chosen: Tensor, tallies: Tensor) -> None:
        raise NotImplementedError
