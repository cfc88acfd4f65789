"""TensorFlow 2's own styles: eager execution, tapes and `tf.function`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.lstm.reference import (
    BATCH,
    FEATURES,
    PRESENT,
    STEPS,
    UNITS,
    assert_all_close,
    keras,
    normal,
    numpy_lstm,
    weighted_sum,
)
from tests.support import TF_VERSION, needs_tf2

pytestmark = [pytest.mark.eager, needs_tf2]
needs_current = pytest.mark.skipif(TF_VERSION < (2, 16), reason="needs a current TensorFlow 2")

X = normal(BATCH, STEPS, FEATURES)
OPTIONS = {"return_sequences": True, "return_state": True, "dtype": "float64"}


def twins(**options):
    ours, stock = (m(UNITS, **{**OPTIONS, **options}) for m in (tso.lstm_layer, keras.layers.LSTM))
    ours.build(X.shape)
    stock.build(X.shape)
    stock.set_weights(ours.get_weights())
    return ours, stock


def outputs_and_gradients(layer, call, persistent=False):
    x, state = tf.constant(X), [tf.constant(normal(BATCH, UNITS, seed=k)) for k in (1, 2)]
    with tf.GradientTape(persistent) as tape:
        tape.watch([x, state])
        outputs = call(x, mask=tf.constant(PRESENT), initial_state=state)
        loss = weighted_sum(outputs)
    return [outputs, tape.gradient(loss, [x, *state, *layer.weights])]


STYLES = {
    "eager": lambda layer: outputs_and_gradients(layer, layer),
    "tape_in_function": lambda layer: tf.function(outputs_and_gradients)(layer, layer),
    "function_in_tape": lambda layer: outputs_and_gradients(layer, tf.function(layer)),
    "persistent_tape": lambda layer: outputs_and_gradients(layer, tf.function(layer), True),
    "xla": lambda layer: tf.function(outputs_and_gradients, jit_compile=True)(layer, layer),
}


@pytest.mark.parametrize("style", STYLES)
def test_outputs_and_gradients_are_keras(style):
    if style == "xla" and TF_VERSION < (2, 5):
        pytest.skip("jit_compile came with TensorFlow 2.5")
    ours, stock = twins()
    assert_all_close(STYLES[style](ours), outputs_and_gradients(stock, stock))


def test_explicit_masks_and_fresh_ones():
    layer = tso.lstm_layer(UNITS, dropout=0.3, recurrent_dropout=0.3, seed=1, **OPTIONS)
    masks = layer.draw_masks(BATCH, FEATURES)
    output = layer(X, dropout_masks=masks)[0]
    assert_all_close(output, numpy_lstm(X, *layer.get_weights(), masks))
    assert_all_close(layer(X)[0], numpy_lstm(X, *layer.get_weights(), {}))
    for call in (layer, tf.function(layer)):
        assert not np.allclose(*(call(tf.constant(X), training=True)[0] for _ in range(2)))


def test_seeding_again_repeats_the_masks():
    def masks():
        tf.random.set_seed(5)
        return tso.lstm_layer(50, recurrent_dropout=0.5).draw_masks(2)["recurrent"]

    try:
        assert np.array_equal(masks(), masks())
    finally:
        tf.random.set_seed(None)


def test_second_derivatives_are_refused_and_not_dropped():
    layer, x = twins()[0], tf.constant(X)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            loss = weighted_sum(layer(x))
        slope = inner.gradient(loss, x)
    with pytest.raises(tso.UnsupportedGraphError, match="unroll=True"):
        outer.gradient(slope, x)


def test_jacobian():
    def jacobian(layer):
        with tf.GradientTape() as tape:
            losses = tf.reduce_sum(layer(tf.constant(X))[1], axis=1)
        return tape.jacobian(losses, layer.weights)

    ours, stock = twins()
    stock.unroll = True
    assert_all_close(jacobian(ours), jacobian(stock))


@needs_current
@pytest.mark.parametrize("go_backwards", [False, True])
def test_ragged_inputs(go_backwards):
    ragged = tf.RaggedTensor.from_tensor(X, lengths=[5, 2, 1, 3])
    ours, stock = (layer(ragged) for layer in twins(go_backwards=go_backwards))
    assert_all_close(*([each[0].to_tensor(), *each[1:]] for each in (ours, stock)))


@needs_current
def test_fit_in_mixed_precision():
    layer = tso.lstm_layer(8, recurrent_dropout=0.1, dtype="mixed_float16", seed=0)
    model = keras.Sequential([layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(X, np.ones([BATCH, 1]), epochs=10, verbose=0).history["loss"]
    assert layer.weights[0].dtype == tf.float32 and losses[-1] < losses[0] / 2


@needs_current
def test_keras_3_is_told_how_to_select_tf_keras():
    script = """
import tfsafeops as tso
for make in (tso.lstm_layer, tso.LSTM):
    try:
        make(2)
    except tso.UnsupportedTensorFlowError as error:
        print(error)
"""
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": "0"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.count("pip install tf-keras") == printed.count("TF_USE_LEGACY_KERAS=1") == 2
