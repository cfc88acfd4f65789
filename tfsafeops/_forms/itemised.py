"""Forms whose terms come from items, such as a ragged batch's, of which examples have any number.

Clipping works on the items as they are. All else pads each example's to the largest number.
"""

from typing import Any, List, Sequence, Tuple

from tfsafeops._forms import bilinear
from tfsafeops._forms.factored import Factored, Outer, TermMap
from tfsafeops._forms.form import Dense, Form, Norms, product_of
from tfsafeops._forms.owners import in_order, padded
from tfsafeops._forms.rows import Rows
from tfsafeops._graph.shapes import (
    leading_size,
    row_sums,
    scale_or_drop_rows,
    scale_rows,
    sizes_of,
    squared_row_norms,
    static_shape,
)
from tfsafeops._tf import tf, xla

Pair = Tuple[tf.Tensor, tf.Tensor]


class Itemised(Factored):
    """Each row of the two `items` is one term of the example in `owners`.

    An owner that is the number of examples stands for none.
    """

    def __init__(self, shape: Any, items: Pair, owners: tf.Tensor, sample: tf.Tensor) -> None:
        Form.__init__(self, shape, sample)
        self.items, self.owners, self.dtype, self.terms = items, owners, items[1].dtype, None
        self.key = self.term_shapes = tuple(tuple(each.shape.as_list()[1:]) for each in items)

    def with_items(self, items: Pair, owners: tf.Tensor) -> "Itemised":
        raise NotImplementedError

    @property
    def parts(self) -> Pair:  # type: ignore[override]
        first, second = padded(self.items, self.owners, leading_size(self.sample))
        return first, second

    def mapped(self, function: TermMap) -> Factored:
        return self.with_items(function(*self.items), self.owners)

    def compacted(self) -> Form:
        return self

    def scaled(self, weights: tf.Tensor) -> Form:
        (first, second), weights = self.items, self._of_owners(weights)
        if first.dtype.is_floating:
            first = scale_or_drop_rows(first, tf.sign(weights))
        return self.with_items((first, scale_or_drop_rows(second, weights)), self.owners)

    def _of_owners(self, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.pad(values, [[0, 1]]), self.owners)

    def _by_owner(self, values: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        return summed_by_owner(values, owners, leading_size(self.sample))


class ItemisedRows(Itemised, Rows):
    def __init__(self, items: Pair, owners: tf.Tensor, sample: tf.Tensor, row_count: Any) -> None:
        shape = [*static_shape([row_count]), items[1].shape.as_list()[1]]
        super().__init__(shape, items, owners, sample)
        self.row_count = row_count

    def with_items(self, items: Pair, owners: tf.Tensor) -> Itemised:
        return ItemisedRows(items, owners, self.sample, self.row_count)

    def resized(self, function: TermMap, row_count: Any) -> Rows:
        return ItemisedRows(function(*self.items), self.owners, self.sample, row_count)

    def squared_norms(self) -> Norms:
        if xla.is_compiling():  # no size may depend on values
            return super().squared_norms()
        return Norms(self._squares_of_distinct(self.items[1]))

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        ids, values = self.items
        return self._by_owner(row_sums(tf.gather(vector, ids) * values), self.owners)

    def weighted_rows(self, weights: tf.Tensor) -> Pair:
        ids, values = self.items
        return scale_or_drop_rows(values, self._of_owners(weights)), ids

    def _squares_of_distinct(self, values: tf.Tensor) -> tf.Tensor:
        """Add up the values of one example and id, and return each example's sum of squares."""
        row_count = tf.cast(self.row_count, tf.int64)
        pairs, places = tf.unique(tf.cast(self.owners, tf.int64) * row_count + self.items[0])
        sums = tf.unsorted_segment_sum(values, places, tf.size(pairs))
        return self._by_owner(squared_row_norms(sums), pairs // row_count)


class Bags(ItemisedRows):
    """Each item's values are its owner's row of `sample`, times its scale, as in a bag of words.

    That makes an example's gradient a single outer product.
    """

    def __init__(
        self, ids: tf.Tensor, scales: tf.Tensor, owners: tf.Tensor, rows: tf.Tensor, row_count: Any
    ) -> None:
        self._scales, owners = scales, tf.cast(owners, tf.int32)
        values = scale_or_drop_rows(tf.gather(rows, owners), scales)
        values.set_shape([None, rows.shape[1]])
        super().__init__(
            (tf.reshape(tf.cast(ids, tf.int64), [-1]), values), owners, rows, row_count
        )

    def renumbered(self, ids: tf.Tensor, row_count: int) -> Rows:
        moved = tf.gather(tf.cast(ids, tf.int64), self.items[0])
        inside = tf.clip_by_value(moved, 0, row_count - 1)
        scales = self._scales * tf.cast(tf.equal(moved, inside), self.dtype)
        return Bags(inside, scales, self.owners, self.sample, row_count)

    def squared_norms(self) -> Norms:
        if xla.is_compiling():
            return super().squared_norms()
        return product_of(self._squares_of_distinct(self._scales), squared_row_norms(self.sample))

    def weighted_rows(self, weights: tf.Tensor) -> Pair:
        rows = tf.gather(scale_rows(self.sample, weights), self.owners)
        return scale_rows(rows, self._scales), self.items[0]


class ItemisedOuter(Itemised, Outer):
    def __init__(self, items: Pair, owners: tf.Tensor, sample: tf.Tensor) -> None:
        super().__init__([each.shape.as_list()[1] for each in items], items, owners, sample)

    def with_items(self, items: Pair, owners: tf.Tensor) -> Itemised:
        return ItemisedOuter(items, owners, self.sample)

    def squared_norms(self) -> Norms:
        """Pad together the examples whose numbers of items are within a factor of two."""
        if xla.is_compiling():
            return super().squared_norms()
        count, (left, right) = leading_size(self.sample), self.items
        sizes = self._by_owner(tf.ones_like(self.owners), self.owners)
        starts, order = tf.cumsum(sizes, exclusive=True), in_order(self.owners)
        bits = tf.reduce_sum(tf.cast(sizes[:, None] >= [1 << at for at in range(31)], tf.int32), 1)
        classes, _ = tf.unique(tf.boolean_mask(bits, bits > 0))

        def add(index: tf.Tensor, norms: tf.Tensor) -> List[tf.Tensor]:
            chosen = tf.where(tf.equal(bits, classes[index]))
            own = tf.gather(sizes, chosen)
            steps = tf.range(tf.reduce_max(own))
            places = tf.gather(order, tf.gather(starts, chosen) + tf.minimum(steps, own - 1))
            is_item = tf.cast(steps < own, self.dtype)[:, :, None]
            parts = tf.gather(left, places), tf.gather(right, places) * is_item
            found = tf.stack(Outer(*parts).squared_norms(), 1)
            return [index + 1, tf.tensor_scatter_update(norms, chosen, found)]

        with tf.control_dependencies([left, right]):  # see `Chunks`
            passes = tf.identity(tf.size(classes))
        initial, shapes = [0, tf.zeros([count, 2], self.dtype)], [[], [None, 2]]
        _, norms = tf.while_loop(
            lambda index, _: index < passes, add, initial, list(map(tf.TensorShape, shapes))
        )
        return Norms(*tf.unstack(norms, 2, 1))

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        each = Outer(*(tf.expand_dims(part, 1) for part in self.items))
        return self._by_owner(each.dots(vector), self.owners)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        scaled: Any = self.scaled(weights)  # an item of no example may hold anything
        return bilinear.matmul(*scaled.items, transpose_a=True)


def summed_by_owner(values: tf.Tensor, owners: tf.Tensor, count: Any) -> tf.Tensor:
    ids = tf.where_v2(owners < tf.cast(count, owners.dtype), owners, -tf.ones([], owners.dtype))
    return tf.unsorted_segment_sum(values, ids, count)


def by_owner(term: Form, owners: tf.Tensor, count: Any) -> Form:
    """Return the examples' form, given a `term` in which each item stands for an example."""
    if not isinstance(term, Factored):
        return Dense(summed_by_owner(term.dense(), owners, count))
    items, owners = _as_items(term, owners)
    sample = tf.zeros([count], term.dtype)
    if isinstance(term, Rows):
        return ItemisedRows(items, owners, sample, term.row_count)
    if isinstance(term, Outer):
        return ItemisedOuter(items, owners, sample)
    return term.with_parts(*padded(items, owners, count))


def joined(terms: Sequence[Factored]) -> Form:
    """Add terms of one kind and key, of which at least one is `Itemised`."""
    first = next(term for term in terms if isinstance(term, Itemised))
    examples = tf.range(leading_size(first.sample))
    listed = [
        (term.items, term.owners) if isinstance(term, Itemised) else _as_items(term, examples)
        for term in terms
    ]
    items, owners = zip(*listed)
    left, right = (tf.concat(list(pieces), 0) for pieces in zip(*items))
    return first.with_items((left, right), tf.concat(list(owners), 0))


def _as_items(term: Factored, owners: tf.Tensor) -> Tuple[Pair, tf.Tensor]:
    rows, terms = sizes_of(term.parts[1])[:2]
    if term.terms != 1:
        owners = tf.reshape(tf.tile(owners[:, None], [1, terms]), [-1])
    first, second = (tf.reshape(part, [rows * terms, *sizes_of(part)[2:]]) for part in term.parts)
    return (first, second), owners
