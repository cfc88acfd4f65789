"""Ops that make the coordinates and the values of a sparse tensor, row by row."""

from typing import Any, Callable, Dict, List, Optional, Tuple

import numpy as np

from tfsafeops._graph.layout import Items, Layout, Listing
from tfsafeops._graph.node import Node, dims, entries, integers, labels
from tfsafeops._graph.signature import Labels, Signature, UnknownAxes
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing, values
from tfsafeops._ops.coordinates import Route, list_key
from tfsafeops._ops.pools import by_row_splits, listed, rank_is_fixed
from tfsafeops._ops.record import (
    Claim,
    CoordinateUse,
    OpRecord,
    Placing,
    Trait,
    always,
    behind,
    define,
)
from tfsafeops._ops.sample import Example, Sample
from tfsafeops._tf import tf

# The positions of each sparse input's coordinates and values, and those of the dense inputs.
Operands = Tuple[List[Tuple[int, int]], List[int]]


def define_listing(
    types: str,
    example: Example,
    find_operands: Callable[[Node], Operands],
    shared: Tuple[int, ...] = (),
    lists: int = 2,
    **facts: Any,
) -> OpRecord:
    """The first `lists` outputs have the items, and output 0 has the row that each comes from.

    The inputs that are neither operands nor `shared` are shapes.
    """

    def signature(node: Node) -> Signature:
        sparse, dense = find_operands(node)
        read = [*(index for pair in sparse for index in pair), *dense]
        read += [index % len(node.inputs) for index in shared]
        inputs: Dict[int, Optional[Labels]] = {
            i: (None,) * len(labels(node.inputs[i])) for i in read
        }
        shapes = frozenset(range(len(node.inputs))) - set(read)
        return Signature((None,), inputs, ignored=shapes, any_rank=True)

    def places(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
        if layout.axis:
            return None
        own = placing.places_of(node, layout, batch)
        if node.tensor.value_index < lists:
            within, claims = _rows_of(node, own)
        elif node.tensor.dtype == tf.bool:  # a flag for each row
            within, claims = own, []
        else:
            return None
        sparse, dense = find_operands(node)
        rows = (
            []
            if node.tensor.value_index
            else [CoordinateUse(node, node, None if node.rank == 1 else 0)]
        )
        found = placing.each_scattered(node, sparse, 0, within, batch)
        return found and Placing(dict.fromkeys(dense, within), rows, claims=claims).joined(found)

    def from_start(node: Node, index: int, axis: int) -> bool:
        return axis == 1 and any(index == indices for indices, _ in find_operands(node)[0])

    return define(
        types,
        signature,
        example,
        traits=Trait.LISTS | Trait.SIZED_BY_VALUES,
        places=places,
        from_start=from_start,
        **facts,
    )


def _rows_of(node: Node, own: Layout) -> Tuple[Layout, List[Claim]]:
    rows = node.op.outputs[0]
    column = None if rows.shape.ndims == 1 else 0
    listing = Listing(
        list_key(node, column), dims(node)[0], lambda: rows if column is None else rows[:, 0]
    )
    if own.items is not None and own.items.listing == listing and own[1:3] == (1, 1):
        return own.items.within, []
    within = Layout(0) if own.items is None or own.items.listing.is_bounded else own.items.within
    return within, [Claim(Items(listing, within), own)]


def _summed(s: Sample, places: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.unsorted_segment_sum(tf.cast(values, tf.float32), places[:, 0], s.size)


def _sparse(s: Sample) -> List[tf.Tensor]:
    return [*listed(s), tf.cast([s.size, 3], tf.int64)]


def _filling(s: Sample, op: Any) -> Any:
    places = tf.where(s.ids(2, 2) > 0)
    values = tf.gather_nd(s.floats(2), places)
    filled = op(places, values, tf.cast([s.size, 2], tf.int64), 0.5)
    return _summed(s, *filled[:2]), filled[2]


def _one(node: Node) -> Operands:
    return [(0, 1)], []


def _several(node: Node) -> Operands:
    count, axis = node.attr("N"), node.attr("concat_dim", 1)
    rank = dims(node.inputs[0])[1] if axis < 0 else 0
    if not isinstance(rank, int) or axis + rank == 0:
        raise UnknownAxes
    dense = range(3 * count, 3 * count + len(node.attr("dense_types", [])))
    return [(index, count + index) for index in range(count)], list(dense)


def _crossing(s: Sample, op: Any) -> tf.Tensor:
    places, _, shape = _sparse(s)
    ids = [tf.cast(each, tf.int64) for each in (tf.gather_nd(s.ids(5, 3), places), s.ids(5, 2))]
    operands = [places], ids[:1], [shape], ids[1:]
    if op.__name__ == "SparseCross":
        return _summed(s, *op(*operands, True, 7, 1, tf.int64, tf.int64)[:2])
    return _summed(s, *op(*operands, 7, False, [1, 2])[:2])


def _splitting(s: Sample, op: Any) -> tf.Tensor:
    places, words, _ = op(tf.as_string(100 + s.ids(99)), "0")
    return _summed(s, places, tf.strings.length(words))


FILLED = define_listing(
    "SparseFillEmptyRows",
    _filling,
    _one,
    shared=(3,),
    rows_from=lambda node: node.inputs[2] if node.tensor.value_index == 2 else None,
)
define_listing("SparseReorder", lambda s, op: _summed(s, *op(*_sparse(s))), _one)
define_listing(
    "SparseConcat",
    lambda s, op: _summed(s, *op(*map(list, zip(_sparse(s), _sparse(s))), 1)[:2]),
    _several,
    attributes="concat_dim",
    shows=lambda node: node.inputs[2 * node.attr("N") : -1],
)
define_listing(
    "SparseAdd",
    lambda s, op: _summed(s, *op(*_sparse(s), *_sparse(s), 0.0)[:2]),
    lambda node: ([(0, 1), (3, 4)], []),
    shared=(6,),
)
define_listing("SparseCross", _crossing, _several, attributes="hashed_output num_buckets hash_key")
define_listing("SparseCrossHashed", _crossing, _several, shared=(-3, -2, -1))
define_listing(
    "StringSplit StringSplitV2",
    _splitting,
    lambda node: ([], [0]),
    shared=(1,),
    attributes="skip_empty maxsplit",
)


def _of_all_rows(node: Node) -> Operands:
    """With fewer rows, an example's position would decide whether its items stay."""
    if any(integers(node.inputs[3])):
        raise UnknownAxes
    if not _keeps_all(node):
        rows, kept = (entries(node.inputs[index])[0] for index in (2, 4))
        if kept is None or kept != rows:
            raise UnknownAxes
    return _one(node)


def _keeps_all(node: Node) -> bool:
    """A weighted indicator column slices to the whole shape, to drop ids outside it."""
    return behind(node.inputs[2]) is behind(node.inputs[4])


def _sliced_shape(node: Node) -> np.ndarray:
    if node.tensor.value_index != 2 or node.signature is None or not _keeps_all(node):
        raise UnknownAxes
    return values.array(entries(node.inputs[2]))


define_listing(
    "SparseSlice",
    lambda s, op: _summed(s, *op(*_sparse(s), [0, 0], tf.cast([s.size, 2], tf.int64))[:2]),
    _of_all_rows,
    value=_sliced_shape,
    shows=lambda node: [] if _keeps_all(node) else [node.inputs[4]],
)


def _scaled_by_row(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """The dense operand is shared, unless it has the sparse one's rank and several rows."""
    sizes = dims(node.inputs[3])
    if len(sizes) != dims(node.inputs[2])[0] or sizes[0] == 1:
        return Placing({}, Route(node, node.inputs[0], 0).uses)
    return placing.picked(node, [0], layout, batch, index=0, data=3)


def _scaling(s: Sample, op: Any) -> Any:
    places, values, shape = _sparse(s)
    factors = tf.constant([2.0, 3.0, 4.0]), 2 + tf.sin(s.floats(1))
    return [_summed(s, places, op(places, values, shape, each)) for each in factors]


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
    route = Route(node, indices, 0)
    within = route.lower(own)
    if within is None or dims(indices)[1] in (0, 1):
        return None
    rows = Listing(node, dims(node)[0], lambda: tf.sort(indices.tensor[:, 0]))
    return Placing({0: layout, 1: layout}, route.uses, claims=[Claim(Items(rows, within), own)])


def _normalising(s: Sample, op: Any) -> tf.Tensor:
    places, values, shape = _sparse(s)
    return _summed(s, places, tf.sin(op(places, values, shape)))


define(
    "SparseSoftmax",
    Signature(("item",), {0: ("item", None), 1: ("item",)}, across=frozenset({"item"})),
    _normalising,
    sizing=(2,),
    places=_in_order_of_rows,
    from_start=rank_is_fixed(0),
)


def _of_ragged_rows(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if layout.axis or node.tensor.value_index > 1 or [each.rank for each in node.inputs] != [1, 1]:
        return None
    within, claims = _rows_of(node, placing.places_of(node, layout, batch))
    rows = [] if node.tensor.value_index else [CoordinateUse(node, node, 0)]
    return by_row_splits(node, 0, 1, within)._replace(uses=rows, claims=claims)


def _listing_rows(s: Sample, op: Any) -> tf.Tensor:
    lengths = 1 + s.ids(3)
    items = tf.boolean_mask(s.floats(3), tf.sequence_mask(lengths, 3))
    return _summed(s, *op([tf.to_int64(tf.concat([[0], tf.cumsum(lengths)], 0))], items)[:2])


define(
    "RaggedTensorToSparse",
    Signature((None,), {0: (None,), 1: (None,)}, any_rank=True),
    _listing_rows,
    traits=Trait.LISTS | Trait.SIZED_BY_VALUES,
    places=_of_ragged_rows,
)


def _reshaping(s: Sample, op: Any) -> tf.Tensor:
    places, values, shape = _sparse(s)
    return _summed(s, op(places, shape, tf.cast([s.size, -1], tf.int64))[0], values)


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
    lambda s, op: _summed(s, *listed(s)),
    traits=Trait.SIZED_BY_VALUES | Trait.SUMS,
    keeps_zero=all,
    places=placing.flagged,
)
UNIQUE = define(
    "Unique",
    lambda node: Signature((None,), {}),
    lambda s, op: tf.reshape(_looked_up(s, *op(tf.reshape(s.ids(3, 2), [-1]))), [-1, 2, 2]),
    traits=Trait.SIZED_BY_VALUES,
    shape=lambda node: dims(node.inputs[0]) if node.tensor.value_index else [None],
    places=placing.before_distinct,
)


def _looked_up(s: Sample, distinct: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.gather(s.weight(3, 2), distinct), places)
