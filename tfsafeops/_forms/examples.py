"""Bringing the example axis of a tensor to the front."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from tfsafeops._forms.itemised import summed_by_owner
from tfsafeops._forms.owners import owners, padded
from tfsafeops._graph.layout import Items, Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.shapes import reshaped, sizes_of, static_shape, times, transposed
from tfsafeops._graph.size import Size, as_fraction
from tfsafeops._tf import contexts, tf


class Unfolding(NamedTuple):
    """A layout whose factors are integers or tensors. One may be -1, for whatever remains."""

    axis: int
    outer: Any
    inner: Any
    may_not_fit: bool = False  # then any result will do, but no op may fail
    is_ranked: bool = False  # its rank is no guess
    layout: Layout = Layout(0)


class Examples:
    """The batch of one loss. `count` is an integer, or a tensor of the caller's context."""

    def __init__(self, size: Size, count: Any) -> None:
        self.size, self.count = size, count
        self._checked_count = count
        self.doubtful: Set[Node] = set()  # whose layout a run may disprove, and go on
        # Cut to so many rows, a tensor with a row for each example has that many or one.
        self.rows: Any = None
        self._graph = tf.get_default_graph()
        self._context = contexts.current_context(self._graph)
        self._owners: Dict[Items, tf.Tensor] = {}
        self._fractions: Dict[Size, Tuple[Any, Any]] = {}

    def unfold_after(self, checks: List[tf.Operation]) -> None:
        """Let an assertion fail before a reshape does, since it says more."""
        if checks:
            with tf.control_dependencies(checks):
                self._checked_count = tf.identity(self.count)

    def fraction(self, size: Size) -> Tuple[Any, Any]:
        """Return the quotient and the remainder of `size`, which may not be whole in a run."""
        if isinstance(size, int):
            return size, 0
        if size not in self._fractions:
            with contexts.inside(self._graph, self._context):
                top, bottom = as_fraction(size)
                if not isinstance(bottom, int):
                    bottom = tf.maximum(bottom, 1)
                self._fractions[size] = top // bottom, top % bottom
        return self._fractions[size]

    def units(self, layout: Layout) -> Any:
        """Return how many examples or items an axis unfolds to."""
        return self.count if layout.items is None else self.fraction(layout.units(self.size))[0]

    def owners(self, places: tf.Tensor, within: Layout) -> tf.Tensor:
        """Return the example at each of `places`, or the number of examples for none."""
        return owners(places, within, self.count, self.fraction)

    def by_items(self, unfolding: Unfolding) -> Tuple["Examples", Unfolding, tf.Tensor]:
        """Let each item along an axis stand for an example. Also return whose it is."""
        items = unfolding.layout.items
        assert items is not None
        if items not in self._owners:
            with contexts.inside(self._graph, self._context):
                self._owners[items] = self.owners(items.listing.places(), items.within)
        each = Examples(items.listing.count, tf.size(self._owners[items]))
        return each, unfolding._replace(layout=Layout(unfolding.axis)), self._owners[items]

    def unfolding(self, node: Node, layout: Layout) -> Unfolding:
        rest = layout.remainder(node.dims[layout.axis], self.size) if node.dims else None
        outer, inner = (
            (rest if isinstance(rest, int) else -1) if factor is None else self.fraction(factor)[0]
            for factor in (layout.outer, layout.inner)
        )
        is_ranked = node.tensor.shape.ndims is not None
        return Unfolding(layout.axis, outer, inner, node in self.doubtful, is_ranked, layout)

    def stacked(
        self,
        tensor: tf.Tensor,
        unfolding: Unfolding,
        groups: Sequence[Sequence[int]],
        folded: Optional[Sequence[int]] = None,
    ) -> tf.Tensor:
        """Return `tensor` as `[examples, terms, *groups]`, with each group of axes made one.

        The terms are the other axes, in the order of `folded`.
        """
        tensor, unfolding = self._regular(tensor, unfolding)
        grouped = [axis for group in groups for axis in group]
        if folded is None:
            folded = [axis for axis in range(tensor.shape.ndims) if axis not in grouped]
        static = tensor.shape.as_list()
        sizes = sizes_of(
            tensor, [static[axis] if axis in grouped else 0 for axis in range(len(static))]
        )
        tensor, examples, places = self._unfolded(tensor, unfolding)
        terms = [place for axis in folded for place in places[axis]]
        known = [tensor.shape.as_list()[place] for place in terms]
        tensor = transposed(tensor, [examples, *terms, *(places[axis][0] for axis in grouped)])
        if not terms and all(len(group) == 1 for group in groups):
            return tf.expand_dims(tensor, 1)
        widths = [times(sizes[axis] for axis in group) for group in groups]
        if None not in known and None not in static_shape(widths):
            return reshaped(tensor, [-1, times(known), *widths])
        if None not in known:
            return reshaped(tensor, [self.count, times(known), *widths])
        # In an empty batch, a -1 could come out differently for each of two factors.
        of_one_term = tf.maximum(times([self.count, *widths]), 1)
        return reshaped(tensor, [self.count, tf.raw_ops.Size(input=tensor) // of_one_term, *widths])

    def each_alone(self, tensor: tf.Tensor, unfolding: Unfolding) -> tf.Tensor:
        """Stack what `tensor` would be on each example's batch of one."""
        axis, rank = unfolding.axis, tensor.shape.ndims
        others = [[each] for each in range(rank) if each != axis]
        order = [0, *range(2, axis + 2), 1, *range(axis + 2, rank + 1)]
        return transposed(self.stacked(tensor, unfolding, others), order)

    def summed(self, tensor: tf.Tensor, unfolding: Unfolding, axes: Sequence[int]) -> tf.Tensor:
        """Sum each example's entries along `axes`, and return `[examples, *other axes]`."""
        if unfolding.layout.items is not None:
            each, by_item, owned_by = self.by_items(unfolding)
            return summed_by_owner(each.summed(tensor, by_item, axes), owned_by, self.count)
        tensor = self._fitted(tensor, unfolding)
        tensor, examples, places = self._unfolded(tensor, unfolding)
        gone = sorted({place for axis in (*axes, unfolding.axis) for place in places[axis]})
        if gone:
            tensor = tf.reduce_sum(tensor, gone)
        examples -= sum(place < examples for place in gone)
        others = [axis for axis in range(tensor.shape.ndims) if axis != examples]
        return transposed(tensor, [examples, *others])

    def _regular(self, tensor: tf.Tensor, unfolding: Unfolding) -> Tuple[tf.Tensor, Unfolding]:
        """Give each example as many entries as any other. Its items are padded with zeros."""
        axis, items = unfolding.axis, unfolding.layout.items
        if items is None:
            return self._fitted(tensor, unfolding), unfolding
        each, by_item, owned_by = self.by_items(unfolding)
        (rows,) = padded([each.each_alone(tensor, by_item)], owned_by, self.count)
        _, width, *sizes = sizes_of(rows)
        order = [*range(2, axis + 2), 0, 1, *range(axis + 2, 2 + len(sizes))]
        inner, sizes[axis] = width * sizes[axis], self.count * width * sizes[axis]
        return tf.reshape(transposed(rows, order), sizes), Unfolding(axis, 1, inner)

    def _fitted(self, tensor: tf.Tensor, unfolding: Unfolding) -> tf.Tensor:
        """Cut or pad `tensor` until it unfolds. These kernels copy nothing if it does already."""
        if not unfolding.may_not_fit:
            return tensor
        axis, static, factors = unfolding.axis, tensor.shape.as_list(), unfolding[1:3]
        if self.rows is not None and unfolding.is_ranked and static_shape(factors) == (1, 1):
            sizes = sizes_of(tensor, [*static[:axis], 0, *static[axis + 1 :]])
            sizes[axis] = self.count
            fitted = tf.broadcast_to(tensor[(*[slice(None)] * axis, slice(self.rows))], sizes)
        else:
            actual = tf.concat([tf.raw_ops.Shape(input=tensor), [1] * len(static)], 0)
            sizes = [actual[at] if size is None else size for at, size in enumerate(static)]
            stated = [each for each in factors if static_shape([each]) != (-1,)]
            unit = times([self.count, *stated])
            sizes[axis] = unit if len(stated) == 2 else sizes[axis] // tf.maximum(unit, 1) * unit
            wanted = times(sizes)
            kept = tf.reshape(tensor, [-1])[:wanted]
            fitted = tf.reshape(tf.pad(kept, [[0, wanted - tf.raw_ops.Size(input=kept)]]), sizes)
        fitted.set_shape(static_shape(sizes))
        return fitted

    def _unfolded(
        self, tensor: tf.Tensor, unfolding: Unfolding
    ) -> Tuple[tf.Tensor, int, List[List[int]]]:
        """Give the examples an axis of their own. Return it, and where each old axis now is."""
        axis, rank = unfolding.axis, tensor.shape.ndims
        if static_shape(unfolding[1:3]) == (1, 1):
            return tensor, axis, [[] if old == axis else [old] for old in range(rank)]
        sizes = sizes_of(
            tensor, [0 if old == axis else s for old, s in enumerate(tensor.shape.as_list())]
        )
        sizes[axis : axis + 1] = [unfolding.outer, self.count, unfolding.inner]
        known = [None if size == -1 else size for size in static_shape(sizes)]
        tensor = tf.reshape(tensor, [*sizes[: axis + 1], self._checked_count, *sizes[axis + 2 :]])
        tensor.set_shape(known)
        places = [[old + 2 * (old > axis)] for old in range(rank)]
        places[axis] = [axis, axis + 2]
        return tensor, axis + 1, places
