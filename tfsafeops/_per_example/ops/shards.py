"""Recognising `embedding_lookup` on a partitioned table, which is one gather in many ops."""

from typing import List, Optional, Tuple

from tfsafeops._tf import op_gradients, tensors, tf

SHARDED_GATHER = "<sharded-gather>"


def as_one_gather(tensor: tf.Tensor) -> Optional[Tuple[str, List[tf.Tensor]]]:
    """Its inputs are the shards, each id's row in its shard, and each id's shard."""
    stitch = tensor.op
    inputs = list(stitch.inputs)
    places, gathers = inputs[: len(inputs) // 2], map(_producer, inputs[len(inputs) // 2 :])
    shards, rows = [], []
    for gather in gathers:
        if not _gathers_rows(gather):
            return None
        shards.append(gather.inputs[0])
        rows.append(gather.inputs[1])
    by_place, by_row = _whole_partition(places), _whole_partition(rows)
    if by_place is None or by_row is None or by_place.inputs[1] is not by_row.inputs[1]:
        return None
    count = by_place.inputs[0].op
    in_order = count.type == "Range" and _is(count.inputs[0], 0) and _is(count.inputs[2], 1)
    plain = in_order and op_gradients.gradient_override(stitch) is None
    return (SHARDED_GATHER, [*shards, *by_row.inputs]) if plain else None


def _producer(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type == "Identity" and op_gradients.gradient_override(tensor.op) is None:
        tensor = tensor.op.inputs[0]
    return tensor.op


def _gathers_rows(op: tf.Operation) -> bool:
    by_rows = op.type == "ResourceGather" or (op.type == "GatherV2" and _is(op.inputs[2], 0))
    return by_rows and not op.get_attr("batch_dims") and op_gradients.gradient_override(op) is None


def _whole_partition(pieces: List[tf.Tensor]) -> Optional[tf.Operation]:
    op = pieces[0].op
    whole = op.type == "DynamicPartition" and list(map(id, pieces)) == list(map(id, op.outputs))
    return op if whole and op.inputs[0].shape.ndims == 1 else None


def _is(tensor: tf.Tensor, value: int) -> bool:
    return tensor.op.type == "Const" and tensors.constant(tensor.op) == value
