"""Rules for the ops at which a shared tensor meets the examples."""

from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence

from tfsafeops._backprop.fused import FUSED_OPS, WeightFactors
from tfsafeops._per_example.forms import placed
from tfsafeops._per_example.forms.factored import Heads, Outer, Rows
from tfsafeops._per_example.forms.filters import Filter, Window
from tfsafeops._per_example.forms.form import Dense, Form
from tfsafeops._per_example.forms.shapes import static_shape, times, transposed, widened
from tfsafeops._per_example.forms.sums import merge
from tfsafeops._per_example.proof import arithmetic
from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.movement import gather_axis
from tfsafeops._per_example.proof.shards import SHARDED_GATHER
from tfsafeops._per_example.rules import broadcasts
from tfsafeops._per_example.rules.broadcasts import input_labels, output_labels, sizes_for, value_of
from tfsafeops._per_example.rules.examples import Examples, Unfolding
from tfsafeops._tf import tf


class Meeting(NamedTuple):
    """`node`'s input at `position` is shared, and its cotangent unfolds into the examples'."""

    node: Node
    position: int
    cotangent: tf.Tensor
    unfolding: Unfolding
    examples: Examples

    @property
    def operand(self) -> Node:
        return self.node.inputs[self.position]


def _summed(meeting: Meeting, gradient: tf.Tensor) -> Form:
    node, index, _, unfolding, examples = meeting
    labels, own = output_labels(node), input_labels(node, index)
    absent = [axis for axis, label in enumerate(labels) if label not in own]
    stack = examples.summed(gradient, unfolding, absent)
    kept = [label for label in labels if label in own]
    return Dense(broadcasts.unbroadcast(node, index, kept)(stack))


def _elementwise(meeting: Meeting) -> Form:
    return _summed(meeting, broadcasts.unsummed_gradient(*meeting[:3]))


def _batch_norm(meeting: Meeting) -> Form:
    node, gradient = meeting.node, widened(meeting.cotangent)
    if meeting.position == 1:
        channel = input_labels(node, 1)
        shape = [-1 if label in channel else 1 for label in output_labels(node)]
        mean, variance = (tf.reshape(each.tensor, shape) for each in node.inputs[3:5])
        centred = widened(value_of(node.inputs[0])) - mean
        gradient *= centred * tf.rsqrt(variance + node.attr("epsilon"))
    return _summed(meeting, gradient)


def _tile(meeting: Meeting) -> Form:
    axis, rank = meeting.unfolding.axis, meeting.cotangent.shape.ndims
    others = [[other] for other in range(rank) if other != axis]
    stack = meeting.examples.stacked(widened(meeting.cotangent), meeting.unfolding, others)
    order = [0, *range(2, 2 + axis), 1, *range(2 + axis, 1 + rank)]
    return Dense(broadcasts.untile(meeting.operand, transposed(stack, order)))


def _arranged(form: Form, operand: Node, axes: Sequence[int]) -> Form:
    """Turn a form that runs through `operand`'s `axes` in that order into one of `operand`."""
    sizes = sizes_for(operand)
    shape = [sizes[axis] for axis in axes]
    order = [list(axes).index(axis) for axis in range(len(axes))]
    if None in static_shape(sizes) or None in form.shape:
        stack = form.dense()
        stack = tf.reshape(stack, [tf.shape(stack)[0], *shape])
        return Dense(transposed(stack, [0, *(1 + axis for axis in order)]))
    return placed.transpose(placed.reshape(form, shape), order)


def _product(meeting: Meeting) -> Form:
    node, index, cotangent, unfolding, examples = meeting
    own, output = input_labels(node, index), output_labels(node)
    other, labels = widened(value_of(node.inputs[1 - index])), list(input_labels(node, 1 - index))
    labels = [("one", axis) if label is None else label for axis, label in enumerate(labels)]
    alone = [axis for axis, label in enumerate(labels) if label not in (*own, *output)]
    if alone:
        other = tf.reduce_sum(other, alone)
        labels = [label for label in labels if label in (*own, *output)]
    cotangent = widened(cotangent)
    lacking = [axis for axis, label in enumerate(output) if label not in (*own, *labels)]
    if lacking:
        cotangent = tf.reduce_sum(cotangent, lacking)
    example = output[unfolding.axis]
    output = tuple(label for axis, label in enumerate(output) if axis not in lacking)

    heads = [label for label in own if label in labels and label in output]
    rows = [label for label in own if label in labels and label not in output]
    columns = [label for label in own if label not in labels and label in output]
    folded = [label for label in output if label not in own]

    def factor(tensor: tf.Tensor, axes: Sequence[Hashable], side: List[Hashable]) -> tf.Tensor:
        groups = [
            [axes.index(label) for label in group] for group in [heads] * bool(heads) + [side]
        ]
        return examples.stacked(
            tensor,
            unfolding._replace(axis=axes.index(example)),
            groups,
            [axes.index(label) for label in folded],
        )

    parts = factor(other, labels, rows), factor(cotangent, output, columns)
    covered = [own.index(label) for label in heads + rows + columns]
    ones = [axis for axis in range(len(own)) if axis not in covered]
    return _arranged((Heads if heads else Outer)(*parts), meeting.operand, covered + ones)


def _gather(meeting: Meeting) -> Form:
    node, _, cotangent, unfolding, examples = meeting
    table, indices = meeting.operand, value_of(node.inputs[1])
    sizes, picks = sizes_for(table), indices.shape.ndims
    if node.kind == "Gather":
        indexed = [gather_axis(node)]
    else:
        indexed, picks = list(range(indices.shape.as_list()[-1])), picks - 1
        strides = [times(sizes[axis + 1 : len(indexed)]) for axis in indexed]
        indices = tf.reduce_sum(indices * tf.cast(strides, indices.dtype), -1)
    start = indexed[0]
    carried = [*range(start), *range(start + picks, cotangent.shape.ndims)]
    rows = Rows.within(
        examples.stacked(indices, unfolding._replace(axis=unfolding.axis - start), []),
        examples.stacked(widened(cotangent), unfolding, [carried]),
        times(sizes[axis] for axis in indexed),
    )
    return _arranged(rows, table, indexed + [a for a in range(len(sizes)) if a not in indexed])


def _sharded_gather(meeting: Meeting) -> Form:
    node, position, cotangent, unfolding, examples = meeting
    rows, shards = (operand.tensor for operand in node.inputs[-2:])
    ids = tf.where(tf.equal(shards, position), rows, -tf.ones_like(rows))
    axes = range(cotangent.shape.ndims)
    form = Rows.within(
        examples.stacked(ids, unfolding, []),
        examples.stacked(widened(cotangent), unfolding, [axes[1:]]),
        sizes_for(meeting.operand)[0],
    )
    return _arranged(form, meeting.operand, axes)


def _convolution(meeting: Meeting) -> Form:
    node, rank = meeting.node, meeting.cotangent.shape.ndims
    first = node.attr("data_format").startswith("NC")
    order = [0, *range(2, rank), 1] if first else list(range(rank))
    if node.kind in arithmetic.TRANSPOSED_CONVOLUTIONS:
        images, cotangents = meeting.cotangent, value_of(node.inputs[2])
    else:
        images, cotangents = value_of(node.inputs[0]), meeting.cotangent
    padding = node.attr("padding")
    if padding == "EXPLICIT":
        margins = node.attr("explicit_paddings")
        images, padding = tf.pad(images, list(zip(margins[::2], margins[1::2]))), "VALID"
    strides, dilations = (
        tuple(node.attr(name)[axis] for axis in order) for name in ("strides", "dilations")
    )
    shape: Any = meeting.operand.static_shape
    groups = [[axis] for axis in order[1:]]
    images, cotangents = (
        meeting.examples.stacked(widened(part), meeting.unfolding, groups)
        for part in (images, cotangents)
    )
    window = Window(shape, strides, dilations, padding, node.kind.startswith("Depthwise"))
    return Filter(images, cotangents, window)


def of_fused_op(
    weight: Node, factors: List[WeightFactors], unfolding: Unfolding, examples: Examples
) -> Form:
    """Return the form of a weight from what its op's hand-written gradient says of it."""
    unfolding, shape = unfolding._replace(axis=1), sizes_for(weight)
    blocks = []
    for left, right, column in factors:
        if left is None:
            form: Form = Dense(examples.summed(widened(right), unfolding, [0]))
        else:
            form = Outer(*(examples.stacked(widened(t), unfolding, [[2]]) for t in (left, right)))
        box = (*((0, size) for size in shape[:-1]), (column, column + right.shape.as_list()[-1]))
        blocks.append(placed.block(form, box, shape))
    return merge(blocks)


def of_own_entries(
    node: Node, cotangent: tf.Tensor, unfolding: Unfolding, examples: Examples
) -> Form:
    """Return the form of a tensor of which each example reads only its own entries."""
    sizes, axis = sizes_for(node), unfolding.axis
    others = [other for other in range(len(sizes)) if other != axis]
    ids = examples.stacked(tf.range(sizes[axis]), unfolding._replace(axis=0), [])
    values = examples.stacked(widened(cotangent), unfolding, [others])
    rows = Rows(tf.cast(ids, tf.int64), values, sizes[axis])
    return _arranged(rows, node, [axis, *others])


RULES: Dict[str, Callable[[Meeting], Form]] = {
    **dict.fromkeys(arithmetic.ELEMENTWISE | broadcasts.PASS_THROUGH, _elementwise),
    **dict.fromkeys(arithmetic.CONVOLUTIONS | arithmetic.TRANSPOSED_CONVOLUTIONS, _convolution),
    **dict.fromkeys(("MatMul", "Einsum"), _product),
    **dict.fromkeys(("Gather", "GatherNd"), _gather),
    SHARDED_GATHER: _sharded_gather,
    "FusedBatchNorm": _batch_norm,
    "Tile": _tile,
}


def obstacle(node: Node, index: int) -> Optional[str]:
    """Say why no rule gives the per-example gradients of `node`'s shared input, if none does."""
    if node.override in FUSED_OPS:
        return None
    is_value = node.signature is not None and index in node.signature.inputs
    if is_value and node.override is None and node.kind in RULES and _fits(node, index):
        return None
    return f"no rule splits the gradient of input {index} of {node} by example"


def _fits(node: Node, index: int) -> bool:
    operand, rule = node.inputs[index], RULES[node.kind]
    if node.dims is None or node.tensor.dtype.is_complex:
        return False
    if rule is _product:
        if len(node.inputs) != 2 or node.inputs[1 - index].dims is None:
            return False
        elsewhere = (*input_labels(node, 1 - index), *output_labels(node), None)
        return all(label in elsewhere for label in input_labels(node, index))
    if rule is _gather:
        return not node.attr("batch_dims", 0)
    if rule is _convolution:
        if index != 1 or None in operand.static_shape:
            return False
        read = node if node.kind in arithmetic.TRANSPOSED_CONVOLUTIONS else node.inputs[0]
        channel = 1 if node.attr("data_format").startswith("NC") else -1
        grouped = read.dims is None or read.static_shape[channel] not in (
            None,
            operand.static_shape[-2],
        )
        return not grouped and (operand.rank == 4 or set(node.attr("dilations")) == {1})
    return True
