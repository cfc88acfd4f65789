"""Ops that sum or place entries by their coordinates: segments, sparse products and scatters."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from tfsafeops._per_example.forms.bags import Bags
from tfsafeops._per_example.forms.examples import Unfolding
from tfsafeops._per_example.forms.factored import Rows
from tfsafeops._per_example.forms.form import Form
from tfsafeops._per_example.forms.shapes import as_matrix, scale_rows, widened
from tfsafeops._per_example.graph.layout import Items, Layout, Listing
from tfsafeops._per_example.graph.node import (
    Node,
    axes,
    dims,
    entries,
    labels,
    output_rank,
    sizes_for,
    tensor_of,
)
from tfsafeops._per_example.graph.signature import Labels, Signature, UnknownAxes
from tfsafeops._per_example.graph.size import Size
from tfsafeops._per_example.ops import own_rows, placing, ragged, record
from tfsafeops._per_example.ops.coordinates import key_of, listing_of
from tfsafeops._per_example.ops.lookups import PADDED_ROWS
from tfsafeops._per_example.ops.products import arranged
from tfsafeops._per_example.ops.record import Meeting, Placing, Rule, Trait, first
from tfsafeops._per_example.ops.sample import Example, Sample
from tfsafeops._per_example.ops.sources import constant_in
from tfsafeops._tf import tf

Places = Callable[[Node, Layout, Size], Optional[Placing]]


def _define(
    types: str, axes: Any, example: Example, traits: Trait = Trait.NONE, **facts: Any
) -> None:
    record.define(types, axes, example, traits=traits | Trait.POOLS, **facts)


def listed(s: Sample, width: int = 3) -> Tuple[tf.Tensor, tf.Tensor]:
    """Return the coordinates and the values of a sparse batch, in which no row is empty."""
    places = tf.where(tf.concat([s.ids(2, width - 1) > 0, s.ids(1, 1) < 1], 1))
    return places, tf.gather_nd(s.floats(width), places)


def _scatters(index: int, *data: int, has_columns: bool = False) -> Places:
    def places(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
        if node.label_of(layout.axis) is not None:
            return None
        within = placing.places_of(node, layout, batch)
        column = layout.axis if has_columns and node.inputs[index].rank != 1 else None
        return placing.scattered(node, index, column, data, within, batch)

    return places


def _columns(index: int) -> Callable[[Node, int, int], bool]:
    """The number of coordinates is a rank, which is the same in every batch."""
    return lambda node, at, axis: at == index and axis == len(dims(node.inputs[at])) - 1 > 0


def _items(count: int) -> Labels:
    return tuple(("item", axis) for axis in range(count))


def _into_segments(node: Node) -> Signature:
    items = _items(len(dims(node.inputs[1])))
    rest = tuple(range(len(dims(node.inputs[0])) - len(items)))
    return Signature((None, *rest), {0: items + rest, 1: items})


def _segment_sizes(count: int) -> Callable[[Node], Sequence[Optional[Size]]]:
    def sizes(node: Node) -> Sequence[Optional[Size]]:
        value = node.inputs[count].value if count < len(node.inputs) else None
        rest = dims(node.inputs[0])[len(dims(node.inputs[1])) :]
        return [None if value is None else value.flat[0], *rest]

    return sizes


def _segmenting(s: Sample, op: Any) -> Any:
    places, values = listed(s)
    values = values[:, None] * s.weight(2)
    if not op.__name__.startswith("Unsorted"):
        return op(values, places[:, 0])
    offsets = 2 * tf.range(s.size)[:, None] + s.ids(2, 3)
    pooled = tf.reshape(op(s.floats(3, 2), offsets, 2 * s.size), [-1, 2, 2])
    return op(values, places[:, 0], s.size), tf.clip_by_value(pooled, -9, 9)


def _define_segments(types: str, **facts: Any) -> None:
    _define(
        types,
        _into_segments,
        _segmenting,
        shape=_segment_sizes(2),
        sizing=(2,),
        places=_scatters(1, 0),
        own_places=lambda node, batch: own_rows.by_offsets(node, batch, node),
        **facts,
    )


_SUMS: Dict[str, Any] = {"traits": Trait.SUMS, "keeps_zero": first}
_define_segments("SegmentSum UnsortedSegmentSum", background=lambda node: 0, **_SUMS)
_define_segments(
    """SegmentMax SegmentMean SegmentMin UnsortedSegmentMax UnsortedSegmentMin
    UnsortedSegmentProd"""
)


def _bag(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """These ops gather the rows of a table, and then sum them."""
    found = _scatters(2, 1)(node, layout, batch)
    items = found and found.inputs[1]
    if found and items and placing.is_distinct_place(node.inputs[1]):
        return found._replace(inputs={**found.inputs, **placing.among_distinct(node, items).inputs})
    return found


def _rows_by_item(
    meeting: Meeting, ids: tf.Tensor, rows: tf.Tensor, listing: Listing, scales: Any
) -> Rows:
    """Each item adds its place's row of `rows`, times its scale, to the row `ids` of a table."""
    examples, node = meeting.examples, meeting.node
    row_count = sizes_for(meeting.operand)[_row_axis(node)]
    if meeting.unfolding.layout.is_plain:
        own = examples.stacked(rows, meeting.unfolding, [[1]])
        owners = tf.minimum(tf.cast(listing.places(), tf.int32), examples.count - 1)
        return Bags(ids, scales, owners, tf.squeeze(own, 1), row_count)
    within = placing.places_of(node, meeting.unfolding.layout, examples.size)
    by_item = Unfolding(0, 1, 1, layout=Layout(0, items=Items(listing, within)))
    # Padding these few numbers costs less than padding the rows that they pick.
    numbers = ids, listing.places(), scales
    ids, places, scales = (examples.stacked(each, by_item, []) for each in numbers)
    values = tf.gather(tf.pad(rows, [[0, 1], [0, 0]]), places)
    values = tf.math.multiply_no_nan(values, tf.expand_dims(scales, 2))
    return Rows(tf.cast(ids, tf.int64), values, row_count)


def _row_axis(node: Node) -> int:
    return int(bool(node.attr("adjoint_b")))


def _define_bag(name: str, power: float) -> None:
    def form(meeting: Meeting) -> Form:
        ids, segments = map(tensor_of, meeting.node.inputs[1:3])
        rows = as_matrix(widened(meeting.cotangent))
        scales = tf.ones_like(segments, rows.dtype)
        if power:
            counts = tf.unsorted_segment_sum(scales, segments, tf.shape(rows)[0])
            rows = scale_rows(rows, tf.maximum(counts, 1) ** -power)
        table = _rows_by_item(meeting, ids, rows, listing_of(meeting.node.inputs[2], None), scales)
        return arranged(table, meeting.operand, range(meeting.operand.rank or 0))

    def signature(node: Node) -> Signature:
        rest = tuple(range(len(dims(node.inputs[0])) - 1))
        return Signature((None, *rest), {0: ("row", *rest), 1: ("item",), 2: ("item",)})

    def example(s: Sample, op: Any) -> Any:
        places, _ = listed(s)
        segments = tf.cast(places[:, 0], tf.int32)
        ids, count = tf.gather_nd(s.ids(3, 3), places), [s.size] * op.__name__.endswith("Segments")
        distinct, found = tf.unique(ids)
        tables = [(s.weight(3, 2), ids), (tf.gather(s.weight(3, 2), distinct), found)]
        return [op(*pair, segments, *count) for pair in tables]

    _define(
        f"SparseSegment{name} SparseSegment{name}WithNumSegments",
        signature,
        example,
        attributes="sparse_gradient",
        shape=_segment_sizes(3),
        sizing=(3,),
        places=_bag,
        from_start=lambda node, index, axis: index == 0,
        rules={0: Rule(form, lambda node, index: None not in node.static_shape[1:])},
    )


_define_bag("Sum", 0)
_define_bag("Mean", 1)
_define_bag("SqrtN", 0.5)


def _sparse_product(node: Node) -> Signature:
    dense = ("column", "sum") if node.attr("adjoint_b") else ("sum", "column")
    return Signature((None, "column"), {0: ("item", None), 1: ("item",), 3: dense})


def _rows_of_a_product(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if layout.axis:
        return None
    within = placing.places_of(node, layout, batch)
    return placing.scattered(node, 0, int(node.attr("adjoint_a")), [1], within, batch)


def _dense_factor(meeting: Meeting) -> Form:
    node, own = meeting.node, int(meeting.node.attr("adjoint_a"))
    indices, values = map(tensor_of, node.inputs[:2])
    rows, scales = widened(meeting.cotangent), widened(values)
    table = _rows_by_item(
        meeting, indices[:, 1 - own], rows, listing_of(node.inputs[0], own), scales
    )
    return arranged(table, meeting.operand, [_row_axis(node), 1 - _row_axis(node)])


def _multiplying(s: Sample, op: Any) -> Any:
    (places, values), shape = listed(s), tf.cast([s.size, 3], tf.int64)
    swapped = tf.stack([places[:, 1], places[:, 0]], 1)
    return (
        op(places, values, shape, s.weight(3, 2)),
        op(swapped, values, tf.reverse(shape, [0]), s.weight(2, 3), adjoint_a=True, adjoint_b=True),
    )


_define(
    "SparseTensorDenseMatMul",
    _sparse_product,
    _multiplying,
    attributes="adjoint_a adjoint_b",
    sizing=(2,),
    places=_rows_of_a_product,
    from_start=_columns(0),
    rules={3: Rule(_dense_factor)},
)


def _define_scatter(
    types: str, example: Example, index: int, updates: int, base: Optional[int] = None, **facts: Any
) -> None:
    def signature(node: Node) -> Signature:
        *leading, depth = dims(node.inputs[index])
        if not isinstance(depth, int):
            raise UnknownAxes
        items, rest = _items(len(leading)), tuple(range(depth, output_rank(node)))
        inputs = {index: (*items, None), updates: items + rest}
        whole = {} if base is None else {base: (*[None] * depth, *rest)}
        return Signature((*[None] * depth, *rest), {updates: inputs[updates], **inputs, **whole})

    def places(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
        found = _scatters(index, updates, has_columns=True)(node, layout, batch)
        if found is None or base is None:
            return found
        return found._replace(inputs={**found.inputs, base: layout})

    _define(types, signature, example, places=places, **facts)


def _scattering(s: Sample, op: Any) -> Any:
    places, values = listed(s)
    if op.__name__ != "ScatterNd":
        return op(s.floats(3), places, values)
    rows = tf.tile(tf.range(s.size)[:, None], [1, 3])
    copied = op(tf.stack([rows, s.ids(4, 3)], 2), s.floats(3, 2), [s.size, 4, 2])
    return op(places, values, tf.cast([s.size, 3], tf.int64)), copied


_define_scatter(
    "ScatterNd",
    _scattering,
    index=0,
    updates=1,
    attributes="bad_indices_policy",
    shape=lambda node: entries(node.inputs[2]),
    sizing=(2,),
    background=lambda node: 0,
    **_SUMS,
)
_define_scatter(
    "TensorScatterAdd TensorScatterSub TensorScatterUpdate",
    _scattering,
    index=1,
    updates=2,
    base=0,
    attributes="bad_indices_policy",
    shape=lambda node: dims(node.inputs[0]),
)


def _to_dense(node: Node) -> Signature:
    values = _items(len(dims(node.inputs[2])))
    return Signature(
        (None,) * output_rank(node), {0: ("item", None), 2: values and ("item",), 3: ()}
    )


_define(
    "SparseToDense",
    _to_dense,
    lambda s, op: op(listed(s)[0], tf.cast([s.size, 3], tf.int64), 1.0, 0.5),
    attributes="validate_indices",
    shape=lambda node: entries(node.inputs[1]),
    sizing=(1,),
    places=lambda node, *rest: _scatters(0, *[2] * len(dims(node.inputs[2])), has_columns=True)(
        node, *rest
    ),
    from_start=_columns(0),
    background=lambda node: constant_in(node.inputs[3]),
)


def _sizes_of_a_sum(node: Node) -> Sequence[Optional[Size]]:
    sizes = entries(node.inputs[2])
    summed = axes(node.inputs[3], len(sizes))
    kept = [1 if axis in summed else size for axis, size in enumerate(sizes)]
    return [size for axis, size in enumerate(kept) if node.attr("keep_dims") or axis not in summed]


def _sparse_sum(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if layout.axis or 0 in axes(node.inputs[3], len(entries(node.inputs[2]))):
        return None
    return placing.scattered(node, 0, 0, [1], placing.places_of(node, layout, batch), batch)


def _summing(s: Sample, op: Any) -> tf.Tensor:
    return tf.reshape(op(*listed(s), tf.cast([s.size, 3], tf.int64), [1]), [-1])


_define(
    "SparseReduceSum",
    lambda node: Signature((None,), {0: ("item", None), 1: ("item",)}, any_rank=True),
    _summing,
    attributes="keep_dims",
    sizing=(2,),
    shape=_sizes_of_a_sum,
    places=_sparse_sum,
)


def _counts(node: Node) -> Signature:
    """A vector's entries are counted together, and a matrix's row by row."""
    ids = labels(node.inputs[0])
    if not 0 < len(ids) <= 1 + (node.kind == "DenseBincount"):
        raise UnknownAxes
    return Signature((*ids[:-1], None), dict.fromkeys([0, *_weights_of_counts(node)], ids))


def _weights_of_counts(node: Node) -> List[int]:
    return [2] if node.inputs[2].tensor.shape.num_elements() != 0 else []


def _counted(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    is_flat = node.inputs[0].rank == 1
    return _scatters(0, *_weights_of_counts(node))(node, layout, batch) if is_flat else None


def _counting(s: Sample, op: Any) -> Any:
    by_row = op(tf.cast(listed(s)[0][:, 0], tf.int32), s.size, tf.zeros([0]))
    return by_row if op.__name__ == "Bincount" else (by_row, op(s.ids(4, 3), 4, tf.zeros([0])))


_define(
    "Bincount DenseBincount",
    _counts,
    _counting,
    attributes="binary_output",
    sizing=(1,),
    places=_counted,
)


def _from_ragged(node: Node) -> Signature:
    rest = tuple(range(len(dims(node.inputs[1])) - 1))
    parts = dict.fromkeys(range(3, len(node.inputs)), ())
    return Signature((None, None, *rest), {1: ("item", *rest), 2: (), **parts})


def _ragged_rows(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    kinds = [kind.decode() for kind in node.attr("row_partition_types", [b"ROW_SPLITS"])]
    within = placing.places_of(node, layout, batch)
    if layout.axis == 0 and kinds == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        found = placing.scattered(node, 4, None, [1], within, batch)
        return found and found._replace(inputs={**found.inputs, 3: None})
    if layout.axis or kinds != ["ROW_SPLITS"]:
        return None
    splits = node.inputs[3]
    listing = Listing(
        ("rows", key_of(splits)),
        dims(node.inputs[1])[0],
        lambda: tf.ragged.row_splits_to_segment_ids(splits.tensor),
    )
    inputs = {1: Layout(0, items=Items(listing, within)), 3: None}
    return ragged.by_splits(splits, within)._replace(inputs=inputs)


def _padding_rows(s: Sample, op: Any) -> tf.Tensor:
    lengths = 1 + s.ids(3)
    values = tf.boolean_mask(s.floats(3), tf.sequence_mask(lengths, 3))
    splits = tf.concat([[0], tf.cumsum(lengths)], 0)
    if op.__name__ == PADDED_ROWS:
        return tf.reduce_sum(tf.RaggedTensor.from_row_splits(values, splits).to_tensor(), 1)
    return op([s.size, 3], values, 0.0, [splits], ["ROW_SPLITS"])


_define(
    f"{PADDED_ROWS} RaggedTensorToTensor",
    _from_ragged,
    _padding_rows,
    attributes="row_partition_types",
    sizing=(0,),
    places=_ragged_rows,
    from_start=lambda node, index, axis: index > 2,
    background=lambda node: constant_in(node.inputs[2]),
)
