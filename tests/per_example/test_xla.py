"""Under `jit_compile=True`, and under `xla.compile` on TensorFlow 1."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import per_example
from tests.per_example.compiling import Replayed, check_compiled, compiled
from tests.support import TF1, needs_tf2, run
from tfsafeops._forms import chunks


def dense(d):
    return tf.nn.bias_add(d.floats(20) @ d.weight(20, 12), d.weight(12))


def convolution(d):
    return tf.nn.conv2d(d.floats(3, 2, 1), d.weight(2, 2, 1, 2), 1, "SAME")


def volumes(d):
    return tf.nn.conv3d(d.floats(3, 2, 2, 1), d.weight(2, 2, 1, 1, 2), [1, 2, 1, 1, 1], "SAME")


def unknown_length(d):
    return tf.tensordot(d.floats(2, 12, unknown=[1]), d.weight(12, 12), 1)


def tied_embedding(d):
    table = d.weight(4, 12)
    return tf.tensordot(tf.gather(table, d.ids(4, 3)), table, [[2], [1]])


def normalised(d):
    return d.floats(6) @ tf.nn.softmax(d.weight(6, 6))


def decayed(d):
    kernel = d.weight(20, 30)
    return d.floats(20) @ kernel + 0.01 * tf.nn.l2_loss(kernel)


def overlapping_slices(d):
    flat, x = d.weight(32), d.floats(2, 4)
    first, second = tf.reshape(flat[:16], [4, 4]), tf.reshape(flat[8:24], [4, 4])
    return tf.tensordot(tf.tensordot(x, first, 1), second, 1)


def branch(d):
    x, kernel, scale, flag = d.floats(12), d.weight(12, 12), d.weight(12), d.fed(True, [])
    return tf.cond(flag, lambda: x @ kernel, lambda: x * scale)


def recurrence(d):
    x, kernel, bias = d.floats(12), d.weight(12, 12), d.weight(12)
    step = lambda time, h: (time + 1, tf.tanh(h @ kernel + bias))  # noqa: E731
    return tf.while_loop(lambda time, _: time < 3, step, (0, x), maximum_iterations=4)[1]


def centred(d):
    hidden = d.floats(4) @ d.weight(4, 4)
    return (hidden - tf.reduce_mean(hidden, 0)) @ d.weight(4, 3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "model, method, batch, static",
    [
        (convolution, "one_pass", 7, False),
        (dense, "loop", 3, False),
        # TensorFlow 1 fails on a reduction in a branch when it evaluates a constant result.
        pytest.param(convolution, "one_pass", 0, False, marks=[pytest.mark.slow, needs_tf2]),
        slow(dense, "loop", 0, False),
        slow(dense, "one_pass", 1, True),
        slow(volumes, "one_pass", 2, True),
        slow(unknown_length, "one_pass", 3, False),
        slow(tied_embedding, "one_pass", 3, False),
        slow(normalised, "one_pass", 5, True),
        slow(decayed, "one_pass", 3, True),
        slow(overlapping_slices, "one_pass", 7, True),
        slow(centred, "auto", 3, True),
        slow(branch, "auto", 3, False),
        slow(recurrence, "auto", 3, False),
    ],
)
def test_the_five_functions_equal_their_definition(model, method, batch, static, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 100)
    data = Replayed(batch, static, tf.float32)
    check_compiled(lambda d: per_example(model(d)), data, method)


@pytest.mark.parametrize("model", [tied_embedding, slow(branch), slow(recurrence)])
def test_gradients(model):
    data = Replayed(dtype=tf.float32)

    def of(gradients, data):
        ys = per_example(model(data))
        return list(map(tf.convert_to_tensor, gradients(ys, data.weights)))

    expected = of(tf.gradients, data)
    for pair in zip(*run([compiled(lambda: of(tso.gradients, data.again())), expected], data.feed)):
        np.testing.assert_allclose(*pair, atol=1e-4)


@needs_tf2
@pytest.mark.eager
@pytest.mark.slow
@pytest.mark.parametrize("method", ["one_pass", "loop"])
def test_a_function_that_is_compiled_after_it_was_traced(method, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 100)
    random = np.random.RandomState(0)
    xs = [tf.Variable(np.float32(random.randn(*shape))) for shape in [(3, 2), (2, 2, 2, 2)]]

    @tf.function(input_signature=[tf.TensorSpec([None, 2, 2], tf.int32)], autograph=False)
    def step(ids):
        ys = per_example(tf.nn.conv2d(tf.gather(xs[0], ids), xs[1], 1, "SAME"))
        return tso.clipped_gradient_sum(ys, xs, 1.0, method=method)

    traced, ids = (
        step.get_concrete_function(),
        tf.constant(random.randint(0, 3, [7, 2, 2]), "int32"),
    )
    for pair in zip(compiled(lambda: traced(ids)), traced(ids)):
        np.testing.assert_allclose(*pair, atol=1e-5)


def _weight():
    return tf.Variable(tf.ones([2, 2]), use_resource=True)


def test_a_failed_check_of_shapes_stops_the_compilation():
    x, kernel = tf.placeholder(tf.float32, [None, 2]), _weight()
    rows = compiled(lambda: tso.per_example_gradients(x @ kernel, kernel, max_bytes=50))
    assert run(rows, {x: np.ones([3, 2])})[0].shape == (3, 2, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="tfsafeops_check_failed.*max_bytes"):
        run(rows, {x: np.ones([4, 2])})


@pytest.mark.parametrize("method", ["one_pass", slow("loop")])
def test_a_failed_check_of_values_gives_nan(method):
    bound, kernel = tf.placeholder(tf.float32, []), _weight()
    sums = compiled(
        lambda: tso.clipped_gradient_sum(tf.ones([3, 2]) @ kernel, kernel, bound, method=method)
    )
    np.testing.assert_allclose(run(sums, {bound: 1})[0], 1.5)
    assert np.isnan(run(sums, {bound: -1})[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["one_pass", "loop"])
def test_an_example_that_is_not_finite_counts_as_zero(method):
    x, kernel = tf.placeholder(tf.float32, [None, 2]), _weight()
    sums = compiled(
        lambda: tso.clipped_gradient_sum(tf.square(x @ kernel), kernel, 1, method=method)
    )
    for bad in (np.nan, np.inf):
        np.testing.assert_allclose(run(sums, {x: [[1, 1], [bad, 1], [1e12, 1e12]]})[0], 1, 1e-5)


@needs_tf2
def test_the_loop_clips_an_empty_batch():
    x, bias = tf.placeholder(tf.float32, [None, 2]), tf.ones([2])
    sums = compiled(
        lambda: tso.clipped_gradient_sum(tf.sin(tf.nn.bias_add(x, bias)), bias, 1, method="loop")
    )
    np.testing.assert_array_equal(run(sums, {x: np.ones([0, 2])}), [[0, 0]])


@pytest.mark.slow
def test_a_row_of_another_example_gives_nan():
    x, last, kernel = (
        tf.placeholder(tf.float32, [None, 3, 2]),
        tf.placeholder(tf.int32, [None]),
        _weight(),
    )

    def norms():
        steps = tf.reshape(x, [-1, 2]) @ kernel
        ys = tf.gather(steps, tf.range(tf.shape(x)[0]) * 3 + last)
        return [tso.per_example_gradient_norms(ys, kernel, method="one_pass")]

    found, feed = compiled(norms), {x: np.ones([2, 3, 2])}
    np.testing.assert_allclose(run(found, {**feed, last: [0, 2]})[0], [2, 2])
    np.testing.assert_array_equal(run(found, {**feed, last: [3, 2]})[0], np.nan)


@pytest.mark.skipif(not TF1, reason="only xla.compile holds v1 loops")
def test_the_loop_method_refuses_a_v1_loop():
    data = Replayed(dtype=tf.float32)
    recurrence(data)
    with pytest.raises(tso.UnsupportedGraphError, match="v1 loop.*out of xla.compile"):
        compiled(
            lambda: tso.squared_gradient_sum(recurrence(data.again()), data.weights, method="loop")
        )
