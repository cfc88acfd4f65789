"""Gathers by which each example picks from its own rows, such as the output of its last step.

The indices only suggest that. `Checks` confirms it in every run.
"""

from typing import Optional

from tfsafeops.per_example._proof.graph import Node
from tfsafeops.per_example._proof.layout import Layout
from tfsafeops.per_example._proof.movement import IDENTITIES, gather_axis
from tfsafeops.per_example._proof.signature import UnknownAxes, dims, entries
from tfsafeops.per_example._proof.size import Size, expect_equal, likely

_KEEP_ORDER = IDENTITIES | {"Cast", "ExpandDims", "Reshape", "Squeeze", "Tile", "BroadcastTo"}


def own_rows(node: Node, index: int, batch: Size) -> Optional[Layout]:
    """Return the layout of a gather's table, if its indices count through the examples."""
    if index or node.kind not in ("Gather", "GatherNd") or node.signature is None:
        return None
    table, indices = node.inputs[0], _source(node.inputs[1])
    if _source(table).kind == "Variable" or not Layout(0, 1, None).may_fit(dims(table)[0], batch):
        return None
    if not table.holds_batch_data and not isinstance(batch, int):
        return None
    if node.kind == "GatherNd":
        joined = indices.kind in ("Pack", "ConcatV2") and not _is_first_axis(indices)
        if indices.kind == "Transpose":
            indices = _source(indices.inputs[0])
            joined = indices.kind == "Pack" and _is_first_axis(indices)
        counted = joined and _counts(indices.inputs[0], batch)
        return Layout(0) if counted else None
    if gather_axis(node) == 0 and _has_offsets(indices, batch):
        return Layout(0, 1, None)
    return None


def picks_own_rows(node: Node, batch: Size) -> bool:
    try:
        return own_rows(node, 0, batch) is not None
    except UnknownAxes:
        return False


def _source(node: Node) -> Node:
    while node.kind in _KEEP_ORDER:
        node = node.inputs[0]
    return node


def _is_first_axis(node: Node) -> bool:
    return (node.attr("axis") if node.kind == "Pack" else entries(node.inputs[-1])[0]) == 0


def _counts(node: Node, batch: Size) -> bool:
    """Say whether `node` is `range(batch)`."""
    node = _source(node)
    if node.kind != "Range":
        return False
    start, limit, step = (entries(setting)[0] for setting in node.inputs)
    if limit is None or (start, step) != (0, 1):
        return False
    expect_equal(limit, batch)
    return likely(limit) == likely(batch)


def _has_offsets(node: Node, batch: Size) -> bool:
    """Say whether `node` is `range(batch) * rows`, plus or minus anything."""
    pending = [node]
    while pending:
        term = _source(pending.pop())
        if term.kind in ("Add", "Sub"):
            pending += term.inputs[: 1 if term.kind == "Sub" else 2]
        elif term.kind == "Mul" and any(_counts(factor, batch) for factor in term.inputs):
            return True
    return False
