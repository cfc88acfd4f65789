"""The rules of ops that broadcast a shared input."""

import functools
from typing import Any, Callable, Dict, Hashable, Sequence

from tfsafeops._forms import transforms
from tfsafeops._forms.form import Dense, Form
from tfsafeops._forms.rows import Rows
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.node import Node, input_labels, output_labels, shaped_like, sizes_for
from tfsafeops._graph.shapes import reshaped, static_shape, widened
from tfsafeops._ops.record import ANY, Rule, SharedInput
from tfsafeops._tf import op_gradients, tf

# The derivative by an input in which the op is linear: a number or a tensor. Otherwise None.
Slope = Callable[[Node, int], Any]


def broadcasting(slope: Slope = lambda node, index: None) -> Dict[str, Any]:
    """Return the `rules` and the `pull` of an op that works entry by entry."""

    def form(shared_input: SharedInput) -> Form:
        node, index, inputs = shared_input.node, shared_input.position, shared_input.inputs
        is_cleaned = any(read is not each.tensor for read, each in zip(inputs, node.inputs))
        known = None if is_cleaned else slope(node, index)
        return summed(shared_input, _unsummed(node, index, shared_input.cotangent, known, inputs))

    return {"rules": {ANY: Rule(form)}, "pull": functools.partial(_pull, slope)}


def _unsummed(
    node: Node, index: int, cotangent: tf.Tensor, slope: Any, values: Sequence[tf.Tensor] = ()
) -> tf.Tensor:
    """Return an input's gradient as if it had the output's shape."""
    if slope is None:
        inputs = list(values) or [operand.tensor for operand in node.inputs]
        inputs[index] = inputs[index] + tf.zeros_like(cotangent, inputs[index].dtype.base_dtype)
        spread = copy_op(node.op, inputs)
        found = op_gradients.input_gradient(spread, index, {0: cotangent})
        gradient = widened(tf.zeros_like(inputs[index]) if found is None else found)
    elif isinstance(slope, int) and slope == 1:
        gradient = widened(cotangent)
    else:
        gradient = widened(cotangent) * slope
    return shaped_like(node, gradient)


def summed(shared_input: SharedInput, gradient: tf.Tensor) -> Form:
    """Return the operand's form, given its gradient in the shape of the output."""
    node, index = shared_input.node, shared_input.position
    labels, own = output_labels(node), input_labels(node, index)
    absent = [axis for axis, label in enumerate(labels) if label not in own]
    stack = shared_input.examples.summed(gradient, shared_input.unfolding, absent)
    return Dense(_unbroadcast(node, index, [label for label in labels if label in own])(stack))


def _pull(slope_of: Slope, node: Node, index: int, form: Form) -> Form:
    operand, slope = node.inputs[index], slope_of(node, index)
    same_shape = operand.dims == node.dims
    if same_shape and isinstance(slope, int):
        return form if slope == 1 else transforms.scale(form, slope)
    if same_shape and slope is not None and slope.shape.ndims == 0:
        return transforms.scale(form, slope)
    slopes = _unsummed(node, index, tf.ones(sizes_for(node), node.tensor.dtype.base_dtype), slope)
    if same_shape and isinstance(form, Rows):
        return form.mapped(
            lambda ids, values: (ids, tf.math.multiply_no_nan(values, tf.gather(slopes, ids)))
        )
    gathered = _unbroadcast(node, index, output_labels(node))
    # An entry that a `where` or a `maximum` leaves out has no gradient, even beside a NaN.
    return transforms.derive(
        form, operand.static_shape, lambda stack: gathered(tf.math.multiply_no_nan(stack, slopes))
    )


def _unbroadcast(
    node: Node, index: int, labels: Sequence[Hashable]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return what turns a stack of tensors with axes `labels` into a stack of an input's."""
    operand, own = node.inputs[index], input_labels(node, index)
    sizes = sizes_for(operand)
    wanted = [sizes[own.index(label)] if label in own else 1 for label in labels]
    absent = [1 + axis for axis, label in enumerate(labels) if label not in own]
    output = dict(zip(output_labels(node), node.dims or ()))
    may_be_one = any(
        label is not None and not isinstance(size, int) and size != output[label]
        for label, size in zip(own, operand.dims or ())
    )

    def of_stack(stack: tf.Tensor) -> tf.Tensor:
        batch = -1 if None not in static_shape(sizes) else tf.shape(stack)[0]
        if may_be_one:
            _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(stack), s1=[batch, *wanted])
            stack = tf.reduce_sum(stack, axes)
        elif absent:
            stack = tf.reduce_sum(stack, absent)
        return reshaped(stack, [batch, *sizes])

    return of_stack


ADDING = broadcasting(lambda node, index: 1)
