"""The loop method's rows, and their definition."""

import numpy as np
import tensorflow.compat.v1 as tf

from tfsafeops.per_example._loop import fold_examples


def trainable():
    """The tensors by which `tf.gradients` knows the trainable variables."""
    return [v.handle if hasattr(v, "handle") else v.op.outputs[0] for v in tf.trainable_variables()]


def dense(gradient):
    if isinstance(gradient, tf.IndexedSlices):
        total = tf.cast(gradient.dense_shape[0], gradient.indices.dtype)
        return tf.unsorted_segment_sum(gradient.values, gradient.indices, total)
    return gradient


def flat(row):
    return tf.concat([tf.reshape(tf.cast(dense(g), tf.float64), [-1]) for g in row], 0)


def looped_rows(ys, xs):
    """Return [B, all elements of xs]."""
    empty = tf.TensorArray(tf.float64, tf.size(ys))
    return fold_examples(ys, xs, empty, lambda i, row, rows: rows.write(i, flat(row))).stack()


def defined_rows(ys, xs, count):
    return tf.stack([flat(tf.gradients(ys[i], xs)) for i in range(count)])


def assert_same_rows(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert np.isfinite(expected).all() and not np.allclose(expected[0], expected[-1])
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
