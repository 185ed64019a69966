"""The `SamplingKernels` interface: from logits to tokens, and from tokens to accepted drafts."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from dist_specdec.kernels.tree import DraftTree
from dist_specdec.parallel.group import Group

if TYPE_CHECKING:
    from dist_specdec.kernels.interface import Kernels


class Columns(NamedTuple):
    """Which tokens a model's logits stand for, and how they are split among its ranks."""

    ids: Tensor  # int64 [all columns], ascending: the target's ids. A drafter may lack some
    widths: tuple[int, ...]  # the columns that each rank holds, in order; the first has the most
    group: Group

    @property
    def local_ids(self) -> Tensor:
        """The ids of this rank's columns."""
        first = sum(self.widths[: self.group.rank])
        return self.ids[first : first + self.widths[self.group.rank]]


def gather_logits(kernels: "Kernels", logits: Tensor, columns: Columns) -> Tensor:
    """Every rank's logits, `[ranks, rows, widths[0]]`. Columns past a rank's width are garbage."""
    if columns.group.size == 1:
        return logits[None]
    rows, width = logits.shape
    if width < columns.widths[0]:
        padded = logits.new_empty(rows, columns.widths[0])
        kernels.copy_rows(padded[:, :width], logits)
        logits = padded
    return kernels.all_gather(logits, columns.group)


class SamplingKernels(ABC):
    """A backend's sampler, reached as `Kernels.sampling`. Its calls can be recorded with a round.

    A row's token depends on its logits and its node alone: not on the other rows, on
    `DraftTree.truncates`, or on how the columns are split.

    Logits become scores through the bias, the penalties, the bans, the mask and the temperature,
    in that order and in fp32; a NaN counts as -inf. Top-k, top-p over what that leaves, and min-p
    then drop tokens, but never the likeliest. The token is the argmax of the scores plus Gumbel
    noise. In every ordering, ties go to the lowest id.

    Ranks exchange one all-gather: of `gather_logits` if the tree truncates, and otherwise of each
    row's best `sort_keys` values, int64 `[rows, 1]` or `[rows, CHOICES]`.
    """

    @abstractmethod
    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        """The token that follows each of `nodes`, as int32 `[rows]`, the same on every rank.

        `logits` is contiguous `[rows, this rank's columns]`, and is left as it is. `nodes` is
        int32 `[rows]`, or None for all of the tree's. Penalties count the tallies, and as output
        also the drafts from the node up to its root. `biases` is fp32 and has the tallies' shape.
        It may be None if no node is `biased`.
        """

    @abstractmethod
    def best(
        self,
        logits: Tensor,
        columns: Columns,
        tree: DraftTree,
        nodes: Tensor | None,
        tallies: Tensor,
        biases: Tensor | None = None,
    ) -> Tensor:
        """As `sample`, but with the runners-up: int32 `[rows, 2 x CHOICES]`.

        A row has the ids of the `CHOICES` best tokens after noise, the first being `sample`'s,
        and then their scores' fp32 bits. A score includes the noise and is multiplied by the
        temperature, if any, so that it counts in logits. Dropped tokens score -inf, and a choice
        with that score has the id `NO_DRAFT`.
        """

    @abstractmethod
    def accept(self, tree: DraftTree, chosen: Tensor, tallies: Tensor) -> None:
        """Add to the tallies the tokens that the round commits.

        `chosen` is the target's token after each node. A draft is accepted if it is the token
        chosen after its parent, which is a root or accepted too. The round commits the tokens
        chosen after those nodes. Only nodes with a penalty are tallied, and siblings must differ.
        """
