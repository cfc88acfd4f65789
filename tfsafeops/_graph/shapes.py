"""Sizes that are static where they can be, and sums along the example axis."""

import functools
import operator
from typing import Any, Iterable, List, Optional, Sequence

from tfsafeops._tf import tensors, tf, xla

Shape = Sequence[Optional[int]]


def sizes_of(tensor: tf.Tensor, static: Optional[Shape] = None) -> List[Any]:
    """Return each axis' size: an integer, or else a scalar tensor."""
    known = list(tensor.shape.as_list() if static is None else static)
    if None not in known:
        return known
    dynamic = tensors.shape(tensor)
    if dynamic.shape.is_fully_defined():  # one op, where each index would take four
        dynamic = tf.unstack(dynamic)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(known)]


def leading_size(tensor: tf.Tensor) -> Any:
    return sizes_of(tensor, tensor.shape.as_list()[:1])[0]


def static_shape(sizes: Iterable[Any]) -> tuple:
    return tuple(size if isinstance(size, int) else None for size in sizes)


def times(sizes: Iterable[Any]) -> Any:
    factors = [size for size in sizes if not (isinstance(size, int) and size == 1)]
    return functools.reduce(operator.mul, factors) if factors else 1


def reshaped(tensor: tf.Tensor, sizes: Sequence[Any]) -> tf.Tensor:
    """Like `tf.reshape`, but free if only the leading size is open and the rest is unchanged."""
    wanted = static_shape(sizes[1:])
    unchanged = all(wanted) and tensor.shape.ndims and tuple(tensor.shape.as_list()[1:]) == wanted
    return tensor if unchanged else tf.reshape(tensor, list(sizes))


def with_rows(tensor: tf.Tensor, sizes: Sequence[Any], like: tf.Tensor) -> tf.Tensor:
    """Reshape to as many rows as `like` has, each of `sizes`. Static ones spare some ops."""
    is_static = all(static_shape(sizes)) and like.shape.as_list()[0] is None
    return tf.reshape(tensor, [-1 if is_static else leading_size(like), *sizes])


def sizes_from(tensor: tf.Tensor, axis: int) -> List[Any]:
    """Return `sizes_of(tensor)[axis:]`, with no op for the earlier ones."""
    return sizes_of(tensor, [0] * axis + tensor.shape.as_list()[axis:])[axis:]


def transposed(tensor: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    return tensor if list(order) == sorted(order) else tf.transpose(tensor, list(order))


def as_matrix(tensor: tf.Tensor) -> tf.Tensor:
    """Flatten all axes but the first."""
    rest = tensor.shape.as_list()[1:]
    if None in rest or 0 in rest:
        rows, *others = sizes_of(tensor)
        return tf.reshape(tensor, [rows, times(others)])
    return reshaped(tensor, [-1, times(rest)])


def row_sums(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tensor, list(range(1, tensor.shape.ndims)))


def squared_row_norms(tensor: tf.Tensor) -> tf.Tensor:
    rank = tensor.shape.ndims
    return tf.square(tensor) if rank == 1 else sum_of_squares(tensor, list(range(1, rank)))


def sum_of_squares(tensor: tf.Tensor, axes: Optional[List[int]] = None) -> tf.Tensor:
    if xla.is_compiling():
        return tf.reduce_sum(tf.square(tensor), axes)
    # This op reads `tensor` once and stores no squares, but XLA lacks it.
    return tf.square(tf.math.reduce_euclidean_norm(tensor, axes))


def scale_rows(tensor: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tensor * tf.reshape(weights, [-1] + [1] * (tensor.shape.ndims - 1))


def scale_or_drop_rows(tensor: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Like `scale_rows`, but a weight of 0 gives zeros even from a NaN."""
    spread = tf.reshape(weights, [-1] + [1] * (tensor.shape.ndims - 1))
    return tf.math.multiply_no_nan(tensor, spread)


def working_dtype(dtype: tf.DType) -> tf.DType:
    """Squares and long sums do not fit half precision."""
    return tf.float32 if dtype.base_dtype in (tf.float16, tf.bfloat16) else dtype.base_dtype


def as_dense(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        # Unlike convert_to_tensor, this does not warn of the memory that was asked for.
        rows = gradient.dense_shape[0]
        return tf.unsorted_segment_sum(widened(gradient.values), gradient.indices, rows)
    return widened(gradient)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, working_dtype(tensor.dtype))
