"""The gather by which `tf.vectorized_map` takes an input's rows, or repeats its only one."""

from typing import Any, List, Optional, Tuple

from tfsafeops._graph.node import dims, entries
from tfsafeops._graph.signature import unchanged
from tfsafeops._ops.record import Trait, define
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import tensors, tf


def as_all_rows(tensor: tf.Tensor) -> Optional[Tuple[str, List[tf.Tensor]]]:
    """Recognise `gather(x, where(len(x) > 1, range(n), 0))`, where `n` is the longest input's."""
    op = tensor.op
    if op.type != "GatherV2" or op.inputs[1].op.type != "SelectV2" or op.get_attr("batch_dims"):
        return None
    table, (has_rows, positions, only) = op.inputs[0], op.inputs[1].op.inputs
    if (has_rows.op.type, positions.op.type) != ("Greater", "Range"):
        return None
    (size, one), (start, count, step) = has_rows.op.inputs, positions.op.inputs
    numbers = list(map(_constant, (op.inputs[2], only, one, start, step)))
    if numbers != [0, 0, 1, 0, 1] or _measured(size) is not table or not _is_a_length(count):
        return None
    return ALL_ROWS.types[0], [table, count]


def _constant(tensor: tf.Tensor) -> Any:
    return tensors.constant(tensor.op).tolist() if tensor.op.type == "Const" else None


def _measured(size: tf.Tensor) -> Optional[tf.Tensor]:
    """Return `x`, if `size` is `tf.shape(x)[0]`."""
    op = size.op
    is_first = op.type == "StridedSlice" and _constant(op.inputs[1]) == [0] and size.shape == []
    return op.inputs[0].op.inputs[0] if is_first and op.inputs[0].op.type == "Shape" else None


def _is_a_length(count: tf.Tensor) -> bool:
    if count.op.type == "Max" and count.op.inputs[0].op.type == "Pack":
        return all(map(_is_a_length, count.op.inputs[0].op.inputs))
    return count.op.type == "Const" or _measured(count) is not None


def _taking_all_rows(s: Sample, op: Any) -> tf.Tensor:
    x = s.floats(3)
    size = tf.raw_ops.Shape(input=x)[0]
    return tf.gather(x, tf.where_v2(size > 1, tf.range(size), 0), axis=tf.constant(0))


ALL_ROWS = define(
    "<all-rows>",
    unchanged(0),
    _taking_all_rows,
    traits=Trait.BROADCASTS,
    shape=lambda node: [*entries(node.inputs[1]), *dims(node.inputs[0])[1:]],
    sizing=(1,),
)
