"""In the loop, an example that is not finite counts as zero and leaves the others alone."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, definition, per_example
from tests.support import TF1, control_flow, session


def flattened(d, x):
    steps = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 3])
    hidden = tf.nn.bias_add(steps @ d.weight(3, 3), d.weight(3))
    hidden = tf.transpose(tf.reshape(d.weight(3) / (2 + tf.tanh(hidden)), [2, -1, 3]), [1, 0, 2])
    return tf.tensordot(hidden * tf.gather(d.weight(4, 3), d.ids(4, 2)), d.weight(3, 2), 1)


def images(d, x):
    hidden = tf.nn.conv2d(x[..., None], d.weight(2, 2, 1, 4), 1, "SAME")
    statistics = {"mean": tf.zeros([4]), "variance": tf.ones([4]), "is_training": False}
    return tf.nn.fused_batch_norm(hidden, d.weight(4), d.weight(4), **statistics)[0]


def recurrence(d, x):
    kernel, bias = d.weight(3, 3, use_resource=True), d.weight(3, use_resource=True)
    step = lambda time, h: (time + 1, tf.tanh(h @ kernel + x[:, time] * bias))  # noqa: E731
    last = tf.while_loop(lambda time, _: time < 2, step, (0, x[:, 0]))[1]
    return tf.cond(d.fed(True, []), lambda: last @ kernel, lambda: last)


def fused_layer(d, x):
    return tso.lstm_layer(3, return_sequences=True)(x)


def called_function(d, x):
    kernel = d.weight(3, 3, use_resource=True)
    return tf.function(lambda: x[:, 0] @ kernel, autograph=False)()


def clipped_with_a_bad_example(model, with_inputs=False):
    """Return the sums, and what they would be if the example counted as zero."""
    data = Data(dtype=tf.float32)
    x, example = data.floats(2, 3), tf.placeholder(tf.int32, [])
    ys, xs = per_example(model(data, x)), tf.trainable_variables() + [x] * with_inputs
    found, row = tso.clipped_gradient_sum(ys, xs, 0.1, method="loop"), definition(ys, xs, example)
    spoilt = data.feed[x] * np.reshape([1, np.nan, 1], [3, 1, 1])
    with session() as opened:
        rows = [opened.run(row, {**data.feed, example: i}) for i in (0, 2)]
        found = opened.run(found, {**data.feed, x: spoilt})
    rows = [np.concatenate(list(map(np.ravel, row))) for row in rows]
    expected = sum(row * min(1, 0.1 / np.linalg.norm(row)) for row in rows)
    return np.concatenate(list(map(np.ravel, found))), expected


@pytest.mark.parametrize(
    "model", [flattened, *(pytest.param(m, marks=pytest.mark.slow) for m in (images, fused_layer))]
)
def test_the_other_examples_keep_their_gradients(model):
    np.testing.assert_allclose(*clipped_with_a_bad_example(model, True), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1] if TF1 else [1, 2])
def test_weights_in_a_loop_and_a_branch(version):
    with control_flow(version):
        np.testing.assert_allclose(*clipped_with_a_bad_example(recurrence), atol=1e-6)


def test_rows_that_cannot_be_kept_apart_give_nan_and_not_zero():
    found, _ = clipped_with_a_bad_example(called_function)
    assert np.isnan(found).all()


@pytest.mark.slow
def test_weights_in_a_v2_cond_in_a_v2_loop():
    data = Data()
    x, kernel, flag = data.floats(2), tf.convert_to_tensor(data.weight(2, 2)), data.fed(True, [])

    def step(time, h):
        return time + 1, tf.cond(flag, lambda: tf.sin(h @ kernel), lambda: h)

    with control_flow(2):
        check(tf.while_loop(lambda time, _: time < 2, step, (0, x))[1], data, method="loop")
