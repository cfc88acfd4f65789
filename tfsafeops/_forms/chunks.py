"""Working on a few examples at a time, where all of them at once would take too much memory.

XLA needs one size for all the chunks, so the last one may overlap the one before it.
"""

from typing import Any, Callable, Optional, Sequence, Tuple

from tfsafeops._graph.shapes import leading_size, sizes_from
from tfsafeops._tf import devices, tf, xla

Select = Callable[[tf.Tensor], tf.Tensor]

CHUNK_ELEMENTS = 1 << 19  # what a CPU's cache holds
_GPU_FACTOR = 64  # a GPU needs large kernels
_COUNTS_TRIED = 4


def everything(tensor: tf.Tensor) -> tf.Tensor:
    return tensor


class Chunk:
    """Selects `size` examples from `start` on. Earlier chunks had those before `first_new`."""

    def __init__(self, start: Any, size: Any, first_new: Any) -> None:
        self._start, self._size, self._first_new = start, size, first_new

    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        static = [self._size if isinstance(self._size, int) else None, *tensor.shape.as_list()[1:]]
        others = sizes_from(tensor, 1)
        chunk = tf.slice(tensor, [self._start] + [0] * len(others), [self._size, *others])
        chunk.set_shape(static)
        return chunk

    def new(self, dtype: tf.DType) -> tf.Tensor:
        """Return 1 for each example that no earlier chunk had, else 0. Sums are weighted by it."""
        return tf.cast(tf.range(self._size) >= self._first_new - self._start, dtype)


class Chunks:
    """The examples of `sample` in runs, each of at most `CHUNK_ELEMENTS / width` examples.

    The work must not start unless `sample` and `needs` are alive: in a branch that is not taken,
    a loop that has only some of its inputs never ends. A `width` of None asks for single examples.
    """

    def __init__(
        self, sample: tf.Tensor, width: Optional[int], needs: Sequence[tf.Tensor] = ()
    ) -> None:
        room = CHUNK_ELEMENTS * (_GPU_FACTOR if devices.has_gpu() else 1)
        self._most = 1 if width is None else max(1, room // max(width, 1))
        self._batch = leading_size(sample)
        self._count, self._size = _division(self._batch, self._most)
        self._needs = [sample, *needs]

    def concatenate(self, function: Callable[[Chunk], tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        return self.scan(lambda chunk, nothing: (nothing, function(chunk)), [], dtype)[1]

    def add(
        self, function: Callable[[Chunk], tf.Tensor], shape: Sequence[Any], dtype: tf.DType
    ) -> tf.Tensor:
        if self._is_single():
            return function(self._whole())
        # The sum over no examples is zeros of a shape that only a run knows.
        zeros = function(Chunk(0, 0, 0)) if None in shape else tf.zeros(shape, dtype)

        def add(index: tf.Tensor, chunk: Chunk, total: tf.Tensor) -> tf.Tensor:
            following = total + function(chunk)
            following.set_shape(zeros.shape)
            return following

        return self._fold(zeros, add)

    def scan(
        self, step: Callable[[Chunk, Any], Tuple[Any, tf.Tensor]], initial: Any, dtype: tf.DType
    ) -> Tuple[Any, tf.Tensor]:
        """Return the last state, and the concatenation of what else `step` gave."""
        if self._is_single():
            return step(self._whole(), initial)
        shapes = []

        def write(index: tf.Tensor, chunk: Chunk, state: Any) -> Any:
            following, piece = step(chunk, state[0])
            shapes.append(piece.shape)
            return following, state[1].write(index, piece)

        pieces = tf.TensorArray(dtype, self._count, infer_shape=False)
        last, pieces = self._fold((initial, pieces), write)
        whole = self._without_overlap(pieces.concat())
        batch = self._batch if isinstance(self._batch, int) else None
        whole.set_shape(tf.TensorShape([batch]).concatenate(shapes[0][1:]))
        return last, whole

    def _is_single(self) -> bool:
        return isinstance(self._count, int) and self._count == 1

    def _whole(self) -> Chunk:
        return Chunk(0, self._batch, 0)

    def _without_overlap(self, rows: tf.Tensor) -> tf.Tensor:
        overlap = 0 if self._most == 1 else self._count * self._size - self._batch
        if isinstance(overlap, int) and not overlap:
            return rows
        examples = tf.range(self._batch)
        in_last = tf.cast(examples >= self._batch - self._size, tf.int32)
        return tf.gather(rows, examples + overlap * in_last)

    def _fold(self, initial: Any, step: Callable[..., Any]) -> Any:
        with tf.control_dependencies(self._needs):
            count = tf.identity(self._count)
        last_start = self._batch - self._size
        # In a loop XLA knows the shape of what is captured, but not always its value.
        ruler = None if isinstance(self._size, int) else tf.range(self._size)

        def body(index: tf.Tensor, state: Any) -> Any:
            size = self._size if ruler is None else tf.size(ruler)
            first_new = index * size
            chunk = Chunk(tf.minimum(first_new, last_start), size, first_new)
            return index + 1, step(index, chunk, state)

        return tf.while_loop(
            lambda index, _: index < count,
            body,
            (0, initial),
            parallel_iterations=2,
            maximum_iterations=self._count if xla.is_compiling() else None,  # for its gradient
            name="chunks",
        )[1]


def _division(batch: Any, most: int) -> Tuple[Any, Any]:
    """Return a number of chunks and their size, of at most `most`, that overlap little.

    An empty batch is one empty chunk, which gives the result its shape.
    """
    static = isinstance(batch, int)
    count = (max if static else tf.maximum)((batch + (most - 1)) // most, 1)
    if most > 1 and static:
        counts = range(count, count + _COUNTS_TRIED)
        count = min(counts, key=lambda each: -batch % each)
    elif most > 1:
        extra = tf.range(_COUNTS_TRIED)
        count += tf.reduce_min(-batch % (count + extra) * _COUNTS_TRIED + extra) % _COUNTS_TRIED
    return count, (batch + count - 1) // count
