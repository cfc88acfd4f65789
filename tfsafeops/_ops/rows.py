"""The ways in which a loop's step reads one row of a tensor, and its rows are put together."""

from typing import Callable, Dict, List, NamedTuple, Optional

from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size
from tfsafeops._ops.elementwise import ADD
from tfsafeops._ops.loops import is_new_array, number_in, plain
from tfsafeops._ops.record import Trait, is_a
from tfsafeops._ops.reshapes import PACK
from tfsafeops._ops.slices import SLICE, STRIDED_SLICE
from tfsafeops._ops.sources import RANGE
from tfsafeops._tf import tf

INPUT = "Placeholder"  # the kind of a tensor that the caller feeds, whatever op made it

Counts = Callable[[Node], bool]  # whether a node holds the number of the step

# By the op that joins an array's elements in order, the input that is the array.
_STACKS = {"TensorListStack": 0, "TensorArrayGatherV3": 2}
_CONCATS = {"TensorListConcatV2": 0, "TensorArrayConcatV3": 1}


class RowRead(NamedTuple):
    source: Node
    others: List[Node]  # the settings that say which part of the row is read
    is_array: bool = False


def read_of(node: Node, counts: Counts) -> Optional[RowRead]:
    """Say how `node` reads the step's own row, if it does."""
    inputs = node.inputs
    if node.kind in ("TensorListGetItem", "TensorArrayReadV3") and counts(inputs[1]):
        return RowRead(inputs[0 if node.kind == "TensorListGetItem" else 2], [], is_array=True)
    if node.kind in ("GatherV2", "ResourceGather") and not node.attr("batch_dims"):
        is_of_rows = all(number_of(axis) == 0 for axis in inputs[2:])
        return RowRead(inputs[0], []) if is_of_rows and counts(inputs[1]) else None
    if not is_a(node, SLICE, STRIDED_SLICE) or not is_a(inputs[1], PACK):
        return None
    start, *others = inputs[1].inputs
    if not counts(start):
        return None
    if is_a(node, SLICE):
        return RowRead(inputs[0], [*others, inputs[2]]) if _first(inputs[2]) == 1 else None
    masks = ("begin", "end", "ellipsis", "new_axis")
    if any(node.attr(f"{name}_mask") & 1 for name in masks) or not is_a(inputs[2], PACK):
        return None
    stop, *ends = inputs[2].inputs
    is_next = is_a(stop, ADD) and any(
        counts(a) and number_of(b) == 1 for a, b in (stop.inputs, stop.inputs[::-1])
    )
    is_one_row = is_next and _first(inputs[3]) == 1
    return RowRead(inputs[0], [*others, *ends, inputs[3]]) if is_one_row else None


def unstacked(array: Node) -> Optional[Node]:
    """Return the tensor whose rows are the elements of `array`."""
    array = plain(array)
    if array.kind == "TensorListFromTensor":
        return array.inputs[0]
    is_filled = array.kind == "TensorArrayScatterV3" and counts_from_zero(array.inputs[1])
    return array.inputs[2] if is_filled and is_new_array(plain(array.inputs[3])) else None


def stacked_array(node: Node) -> Optional[Node]:
    """Return the array whose elements `node` holds in order."""
    index = {**_STACKS, **_CONCATS}.get(node.kind)
    if index is None or node.tensor.value_index:
        return None
    is_in_order = node.kind != "TensorArrayGatherV3" or counts_from_zero(node.inputs[1])
    return plain(node.inputs[index]) if is_in_order else None


def gives_one_row(stack: Node, element: Node) -> bool:
    return stack.kind in _STACKS or (element.dims or ())[:1] == (1,)


def measured_array(node: Node) -> Optional[Node]:
    """Return the array whose number of elements `node` is."""
    is_length = node.kind in ("TensorListLength", "TensorArraySizeV3")
    return plain(node.inputs[-1]) if is_length else None


def size_of_array(array: Node) -> Node:
    return array.inputs[1 if array.kind == "TensorListReserve" else 0]


def is_empty(array: Node) -> bool:
    return array.kind == "EmptyTensorList" or number_of(size_of_array(array)) == 0


def counts_from_zero(node: Node) -> bool:
    node = same_number(node)
    return is_a(node, RANGE) and [number_of(each) for each in node.inputs[::2]] == [0, 1]


def same_number(node: Node) -> Node:
    """Follow `node` back through what changes at most its integer type or adds axes of size 1."""
    while True:
        node = plain(node)
        is_cast = node.kind == "Cast" and {node.attr("SrcT"), node.attr("DstT")} <= _WIDE
        is_wrapped = node.kind in ("Pack", "ExpandDims", "Reshape") and node.dims in ((), (1,))
        is_unwrapped = is_a(node, STRIDED_SLICE) and (node.inputs[0].dims, node.dims) == ((1,), ())
        if not (is_cast or is_wrapped or is_unwrapped):
            return node
        node = node.inputs[0]


_WIDE = {tf.int32, tf.int64}


def number_of(node: Node) -> Optional[Size]:
    """Return a scalar's value, also where AutoGraph works out the length of a `range`."""
    node = plain(node, Trait.KEEPS_ORDER)
    if node.is_known or node.kind not in _STEPS_OF_ONE:
        return number_in(node)
    return _STEPS_OF_ONE[node.kind](*map(number_of, node.inputs))


def _first(node: Node) -> Optional[Size]:
    return None if node.value is None else node.value.flat[0]


_STEPS_OF_ONE: Dict[str, Callable[..., Optional[Size]]] = {
    "Cast": lambda a: a,
    "Abs": lambda a: a if a == 1 else None,
    "Sub": lambda a, b: a if b == 0 else None,
    "AddV2": lambda a, b: a if b == 0 else None,
    "FloorDiv": lambda a, b: a if b == 1 else None,
    "FloorMod": lambda a, b: 0 if b == 1 else None,
    "NotEqual": lambda a, b: 0 if a == b == 0 else None,
    "Maximum": lambda a, b: a if b == 0 and not (isinstance(a, int) and a < 0) else None,
}
