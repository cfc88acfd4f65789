"""Working on a few examples at a time, where all of them at once would take too much memory."""

from typing import Any, Callable, Sequence

from tfsafeops._tf import tf
from tfsafeops.per_example._forms.shapes import leading_size

Select = Callable[[tf.Tensor], tf.Tensor]

CHUNK_ELEMENTS = 1 << 19


def everything(tensor: tf.Tensor) -> tf.Tensor:
    return tensor


class Chunks:
    """The examples of `sample` in runs, each of about `CHUNK_ELEMENTS / width` examples.

    The work must not start unless `sample` and `needs` are alive: in a branch that is not taken,
    a loop that has only some of its inputs never ends.
    """

    def __init__(self, sample: tf.Tensor, width: int, needs: Sequence[tf.Tensor] = ()) -> None:
        self._batch = leading_size(sample)
        self._size = max(1, CHUNK_ELEMENTS // max(width, 1))
        self._needs = [sample, *needs]
        self._fits = isinstance(self._batch, int) and self._batch <= self._size

    def concatenate(self, function: Callable[[Select], tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        if self._fits:
            return function(everything)
        count, shapes = self._count(), []

        def write(index: tf.Tensor, select: Select, pieces: tf.TensorArray) -> tf.TensorArray:
            piece = function(select)
            shapes.append(piece.shape)
            return pieces.write(index, piece)

        whole = self._fold(count, tf.TensorArray(dtype, count, infer_shape=False), write).concat()
        batch = self._batch if isinstance(self._batch, int) else None
        whole.set_shape(tf.TensorShape([batch]).concatenate(shapes[0][1:]))
        return whole

    def add(self, function: Callable[[Select], tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        if self._fits:
            return function(everything)
        shapes = []

        def add(index: tf.Tensor, select: Select, total: tf.Tensor) -> tf.Tensor:
            term = function(select)
            shapes.append(term.shape)
            return total + term

        zero = tf.placeholder_with_default(tf.zeros([], dtype), None)  # takes the terms' shape
        total = tf.identity(self._fold(self._count(), zero, add))
        total.set_shape(shapes[0])
        return total

    def _count(self) -> tf.Tensor:
        # An empty batch is one empty chunk, which gives the result its shape.
        with tf.control_dependencies(self._needs):
            return tf.maximum((self._batch + self._size - 1) // self._size, 1)

    def _fold(self, count: tf.Tensor, initial: Any, step: Callable[..., Any]) -> Any:
        def body(index: tf.Tensor, state: Any) -> Any:
            start = index * self._size
            return index + 1, step(index, lambda tensor: tensor[start : start + self._size], state)

        return tf.while_loop(
            lambda index, _: index < count, body, (0, initial), parallel_iterations=2, name="chunks"
        )[1]
