"""What a record's example is built from."""

from typing import Any, Callable, Optional, Tuple

from tfsafeops._tf import tf


class Sample:
    """Makes small float32 and int32 inputs. Those of the examples get the batch as axis 0.

    The tests supply the attributes.
    """

    size: tf.Tensor  # of the batch
    floats: Callable[..., tf.Tensor]  # (*shape)
    ids: Callable[..., tf.Tensor]  # (limit, *shape)
    weight: Callable[..., tf.Tensor]  # (*shape)
    outer_weight: Callable[..., tf.Tensor]  # the same, in the graph around this one if there is one
    variable: Callable[..., tf.Variable]  # (*shape, resource)
    flag: Callable[[], tf.Tensor]  # a scalar boolean that only a run knows
    fused_layer: Callable[[tf.Tensor], tf.Tensor]
    use_control_flow: Callable[[Optional[int]], None]  # with None, either version will do

    def shape(self, width: int) -> tf.Tensor:
        return tf.cast([self.size, width], tf.int64)

    def sparse(self) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the coordinates, the values and the shape of a batch in which no row is empty."""
        places = tf.where(tf.concat([self.ids(2, 2) > 0, self.ids(1, 1) < 1], 1))
        return places, tf.gather_nd(self.floats(3), places), self.shape(3)

    def ragged(self) -> Tuple[tf.Tensor, tf.Tensor]:
        """Return the values and the splits of a batch."""
        lengths = 1 + self.ids(3)
        values = tf.boolean_mask(self.floats(3), tf.sequence_mask(lengths, 3))
        return values, tf.concat([[0], tf.cumsum(lengths)], 0)

    def row_sums(self, places: tf.Tensor, values: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        """Make the examples' results of a sparse batch."""
        return tf.unsorted_segment_sum(tf.cast(values, tf.float32), places[:, 0], self.size)


def swapped(sequences: tf.Tensor) -> tf.Tensor:
    """Put the steps before the examples, or back behind them."""
    return tf.transpose(sequences, [1, 0, 2])


# Given the raw op under test, it returns the examples' results. The op takes positional arguments,
# and ignores the keywords that it lacks, so that one example serves several types.
Example = Callable[[Sample, Callable[..., Any]], Any]


def of_floats(*shape: int, **options: Any) -> Example:
    """Return the example of an op that takes one batch of floats."""
    return lambda s, op: op(s.floats(*shape), **options)
