"""`recompute_grad` against the same function without it, in graphs, functions and eager code."""

import functools

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

import tfsafeops as tso
from tests.support import KERAS_3, TF1, control_flow, needs_tf2, peak_bytes, run, weight

keras = tensorflow.keras
X = np.random.RandomState(0).normal(size=(4, 6)).astype(np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
either_pass = pytest.mark.parametrize("gradients", [tso.gradients, tf.gradients], ids=["tso", "tf"])
eager = pytest.mark.eager


def block(h, w):
    return h + tf.nn.dropout(tf.tanh(h @ w), rate=0.5) @ tf.transpose(w)


def has_copies(graph):
    return any("recomputed/Tanh" in op.name for op in graph.get_operations())


def with_inner_results(wrap, function):
    """Return `wrap(function)`, and a list of what `function` itself returns."""
    inner = []
    return wrap(lambda *args: inner.append(function(*args)) or inner[-1]), inner


@pytest.mark.regression
def test_stock_draws_a_new_mask_and_tso_does_not():
    x = tf.fill([4, 50], 2.0)
    with tf.variable_scope("block", use_resource=True):
        stock, ours = (
            owner.recompute_grad(lambda h: tf.nn.dropout(h, rate=0.5))(x) for owner in (tf, tso)
        )
    close(*run([tso.gradients(stock, x)[0], stock / 2]))
    close(*run([tf.gradients(ours, x)[0], ours / 2]))
    assert not np.allclose(*run([tf.gradients(stock, x)[0], stock / 2]))


@pytest.mark.parametrize("gradients, resource", [(tso.gradients, False), (tf.gradients, True)])
def test_closures_new_variables_and_nested_results(graph, gradients, resource):
    x, outside = tf.constant(X), weight("outside", 6, 6, use_resource=resource)
    skip, inner = tf.sin(x), []

    def function(h, *, scale):
        own = weight("own", 6, 6, use_resource=resource)
        branch = tf.cond(h[0, 0] > 0, lambda: block(h, outside), lambda: h)
        inner.append(tf.tanh(block(branch * skip, own)) * scale)
        return {"value": inner[0], "rest": (h, "text", tf.shape(h))}

    result = tso.recompute_grad(function)(tf.function(lambda t: tf.cos(t))(skip), scale=2.0)
    xs = [x, *tf.trainable_variables()]
    found = gradients(result["value"] ** 2 + result["rest"][0], xs)
    assert has_copies(graph) and result["rest"][1] == "text"
    for pair in zip(*run([found, tf.gradients(inner[0] ** 2 + tf.cos(skip), xs)])):
        close(*pair)


@either_pass
def test_an_update_happens_once_and_is_not_read_back(gradients):
    x, counters = tf.constant(X), [tf.Variable(1.0, use_resource=each) for each in (False, True)]

    def function(h):
        for counter in counters:
            h = tf.tanh(h * (counter + 0))
            with tf.control_dependencies([h]), tf.control_dependencies([counter.assign_add(1)]):
                h = tf.identity(h)
        return h

    y = tso.recompute_grad(function)(x)
    (found,) = gradients(y, x)
    with tf.control_dependencies([y, found]):
        counts = [each.read_value() for each in counters]
    found, expected, counts = run([found, tf.gradients(tf.tanh(tf.tanh(x)), x)[0], counts])
    close(found, expected)
    assert counts == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("gradients, version", [(tso.gradients, 1), (tf.gradients, 2)])
def test_in_a_loop_and_differentiated_twice(gradients, version):
    w = weight("w", 6, 6)

    def derivatives(wrap):
        step = wrap(lambda h: tf.sin(wrap(lambda g: tf.tanh(g @ w) * g)(tf.cos(h))))
        with control_flow(version):
            y = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, step(h)), [0, step(X)])[1]
            (first,) = gradients(y, w)
            return first, tso.gradients(first**2, w)[0]

    close(*run([derivatives(tso.recompute_grad), derivatives(lambda function: function)]))


@either_pass
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_holds_the_inputs_of_the_blocks(gradients, traced):
    def deep(h, w):
        for _ in range(4):
            h = tf.tanh(h @ w)
        return h if traced else tf.nn.dropout(h, rate=0.1)

    def peak(wrap):
        with tf.Graph().as_default():
            h, w = tf.random_normal([512, 16]), weight("w", 16, 16, use_resource=True)
            function = tf.function(lambda h: deep(h, w)) if traced else lambda h: deep(h, w)
            for _ in range(8):
                h = wrap(function)(h)
            return peak_bytes(gradients(h, w))

    assert peak(tso.recompute_grad) < 0.6 * peak(lambda function: function)


@pytest.mark.parametrize("owner", [tso, tf], ids=["tso", "tf"])
@pytest.mark.parametrize("method", ["one_pass", "loop"])
def test_per_example_gradients(owner, method):
    with tf.variable_scope("block", use_resource=True):
        function, inner = with_inner_results(
            owner.recompute_grad, lambda h: block(h, 2 * weight("w", 6, 6))
        )
        ys, (w,) = tf.reduce_sum(function(tf.constant(X)) ** 2, 1), tf.trainable_variables()
    (found,) = tso.per_example_gradients(ys, w, method=method)
    (clipped,) = tso.clipped_gradient_sum(ys, w, 1e9, method=method)
    rows = [tf.gradients(tf.reduce_sum(inner[0][at] ** 2), w)[0] for at in range(4)]
    found, clipped, rows = run([found, clipped, rows])
    close(found, rows)
    close(clipped, sum(rows))


def test_what_cannot_be_called_is_refused():
    with pytest.raises(tso.InvalidArgumentError, match="cannot be called"):
        tso.recompute_grad(X)


class Noisy(keras.layers.Layer):
    """Linear in its input, given the mask. It builds its layers in its first call."""

    def __init__(self):
        super().__init__()
        self.dense, self.dropout = keras.layers.Dense(6, use_bias=False), keras.layers.Dropout(0.5)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)

    def call(self, x, training=None):
        def function(h, *, scale):
            self.norm(h)
            return {"y": self.dropout(self.dense(self.dropout(h))) * scale}

        return tso.recompute_grad(function)(x, scale=tf.constant(2.0))["y"]


@pytest.fixture
def eagerly():
    with context.eager_mode():  # on TensorFlow 1 too
        yield


@eager
@pytest.mark.parametrize("mode", ["eager", "function", pytest.param("xla", marks=needs_tf2)])
def test_keras_layers_under_a_tape(eagerly, mode):
    layer, x = Noisy(), tf.constant(X)

    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(layer(x, training=True))
        return total, tape.gradient(total, [x, layer.dense.trainable_weights[0]])

    if mode != "eager":
        step = tensorflow.function(step, **({"jit_compile": True} if mode == "xla" else {}))
    totals = []
    for calls in (1, 2):
        total, (of_x, of_kernel) = step()
        close(np.sum(of_x * X), total)  # Euler's theorem
        close(np.sum(of_kernel * layer.dense.get_weights()[0]), total)
        close(layer.norm.moving_mean.numpy(), X.mean(0) * (1 - 0.5**calls))
        totals.append(float(total))
    assert totals[0] != totals[1]
    if KERAS_3:
        assert layer.dropout.seed_generator.state.numpy()[1] == 4


@needs_tf2
@eager
def test_eager_code_gives_what_it_does_without():
    w, generator = tf.Variable(X.T @ X / 9), tensorflow.random.Generator.from_seed(0)
    noise = tensorflow.function(lambda h: h * generator.normal([6]))

    def derivatives(wrap):
        tensorflow.random.set_seed(1)
        generator.reset_from_seed(0)
        x = tf.constant(X)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as tape:
                tape.watch(x)
                skip = tf.sin(x)
                function = wrap(lambda h: (noise(wrap(block)(h * skip, w)), h))
                y = sum(function(function(x)[0]))
            first = tape.gradient(y, [x, w])
        return [y, *first, outer.gradient(first, w), tf.random_uniform([]), generator.normal([])]

    for pair in zip(derivatives(tso.recompute_grad), derivatives(lambda function: function)):
        close(*pair, rtol=1e-3)


@eager
def test_what_an_eager_tape_cannot_repeat_is_refused(eagerly):
    x, kept = tf.Variable(X), []
    drawing = tensorflow.function(lambda: tf.random_normal([6])).get_concrete_function()
    cases = {
        "NumPy": lambda h: h * np.random.uniform(1, 9, 6).astype(np.float32),
        "did not return": lambda h: kept.append(h * 2) or h * 3,
        "other results" if TF1 else "RandomStandardNormal": lambda h: h * drawing(),
    }
    for message, function in cases.items():
        with pytest.raises(tso.UnsupportedGraphError, match=message):
            with tf.GradientTape() as tape:
                y = tso.recompute_grad(function)(x) + sum(kept[:1])
            tape.gradient(y, x)
        kept.clear()
