"""`ys` as a function, in eager mode and in graphs, with the variables of any Keras."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import needs_tf2, run

RANDOM = np.random.RandomState(0)


def batch(size):
    return np.float32(RANDOM.randn(size, 3))


def rows_by_tape(losses, weights, x):
    rows = []
    for example in range(len(x)):
        with tf.GradientTape() as tape:
            loss = losses(x)[example]
        rows.append(tape.gradient(loss, weights))
    return [np.stack(column) for column in zip(*rows)]


def keras_model():
    layers = tensorflow.keras.layers
    return tensorflow.keras.Sequential(
        [tensorflow.keras.Input([3]), layers.Dense(4, "tanh"), layers.Dense(2)]
    )


@needs_tf2
@pytest.mark.eager
def test_all_the_functions_on_a_keras_model_in_eager_mode():
    model, x = keras_model(), batch(4)
    weights, given = model.trainable_weights, {"args": (x,)}
    rows = rows_by_tape(model, weights, x)
    flat = np.concatenate([each.reshape(4, -1) for each in rows], 1)
    norms = np.linalg.norm(flat, axis=1)
    clipped = [np.tensordot(np.minimum(1, 0.1 / norms), each, 1) for each in rows]
    dots = flat @ np.concatenate([each.numpy().ravel() for each in weights])
    for found, expected in [
        (tso.per_example_gradients(model, weights, **given), rows),
        ([tso.per_example_gradient_norms(model, weights, **given)], [norms]),
        (tso.clipped_gradient_sum(model, weights, 0.1, **given), clipped),
        (
            tso.squared_gradient_sum(model, weights, **given),
            [np.square(each).sum(0) for each in rows],
        ),
        ([tso.per_example_gradient_dots(model, weights, weights, **given)], [dots]),
        (tf.function(lambda: tso.gradients(model(x), weights))(), [each.sum(0) for each in rows]),
    ]:
        for pair in zip(found, expected):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)
    report = tso.explain(model, weights, **given)
    assert [(entry.x is x, entry.method) for entry, x in zip(report, weights)] == [
        (True, "one_pass")
    ] * 4


@needs_tf2
@pytest.mark.eager
def test_new_sizes_bounds_and_weights_take_no_more_traces():
    weight, traces = tf.Variable(batch(3)), []

    def losses(x):
        traces.append(x.shape)
        if tf.size(weight) < 0:  # which needs AutoGraph
            x = -x
        return tf.tanh(x @ weight)

    for size in (5, 5, 4, 3, 2):
        x, bound = batch(size), 100.0 + size
        weight.assign_add(batch(3) / 10)
        (total,) = tso.clipped_gradient_sum(losses, [weight], bound, args=(x,))
        (rows,) = rows_by_tape(lambda x: tf.tanh(x @ weight), [weight], x)
        np.testing.assert_allclose(total, rows.sum(0), atol=1e-5)
    assert len(traces) == 2


@needs_tf2
@pytest.mark.eager
def test_a_method_is_traced_once_and_its_object_is_not_kept():
    class Model:
        traces = 0

        def losses(self, x):
            self.traces += 1
            return tf.square(x)

    def use():
        model = Model()
        for _ in range(2):
            x = tf.constant(batch(2))
            (rows,) = tso.per_example_gradients(model.losses, x, args=(x,))
            np.testing.assert_allclose(np.sum(rows, 0), 2 * x)
        assert model.traces == 1
        return weakref.ref(model)

    alive = use()
    gc.collect()
    assert alive() is None


@needs_tf2
@pytest.mark.eager
def test_an_x_that_is_passed_twice():
    x = tf.constant([2.0, 5.0])
    (rows,) = tso.per_example_gradients(lambda a, b: a * b, x, args=(x, x))
    np.testing.assert_allclose(rows, [[4, 0], [0, 10]])


@needs_tf2
@pytest.mark.eager
def test_mistakes_in_eager_mode():
    weight = tf.Variable([1.0, 2.0])
    with pytest.raises(
        tso.InvalidArgumentError, match=r"\(losses, variables, ..., args=\(batch,\)\)"
    ):
        tso.per_example_gradients(weight * weight, [weight])
    with pytest.raises(tso.InvalidArgumentError, match="clip_norm is -1"):
        tso.clipped_gradient_sum(lambda: weight * weight, [weight], tf.constant(-1.0))
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(
            lambda x: tf.cumsum(x @ weight[:, None]), [weight], 1, args=(tf.eye(2),)
        )


@needs_tf2
@pytest.mark.eager
def test_explain_tells_the_layers_weights_apart():
    model = keras_model()
    report = tso.explain(model, model.weights, args=(batch(2),))
    assert model.layers[0].name in report[0].name
    assert len({entry.name for entry in report}) == 4


def test_in_a_graph_the_function_is_simply_called():
    weight, x = tf.Variable([2.0, 3.0]), tf.constant([[1.0, 4.0], [5.0, 6.0]])
    (rows,) = tso.per_example_gradients(lambda x, power: (x * weight) ** power, weight, args=(x, 1))
    np.testing.assert_allclose(*run([rows, x]))
    with pytest.raises(tso.InvalidArgumentError, match=r"args is a \w*Tensor"):
        tso.per_example_gradients(lambda x: x * weight, weight, args=x)
    with pytest.raises(tso.InvalidArgumentError, match="ys is no function"):
        tso.per_example_gradients(x * weight, weight, args=(x,))


def test_forgotten_args_are_named():
    with pytest.raises(tso.InvalidArgumentError, match=r"takes arguments.*args=\(batch,\)"):
        tso.gradients(lambda x: x * x, [tf.constant(1.0)])


@needs_tf2
@pytest.mark.eager
def test_autograph_converts_the_function_and_warnings_point_at_the_caller():
    w, x = tf.Variable([1.0, 2.0, 3.0]), tf.constant(batch(2))

    def losses(x):
        if w[0] > 0:
            x = 2 * x
        return tf.reduce_sum(x * w, 1)

    np.testing.assert_allclose(tso.gradients(losses, [w], args=(x,))[0], 2 * np.sum(x, 0), 1e-6)
    with pytest.warns(tso.FallbackWarning) as caught:
        tso.per_example_gradients(lambda x: losses(x - tf.reduce_mean(x * w, 0)), w, args=(x,))
    assert {each.filename for each in caught if each.category is tso.FallbackWarning} == {__file__}
