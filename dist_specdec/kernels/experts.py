"""The `ExpertKernels` interface: routing, and products with a different matrix for each row.

A *pair* is a row and one of the experts that it chose. A layer routes its rows, dispatches the
pairs that this rank is to compute, multiplies each by its expert's matrices, and adds up the
results:

    routing = route(x, router)
    pairs = dispatch(routing, ...)
    features = activation(inward.multiply(x, pairs))
    sums = zero_sums(...)
    down.accumulate(sums, features, pairs)
    y = total(sums, group)

Which rank computes a pair, or which part of it, must not change a bit. So the last sum is taken in
fixed point. Each *term*, a pair's product over one leaf of the expert's features times the pair's
weight, is rounded to a multiple of `STEP`. fp64 adds such numbers without rounding, so the terms
may be added in any order and on any rank. That holds while the terms' magnitudes add up to less
than 2^23. Beyond that the sum is only as repeatable as any in fp64, and a NaN or an infinity stays
one.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from dist_specdec.config.shapes import ExpertsShape
from dist_specdec.config.summation import PartialSums
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group

STEP = 2.0**-30
# Ranks that hold copies of an expert divide its rows by ticket. A row's ticket is its position
# times the stride, modulo `TICKETS`, which spreads any run of positions evenly.
TICKETS = 256
TICKET_STRIDE = 159  # odd, and near `TICKETS` over the golden ratio

# The pairs that a rank computes, grouped by expert, in a form of the backend's own.
Pairs: TypeAlias = Any


class RouterWeights(NamedTuple):
    """A router's parameters, all in fp32 and whole on every rank."""

    shape: ExpertsShape
    matrix: Tensor  # [experts, inputs]
    bias: Tensor | None = None  # [experts]: sways the choice, but not the weights
    scales: Tensor | None = None  # [experts]: multiplies a chosen expert's weight, last of all


class Routing(NamedTuple):
    """Each row's experts, best first, and their weights."""

    experts: Tensor  # int32 [rows, chosen]
    weights: Tensor  # fp32 [rows, chosen]


class Stack(ABC):
    """One matrix of each of several experts, in numbered slots. All are stored alike.

    A slot may be filled again at any time between passes, and recorded passes then read the new.
    """

    @abstractmethod
    def put(self, slot: int, weight: Tensor | Quantized) -> None:
        """Pack `[outputs, inputs]` into a slot, and count it in `Kernels.weight_bytes`."""

    @abstractmethod
    def export(self, slot: int) -> Tensor:
        """A slot's packed matrix, as int32 `[words]` on the device. Their number may vary."""

    @abstractmethod
    def adopt(self, slot: int, words: Tensor) -> None:
        """Fill a slot with what a stack like this one, on any rank, gave for `export`.

        That rank must have the same kernels and arithmetic, which `driver/identity.py` checks.
        """

    @abstractmethod
    def multiply(self, x: Tensor, pairs: Pairs) -> Any:
        """Each pair's row of `[rows, inputs]`, times its expert: `[rows x chosen, outputs]`.

        The result is `Unsummed`, and its rows are in an order that `pairs` fixes. Those that are no
        pair of this rank's may hold anything.
        """

    @abstractmethod
    def accumulate(self, sums: Tensor, features: Tensor, pairs: Pairs) -> None:
        """Add each pair's terms to its row of `sums`.

        `features` is an activation or an operand, with rows as `multiply` gives.
        A term is round(fp32(weight x the leaf's fp32 sum) / `STEP`) x `STEP`, with ties to even.
        """


class ExpertKernels(ABC):
    """A backend's kernels for mixtures of experts, reached as `Kernels.experts`."""

    @abstractmethod
    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        """Choose the experts of each row of fp32 `[rows, inputs]`, as `ExpertsShape` describes.

        Ties go to the lowest number. Whatever a row holds, NaN included, it gets distinct experts.
        """

    @abstractmethod
    def dispatch(
        self,
        routing: Routing,
        batch: Batch,
        shares: Tensor,
        slots: int,
        loads: Tensor,
        padding_slot: int,
    ) -> Pairs:
        """Find the pairs that this rank computes, with stacks of so many `slots`.

        `shares` is int32 `[experts, 3]`: each expert's slot, and the start and stop of the tickets
        that this rank serves, which may be none. Each pair found adds 1 to its expert's entry of
        int32 `loads`. Rows whose entry of `Batch.slots` is the `padding_slot` have no pairs, so no
        expert is read for them.
        """

    @abstractmethod
    def stack(
        self, slots: int, like: Tensor | Quantized, quantize: bool, leaves: PartialSums | None
    ) -> Stack:
        """An empty stack for matrices that are stored `like` this one, as `Kernels.pack` would.

        With `leaves`, each of which is one of its subtrees, it is for `accumulate`.
        """

    @abstractmethod
    def zero_sums(self, rows: int, width: int) -> Tensor:
        """fp64 zeros `[rows, width]`, for `accumulate`."""

    @abstractmethod
    def total(self, sums: Tensor, group: Group) -> Tensor:
        """All ranks' `sums`, added in any order and rounded to fp32. May overwrite `sums`."""
