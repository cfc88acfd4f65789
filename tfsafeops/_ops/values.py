"""The values of small integer tensors: the shapes, axes and orders that other ops are given.

A value is an object array whose entries are sizes, or None where they are unknown.
"""

from typing import Any, Callable, Dict, List, Optional, Sequence

import numpy as np

from tfsafeops._graph.node import Node, dims, entries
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


def vector(node: Node) -> np.ndarray:
    if operand(node).ndim != 1:
        raise UnknownAxes
    return operand(node)


def sizes_in(shape: Node) -> List[Optional[Size]]:
    """Return the entries of a shape, with None where a reshape is left to find the size."""
    return [None if size == -1 else size for size in entries(shape)]


def like(index: int) -> Callable[[Node], Sequence[Size]]:
    """Return the `shape` of an op whose output has that of an input."""
    return lambda node: dims(node.inputs[index])


def shaped_by(index: int) -> Dict[str, Any]:
    """Return the facts of an op whose output has the shape that an input holds."""
    return {"shape": lambda node: sizes_in(node.inputs[index]), "sizing": (index,)}


def combined(function: Callable[..., Optional[Size]]) -> Callable[[Node], np.ndarray]:
    """Return the `value` of an op that works entry by entry."""

    def rule(node: Node) -> np.ndarray:
        operands = np.broadcast_arrays(*(operand(node, i) for i in range(len(node.inputs))))
        groups = zip(*(each.flat for each in operands))
        return array((None if None in g else function(*g) for g in groups), operands[0].shape)

    return rule


def of_integers(function: Callable[..., Optional[int]]) -> Callable[[Node], np.ndarray]:
    return combined(lambda *g: function(*g) if all(isinstance(n, int) for n in g) else None)


def picked(value: np.ndarray, *index: Any) -> np.ndarray:
    try:
        return value[(*index, ...)]  # which is an array even if one entry is left
    except IndexError:
        raise UnknownAxes from None


def total(left: Optional[Size], right: Optional[Size]) -> Optional[Size]:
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
