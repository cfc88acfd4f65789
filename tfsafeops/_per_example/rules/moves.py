"""Rules for the ops that rearrange or select the entries of a shared tensor."""

from typing import Any, Callable, Dict, List, Optional

from tfsafeops._per_example.forms import placed, transforms
from tfsafeops._per_example.forms.factored import Outer, Rows
from tfsafeops._per_example.forms.form import Form
from tfsafeops._per_example.forms.shapes import leading_size, times, transposed
from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.movement import gather_axis, strided_slice_axes
from tfsafeops._per_example.proof.signature import UnknownAxes, axes, integers
from tfsafeops._per_example.rules.broadcasts import output_labels, sizes_for, untile, value_of
from tfsafeops._tf import op_gradients, tf


def _is_static(node: Node, form: Form, index: int = 0) -> bool:
    return None not in (*node.static_shape, *node.inputs[index].static_shape, *form.shape)


def _reshape(node: Node, index: int, form: Form) -> Form:
    operand = node.inputs[0]
    if _is_static(node, form):
        return placed.reshape(form, operand.static_shape)
    sizes = sizes_for(operand)
    return transforms.derive(
        form, operand.static_shape, lambda stack: tf.reshape(stack, [tf.shape(stack)[0], *sizes])
    )


def _transpose(node: Node, index: int, form: Form) -> Form:
    labels = output_labels(node)
    order = [labels.index(axis) for axis in range(len(labels))]
    if _is_static(node, form):
        return placed.transpose(form, order)
    stacked = [0, *(1 + axis for axis in order)]
    return transforms.derive(form, node.inputs[0].static_shape, lambda s: transposed(s, stacked))


def _tile(node: Node, index: int, form: Form) -> Optional[Form]:
    operand = node.inputs[0]
    if None in operand.static_shape:
        return None
    return transforms.derive(form, operand.static_shape, lambda stack: untile(operand, stack))


def _slice(node: Node, index: int, form: Form) -> Optional[Form]:
    shape: Any = node.inputs[index].static_shape
    if _is_static(node, form, index):
        try:
            return placed.block(form, tuple(_BOXES[node.kind](node, shape)), shape)
        except UnknownAxes:
            pass
    if None in shape or node.kind not in ("Slice", "StridedSlice"):
        return None
    kept = [label for label in output_labels(node) if label is not None]
    if kept != list(range(1, len(shape))):
        return None
    # Slicing a table of row numbers in the same way shows which rows were taken.
    numbers = tf.broadcast_to(tf.reshape(tf.range(shape[0]), [-1] + [1] * len(kept)), shape)
    taken = op_gradients.with_inputs(node.op, [numbers, *node.op.inputs[1:]], T=tf.int32)
    return _rows(form, tf.reshape(taken.outputs[0], [-1, times(shape[1:])])[:, 0], shape)


def _gather(node: Node, index: int, form: Form) -> Optional[Form]:
    shape = node.inputs[0].static_shape
    if None in shape or gather_axis(node) or node.attr("batch_dims", 0):
        return None
    return _rows(form, tf.reshape(value_of(node.inputs[1]), [-1]), shape)


def _rows(form: Form, ids: tf.Tensor, shape: Any) -> Form:
    stack = form.dense()
    batch = leading_size(stack)
    values = tf.reshape(stack, [batch, leading_size(ids), times(shape[1:])])
    rows = Rows.within(tf.tile(tf.expand_dims(ids, 0), [batch, 1]), values, shape[0])
    return placed.reshape(rows, shape)


def _slice_box(node: Node, shape: Any) -> List[Any]:
    return [
        (start, start + size) for start, size in zip(integers(node.inputs[1]), node.static_shape)
    ]


def _strided_box(node: Node, shape: Any) -> List[Any]:
    box = []
    for axis, span in strided_slice_axes(node):
        if axis is None:
            continue
        if isinstance(span, slice):
            bounds = (span.start, span.stop)
            if span.step != 1 or not all(each is None or isinstance(each, int) for each in bounds):
                raise UnknownAxes
            box.append(span.indices(shape[axis])[:2])
        elif isinstance(span, int):
            box.append((span % shape[axis], span % shape[axis] + 1))
        else:
            raise UnknownAxes
    return box


def _piece_box(find_axis: Callable[[Node], int]) -> Callable[[Node, Any], List[Any]]:
    def box(node: Node, shape: Any) -> List[Any]:
        axis, position = find_axis(node) % len(shape), node.tensor.value_index
        pieces = node.op.outputs[: position + 1]
        if node.kind == "Unpack":
            sizes = [1] * len(pieces)
        elif all(piece.shape.is_fully_defined() for piece in pieces):
            sizes = [piece.shape.as_list()[axis] for piece in pieces]
        else:
            raise UnknownAxes
        span = (sum(sizes[:-1]), sum(sizes))
        return [span if other == axis else (0, size) for other, size in enumerate(shape)]

    return box


_BOXES: Dict[str, Callable[[Node, Any], List[Any]]] = {
    "Slice": _slice_box,
    "StridedSlice": _strided_box,
    "Split": _piece_box(lambda node: integers(node.inputs[0])[0]),
    "SplitV": _piece_box(lambda node: integers(node.inputs[2])[0]),
    "Unpack": _piece_box(lambda node: node.attr("axis")),
}


def _concat(node: Node, index: int, form: Form) -> Optional[Form]:
    parts, operand = node.inputs[: index + 1], node.inputs[index]
    if any(part.dims is None or None in part.static_shape for part in parts):
        return None
    (axis,) = axes(node.inputs[-1], len(node.static_shape))
    sizes: List[Any] = [part.static_shape[axis] for part in parts]
    start, stop = sum(sizes[:-1]), sum(sizes)
    if isinstance(form, Outer):
        factors = list(form.parts)
        factors[axis] = factors[axis][:, :, start:stop]
        return Outer(*factors)
    if isinstance(form, Rows):
        ids, values = form.parts
        if axis == 0:
            return Rows.within(ids - start, values, stop - start)
        return form.with_parts(ids, values[:, :, start:stop])
    part = (*[slice(None)] * (1 + axis), slice(start, stop))
    return transforms.derive(form, operand.static_shape, lambda stack: stack[part])


def _stack(node: Node, index: int, form: Form) -> Form:
    part = (*[slice(None)] * (1 + node.attr("axis") % len(node.static_shape)), index)
    return transforms.derive(form, node.inputs[index].static_shape, lambda stack: stack[part])


RULES: Dict[str, Callable[[Node, int, Form], Optional[Form]]] = {
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshape),
    **dict.fromkeys(_BOXES, _slice),
    "ConcatV2": _concat,
    "Gather": _gather,
    "Pack": _stack,
    "Tile": _tile,
    "Transpose": _transpose,
}
