"""One rank's part of one model: where its layers get their weights, kernels and peers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.shapes import AttentionShape
from dist_specdec.config.sharding import head_share
from dist_specdec.config.summation import (
    PartialSums,
    Reduction,
    divide_sum,
    in_rank_order,
    over_groups,
)
from dist_specdec.config.tensors import StoredTensor, TensorSpec
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels, Pass
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.layers.attention_group import AttentionGroup
from dist_specdec.parallel.group import Group

if TYPE_CHECKING:
    from dist_specdec.layers.routed_experts import RoutedExperts

# A forward pass, `forward(batch, *states)`. Each state and each result is `[rows, width]`.
Forward = Callable[..., tuple[Tensor, ...]]
_UNUSED_SLOT = 2**31 - 1


class WeightKey(NamedTuple):
    """The name of a weight in a rank's memory: the tensors that it was made from, and how."""

    tensors: tuple[StoredTensor, ...]
    form: Hashable


@dataclass
class Shard:
    """What every layer is built from. It reads this rank's slices, as the manifest splits them.

    All that it reads stays in `loaded`, so a model can be built again when its files are gone.
    """

    kernels: Kernels
    group: Group  # the ranks that hold this model
    weights: Weights
    recorder: Callable[[Pass], Pass] | None = None  # see `replayable`
    quantize: bool = False  # the kernels may keep bf16 matrices in 8 bits
    loaded: dict[WeightKey, Any] = field(default_factory=dict)  # shared by a rank's shards
    tp_invariant: bool = True  # sums follow one order at every TP degree
    bytes_per_pass: float = 0  # of the matrices loaded so far, what decoding one row reads
    allows_recorded_rounds: bool = True  # if it has a `recorder` too
    routed: list["RoutedExperts"] = field(default_factory=list)  # of the layers built so far
    attention_group: AttentionGroup | None = None  # set if the model's attention is data-parallel
    padding_slot: int = _UNUSED_SLOT  # of the rows that only pad a pass, which experts leave out

    def spec(self, module: str) -> TensorSpec:
        """The manifest's entry for a module's weight."""
        return self.weights.manifest[f"{module}.weight"]

    def slices(self, name: str) -> list[tuple[range, ...]]:
        """This rank's slices of a tensor: one, or one for each of its sections."""
        return self.weights.manifest[name].slices(self.group.rank, self.group.size)

    def holds(self, module: str) -> bool:
        """Whether this rank has any part of a module's weight."""
        return self.spec(module).held_share(self.group.rank, self.group.size) > 0

    def heads(self, layer: AttentionShape) -> tuple[range, range]:
        """This rank's query heads of a layer, and the KV heads that they read."""
        if attending := self.attention_group:
            return head_share(layer, attending.member, attending.members)
        return head_share(layer, self.group.rank, self.group.size)

    def summation(self, module: str) -> tuple[PartialSums | None, Reduction]:
        """What this rank sums of a row-parallel matrix, and how the all-reduce finishes the sum.

        None stands for one part, in an order that is the kernels' own.
        """
        spec, group = self.spec(module), self.group
        assert spec.split
        member, members = spec.place_in_group(group.rank, group.size)
        if self.tp_invariant and (
            divided := divide_sum(spec.split, spec.shape[1], member, members)
        ):
            sums, reduction = divided
            return sums, over_groups(reduction, members, spec.groups)
        return None, in_rank_order(group.size)

    def matrix(self, module: str, section: int = 0) -> Tensor | Quantized:
        """This rank's slice of a module's weight: in the engine's dtype, or else quantized."""
        name = f"{module}.weight"
        return self.weights.matrix(name, self.kernels.dtype, *self.slices(name)[section])

    def tensor(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """This rank's part of a tensor that is not packed, such as a bias; sections are joined."""
        key = self._key([name], dtype)
        if key not in self.loaded:
            parts = [self.weights.read(name, dtype, *spans) for spans in self.slices(name)]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            offset = self.weights.manifest[name].offset
            self.loaded[key] = joined + offset if offset else joined
        return self.loaded[key]

    def scalar(self, name: str) -> float:
        value = self.tensor(name)
        return 1.0 if value.is_meta else value.item()

    def once(self, modules: Sequence[str], form: Hashable, load: Callable[[], Any]) -> Any:
        """What `load` makes of these modules' weights, unless this rank has that `form` already.

        So models that take the same slices of the same tensors share one copy.
        """
        key = self._key([f"{module}.weight" for module in modules], form)
        if key not in self.loaded:
            before = self.kernels.weight_bytes
            self.loaded[key] = load()
            added = self.kernels.weight_bytes - before
            self.bytes_per_pass += added * self.spec(modules[0]).read_share
            # Else the next matrix is carved from this one's temporaries, and strands their rest.
            torch.cuda.empty_cache()
        return self.loaded[key]

    def forbid_replay(self) -> None:
        """A layer that computes with torch's own operations calls this when it is built."""
        self.recorder = None

    def forbid_replay_of_rounds(self) -> None:
        """For a drafter or a sampler that uses torch between passes, which are still replayed."""
        self.allows_recorded_rounds = False

    def replayable(self, forward: Forward) -> Forward:
        """A faster `forward`, whose kernel calls are recorded once for each size and replayed.

        That is a CUDA graph on a GPU. Only calls to `kernels` are recorded, so `forward` may do
        nothing else but take views. Call this after its layers are built.
        """
        if (recorder := self.recorder) is None:
            return forward

        @cache
        def replay(capacity: int | None) -> Pass:
            return recorder(lambda *inputs: forward(Batch(inputs[-1], capacity), *inputs[:-1]))

        def run(batch: Batch, *states: Tensor) -> tuple[Tensor, ...]:
            """`forward` always gets a new `Batch`, as `AttentionGroup.own_rows` needs."""
            capacity = batch.capacity if batch.capacity < len(batch) else None
            if capacity and self.kernels.capturable:  # so large a pass is not worth more graphs
                return forward(Batch(batch.data, capacity), *states)
            return replay(capacity)(*states, batch.data)

        return run

    def _key(self, names: Sequence[str], form: Hashable) -> WeightKey:
        slices = tuple(tuple(self.slices(name)) for name in names)
        return WeightKey(tuple(map(self.weights.stored, names)), (self.kernels.name, slices, form))
