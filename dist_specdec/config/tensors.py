"""Tensors, without their values: what a model expects of each, and how a checkpoint stores it."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dist_specdec.config.sharding import INPUTS, OUTPUTS, Split

EMBEDDING = "embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"
# Of the types that the engine reads, under safetensors' names. I4 is two codes to a byte.
BITS = {
    "I4": 4,
    "U8": 8,
    "I8": 8,
    "F8_E4M3": 8,
    "BF16": 16,
    "F16": 16,
    "F32": 32,
    "I32": 32,
    "I64": 64,
}
# A quantizer's way of storing a matrix. "gptqmodel" is the format "gptq" as that tool writes it.
# "rounded" is a matrix that is plain in its file, and is quantized as it loads.
Dialect = Literal[
    "executorch", "compressed-tensors", "awq", "gptq", "gptq_v2", "gptqmodel", "rounded"
]
GPTQ_AND_AWQ = ("awq", "gptq", "gptq_v2", "gptqmodel")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that a model needs: its shape, and how it is divided among ranks.

    This is the one place that says so. Layers read their slices by it (`Shard`), the memory plan
    adds those slices up, and quantized matrices are checked to have whole groups in each.
    """

    shape: tuple[int, ...]
    split: Split | None = None  # None: whole on every rank
    fp32: bool = False  # held in fp32 whatever the engine's dtype
    # The share of decoding rows that read it: less than 1 for a routed expert, and 0 for an
    # encoder, or for an embedding, which is only looked up.
    read_share: float = 1.0
    row_order: tuple[int, ...] = ()  # if set, each run of so many rows is read in this order
    offset: float = 0.0  # added to a vector's stored values: Gemma 3 stores its norms less 1
    never_widened: bool = False  # see `stays_bf16`
    repeats: int = 1  # see `repeated`
    never_rounded: bool = False  # the option `quantize` leaves this matrix as it is stored
    # The ranks form so many equal groups, each of which divides the tensor among its own members.
    groups: int = 1
    holder: int | None = None  # if set, only this group has it
    spares: int = 0  # slots of its size that the holder keeps too, for copies of other experts

    def repeated(self, times: int) -> "TensorSpec":
        """A matrix that has each block of this one so many times in a row. Files have it once.

        Blocks of inputs are divided by that number, so that repeated inputs give the same product.
        """
        assert self.split
        shape = list(self.shape)
        shape[self.split.axis] *= times
        split = replace(self.split, blocks=self.split.blocks * times)
        return replace(self, shape=tuple(shape), split=split, repeats=times)

    def stays_bf16(self, stored: "StoredTensor") -> bool:
        """Whether even an fp32 engine holds it in bf16: a huge table, which loses no bit so."""
        return self.never_widened and stored.dtype == "BF16" and not stored.update

    def group_of(self, rank: int, size: int) -> int:
        """The group that one of `size` ranks is in."""
        return rank * self.groups // size

    def place_in_group(self, rank: int, size: int) -> tuple[int, int]:
        """The number within its group of one of `size` ranks, and the size of that group."""
        members = size // self.groups
        return rank % members, members

    def slices(self, rank: int, size: int) -> list[tuple[range, ...]]:
        """What one of `size` ranks holds: for each section, ranges of the leading dimensions.

        Outside the `holder`, that is what it would hold.
        """
        if self.split is None:
            return [()]
        leading = [range(length) for length in self.shape[: self.split.axis]]
        spans = self.split.spans(self.shape[self.split.axis], *self.place_in_group(rank, size))
        return [(*leading, span) for span in spans]

    def held_share(self, rank: int, size: int) -> float:
        """The share of its values that one of `size` ranks holds."""
        if self.holder not in (None, self.group_of(rank, size)):
            return 0.0
        if self.split is None:
            return 1.0
        length = self.shape[self.split.axis]
        spans = self.split.spans(length, *self.place_in_group(rank, size))
        return sum(map(len, spans)) / length


# Every tensor of a model, by the name that its layers ask for.
Manifest = dict[str, TensorSpec]


def vector(size: int) -> TensorSpec:
    """A norm's weight or the like: whole on every rank, in fp32."""
    return TensorSpec((size,), fp32=True)


def replicated(outputs: int, inputs: int) -> TensorSpec:
    """A matrix that is whole on every rank."""
    return TensorSpec((outputs, inputs))


def column_parallel(outputs: int, inputs: int) -> TensorSpec:
    """A matrix of which each rank computes some outputs."""
    return TensorSpec((outputs, inputs), Split(OUTPUTS, outputs))


def row_parallel(outputs: int, inputs: int) -> TensorSpec:
    """A matrix of which each rank takes some inputs, so that the ranks' results must be summed.

    It is cut between any two inputs, so its rounding depends on the TP degree: see `summation`.
    """
    return TensorSpec((outputs, inputs), Split(INPUTS, inputs))


def with_biases(manifest: Manifest, wanted: Callable[[str], bool]) -> Manifest:
    """The manifest, and a bias for each weight whose name is `wanted`, split as its outputs are."""
    biases = {}
    for name, weight in manifest.items():
        if wanted(name):
            split = weight.split if weight.split and weight.split.axis == OUTPUTS else None
            bias = replace(weight, shape=weight.shape[:1], split=split, fp32=True)
            biases[name.removesuffix("weight") + "bias"] = bias
    return manifest | biases


@dataclass(frozen=True)
class Quantization:
    """How a quantized matrix's codes are scaled, and where its scales and zeros are."""

    dialect: Dialect
    group: int  # inputs that share a scale; at most all of them
    tile: int  # outputs that share a scale
    scales: "StoredTensor"
    zeros: "StoredTensor | None"
    # Parts whose values the settings imply, such as a g_idx in order. They are checked, not held.
    implied: tuple["StoredTensor", ...] = ()
    original: "StoredTensor | None" = None  # the plain matrix that a "rounded" one is made from


@dataclass(frozen=True)
class LowRankUpdate:
    """What a LoRA adapter adds to a matrix: `scale * b @ a`."""

    a: "StoredTensor"  # [rank, inputs]
    b: "StoredTensor"  # [outputs, rank]
    scale: float
    transposed: bool = False  # for an embedding, whose rows are its inputs
    magnitude: "StoredTensor | None" = None  # DoRA's length for each row of the sum

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.b.shape[0], self.a.shape[1]
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class FileStamp:
    """What tells one save of a weight file from another at the same path."""

    digest: str  # of its list of tensors and of samples of their values: the same for any copy
    layout: str  # a digest of that list alone
    modified_ns: int  # notices what the samples miss, but a copy on another host has its own
    changed_ns: int  # the same for a save that keeps that time, as `rsync -t` does
    host: str = field(compare=False)  # where those times were read


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint's files.

    A quantized matrix has its codes' file and name, its logical shape, and I4, I8 or F8_E4M3.
    """

    source: str  # an absolute folder or a hub id with its `@commit`
    file: Path | None  # None for random values, and until it is downloaded
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    update: LowRankUpdate | None = None  # merged into it as it is loaded
    stamp: FileStamp | None = None  # of `file`, when its header was read
    # If set, `name` is several matrices, `[count, rows, columns]`, and this one starts at this row
    # of all those end to end.
    first_row: int | None = None

    def with_parts(self) -> Iterator["StoredTensor"]:
        """This tensor, and all that are read to load it: scales, zeros and an adapter's."""
        yield self
        parts: list[StoredTensor | None] = []
        if how := self.quantization:
            parts += [how.scales, how.zeros, how.original]
        if update := self.update:
            parts += [update.a, update.b, update.magnitude]
        for part in filter(None, parts):
            yield from part.with_parts()

    @property
    def storage(self) -> Hashable:
        """What matrices must have in common in order to be stacked or fused."""
        how = self.quantization
        return how and (self.dtype, how.group, how.scales.dtype, how.zeros is None)

    @property
    def nbytes(self) -> int:
        """Its size as stored; if quantized, as in memory, where every output has its own scales."""
        size = math.prod(self.shape) * BITS[self.dtype] // 8
        if how := self.quantization:
            groups = self.shape[0] * -(-self.shape[1] // how.group)
            size += groups * BITS[how.scales.dtype] // 8 * (2 if how.zeros else 1)
        return size
