"""One op of a scalar loss, applied as if each example were a batch of its own."""

import enum
import functools
from typing import Any, Dict, List, NamedTuple, Optional

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.node import Node, axes, output_labels
from tfsafeops._graph.shapes import row_sums, sizes_of
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._ops.elementwise import ADD_N
from tfsafeops._ops.record import Trait, first, has, is_a, record_of
from tfsafeops._ops.reshapes import EXPAND_DIMS, PACK, SQUEEZE
from tfsafeops._ops.slices import STRIDED_SLICE, UNPACK
from tfsafeops._ops.sources import is_zero
from tfsafeops._tf import tf
from tfsafeops.errors import ExamplesMixError, UnsupportedGraphError

BY_HAND = "Pass the losses before they are reduced, with the examples on axis 0."
SIZE_OF_ONE = "size_of_one_example"
ENTRY_BY_ENTRY = Trait.ELEMENTWISE | Trait.IDENTITY | Trait.SELECTS


class Dependence(enum.IntEnum):
    """How a tensor of the original loss depends on the batch."""

    SHARED = enum.auto()  # it is the same for each example, as weights and sizes are
    ROWS = enum.auto()  # the original has a part for each example
    SCALED = enum.auto()  # and a statistic multiplies it, as it might have after the sum
    STATISTIC = enum.auto()  # the original is reduced across the examples


class ExampleValues(NamedTuple):
    """Unless it is shared, `tensor` has the examples on one more axis, in front."""

    tensor: tf.Tensor
    dependence: Dependence
    chosen: Optional[tf.Tensor] = None  # along its next axis, the entries that a mask has left
    owners: Optional[tf.Tensor] = None  # with these, `tensor` is the original's list of items


def refusal(finding: GraphFinding) -> ExamplesMixError:
    error: Any = ExamplesMixError(
        "per_example_losses needs a loss that joins the examples only in its last reductions, and "
        f"that is not proved: {finding} If the examples are not on axis 0 of the inputs, pass "
        "examples and axis."
    )
    error.finding = finding  # which a private call words in its own way
    return error


def rebuilt(node: Node, parts: List[ExampleValues], count: Any) -> ExampleValues:
    """Apply the op of `node` to each of `count` examples' own operands."""
    kinds = {part.dependence for part in parts}
    if any(part.owners is not None for part in parts):
        return ExampleValues(_pooled(count, node, parts[0]), Dependence.STATISTIC)
    if has(node, Trait.READS_SHAPE) and len(parts) == 1 and kinds != {Dependence.SHARED}:
        if parts[0].chosen is not None:
            raise no_rule(node)
        own = sizes_of(parts[0].tensor, [0, *_shape(parts[0])])[1:]
        sizes = tf.convert_to_tensor(own, tf.int32, name=SIZE_OF_ONE)
        sizes = sizes if node.rank else tf.reduce_prod(sizes, 0)
        return ExampleValues(tf.cast(sizes, node.tensor.dtype), Dependence.SHARED)
    if kinds == {Dependence.SHARED}:
        return ExampleValues(_copy(node, [part.tensor for part in parts]), Dependence.SHARED)
    dependence = _dependence_of(node, parts)
    if has(node, Trait.REDUCES):
        return ExampleValues(_reduced(count, node, parts), Dependence.STATISTIC)
    chosen = next((part.chosen for part in parts if part.chosen is not None), None)
    return ExampleValues(_combined(count, node, parts), dependence, chosen)


def _pooled(count: Any, node: Node, items: ExampleValues) -> tf.Tensor:
    """Reduce each example's items."""

    def total(terms: tf.Tensor) -> tf.Tensor:
        return tf.unsorted_segment_sum(row_sums(terms), items.owners, count)

    record = record_of(node)
    if node.rank != 0 or not record.of_sums:
        raise no_rule(node)
    return record.of_sums(items.tensor, total)


def _reduced(count: Any, node: Node, parts: List[ExampleValues]) -> tf.Tensor:
    stack, record = stacked(count, parts[0]), record_of(node)
    rank = len(_shape(parts[0]))
    if parts[0].chosen is not None:
        if node.rank or not record.of_sums:
            raise no_rule(node)
        flags, zero = parts[0].chosen[(..., *[None] * (rank - 1))], tf.zeros([], stack.dtype)
        return record.of_sums(stack, lambda terms: row_sums(tf.where_v2(flags, terms, zero)))
    if len(parts) == 1 and record.of_sums:  # it has no axes to choose
        return record.of_sums(stack, row_sums)
    shifted = [axis + 1 for axis in axes(node.inputs[1], rank)]
    return _copy(node, [stack, tf.constant(shifted, node.inputs[1].tensor.dtype)])


def _combined(count: Any, node: Node, parts: List[ExampleValues]) -> tf.Tensor:
    if is_a(node, PACK):
        axis = node.attr("axis")
        return tf.stack([stacked(count, part) for part in parts], axis + (axis >= 0))
    if is_reshape(node) and parts[0].dependence is Dependence.STATISTIC:
        return tf.reshape(parts[0].tensor, [count, *node.static_shape])
    if is_a(node, EXPAND_DIMS, SQUEEZE) and node.label_of(0) == 0:
        sizes: Dict[Any, Any] = dict(enumerate(sizes_of(parts[0].tensor)[1:]))
        return tf.reshape(
            parts[0].tensor, [count, *(sizes.get(at, 1) for at in output_labels(node))]
        )
    if has(node, Trait.FILLS) and len(parts) == 1:
        return _copy(node, [parts[0].tensor])
    if not has(node, ENTRY_BY_ENTRY) or len(node.op.inputs) != len(parts):
        raise no_rule(node)
    rank = max(len(_shape(part)) for part in parts)
    operands = [
        part.tensor
        if part.dependence is Dependence.SHARED or len(_shape(part)) == rank
        else part.tensor[(slice(None), *[None] * (rank - len(_shape(part))))]
        for part in parts
    ]
    if is_a(node, ADD_N):
        return functools.reduce(tf.add, operands)
    if not has(node, Trait.SELECTS):
        return _copy(node, operands)
    if not has(node, Trait.ELEMENTWISE) and len(_shape(parts[0])) not in (0, rank):
        raise no_rule(node)
    return tf.where_v2(*operands)


def stacked(count: Any, part: ExampleValues) -> tf.Tensor:
    if part.dependence is not Dependence.SHARED:
        return part.tensor
    return tf.broadcast_to(part.tensor, [count, *sizes_of(part.tensor, _shape(part))])


def _dependence_of(node: Node, parts: List[ExampleValues]) -> Dependence:
    """Refuse a statistic that reaches the examples, unless it only scales their sum."""
    kinds = [part.dependence for part in parts]
    has_rows = Dependence.ROWS in kinds or Dependence.SCALED in kinds
    tainted = [at for at, dependence in enumerate(kinds) if dependence > Dependence.ROWS]
    if not (has_rows and tainted):
        return max(kinds)
    assert node.signature is not None
    keeps_zero, indices = record_of(node).lengths.keeps_zero, list(node.signature.inputs)
    is_number = kinds[tainted[0]] is Dependence.SCALED or not node.inputs[tainted[0]].rank
    is_factor = keeps_zero and keeps_zero([at in tainted for at in indices])
    is_divisor = keeps_zero is first and [kinds[at] for at in tainted] == [Dependence.STATISTIC]
    is_linear = has(node, Trait.LINEAR) and (is_factor or is_divisor)
    if has(node, Trait.SELECTS) and tainted[0]:
        is_linear = is_zero(node.inputs[3 - tainted[0]])
    if len(tainted) == 1 and is_number and is_linear:
        return Dependence.SCALED
    raise refusal(findings.mixing("{} hands a statistic of the whole batch to each example", node))


def _shape(part: ExampleValues) -> List[Optional[int]]:
    """Return the static shape for one example."""
    if part.tensor.shape.ndims is None:
        raise UnknownAxes
    return part.tensor.shape.as_list()[part.dependence is not Dependence.SHARED :]


def is_reshape(node: Node) -> bool:
    shapes = [each.tensor.shape for each in (node, *node.inputs[:1])]
    only_moves = has(node, Trait.KEEPS_ORDER) and not has(node, ENTRY_BY_ENTRY)
    sizes = [shape.num_elements() for shape in shapes]
    takes_the_only = is_a(node, STRIDED_SLICE, UNPACK) and sizes[0] == 1
    return (only_moves or takes_the_only) and sizes[0] is not None and sizes[0] == sizes[1]


def _copy(node: Node, inputs: List[tf.Tensor]) -> tf.Tensor:
    return copy_op(node.op, inputs).outputs[node.tensor.value_index]


def no_rule(node: Node) -> UnsupportedGraphError:
    why = "works on the batch as a whole" if node.dims is not None else "needs a static rank"
    return UnsupportedGraphError(
        f"per_example_losses has no rule for {node}, which {why}. {BY_HAND}"
    )
