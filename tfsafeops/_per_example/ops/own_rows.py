"""Gathers by which each example picks from its own rows, such as the output of its last step.

The indices only suggest that. `Checks` confirms it in every run.
"""

from typing import Optional

import numpy as np

from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.graph.node import (
    Node,
    dims,
    entries,
)
from tfsafeops._per_example.graph.size import Size, expect_equal, likely, product
from tfsafeops._per_example.ops.elementwise import ADD, MUL, SUB
from tfsafeops._per_example.ops.record import (
    OwnRows,
    Trait,
    behind,
    is_a,
)
from tfsafeops._per_example.ops.reshapes import CONCAT, PACK, TRANSPOSE
from tfsafeops._per_example.ops.sources import CONSTANT, RANGE
from tfsafeops._tf import tensors


def by_offsets(gather: Node, batch: Size) -> Optional[OwnRows]:
    """Return the layout of a flat table, if the indices are `range(batch) * rows` plus anything."""
    pending = [gather.inputs[1]]
    while pending:
        term = _source(pending.pop())
        if is_a(term, ADD, SUB):
            pending += term.inputs[: 1 if is_a(term, SUB) else 2]
        for count, scale in (term.inputs, term.inputs[::-1]) if is_a(term, MUL) else ():
            if _stride(count, batch) == 1:
                is_number = scale.value is not None and scale.value.size == 1
                return OwnRows(Layout(0, 1, None), term, scale.value.flat[0] if is_number else None)
        if _stride(term, batch) not in (None, 1):
            return OwnRows(Layout(0, 1, None), term, _stride(term, batch))
    return None


def by_column(gather: Node, batch: Size) -> Optional[OwnRows]:
    """Return the layout of a table, if one column of the index tuples is `range(batch)`."""
    indices = _source(gather.inputs[1])
    transposed = is_a(indices, TRANSPOSE)
    joined = _source(indices.inputs[0]) if transposed else indices
    if is_a(joined, PACK):
        columns, axis = joined.inputs, joined.attr("axis")
    elif is_a(joined, CONCAT) and dims(joined)[-1] == len(joined.inputs) - 1:
        columns, axis = joined.inputs[:-1], entries(joined.inputs[-1])[0]
    else:
        return None
    counting = [i for i, column in enumerate(columns) if _stride(column, batch) == 1]
    if len(counting) != 1 or transposed != (axis == 0):
        return None
    return OwnRows(Layout(counting[0]), _source(columns[counting[0]]), 1)


def _stride(node: Node, batch: Size) -> Optional[Size]:
    """Return `k` if `node` is `range(batch) * k`."""
    node = _source(node)
    if is_a(node, CONSTANT):
        values = tensors.constant(node.op).ravel()
        counts = len(values) == batch != 1 and (values == np.arange(len(values)) * values[1]).all()
        return int(values[1]) if counts and values[1] > 0 else None
    if not is_a(node, RANGE):
        return None
    start, limit, step = (entries(setting)[0] for setting in node.inputs)
    if start != 0 or not limit or not step:
        return None
    count = product([limit], over=[step])
    expect_equal(count, batch)
    return step if likely(count) == likely(batch) else None


def _source(node: Node) -> Node:
    return behind(node, Trait.KEEPS_ORDER)
