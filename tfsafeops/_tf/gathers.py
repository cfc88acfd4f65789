"""The gradient of a gather with `batch_dims`, where TensorFlow's adds it to the wrong rows.

TensorFlow 1 miscounts the rows if other axes lie between the batch's and `axis`. For a variable's
own gather, every version ignores `batch_dims`.
"""

from typing import Any, List

from tfsafeops._tf import VERSION, tensors, tf

_TYPES = ("ResourceGather", "GatherV2") if VERSION < (2, 15) else ("ResourceGather",)


def has_wrong_gradient(op: tf.Operation) -> bool:
    if op.type not in _TYPES or "_gradient_op_type" in op.node_def.attr:
        return False
    batched = op.get_attr("batch_dims")
    if op.type == "ResourceGather" or not batched:
        return bool(batched)
    axis = op.inputs[2].op
    return not (axis.type == "Const" and tensors.constant(axis) == batched > 0)


def gradient(op: tf.Operation, given: Any) -> List[Any]:
    table, indices = op.inputs[:2]
    shape, picks = tf.cast(tensors.shape(table), tf.int64), tf.shape(indices, out_type=tf.int64)
    batched = op.get_attr("batch_dims")
    batched = batched if batched > 0 else batched + tf.rank(indices)
    axis = tf.cast(op.inputs[2], tf.int32) % tf.size(shape) if op.type == "GatherV2" else batched
    # The table is [batch, between, rows, rest], and the result [batch, between, count, rest].
    batch, between, rest, count = map(
        tf.reduce_prod, (shape[:batched], shape[batched:axis], shape[axis + 1 :], picks[batched:])
    )
    starts = tf.reshape(tf.range(batch * between), [batch, between, 1]) * shape[axis]
    rows = starts + tf.reshape(tf.cast(indices, tf.int64), [batch, 1, count])
    given = tf.reshape(tf.convert_to_tensor(given), [batch, between, count, rest])
    found = tf.math.unsorted_segment_sum(given, rows, batch * between * shape[axis])
    return [tf.reshape(found, shape), *[None] * (len(op.inputs) - 1)]
