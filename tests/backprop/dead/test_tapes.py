"""A tape does not say which op it differentiates. A zero by chance must not pass for dead."""

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import run


def slope(function):
    x = tf.constant([0.0, 4.0])
    with tso.patch():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return run(tape.gradient(y, x))


def test_twins_that_are_both_left_out():
    def guarded(x):
        return tf.where_v2(tf.is_finite(tf.log(x)), tf.log(x), x) + tf.where_v2(x > 1, tf.log(x), x)

    np.testing.assert_allclose(slope(guarded), [2, 0.5])


def test_a_twin_that_is_live_at_the_pole():
    found = slope(lambda x: tf.where_v2(x > 0, tf.log(x), x) + tf.exp(tf.log(x)))
    np.testing.assert_allclose(found, [np.nan, 1.25])


def test_a_custom_gradients_zero_beyond_a_functions_edge():
    @tf.custom_gradient
    def negated_square(x):
        return -x * x, lambda given: given * -2 * x

    root = tensorflow.function(lambda x: x**0.5, autograph=False)
    found = slope(lambda x: tf.where_v2(x < 9, negated_square(root(x)), x))
    np.testing.assert_allclose(found, [np.nan, -1])
