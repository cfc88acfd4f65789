"""Deadness passes back through each family of ops, by masks and by NaN."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop.dead.oracle import NAN, quick_session

RANDOM = np.random.RandomState(0)
CLEAN = RANDOM.uniform(0.5, 1, [2, 4, 4, 2]).astype("float32")
FIRST = np.arange(CLEAN.size).reshape(CLEAN.shape) == 0


def batch_norm(x, w, is_training):
    statistics = [None] * 2 if is_training else [[0.0, 1.0], [1.0, 2.0]]
    return tf.nn.fused_batch_norm(x, w[0], w[1], *statistics, is_training=is_training)[0]


def kernel(w):
    return tf.stack([[w, 2 * w], [-w, w]])


OPS = {
    "concat": lambda x, w: tf.concat([x, x * w[0]], 1),
    "unstack": lambda x, w: tf.add_n(tf.unstack(x * w[0], 2, 3)),
    "pad": lambda x, w: tf.pad(x * w[0], [[0, 0], [1, 1], [1, 0], [0, 0]], "REFLECT"),
    "tile": lambda x, w: tf.tile(x / w[0], [1, 2, 1, 1]),
    "cumsum": lambda x, w: tf.cumsum(tf.nn.bias_add(x, w[0]), 1, reverse=True),
    "segments": lambda x, w: tf.unsorted_segment_sum(x * w[0], [1, 0], 2),
    "pool": lambda x, w: tf.nn.avg_pool(x * w[0], 2, 2, "VALID"),
    "mean": lambda x, w: tf.reduce_mean(tf.squared_difference(x, w[0]), [-1, 1]),
    "prod": lambda x, w: tf.reduce_prod(x + w[0], 2),
    "activations": lambda x, w: tf.nn.swish(tf.nn.elu(tf.nn.softplus(tf.erf(x - w[0])))),
    "log softmax": lambda x, w: tf.nn.log_softmax(x * w[0]),
    "cross entropy": lambda x, w: tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=np.zeros([2, 4, 4], int), logits=x * w[0]
    ),
    "batch product": lambda x, w: tf.matmul(x, w, transpose_b=True),
    "second operand": lambda x, w: tf.matmul(w, x, adjoint_b=True),
    "einsum": lambda x, w: tf.einsum("bhwc,cd->dbwh", x, w),
    "convolution": lambda x, w: tf.nn.conv2d(x, kernel(w), [1, 2, 2, 1], "SAME"),
    "depthwise": lambda x, w: tf.nn.depthwise_conv2d(x, kernel(w), [1] * 4, "VALID"),
    "transposed": lambda x, w: tf.nn.conv2d_transpose(x, kernel(w), [2, 8, 8, 2], [1, 2, 2, 1]),
    "frozen batch norm": lambda x, w: batch_norm(x, w, False),
    "batch norm": lambda x, w: batch_norm(x, tf.stop_gradient(w), True) + w[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_what_reads_a_spoilt_entry_can_be_left_out(name):
    x, w = tf.placeholder(tf.float32, [None, 4, 4, 2]), tf.Variable([[0.5, -1.0], [2.0, 0.7]])
    y = OPS[name](x**0.5, w)
    keep = tf.placeholder(tf.bool, y.shape)
    loss = tf.where(keep, tf.sin(y), tf.zeros_like(y))
    ours, stock = (each.gradients(loss, [x, w]) for each in (tso, tf))
    with quick_session() as session:
        session.run(w.initializer)
        feed = {keep: np.isfinite(session.run(y, {x: np.where(FIRST, NAN, CLEAN)}))}
        expected = session.run([*map(tf.convert_to_tensor, stock)], {**feed, x: CLEAN})
        assert feed[keep].any() and expected[1].any()
        for spoilt in (1, 0, NAN):
            at = np.where(FIRST, spoilt, CLEAN)
            found = session.run([*map(tf.convert_to_tensor, ours)], {**feed, x: at})
            for a, b in zip(found, expected):
                np.testing.assert_allclose(a, b, 1e-4, 1e-5, equal_nan=False, err_msg=str(spoilt))
