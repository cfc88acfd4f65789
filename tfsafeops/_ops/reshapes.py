"""Ops that rearrange, repeat or join tensors."""

import functools
from typing import Any, List, Optional, Sequence, Union

import numpy as np

from tfsafeops._forms import placed, transforms
from tfsafeops._forms.form import Dense, Form
from tfsafeops._graph.layout import Layout, repeated
from tfsafeops._graph.node import (
    Node,
    axes,
    dims,
    entries,
    integers,
    labels,
    output_labels,
    sizes_for,
)
from tfsafeops._graph.shapes import sizes_of, static_shape, transposed, widened
from tfsafeops._graph.signature import FIRST_AXIS_KEPT, Signature, UnknownAxes, without
from tfsafeops._graph.size import Size, likely, product
from tfsafeops._ops import values
from tfsafeops._ops.broadcast_gradients import as_one_op
from tfsafeops._ops.lookups import as_padded_segments
from tfsafeops._ops.record import (
    WHOLE,
    Rule,
    SharedInput,
    Trait,
    always,
    define,
    first,
    rank_changed_by,
)
from tfsafeops._ops.reductions import along
from tfsafeops._ops.regrouping import regrouped
from tfsafeops._ops.sample import Sample, of_floats
from tfsafeops._ops.sources import rank_from
from tfsafeops._tf import tf

_REORDERED = Signature((None,), {0: None}, any_rank=True)


def is_static(node: Node, form: Form, index: int = 0) -> bool:
    return None not in (*node.static_shape, *node.inputs[index].static_shape, *form.shape)


def _reshape_back(node: Node, index: int, form: Form) -> Form:
    operand = node.inputs[0]
    if operand.dims == node.dims:
        return form
    if is_static(node, form):
        return placed.reshape(form, operand.static_shape)
    shape, sizes = operand.static_shape, sizes_for(operand)
    return transforms.derive(form, shape, lambda x: tf.reshape(x, [tf.shape(x)[0], *sizes]))


def _reshaped_value(node: Node) -> np.ndarray:
    if node.dims is None or None in node.static_shape:
        raise UnknownAxes
    return values.operand(node).reshape(node.static_shape)


def _reshaped_sizes(node: Node) -> Sequence[Optional[Size]]:
    static = None if node.tensor.shape.ndims is None else node.tensor.shape.as_list()
    asked = (
        static if node.inputs[1].value is None and static is not None else entries(node.inputs[1])
    )
    sizes = [None if size in (-1, 0) else size for size in asked]
    if static is not None:
        sizes = [known or size for known, size in zip(static, sizes)]
    if sizes.count(None) == 1 and node.inputs[0].dims is not None:
        others = [size for size in sizes if size is not None]
        sizes[sizes.index(None)] = product(node.inputs[0].dims, over=others)
    return sizes


def _reshape(node: Node) -> Signature:
    if node.inputs[1].value is None and node.tensor.shape.ndims is None:
        return _REORDERED
    return Signature((None,) * rank_from(node, 1), {0: None})


def _before_reshape(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    if node.dims is None and layout[:2] == (0, 1):
        return layout._replace(inner=None)
    return regrouped(dims(node), node.inputs[0].dims, layout, batch)


def _with_new_axis(node: Node, axis: int, count: int = 1) -> Signature:
    operand = labels(node.inputs[0])
    axis %= len(operand) + 1
    return Signature((*operand[:axis], None, *operand[axis:]), dict.fromkeys(range(count), operand))


def _squeeze(node: Node) -> Signature:
    removed = node.attr("squeeze_dims")
    if node.inputs[0].dims is None and removed and min(removed) >= -1 and 0 not in removed:
        return FIRST_AXIS_KEPT
    if not removed:
        removed = [axis for axis, size in enumerate(dims(node.inputs[0])) if size == 1]
        node.assumed_rank = node.tensor.shape.ndims is None
    operand = labels(node.inputs[0])
    removed = [axis % len(operand) for axis in removed]
    return Signature(tuple(axis for axis in operand if axis not in removed), {0: operand})


_RESHAPING: Any = {"keeps_zero": all, "value": _reshaped_value, "pull": _reshape_back}
_reshaping = functools.partial(define, traits=Trait.KEEPS_ORDER | Trait.LINEAR, **_RESHAPING)
RESHAPE = _reshaping(
    "Reshape",
    _reshape,
    lambda s, op: op(op(s.floats(2, 6), [-1, 3]) @ s.weight(3, 2), [s.size, op([4], []), 2]),
    shape=_reshaped_sizes,
    regroup=_before_reshape,
    sizing=(1,),
    stands_for=as_one_op,
)
EXPAND_DIMS = _reshaping(
    "ExpandDims",
    lambda node: _with_new_axis(node, integers(node.inputs[1])[0]),
    lambda s, op: op(s.floats(2, 3), -2) * tf.reshape(tf.ones(op(s.size, 0)), [-1, 1, 1, 1]),
    ranks=rank_changed_by(1),
)
SQUEEZE = _reshaping(
    "Squeeze",
    _squeeze,
    lambda s, op: op(s.floats(2, 1, 3), [2]) * tf.ones([op([3])]),
    attributes="squeeze_dims",
)


def _transpose(node: Node) -> Signature:
    order = integers(node.inputs[1])
    return Signature(tuple(axis % len(order) for axis in order), {0: tuple(range(len(order)))})


def _transpose_back(node: Node, index: int, form: Form) -> Form:
    output = output_labels(node)
    order = [output.index(axis) for axis in range(len(output))]
    if is_static(node, form):
        return placed.transpose(form, order)
    stacked = [0, *(1 + axis for axis in order)]
    return transforms.derive(form, node.inputs[0].static_shape, lambda s: transposed(s, stacked))


def _reverse_sequence(node: Node) -> Signature:
    output = labels(node.inputs[0])
    batch, time = (output[node.attr(name)] for name in ("batch_dim", "seq_dim"))
    return Signature(output, {0: output, 1: (batch,)}, frozenset({time}))


TRANSPOSE = define(
    "Transpose",
    _transpose,
    lambda s, op: op(op(s.floats(2, 4), [2, 0, 1]) * s.weight(4, 1, 2), [1, 0, 2]),
    Trait.LINEAR,
    keeps_zero=all,
    value=lambda node: values.operand(node).transpose(integers(node.inputs[1])),
    pull=_transpose_back,
)
define(
    "ReverseV2",
    along(lambda node, rank: axes(node.inputs[1], rank)),
    lambda s, op: (op(s.floats(2, 3), [1]), tf.ones(op([3, s.size], [0]))),
    value=lambda node: np.flip(values.operand(node), integers(node.inputs[1])),
)
define(
    "Roll", along(lambda node, rank: axes(node.inputs[2], rank)), of_floats(2, 3, shift=1, axis=2)
)
define(
    "ReverseSequence",
    _reverse_sequence,
    lambda s, op: op(s.floats(4, 2), 2 + s.ids(3), 1),
    attributes="batch_dim",
    from_start=always,
    keeps_zero=first,
)


def _multiples(node: Node) -> List[Optional[Size]]:
    shapes = [each.tensor.shape for each in (node, node.inputs[0])]
    if not all(shape.num_elements() for shape in shapes):
        return entries(node.inputs[1])
    return [whole // part for whole, part in zip(*(shape.as_list() for shape in shapes))]


def _tile(node: Node) -> Signature:
    multiples, operand = _multiples(node), node.inputs[0].dims
    every = tuple(range(len(multiples)))
    single = [axis for axis, size in enumerate(operand or ()) if size == 1]
    copied = [axis for axis, count in enumerate(multiples) if count != 1 and axis not in single]
    return Signature(without(every, copied), {0: without(every, single)})


def _tiled_sizes(node: Node) -> List[Optional[Size]]:
    pairs = zip(dims(node.inputs[0]), _multiples(node))
    return [None if count is None else product([size, count]) for size, count in pairs]


def _before_tile(node: Node, layout: Layout, batch: Size) -> Union[Layout, str, None]:
    size, copies = dims(node.inputs[0])[layout.axis], _multiples(node)[layout.axis]
    if isinstance(size, int) and isinstance(layout.inner, int) and layout.inner % size == 0:
        return WHOLE
    return None if copies is None else repeated(layout, over=copies)


def _untile(operand: Node, stack: tf.Tensor) -> tf.Tensor:
    """Sum a stack of tiled tensors over the copies of `operand`."""
    batch, *tiled = sizes_of(stack)
    sizes = sizes_for(operand)
    for axis, (whole, size) in enumerate(zip(tiled, sizes)):
        if static_shape([whole]) != (size,) if isinstance(size, int) else True:
            copies = whole // (size if isinstance(size, int) else tf.maximum(size, 1))
            split = [batch, *sizes[:axis], copies, size, *tiled[axis + 1 :]]
            stack = tf.reduce_sum(tf.reshape(stack, split), 1 + axis)
    return stack


def _tiled_weight(shared_input: SharedInput) -> Form:
    axis, rank = shared_input.unfolding.axis, shared_input.cotangent.shape.ndims
    others = [[other] for other in range(rank) if other != axis]
    stack = shared_input.examples.stacked(
        widened(shared_input.cotangent), shared_input.unfolding, others
    )
    order = [0, *range(2, 2 + axis), 1, *range(2 + axis, 1 + rank)]
    return Dense(_untile(shared_input.operand, transposed(stack, order)))


def _tile_back(node: Node, index: int, form: Form) -> Optional[Form]:
    operand = node.inputs[0]
    if None in operand.static_shape:
        return None
    return transforms.derive(form, operand.static_shape, lambda stack: _untile(operand, stack))


define(
    "Tile",
    _tile,
    lambda s, op: (
        op(s.weight(1, 2, 2), [s.size, 3, 1]),
        tf.reshape(op(s.weight(4), [s.size]), [-1, 4]),
        tf.split(op(s.floats(2), [2, 3]) * s.weight(6), 2),
    ),
    Trait.KEEPS_ORDER,
    shape=_tiled_sizes,
    regroup=_before_tile,
    stands_for=as_one_op,
    sizing=(1,),
    rules={0: Rule(_tiled_weight)},
    pull=_tile_back,
)


def _concat(node: Node) -> Signature:
    parts = node.inputs[:-1]
    operand = labels(next((part for part in parts if part.dims is not None), parts[0]))
    output = without(operand, axes(node.inputs[-1], len(operand))) if len(parts) > 1 else operand
    return Signature(output, dict.fromkeys(range(len(parts)), operand))


def _before_concat(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    """Follow whole batches that were stacked, as a siamese network does."""
    parts = node.inputs[:-1]
    sizes = {dims(part)[layout.axis] for part in parts}
    if len({likely(size) for size in sizes}) > 1 and layout.items is None:
        return None
    # Parts that are only likely equal must each be pinned to an exact size by the layout.
    found = repeated(layout, over=len(parts))
    return found if found and (len(sizes) == 1 or len(found.stated) == 2) else None


def _concat_back(node: Node, index: int, form: Form) -> Optional[Form]:
    parts = node.inputs[: index + 1]
    if any(part.dims is None or None in part.static_shape for part in parts):
        return None
    (axis,) = axes(node.inputs[-1], len(node.static_shape))
    sizes: List[Any] = [part.static_shape[axis] for part in parts]
    return transforms.sliced(form, axis, sum(sizes[:-1]), sum(sizes))


def _pack_back(node: Node, index: int, form: Form) -> Form:
    if len(node.inputs) == 1:
        return _reshape_back(node, index, form)
    part = (*[slice(None)] * (1 + node.attr("axis") % len(node.static_shape)), index)
    return transforms.derive(form, node.inputs[index].static_shape, lambda stack: stack[part])


def _joined_value(node: Node) -> np.ndarray:
    parts = [values.operand(node, index) for index in range(node.attr("N"))]
    if node.kind == "Pack":
        return np.stack(parts, node.attr("axis"))
    return np.concatenate(parts, integers(node.inputs[-1])[0])


_joining = functools.partial(
    define, traits=Trait.PICKS | Trait.LINEAR, keeps_zero=all, value=_joined_value
)
CONCAT = _joining(
    "ConcatV2",
    _concat,
    lambda s, op: (
        tf.reshape(op([s.floats(2, 3), s.floats(1, 3)], 1), op([[s.size], [9]], 0)),
        tf.split(op([s.floats(2)] * 2, 0) @ s.weight(2, 3), 2),
    ),
    stands_for=as_padded_segments,
    ranks=lambda node, rank: dict.fromkeys(range(len(node.inputs) - 1), rank or 0),
    regroup=_before_concat,
    pull=_concat_back,
)
PACK = _joining(
    "Pack",
    lambda node: _with_new_axis(node, node.attr("axis"), len(node.inputs)),
    lambda s, op: op([s.floats(3), tf.ones(op([s.size, 3])), s.floats(3)], 1),
    attributes="axis",
    pull=_pack_back,
)


def _in_blocks(s: Sample, op: Any) -> tf.Tensor:
    blocks = tf.space_to_batch_nd(s.floats(4, 2, 3), [2, 1], [[0, 0]] * 2)
    return tf.batch_to_space_nd(blocks * s.weight(3), [2, 1], [[0, 0]] * 2)


def _before_blocks(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    blocks = product(integers(node.inputs[1]))
    times, over = (blocks, 1) if node.kind == "BatchToSpaceND" else (1, blocks)
    return repeated(layout, times, over) if layout.axis == 0 else None


define(
    "BatchToSpaceND SpaceToBatchND", _REORDERED, _in_blocks, regroup=_before_blocks, extents=(2,)
)
