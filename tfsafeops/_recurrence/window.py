"""Leaves out the steps at either end that no sequence takes, as `tf.nn.dynamic_rnn` does."""

from typing import Any, Optional

from tfsafeops._recurrence.extras import EXTRA_AXES, Extras
from tfsafeops._recurrence.operands import Operands
from tfsafeops._tf import tf


class Window:
    """Of all steps if `present` is None. `time_axis` is that of the layer's sequences."""

    def __init__(self, present: Optional[tf.Tensor], time_axis: int) -> None:
        self._is_whole, self._time_axis = present is None, time_axis
        if present is not None:
            taken = tf.cast(tf.reduce_any(present, 1), tf.int32)
            self._before, after = (
                tf.reduce_sum(tf.cast(tf.equal(tf.cumsum(taken, reverse=reverse), 0), tf.int32))
                for reverse in (False, True)
            )
            self._length = tf.maximum(tf.size(taken) - self._before - after, 0)
            self._after = tf.size(taken) - self._before - self._length

    def of_operands(self, operands: Operands) -> Operands:
        extras = Extras._make(
            self._cut(each, 0) if axes.startswith("t") else each
            for each, axes in zip(operands.extras, EXTRA_AXES)
        )
        inputs, present = self.of_sequence(operands.inputs), self._cut(operands.present, 0)
        return operands._replace(inputs=inputs, present=present, extras=extras)

    def of_sequence(self, sequence: Optional[tf.Tensor]) -> Any:
        return self._cut(sequence, self._time_axis)

    def padded(self, sequence: Optional[tf.Tensor]) -> Any:
        """Undo `of_sequence`, with zeros."""
        if self._is_whole or sequence is None:
            return sequence
        margins = [[0, 0]] * 3
        margins[self._time_axis] = [self._before, self._after]
        return _shaped_like(tf.pad(sequence, margins), sequence, self._time_axis)

    def _cut(self, tensor: Optional[tf.Tensor], axis: int) -> Any:
        if self._is_whole or tensor is None:
            return tensor
        begin, size = [0] * tensor.shape.rank, [-1] * tensor.shape.rank
        begin[axis], size[axis] = self._before, self._length
        return _shaped_like(tf.slice(tensor, begin, size), tensor, axis)


def _shaped_like(tensor: tf.Tensor, like: tf.Tensor, time_axis: int) -> tf.Tensor:
    tensor.set_shape([None if k == time_axis else n for k, n in enumerate(like.shape.as_list())])
    return tensor
