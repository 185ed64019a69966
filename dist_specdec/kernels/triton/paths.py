"""The kernels that follow a tree's paths: up from a node to place it, and down the accepted one."""

import triton
import triton.language as tl

from dist_specdec.config import options
from dist_specdec.kernels.triton.launching import power_of_two
from dist_specdec.kernels.triton.nodes import NO_PARENT, POSITION, SLOT, row_node, settings_of
from dist_specdec.kernels.triton.selecting import CANDIDATES

_MAX_CHAIN = tl.constexpr(options.MAX_CHAIN)
_DEPTHS = tl.constexpr(power_of_two(1 + options.MAX_CHAIN))
_BLOCK = tl.constexpr(1024)  # nodes that are searched for a root in one step
_FIELDS = ["row_tokens", "positions", "slots", "horizons", "anchors", "places", "paths", "stride"]


@triton.jit(
    do_not_specialize=[*_FIELDS, "tokens", "parents", "all_settings", "nodes", "rows", "lookahead"]
)
def place_nodes(
    row_tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    horizons: tl.tensor,
    anchors: tl.tensor,
    places: tl.tensor,
    paths: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    all_settings: tl.tensor,
    nodes: tl.tensor,
    rows: tl.tensor,
    lookahead: tl.tensor,
) -> None:
    """Write one row of a branching batch, whose `paths` are `[MAX_CHAIN, stride]`."""
    row = row_node(rows)
    if row >= 0:
        node = row_node(nodes)
        height = tl.arange(0, _DEPTHS)  # above the node
        ancestors = tl.zeros((_DEPTHS,), tl.int32)
        depth = tl.zeros((), tl.int32)
        root = node
        parent = tl.load(parents + root)
        while (parent != NO_PARENT) & (depth < _MAX_CHAIN):
            ancestors = tl.where(height == depth, root, ancestors)
            depth += 1
            root = parent
            parent = tl.load(parents + root)
        settings = settings_of(all_settings, root)
        anchor = tl.maximum(tl.load(settings + POSITION) - lookahead, 0)
        tl.store(row_tokens + row, tl.load(tokens + node))
        tl.store(positions + row, anchor + depth)
        tl.store(slots + row, tl.load(settings + SLOT))
        tl.store(horizons + row, anchor + depth)
        tl.store(anchors + row, anchor)
        tl.store(places + row, anchor + node - root)
        entry = tl.where(height < depth, depth - 1 - height, height)
        path = tl.where(height < depth, anchor + ancestors - root, 0)
        tl.store(paths + entry * stride + row, path, height < _MAX_CHAIN)


@triton.jit
def _root_of(sequence: tl.tensor, parents: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    """The root that so many others precede, or `nodes` if there is none."""
    root = nodes
    first = tl.zeros((), tl.int32)
    while (root == nodes) & (first < nodes):
        node = first + tl.arange(0, _BLOCK)
        is_root = (tl.load(parents + node, node < nodes, 0) == NO_PARENT).to(tl.int32)
        root = tl.min(tl.where(tl.cumsum(is_root, 0) > sequence, node, nodes), 0)
        sequence -= tl.sum(is_root, 0)
        first += _BLOCK
    return root


@triton.jit(do_not_specialize=["tokens", "parents", "chosen", "rows", "nodes"])
def accepted_paths(
    paths: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    nodes: tl.tensor,
) -> None:
    """Write one sequence's root and accepted drafts, by depth."""
    sequence = tl.program_id(0)
    last = _root_of(sequence, parents, nodes)
    node = last + tl.arange(0, CANDIDATES)
    parent = tl.load(parents + node, node < nodes, NO_PARENT)
    is_draft = parent != NO_PARENT
    agrees = is_draft & (tl.load(tokens + node, is_draft) == tl.load(chosen + parent, is_draft))
    depths = tl.arange(0, _DEPTHS)
    path = tl.full((_DEPTHS,), -1, tl.int32)
    depth = tl.zeros((), tl.int32)
    while last < nodes:
        path = tl.where(depths == depth, last, path)
        last = tl.min(tl.where(agrees & (parent == last), node, nodes), 0)
        depth += 1
    if rows is not None:
        path = tl.load(rows + path, path >= 0, -1)
    tl.store(paths + sequence * (1 + _MAX_CHAIN) + depths, path, depths <= _MAX_CHAIN)
