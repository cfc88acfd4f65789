"""Telling from outside a v1 loop or cond that a tensor in it has a row for each example."""

from typing import Optional, Set

from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.graph.node import Node
from tfsafeops._per_example.graph.size import (
    Size,
    Symbol,
    is_top_level,
    likely,
    of_symbol,
    product,
    symbols,
)
from tfsafeops._per_example.ops.loops import is_new_array
from tfsafeops._per_example.proof.view import ForwardGraph


def witnesses(graph: ForwardGraph, node: Node, layout: Layout, batch: Size) -> Optional[Set[Size]]:
    """Return top-level sizes. If all equal `batch`, then `node` fits `layout` in every step."""
    if node.dims is None or layout.axis >= len(node.dims):
        return None
    size, found = node.dims[layout.axis], set()
    for symbol, power in symbols(size).items():
        if power == 1 and likely(of_symbol(symbol)) == likely(batch):
            behind = _sizes_behind(graph, symbol)
            if behind is None:
                return None
            found |= behind
            size = product([size, batch], over=[of_symbol(symbol)])
    return found - {batch} if layout.follows_from(size, batch) else None


def _sizes_behind(graph: ForwardGraph, symbol: Symbol) -> Optional[Set[Size]]:
    """Follow an axis back by its label. No op changes its size unless its inputs' sizes differ."""
    pending, seen, found = [(graph.find(symbol.tensor), symbol.axis)], set(), set()
    while pending:
        node, axis = place = pending.pop()
        if place in seen:
            continue
        seen.add(place)
        assert node is not None
        for size in (node.dims or ())[axis : axis + 1]:  # an array has none of its elements' sizes
            if is_top_level(size):
                found.add(size)
                break
            origin, *others = symbols(size)
            if others or size != of_symbol(origin):
                return None
            if origin.tensor is not node.tensor:
                pending.append((graph.find(origin.tensor), origin.axis))
                break
        else:
            operands = node.axes_behind(axis)
            if not operands and not is_new_array(node):
                return None
            pending += operands
    return found
