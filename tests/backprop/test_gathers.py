"""Gathers with `batch_dims`, for which TensorFlow adds the gradient to the wrong rows."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop.dead.oracle import assert_cured, differences, quick_session, total
from tests.support import TF1, control_flow, run

TABLE = np.random.RandomState(0).uniform(1, 2, [2, 2, 3, 2])
PICKS = np.array([[2, 0], [1, 1]])


def gathered(table):
    return tf.gather(table, PICKS, axis=2, batch_dims=1)


def on_a_tape(function):
    def gradients(y, x):
        with tso.patch():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = total(function(x))
            return [tape.gradient(y, x)]

    return gradients


def is_true(gradients, function, shape=TABLE.shape):
    x = tf.placeholder(tf.float64, shape)
    y = total(function(x))
    (found,) = gradients(y, x)
    with quick_session() as session:
        expected = differences(lambda value: session.run(y, {x: value}), TABLE)
        return np.allclose(session.run(found, {x: TABLE}), expected, atol=1e-5)


def test_stock_is_wrong_on_tensorflow_1():
    assert is_true(tf.gradients, gathered) != TF1


@pytest.mark.parametrize("shape", [TABLE.shape, None])
@pytest.mark.parametrize(
    "picks, axis, batch_dims",
    [(PICKS, 2, 1), (PICKS, -2, 1), (PICKS, 2, -1), (PICKS[..., None] % 2, 3, 2)],
)
def test_ours_is_right(picks, axis, batch_dims, shape):
    assert is_true(
        tso.gradients, lambda x: tf.gather(x, picks, None, None, axis, batch_dims), shape
    )


def test_in_a_function_that_stock_has_differentiated_and_on_a_tape():
    function = tensorflow.function(gathered, autograph=False)
    is_true(tf.gradients, function)
    assert is_true(tso.gradients, function)
    assert is_true(on_a_tape(gathered), gathered)


@pytest.mark.parametrize("version", [1, 2])
def test_in_a_cond(version):
    with control_flow(version):
        assert is_true(
            tso.gradients,
            lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: gathered(x), lambda: x[:, :, :2]),
        )


def test_the_entries_that_it_leaves_out_are_dead():
    table = TABLE.copy()
    table[0, :, 1] = table[1, :, 0] = table[1, :, 2] = 0
    assert_cured(lambda x: gathered(tf.log(x)), table)


def test_a_variables_own_gather():
    table = tf.Variable(np.ones([2, 3]), use_resource=True)
    picked = tf.raw_ops.ResourceGather(
        resource=table.handle, indices=PICKS, dtype=tf.float64, batch_dims=1
    )
    np.testing.assert_array_equal(
        run(tso.gradients(total(picked), table)), [[[2, 0, 1], [0, 7, 0]]]
    )


def test_per_example_gradients():
    table = tf.Variable(TABLE)
    losses = tf.reduce_sum(gathered(table), [1, 2, 3])
    expected = np.zeros([2, *TABLE.shape])
    for example, rows in enumerate(PICKS):
        for row in rows:
            expected[example, example, :, row] += 1
    (found,) = run(tso.per_example_gradients(losses, [table], method="loop"))
    np.testing.assert_array_equal(found, expected)
