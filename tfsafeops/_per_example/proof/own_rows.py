"""Gathers by which each example picks from its own rows, such as the output of its last step.

The indices only suggest that. `Checks` confirms it in every run.
"""

from typing import Optional

import numpy as np

from tfsafeops._per_example.graph.size import Size, expect_equal, likely, product
from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.layout import Layout
from tfsafeops._per_example.proof.movement import IDENTITIES, gather_axis
from tfsafeops._per_example.proof.signature import UnknownAxes, dims, entries
from tfsafeops._tf import tensors

_KEEP_ORDER = IDENTITIES | {"Cast", "ExpandDims", "Reshape", "Squeeze", "Tile", "BroadcastTo"}


def own_rows(node: Node, batch: Size) -> Optional[Layout]:
    """Return the layout of a gather's table, if its indices count through the examples."""
    if node.kind not in ("Gather", "GatherNd") or node.signature is None:
        return None
    table, indices = node.inputs[0], _source(node.inputs[1])
    if _source(table).kind == "Variable" or not (table.holds_batch_data or isinstance(batch, int)):
        return None
    try:
        if node.kind == "GatherNd":
            layout = _counting_column(indices, batch)
        else:
            offset = gather_axis(node) == 0 and _has_offsets(indices, batch)
            layout = Layout(0, 1, None) if offset else None
        return layout if layout and layout.may_fit(dims(table)[layout.axis], batch) else None
    except UnknownAxes:
        return None


def _source(node: Node) -> Node:
    while node.kind in _KEEP_ORDER:
        node = node.inputs[0]
    return node


def _counting_column(indices: Node, batch: Size) -> Optional[Layout]:
    transposed = indices.kind == "Transpose"
    joined = _source(indices.inputs[0]) if transposed else indices
    if joined.kind == "Pack":
        columns, axis = joined.inputs, joined.attr("axis")
    elif joined.kind == "ConcatV2" and dims(joined)[-1] == len(joined.inputs) - 1:
        columns, axis = joined.inputs[:-1], entries(joined.inputs[-1])[0]
    else:
        return None
    counting = [i for i, column in enumerate(columns) if _stride(column, batch) == 1]
    return Layout(counting[0]) if len(counting) == 1 and transposed == (axis == 0) else None


def _stride(node: Node, batch: Size) -> Optional[Size]:
    """Return `k` if `node` is `range(batch) * k`."""
    node = _source(node)
    if node.kind == "Const":
        values = tensors.constant(node.op).ravel()
        counts = len(values) == batch != 1 and (values == np.arange(len(values)) * values[1]).all()
        return int(values[1]) if counts and values[1] > 0 else None
    if node.kind != "Range":
        return None
    start, limit, step = (entries(setting)[0] for setting in node.inputs)
    if start != 0 or not limit or not step:
        return None
    count = product([limit], over=[step])
    expect_equal(count, batch)
    return step if likely(count) == likely(batch) else None


def _has_offsets(node: Node, batch: Size) -> bool:
    """Say whether `node` is `range(batch) * rows`, plus or minus anything."""
    pending = [node]
    while pending:
        term = _source(pending.pop())
        if term.kind in ("Add", "Sub"):
            pending += term.inputs[: 1 if term.kind == "Sub" else 2]
        scaled = term.kind == "Mul" and any(_stride(factor, batch) == 1 for factor in term.inputs)
        if scaled or _stride(term, batch) not in (None, 1):
            return True
    return False
