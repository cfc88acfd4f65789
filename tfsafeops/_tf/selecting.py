"""`tf.where` in the form that this TensorFlow runs quickly."""

from typing import Any, List

from tfsafeops._tf import VERSION, tensors, tf


def kept(mask: tf.Tensor, tensor: tf.Tensor, otherwise: Any) -> tf.Tensor:
    """Return `tensor` where `mask` is true. The other two broadcast to its shape."""
    other = tf.convert_to_tensor(otherwise, tensor.dtype.base_dtype)
    is_negated = mask.op.type == "LogicalNot"
    select, condition = tf.where_v2, mask.op.inputs[0] if is_negated else mask
    if VERSION < (2, 2):  # there, broadcasting takes five to ten times as long as selecting
        if other.shape.ndims == 0:
            other = tf.fill(tf.shape(tensor), other)
        sizes = condition.shape.as_list() if condition.shape else []
        if len(sizes) == tensor.shape.ndims and set(sizes[1:]) == {1}:
            select, condition = tf.where, tf.reshape(condition, [-1])
            if sizes[0] is None or sizes[0] != tensor.shape.as_list()[0]:
                condition = tf.broadcast_to(condition, tf.shape(tensor)[:1])
    result = select(condition, *((other, tensor) if is_negated else (tensor, other)))
    result.set_shape(tensor.shape)
    return result


def any_of(mask: tf.Tensor, axes: List[int]) -> tf.Tensor:
    """Do as `tf.reduce_any` does. Old versions add floats much faster than they compare them."""
    if VERSION < (2, 2) and mask.op.type == "NotEqual":
        tensor, zero = mask.op.inputs
        is_zero = zero.op.type == "Const" and not tensors.constant(zero.op).any()
        if is_zero and tensor.dtype.is_floating and zero.shape.ndims == 0:
            return tf.not_equal(tf.reduce_sum(tf.abs(tensor), axes), zero)
    return tf.reduce_any(mask, axes)
