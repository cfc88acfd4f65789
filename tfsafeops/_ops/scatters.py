"""Ops that make a dense tensor of coordinates and values."""

import functools
from typing import Any, List, Optional, Sequence

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, axes, dims, entries, labels, output_rank
from tfsafeops._graph.signature import Labels, Signature, UnknownAxes
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing
from tfsafeops._ops.lookups import PADDED_ROWS
from tfsafeops._ops.placing import by_coordinates, is_a_rank
from tfsafeops._ops.record import Placing, Trait, define, family, first
from tfsafeops._ops.sample import Sample
from tfsafeops._ops.sources import constant_in
from tfsafeops._ops.values import like, shaped_by
from tfsafeops._tf import tf

define_scatter = functools.partial(define, traits=Trait.SCATTERS)
SUMMING: Any = {"keeps_zero": first, "background": lambda node: 0}


def item_labels(count: int) -> Labels:
    return tuple(("item", axis) for axis in range(count))


def _operands(node: Node) -> List[int]:
    """Return the positions of the updates, their indices, and the tensor to update, if any."""
    roles = [("updates", "values"), ("indices",), ("tensor", "b")]
    return [index for names in roles for index in placing.inputs_named(node, *names)]


def _by_tuples(node: Node) -> Signature:
    operands = _operands(node)  # in the order of `keeps_zero`
    *leading, depth = dims(node.inputs[operands[1]])
    if not isinstance(depth, int):
        raise UnknownAxes
    items, rest = item_labels(len(leading)), tuple(range(depth, output_rank(node)))
    output = (*[None] * depth, *rest)
    return Signature(output, dict(zip(operands, [items + rest, (*items, None), output])))


def _sent_by_tuples(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    updates, index, *base = _operands(node)
    found = by_coordinates(index, updates, has_columns=True)(node, layout, batch)
    return found and found._replace(inputs={**found.inputs, **dict.fromkeys(base, layout)})


def _scattering(s: Sample, op: Any) -> Any:
    places, values, shape = s.sparse()
    if op.__name__ == "SparseTensorDenseAdd":
        return op(places, values, shape, s.floats(3))
    if op.__name__ != "ScatterNd":
        return op(s.floats(3), places, values)
    rows = tf.tile(tf.range(s.size)[:, None], [1, 3])
    copied = op(tf.stack([rows, s.ids(4, 3)], 2), s.floats(3, 2), [s.size, 4, 2])
    return op(places, values, shape), copied


_define = family(
    _by_tuples, Trait.SCATTERS, attributes="bad_indices_policy", places=_sent_by_tuples
)
_define("ScatterNd", _scattering, Trait.SUMS, **shaped_by(2), **SUMMING)
_define("SparseTensorDenseAdd", _scattering, shape=like(3), sizing=(2,))
_define("TensorScatterAdd TensorScatterSub TensorScatterUpdate", _scattering, shape=like(0))


def _to_dense(node: Node) -> Signature:
    values = ("item",) if dims(node.inputs[2]) else ()
    return Signature((None,) * output_rank(node), {0: ("item", None), 2: values, 3: ()})


def _filling_in(s: Sample, op: Any) -> Any:
    (places, values, _), shape = s.sparse(), s.shape(4)
    return op(places, shape, 1.0, 0.5), op(places, shape, tf.stop_gradient(values), -1.0)


define_scatter(
    "SparseToDense",
    _to_dense,
    _filling_in,
    attributes="validate_indices",
    places=by_coordinates(0, 2, has_columns=True),
    from_start=is_a_rank,
    background=lambda node: constant_in(node.inputs[3]),
    **shaped_by(1),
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


define_scatter(
    "SparseReduceSum",
    lambda node: Signature((None,), {0: ("item", None), 1: ("item",)}, any_rank=True),
    lambda s, op: tf.reshape(op(*s.sparse(), [1]), [-1]),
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
    weights = [2] if node.inputs[2].tensor.shape.num_elements() != 0 else []
    return Signature((*ids[:-1], None), dict.fromkeys([0, *weights], ids))


def _counting(s: Sample, op: Any) -> Any:
    by_row = op(tf.cast(s.sparse()[0][:, 0], tf.int32), s.size, tf.zeros([0]))
    return by_row if op.__name__ == "Bincount" else (by_row, op(s.ids(4, 3), 4, tf.zeros([0])))


define_scatter(
    "Bincount DenseBincount",
    _counts,
    _counting,
    attributes="binary_output",
    sizing=(1,),
    places=lambda node, *at: by_coordinates(0, 2)(node, *at) if node.inputs[0].rank == 1 else None,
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
    return placing.by_row_splits(node, 3, 1, within)


def _padding_rows(s: Sample, op: Any) -> tf.Tensor:
    values, splits = s.ragged()
    if op.__name__ == PADDED_ROWS:
        return tf.reduce_sum(tf.RaggedTensor.from_row_splits(values, splits).to_tensor(), 1)
    return op([s.size, 3], values, 0.0, [splits], ["ROW_SPLITS"])


define_scatter(
    f"{PADDED_ROWS} RaggedTensorToTensor",
    _from_ragged,
    _padding_rows,
    sizing=(0,),
    places=_ragged_rows,
    from_start=lambda node, index, axis: index > 2,
    background=lambda node: constant_in(node.inputs[2]),
)
