"""The sampler in Triton."""

from torch import Tensor

from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.sampling import Columns, SamplingKernels
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.kernels.triton.launching import Launch


class TritonSampling(SamplingKernels):
    """The sampler in Triton."""

    def __init__(self, kernels: Kernels, launch: Launch) -> None:
        self._kernels = kernels
        self._launch = launch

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
