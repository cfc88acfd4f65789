"""The form of a table whose rows each example adds up, as a bag of words does."""

from typing import Any, Tuple

from tfsafeops._forms.factored import Rows
from tfsafeops._forms.form import Form, Norms, product_of
from tfsafeops._forms.owners import slots
from tfsafeops._graph.shapes import (
    leading_size,
    scale_or_drop_rows,
    scale_rows,
    squared_row_norms,
    static_shape,
)
from tfsafeops._tf import tf, xla


class Bags(Rows):
    """Each item adds its owner's row of `sample`, times its scale, to the row that its id names.

    That is a single outer product, so clipping needs no padding. All else pads it to `Rows`.
    """

    def __init__(
        self, ids: tf.Tensor, scales: tf.Tensor, owners: tf.Tensor, rows: tf.Tensor, row_count: Any
    ) -> None:
        width = rows.shape.as_list()[1]
        Form.__init__(self, [*static_shape([row_count]), width], rows)
        self._ids, self._owners = tf.cast(ids, tf.int64), tf.cast(owners, tf.int32)
        self._scales, self.row_count = scales, row_count
        self.terms, self.term_shapes = None, ((), (width,))
        self.key = self.term_shapes

    @property
    def parts(self) -> Tuple[tf.Tensor, tf.Tensor]:  # type: ignore[override]
        count = leading_size(self.sample)
        numbers, width = slots(self._owners, count)
        ids, scales = (
            tf.reshape(tf.unsorted_segment_sum(each, numbers, count * width), [count, width])
            for each in (self._ids, self._scales)
        )
        values = tf.math.multiply_no_nan(self.sample[:, None], scales[:, :, None])
        values.set_shape([None, None, self.shape[1]])
        return ids, values

    def renumbered(self, ids: tf.Tensor, row_count: int) -> Rows:
        moved = tf.gather(tf.cast(ids, tf.int64), self._ids)
        inside = tf.clip_by_value(moved, 0, row_count - 1)
        scales = self._scales * tf.cast(tf.equal(moved, inside), self.dtype)
        return Bags(inside, scales, self._owners, self.sample, row_count)

    def squared_norms(self) -> Norms:
        if xla.is_compiling():
            return super().squared_norms()
        row_count = tf.cast(self.row_count, tf.int64)
        pairs, places = tf.unique(tf.cast(self._owners, tf.int64) * row_count + self._ids)
        scales = tf.unsorted_segment_sum(self._scales, places, tf.size(pairs))
        squares = tf.unsorted_segment_sum(
            tf.square(scales), pairs // row_count, leading_size(self.sample)
        )
        return product_of(squares, squared_row_norms(self.sample))

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        values = scale_rows(tf.gather(scale_rows(self.sample, weights), self._owners), self._scales)
        return tf.unsorted_segment_sum(values, self._ids, self.row_count)

    def converted(self, dtype: tf.DType) -> Form:
        scales, rows = (tf.cast(each, dtype) for each in (self._scales, self.sample))
        return Bags(self._ids, scales, self._owners, rows, self.row_count)

    def scaled(self, weights: tf.Tensor) -> Form:
        scales = scale_or_drop_rows(self._scales, tf.gather(tf.sign(weights), self._owners))
        rows = scale_or_drop_rows(self.sample, weights)
        return Bags(self._ids, scales, self._owners, rows, self.row_count)
