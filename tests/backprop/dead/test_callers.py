"""Everything that takes gradients for a user leaves dead entries out."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop.dead.oracle import INF, NAN
from tests.support import control_flow, needs_tf2, run, weight

CLEAN = np.random.RandomState(0).uniform(0.5, 1, [3, 2, 4]).astype("float32")
IS_REAL = np.array([[True, True], [True, False], [False, False]])


def padded(filler):
    return np.where(IS_REAL[..., None], CLEAN, np.float32(filler))


def missing_labels(x):
    guess = tf.tanh(weight("b", 4) + tf.ones_like(x) * weight("w", 4))
    return tf.where_v2(IS_REAL[..., None], (x - guess) ** 2, 0.0)


def dense_on_padding(x):
    h = tf.tanh(tf.tensordot(x, weight("w", 4, 3), 1) + weight("b", 3)) * weight("scale", 3)
    return tf.where_v2(IS_REAL[..., None], h, 0.0)


def convolution_on_padding(x):
    h = tf.sigmoid(tf.nn.conv2d(x[..., None], weight("w", 1, 2, 1, 2), [1] * 4, "VALID"))
    return tf.reduce_sum(h, 3) * tf.cast(IS_REAL[..., None], tf.float32)


def roots(x):
    return tf.where_v2(IS_REAL[..., None], (x * (weight("w", 4) + 1)) ** 0.5, 0.0)


def regulariser(x):
    w = tf.get_variable("w", [4], initializer=tf.zeros_initializer())
    return tf.where_v2(IS_REAL[..., None], x + w, 0.0) + tf.sqrt(tf.reduce_sum(w * w))


def entropy_of_weights(x):
    w = tf.get_variable("w", initializer=[0.0, 0.5, -1.0, 2.0])
    entropy = tf.reduce_sum(tf.where(w > 0, w * tf.log(w), w))
    return tf.where_v2(IS_REAL[..., None], x * tf.where(w > 0, w**0.5, w), 0.0) + entropy


@pytest.mark.parametrize("method", ["one_pass", pytest.param("loop", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "model, filler",
    [
        (missing_labels, NAN),
        (dense_on_padding, NAN),
        (convolution_on_padding, INF),
        (roots, 0),
        (regulariser, 0),
        (entropy_of_weights, 0),
    ],
)
def test_per_example_gradients(model, filler, method):
    x = tf.placeholder(tf.float32, CLEAN.shape)
    losses = tf.reduce_sum(model(x), [1, 2])
    weights = tf.trainable_variables()
    found = run(tso.per_example_gradients(losses, weights, method=method), {x: padded(filler)})
    rows = [tso.gradients(losses[index], weights) for index in range(3)]
    for each, expected in zip(found, zip(*run(rows, {x: CLEAN}))):
        np.testing.assert_allclose(each, expected, 1e-5, 1e-6, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["one_pass", "loop"])
@pytest.mark.parametrize("version, wrap", [(1, "cond"), (1, "loop"), (2, "call"), (2, "loop")])
def test_clipped_sums_through_control_flow(version, wrap, method):
    x, w = tf.placeholder(tf.float32, CLEAN.shape), weight("w", 4, 4, use_resource=True)

    def step(t):
        h = tf.square(tf.tanh(x[:, t] @ w)) ** 0.8 + x[:, t]
        return tf.reduce_sum(tf.where(tf.is_finite(x[:, t]), h, tf.zeros_like(h)), 1)

    with control_flow(version):
        if wrap == "loop":
            start = (0, tf.zeros(3))
            losses = tf.while_loop(lambda t, _: t < 2, lambda t, s: (t + 1, s + step(t)), start)[1]
        elif wrap == "cond":
            losses = tf.cond(tf.reduce_sum(w) < 99, lambda: step(1), lambda: step(0))
        else:
            losses = tensorflow.function(lambda: step(1), autograph=False)()
        (found,) = tso.clipped_gradient_sum(losses, w, 1e6, method=method)
        (expected,) = tso.gradients(losses, w)
    found, expected = run([found, expected], {x: padded(NAN)})
    assert expected.any()
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6, equal_nan=False)


def test_a_safe_optimizer():
    x = tf.placeholder(tf.float32, CLEAN.shape)
    loss = tf.reduce_sum(dense_on_padding(x))
    optimizer = tso.safe_optimizer(tf.train.GradientDescentOptimizer(1))
    found = [gradient for gradient, _ in optimizer.compute_gradients(loss)]
    stock = tf.gradients(loss, tf.trainable_variables())
    assert np.isnan(run(stock, {x: padded(NAN)})[0]).all()
    for each, expected in zip(run(found, {x: padded(NAN)}), run(stock, {x: CLEAN})):
        np.testing.assert_allclose(each, expected, 1e-6)


@needs_tf2
@pytest.mark.eager
def test_keras_fit_under_the_patch():
    keras = tensorflow.keras
    x, y = CLEAN[:, 0], padded(NAN)[:, 1]

    def loss(labels, guess):
        return tf.reduce_sum(tf.where(tf.is_nan(labels), 0 * guess, tf.square(labels - guess)), 1)

    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(1.0), loss)
    with tso.patch():
        model.fit(x, y, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 2 * x.T @ np.nan_to_num(y) / 3, 1e-5)
