"""Random compositions of ops, in which most sizes equal the batch's."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example
from tests.support import session

SIZE = 3  # of the batch, and of every axis
AXES = st.integers(0, 2)


def _weight(d, shape):
    """Reuse a weight where one has the shape, so that uses have to be merged."""
    same = [w for w in tf.trainable_variables() if w.shape.as_list() == shape]
    return same[0] if same and d.random.rand() < 0.5 else d.weight(*shape)


def _moved(x, axis):
    order = [other for other in range(3) if other != axis]
    return tf.transpose(x, np.argsort([*order, axis]))


def _flat_dense(d, x, axis):
    shape = [[-1, SIZE], [SIZE, -1], [-1, SIZE * SIZE]][axis]
    flat = tf.reshape(x, shape)
    kernel = _weight(d, [max(shape)] * 2)
    return tf.reshape(kernel @ flat if axis == 1 else flat @ kernel, tf.shape(x))


def _along(axis):
    return [SIZE if other == axis else 1 for other in range(3)]


# Each maps [3, 3, 3] to [3, 3, 3], and mixes or not by where the examples then lie.
STEPS = {
    "dense": lambda d, x, axis: _moved(
        tf.tensordot(x, _weight(d, [SIZE] * 2), [[axis], [0]]), axis
    ),
    "flat_dense": _flat_dense,
    "scale": lambda d, x, axis: x * tf.reshape(_weight(d, [SIZE]), _along(axis)),
    "shift": lambda d, x, axis: tf.tanh(x + tf.expand_dims(_weight(d, [SIZE] * 2), axis)),
    "rotate": lambda d, x, axis: _moved(x, axis),
    "centre": lambda d, x, axis: x - tf.reduce_mean(x, axis, keepdims=True),
    "broadcast_sum": lambda d, x, axis: x * tf.reduce_sum(x, axis),
    "softmax": lambda d, x, axis: tf.nn.softmax(x, axis),
    "gram": lambda d, x, axis: tf.matmul(x, x, transpose_a=axis == 1, transpose_b=axis == 2),
    "with_rotated": lambda d, x, axis: x * _moved(x, axis),
    "reverse": lambda d, x, axis: tf.reverse(x, [axis]),
    "pick": lambda d, x, axis: tf.gather(x, [1, 1, 0], axis=axis),
    "double": lambda d, x, axis: tf.add_n(
        tf.split(tf.sin(tf.concat([x, 2 * x], axis) * _weight(d, [])), 2, axis)
    ),
    "convolve": lambda d, x, axis: tf.nn.conv1d(x, _weight(d, [2, SIZE, SIZE]), 1, "SAME"),
    "stop": lambda d, x, axis: x * tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True)),
}


@pytest.mark.slow
@hypothesis.settings(max_examples=30, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(
    steps=st.lists(st.tuples(st.sampled_from(list(STEPS)), AXES), min_size=2, max_size=6),
    static=st.booleans(),
)
def test_auto_equals_the_definition_and_clipping_is_allowed_only_without_mixing(steps, static):
    with tf.Graph().as_default():
        data = Data(SIZE, static)
        inputs = data.floats(SIZE, SIZE)
        x = inputs * data.weight(SIZE)
        for name, axis in steps:
            x = STEPS[name](data, x, axis)
        ys = per_example(x)
        check(ys, data, method="auto", reductions=False, mixes=True)
        try:
            tso.clipped_gradient_sum(ys, tf.trainable_variables()[-1], 1.0, method="one_pass")
        except tso.UnsupportedGraphError:
            return
        changed = data.feed[inputs] + np.array([5.0, 0, 0])[:, None, None]
        with session() as opened:
            before, after = (opened.run(ys, {inputs: x}) for x in (data.feed[inputs], changed))
        np.testing.assert_allclose(after[1:], before[1:], rtol=1e-12)
