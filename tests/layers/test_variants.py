"""Projection, peepholes, clipping, layer norm and zoneout, against NumPy."""

import copy
import pickle
import warnings

import hypothesis
import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from hypothesis import strategies

import tfsafeops as tso
from tests.layers.cudnn_oracle import sigmoid
from tests.layers.reference import (
    BATCH,
    FEATURES,
    KINDS,
    PRESENT,
    STEPS,
    assert_all_close,
    fed,
    keras,
    load,
    normal,
    our_layer,
    quick_session,
    random_weights,
)
from tests.support import KERAS_3, TF1, TF_VERSION

slow = pytest.mark.slow
in_keras = (lambda test: test) if TF1 else pytest.mark.eager

UNITS = 4
X = normal(BATCH, STEPS, FEATURES)
OF_BOTH = {"layer_norm": True, "zoneout": 0.25}
OF_LSTM = {"projection": 3, "peepholes": True, "cell_clip": 0.8, "projection_clip": 0.6, **OF_BOTH}
EXACT = {"recurrent_activation": "sigmoid", "return_sequences": True, "dtype": "float64"}


def everything(kind):
    return OF_LSTM if kind == "lstm" else OF_BOTH


def in_numpy(kind, options, weights, x, present=True, on_h=1):
    """The outputs outside training, with zeros at the steps to skip."""
    kernel, recurrent, *others = weights
    is_normed, rate = options.get("layer_norm"), options.get("zoneout", 0)
    bias, recurrent_bias, *_ = (0, 0) if is_normed else (*np.atleast_2d(others.pop(0)), 0)
    projection = others.pop(0) if "projection" in options else np.eye(UNITS)
    peepholes = others.pop(0) if options.get("peepholes") else np.zeros(3)

    def norm(z, at):
        if not is_normed:
            return z
        gain, shift = (each.reshape(-1, UNITS)[at] for each in others)
        return (z - z.mean(1, keepdims=True)) / np.sqrt(
            z.var(1, keepdims=True) + 1e-12
        ) * gain + shift

    def clip(z, name):
        return np.clip(z, -options.get(name, np.inf), options.get(name, np.inf))

    def lstm(of_x, of_h, h, c):
        i, f, g, o = (norm(a + b, at) for at, (a, b) in enumerate(zip(of_x, of_h)))
        c = sigmoid(f + peepholes[1] * c) * c + sigmoid(i + peepholes[0] * c) * np.tanh(g)
        c = clip(norm(c, 4), "cell_clip")
        return clip(sigmoid(o + peepholes[2] * c) * np.tanh(c) @ projection, "projection_clip"), c

    def gru(of_x, of_h, h, c):
        z, r = (sigmoid(norm(of_x[at] + of_h[at], at)) for at in range(2))
        reset = (r * h * on_h) @ recurrent[:, -UNITS:] if kind == "gru" else r * of_h[2]
        return z * h + (1 - z) * np.tanh(norm(of_x[2] + reset, 2)), c

    state, outputs = [np.zeros([len(x), len(recurrent)]), np.zeros([len(x), UNITS])], []
    for now, is_there in zip(x.swapaxes(0, 1), np.broadcast_to(present, x.shape[:2]).T[..., None]):
        sums = now @ kernel + bias, (state[0] * on_h) @ recurrent + recurrent_bias
        new = (lstm if kind == "lstm" else gru)(
            *(np.hsplit(z, z.shape[1] // UNITS) for z in sums), *state
        )
        state = [np.where(is_there, rate * a + (1 - rate) * b, a) for a, b in zip(state, new)]
        outputs.append(state[0] * is_there)
    return np.stack(outputs, 1)


@hypothesis.settings(max_examples=4, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(
    strategies.sampled_from(sorted(KINDS)),
    strategies.sets(strategies.sampled_from(sorted(OF_LSTM))),
)
@hypothesis.example("lstm", set(OF_LSTM))
@hypothesis.example("gru", set(OF_BOTH))
@hypothesis.example("gru_reset_after", set(OF_BOTH))
def test_any_combination_with_padding_and_dropout(kind, names):
    names = names if "projection" in names else names - {"projection_clip"}
    options = {name: value for name, value in everything(kind).items() if name in names}
    on_h = np.abs(normal(BATCH, options.get("projection", UNITS)))
    with tf.Graph().as_default():
        layer = our_layer(kind, UNITS, **EXACT, **options, zero_output_for_mask=True)
        masks = {"recurrent": tf.constant(on_h)}
        outputs = layer(fed(X), mask=fed(PRESENT, 0), training=False, dropout_masks=masks)
        weights = random_weights(layer)
        with quick_session() as opened:
            load(opened, layer, weights)
            found = opened.run(outputs)
    assert_all_close(found, in_numpy(kind, options, weights, X, PRESENT, on_h), 1e-8)


def test_zoneout_keeps_whole_units_in_training_with_new_masks_in_each_step():
    training = tf.placeholder(tf.bool, [])
    layer = tso.lstm_layer(100, zoneout=0.3, **EXACT)
    outputs = layer(fed(X), training=training)
    with quick_session() as opened:
        trained, mixed = (opened.run(outputs, {training: flag}) for flag in (True, False))
    kept = trained[:, 1:] == trained[:, :-1]
    assert abs(kept.mean() - 0.3) < 0.05 and abs((kept[:, 1:] & kept[:, :-1]).mean() - 0.09) < 0.04
    assert abs((kept[0] & kept[1]).mean() - 0.09) < 0.05
    first = trained[:, 0] != 0
    assert_all_close(mixed[:, 0][first], 0.7 * trained[:, 0][first])


@slow
def test_per_example_gradients_in_training_take_one_pass():
    rates = {"dropout": 0.2, "recurrent_dropout": 0.2, "weight_dropout": 0.2}
    layer = tso.lstm_layer(UNITS, **EXACT, **OF_LSTM, **rates)
    losses = tf.reduce_sum(tf.sin(layer(fed(X), mask=fed(PRESENT, 0), training=True)), [1, 2])
    pick = tf.placeholder(tf.int32, [])
    gradients = tso.per_example_gradients(losses, layer.weights, method="one_pass")
    sums = tso.clipped_gradient_sum(losses, layer.weights, 1e9, method="one_pass")
    fetches = [gradients, sums, tso.gradients(losses[pick], layer.weights)]
    with quick_session() as opened:
        load(opened, layer, random_weights(layer))
        for at in range(BATCH):
            found, total, expected = opened.run(fetches, {pick: at})
            assert_all_close([each[at] for each in found], expected, 1e-7)
            assert_all_close(total, [each.sum(0) for each in found], 1e-7)


@slow
def test_two_derivatives_are_the_finite_differences():
    layer, x, direction = (
        tso.lstm_layer(UNITS, **EXACT, **OF_LSTM),
        fed(X),
        normal(*X.shape, seed=5),
    )
    loss = tf.reduce_sum(tf.sin(layer(x, training=False)))
    first = tf.reduce_sum(tf.gradients(loss, x)[0] * direction)
    second = tf.reduce_sum(tf.gradients(first, x)[0] * direction)
    with quick_session() as opened:
        load(opened, layer, random_weights(layer))
        up, down = (
            np.array(opened.run([loss, first], {x: X + h * direction})) for h in (1e-6, -1e-6)
        )
        assert_all_close(np.array(opened.run([first, second])), (up - down) / 2e-6, 1e-5)


def small_model(**options):
    shared = {**EXACT, "dtype": "float32", **options}
    both = keras.layers.Bidirectional(tso.lstm_layer(UNITS, **shared, **OF_LSTM))
    top = tso.gru_layer(UNITS, reset_after=True, **shared, **OF_BOTH)
    model = keras.Sequential([keras.Input(X.shape[1:], BATCH), both, top])
    model.set_weights(random_weights(model))
    return model


def small_model_in_numpy(weights, x):
    forward = in_numpy("lstm", OF_LSTM, weights[:6], x)
    backward = in_numpy("lstm", OF_LSTM, weights[6:12], x[:, ::-1])[:, ::-1]
    return in_numpy(
        "gru_reset_after", OF_BOTH, weights[12:], np.concatenate([forward, backward], 2)
    )


def through_a_file(name):
    def save_and_load(model, folder):
        model.save(str(folder / name))
        return keras.models.load_model(str(folder / name), tso.custom_objects())

    return save_and_load


def only(condition):
    return [slow, pytest.mark.skipif(not condition, reason="this Keras has no such format")]


@in_keras
@pytest.mark.parametrize(
    "reload",
    [
        pytest.param(through_a_file("model.h5"), id="h5"),
        pytest.param(through_a_file("model.keras"), id="keras", marks=only(TF_VERSION >= (2, 15))),
        pytest.param(through_a_file("model"), id="saved", marks=only(not KERAS_3)),
        pytest.param(lambda m, _: pickle.loads(pickle.dumps(m)), id="pickle", marks=only(not TF1)),
        pytest.param(lambda m, _: copy.deepcopy(m), id="deepcopy", marks=only(not TF1)),
    ],
)
def test_a_bidirectional_model_is_saved_whole(reload, tmp_path):
    model = small_model()
    loaded = reload(model, tmp_path)
    assert OF_LSTM.items() <= loaded.layers[-2].backward_layer.get_config().items()
    assert_all_close(loaded.predict(X), small_model_in_numpy(model.get_weights(), X), 1e-3)


@slow
@pytest.mark.eager
@pytest.mark.skipif(TF_VERSION < (2, 15), reason="is too new")
def test_an_export_runs(tmp_path):
    model = small_model()
    model.export(str(tmp_path))
    loaded = tensorflow.saved_model.load(str(tmp_path))
    found = loaded.serve(X.astype("float32"))
    assert_all_close(found, small_model_in_numpy(model.get_weights(), X), 1e-3)


@in_keras
def test_stateful():
    layer = tso.lstm_layer(UNITS, **{**EXACT, "dtype": "float32"}, **OF_LSTM, stateful=True)
    model = keras.Sequential([keras.Input([None, FEATURES], BATCH), layer])
    found = np.concatenate([model.predict_on_batch(half) for half in (X[:, :2], X[:, 2:4])], 1)
    weights = model.get_weights()[:6]
    assert_all_close(found, in_numpy("lstm", OF_LSTM, weights, X[:, :4]), 1e-3)


@slow
@in_keras
def test_private_training():
    model = keras.Sequential(
        [keras.Input(X.shape[1:]), tso.lstm_layer(UNITS, recurrent_dropout=0.1, **OF_LSTM)]
    )
    model.compile(keras.optimizers.SGD(0.01), "mse")
    before = model.get_weights()
    options = {"clip_norm": 1.0, "batch_size": BATCH, "epochs": 1, "delta": 1e-3, "seed": 0}
    with warnings.catch_warnings():
        warnings.simplefilter("error", tso.FallbackWarning)
        tso.fit_private(model, X, np.ones([BATCH, 3]), noise_multiplier=1.0, **options)
    moves = [np.abs(new - old).max() for new, old in zip(model.get_weights(), before)]
    assert all(0 < move < 0.1 for move in moves)


def test_a_plain_layers_config_opens_in_stock_keras():
    for kind, (_, stock, _) in KINDS.items():
        config = our_layer(kind, zoneout=0.0, layer_norm=False).get_config()
        assert config.keys() - {"seed"} <= stock(2).get_config().keys()


def test_the_cell_of_a_variant_does_not_take_the_plain_step():
    layer = tso.gru_layer(2, layer_norm=True)
    layer(tf.zeros([1, 1, 3]))
    with pytest.raises(tso.InvalidArgumentError, match="only holds the weights"):
        layer.cell(tf.zeros([1, 3]), [tf.zeros([1, 2])])


@in_keras
@pytest.mark.parametrize("wrap", [lambda layer: layer, keras.layers.Bidirectional])
def test_the_mask_arrives_beside_an_initial_state(wrap):
    words, state = keras.Input([None], dtype="int32"), keras.Input([UNITS])
    layer = wrap(tso.gru_layer(UNITS))
    states = [state] * (1 if isinstance(layer, tso.GRU) else 2)
    embedded = keras.layers.Embedding(9, 3, mask_zero=True)(words)
    model = keras.Model([words, state], layer(embedded, initial_state=states))
    padded, bare = (
        model.predict_on_batch([np.array([row]), normal(1, UNITS)]) for row in ([5, 2, 0], [5, 2])
    )
    assert_all_close(padded, bare, 1e-6)
