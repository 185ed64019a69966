"""Where a quantized matrix can be cut between ranks. Between outputs, it can be cut anywhere."""

import math

from dist_specdec.checkpoint.quantization.checks import GROUP_STEP
from dist_specdec.config.plan import Checkpoint, StoredTensor
from dist_specdec.config.sharding import share
from dist_specdec.errors import ConfigError

_SPLIT_BY_INPUT = ("o_proj", "down_proj", "fc")  # the modules that are `RowParallel`
_Kind = tuple[str, StoredTensor, int]  # with its name, and the inputs that stay together


def group_within(tensor: StoredTensor, inputs: range) -> int | None:
    """The group size of a slice of the inputs, or None if the kernels could not take the slice.

    A slice that starts inside a group has smaller groups, which repeat the scales.
    """
    assert tensor.quantization
    group = tensor.quantization.group
    if not inputs or (tensor.dtype == "I4" and (inputs.start % 2 or inputs.stop % 2)):
        return None
    if inputs.start // group == inputs[-1] // group:
        return len(inputs)
    finer = math.gcd(group, inputs.start)
    return None if finer % GROUP_STEP else finer


def check_cuts(option: str, degree: int, checkpoint: Checkpoint) -> None:
    if name := _miscut(kinds := _kinds(checkpoint), degree):
        heads = min(layer.heads for layer in checkpoint.shape.layers)
        working = [str(each) for each in range(1, heads + 1) if not _miscut(kinds, each)]
        raise ConfigError(
            f"{option} is {degree}, which would cut the quantized {name} inside a group; "
            f"set {option} to one of {', '.join(working)}"
        )


def _kinds(checkpoint: Checkpoint) -> list[_Kind]:
    """One of each sort of quantized matrix that is cut by input: experts come by the thousand."""
    found: dict[object, _Kind] = {}
    for name, tensor in checkpoint.tensors.items():
        path = name.split(".")
        if (how := tensor.quantization) and path[-2] in _SPLIT_BY_INPUT:
            unit = checkpoint.shape.layers[int(path[1])].head_dim if path[-2] == "o_proj" else 1
            found.setdefault((tensor.shape, tensor.dtype, how.group, unit), (name, tensor, unit))
    return list(found.values())


def _miscut(kinds: list[_Kind], degree: int) -> str | None:
    for name, tensor, unit in kinds:
        for rank in range(degree):
            units = share(tensor.shape[1] // unit, rank, degree)
            if not group_within(tensor, range(units.start * unit, units.stop * unit)):
                return name
    return None
