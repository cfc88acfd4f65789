"""The form of a table, given that of some rows which all examples share."""

from typing import Any, List, Tuple

from tfsafeops._forms import placed
from tfsafeops._forms.chunks import Select
from tfsafeops._forms.factored import Outer
from tfsafeops._forms.form import Form, Norms
from tfsafeops._forms.rows import Rows
from tfsafeops._graph.shapes import leading_size, times
from tfsafeops._tf import tf


def into_rows(form: Form, ids: tf.Tensor, shape: Any) -> Form:
    """Return the form of a table of `shape`, given that of its rows `ids`. Others are dropped."""
    width = times(shape[1:])
    if isinstance(form, Rows) and form.shape[1] == width:
        table: Form = form.renumbered(ids, shape[0])
    elif isinstance(form, Outer) and None not in form.shape and form.shape[1] == width:
        table = Scattered(form, ids, shape[0])
    else:
        stack = form.dense()
        batch = leading_size(stack)
        rows = tf.reshape(stack, [batch, leading_size(ids), width])
        table = Rows.within(tf.tile(tf.expand_dims(ids, 0), [batch, 1]), rows, shape[0])
    return placed.reshape(table, shape)


class Scattered(Form):
    """Outer products for the rows `ids` of a table, as a sampled softmax gives."""

    def __init__(self, rows: Outer, ids: tf.Tensor, row_count: int) -> None:
        super().__init__([row_count, rows.shape[1]], rows.sample, [rows])
        self._rows = rows
        self._ids = tf.where_v2(ids < row_count, ids, -tf.ones([], ids.dtype))

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        (stack,) = children
        ids = tf.tile(tf.expand_dims(self._ids, 0), [leading_size(stack), 1])
        return Rows.within(ids, stack, self.shape[0]).dense()

    def squared_norms(self) -> Norms:
        return self._distinct()[0].squared_norms()

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(vector, tf.maximum(self._ids, 0))
        return self._rows.dots(tf.where(self._ids >= 0, rows, tf.zeros_like(rows)))

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return tf.unsorted_segment_sum(*self.weighted_rows(weights), self.shape[0])

    def weighted_rows(self, weights: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        return self._rows.weighted_sum(weights), tf.cast(self._ids, tf.int64)

    def squared_sum(self) -> tf.Tensor:
        return tf.unsorted_segment_sum(self._distinct()[0].squared_sum(), self._ids, self.shape[0])

    def converted(self, dtype: tf.DType) -> Form:
        return self._with(self._rows.converted(dtype))

    def scaled(self, weights: tf.Tensor) -> Form:
        return self._with(self._rows.scaled(weights))

    def inner_products(self, other: Rows) -> tf.Tensor:
        """Return each example's gradient dotted with its gradient in `other`."""
        (rows, places), (ids, values) = self._distinct(), other.parts
        return Rows.within(tf.gather(places, ids), values, rows.shape[0]).inner_products(rows)

    def _with(self, rows: Any) -> Form:
        return Scattered(rows, self._ids, self.shape[0])

    def _distinct(self) -> Tuple[Outer, tf.Tensor]:
        """Add up the rows of one id. Also return each id's place, or a negative number."""
        (left, right), count = self._rows.parts, self._rows.shape[0]
        places = tf.unsorted_segment_max(tf.range(count), self._ids, self.shape[0])
        moves = tf.where_v2(self._ids >= 0, tf.gather(places, tf.maximum(self._ids, 0)), -1)
        added = tf.cond(
            tf.reduce_all(tf.equal(moves, tf.range(count))),
            lambda: left,
            lambda: tf.transpose(tf.unsorted_segment_sum(tf.transpose(left), moves, count)),
        )
        added.set_shape(left.shape)
        return Outer(added, right), places
