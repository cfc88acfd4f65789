"""The layer wherever a stock one can stand."""

import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.layers.reference import KINDS, UNITS, assert_all_close, keras, normal
from tests.support import KERAS_3, TF1, TF_VERSION, needs_keras_2

# Models run as users of each version run them: in a graph on 1.15, and eagerly later.
pytestmark = [] if TF1 else [pytest.mark.eager]

X = normal(4, 5, 3, dtype="float32")
TOKENS = np.array([[1, 2, 3, 0], [0, 2, 0, 1]])


def assert_like_stock(build, inputs, targets, kind="lstm"):
    """`build(make_layer)` gives a model that predicts and trains alike with either class."""
    *makers, options = KINDS[kind]
    ours, stock = models = [build(functools.partial(make, **options)) for make in makers]
    ours.set_weights(stock.get_weights())
    results = []
    for model in models:
        model.compile("sgd", "mse")
        history = model.fit(inputs, targets, len(targets), epochs=2, shuffle=False, verbose=0)
        results.append([history.history["loss"], model.get_weights()])
    assert_all_close(*results, 1e-5)
    return models


@pytest.mark.parametrize("make, name", [(tso.lstm_layer, "LSTM"), (tso.gru_layer, "GRU")])
def test_arguments_defaults_and_config_are_the_installed_keras(make, name):
    our_class, stock_class = {"LSTM": tso.LSTM, "GRU": tso.GRU}[name], getattr(keras.layers, name)
    for options in ({}, {"recurrent_dropout": 0.5}, {"use_bias": False, "unroll": True}):
        stock = stock_class(UNITS, "relu", name="one", **options)
        ours = make(UNITS, "relu", name="one", seed=4, **options)
        assert isinstance(ours, our_class) and isinstance(ours, stock_class)
        assert ours.get_config() == {**stock.get_config(), "seed": 4}
        assert our_class.from_config(ours.get_config()).get_config() == ours.get_config()
    assert our_class.from_config(make(2, weight_dropout=0.5).get_config()).weight_dropout == 0.5


def test_one_mask_stays_one_mask():
    layer = tso.lstm_layer(UNITS, recurrent_dropout=0.5, implementation=2)
    assert layer.get_config()["implementation"] == 2


@pytest.mark.slow
def test_sequential_with_regularizers_constraints_and_padding():
    def build(make_layer):
        layer = make_layer(
            UNITS,
            bias_initializer="ones",
            kernel_regularizer="l2",
            activity_regularizer="l1",
            recurrent_constraint="non_neg",
        )
        return keras.Sequential(
            [keras.Input([4]), keras.layers.Embedding(4, 3, mask_zero=True), layer]
        )

    ours, _ = assert_like_stock(build, TOKENS, normal(2, UNITS))
    assert (ours.get_weights()[2] >= 0).all()


@pytest.mark.slow
def test_functional_bidirectional_with_initial_states():
    def build(make_layer):
        tokens, state = keras.Input([None], dtype="int32"), keras.Input([UNITS])
        embedded = keras.layers.Embedding(4, 3, mask_zero=True)(tokens)
        both = keras.layers.Bidirectional(make_layer(UNITS, return_sequences=True))
        return keras.Model([tokens, state], both(embedded, initial_state=[state] * 4))

    ours, _ = assert_like_stock(build, [TOKENS, normal(2, UNITS)], normal(2, 4, 2 * UNITS))
    assert type(ours.layers[-1].backward_layer) is tso.LSTM


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.slow
def test_stateful(kind):
    def build(make_layer):
        return keras.Sequential(
            [keras.Input(X.shape[1:], len(X)), make_layer(UNITS, stateful=True)]
        )

    ours, stock = assert_like_stock(build, X, normal(4, UNITS), kind)
    carried = ours.predict_on_batch(X)
    assert_all_close(carried, stock.predict_on_batch(X), 1e-5)
    ours.layers[0].reset_states()
    assert not np.allclose(carried, ours.predict_on_batch(X))


@pytest.mark.slow
def test_fit_drops_and_predict_does_not():
    model = keras.Sequential([keras.Input(X.shape[1:]), tso.lstm_layer(8, dropout=0.5)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    undropped = model.predict_on_batch(X)
    assert model.test_on_batch(X, undropped) == 0
    assert model.train_on_batch(X, undropped) > 1e-4


def test_masks_as_inputs_of_a_model():
    x, masks = keras.Input(X.shape[1:]), keras.Input([4, UNITS])
    layer = tso.lstm_layer(UNITS, recurrent_dropout=0.5)
    model = keras.Model([x, masks], layer(x, dropout_masks={"recurrent": masks}))
    unconnected = model.predict_on_batch([X, np.zeros([4, 4, UNITS])])
    kernel, recurrent_kernel, bias = layer.get_weights()
    layer.set_weights([kernel, 0 * recurrent_kernel, bias])
    assert_all_close(model.predict_on_batch([X, np.ones([4, 4, UNITS])]), unconnected, 1e-6)


def test_explicit_masks_keep_the_padding_that_keras_passes_along():
    embedding, layer = keras.layers.Embedding(4, 3, mask_zero=True), tso.gru_layer(UNITS)
    tokens, masks = keras.Input([4]), keras.Input([1, UNITS])
    outputs = [
        layer(embedding(tokens), dropout_masks=each) for each in ({"recurrent": masks}, None)
    ]
    model = keras.Model([tokens, masks], outputs)
    assert_all_close(*model.predict_on_batch([TOKENS, np.ones([2, 1, UNITS])]), 1e-6)


@pytest.mark.skipif(not KERAS_3, reason="an argument of Keras 3")
def test_use_cudnn():
    assert tso.gru_layer(UNITS, use_cudnn=False)(X).shape == (4, UNITS)
    with pytest.raises(tso.InvalidArgumentError, match="use_cudnn=True, but"):
        tso.gru_layer(UNITS, use_cudnn=True, recurrent_dropout=0.1)(X)


@needs_keras_2
@pytest.mark.slow
@pytest.mark.skipif(TF_VERSION > (2, 15), reason="TensorFlow 2.16 removed Estimators")
def test_estimator(tmp_path):
    def model_fn(features, mode):
        layer = tso.lstm_layer(UNITS, recurrent_dropout=0.1)
        output = layer(features, training=mode == tf.estimator.ModeKeys.TRAIN)
        loss = tf.reduce_mean(tf.square(output - 0.5))
        step = tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    seeded = tf.estimator.RunConfig(tf_random_seed=0)
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path), seeded)
    estimator.train(lambda: tf.constant(X), steps=40)
    assert estimator.evaluate(lambda: tf.constant(X), steps=1)["loss"] < 0.05
