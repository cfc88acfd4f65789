"""Ops that make a dense tensor of coordinates and values."""

from typing import Any, List, Optional, Sequence

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, axes, dims, entries, labels, output_rank
from tfsafeops._graph.signature import Signature, UnknownAxes
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing
from tfsafeops._ops.lookups import PADDED_ROWS
from tfsafeops._ops.pools import (
    SUMMING,
    by_coordinates,
    by_row_splits,
    define_pool,
    item_labels,
    listed,
    rank_is_fixed,
)
from tfsafeops._ops.record import Placing
from tfsafeops._ops.sample import Example, Sample
from tfsafeops._ops.sources import constant_in
from tfsafeops._tf import tf


def _define_scatter(
    types: str, example: Example, index: int, updates: int, base: Optional[int] = None, **facts: Any
) -> None:
    def signature(node: Node) -> Signature:
        *leading, depth = dims(node.inputs[index])
        if not isinstance(depth, int):
            raise UnknownAxes
        items, rest = item_labels(len(leading)), tuple(range(depth, output_rank(node)))
        inputs = {updates: items + rest, index: (*items, None)}  # in the order of `keeps_zero`
        whole = {} if base is None else {base: (*[None] * depth, *rest)}
        return Signature((*[None] * depth, *rest), {**inputs, **whole})

    def places(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
        found = by_coordinates(index, updates, has_columns=True)(node, layout, batch)
        if found is None or base is None:
            return found
        return found._replace(inputs={**found.inputs, base: layout})

    define_pool(types, signature, example, places=places, **facts)


def _scattering(s: Sample, op: Any) -> Any:
    places, values = listed(s)
    if op.__name__ == "SparseTensorDenseAdd":
        return op(places, values, tf.cast([s.size, 3], tf.int64), s.floats(3))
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
    **SUMMING,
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
_define_scatter(
    "SparseTensorDenseAdd",
    _scattering,
    index=0,
    updates=1,
    base=3,
    shape=lambda node: dims(node.inputs[3]),
    sizing=(2,),
)


def _to_dense(node: Node) -> Signature:
    values = item_labels(len(dims(node.inputs[2])))
    return Signature(
        (None,) * output_rank(node), {0: ("item", None), 2: values and ("item",), 3: ()}
    )


def _made_dense(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    values = [2] if dims(node.inputs[2]) else []  # or else one number for all
    return by_coordinates(0, *values, has_columns=True)(node, layout, batch)


def _filling_in(s: Sample, op: Any) -> Any:
    (places, values), shape = listed(s), tf.cast([s.size, 4], tf.int64)
    return op(places, shape, 1.0, 0.5), op(places, shape, tf.stop_gradient(values), -1.0)


define_pool(
    "SparseToDense",
    _to_dense,
    _filling_in,
    attributes="validate_indices",
    shape=lambda node: entries(node.inputs[1]),
    sizing=(1,),
    places=_made_dense,
    from_start=rank_is_fixed(0),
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


define_pool(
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
    return by_coordinates(0, *_weights_of_counts(node))(node, layout, batch) if is_flat else None


def _counting(s: Sample, op: Any) -> Any:
    by_row = op(tf.cast(listed(s)[0][:, 0], tf.int32), s.size, tf.zeros([0]))
    return by_row if op.__name__ == "Bincount" else (by_row, op(s.ids(4, 3), 4, tf.zeros([0])))


define_pool(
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
    return by_row_splits(node, 3, 1, within)


def _padding_rows(s: Sample, op: Any) -> tf.Tensor:
    lengths = 1 + s.ids(3)
    values = tf.boolean_mask(s.floats(3), tf.sequence_mask(lengths, 3))
    splits = tf.concat([[0], tf.cumsum(lengths)], 0)
    if op.__name__ == PADDED_ROWS:
        return tf.reduce_sum(tf.RaggedTensor.from_row_splits(values, splits).to_tensor(), 1)
    return op([s.size, 3], values, 0.0, [splits], ["ROW_SPLITS"])


define_pool(
    f"{PADDED_ROWS} RaggedTensorToTensor",
    _from_ragged,
    _padding_rows,
    attributes="row_partition_types",
    sizing=(0,),
    places=_ragged_rows,
    from_start=lambda node, index, axis: index > 2,
    background=lambda node: constant_in(node.inputs[2]),
)
