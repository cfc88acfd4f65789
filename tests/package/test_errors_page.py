"""docs/errors.md quotes what TensorFlow raises, and its fixes work."""

import copy

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cli.launch import ROOT
from tests.support import TF1, control_flow, needs_keras_2, run
from tfsafeops._tf.devices import has_gpu

pytestmark = [pytest.mark.slow, needs_keras_2]

X = np.linspace(-1, 1, 24, dtype="float32").reshape([2, 3, 4])


@pytest.fixture(autouse=True)
def v1_loops():
    with control_flow(1):
        yield


def quoted(kind, text):
    assert text in (ROOT / "docs" / "errors.md").read_text("utf-8")
    return pytest.raises(kind, match=text)


def last_state(cell, x=X, **options):
    return tf.nn.dynamic_rnn(cell, tf.convert_to_tensor(x), dtype=tf.float32, **options)[1]


def test_a_gradient_of_a_loop_in_a_loop():
    losses = tf.reduce_sum(last_state(tf.nn.rnn_cell.GRUCell(2)), 1)
    w = tf.trainable_variables()[0]
    rows, whole = run([tso.per_example_gradients(losses, [w])[0], tf.gradients(losses, w)[0]])
    np.testing.assert_allclose(rows.sum(0), whole, atol=1e-6)
    with quoted(ValueError, "because they are in different while loops"):
        tf.map_fn(lambda loss: tf.gradients(loss, w)[0], losses)


def test_a_keras_cell_in_two_loops():
    cell = tf.keras.layers.LSTMCell(4, recurrent_dropout=0.5)

    def unroll():
        return tf.foldl(lambda h, x: cell(x, [h, h], training=True)[0], X, X[0])

    first = unroll()
    cell.reset_recurrent_dropout_mask()
    assert np.isfinite(run([first, unroll()])).all()
    with quoted(ValueError, "because they are in different while loops"):
        unroll()


@pytest.mark.parametrize("map_fn", [tf.map_fn, tso.map_fn], ids=["stock", "tso"])
def test_a_gradient_for_a_mapped_element(map_fn):
    x = tf.constant(X)
    losses = tf.reduce_sum(x**2, [1, 2])
    np.testing.assert_allclose(run(tf.gradients(losses, x)[0]), 2 * X, atol=1e-6)
    with quoted(ValueError, "None values not supported"):
        map_fn(lambda pair: tf.gradients(*pair)[0], (losses, x), tf.float32)


def test_a_second_derivative_of_a_loop():
    x, cell = tf.constant(X), tf.nn.rnn_cell.BasicRNNCell(2)

    def curvature(library, state):
        return library.gradients(library.gradients(state, x)[0] ** 2, x)[0]

    unrolled = tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=x.dtype)[1]
    found = run([curvature(tso, last_state(cell, x)), curvature(tf, unrolled)])
    np.testing.assert_allclose(*found, atol=1e-5)
    with quoted(TypeError, "Second-order gradient for while loops not supported"):
        curvature(tf, last_state(cell, x))


def test_a_second_cell():
    cell = tf.nn.rnn_cell.BasicRNNCell(2)
    last_state(cell)
    last_state(tso.clone_cell(cell), scope="decoder")
    assert len(tf.trainable_variables()) == 4
    with quoted(ValueError, "already exists, disallowed"):
        last_state(tso.clone_cell(cell))
    text = "can't pickle _thread.RLock" if TF1 else "is only available when eager execution"
    with quoted((TypeError, NotImplementedError), text):
        copy.deepcopy(cell)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_a_cudnn_layer_on_a_cpu():
    assert run(tso.lstm_layer(2, recurrent_activation="sigmoid")(tf.constant(X))).shape == (2, 2)
    with quoted(tf.errors.InvalidArgumentError, "No OpKernel was registered to support Op 'Cudnn"):
        run(tf.keras.layers.CuDNNLSTM(2)(tf.constant(X)))
