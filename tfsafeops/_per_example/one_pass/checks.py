"""The conditions that the proof assumed and static shapes leave open."""

import functools
from typing import Any, List, NamedTuple, Optional, Set

from tfsafeops._analysis.picking import own_rows, placing_of
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, input_labels, output_labels, tensor_of
from tfsafeops._ops.record import Claim, record_of
from tfsafeops._per_example.assertions import assertion
from tfsafeops._tf import contexts, tf


class Guess(NamedTuple):
    """`holds` says whether `node`, whose shape `like` has, is laid out along `axis` as proved."""

    holds: tf.Tensor
    node: Node
    axis: int
    like: tf.Tensor
    count: Any
    of_sizes: List[tf.Tensor]  # the part of `holds` that reads no values

    def asserted(self, advice: str) -> tf.Operation:
        return assertion(
            self.holds,
            f"tfsafeops expected {self.node} to keep the examples apart along axis {self.axis}, "
            f"but this run does not confirm that. {advice} Its shape, and the batch size:",
            tf.shape(self.like),
            self.count,
        )


class Checks:
    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._done: Set[Any] = set()

    def fits_always(self, node: Node, layout: Layout) -> bool:
        """Say whether static shapes show that `node` has the rank and the size that it should."""
        size = node.dims[layout.axis] if node.dims and layout.axis < len(node.dims) else None
        is_ranked = node.tensor.shape.ndims is not None
        return is_ranked and size is not None and layout.follows_from(size, self._examples.size)

    def guess(
        self,
        node: Node,
        layout: Layout,
        like: tf.Tensor,
        may_be_one: bool = False,
        meets: bool = False,
    ) -> Optional[Guess]:
        """Return what is left to confirm of `node`. If it `meets` a weight, its rule's too."""
        conditions: List[tf.Tensor] = []
        if node.dims is not None and node.tensor.shape.ndims is None:
            conditions.append(tf.equal(tf.raw_ops.Rank(input=like), node.rank))
        size = node.dims[layout.axis] if node.dims and layout.axis < len(node.dims) else None
        if size is None or not layout.follows_from(size, self._examples.size):
            # A cotangent exists only where its branch runs, so its check covers nothing outside.
            place = None if like is node.tensor else (node.body, contexts.context_of(node.tensor))
            key = (size or node, *layout[1:], may_be_one)
            if not self._done & {(key, None), (key, place)}:
                conditions.append(self._fits(like, layout, may_be_one))
            self._done.add((key, place))
        conditions += record_of(node).one_pass.assumes(node) if meets else []
        of_sizes = list(conditions)
        table = own_rows(node, self._examples.size)
        placing = placing_of(node, layout, self._examples.size)
        conditions += map(self._agrees, placing.claims if placing else ())
        if table is not None and not layout.items:
            conditions.append(
                self._own_rows(node, layout, table.layout.axis) | (self._examples.count <= 1)
            )
        if not conditions:
            return None
        holds = functools.reduce(tf.logical_and, conditions)
        return Guess(holds, node, layout.axis, like, self._examples.count, of_sizes)

    def _fits(self, like: tf.Tensor, layout: Layout, may_be_one: bool) -> tf.Tensor:
        shape = tf.shape(like)
        if like.shape.ndims is None:
            shape = tf.concat([shape, [1] * (layout.axis + 1)], 0)
        size, unit, spare = shape[layout.axis], self._examples.units(layout), 0
        for factor in layout.stated:
            if factor != 1:
                quotient, remainder = self._examples.fraction(factor)
                unit, spare = unit * quotient, spare + remainder
        if len(layout.stated) == 2:
            fits = tf.equal(size, unit)
        else:
            fits = tf.equal(size % tf.maximum(unit, 1), 0)
        if not isinstance(spare, int):
            fits &= tf.equal(spare, 0)
        return fits | tf.equal(size, 1) if may_be_one else fits

    def _agrees(self, claim: Claim) -> tf.Tensor:
        found = self._examples.owners(claim.items.listing.places(), claim.items.within)
        claimed = self._examples.owners(tf.range(tf.size(found)), claim.layout)
        return tf.reduce_all(tf.equal(found, claimed)) | (self._examples.count <= 1)

    def _own_rows(self, node: Node, layout: Layout, axis: int) -> tf.Tensor:
        label, labels = output_labels(node)[layout.axis], input_labels(node, 1)
        if label not in labels:
            return tf.constant(True)
        examples, indices = self._examples, tensor_of(node.inputs[1])
        unfolding = examples.unfolding(node, layout)._replace(
            axis=labels.index(label), may_not_fit=not self.fits_always(node, layout)
        )
        picked = tf.cast(examples.stacked(indices, unfolding, []), tf.int32)
        rows, count = tf.shape(node.inputs[0].tensor)[axis], tf.maximum(examples.count, 1)
        owners = picked // tf.maximum(rows // count, 1)
        own = tf.equal(owners, tf.expand_dims(tf.range(examples.count), 1))
        return tf.reduce_all(own) & tf.equal(rows % count, 0)
