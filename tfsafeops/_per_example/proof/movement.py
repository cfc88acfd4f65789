"""Signatures of the ops that move values: rearranging, selecting, making and control flow."""

from typing import Any, Callable, Dict, Hashable, List, Optional, Tuple

from tfsafeops._per_example.proof.graph import CAPTURE, JOIN, Node
from tfsafeops._per_example.proof.shards import SHARDED_GATHER
from tfsafeops._per_example.proof.signature import (
    FIRST_AXIS_KEPT,
    LEADING,
    Labels,
    Signature,
    UnknownAxes,
    aligned,
    axes,
    dims,
    entries,
    integers,
    kinds,
    labels,
    output_rank,
    unchanged,
)

IDENTITIES = frozenset(
    {CAPTURE, "Identity", "Enter", "Switch", "NextIteration", "StopGradient", "PreventGradient"}
    | {"EnsureShape", "Print", "GuaranteeConst", "DeepCopy", "LoopCond"}
)
JOINS = frozenset({JOIN, "Merge", "Exit"})
SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank", "VariableShape"})
RANDOM = kinds(
    """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniform
    StatelessRandomUniformV2 StatelessRandomNormal StatelessRandomNormalV2
    StatelessTruncatedNormal StatelessTruncatedNormalV2"""
)
_STACKED: Labels = (None, *LEADING)


def _without(output: Labels, changed: List[int]) -> Labels:
    return tuple(None if axis in changed else label for axis, label in enumerate(output))


def _changing(find: Callable[[Node], List[int]], index: int = 0) -> Callable[[Node], Signature]:
    """For ops that change some axes of one input and leave the others alone."""

    def signature(node: Node) -> Signature:
        operand = labels(node.inputs[index])
        return Signature(_without(operand, find(node)), {index: operand})

    return signature


def _sliced_axes(node: Node) -> List[int]:
    operand, begin, size = dims(node.inputs[0]), entries(node.inputs[1]), entries(node.inputs[2])
    return [i for i, whole in enumerate(operand) if begin[i] != 0 or size[i] not in (-1, whole)]


def _padded_axes(node: Node) -> List[int]:
    return [position // 2 for position, width in enumerate(entries(node.inputs[1])) if width != 0]


def _pad(node: Node) -> Signature:
    signature = _changing(_padded_axes)(node)
    return (
        signature._replace(inputs={**signature.inputs, 2: ()})
        if node.kind == "PadV2"
        else signature
    )


def strided_slice_axes(node: Node) -> List[Tuple[Optional[int], Any]]:
    """Return what each step of a strided slice does, as (input axis, slice or single index).

    A new axis has no input axis. Unknown bounds are `...`, and an unknown index is None.
    """
    operand = dims(node.inputs[0])
    begin, end, strides = (entries(setting) for setting in node.inputs[1:])
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {name: node.attr(f"{name}_mask") for name in names}
    masks["new_axis"] &= ~masks["ellipsis"]
    explicit = sum(not (masks["new_axis"] | masks["ellipsis"]) >> i & 1 for i in range(len(begin)))
    steps: List[Tuple[Optional[int], Any]] = []
    remaining = iter(range(len(operand)))
    for i in range(len(begin)):
        flags = {name for name, mask in masks.items() if mask >> i & 1}
        if "ellipsis" in flags:
            steps += [
                (next(remaining), slice(None, None, 1)) for _ in range(len(operand) - explicit)
            ]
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
    operand = dims(node.inputs[0])
    output: List[Hashable] = []
    for axis, span in strided_slice_axes(node):
        if axis is None:
            output.append(None)
        elif isinstance(span, slice):
            whole = (
                span.step == 1 and span.start in (None, 0) and span.stop in (None, operand[axis])
            )
            output.append(axis if whole else None)
    return Signature(tuple(output), {0: labels(node.inputs[0])})


def _transpose(node: Node) -> Signature:
    order = integers(node.inputs[1])
    return Signature(tuple(axis % len(order) for axis in order), {0: tuple(range(len(order)))})


def _with_new_axis(node: Node, axis: int, indices: range) -> Signature:
    operand = labels(node.inputs[0])
    axis %= len(operand) + 1
    return Signature((*operand[:axis], None, *operand[axis:]), dict.fromkeys(indices, operand))


def _without_axes(node: Node, removed: List[int]) -> Signature:
    operand = labels(node.inputs[0])
    removed = [axis % len(operand) for axis in removed]
    return Signature(tuple(axis for axis in operand if axis not in removed), {0: operand})


def _squeeze(node: Node) -> Signature:
    removed = node.attr("squeeze_dims")
    if node.inputs[0].dims is None and removed and min(removed) >= -1 and 0 not in removed:
        return FIRST_AXIS_KEPT
    if not removed:
        removed = [axis for axis, size in enumerate(dims(node.inputs[0])) if size == 1]
        node.assumed_rank = node.tensor.shape.ndims is None
    return _without_axes(node, removed)


def _concat(node: Node) -> Signature:
    parts = node.inputs[:-1]
    operand = labels(next((part for part in parts if part.dims is not None), parts[0]))
    output = _without(operand, axes(node.inputs[-1], len(operand))) if len(parts) > 1 else operand
    return Signature(output, dict.fromkeys(range(len(parts)), operand))


def _split(data: int, axis: int) -> Callable[[Node], Signature]:
    def find(node: Node) -> List[int]:
        several = len(node.op.outputs) > 1
        return axes(node.inputs[axis], len(dims(node.inputs[data]))) if several else []

    return _changing(find, data)


def _tile(node: Node) -> Signature:
    multiples, operand = entries(node.inputs[1]), node.inputs[0].dims
    every = tuple(range(len(multiples)))
    single = [axis for axis, size in enumerate(operand or ()) if size == 1]
    repeated = [axis for axis, count in enumerate(multiples) if count != 1 and axis not in single]
    return Signature(_without(every, repeated), {0: _without(every, single)})


def _shaped_by(setting: int, value: Optional[int] = None) -> Callable[[Node], Signature]:
    """For ops that make a tensor of a given shape, perhaps from a value to broadcast."""

    def signature(node: Node) -> Signature:
        output = tuple(range(_length(node, setting)))
        if value is None:
            return Signature(output, {})
        return Signature(output, {value: aligned(dims(node.inputs[value]), output)})

    return signature


def _length(node: Node, setting: int) -> int:
    shape = node.inputs[setting]
    return output_rank(node) if shape.value is None else shape.value.size


def gather_axis(node: Node) -> int:
    """Return the axis of the table that a gather indexes."""
    if node.op.type == "GatherV2":
        return axes(node.inputs[2], len(dims(node.inputs[0])))[0]
    return node.attr("batch_dims", 0)


def _gather(node: Node) -> Signature:
    table, axis, batched = labels(node.inputs[0]), gather_axis(node), node.attr("batch_dims", 0)
    rank = len(dims(node.inputs[1]))
    batched += rank if batched < 0 else 0
    picks = tuple(("pick", position) for position in range(batched, rank))
    output = table[:axis] + picks + table[axis + 1 :]
    return Signature(output, {0: table, 1: table[:batched] + picks})


def _sharded_gather(node: Node) -> Signature:
    shard, count = labels(node.inputs[0]), len(node.inputs) - 2
    inputs: Dict[int, Optional[Labels]] = dict.fromkeys(range(count), shard)
    return Signature(("id", *shard[1:]), {**inputs, count: ("id",), count + 1: ("id",)})


def _gather_nd(node: Node) -> Signature:
    *leading, depth = dims(node.inputs[1])
    if not isinstance(depth, int):
        raise UnknownAxes
    table, picks = labels(node.inputs[0]), tuple(("pick", i) for i in range(len(leading)))
    return Signature(picks + table[depth:], {0: table, 1: (*picks, None)})


def _reverse_sequence(node: Node) -> Signature:
    output = labels(node.inputs[0])
    batch, time = (output[node.attr(name)] for name in ("batch_dim", "seq_dim"))
    return Signature(output, {0: output, 1: (batch,)}, frozenset({time}))


def _join(node: Node) -> Signature:
    if node.kind == "Merge" and node.tensor.value_index:
        raise UnknownAxes
    return unchanged(*range(len(node.inputs) - node.choosers))


def _array(output: Labels, inputs: Dict[int, Optional[Labels]]) -> Callable[[Node], Signature]:
    """For ops on a TensorArray or a tensor list, which counts as having its elements' axes."""
    return lambda node: Signature(output, inputs, any_rank=True)


def _like(node: Node) -> Signature:
    return Signature(LEADING, {}, ignored=frozenset(range(len(node.inputs))), any_rank=True)


SIGNATURES: Dict[str, Callable[[Node], Signature]] = {
    **dict.fromkeys(IDENTITIES | {"PlaceholderWithDefault"}, lambda node: unchanged(0)),
    **dict.fromkeys(JOINS, _join),
    **dict.fromkeys(SHAPE_READERS | {"ZerosLike", "OnesLike"}, _like),
    **dict.fromkeys(("TensorArraySizeV3", "TensorListLength", "TensorListElementShape"), _like),
    **dict.fromkeys(RANDOM, _shaped_by(0)),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(
        ("SpaceToBatchND", "BatchToSpaceND"),
        lambda node: Signature((None,), {0: None}, any_rank=True),
    ),
    **dict.fromkeys(
        ("Range", "TensorArrayV3", "TensorListReserve", "EmptyTensorList"),
        lambda node: unchanged(),
    ),
    SHARDED_GATHER: _sharded_gather,
    "BroadcastTo": _shaped_by(1, value=0),
    "ConcatV2": _concat,
    "ExpandDims": lambda node: _with_new_axis(node, integers(node.inputs[1])[0], range(1)),
    "Fill": _shaped_by(0, value=1),
    "Gather": _gather,
    "GatherNd": _gather_nd,
    "LookupTableFindV2": lambda node: Signature(LEADING, {0: (), 1: LEADING, 2: ()}, any_rank=True),
    "Pack": lambda node: _with_new_axis(node, node.attr("axis"), range(len(node.inputs))),
    "Reshape": lambda node: Signature((None,) * _length(node, 1), {0: None}),
    "ReverseSequence": _reverse_sequence,
    "Slice": _changing(_sliced_axes),
    "Split": _split(data=1, axis=0),
    "SplitV": _split(data=0, axis=2),
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "TensorArrayGatherV3": _array(_STACKED, {2: LEADING}),
    "TensorArrayReadV3": _array(LEADING, {2: LEADING}),
    "TensorArrayScatterV3": _array(LEADING, {2: _STACKED, 3: LEADING}),
    "TensorArrayWriteV3": _array(LEADING, {2: LEADING, 3: LEADING}),
    "TensorListFromTensor": _array(LEADING, {0: _STACKED}),
    "TensorListGather": _array(_STACKED, {0: LEADING}),
    "TensorListGetItem": _array(LEADING, {0: LEADING}),
    "TensorListScatterIntoExistingList": _array(LEADING, {0: LEADING, 1: _STACKED}),
    "TensorListSetItem": _array(LEADING, {0: LEADING, 2: LEADING}),
    "TensorListStack": _array(_STACKED, {0: LEADING}),
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": lambda node: _without_axes(node, [node.attr("axis")]),
}
