"""Recognising the lookups that are one gather in many ops.

Those are `embedding_lookup` on a partitioned table, one part of a lookup of joined ids, and the
padding of a ragged tensor or of a sparse one's lengths.
"""

from typing import Any, List, NamedTuple, Optional, Tuple

from tfsafeops._graph.solver import leaves
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import op_gradients, tensors, tf

SHARDED_GATHER = "<sharded-gather>"
PADDED_ROWS = "<padded-rows>"
PADDED_SEGMENTS = "<padded-segments>"
PART_OF_A_GATHER = "<part-of-a-gather>"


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


def as_part(tensor: tf.Tensor) -> Optional[Tuple[str, List[tf.Tensor]]]:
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


def as_padded_rows(tensor: tf.Tensor) -> Optional[Tuple[str, List[tf.Tensor]]]:
    """TensorFlow 1 pads a ragged tensor by a gather. Its inputs are those of the later op."""
    if not _gathers_rows(tensor.op):
        return None
    table, choice = (each.op for each in tensor.op.inputs[:2])
    if (table.type, len(table.inputs), choice.type) != ("ConcatV2", 3, "Select"):
        return None
    (values, default, axis), (test, places, past) = table.inputs, choice.inputs
    kinds = [each.op.type for each in (default, test, places, past)]
    if kinds != ["Pack", "Less", "AddV2", "Fill"] or test.op.inputs[0] is not places:
        return None
    spread = [each.op for each in (*places.op.inputs, test.op.inputs[1])]
    if [op.type == "ExpandDims" and _is(op.inputs[1], at) for op, at in zip(spread, (1, 0, 1))] != [
        True
    ] * 3:
        return None
    starts, columns, ends = (op.inputs[0].op for op in spread)
    count = past.op.inputs[1].op
    is_past = (
        count.type == "StridedSlice"
        and _is_shape_of(count.inputs[0], values)
        and _is(count.inputs[1], 0)
    )
    is_counted = columns.type == "Range" and _is(columns.inputs[0], 0) and _is(columns.inputs[2], 1)
    splits = splits_between(starts, ends)
    if splits is None or not (is_past and is_counted and _is(axis, 0)):
        return None
    return PADDED_ROWS, [columns.inputs[1], values, default.op.inputs[0], splits]


def as_padded_segments(tensor: tf.Tensor) -> Optional[Tuple[str, List[tf.Tensor]]]:
    """Sequence columns round each row's last place, and add zeros for empty rows at the end."""
    *parts, axis = tensor.op.inputs
    if len(parts) != 2 or not tensor.dtype.is_integer or not _is(axis, 0):
        return None
    op, zeros = _producer(parts[0], "Cast", "Ceil"), parts[1].op
    if op.type == "RealDiv" and _producer(op.inputs[1], "Cast").type == "Const":
        op = _producer(op.inputs[0], "Cast")
    if op.type == "Maximum" and _is(op.inputs[1], 0):
        op = op.inputs[0].op
    if op.type != "SegmentMax" or zeros.type != "Fill" or not _is(zeros.inputs[1], 0):
        return None
    return (PADDED_SEGMENTS, list(op.inputs)) if op.inputs[0].shape.ndims == 1 else None


def splits_between(starts: tf.Operation, ends: tf.Operation) -> Optional[tf.Tensor]:
    """Return `splits`, given the ops of `splits[:-1]` and `splits[1:]`."""

    def is_cut(op: tf.Operation, open_end: str, setting: int, at: int) -> bool:
        is_slice = op.type == "StridedSlice" and op.inputs[0].shape.ndims == 1
        masks = is_slice and (op.get_attr("begin_mask"), op.get_attr("end_mask"))
        is_open = masks == ((1, 0) if open_end == "begin" else (0, 1))
        return is_open and _is(op.inputs[setting], at) and _is(op.inputs[3], 1)

    are_cut = is_cut(starts, "begin", 2, -1) and is_cut(ends, "end", 1, 1)
    return starts.inputs[0] if are_cut and starts.inputs[0] is ends.inputs[0] else None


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
    return [count if _is_shape_of(tensor, ids) else None]


def _is_shape_of(shape: tf.Tensor, tensor: tf.Tensor) -> bool:
    return shape.op.type == "Shape" and shape.op.inputs[0] is tensor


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


def _producer(tensor: tf.Tensor, *passed: str) -> tf.Operation:
    while tensor.op.type in ("Identity", *passed) and not op_gradients.gradient_override(tensor.op):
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
    while tensor.op.type == "Cast":
        tensor = tensor.op.inputs[0]
    return tensor.op.type == "Const" and tensors.constant(tensor.op).tolist() in (value, [value])
