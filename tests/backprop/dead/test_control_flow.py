"""Dead entries inside loops, conds and functions, and across their edges."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.framework.function import Defun

import tfsafeops as tso
from tests.backprop.dead.oracle import NAN, assert_cured, quick_session, total
from tests.support import control_flow, needs_tf2

AT = np.array([[0.0, 2.0], [-1.0, 0.5]])


def root(x):
    """TensorFlow 1.15's own `sqrt` turns any zero gradient into zero."""
    return x**0.5


def in_cond(function):
    return lambda x: tf.cond(x[0, 1] > 0, lambda: function(x), lambda: 2 * x)


def in_map(function):
    return lambda x: tf.map_fn(function, x)


def in_function(function):
    return tensorflow.function(function, autograph=False)


def in_defun(function):
    def call(x):
        y = Defun(x.dtype, func_name="called")(lambda x: function(x))(x)
        y.set_shape(x.shape)
        return y

    return call


def in_all(function):
    return in_function(in_cond(in_map(function)))


def select(x, y):
    return tf.where(x > 0.1, y, x)


WRAPPERS = [
    (1, in_cond),
    (1, in_map),
    (1, in_defun),
    (2, in_cond),
    (2, in_map),
    (2, in_function),
    pytest.param(2, in_all, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("version, wrap", WRAPPERS)
def test_inside(version, wrap):
    with control_flow(version):
        assert_cured(wrap(lambda x: select(x, root(x) * x)), AT)


@pytest.mark.parametrize("version, wrap", WRAPPERS)
def test_a_selection_after_the_edge(version, wrap):
    with control_flow(version):
        assert_cured(lambda x: select(x, wrap(root)(x)), AT, session=tf.Session)


@pytest.mark.slow
@pytest.mark.parametrize("version, wrap", WRAPPERS)
def test_a_root_before_the_edge(version, wrap):
    with control_flow(version):
        assert_cured(lambda x: wrap(lambda y: select(y, y * y) * mask(y))(tf.abs(x) ** 0.5), AT)


def mask(y):
    return tf.cast(y > 0.1, y.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("version, wrap", WRAPPERS)
def test_a_zero_by_chance_does_not_pass_for_dead(version, wrap):
    with control_flow(version):
        x = tf.placeholder(tf.float64, [2, 2])
        y = tf.where(x >= 0, -tf.square(wrap(root)(x)), x)  # its gradient's zero is negative
        (found,) = tso.gradients(y, x)
    with tf.Session() as session:
        np.testing.assert_allclose(session.run(found, {x: AT}), [[NAN, -1], [1, -1]])


@pytest.mark.parametrize("version", [1, 2])
def test_what_only_the_other_branch_reads(version):
    def function(x):
        roots = root(x)
        return tf.cond(x[0, 1] < 0, lambda: roots, lambda: 2 * x)

    with control_flow(version):
        assert_cured(function, AT)


def test_an_unused_result_of_a_function():
    assert_cured(lambda x: in_function(lambda x: (tf.log(x), 2 * x))(x)[1], AT)


@pytest.mark.parametrize("version", [1, 2])
def test_nan_padding_past_the_lengths(version):
    steps = np.array([[[1.0, 2.0], [0.5, 0.2]], [[0.3, -1.0], [NAN, NAN]]])

    def last_state(w):
        data = tf.placeholder_with_default(steps, [None, None, 2])

        def step(t, h):
            new = tf.tanh(tf.matmul(data[t] + h, w)) * tf.sigmoid(h + data[t])
            return t + 1, tf.where(t < [2, 1], new, h)

        return tf.while_loop(lambda t, _: t < 2, step, (0, tf.zeros_like(data[0])))[1]

    with control_flow(version):
        assert_cured(last_state, AT)


@pytest.mark.slow
@pytest.mark.parametrize("version, wrap", WRAPPERS)
def test_second_derivatives(version, wrap):
    def slope(x):
        return tso.gradients(total(wrap(lambda x: select(x, root(x) * x))(x)), x)[0]

    with control_flow(version):
        x = tf.placeholder(tf.float64, [2, 2])
        (found,) = tso.gradients(slope(x), x)
    with quick_session() as session:
        expected = [[0, 2 * 0.75 / 2**0.5], [0, 4 * 0.75 / 0.5**0.5]]
        np.testing.assert_allclose(session.run(found, {x: AT}), expected)


def test_a_function_keeps_its_stock_gradient_for_others():
    called = in_function(root)
    x = tf.constant(AT)
    ours, stock = (each.gradients(select(x, called(x)), x)[0] for each in (tso, tf))
    with quick_session() as session:
        assert np.isfinite(session.run(ours)).all() and np.isnan(session.run(stock)).any()


EXPECTED = [[1, 0.5 / 2**0.5], [1, 0.5 / 0.5**0.5]]


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("wrap", [lambda f: f, in_cond, in_map, in_function])
@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tape_under_the_patch(wrap, jit):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = select(x, wrap(root)(x))
        return tape.gradient(y, x)

    assert np.isnan(tensorflow.function(step)(tf.constant(AT))).any()
    with tso.patch():
        found = tensorflow.function(step, jit_compile=jit)(tf.constant(AT))
    np.testing.assert_allclose(found, EXPECTED)


@needs_tf2
@pytest.mark.eager
def test_a_tape_follows_only_what_it_recorded():
    w = tf.Variable(AT)

    @tensorflow.function
    def step():
        target = 2 * w
        with tf.GradientTape() as tape:
            y = select(w, tf.log(w)) * target + tf.where(w < -0.1, tf.log(-w), 0 * w)
            y += tf.where(w > 1, tf.log(w), 0 * w)
        return tape.gradient(y, w)

    with tso.patch():
        np.testing.assert_allclose(step(), [[0, 2.5], [-3, 2]])


@needs_tf2
@pytest.mark.eager
def test_a_function_and_its_arguments_in_eager_code():
    traces, scale = [], tf.Variable(np.float64(1))

    def loss(x):
        traces.append(x)
        return select(x, scale * root(x))

    for _ in range(2):
        x = tf.constant(AT)
        of_x, of_scale = tso.gradients(loss, [x, scale], args=(x,))
        np.testing.assert_allclose(of_x, EXPECTED)
        np.testing.assert_allclose(of_scale, 2**0.5 + 0.5**0.5)
    assert len(traces) == 1
    np.testing.assert_allclose(tso.gradients(lambda: loss(x), x)[0], EXPECTED)
    with pytest.raises(tso.InvalidArgumentError, match="tf.stop_gradient"):
        tso.gradients(loss, [x], args=(x,), stop_gradients=[x])
