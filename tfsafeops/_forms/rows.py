"""The form of a table, of which each example looks up a few rows."""

from typing import Any, Callable, List, Sequence, Tuple

from tfsafeops._forms import bilinear
from tfsafeops._forms.chunks import Select
from tfsafeops._forms.factored import Factored, Outer, TermMap, all_terms
from tfsafeops._forms.form import Norms
from tfsafeops._graph.shapes import (
    leading_size,
    row_sums,
    scale_rows,
    sizes_of,
    squared_row_norms,
    static_shape,
)
from tfsafeops._tf import tf, xla


class Rows(Factored):
    """A table's gradients as `values` for the rows `ids`, which may repeat."""

    def __init__(self, ids: tf.Tensor, values: tf.Tensor, row_count: Any) -> None:
        super().__init__([*static_shape([row_count]), values.shape.as_list()[2]], ids, values)
        self.row_count = row_count

    @classmethod
    def within(cls, ids: tf.Tensor, values: tf.Tensor, row_count: Any) -> "Rows":
        """Drop the ids that are outside the table, which a GPU's gather lets pass."""
        return cls(*_inside(ids, values, row_count), row_count)

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "Rows":
        return Rows(first, second, self.row_count)

    def resized(self, function: TermMap, row_count: Any) -> "Rows":
        return Rows(*function(*self.parts), row_count)

    def moved(self, move: Callable[[tf.Tensor], tf.Tensor], row_count: int) -> "Rows":
        """Return the form of another table, given where ids `move`. Those outside are dropped."""
        return self.resized(lambda ids, values: _inside(move(ids), values, row_count), row_count)

    def renumbered(self, ids: tf.Tensor, row_count: int) -> "Rows":
        """Return the form of a table, of which this one's rows are the rows `ids`."""
        # Padding names place 0, even if there is none.
        return self.moved(lambda places: tf.gather(tf.pad(ids, [[0, 1]]), places), row_count)

    def is_compact_when_formed(self, terms: Any) -> Any:
        return False

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        ids, values = map(select, self.parts)
        batch, _, width = sizes_of(values)
        slots = tf.cast(batch, tf.int64) * tf.cast(self.row_count, tf.int64)
        rows = tf.unsorted_segment_sum(values, self._slots(ids), slots)
        return tf.reshape(rows, [batch, self.row_count, width])

    def squared_norms(self) -> Norms:
        slots, values = self._distinct()
        batch = leading_size(self.sample)
        squares = squared_row_norms(values)
        return Norms(tf.unsorted_segment_sum(squares, slots // self.row_count, batch))

    @property
    def has_cheap_dots(self) -> bool:
        return True

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        ids, values = self.parts
        return row_sums(tf.gather(vector, ids) * values)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return tf.unsorted_segment_sum(*self.weighted_rows(weights), self.row_count)

    def weighted_rows(self, weights: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        """Return the terms of the weighted sum, and the row that each goes to."""
        ids, values = self.parts
        return scale_rows(values, weights), ids

    def squared_sum(self) -> tf.Tensor:
        slots, values = self._distinct()
        rows = slots - slots // self.row_count * self.row_count
        return tf.unsorted_segment_sum(tf.square(values), rows, self.row_count)

    def inner_products(self, other: Outer) -> tf.Tensor:
        """Return each example's gradient dotted with its gradient in `other`."""
        (ids, values), (left, right) = self.parts, other.parts
        batch, terms, _ = sizes_of(left)
        starts = tf.range(tf.cast(batch * terms, tf.int64)) * self.row_count
        entries = tf.reshape(starts, [batch, terms, 1]) + tf.expand_dims(ids, 1)
        picked = tf.gather(tf.reshape(left, [-1]), entries)
        return row_sums(picked * bilinear.matmul(right, values, transpose_b=True))

    def _slots(self, ids: tf.Tensor) -> tf.Tensor:
        """Number the rows of all examples' gradients through."""
        examples = tf.range(tf.cast(leading_size(ids), tf.int64))
        return ids + tf.expand_dims(examples * tf.cast(self.row_count, tf.int64), 1)

    def _distinct(self) -> Sequence[tf.Tensor]:
        ids, values = self.parts
        slots = tf.reshape(self._slots(ids), [-1])
        if xla.is_compiling():  # no size may depend on values, so repeats stay as rows of zeros
            batch, terms = sizes_of(ids)
            places = tf.reshape(tf.range(batch * terms), [batch, 1, terms])
            same = tf.equal(tf.expand_dims(ids, 2), tf.expand_dims(ids, 1))
            positions = tf.reshape(tf.reduce_max(tf.cast(same, tf.int32) * places, 2), [-1])
        else:
            slots, positions = tf.unique(slots)
        return slots, tf.unsorted_segment_sum(all_terms(values), positions, tf.size(slots))


def _inside(ids: tf.Tensor, values: tf.Tensor, row_count: Any) -> Tuple[tf.Tensor, tf.Tensor]:
    ids = tf.cast(ids, tf.int64)
    clipped = tf.maximum(tf.minimum(ids, tf.cast(row_count - 1, tf.int64)), 0)
    return clipped, values * tf.expand_dims(tf.cast(tf.equal(ids, clipped), values.dtype), -1)
