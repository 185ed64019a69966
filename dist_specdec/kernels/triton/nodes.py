"""A `DraftTree` as the Triton kernels read it, and the kernel that tallies what a round accepts."""

from functools import partial

import numpy as np
import triton
import triton.language as tl

from dist_specdec import protocol
from dist_specdec.kernels import tree

NO_DRAFT = tl.constexpr(protocol.NO_DRAFT)
NO_PARENT = tl.constexpr(tree.NO_PARENT)
NO_MASK = tl.constexpr(tree.NO_MASK)
BANNED = tl.constexpr(tree.BANNED)
IN_OUTPUT = tl.constexpr(tree.IN_OUTPUT)


def field_of(record: np.dtype, name: str) -> tl.constexpr:
    """Where a field of a table's row starts, in words."""
    assert record.fields
    return tl.constexpr(record.fields[name][1] // 4)


_field = partial(field_of, tree.SETTINGS)
_WORDS = tl.constexpr(tree.SETTINGS_WORDS)
STREAM = _field("stream")
TOP_P = _field("top_p")
MIN_P = _field("min_p")
TEMPERATURE = _field("temperature")
REPETITION_PENALTY = _field("repetition_penalty")
PRESENCE_PENALTY = _field("presence_penalty")
FREQUENCY_PENALTY = _field("frequency_penalty")
TOP_K = _field("top_k")
SLOT = _field("slot")
BANS = _field("bans")
MASK = _field("mask")
POSITION = _field("position")
BIASED = _field("biased")


@triton.jit
def row_node(nodes: tl.tensor) -> tl.tensor:
    """The node of this program's row. A list of nodes that is None stands for 0, 1, ..."""
    return tl.program_id(0) if nodes is None else tl.load(nodes + tl.program_id(0))


@triton.jit
def settings_of(all_settings: tl.tensor, node: tl.tensor) -> tl.tensor:
    """A pointer to one node's settings."""
    return all_settings + node * _WORDS


@triton.jit
def read(field: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A setting that is not an int32."""
    return tl.load(field.to(tl.pointer_type(TYPE)))


@triton.jit
def penalises(settings: tl.tensor) -> tl.tensor:
    presence = read(settings + PRESENCE_PENALTY, tl.float32)
    frequency = read(settings + FREQUENCY_PENALTY, tl.float32)
    repetition = read(settings + REPETITION_PENALTY, tl.float32)
    return (presence != 0) | (frequency != 0) | (repetition != 1)


@triton.jit
def truncates(settings: tl.tensor) -> tl.tensor:
    """Whether a node has a temperature, and top-k, top-p or min-p."""
    by_chance = (read(settings + TOP_P, tl.float64) < 1) | (read(settings + MIN_P, tl.float64) > 0)
    by_count = tl.load(settings + TOP_K) > 0
    return (read(settings + TEMPERATURE, tl.float32) != 0) & (by_chance | by_count)


@triton.jit(do_not_specialize=["tokens", "parents", "all_settings", "chosen"])
def tally_accepted(
    tallies: tl.tensor,
    vocab: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    all_settings: tl.tensor,
    chosen: tl.tensor,
) -> None:
    """Tally the token chosen after one node, if that is a root or an accepted draft."""
    node = tl.program_id(0)
    settings = settings_of(all_settings, node)
    counts = penalises(settings)
    draft = node
    parent = tl.load(parents + draft)
    while parent != NO_PARENT:
        counts &= tl.load(tokens + draft) == tl.load(chosen + parent)
        draft = parent
        parent = tl.load(parents + draft)
    if counts:
        row = tallies + tl.load(settings + SLOT).to(tl.int64) * vocab
        tl.atomic_add(row + tl.load(chosen + node), IN_OUTPUT, sem="relaxed")
