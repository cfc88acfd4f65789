"""The values of small integer tensors: the shapes, axes and orders that other ops are given.

A value is an object array whose entries are sizes, or None where they are unknown.
"""

from typing import Any, Callable, List, Optional

import numpy as np

from tfsafeops._graph.node import Node, entries
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import Size, is_whole, product

MAX_ENTRIES = 32


def array(items: Any, shape: Any = -1) -> np.ndarray:
    """Build an array entry by entry, since NumPy would take a symbolic size for a sequence."""
    items = list(items)
    made = np.empty(len(items), object)
    for position, item in enumerate(items):
        made[position] = item
    return made.reshape(shape)


def operand(node: Node, index: int = 0) -> np.ndarray:
    if node.inputs[index].value is None:
        raise UnknownAxes
    return node.inputs[index].value


def vector(node: Node) -> list:
    if operand(node).ndim != 1:
        raise UnknownAxes
    return entries(node.inputs[0])


def sizes_in(shape: Node) -> List[Optional[Size]]:
    """Return the entries of a shape, with None where a reshape is left to find the size."""
    return [None if size == -1 else size for size in entries(shape)]


def combined(function: Callable[[Any, Any], Optional[Size]]) -> Callable[[Node], np.ndarray]:
    def rule(node: Node) -> np.ndarray:
        left, right = np.broadcast_arrays(operand(node, 0), operand(node, 1))
        pairs = zip(left.flat, right.flat)
        return array((None if None in pair else function(*pair) for pair in pairs), left.shape)

    return rule


def of_integers(function: Callable[[int, int], Optional[int]]) -> Callable[[Node], np.ndarray]:
    return combined(
        lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None
    )


def picked(items: list, positions: list, shape: Any) -> np.ndarray:
    if any(not -len(items) <= position < len(items) for position in positions):
        raise UnknownAxes
    return array([items[position] for position in positions], shape)


def total(left: Size, right: Size) -> Optional[Size]:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return left if right == 0 else right if left == 0 else None


def difference(left: Size, right: Size) -> Optional[Size]:
    if left == right:
        return 0
    return total(left, -right) if isinstance(right, int) else None


def larger(left: Size, right: Size) -> Optional[Size]:
    """A gradient guards a size in this way before it divides by it. No batch of 0 has a row."""
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return left if right == 1 and is_whole(left) else None


def quotient(left: Size, right: Size) -> Optional[Size]:
    if right == 0:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    exact = product([left], over=[right])
    return exact if is_whole(exact) else None
