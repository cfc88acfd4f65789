"""Ops that make the coordinates and the values of a sparse tensor, row by row."""

from typing import Any, List, Optional, Tuple

import numpy as np

from tfsafeops._graph.layout import Items, Layout, Listing
from tfsafeops._graph.node import Node, dims, entries, integers, labels
from tfsafeops._graph.signature import Signature, UnknownAxes
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing, values
from tfsafeops._ops.coordinates import IndexPath, list_key
from tfsafeops._ops.placing import inputs_named
from tfsafeops._ops.record import (
    Claim,
    CoordinateUse,
    Placing,
    Trait,
    always,
    behind,
    define,
    family,
)
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import tf


def _listing(node: Node) -> Signature:
    shapes = frozenset(inputs_named(node, "shape", "shapes", "start", "size"))
    read = {i: (None,) * len(dims(each)) for i, each in enumerate(node.inputs) if i not in shapes}
    return Signature((None,), dict(read), ignored=shapes, any_rank=True)


def _listed(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """Output 0 has the row that each item comes from. Any input that is not named is shared."""
    if layout.axis:
        return None
    own = placing.places_of(node, layout, batch)
    if node.tensor.value_index < 2 or node.tensor.dtype.is_floating:  # an entry for each item
        within, claims = _rows_of(node, own)
    elif node.tensor.dtype == tf.bool:  # a flag for each row
        within, claims = own, []
    else:
        return None
    sparse = zip(inputs_named(node, "indices"), inputs_named(node, "values"))
    dense = dict.fromkeys(inputs_named(node, "input", "dense_inputs", "true_classes"), within)
    found = placing.each_scattered(node, sparse, 0, within, batch)
    return found and Placing(
        {**dense, **found.inputs},
        [*_own_rows(node), *found.uses],
        found.lists,
        [*claims, *found.claims],
    )


def _own_rows(node: Node) -> List[CoordinateUse]:
    column = None if node.rank == 1 else 0
    return [] if node.tensor.value_index else [CoordinateUse(node, node, column)]


def _rows_of(node: Node, own: Layout) -> Tuple[Layout, List[Claim]]:
    rows = node.op.outputs[0]
    column = None if rows.shape.ndims == 1 else 0
    listing = Listing(
        list_key(node, column), dims(node)[0], lambda: rows if column is None else rows[:, 0]
    )
    proved = own.places_listed_by(listing.key)
    if proved:
        return proved, []
    within = Layout(0) if own.items is None or own.items.listing.is_bounded else own.items.within
    return within, [Claim(Items(listing, within), own)]


def _filling(s: Sample, op: Any) -> Any:
    places = tf.where(s.ids(2, 2) > 0)
    values = tf.gather_nd(s.floats(2), places)
    filled = op(places, values, s.shape(2), 0.5)
    return s.row_sums(*filled), filled[2]


def _side_by_side(node: Node) -> Signature:
    axis = node.attr("concat_dim")
    rank = dims(node.inputs[0])[1] if axis < 0 else 0
    if not isinstance(rank, int) or axis + rank == 0:
        raise UnknownAxes
    return _listing(node)


def _crossing(s: Sample, op: Any) -> tf.Tensor:
    places, _, shape = s.sparse()
    ids = [tf.cast(each, tf.int64) for each in (tf.gather_nd(s.ids(5, 3), places), s.ids(5, 2))]
    operands = [places], ids[:1], [shape], ids[1:]
    if op.__name__ == "SparseCross":
        return s.row_sums(*op(*operands, True, 7, 1, tf.int64, tf.int64))
    return s.row_sums(*op(*operands, 7, False, [1, 2]))


def _splitting(s: Sample, op: Any) -> tf.Tensor:
    places, words, _ = op(tf.as_string(100 + s.ids(99)), "0")
    return s.row_sums(places, tf.strings.length(words))


define_listing = family(
    _listing,
    Trait.LISTS | Trait.SIZED_BY_VALUES,
    places=_listed,
    from_start=lambda node, index, axis: axis == 1 and index in inputs_named(node, "indices"),
)
define_listing("SparseReorder", lambda s, op: s.row_sums(*op(*s.sparse())))
define_listing("SparseAdd", lambda s, op: s.row_sums(*op(*s.sparse(), *s.sparse(), 0.0)))
define_listing("SparseCross SparseCrossHashed", _crossing)
define_listing("StringSplit StringSplitV2", _splitting, attributes="skip_empty maxsplit")
define_listing(
    "SparseFillEmptyRows",
    _filling,
    rows_from=lambda node: node.inputs[2] if node.tensor.value_index == 2 else None,
)
define_listing(
    "SparseConcat",
    lambda s, op: s.row_sums(*op(*map(list, zip(s.sparse(), s.sparse())), 1)),
    axes=_side_by_side,
    shows=lambda node: node.inputs[2 * node.attr("N") : -1],
)


def _of_all_rows(node: Node) -> Signature:
    """With fewer rows, an example's position would decide whether its items stay."""
    if any(integers(node.inputs[3])):
        raise UnknownAxes
    if not _keeps_all(node):
        rows, kept = (entries(node.inputs[index])[0] for index in (2, 4))
        if kept is None or kept != rows:
            raise UnknownAxes
    return _listing(node)


def _keeps_all(node: Node) -> bool:
    """A weighted indicator column slices to the whole shape, to drop ids outside it."""
    return behind(node.inputs[2]) is behind(node.inputs[4])


def _sliced_shape(node: Node) -> np.ndarray:
    if node.tensor.value_index != 2 or node.signature is None or not _keeps_all(node):
        raise UnknownAxes
    return values.array(entries(node.inputs[2]))


define_listing(
    "SparseSlice",
    lambda s, op: s.row_sums(*op(*s.sparse(), [0, 0], s.shape(2))),
    axes=_of_all_rows,
    value=_sliced_shape,
    shows=lambda node: [] if _keeps_all(node) else [node.inputs[4]],
)


def _scaled_by_row(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """The dense operand is shared, unless it has the sparse one's rank and several rows."""
    sizes = dims(node.inputs[3])
    if len(sizes) != dims(node.inputs[2])[0] or sizes[0] == 1:
        return Placing({}, IndexPath(node, node.inputs[0], 0).uses)
    return placing.picked(node, [0], layout, batch, index=0, data=3)


def _scaling(s: Sample, op: Any) -> Any:
    places, values, shape = s.sparse()
    factors = tf.constant([2.0, 3.0, 4.0]), 2 + tf.sin(s.floats(1))
    return [s.row_sums(places, op(places, values, shape, each)) for each in factors]


define(
    "SparseDenseCwiseDiv SparseDenseCwiseMul",
    Signature(("item",), {0: ("item", None), 1: ("item",), 3: ()}),
    _scaling,
    sizing=(2,),
    places=_scaled_by_row,
    from_start=always,
)


def _in_order_of_rows(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """The op sorts the items, so a run confirms that none changes hands."""
    indices, own = node.inputs[0], placing.places_of(node, layout, batch)
    path = IndexPath(node, indices, 0)
    within = path.lower(own)
    if within is None or dims(indices)[1] in (0, 1):
        return None
    rows = Listing(node, dims(node)[0], lambda: tf.sort(indices.tensor[:, 0]))
    return Placing({0: layout, 1: layout}, path.uses, claims=[Claim(Items(rows, within), own)])


def _normalising(s: Sample, op: Any) -> tf.Tensor:
    places, values, shape = s.sparse()
    return s.row_sums(places, tf.sin(op(places, values, shape)))


define(
    "SparseSoftmax",
    Signature(("item",), {0: ("item", None), 1: ("item",)}, across=frozenset({"item"})),
    _normalising,
    sizing=(2,),
    places=_in_order_of_rows,
    from_start=placing.is_a_rank,
)


def _of_ragged_rows(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if layout.axis or node.tensor.value_index > 1 or [each.rank for each in node.inputs] != [1, 1]:
        return None
    within, claims = _rows_of(node, placing.places_of(node, layout, batch))
    return placing.by_row_splits(node, 0, 1, within)._replace(uses=_own_rows(node), claims=claims)


def _listing_rows(s: Sample, op: Any) -> tf.Tensor:
    items, splits = s.ragged()
    return s.row_sums(*op([tf.to_int64(splits)], items))


define_listing("RaggedTensorToSparse", _listing_rows, places=_of_ragged_rows)


def _reshaping(s: Sample, op: Any) -> tf.Tensor:
    places, values, shape = s.sparse()
    return s.row_sums(op(places, shape, s.shape(-1))[0], values)


def _reshaped(node: Node) -> Signature:
    if node.tensor.value_index:
        return Signature((None,), {1: (None,), 2: (None,)}, ignored=frozenset({0}))
    return Signature(("item", None), {0: ("item", None)}, ignored=frozenset({1, 2}))


def _new_shape(node: Node) -> np.ndarray:
    if not node.tensor.value_index:
        raise UnknownAxes
    return values.array(values.sizes_in(node.inputs[2]))


define(
    "SparseReshape",
    _reshaped,
    _reshaping,
    value=_new_shape,
    from_start=lambda node, index, axis: index == 0,
    # Whoever reads the rows claims that they stay. Then only a second axis can move the columns.
    shows=lambda node: [shape for shape in node.inputs[1:] if shape.dims not in ((1,), (2,))],
)
WHERE = define(
    "Where",
    lambda node: Signature((None, None), {0: labels(node.inputs[0])}),
    lambda s, op: s.row_sums(*s.sparse()),
    Trait.SIZED_BY_VALUES | Trait.SUMS,
    keeps_zero=all,
    places=placing.flagged,
)


def _looking_up_once(s: Sample, op: Any) -> tf.Tensor:
    distinct, places = op(tf.reshape(s.ids(3, 2), [-1]))
    return tf.reshape(tf.gather(tf.gather(s.weight(3, 2), distinct), places), [-1, 2, 2])


UNIQUE = define(
    "Unique",
    lambda node: Signature((None,), {}),
    _looking_up_once,
    Trait.SIZED_BY_VALUES,
    shape=lambda node: dims(node.inputs[0]) if node.tensor.value_index else [None],
    places=placing.before_distinct,
)
