"""The sampler in C."""

from torch import Tensor

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.kernels.sampling import Columns, SamplingKernels
from dist_specdec.kernels.tree import DraftTree


class NativeSampling(SamplingKernels):
    """The sampler in C."""

    def __init__(self, kernels: Kernels, call: Caller) -> None:
        self._kernels = kernels
        self._call = call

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
