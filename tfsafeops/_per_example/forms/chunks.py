"""Working on a few examples at a time, where all of them at once would take too much memory."""

import functools
from typing import Any, Callable, Optional, Sequence, Tuple

from tfsafeops._per_example.forms.shapes import leading_size
from tfsafeops._tf import tf

Select = Callable[[tf.Tensor], tf.Tensor]

CHUNK_ELEMENTS = 1 << 19  # what a CPU's cache holds
_GPU_FACTOR = 64  # a GPU needs large kernels


def everything(tensor: tf.Tensor) -> tf.Tensor:
    return tensor


@functools.lru_cache(maxsize=None)
def _has_gpu() -> bool:
    return bool(tf.config.experimental.list_physical_devices("GPU"))


class Chunks:
    """The examples of `sample` in runs, each of about `CHUNK_ELEMENTS / width` examples.

    The work must not start unless `sample` and `needs` are alive: in a branch that is not taken,
    a loop that has only some of its inputs never ends. A `width` of None asks for single examples.
    """

    def __init__(
        self, sample: tf.Tensor, width: Optional[int], needs: Sequence[tf.Tensor] = ()
    ) -> None:
        room = CHUNK_ELEMENTS * (_GPU_FACTOR if _has_gpu() else 1)
        self._batch = leading_size(sample)
        self._size = 1 if width is None else max(1, room // max(width, 1))
        self._needs = [sample, *needs]

    def concatenate(self, function: Callable[[Select], tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        return self.scan(lambda select, nothing: (nothing, function(select)), [], dtype)[1]

    def add(self, function: Callable[[Select], tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        shapes = []

        def add(index: tf.Tensor, select: Select, total: tf.Tensor) -> tf.Tensor:
            term = function(select)
            shapes.append(term.shape)
            return total + term

        zero = tf.placeholder_with_default(tf.zeros([], dtype), None)  # takes the terms' shape
        total = tf.identity(self._fold(self._count(), zero, add))
        total.set_shape(shapes[0])
        return total

    def scan(
        self, step: Callable[[Select, Any], Tuple[Any, tf.Tensor]], initial: Any, dtype: tf.DType
    ) -> Tuple[Any, tf.Tensor]:
        """Return the last state, and the concatenation of what else `step` gave."""
        count, shapes = self._count(), []

        def write(index: tf.Tensor, select: Select, state: Any) -> Any:
            following, piece = step(select, state[0])
            shapes.append(piece.shape)
            return following, state[1].write(index, piece)

        pieces = tf.TensorArray(dtype, count, infer_shape=False)
        last, pieces = self._fold(count, (initial, pieces), write)
        whole, batch = pieces.concat(), self._batch if isinstance(self._batch, int) else None
        whole.set_shape(tf.TensorShape([batch]).concatenate(shapes[0][1:]))
        return last, whole

    def _count(self) -> tf.Tensor:
        # An empty batch is one empty chunk, which gives the result its shape.
        with tf.control_dependencies(self._needs):
            return tf.maximum((self._batch + self._size - 1) // self._size, 1)

    def _fold(self, count: tf.Tensor, initial: Any, step: Callable[..., Any]) -> Any:
        def body(index: tf.Tensor, state: Any) -> Any:
            start = tf.reshape(index * self._size, [1])
            stop, stride = start + self._size, tf.constant([1])

            def select(tensor: tf.Tensor) -> tf.Tensor:
                chunk = tf.strided_slice(tensor, start, stop, stride)
                chunk.set_shape([None, *tensor.shape.as_list()[1:]])
                return chunk

            return index + 1, step(index, select, state)

        return tf.while_loop(
            lambda index, _: index < count, body, (0, initial), parallel_iterations=2, name="chunks"
        )[1]
