"""Ops that cut or pad some axes and leave the others alone."""

from typing import Any, Hashable, List, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._forms import placed
from tfsafeops._forms.form import Form
from tfsafeops._forms.scattered import into_rows
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.layout import Layout, repeated
from tfsafeops._graph.node import Node, axes, dims, entries, labels, output_labels
from tfsafeops._graph.shapes import times
from tfsafeops._graph.signature import Labels, Signature, UnknownAxes, without
from tfsafeops._graph.size import Size, likely
from tfsafeops._ops import lookups, values
from tfsafeops._ops.record import always, define, family, is_a
from tfsafeops._ops.reshapes import is_static
from tfsafeops._ops.sample import of_floats
from tfsafeops._tf import tensors, tf

STRIDE_MASKS = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"
Shape = Sequence[Optional[Size]]
# What an op takes along an axis of its input: a slice, or a single index. An unknown bound is `...`
# and an unknown index is None. A new axis has None for both.
Cut = Tuple[Optional[int], Any]
_ALL = slice(None, None, 1)


def _span(*bounds: Optional[Size]) -> slice:
    return slice(*(... if each is None else each for each in bounds))


def _cuts(node: Node, shape: Shape) -> List[Cut]:
    """Return the index that gives `node` from a tensor of `shape`, whichever op it is."""
    if node.kind == "Slice":
        return list(enumerate(map(_of_slice, entries(node.inputs[1]), entries(node.inputs[2]))))
    if node.kind.startswith("StridedSlice"):
        return _strided_cuts(node, len(shape))
    if node.kind == "Unpack":
        axis, span = node.attr("axis") % len(shape), node.tensor.value_index
        return [(each, span if each == axis else _ALL) for each in range(len(shape))]
    setting = node.inputs[0 if node.kind == "Split" else 2]
    split = axes(setting, len(shape)) if len(node.op.outputs) > 1 else []
    return [(at, _of_piece(node, size) if at in split else _ALL) for at, size in enumerate(shape)]


def _of_slice(start: Optional[Size], size: Optional[Size]) -> slice:
    span = _span(start, values.total(start, size), 1)
    return slice(span.start, None, 1) if size == -1 else span


def _strided_cuts(node: Node, rank: int) -> List[Cut]:
    begin, end, strides = (entries(setting) for setting in node.inputs[1:4])
    masks = {name: node.attr(name) for name in STRIDE_MASKS.split()}
    flags = [{name for name in masks if masks[name] >> i & 1} for i in range(len(begin))]
    explicit = sum(not each & {"ellipsis_mask", "new_axis_mask"} for each in flags)
    cuts: List[Cut] = []
    remaining = iter(range(rank))
    for own, span in zip(flags, map(_span, begin, end, strides)):
        if "ellipsis_mask" in own:
            cuts += [(next(remaining), _ALL) for _ in range(rank - explicit)]
        elif "new_axis_mask" in own:
            cuts.append((None, None))
        elif "shrink_axis_mask" in own:
            cuts.append((next(remaining), None if span.start is ... else span.start))
        else:
            start = None if "begin_mask" in own else span.start
            stop = None if "end_mask" in own else span.stop
            cuts.append((next(remaining), slice(start, stop, span.step)))
    return cuts + [(axis, _ALL) for axis in remaining]


def _of_piece(node: Node, whole: Any) -> slice:
    count, given, piece = len(node.op.outputs), node.inputs[1], node.tensor.value_index
    if node.kind == "Split":
        sizes: List[Any] = [whole // count if isinstance(whole, int) else None] * count
    elif given.kind == "Const":  # which may have too many entries for a `value`
        sizes = tensors.constant(given.op).tolist()
    else:
        sizes = [None] if given.value is None else entries(given)
    if not all(isinstance(size, int) for size in [whole, *sizes]):
        return _span(None, None, 1)
    sizes = [whole - sum(sizes) - 1 if size < 0 else size for size in sizes]
    return slice(sum(sizes[:piece]), sum(sizes[: piece + 1]), 1)


def _data(node: Node) -> int:
    return int(node.kind == "Split")


def cut_labels(node: Node, shape: Shape) -> Labels:
    """Label a cut's axes with those that it keeps whole, of a tensor of `shape`."""
    output: List[Hashable] = []
    for axis, span in _cuts(node, shape):
        if axis is None:
            output.append(None)
        elif isinstance(span, slice):
            is_all = span.step == 1 and span.start in (None, 0) and span.stop in (None, shape[axis])
            output.append(axis if is_all else None)
    return tuple(output)


def _cut(node: Node) -> Signature:
    operand = node.inputs[_data(node)]
    return Signature(cut_labels(node, dims(operand)), {_data(node): labels(operand)})


def _cut_value(node: Node) -> np.ndarray:
    whole = values.operand(node, _data(node))
    cuts = _cuts(node, whole.shape)
    for axis, span in cuts:
        numbers = (
            (span.start or 0, span.stop or 0, span.step) if isinstance(span, slice) else [span]
        )
        if axis is not None and not all(isinstance(each, int) for each in numbers):
            raise UnknownAxes
    return values.picked(whole, *(span for _, span in cuts))


def _box(node: Node, shape: Any) -> Optional[Tuple[Tuple[int, int], ...]]:
    """Return the bounds along each axis of the input, if they are static and skip nothing."""
    box, sizes = [], iter(node.static_shape)
    for axis, span in _cuts(node, shape):
        is_run = isinstance(span, slice)
        start, size = (span.start or 0, next(sizes)) if is_run else (span, 1)
        if axis is None:
            next(sizes)
        elif isinstance(start, int) and (not is_run or span.step == 1):
            start = slice(start, None).indices(shape[axis])[0]
            box.append((start, start + size))
        else:
            return None
    return tuple(box)


def _cut_back(node: Node, index: int, form: Form) -> Optional[Form]:
    """The op cuts a box out, or else perhaps some whole rows."""
    shape: Any = node.inputs[index].static_shape
    box = _box(node, shape) if is_static(node, form, index) else None
    if box is not None:
        return placed.block(form, box, shape)
    kept = [label for label in output_labels(node) if label is not None]
    if None in shape or not is_a(node, SLICE, STRIDED_SLICE) or kept != list(range(1, len(shape))):
        return None
    # Slicing a table of row numbers in the same way shows which rows were taken.
    numbers = tf.broadcast_to(tf.reshape(tf.range(shape[0]), [-1] + [1] * len(kept)), shape)
    taken = copy_op(node.op, [numbers, *node.op.inputs[1:]], T=tf.int32)
    return into_rows(form, tf.reshape(taken.outputs[0], [-1, times(shape[1:])])[:, 0], shape)


def _sliced_sizes(node: Node) -> Shape:
    triples = zip(dims(node.inputs[0]), entries(node.inputs[1]), entries(node.inputs[2]))
    return [size if size != -1 else whole if start == 0 else None for whole, start, size in triples]


def _before_slice(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    """The gradient of a concatenation takes all rows, but counts them in another tensor."""
    whole, part = (dims(each)[layout.axis] for each in (node.inputs[0], node))
    is_all = entries(node.inputs[1])[layout.axis] == 0 and likely(whole) == likely(part)
    return layout if is_all and len(layout.stated) == 2 else None


def _before_split(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    if axes(node.inputs[0], len(dims(node))) != [layout.axis]:
        raise UnknownAxes
    return repeated(layout, times=len(node.op.outputs))


def _span_along(node: Node, axis: int) -> Any:
    return dict(_cuts(node, dims(node.inputs[0])))[axis]


def _strides_from_start(node: Node, index: int, axis: int) -> bool:
    span = _span_along(node, axis)
    numbers = [span.start or 0, span.step] if isinstance(span, slice) else [span]
    return all(isinstance(number, int) and number >= 0 for number in numbers)


def _entries_cut(node: Node) -> Optional[int]:
    spans = [span for _, span in _cuts(node, dims(node.inputs[0])) if isinstance(span, slice)]
    starts = [span.start or 0 if span.step == 1 else None for span in spans]
    if not all(isinstance(start, int) and start >= 0 for start in starts):
        return None
    ends = [-min(span.stop, 0) for span in spans if isinstance(span.stop, int)]
    return max(filter(None, starts), default=0) + max(ends, default=0)


_define = family(_cut, keeps_zero=all, value=_cut_value, pull=_cut_back)
SLICE = _define(
    "Slice",
    lambda s, op: (
        op(s.floats(3, 4), [0, 1, 0], [-1, 2, 4]),
        tf.ones(op(tf.shape(s.floats(2, 3)), [0], [2])),
    ),
    shape=_sliced_sizes,
    regroup=_before_slice,
    sizing=(2,),
    from_start=always,
    shortens=lambda node: 0 if set(entries(node.inputs[1])) == {0} else None,
    stands_for=lookups.as_part,
)
STRIDED_SLICE = _define(
    "StridedSlice",
    lambda s, op: (
        s.floats(3, 4)[:, None, 1:],
        s.floats(3, 4)[..., -1],
        s.floats(4)[:, ::-1] * s.weight(3, 4)[::2][1],
        tf.ones(tf.shape(s.floats(2, 3))[::2]),
    ),
    attributes=STRIDE_MASKS,
    sizing=(2,),
    from_start=_strides_from_start,
    shortens=_entries_cut,
)
_define(
    "Split",
    lambda s, op: (op(1, s.floats(4, 3), 2), tf.ones(op(0, tf.shape(s.floats(2, 3, 1)), 2)[0])),
    regroup=_before_split,
)
_define(
    "SplitV",
    lambda s, op: (
        op(s.floats(4, 3), [1, 3], 1, 2),
        tf.ones(op(tf.shape(s.floats(2, 3)), [2, 1], 0, 2)[0]),
    ),
)
UNPACK = _define(
    "Unpack",
    lambda s, op: (op(s.floats(2, 3), 2, 1), tf.ones(op(tf.shape(s.floats(2, 3)), 3)[::2])),
    attributes="axis",
)


def only_adds_axes(node: Node) -> bool:
    """Say whether `node` is a slice like `x[:, tf.newaxis]`."""
    if not is_a(node, STRIDED_SLICE) or node.signature is None:
        return False
    return set(labels(node.inputs[0])) <= set(node.signature.output)


def first_column(node: Node) -> Optional[int]:
    """Return where `node` starts on its input's last axis, if it takes a run of that alone."""
    if not is_a(node, SLICE, STRIDED_SLICE, UNPACK) or node.signature is None:
        return None
    *leading, width = dims(node.inputs[0])
    if not leading or node.signature.output[: len(leading)] != tuple(range(len(leading))):
        return None
    span = _span_along(node, len(leading))
    start = span if not isinstance(span, slice) else span.start or 0 if span.step == 1 else None
    if isinstance(start, int) and start < 0:
        return start + width if isinstance(width, int) else None
    return start if isinstance(start, int) else None


def _padded(node: Node) -> Signature:
    operand = labels(node.inputs[0])
    changed = [at // 2 for at, width in enumerate(entries(node.inputs[1])) if width != 0]
    filling = dict.fromkeys(range(2, len(node.inputs)), ())
    return Signature(without(operand, changed), {0: operand, **filling})


define(
    "MirrorPad MirrorPadGrad Pad PadV2",
    _padded,
    of_floats(4, 3, paddings=[[0, 0], [1, 0], [0, 0]], constant_values=0.5, mode="REFLECT"),
    extents=(1,),
)
