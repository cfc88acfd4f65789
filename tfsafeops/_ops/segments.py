"""Segment reductions and sparse products."""

from typing import Any, Optional, Sequence

from tfsafeops._forms.form import Form
from tfsafeops._forms.itemised import Bags, ItemisedRows
from tfsafeops._forms.rows import Rows
from tfsafeops._graph.layout import Layout, Listing
from tfsafeops._graph.node import Node, dims, sizes_for, tensor_of
from tfsafeops._graph.shapes import as_matrix, scale_or_drop_rows, scale_rows, widened
from tfsafeops._graph.signature import Signature
from tfsafeops._graph.size import Size
from tfsafeops._ops import own_rows, placing
from tfsafeops._ops.coordinates import IndexPath, column_behind, listing_of
from tfsafeops._ops.lookups import PADDED_SEGMENTS
from tfsafeops._ops.loops import number_in
from tfsafeops._ops.placing import by_coordinates, is_a_rank
from tfsafeops._ops.products import arranged
from tfsafeops._ops.record import Placing, Rule, SharedInput, Trait, family
from tfsafeops._ops.sample import Sample
from tfsafeops._ops.scatters import SUMMING, define_scatter, item_labels
from tfsafeops._tf import tf


def _into_segments(node: Node) -> Signature:
    items = item_labels(len(dims(node.inputs[1])))
    rest = tuple(range(len(dims(node.inputs[0])) - len(items)))
    return Signature((None, *rest), {0: items + rest, 1: items})


def _segment_sizes(node: Node) -> Sequence[Optional[Size]]:
    """The last input may say how many segments there are."""
    has_count = node.kind.startswith("Unsorted") or node.kind.endswith("WithNumSegments")
    count = number_in(node.inputs[-1]) if has_count else None
    return [count, *dims(node.inputs[0])[len(dims(node.inputs[1])) :]]


def _segmenting(s: Sample, op: Any) -> Any:
    places, values, _ = s.sparse()
    values = values[:, None] * s.weight(2)
    if not op.__name__.startswith("Unsorted"):
        return op(values, places[:, 0])
    offsets = 2 * tf.range(s.size)[:, None] + s.ids(2, 3)
    pooled = tf.reshape(op(s.floats(3, 2), offsets, 2 * s.size), [-1, 2, 2])
    return op(values, places[:, 0], s.size), tf.clip_by_value(pooled, -9, 9)


_define_segments = family(
    _into_segments,
    Trait.SCATTERS,
    shape=_segment_sizes,
    sizing=(2,),
    places=by_coordinates(1, 0),
    own_places=lambda node, batch: own_rows.by_offsets(node, batch, node),
)
_define_segments("SegmentSum UnsortedSegmentSum", _segmenting, Trait.SUMS, **SUMMING)
_define_segments(
    "SegmentMax SegmentMean SegmentMin UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd",
    _segmenting,
)


def _lengths(s: Sample, op: Any) -> tf.Tensor:
    places = tf.where(s.ids(2, 3) > 0)
    lengths = tf.segment_max(places[:, 1] + 1, places[:, 0])
    return tf.to_float(tf.concat([lengths, tf.zeros([s.size - tf.size(lengths)], tf.int64)], 0))


define_scatter(
    PADDED_SEGMENTS,
    _into_segments,
    _lengths,
    places=by_coordinates(1, 0),
    background=lambda node: 0,
)


def _bag(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """These ops gather the rows of a table, and then sum them."""
    found = by_coordinates(2, 1)(node, layout, batch)
    items = found and found.inputs[1]
    if found and items and placing.is_distinct_place(node.inputs[1]):
        return found._replace(inputs={**found.inputs, **placing.among_distinct(node, items).inputs})
    return found


def _shape_of_filled_rows(node: Node) -> Optional[Node]:
    """Where no row is empty, there is a segment for each."""
    uses = IndexPath(node, node.inputs[2], None).uses
    is_rows = uses[-1].coordinates.kind == "SparseFillEmptyRows" and uses[-1].column == 0
    is_copy = all(column_behind(*use[1:]) for use in uses[:-1])
    return uses[-1].coordinates.inputs[2] if is_rows and is_copy and len(node.inputs) == 3 else None


def _rows_by_item(
    shared_input: SharedInput, ids: tf.Tensor, rows: tf.Tensor, listing: Listing, scales: Any
) -> Rows:
    """Each item adds its place's row of `rows`, times its scale, to the row `ids` of a table."""
    examples, node = shared_input.examples, shared_input.node
    row_count = sizes_for(shared_input.operand)[_row_axis(node)]
    if shared_input.unfolding.layout.is_plain:
        own = examples.stacked(rows, shared_input.unfolding, [[1]])
        owners = tf.minimum(tf.cast(listing.places(), tf.int32), examples.count - 1)
        return Bags(ids, scales, owners, tf.squeeze(own, 1), row_count)
    within = placing.places_of(node, shared_input.unfolding.layout, examples.size)
    places = tf.reshape(listing.places(), [-1])
    values = scale_or_drop_rows(tf.gather(rows, places), scales)
    items = tf.reshape(tf.cast(ids, tf.int64), [-1]), values
    sample = tf.zeros([examples.count], rows.dtype)
    return ItemisedRows(items, examples.owners(places, within), sample, row_count)


def _row_axis(node: Node) -> int:
    return int(bool(node.attr("adjoint_b")))


def _bag_axes(node: Node) -> Signature:
    rest = tuple(range(len(dims(node.inputs[0])) - 1))
    return Signature((None, *rest), {0: ("row", *rest), 1: ("item",), 2: ("item",)})


def _table_of_bags(shared_input: SharedInput) -> Form:
    node, rows = shared_input.node, as_matrix(widened(shared_input.cotangent))
    ids, segments = map(tensor_of, node.inputs[1:3])
    scales = tf.ones_like(segments, rows.dtype)
    if "Sum" not in node.kind:
        counts = tf.unsorted_segment_sum(scales, segments, tf.shape(rows)[0])
        rows = scale_rows(rows, tf.maximum(counts, 1) ** (-1 if "Mean" in node.kind else -0.5))
    table = _rows_by_item(shared_input, ids, rows, listing_of(node.inputs[2], None), scales)
    return arranged(table, shared_input.operand, range(shared_input.operand.rank or 0))


def _bagging(s: Sample, op: Any) -> Any:
    places = s.sparse()[0]
    ids, segments = tf.gather_nd(s.ids(3, 3), places), tf.cast(places[:, 0], tf.int32)
    distinct, found = tf.unique(ids)
    tables = [(s.weight(3, 2), ids), (tf.gather(s.weight(3, 2), distinct), found)]
    return [op(*pair, segments, num_segments=s.size) for pair in tables]


define_scatter(
    """SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN SparseSegmentSumWithNumSegments
    SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments""",
    _bag_axes,
    _bagging,
    attributes="sparse_gradient",
    shape=_segment_sizes,
    sizing=(3,),
    places=_bag,
    rows_from=_shape_of_filled_rows,
    from_start=lambda node, index, axis: index == 0,
    rules={0: Rule(_table_of_bags, lambda node, index: None not in node.static_shape[1:])},
)


def _sparse_product(node: Node) -> Signature:
    dense = ("column", "sum") if node.attr("adjoint_b") else ("sum", "column")
    return Signature((None, "column"), {0: ("item", None), 1: ("item",), 3: dense})


def _rows_of_a_product(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if layout.axis:
        return None
    within = placing.places_of(node, layout, batch)
    return placing.scattered(node, 0, int(node.attr("adjoint_a")), [1], within, batch)


def _dense_factor(shared_input: SharedInput) -> Form:
    node, own = shared_input.node, int(shared_input.node.attr("adjoint_a"))
    ids, scales = shared_input.value(0)[:, 1 - own], widened(shared_input.value(1))
    rows = widened(shared_input.cotangent)
    table = _rows_by_item(shared_input, ids, rows, listing_of(node.inputs[0], own), scales)
    return arranged(table, shared_input.operand, [_row_axis(node), 1 - _row_axis(node)])


def _multiplying(s: Sample, op: Any) -> Any:
    places, values, shape = s.sparse()
    swapped = tf.stack([places[:, 1], places[:, 0]], 1)
    return (
        op(places, values, shape, s.weight(3, 2)),
        op(swapped, values, tf.reverse(shape, [0]), s.weight(2, 3), adjoint_a=True, adjoint_b=True),
    )


define_scatter(
    "SparseTensorDenseMatMul",
    _sparse_product,
    _multiplying,
    attributes="adjoint_a adjoint_b",
    sizing=(2,),
    places=_rows_of_a_product,
    from_start=is_a_rank,
    rules={3: Rule(_dense_factor)},
)
