"""The loop method's rows, and their definition."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.support import session
from tfsafeops._per_example.loop import fold_examples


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


def check_rows(found, ys, xs, feed=None):
    """Compare each row of `found` with `tf.gradients(ys[i], xs)`, in a run of its own."""
    index = tf.placeholder(tf.int32, [])
    expected = flat(tf.gradients(ys[index], xs))
    with session() as opened:
        example, count = 0, 1
        while example < count:
            rows, row, losses = opened.run([found, expected, ys], {**(feed or {}), index: example})
            example, count = example + 1, len(losses)
            assert len(rows) == count and np.isfinite(row).all() and rows.any()
            error = 1e-5 * np.abs(rows).max()
            np.testing.assert_allclose(rows[example - 1], row, rtol=0, atol=error)
