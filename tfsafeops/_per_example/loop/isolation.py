"""Keeping one example's NaN out of the other examples' rows.

The loop differentiates the whole batch with zeros for the other examples, and zero times NaN is
NaN. That stays in its own example's entries until an op sums over the examples for a shared input.
So the gradient of each such op is shown only the entries of the example at hand.
"""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from tfsafeops._analysis.separation import Separation
from tfsafeops._backprop.fused import FUSED_OPS, WeightFactors
from tfsafeops._backprop.gradients import gradients
from tfsafeops._forms.form import total
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Body, Node, dims
from tfsafeops._graph.size import Size, as_fraction
from tfsafeops._ops.channels import BATCH_NORM
from tfsafeops._ops.record import Trait, has, is_a, type_has
from tfsafeops._ops.row_loop import ROW_LOOP
from tfsafeops._tf import calls, op_gradients, tensors, tf, xla
from tfsafeops._tf.gradient_hooks import ShownOp, replaced_gradients


class _ExampleAxis(NamedTuple):
    layout: Layout
    rank: int
    size: Optional[Size] = None  # if it is the same wherever the loss exists


ExampleAxes = List[Optional[_ExampleAxis]]


class _SharedUse(NamedTuple):
    inputs: ExampleAxes
    outputs: ExampleAxes
    override: Optional[str]


class Isolation:
    """How to differentiate for one example at a time. It may be used only if it `is_complete`."""

    def __init__(self, proof: Separation, xs: Sequence[tf.Tensor]) -> None:
        self._proof = proof
        self._meetings: Dict[tf.Operation, _SharedUse] = {}
        graph = proof.graph
        shared = graph.descendants(
            [node for x in xs for node in graph.standing_for(x) if not self._has_examples(node)],
            lambda node, index: self._carries(node, index) and not self._has_examples(node),
        )
        targets = [node for x in xs for node in graph.standing_for(x) if self._has_examples(node)]
        self.is_complete = (
            proof.is_confirmed
            and not any(map(self._has_items, targets))
            and all(
                self._add(node)
                for node in graph.nodes
                if self._has_examples(node)
                and any(
                    each in shared and self._carries(node, i) for i, each in enumerate(node.inputs)
                )
            )
        )

    def gradients(self, ys: tf.Tensor, xs: List[tf.Tensor], cotangent: tf.Tensor) -> List[Any]:
        """Differentiate from `cotangent`, which is 1 for one example and 0 for the others."""
        own = _OneExample(cotangent)
        replacements = {
            op: functools.partial(_gradients, own, meeting, op_gradients.gradient_function(op))
            for op, meeting in self._meetings.items()
        }
        with replaced_gradients(replacements):
            found = gradients(ys, xs, cotangent)
        return [
            each
            if each is None or place is None
            else own.kept(tf.convert_to_tensor(each), place, 0)
            for each, place in zip(found, map(self._place_of, xs))
        ]

    def _has_examples(self, node: Node) -> bool:
        return isinstance(self._proof.states.get(node), Layout)

    def _has_items(self, node: Node) -> bool:
        state = self._proof.states[node]
        return (
            isinstance(state, Layout) and state.items is not None and node.tensor.dtype.is_floating
        )

    def _carries(self, node: Node, index: int) -> bool:
        return op_gradients.can_carry(node.tensor) and not node.chooses(index)

    def _place_of(self, tensor: tf.Tensor, body: Optional[Body] = None) -> Optional[_ExampleAxis]:
        node = self._proof.graph.find(tensor, body)
        state = None if node is None else self._proof.states.get(node)
        if node is None or node.rank is None or not isinstance(state, Layout):
            return None
        size = dims(node)[state.axis] if self._proof.graph.is_top_level(node) else None
        return _ExampleAxis(state, node.rank, size) if tensor.dtype.is_floating else None

    def _add(self, node: Node) -> bool:
        """Note an op at which the examples meet a shared input. Say whether it can be isolated."""
        op = node.op
        if op_gradients.stops_gradients(op):
            return True
        if (
            has(node, Trait.JOIN)
            or is_a(node, ROW_LOOP)
            or any(
                each.rank is None or self._has_items(each)
                for each in (node, *node.inputs)
                if self._has_examples(each)
            )
        ):
            return False
        inputs, outputs = (
            [self._place_of(each, node.body) for each in ends] for ends in (op.inputs, op.outputs)
        )
        meeting = _SharedUse(inputs, outputs, node.override)
        if node.override not in FUSED_OPS:
            # A custom gradient reads its closure, and an output without a layout may hold a NaN.
            unplaced = None in meeting.outputs and not is_a(node, BATCH_NORM)
            if node.override is not None or unplaced:
                return False
        self._meetings[op] = meeting
        # A called function's gradient is built once for all its callers.
        return all(calls.is_traced_body(each.op, each.graph) for each in node.bodies)


class _OneExample:
    """Finds one example's entries. Sizes are read where they are used, so that XLA knows them."""

    def __init__(self, cotangent: tf.Tensor) -> None:
        self._flags = tf.cast(cotangent, tf.int32)
        self._example = tf.reduce_sum(tf.range(tf.size(cotangent)) * self._flags, keepdims=True)
        self._found: Dict[Any, tf.Tensor] = {}

    def cut(self, tensor: tf.Tensor, place: _ExampleAxis) -> tf.Tensor:
        positions, axis = self._once(self._positions, tensor, place), place.layout.axis
        if xla.is_compiling():  # its gather from an empty batch has the wrong shape
            tensor = tf.pad(tensor, [[0, int(each == axis)] for each in range(place.rank)])
        return tf.gather(tensor, positions, axis=axis)

    def kept(self, tensor: tf.Tensor, place: _ExampleAxis, otherwise: float) -> tf.Tensor:
        spread = [-1 if axis == place.layout.axis else 1 for axis in range(place.rank)]
        own = tf.reshape(self._once(self._is_own, tensor, place), spread)
        kept = tf.where_v2(own, tensor, tf.cast(otherwise, tensor.dtype))
        kept.set_shape(tensor.shape)
        return kept

    def _once(self, find: Any, tensor: tf.Tensor, place: _ExampleAxis) -> tf.Tensor:
        """Most of a model's tensors have one of a few sizes, and these ops take long to build."""
        layout = place.layout
        key = find, place.size, layout[1:], tf.get_default_graph()
        if place.size is None or key not in self._found:
            known = None if tensor.shape.ndims is None else tensor.shape.as_list()[layout.axis]
            size = known or tf.gather(tf.shape(tensor), layout.axis)
            self._found[key] = find(size, tensors.captured_stepwise(self._example), layout)
        return self._found[key]

    def _positions(self, size: Any, example: tf.Tensor, layout: Layout) -> tf.Tensor:
        if layout.is_plain:  # what is broadcast from one row belongs to every example
            return example % size
        count, inner = self._factors(size, layout)
        own = tf.range(tf.maximum(size // count, tf.minimum(size, 1)))
        return tf.minimum((own // inner * count + example) * inner + own % inner, size - 1)

    def _is_own(self, size: Any, example: tf.Tensor, layout: Layout) -> tf.Tensor:
        if layout.is_plain:
            return tf.equal(tf.range(size), example % size)
        count, inner = self._factors(size, layout)
        return tf.equal(tf.range(size) // inner % count, example) | tf.equal(size, 1)

    def _factors(self, size: Any, layout: Layout) -> Sequence[Any]:
        count = tf.maximum(tf.size(tensors.captured_stepwise(self._flags)), 1)
        if layout.inner is not None:
            return count, _at_least_one(layout.inner)
        return count, tf.maximum(size // (count * _at_least_one(layout.outer or 1)), 1)


def _at_least_one(size: Size) -> Any:
    top, bottom = as_fraction(size, tensors.captured_stepwise)
    return max(top, 1) if isinstance(size, int) else tf.maximum(top // tf.maximum(bottom, 1), 1)


def _gradients(
    own: _OneExample, meeting: _SharedUse, stock: Any, op: tf.Operation, *given: Any
) -> Any:
    if meeting.override in FUSED_OPS:
        found, factors = FUSED_OPS[str(meeting.override)].backward(op, given)
        layout = next(filter(None, meeting.outputs)).layout
        return [
            _of_factors(own, layout, factors[index], each)
            if each is not None and index in factors
            else each
            for index, each in enumerate(op_gradients.as_list(found))
        ]

    # Where it can, it cuts the other examples out, which saves work. Else it overwrites them.
    is_cut = type_has(op.type, Trait.ANY_ROWS)

    def shown(tensors: Sequence[Any], places: ExampleAxes, otherwise: float) -> List[Any]:
        def one(tensor: tf.Tensor, place: _ExampleAxis) -> tf.Tensor:
            tensor = tf.convert_to_tensor(tensor)
            return own.cut(tensor, place) if is_cut else own.kept(tensor, place, otherwise)

        return [
            t if t is None or place is None else one(t, place) for t, place in zip(tensors, places)
        ]

    # Ones are safe to divide by and to take the logarithm of.
    ends = shown(op.inputs, meeting.inputs, 1), shown(op.outputs, meeting.outputs, 1)
    isolated = op_gradients.as_list(stock(ShownOp(op, *ends), *shown(given, meeting.outputs, 0)))
    if not is_cut:
        return isolated
    whole = op_gradients.as_list(stock(op, *given))
    return [a if place is None else b for a, b, place in zip(isolated, whole, meeting.inputs)]


def _of_factors(
    own: _OneExample, layout: Layout, factors: List[WeightFactors], like: tf.Tensor
) -> tf.Tensor:
    blocks = []
    for left, right, column, time_axis in factors:
        place = _ExampleAxis(layout._replace(axis=1 - time_axis), 3)
        width = right.shape.as_list()[-1]
        block = own.cut(right, place)
        if left is None:
            block = tf.reduce_sum(block, [0, 1])
        else:
            block = tf.tensordot(own.cut(left, place), block, [[0, 1], [0, 1]])
        margins = [[0, 0]] * (left is not None) + [[column, tf.shape(like)[-1] - column - width]]
        blocks.append(tf.cast(tf.pad(block, margins), like.dtype))
    return total(blocks)
