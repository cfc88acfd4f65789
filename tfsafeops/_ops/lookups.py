"""Recognising the lookups that are one gather in many ops.

Those are `embedding_lookup` on a partitioned table, one part of a lookup of joined ids, the
padding of a ragged tensor or of a sparse one's lengths, and the rows of `tf.vectorized_map`.
"""

from typing import Any, List, NamedTuple, Optional

from tfsafeops._graph.solver import leaves
from tfsafeops._ops.patterns import Simpler, is_number, match
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import op_gradients, tensors, tf

SHARDED_GATHER = "<sharded-gather>"
PADDED_ROWS = "<padded-rows>"
PADDED_SEGMENTS = "<padded-segments>"
PART_OF_A_GATHER = "<part-of-a-gather>"
ALL_ROWS = "<all-rows>"
ROW_BOUNDS = {  # of a ragged tensor: `splits[:-1]` and `splits[1:]`
    "starts": "StridedSlice(splits, _, -1, 1, begin_mask=1, end_mask=0)",
    "ends": "StridedSlice(splits, 1, _, 1, begin_mask=0, end_mask=1)",
}
_LENGTH = "StridedSlice(Shape(table), 0, _, _)"


class LookupPart(NamedTuple):
    """The rows for the first or the second input of `join`. The tensors cover both."""

    tables: List[tf.Tensor]
    join: tf.Operation
    position: int
    rows: tf.Tensor
    homes: Optional[tf.Tensor]
    dtype: tf.DType  # of the tables

    def rows_in(self, table: int) -> tf.Tensor:
        """Return each id's row in one of the tables, or -1."""
        rows = self.rows if self.homes is None else rows_in(self.rows, self.homes, table)
        count = tf.size(self.join.inputs[0])
        own = rows[count:] if self.position else rows[:count]
        own.set_shape(self.join.inputs[self.position].shape)
        return own


def rows_in(rows: tf.Tensor, homes: tf.Tensor, table: int) -> tf.Tensor:
    return tf.where(tf.equal(homes, table), rows, -tf.ones_like(rows))


def as_part(tensor: tf.Tensor) -> Simpler:
    """A sampled loss looks up the labels and the samples together, and cuts them apart again."""
    part = part_of(tensor)
    return part and (PART_OF_A_GATHER, [*part.tables, part.join.inputs[part.position]])


def part_of(tensor: tf.Tensor) -> Optional[LookupPart]:
    whole, begin, size = tensor.op.inputs
    gather = _producer(whole, "Cast")
    if gather.type == "Reshape" and _is_same_shape(gather.inputs[0], whole):
        gather = _producer(gather.inputs[0])
    sharded = gather.type.endswith("DynamicStitch") and as_one_gather(gather.outputs[0])
    if sharded:
        *tables, rows, homes = sharded[1]
    elif _gathers_rows(gather):
        tables, rows, homes = gather.inputs[:1], gather.inputs[1], None
    else:
        return None
    join = _only_source([rows] if homes is None else [rows, homes])
    if join is None or join.type != "ConcatV2" or len(join.inputs) != 3 or rows.shape.ndims != 1:
        return None
    ids, rest = join.inputs[0], (whole.shape.ndims or 0) - 1
    count = ids.shape.num_elements() or id(ids)
    boxes = [([0] * (1 + rest), [count] + [-1] * rest), ([count] + [0] * rest, [-1] * (1 + rest))]
    box = _entries(begin, ids, count), _entries(size, ids, count)
    if ids.shape.ndims != 1 or box not in boxes:
        return None
    return LookupPart(list(tables), join, boxes.index(box), rows, homes, gather.outputs[0].dtype)


def as_padded_rows(tensor: tf.Tensor) -> Simpler:
    """TensorFlow 1 pads a ragged tensor by a gather. Its inputs are those of the later op."""
    found = match(
        "GatherV2(ConcatV2(table, Pack(default), 0), choice, 0, batch_dims=0)",
        tensor,
        choice="Select(Less(places, ExpandDims(ends, 1)), places, Fill(_, length))",
        places="AddV2(ExpandDims(starts, 1), ExpandDims(Range(0, width, 1), 0))",
        length=_LENGTH,
        **ROW_BOUNDS,
    )
    if found is None or found["splits"].shape.ndims != 1:
        return None
    return PADDED_ROWS, [found[name] for name in ("width", "table", "default", "splits")]


def as_all_rows(tensor: tf.Tensor) -> Simpler:
    """`tf.vectorized_map` takes as many rows as its longest input has, or repeats the only one."""
    rows = "SelectV2(Greater(length, 1), Range(0, count, 1), 0)"
    found = match("GatherV2(table, rows, 0, batch_dims=0)", tensor, rows=rows, length=_LENGTH)
    if found is None or found["length"].shape != [] or not _is_a_length(found["count"]):
        return None
    return ALL_ROWS, [found["table"], found["count"]]


def _is_a_length(count: tf.Tensor) -> bool:
    if count.op.type == "Max" and count.op.inputs[0].op.type == "Pack":
        return all(map(_is_a_length, count.op.inputs[0].op.inputs))
    return count.op.type == "Const" or bool(match(_LENGTH, count) and count.shape == [])


def as_padded_segments(tensor: tf.Tensor) -> Simpler:
    """Sequence columns round each row's last place, and add zeros for empty rows at the end."""
    *parts, axis = tensor.op.inputs
    if len(parts) != 2 or not tensor.dtype.is_integer or not is_number(axis, 0):
        return None
    op, zeros = _producer(parts[0], "Cast", "Ceil"), parts[1].op
    if op.type == "RealDiv" and _producer(op.inputs[1], "Cast").type == "Const":
        op = _producer(op.inputs[0], "Cast")
    if op.type == "Maximum" and is_number(op.inputs[1], 0):
        op = op.inputs[0].op
    if op.type != "SegmentMax" or zeros.type != "Fill" or not is_number(zeros.inputs[1], 0):
        return None
    return (PADDED_SEGMENTS, list(op.inputs)) if op.inputs[0].shape.ndims == 1 else None


def _is_same_shape(before: tf.Tensor, after: tf.Tensor) -> bool:
    rest = before.shape[1:]
    return rest.is_fully_defined() and rest.as_list() == after.shape[1:]


def _entries(tensor: tf.Tensor, ids: tf.Tensor, count: Any) -> List[Any]:
    """Return the entries of a small tensor, with `count` for the length of `ids`."""
    op = tensor.op
    if op.type == "Const":
        return list(tensors.constant(op).ravel())
    if op.type == "Pack":
        return [entry for each in op.inputs for entry in _entries(each, ids, count)]
    if op.type == "StridedSlice" and op.get_attr("shrink_axis_mask"):
        whole = _entries(op.inputs[0], ids, count)
        return whole if len(whole) == 1 else [None]
    return [count if op.type == "Shape" and op.inputs[0] is ids else None]


def _only_source(results: List[tf.Tensor]) -> Optional[tf.Operation]:
    """Return the one vector's op from which `results` are computed entry by entry."""

    def operands(op: tf.Operation) -> List[tf.Operation]:
        if op.type == "Reshape" and op.inputs[0].shape.ndims == op.outputs[0].shape.ndims == 1:
            return [op.inputs[0].op]
        by_entry = type_has(op.type, Trait.ELEMENTWISE | Trait.SELECTS | Trait.IDENTITY)
        return [each.op for each in op.inputs if by_entry]

    sources = leaves([each.op for each in results], operands)
    vectors = [op for op in sources if op.type != "Const" or op.outputs[0].shape.ndims != 0]
    return vectors[0] if len(vectors) == 1 else None


def as_one_gather(tensor: tf.Tensor) -> Simpler:
    """Its inputs are the shards, each id's row in its shard, and each id's shard."""
    inputs = list(tensor.op.inputs)
    half = len(inputs) // 2
    gathers = list(map(_producer, inputs[half:]))
    if not all(map(_gathers_rows, gathers)) or op_gradients.gradient_override(tensor.op):
        return None
    by_place = _whole_partition(inputs[:half])
    by_row = _whole_partition([gather.inputs[1] for gather in gathers])
    if by_place is None or by_row is None or by_place.inputs[1] is not by_row.inputs[1]:
        return None
    if not match("Range(0, count, 1)", by_place.inputs[0]):
        return None
    return SHARDED_GATHER, [*(gather.inputs[0] for gather in gathers), *by_row.inputs]


def _producer(tensor: tf.Tensor, *passed: str) -> tf.Operation:
    while tensor.op.type in ("Identity", *passed) and not op_gradients.gradient_override(tensor.op):
        tensor = tensor.op.inputs[0]
    return tensor.op


def _gathers_rows(op: tf.Operation) -> bool:
    by_rows = op.type == "ResourceGather" or (op.type == "GatherV2" and is_number(op.inputs[2], 0))
    return by_rows and not op.get_attr("batch_dims") and op_gradients.gradient_override(op) is None


def _whole_partition(pieces: List[tf.Tensor]) -> Optional[tf.Operation]:
    op = pieces[0].op
    whole = op.type == "DynamicPartition" and list(map(id, pieces)) == list(map(id, op.outputs))
    return op if whole and op.inputs[0].shape.ndims == 1 else None
