"""No backward loop holds a temporary variable, whatever the session's config."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop import loops
from tests.backprop.checks import assert_close, without_rewrites
from tests.backprop.placements import data
from tests.hazards import (
    assert_collides,
    run_and_inspect,
    temporaries_in,
    temporaries_in_loops,
    wide_sums_in_loops,
)
from tests.support import TF1, control_flow, needs_tf2, session, under_memory_pressure

METHODS = {name: value for name, value in vars(tf.AggregationMethod).items() if name.isupper()}


def assert_cured(stock, safe):
    """Stock has the hazard, the safe gradients have none, and one run gives equal values."""
    assert temporaries_in_loops(stock)
    assert not wide_sums_in_loops(safe)
    with session(without_rewrites()) as opened:
        assert_close(*opened.run([safe, stock]))


def seed_everything():
    """Keras draws the seeds of its ops from Python's and NumPy's generators."""
    for seed in (random.seed, np.random.seed, tf.set_random_seed):
        seed(0)


def assert_cured_under_pressure(build):
    """`build(gradients)` returns a fetch for which Grappler rewrites stock's sums."""
    with tf.Graph().as_default():
        seed_everything()
        fetch = build(tf.gradients)
        with session(without_rewrites()) as opened:
            expected = opened.run(fetch)
        assert_collides(fetch)
    with tf.Graph().as_default():
        seed_everything()
        fetch = build(tso.gradients)
        got, partitions = run_and_inspect(fetch)
    assert not temporaries_in(partitions) and not temporaries_in_loops(fetch)
    np.testing.assert_allclose(got, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, version",
    [
        (loops.nested_loops, 1),
        (loops.cond_in_a_loop, 1),
        (loops.cond_in_a_loop, 2),
        (loops.loop_in_a_cond, 2),
        (loops.function_in_a_loop, 1),
        (loops.keras_gru, 1),
        (loops.keras_lstm, 2),
        (loops.raw_rnn, 1),
    ],
)
def test_loops(model, version):
    with control_flow(version):
        loss, xs = model()
        assert_cured(tf.gradients(loss, xs), tso.gradients(loss, xs))


@pytest.mark.parametrize("method, version", [(name, 1) for name in METHODS] + [("DEFAULT", 2)])
def test_aggregation_methods(method, version):
    with control_flow(version):
        loss, xs = loops.simple_loop()
        stock = tf.gradients(loss, xs, aggregation_method=METHODS[method])
        assert_cured(stock, tso.gradients(loss, xs, aggregation_method=METHODS[method]))


def inside_a_loop(gradients):
    def step(h):
        return h - 0.1 * gradients(tf.reduce_sum(loops.fan_out(h)), h)[0]

    return [loops.repeat(step, data(4, 8))]


def through_a_loop_inside_a_cond(gradients):
    x = data(4, 8)

    def differentiate():
        h = tf.identity(x)
        return gradients(loops.repeat(loops.fan_out, h), h)[0]

    return [tf.cond(x[0, 0] > -9, differentiate, lambda: x)]


def inside_a_cond_inside_a_loop(gradients):
    def step(h):
        def descend():
            g = tf.identity(h)
            return g - 0.1 * gradients(loops.fan_out(g), g)[0]

        return tf.cond(h[0, 0] > -9, descend, lambda: h)

    return [loops.repeat(step, data(4, 8))]


def through_a_loop_inside_a_loop(gradients):
    def step(h):
        return h - 0.1 * gradients(loops.repeat(loops.fan_out, h, times=2), h)[0]

    return [loops.repeat(step, data(4, 8))]


@pytest.mark.parametrize(
    "build, version",
    [
        (inside_a_loop, 1),
        (inside_a_loop, 2),
        (through_a_loop_inside_a_cond, 1),
        (inside_a_cond_inside_a_loop, 2),
        (through_a_loop_inside_a_loop, 1),
    ],
)
def test_gradients_taken_inside_control_flow(build, version):
    with control_flow(version):
        assert_cured(build(tf.gradients), build(tso.gradients))


@pytest.mark.slow
def test_second_derivatives_through_a_v2_loop():
    def curvature(gradients):
        return gradients(tf.reduce_sum(tf.square(gradients(loss, xs)[0])), xs)

    with control_flow(2):
        loss, xs = loops.simple_loop()
        assert_cured(curvature(tf.gradients), curvature(tso.gradients))


def test_sums_outside_loops_are_left_alone(graph):
    x = data(4, 8)
    (gradient,) = tso.gradients(loops.fan_out(x), x)
    assert (gradient.op.type, len(gradient.op.inputs)) == ("AddN", 4)


@pytest.mark.slow
def test_nested_v2_loops_under_memory_pressure():
    with control_flow(2):
        assert_cured_under_pressure(lambda g: under_memory_pressure(g(*loops.nested_loops())))


@pytest.mark.slow
@pytest.mark.skipif(not TF1, reason="later Keras cannot call one layer twice with v1 loops")
def test_trajectory_predictor_under_memory_pressure():
    with control_flow(1):
        assert_cured_under_pressure(lambda g: under_memory_pressure(loops.trajectory_predictor(g)))


@pytest.mark.slow
@needs_tf2
def test_trajectory_predictor_in_v2_loops():
    def outcome(gradients):
        with control_flow(2), tf.Graph().as_default():
            seed_everything()
            results = loops.trajectory_predictor(gradients)
            with session(without_rewrites()) as opened:
                return opened.run(results), wide_sums_in_loops(results)

    (expected, stock_sums), (got, sums) = outcome(tf.gradients), outcome(tso.gradients)
    assert stock_sums and not sums
    assert_close(got, expected)


@pytest.mark.regression
@pytest.mark.slow
def test_keras_recurrent_dropout():
    def build(gradients):
        layer = tf.keras.layers.LSTM(32, recurrent_dropout=0.3, return_sequences=True)
        x = tf.placeholder_with_default(np.ones([256, 20, 4], "float32"), [None, None, 4])
        loss = tf.reduce_mean(tf.square(layer(x, training=True)))
        return under_memory_pressure([loss] + gradients(loss, layer.trainable_weights))

    with control_flow(1):
        assert_cured_under_pressure(build)


@pytest.mark.slow
@pytest.mark.regression
def test_large_loop_state():
    """No ballast and no dropout: tensors of 16 MiB are enough."""

    def build(gradients):
        x = tf.get_variable("x", [2048, 2048], initializer=tf.constant_initializer(0.1))

        def step(i, h, total):
            terms = [tf.reduce_sum(h[j::12]) * float(j + 1) for j in range(12)]
            return i + 1, tf.tanh(h), total + tf.reduce_sum(tf.stack(terms))

        _, h, total = tf.while_loop(lambda i, *_: i < 4, step, [0, tf.identity(x), 0.0])
        return tf.reduce_mean(tf.abs(gradients(total + tf.reduce_sum(h), [x])[0]), 0)

    with control_flow(1):
        assert_cured_under_pressure(build)
