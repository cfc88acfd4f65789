"""Gradients of elementwise ops before and after they are summed over broadcast axes."""

from typing import Any, Callable, Hashable, List, Sequence

from tfsafeops._per_example.forms.shapes import reshaped, sizes_of, static_shape, widened
from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.signature import Labels
from tfsafeops._tf import op_gradients, tf

PASS_THROUGH = frozenset({"Add", "AddN", "BiasAdd", "BroadcastTo", "CheckNumerics", "Fill"})


def value_of(node: Node) -> tf.Tensor:
    """Return `node`'s tensor with all that the proof knows of its shape."""
    return shaped_like(node, node.tensor)


def shaped_like(node: Node, tensor: tf.Tensor) -> tf.Tensor:
    if node.dims is None or tensor.shape == tf.TensorShape(node.static_shape):
        return tensor
    tensor = tf.identity(tensor)
    tensor.set_shape(node.static_shape)
    return tensor


def sizes_for(node: Node) -> List[Any]:
    return sizes_of(node.tensor, node.static_shape)


def output_labels(node: Node) -> Labels:
    assert node.signature is not None
    return node.signature.output[: node.rank]


def input_labels(node: Node, index: int) -> Labels:
    assert node.signature is not None
    return (node.signature.inputs[index] or ())[: node.inputs[index].rank]


def unsummed_gradient(node: Node, index: int, cotangent: tf.Tensor) -> tf.Tensor:
    """Return an input's gradient as if it had the output's shape."""
    if node.kind in PASS_THROUGH or (node.kind, index) == ("Sub", 0):
        return widened(cotangent)
    if node.kind == "Sub":
        return -widened(cotangent)
    if node.kind == "Mul":
        gradient = widened(cotangent) * widened(node.inputs[1 - index].tensor)
    else:
        inputs = [operand.tensor for operand in node.inputs]
        inputs[index] = inputs[index] + tf.zeros_like(cotangent, inputs[index].dtype.base_dtype)
        spread = op_gradients.with_inputs(node.op, inputs)
        found = op_gradients.input_gradients(spread, cotangent)[index]
        gradient = widened(tf.zeros_like(inputs[index]) if found is None else found)
    return shaped_like(node, gradient)


def unbroadcast(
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

    def summed(stack: tf.Tensor) -> tf.Tensor:
        batch = -1 if None not in static_shape(sizes) else tf.shape(stack)[0]
        if may_be_one:
            _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(stack), s1=[batch, *wanted])
            stack = tf.reduce_sum(stack, axes)
        elif absent:
            stack = tf.reduce_sum(stack, absent)
        return reshaped(stack, [batch, *sizes])

    return summed


def untile(operand: Node, stack: tf.Tensor) -> tf.Tensor:
    """Sum a stack of tiled tensors over the copies of `operand`."""
    batch, *tiled = sizes_of(stack)
    sizes = sizes_for(operand)
    for axis, (whole, size) in enumerate(zip(tiled, sizes)):
        if static_shape([whole]) != (size,) if isinstance(size, int) else True:
            copies = whole // (size if isinstance(size, int) else tf.maximum(size, 1))
            split = [batch, *sizes[:axis], copies, size, *tiled[axis + 1 :]]
            stack = tf.reduce_sum(tf.reshape(stack, split), 1 + axis)
    return stack
