"""Gathers by which each example picks from its own rows, such as the output of its last step.

The indices only suggest that. `Checks` confirms it in every run.
"""

from typing import Any, List, Optional, Tuple

import numpy as np

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, dims, entries
from tfsafeops._graph.size import Size, expect_equal, likely, product
from tfsafeops._graph.solver import leaves
from tfsafeops._ops.elementwise import ADD, MUL, SUB
from tfsafeops._ops.record import OwnRows, Trait, has, is_a
from tfsafeops._ops.slices import only_adds_axes
from tfsafeops._ops.sources import CONSTANT, RANGE
from tfsafeops._tf import tensors


def by_offsets(node: Node, batch: Size, table: Node) -> Optional[OwnRows]:
    """Return the layout of a flat table, if the indices are `range(batch) * rows` plus anything."""
    terms = leaves([_source(node.inputs[1])], _terms)
    _expect_a_counter(terms, batch)
    for term in terms:
        count, scales = _factors(term)
        stride = _stride(count, batch)
        if stride is not None and (scales or stride != 1):
            total = None if None in scales else product([stride, *scales])
            return OwnRows(Layout(0, 1, None), dims(table)[0], term, total)
    return None


def _terms(node: Node) -> List[Node]:
    added = node.inputs if is_a(node, ADD) else node.inputs[:1] if is_a(node, SUB) else []
    return list(map(_source, added))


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


def _stride(node: Node, batch: Size) -> Optional[Size]:
    """Return `k` if `node` is `range(batch) * k`, or constant rows that differ by that."""
    node = _source(node)
    if is_a(node, CONSTANT):
        values = tensors.constant(node.op)
        if not isinstance(batch, int) or batch < 2 or values.size % batch or not values.size:
            return None
        steps = np.unique(np.diff(values.reshape(batch, -1), axis=0))
        return int(steps[0]) if steps.size == 1 and steps[0] > 0 else None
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
