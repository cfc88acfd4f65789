"""Ops that cut or pad some axes and leave the others alone."""

from typing import Any, Callable, Hashable, List, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._forms import placed
from tfsafeops._forms.form import Form
from tfsafeops._forms.scattered import into_rows
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.layout import Layout, repeated
from tfsafeops._graph.node import Node, axes, dims, entries, integers, labels, output_labels
from tfsafeops._graph.shapes import times
from tfsafeops._graph.signature import Labels, Signature, UnknownAxes, without
from tfsafeops._graph.size import Size, likely
from tfsafeops._ops import lookups, values
from tfsafeops._ops.record import always, define, is_a
from tfsafeops._ops.reshapes import is_static, without_axes
from tfsafeops._tf import tf

STRIDE_MASKS = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"
FindBox = Callable[[Node, Any], List[Any]]


def _changing(find: Callable[[Node], List[int]], index: int = 0) -> Callable[[Node], Signature]:
    def signature(node: Node) -> Signature:
        operand = labels(node.inputs[index])
        return Signature(without(operand, find(node)), {index: operand})

    return signature


def _into_box(find_box: FindBox, by_rows: bool = False) -> Callable:
    """Return the `pull` of an op that cuts a box out, or else perhaps some whole rows."""

    def pull(node: Node, index: int, form: Form) -> Optional[Form]:
        shape: Any = node.inputs[index].static_shape
        if is_static(node, form, index):
            try:
                return placed.block(form, tuple(find_box(node, shape)), shape)
            except UnknownAxes:
                pass
        kept = [label for label in output_labels(node) if label is not None]
        if None in shape or not by_rows or kept != list(range(1, len(shape))):
            return None
        # Slicing a table of row numbers in the same way shows which rows were taken.
        numbers = tf.broadcast_to(tf.reshape(tf.range(shape[0]), [-1] + [1] * len(kept)), shape)
        taken = copy_op(node.op, [numbers, *node.op.inputs[1:]], T=tf.int32)
        return into_rows(form, tf.reshape(taken.outputs[0], [-1, times(shape[1:])])[:, 0], shape)

    return pull


def _sliced_axes(node: Node) -> List[int]:
    operand, begin, size = dims(node.inputs[0]), entries(node.inputs[1]), entries(node.inputs[2])
    return [i for i, whole in enumerate(operand) if begin[i] != 0 or size[i] not in (-1, whole)]


def _sliced_sizes(node: Node) -> List[Optional[Size]]:
    triples = zip(dims(node.inputs[0]), entries(node.inputs[1]), entries(node.inputs[2]))
    return [size if size != -1 else whole if start == 0 else None for whole, start, size in triples]


def _before_slice(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    """The gradient of a concatenation takes all rows, but counts them in another tensor."""
    whole, part = (dims(each)[layout.axis] for each in (node.inputs[0], node))
    is_all = entries(node.inputs[1])[layout.axis] == 0 and likely(whole) == likely(part)
    return layout if is_all and len(layout.stated) == 2 else None


def _slice_box(node: Node, shape: Any) -> List[Any]:
    pairs = zip(integers(node.inputs[1]), node.static_shape)
    return [(start, start + size) for start, size in pairs]


def _slice_value(node: Node) -> np.ndarray:
    pairs = zip(*map(integers, node.inputs[1:]))
    return values.operand(node)[
        tuple(slice(at, None if size < 0 else at + size) for at, size in pairs)
    ]


def _steps(node: Node, rank: Optional[int] = None) -> List[Tuple[Optional[int], Any]]:
    """Return what each step of a strided slice does, as (input axis, slice or single index).

    A new axis has no input axis. Unknown bounds are `...`, and an unknown index is None.
    """
    rank = len(dims(node.inputs[0])) if rank is None else rank
    begin, end, strides = (entries(setting) for setting in node.inputs[1:4])
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {name: node.attr(f"{name}_mask") for name in names}
    masks["new_axis"] &= ~masks["ellipsis"]
    explicit = sum(not (masks["new_axis"] | masks["ellipsis"]) >> i & 1 for i in range(len(begin)))
    steps: List[Tuple[Optional[int], Any]] = []
    remaining = iter(range(rank))
    for i in range(len(begin)):
        flags = {name for name, mask in masks.items() if mask >> i & 1}
        if "ellipsis" in flags:
            steps += [(next(remaining), slice(None, None, 1)) for _ in range(rank - explicit)]
        elif "new_axis" in flags:
            steps.append((None, None))
        elif "shrink_axis" in flags:
            steps.append((next(remaining), begin[i]))
        else:
            start, stop, stride = (... if v is None else v for v in (begin[i], end[i], strides[i]))
            bounds = (None if "begin" in flags else start, None if "end" in flags else stop)
            steps.append((next(remaining), slice(*bounds, stride)))
    return steps + [(axis, slice(None, None, 1)) for axis in remaining]


def _strided_slice(node: Node) -> Signature:
    return Signature(strided_labels(node, dims(node.inputs[0])), {0: labels(node.inputs[0])})


def strided_labels(node: Node, operand: Sequence[Optional[Size]]) -> Labels:
    """Label a slice's axes with those that it keeps whole, of a tensor of the sizes `operand`."""
    output: List[Hashable] = []
    for axis, span in _steps(node, len(operand)):
        if axis is None:
            output.append(None)
        elif isinstance(span, slice):
            whole = (
                span.step == 1 and span.start in (None, 0) and span.stop in (None, operand[axis])
            )
            output.append(axis if whole else None)
    return tuple(output)


def _strides_from_start(node: Node, index: int, axis: int) -> bool:
    span = dict(_steps(node))[axis]
    numbers = [span.start or 0, span.step] if isinstance(span, slice) else [span]
    return all(isinstance(number, int) and number >= 0 for number in numbers)


def _entries_cut(node: Node) -> Optional[int]:
    spans = [span for _, span in _steps(node) if isinstance(span, slice)]
    starts = [span.start or 0 for span in spans]
    if any(span.step != 1 for span in spans) or not all(
        isinstance(at, int) and at >= 0 for at in starts
    ):
        return None
    ends = [-min(span.stop, 0) for span in spans if isinstance(span.stop, int)]
    return max(starts, default=0) + max(ends, default=0)


def _strided_box(node: Node, shape: Any) -> List[Any]:
    box = []
    for axis, span in _steps(node):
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


def _strided_value(node: Node) -> np.ndarray:
    items = values.vector(node)
    begin, end, strides = (integers(setting) for setting in node.inputs[1:])
    if len(begin) != 1 or node.attr("new_axis_mask") or node.attr("ellipsis_mask"):
        raise UnknownAxes
    if node.attr("shrink_axis_mask"):
        return values.picked(items, begin, ())
    start = None if node.attr("begin_mask") else begin[0]
    return values.array(items[start : None if node.attr("end_mask") else end[0] : strides[0]])


SLICE = define(
    "Slice",
    _changing(_sliced_axes),
    lambda s, op: (
        op(s.floats(3, 4), [0, 1, 0], [-1, 2, 4]),
        tf.ones(op(tf.shape(s.floats(2, 3)), [0], [2])),
    ),
    shape=_sliced_sizes,
    value=_slice_value,
    regroup=_before_slice,
    sizing=(2,),
    from_start=always,
    shortens=lambda node: 0 if set(entries(node.inputs[1])) == {0} else None,
    keeps_zero=all,
    pull=_into_box(_slice_box, by_rows=True),
    stands_for=lookups.as_part,
)
STRIDED_SLICE = define(
    "StridedSlice",
    _strided_slice,
    lambda s, op: (
        s.floats(3, 4)[:, None, 1:],
        s.floats(3, 4)[..., -1],
        s.floats(4)[:, ::-1] * s.weight(3, 4)[::2][1],
        tf.ones(tf.shape(s.floats(2, 3))[::2]),
    ),
    attributes=STRIDE_MASKS,
    value=_strided_value,
    sizing=(2,),
    from_start=_strides_from_start,
    shortens=_entries_cut,
    keeps_zero=all,
    pull=_into_box(_strided_box, by_rows=True),
)


def _piece_box(find_axis: Callable[[Node], int]) -> FindBox:
    def box(node: Node, shape: Any) -> List[Any]:
        axis, pieces = find_axis(node) % len(shape), node.op.outputs[: node.tensor.value_index + 1]
        if not all(piece.shape.is_fully_defined() for piece in pieces):
            raise UnknownAxes
        sizes = [piece.shape.as_list()[axis] if node.rank == len(shape) else 1 for piece in pieces]
        span = (sum(sizes[:-1]), sum(sizes))
        return [span if other == axis else (0, size) for other, size in enumerate(shape)]

    return box


def _splitting(data: int, axis: int) -> dict:
    def find(node: Node) -> List[int]:
        several = len(node.op.outputs) > 1
        return axes(node.inputs[axis], len(dims(node.inputs[data]))) if several else []

    box = _piece_box(lambda node: integers(node.inputs[axis])[0])
    return {"axes": _changing(find, data), "pull": _into_box(box), "keeps_zero": all}


def _piece_value(node: Node) -> np.ndarray:
    items, sizes, piece = values.vector(node), integers(node.inputs[1]), node.tensor.value_index
    sizes = [len(items) - sum(sizes) - 1 if size < 0 else size for size in sizes]
    return values.array(items[sum(sizes[:piece]) :][: sizes[piece]])


def _equal_piece_value(node: Node) -> np.ndarray:
    pieces = np.split(values.operand(node, 1), len(node.op.outputs), integers(node.inputs[0])[0])
    return pieces[node.tensor.value_index]


def _before_split(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    if axes(node.inputs[0], len(dims(node))) != [layout.axis]:
        raise UnknownAxes
    return repeated(layout, times=len(node.op.outputs))


define(
    "Split",
    example=lambda s, op: (
        op(1, s.floats(4, 3), 2),
        tf.ones(op(0, tf.shape(s.floats(2, 3, 1)), 2)[0]),
    ),
    value=_equal_piece_value,
    regroup=_before_split,
    **_splitting(data=1, axis=0),
)
define(
    "SplitV",
    example=lambda s, op: (
        op(s.floats(4, 3), [1, 3], 1, 2),
        tf.ones(op(tf.shape(s.floats(2, 3)), [2, 1], 0, 2)[0]),
    ),
    value=_piece_value,
    **_splitting(data=0, axis=2),
)
UNPACK = define(
    "Unpack",
    lambda node: without_axes(node, [node.attr("axis")]),
    lambda s, op: (op(s.floats(2, 3), 2, 1), tf.ones(op(tf.shape(s.floats(2, 3)), 3)[::2])),
    attributes="axis",
    keeps_zero=all,
    value=lambda node: values.picked(values.vector(node), [node.tensor.value_index], ()),
    pull=_into_box(_piece_box(lambda node: node.attr("axis"))),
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
    if is_a(node, UNPACK):
        return node.tensor.value_index
    span = entries(node.inputs[1])[-1] if is_a(node, SLICE) else dict(_steps(node))[len(leading)]
    start = span if not isinstance(span, slice) else span.start or 0 if span.step == 1 else None
    if isinstance(start, int) and start < 0:
        return start + width if isinstance(width, int) else None
    return start if isinstance(start, int) else None


def padded(node: Node) -> Signature:
    operand = labels(node.inputs[0])
    changed = [at // 2 for at, width in enumerate(entries(node.inputs[1])) if width != 0]
    filling = dict.fromkeys(range(2, len(node.inputs)), ())
    return Signature(without(operand, changed), {0: operand, **filling})


_MARGINS = [[0, 0], [1, 0], [0, 0]]
define("Pad", padded, lambda s, op: op(s.floats(2, 3), _MARGINS), extents=(1,))
define("PadV2", padded, lambda s, op: op(s.floats(2, 3), _MARGINS, 0.5), extents=(1,))
define(
    "MirrorPad",
    padded,
    lambda s, op: op(s.floats(2, 3), _MARGINS, "REFLECT"),
    attributes="mode",
    extents=(1,),
)
