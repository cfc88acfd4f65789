"""Ops that look entries up by index or by key."""

from typing import Any, Dict, List, Optional, Tuple

import numpy as np

from tfsafeops._forms import transforms
from tfsafeops._forms.form import Form
from tfsafeops._forms.rows import Rows
from tfsafeops._forms.scattered import into_rows
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, axes, dims, entries, integers, labels, sizes_for, tensor_of
from tfsafeops._graph.shapes import times, widened, working_dtype
from tfsafeops._graph.signature import LEADING, Signature, UnknownAxes, unchanged
from tfsafeops._graph.size import Size
from tfsafeops._ops import lookups, placing, values
from tfsafeops._ops.items import item_by_item
from tfsafeops._ops.own_rows import by_offsets
from tfsafeops._ops.products import arranged
from tfsafeops._ops.record import (
    ANY,
    Placing,
    Rule,
    SharedInput,
    Trait,
    always,
    define,
    family,
    rank_changed_by,
)
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import VERSION, tensors, tf


@item_by_item
def _rows(shared_input: SharedInput, ids: tf.Tensor, indexed: List[int]) -> Form:
    """Return the form of a table whose `indexed` axes, taken as one, are looked up by `ids`."""
    cotangent, unfolding = shared_input.cotangent, shared_input.unfolding
    sizes, start = sizes_for(shared_input.operand), indexed[0]
    carried = [*range(start), *range(start + ids.shape.ndims, cotangent.shape.ndims)]
    rows = Rows.within(
        shared_input.examples.stacked(ids, unfolding._replace(axis=unfolding.axis - start), []),
        shared_input.examples.stacked(widened(cotangent), unfolding, [carried]),
        times(sizes[axis] for axis in indexed),
    )
    others = [axis for axis in range(len(sizes)) if axis not in indexed]
    return arranged(rows, shared_input.operand, indexed + others)


def _rank_of_ids(node: Node, rank: Optional[int]) -> Dict[int, int]:
    table = node.inputs[0].tensor
    own = (tensors.stored_shape(table) if table.dtype == tf.resource else table.shape).ndims
    return {} if rank is None or own is None or node.attr("batch_dims") else {1: rank + 1 - own}


def _axis(gather: Node) -> int:
    if gather.kind == "GatherV2":
        return axes(gather.inputs[2], len(dims(gather.inputs[0])))[0]
    return gather.attr("batch_dims", 0)


def _gather(node: Node) -> Signature:
    table, axis, batched = labels(node.inputs[0]), _axis(node), node.attr("batch_dims", 0)
    rank = len(dims(node.inputs[1]))
    batched += rank if batched < 0 else 0
    if 0 < batched < axis and node.tensor.dtype.is_floating and VERSION < (2, 15):
        raise UnknownAxes  # its gradient there counts rows wrongly, into other examples
    picks = tuple(("pick", position) for position in range(batched, rank))
    output = table[:axis] + picks + table[axis + 1 :]
    return Signature(output, {0: table, 1: table[:batched] + picks})


def _rows_by_ids(shared_input: SharedInput) -> Form:
    return _rows(shared_input, tensor_of(shared_input.node.inputs[1]), [_axis(shared_input.node)])


def _gather_back(node: Node, index: int, form: Form) -> Optional[Form]:
    shape = node.inputs[0].static_shape
    if None in shape or _axis(node) or node.attr("batch_dims", 0):
        return None
    return into_rows(form, tf.reshape(tensor_of(node.inputs[1]), [-1]), shape)


def _gathered_value(node: Node) -> np.ndarray:
    places = np.array(integers(node.inputs[1]), int).reshape(node.inputs[1].value.shape)
    return values.picked(values.vector(node), places)


def _looking_up(s: Sample, op: Any) -> Any:
    is_resource = op.__name__.startswith("Resource")
    table = s.variable(3, 3, 2, resource=True).handle if is_resource else s.weight(3, 3, 2)
    if not op.__name__.endswith("Nd"):
        return op(table, s.ids(3, 4), dtype=tf.float32)
    rows = op(table, s.ids(3, 4, 2), dtype=tf.float32)
    return rows, tf.gather_nd(s.floats(3, 2), tf.stack([tf.range(s.size), s.ids(3)], 1))


_define_gather = family(
    _gather,
    Trait.READS_VARIABLE | Trait.LOOKS_UP,
    attributes="batch_dims validate_indices",
    ranks=_rank_of_ids,
    value=_gathered_value,
    from_start=always,
    own_rows=lambda node, batch: None if _axis(node) else by_offsets(node, batch, node.inputs[0]),
    places=lambda node, *where: None if _axis(node) else placing.picked(node, [None], *where),
    stands_for=lambda tensor: lookups.as_padded_rows(tensor) or lookups.as_all_rows(tensor),
    rules={0: Rule(_rows_by_ids, lambda node, index: not node.attr("batch_dims", 0))},
    pull=_gather_back,
)
_define_gather("Gather ResourceGather", _looking_up)
_define_gather(
    "GatherV2",
    lambda s, op: (
        tf.transpose(op(s.weight(2, 3, 4), s.ids(3), 1), [1, 0, 2]),
        tf.gather(s.floats(3, 4), s.ids(3, 2), batch_dims=1),
        op(tf.reshape(s.floats(3, 2), [-1, 2]), tf.range(s.size) * 3 + s.ids(3), 0),
        tf.ones(op(tf.shape(s.floats(2, 3)), [0, 2], 0)),
    ),
)


def _taking_all_rows(s: Sample, op: Any) -> tf.Tensor:
    x = s.floats(3)
    size = tf.raw_ops.Shape(input=x)[0]
    return tf.gather(x, tf.where_v2(size > 1, tf.range(size), 0), axis=tf.constant(0))


define(
    lookups.ALL_ROWS,
    unchanged(0),
    _taking_all_rows,
    Trait.BROADCASTS,
    shape=lambda node: [*entries(node.inputs[1]), *dims(node.inputs[0])[1:]],
    sizing=(1,),
)


def _gather_nd(node: Node) -> Signature:
    *leading, depth = dims(node.inputs[1])
    if not isinstance(depth, int):  # most likely the tuples name single entries
        rest = (node.tensor.shape.ndims or len(leading)) - len(leading)
        depth, node.assumed_rank = len(dims(node.inputs[0])) - rest, node.tensor.shape.ndims is None
    table, picks = labels(node.inputs[0]), tuple(("pick", i) for i in range(len(leading)))
    return Signature(picks + table[depth:], {0: table, 1: (*picks, None)})


def _picked_by_tuples(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    depth = len(dims(node.inputs[0])) + len(dims(node.inputs[1])) - 1 - len(dims(node))
    return placing.picked(node, list(range(depth)), layout, batch) if depth else None


def _rows_by_tuples(shared_input: SharedInput) -> Form:
    tuples = tensor_of(shared_input.node.inputs[1])
    sizes = sizes_for(shared_input.operand)[: tuples.shape.as_list()[-1]]
    strides = [times(sizes[axis + 1 :]) for axis in range(len(sizes))]
    ids = tf.reduce_sum(tuples * tf.cast(strides, tuples.dtype), -1)
    # Where a bad index reads zeros, it must not be carried into another row.
    inside = tf.reduce_all((tuples >= 0) & (tuples < tf.cast(sizes, tuples.dtype)), -1)
    return _rows(shared_input, tf.where(inside, ids, -tf.ones_like(ids)), list(range(len(sizes))))


define(
    "GatherNd ResourceGatherNd",
    _gather_nd,
    _looking_up,
    Trait.READS_VARIABLE,
    attributes="bad_indices_policy",
    from_start=always,
    places=_picked_by_tuples,
    rules={0: Rule(_rows_by_tuples, lambda node, index: bool(node.inputs[1].static_shape[-1]))},
)


def _lookup(node: Node) -> Signature:
    """The tables come first, and then the ids, or their rows and their shards."""
    table, count = labels(node.inputs[0]), len(node.inputs)
    ids = range(count - 1 - (node.kind == lookups.SHARDED_GATHER), count)
    return Signature(("id", *table[1:]), {i: ("id",) if i in ids else table for i in range(count)})


def _ids_in_table(node: Node, index: int) -> Tuple[tf.Tensor, tf.DType]:
    """Return each id's row in one of the tables, and the dtype in which to sum those rows."""
    if node.kind == lookups.SHARDED_GATHER:
        rows, homes = map(tensor_of, node.inputs[-2:])
        return lookups.rows_in(rows, homes, index), working_dtype(node.tensor.dtype)
    part = lookups.part_of(node.tensor)
    assert part is not None
    return part.rows_in(index), working_dtype(part.dtype)


def _rows_of_table(shared_input: SharedInput) -> Form:
    ids, dtype = _ids_in_table(shared_input.node, shared_input.position)
    return transforms.cast(_rows(shared_input, ids, [0]), dtype)


def _lookup_back(node: Node, index: int, form: Form) -> Form:
    ids, dtype = _ids_in_table(node, index)
    return into_rows(transforms.cast(form, dtype), ids, node.inputs[index].static_shape)


def _blocks_lookup(node: Node, index: int) -> Optional[str]:
    is_static = None not in node.inputs[index].static_shape
    return None if is_static else f"{node} looks up shared ids in a table of unknown size"


def _sampled(s: Sample, op: Any) -> tf.Tensor:
    own = s.ids(5)
    rows = tf.gather(s.weight(5, 2), tf.concat([own, [3, 0, 3]], 0))
    count = tf.shape(own)[0]
    first, second = tf.slice(rows, [0, 0], [count, -1]), tf.slice(rows, [count, 0], [-1, -1])
    return tf.matmul(first * s.floats(2), second, transpose_b=True)


def _stitched(node: Node) -> np.ndarray:
    """The gradient of a reduction puts ones into a shape in this way."""
    half = len(node.inputs) // 2
    if any(places.rank != each.rank for places, each in zip(node.inputs, node.inputs[half:])):
        raise UnknownAxes
    found: Dict[int, Optional[Size]] = {}
    for places, each in zip(node.inputs, node.inputs[half:]):
        found.update(zip(integers(places), entries(each)))
    return values.array(map(found.get, range(1 + max(found, default=-1))))


def _partitioned(s: Sample, op: Any) -> Any:
    tables = [[s.variable(rows, 2, resource=kind) for rows in (3, 2)] for kind in (False, True)]
    ids = s.ids(5, 4)
    return tf.nn.embedding_lookup(tables[0], ids), tf.nn.embedding_lookup(tables[1], ids, "div")


def _stitch(node: Node) -> Signature:
    half = len(node.inputs) // 2
    if any(each.kind != "DynamicPartition" or each.rank != 1 for each in node.inputs[:half]):
        raise UnknownAxes
    rest = labels(node.inputs[-1])[1:]
    items = [(("item", part),) for part in range(half)]
    return Signature((None, *rest), dict(enumerate([*items, *(each + rest for each in items)])))


def _routed(s: Sample, op: Any) -> tf.Tensor:
    experts = s.ids(2)
    places, parts = (tf.dynamic_partition(x, experts, 2) for x in (tf.range(s.size), s.floats(3)))
    return op(places, [part @ s.weight(3, 2) for part in parts])


define(
    "DynamicStitch ParallelDynamicStitch",
    _stitch,
    lambda s, op: (*_partitioned(s, op), _routed(s, op)),
    places=placing.stitched,
    stands_for=lookups.as_one_gather,
    value=_stitched,
)
_define_lookup = family(
    _lookup, rules={ANY: Rule(_rows_of_table)}, pull=_lookup_back, blocks=_blocks_lookup
)
_define_lookup(lookups.SHARDED_GATHER, _partitioned)
_define_lookup(lookups.PART_OF_A_GATHER, _sampled)


def _one_hot(node: Node) -> Signature:
    indices = labels(node.inputs[0])
    axis = node.attr("axis") % (len(indices) + 1)
    return Signature((*indices[:axis], None, *indices[axis:]), {0: indices, 2: (), 3: ()})


def _by_key(s: Sample, op: Any) -> Any:
    entries = tf.lookup.KeyValueTensorInitializer([0, 1], [5, 7], tf.int64, tf.int64)
    table = tf.lookup.StaticHashTable(entries, 2)
    return table.lookup(tf.cast(s.ids(3, 4), tf.int64)) + table.size()


ONE_HOT = define(
    "OneHot",
    _one_hot,
    lambda s, op: op(s.ids(3, 2), 4, 1.0, 0.0, 1),
    Trait.LOOKS_UP,
    attributes="axis",
    ranks=rank_changed_by(1),
    sizing=(1,),
)
define("LookupTableFindV2", Signature(LEADING, {0: (), 1: LEADING, 2: ()}, any_rank=True), _by_key)
define("LookupTableSizeV2", Signature((), {0: ()}), _by_key)
define("HashTableV2", None, _by_key, attributes="container shared_name use_node_name_sharing")


def _counting(s: Sample, op: Any) -> tf.Tensor:
    found = op(tf.constant([2, 0, 2]), [0])[0]
    return s.floats(3) * tf.cast(tf.reduce_sum(found), tf.float32)


def _partition(node: Node) -> Signature:
    data, count = labels(node.inputs[0]), len(dims(node.inputs[1]))
    return Signature((None, *data[count:]), {0: data, 1: data[:count]})


define("ListDiff UniqueV2", None, _counting, Trait.SIZED_BY_VALUES)
define(
    "DynamicPartition",
    _partition,
    lambda s, op: op(s.floats(3, 2), tf.one_hot(s.ids(3), 3, dtype=tf.int32), 2)[1],
    Trait.SIZED_BY_VALUES,
    places=placing.partitioned,
)


def masked_by(node: Node) -> Optional[Tuple[Node, Node]]:
    """Return the flattened values and the flags, if `node` is what `tf.boolean_mask` gives."""
    if node.kind != "GatherV2" or node.attr("batch_dims", 0) or node.inputs[2].value != 0:
        return None
    table, indices = node.inputs[:2]
    if indices.kind != "Squeeze" or indices.inputs[0].kind != "Where":
        return None
    flags = indices.inputs[0].inputs[0]
    return (table, flags) if flags.rank == 1 and flags.tensor.dtype == tf.bool else None
