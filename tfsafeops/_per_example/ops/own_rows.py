"""Gathers by which each example picks from its own rows, such as the output of its last step.

The indices only suggest that. `Checks` confirms it in every run.
"""

import itertools
from typing import Any, List, Optional, Tuple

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
    has,
    is_a,
)
from tfsafeops._per_example.ops.reshapes import CONCAT, PACK, TRANSPOSE
from tfsafeops._per_example.ops.slices import only_adds_axes
from tfsafeops._per_example.ops.sources import CONSTANT, RANGE
from tfsafeops._tf import tensors


def by_offsets(node: Node, batch: Size, table: Node) -> Optional[OwnRows]:
    """Return the layout of a flat table, if the indices are `range(batch) * rows` plus anything."""
    terms = _terms(node.inputs[1])
    _expect_a_counter(terms, batch)
    for term in terms:
        count, scales = _factors(term)
        stride = _stride(count, batch)
        if stride is not None and (scales or stride != 1):
            total = None if None in scales else product([stride, *scales])
            return OwnRows(Layout(0, 1, None), dims(table)[0], term, total)
    return None


def _terms(indices: Node) -> List[Node]:
    pending, terms = [indices], []
    while pending:
        term = _source(pending.pop())
        if is_a(term, ADD, SUB):
            pending += term.inputs[: 1 if is_a(term, SUB) else 2][::-1]
        else:
            terms.append(term)
    return terms


def _factors(term: Node) -> Tuple[Node, List[Any]]:
    """Return a vector and the numbers that it is multiplied by, with None for an unknown one."""
    scales = []
    while is_a(term, MUL):
        term, scale = sorted(map(_source, term.inputs), key=lambda each: each.dims in ((), (1,)))
        is_number = scale.value is not None and scale.value.size == 1
        scales.append(scale.value.flat[0] if is_number else None)
    return term, scales


def _expect_a_counter(terms: List[Node], batch: Size) -> None:
    """Take the first range for the batch's, unless another is that already."""
    counts = [_count(_factors(_source(term))[0]) for term in terms]
    known = [likely(count) for count in counts if count]
    if known and likely(batch) not in known:
        expect_equal(known[0], batch)


def by_column(gather: Node, batch: Size) -> Optional[OwnRows]:
    """Return the layout of a table, if one column of the index tuples is `range(batch)`."""
    indices = _source(gather.inputs[1])
    transposed = is_a(indices, TRANSPOSE)
    joined = _source(indices.inputs[0]) if transposed else indices
    if is_a(joined, PACK):
        columns, axis = joined.inputs, joined.attr("axis")
    elif is_a(joined, CONCAT):
        columns = list(itertools.takewhile(lambda part: dims(part)[-1] == 1, joined.inputs[:-1]))
        axis = entries(joined.inputs[-1])[0]
    else:
        return None
    _expect_a_counter(columns, batch)
    counting = [i for i, column in enumerate(columns) if _stride(column, batch) == 1]
    if len(counting) != 1 or transposed != (axis == 0):
        return None
    (own,) = counting
    return OwnRows(Layout(own), dims(gather.inputs[0])[own], _source(columns[own]), 1)


def _stride(node: Node, batch: Size) -> Optional[Size]:
    """Return `k` if `node` is `range(batch) * k`."""
    node = _source(node)
    if is_a(node, CONSTANT):
        values = tensors.constant(node.op).ravel()
        counts = len(values) == batch != 1 and (values == np.arange(len(values)) * values[1]).all()
        return int(values[1]) if counts and values[1] > 0 else None
    count = _count(node)
    return entries(node.inputs[2])[0] if count and likely(count) == likely(batch) else None


def _count(node: Node) -> Optional[Size]:
    if not is_a(node, RANGE):
        return None
    start, limit, step = (entries(setting)[0] for setting in node.inputs)
    return product([limit], over=[step]) if start == 0 and limit and step else None


def _source(node: Node) -> Node:
    while has(node, Trait.KEEPS_ORDER) or only_adds_axes(node):
        node = node.inputs[0]
    return node
