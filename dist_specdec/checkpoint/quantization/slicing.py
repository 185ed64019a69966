"""Where a quantized matrix can be divided among ranks.

Its outputs can be cut anywhere. Its inputs share scales in groups, which limits the cuts.
"""

import math

from dist_specdec.checkpoint.quantization.checks import GROUP_STEP
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.sharding import INPUTS, MAX_GRAIN
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.errors import ConfigError


def covering(span: range, size: int) -> range:
    """The runs of `size` items that `span` touches."""
    return range(span.start // size, -(-span.stop // size))


def group_within(tensor: StoredTensor, inputs: range) -> int | None:
    """The group size of a slice of the inputs, or None if the kernels could not take the slice.

    A slice that starts inside a group has smaller groups, which repeat the scales.
    """
    assert tensor.quantization
    group = tensor.quantization.group
    if not inputs or (tensor.dtype == "I4" and (inputs.start % 2 or inputs.stop % 2)):
        return None
    finer = math.gcd(group, inputs.start)
    if inputs.start // group != inputs[-1] // group:
        return None if finer % GROUP_STEP else finer
    if group >= tensor.shape[1] or finer % GROUP_STEP:
        return len(inputs)
    # Not the slice's length: kernels apply a scale in runs that divide its group, and those runs
    # must be the ones that the whole matrix has.
    return min(math.gcd(finer, MAX_GRAIN), len(inputs))


def check_slices(option: str, degree: int, checkpoint: Checkpoint) -> None:
    """Refuse a TP degree that gives a rank a slice which the kernels cannot take."""
    if name := _badly_sliced(checkpoint, degree):
        heads = min(layer.heads for layer in checkpoint.shape.layers)
        step = math.lcm(*(spec.groups for spec in checkpoint.manifest.values()))
        degrees = range(step, max(heads, degree) + 1, step)  # attention groups allow more
        working = [str(tp) for tp in degrees if not _badly_sliced(checkpoint, tp)]
        remedy = f"set {option} to one of {', '.join(working)}" if working else "use fewer ranks"
        raise ConfigError(
            f"{option} is {degree}, which would cut the quantized {name} inside a group; {remedy}"
        )


def _badly_sliced(checkpoint: Checkpoint, degree: int) -> str | None:
    """The name of a quantized matrix that so many ranks cannot divide, if there is one."""
    for name, _ in checkpoint.alike_tensors:
        tensor, spec = checkpoint.tensors[name], checkpoint.manifest[name]
        if tensor.quantization and spec.split and spec.split.axis == INPUTS:
            slices = (piece for rank in range(degree) for piece in spec.slices(rank, degree))
            if not all(group_within(tensor, inputs) for _, inputs in slices if inputs):
                return name
    return None
