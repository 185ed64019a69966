"""The `BlockKernels` interface: what DSpark, DFlash 2 and centroid heads add to a drafter."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from dist_specdec.kernels.batch import Batch

NO_KEY = -(2**63)  # pads a list of `sort_keys` values. It is below any token's


class Codebooks(NamedTuple):
    """DFlash 2's vectors for each token: `[vocab, rank]`, in the engine's dtype.

    A token that they lack, such as `NO_DRAFT`, has zeros.
    """

    predecessors: Tensor
    successors: Tensor


class BlockKernels(ABC):
    """A backend's kernels for block drafters, reached as `Kernels.blocks`. They can be recorded."""

    @abstractmethod
    def convolve(self, x: Tensor, base: Tensor, changes: Tensor, batch: Batch) -> Tensor:
        """A causal convolution along each block's rows, whose weights depend on the row.

            y[t, c] = sum over j of (base[j, c] + changes[t, j, group of c]) x[t - j, c]

        `x` is `[rows, width]`, and counts as zero before a block's anchor. `base` is
        `[lags, width]`. `changes` is `[rows, lags x groups]`, and may be some columns of a wider
        tensor. A group is a run of `width / groups` columns.
        """

    @abstractmethod
    def blend(self, gate: Tensor, x: Tensor, other: Tensor | None) -> Tensor:
        """sigmoid(gate) x + (1 - sigmoid(gate)) other, all `[rows, width]`. None is zeros."""

    @abstractmethod
    def top_keys(self, logits: Tensor, first: int, count: int) -> Tensor:
        """The `sort_keys` of each row's greatest logits, in falling order: int64 `[rows, count]`.

        The columns stand for the tokens from `first` on. A NaN counts as -inf, and a row with too
        few columns ends in `NO_KEY`.
        """

    @abstractmethod
    def merge_keys(self, keys: Tensor) -> Tensor:
        """Each row's greatest keys among all parts: `[parts, rows, count]` to `[rows, count]`."""

    @abstractmethod
    def rescore(
        self,
        keys: Tensor,
        states: Tensor,
        rows: Tensor,
        previous: Tensor,
        codebooks: Codebooks,
        tokens: range,
    ) -> Tensor:
        """DFlash 2's logits for these `tokens` after each of `previous`: `[len(rows), tokens]`.

        Row i is from row `rows[i]` of `keys`, which are its candidates, and of the `[..., rank]`
        `states`. A candidate c has its key's score, plus the sum of
        `predecessors[previous[i]] x states[rows[i]] x successors[c]`. Other tokens have -inf.
        """

    @abstractmethod
    def score_clusters(
        self, x: Tensor, clusters: Tensor, members: Tensor, head: Tensor, first: int
    ) -> Tensor:
        """A centroid head's logits, `[rows, len(head)]`: -inf but for the tokens of a few clusters.

        `clusters` is each row's choice, from `top_keys`. `members` is int32 `[all clusters, size]`.
        `head` is `[tokens, width]` in the engine's dtype, for the tokens from `first` on. Only the
        chosen tokens' rows of it are read, and multiplied with `x`, which is `[rows, width]`.
        """
