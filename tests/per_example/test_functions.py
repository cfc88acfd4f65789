"""Inside `tf.function`, and through v2 control flow."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example
from tests.per_example.models import dense
from tests.support import control_flow, needs_tf2


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.quick_cases(1)
def test_one_pass_through_v2_branches_loops_and_calls_without_weights(taken):
    data = Data()
    hidden = dense(data, data.floats(3), 4)
    with control_flow(2):
        hidden = tf.cond(data.fed(taken, []), lambda: tf.tanh(hidden), lambda: hidden)
        _, hidden = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.sin(h)), (0, hidden))
        hidden = tf.function(tf.nn.softmax, autograph=False)(hidden)
        check(per_example(dense(data, hidden, 2)), data)


def test_a_batch_mean_inside_a_function_is_found():
    data = Data()
    centre = tf.function(lambda h: h - tf.reduce_mean(h, 0), autograph=False)
    ys = per_example(centre(dense(data, data.floats(3), 4)))
    with pytest.raises(tso.ExamplesMixError, match="Mean.* inside"):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    check(ys, data, method="auto", reductions=False, mixes=True)


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize(
    "method, nested", [("one_pass", False), ("one_pass", True), ("loop", True)]
)
def test_a_keras_model_inside_tf_function(method, nested):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Embedding(7, 4),
            layers.LayerNormalization(),
            tso.lstm_layer(5),
            layers.Dense(3, "tanh"),
        ]
    )
    ids = tf.constant(np.random.RandomState(0).randint(0, 7, [3, 4]))
    model(ids)
    call = tf.function(model) if nested else model

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int64)])
    def step(ids):
        ys, xs = call(ids), model.trainable_variables
        return (
            tso.per_example_gradients(ys, xs, method=method),
            tso.clipped_gradient_sum(ys, xs, 1e9, method=method),
        )

    rows, sums = step(ids)
    for example in range(3):
        with tf.GradientTape() as tape:
            loss = model(ids)[example]
        for stack, expected in zip(rows, tape.gradient(loss, model.trainable_variables)):
            np.testing.assert_allclose(stack[example], tf.convert_to_tensor(expected), atol=1e-5)
    for stack, total in zip(rows, sums):
        np.testing.assert_allclose(total, np.sum(stack, 0), atol=1e-5)


@needs_tf2
@pytest.mark.eager
def test_an_eager_call_shows_the_function_to_write():
    w = tf.Variable([1.0, 2.0])
    with pytest.raises(tso.InvalidArgumentError, match=r"(?s)eagerly.*@tf.function.*tso.squared"):
        tso.squared_gradient_sum(w * w, [w])


@needs_tf2
@pytest.mark.eager
@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
def test_a_nested_function_with_a_loop_that_was_differentiated_before():
    kernel = tf.Variable(np.random.randn(2, 2))

    @tf.function(autograph=False)
    def model(x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.sin(h)), (0, x @ kernel))[
            1
        ]

    @tf.function(autograph=False)
    def step(x):
        ys = model(x)
        return tf.gradients(ys[1], kernel)[0], tso.per_example_gradients(ys, kernel)[0][1]

    np.testing.assert_allclose(*step(tf.constant(np.random.randn(3, 2))))


def _with_dropout(x, kernel, other):
    inner = tf.function(lambda h: tf.nn.dropout(tf.tanh(h @ kernel), rate=0.5))
    return inner(inner(x)) @ (2 * other)


def _with_noise(x, kernel, other):
    return tf.tanh(x @ kernel + tf.random.normal(tf.shape(x))) @ other


def _with_an_update(x, kernel, other):
    hidden = tf.tanh(x @ kernel) @ other
    other.assign_add(tf.ones_like(other))
    return hidden


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("model", [_with_dropout, _with_noise, _with_an_update])
def test_a_nested_function_is_differentiated_at_the_values_that_it_had(model):
    random = np.random.RandomState(0)
    xs = [tf.Variable(random.randn(6, 6), dtype=tf.float32) for _ in range(2)]
    call = tf.function(lambda x: model(x, *xs))

    @tf.function(input_signature=[tf.TensorSpec([None, 6])])
    def step(x):
        ys = per_example(call(call(x)))
        return tso.per_example_gradients(ys, xs, method="one_pass"), tf.gradients(ys[1], xs)

    for stack, expected in zip(*step(np.float32(random.randn(3, 6)))):
        np.testing.assert_allclose(stack[1], expected, rtol=1e-4, atol=1e-4)
