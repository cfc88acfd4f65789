"""The values of small integer tensors: the shapes, axes and orders that other ops are given.

A value is an object array whose entries are sizes, or None where they are unknown.
"""

from typing import Any, Callable, Dict, Optional

import numpy as np

from tfsafeops._per_example.graph.size import Size, is_whole, product
from tfsafeops._per_example.proof.graph import JOIN, Node
from tfsafeops._per_example.proof.movement import IDENTITIES
from tfsafeops._per_example.proof.signature import UnknownAxes, dims, entries, integers
from tfsafeops._tf import tensors, tf

_MAX_ENTRIES = 32


def value_of(node: Node) -> Optional[np.ndarray]:
    if node.tensor.dtype.base_dtype not in (tf.int32, tf.int64):
        return None
    shape = node.tensor.shape
    if shape.is_fully_defined() and shape.num_elements() > _MAX_ENTRIES:
        return None
    try:
        if node.kind in _RULES:
            return _RULES[node.kind](node)
    except UnknownAxes:
        pass
    return np.full(shape.as_list(), None) if shape.is_fully_defined() else None


def _array(items: Any, shape: Any = -1) -> np.ndarray:
    """Build an array entry by entry, since NumPy would take a symbolic size for a sequence."""
    items = list(items)
    array = np.empty(len(items), object)
    for position, item in enumerate(items):
        array[position] = item
    return array.reshape(shape)


def _operand(node: Node, index: int = 0) -> np.ndarray:
    if node.inputs[index].value is None:
        raise UnknownAxes
    return node.inputs[index].value


def _vector(node: Node) -> list:
    if _operand(node).ndim != 1:
        raise UnknownAxes
    return entries(node.inputs[0])


def _combined(function: Callable[[Any, Any], Optional[Size]]) -> Callable[[Node], np.ndarray]:
    def rule(node: Node) -> np.ndarray:
        left, right = np.broadcast_arrays(_operand(node, 0), _operand(node, 1))
        pairs = zip(left.flat, right.flat)
        return _array((None if None in pair else function(*pair) for pair in pairs), left.shape)

    return rule


def _of_integers(function: Callable[[int, int], Optional[int]]) -> Callable[[Node], np.ndarray]:
    return _combined(
        lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None
    )


def _quotient(left: Size, right: Size) -> Optional[Size]:
    if right == 0:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    exact = product([left], over=[right])
    return exact if is_whole(exact) else None


def _strided_slice(node: Node) -> np.ndarray:
    items = _vector(node)
    begin, end, strides = (integers(setting) for setting in node.inputs[1:])
    if len(begin) != 1 or node.attr("new_axis_mask") or node.attr("ellipsis_mask"):
        raise UnknownAxes
    if node.attr("shrink_axis_mask"):
        return _picked(items, begin, ())
    start = None if node.attr("begin_mask") else begin[0]
    return _array(items[start : None if node.attr("end_mask") else end[0] : strides[0]])


def _picked(items: list, positions: list, shape: Any) -> np.ndarray:
    if any(not -len(items) <= position < len(items) for position in positions):
        raise UnknownAxes
    return _array([items[position] for position in positions], shape)


def _slice(node: Node) -> np.ndarray:
    items, (begin,), (size,) = _vector(node), integers(node.inputs[1]), integers(node.inputs[2])
    return _array(items[begin : None if size < 0 else begin + size])


def _range(node: Node) -> np.ndarray:
    span = range(*(integers(setting)[0] for setting in node.inputs))
    if len(span) > _MAX_ENTRIES:
        raise UnknownAxes
    return _array(span)


def _prod(node: Node) -> np.ndarray:
    items = _vector(node)
    if None in items or not integers(node.inputs[1]):
        raise UnknownAxes
    return _array([product(items)], (1,) if node.attr("keep_dims") else ())


def _reshaped(node: Node) -> np.ndarray:
    if node.dims is None or None in node.static_shape:
        raise UnknownAxes
    return _operand(node).reshape(node.static_shape)


def _argument(node: Node) -> np.ndarray:
    if len(node.inputs) != 1:
        raise UnknownAxes
    return _operand(node)


def _operands(node: Node, count: int) -> list:
    return [_operand(node, index) for index in range(count)]


def _shape(node: Node) -> np.ndarray:
    return _array(dims(node.inputs[node.tensor.value_index]))


_RULES: Dict[str, Callable[[Node], np.ndarray]] = {
    **dict.fromkeys(IDENTITIES - {"NextIteration"} | {"Cast"}, _operand),
    **dict.fromkeys(("Shape", "ShapeN", "VariableShape"), _shape),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshaped),
    JOIN: _argument,
    "Add": _of_integers(lambda a, b: a + b),
    "ConcatV2": lambda node: np.concatenate(
        _operands(node, len(node.inputs) - 1), integers(node.inputs[-1])[0]
    ),
    "Const": lambda node: tensors.constant(node.op).astype(object),
    "FloorDiv": _combined(_quotient),
    "FloorMod": _of_integers(lambda a, b: a % b if b else None),
    "Gather": lambda node: _picked(
        _vector(node), integers(node.inputs[1]), _operand(node, 1).shape
    ),
    "Mul": _combined(lambda a, b: product([a, b])),
    "Pack": lambda node: np.stack(_operands(node, len(node.inputs)), node.attr("axis")),
    "Prod": _prod,
    "Range": _range,
    "Rank": lambda node: _array([len(dims(node.inputs[0]))], ()),
    "Size": lambda node: _array([product(dims(node.inputs[0]))], ()),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Sub": _of_integers(lambda a, b: a - b),
    "Unpack": lambda node: _picked(_vector(node), [node.tensor.value_index], ()),
}
