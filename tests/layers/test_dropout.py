"""The masks, and the numbers that they lead to."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.layers.reference import (
    BATCH,
    FEATURES,
    PRESENT,
    STEPS,
    UNITS,
    assert_all_close,
    fed,
    keras,
    load,
    normal,
    numpy_layer,
    our_layer,
    quick_session,
    random_weights,
)
from tests.support import needs_keras_2

pytestmark = needs_keras_2

X = normal(BATCH, STEPS, FEATURES)
RATES = {"dropout": 0.3, "recurrent_dropout": 0.4, "weight_dropout": 0.2}


def make_layer(units=UNITS, **options):
    return tso.lstm_layer(units, **{"return_sequences": True, "dtype": "float64", **options})


def run(fetches, feed=None):
    with quick_session() as opened:
        return opened.run(fetches, feed)


def finite_differences(function, value, step=1e-6):
    slopes = np.zeros_like(value)
    for index in np.ndindex(*value.shape):
        middle = value[index]
        value[index] = middle + step
        above = function()
        value[index] = middle - step
        slopes[index] = (above - function()) / (2 * step)
        value[index] = middle
    return slopes


@pytest.mark.parametrize(
    "kind, input_gates, recurrent_gates, device, unroll",
    [
        ("lstm", 4, 4, "cpu", False),
        ("lstm", 1, 1, "cpu", False),
        ("lstm", 4, 1, "cpu", True),
        ("gru", 3, 3, "gpu", False),
        ("gru_reset_after", 1, 1, "cpu", False),
        *(
            pytest.param(*case, False, marks=pytest.mark.slow)
            for case in [
                ("lstm", 1, 4, "cpu"),
                ("lstm", 4, 0, "cpu"),
                ("lstm", 1, 4, "gpu"),
                ("gru", 1, 1, "cpu"),
                ("gru", 0, 3, "cpu"),
                ("gru_reset_after", 3, 3, "cpu"),
                ("gru_reset_after", 3, 1, "gpu"),
            ]
        ),
    ],
    indirect=["device"],
)
@pytest.mark.quick_cases(2)
def test_outputs_are_numpys_and_gradients_are_finite_differences(
    kind, input_gates, recurrent_gates, device, unroll
):
    shapes = {
        "input": (BATCH, input_gates, FEATURES),
        "recurrent": (BATCH, recurrent_gates, UNITS),
        "weight": (UNITS, (4 if kind == "lstm" else 3) * UNITS),
    }
    masks = {k: 1.5 * (normal(*shape, seed=5) > -0.5) for k, shape in shapes.items() if shape[1]}
    layer = our_layer(kind, return_sequences=True, dtype="float64", unroll=unroll)
    x, given = fed(X, known=2 if unroll else 1), {k: fed(v, known=2) for k, v in masks.items()}
    output = layer(x, dropout_masks=given)
    cotangent = normal(BATCH, STEPS, UNITS, seed=9)
    gradients = tf.gradients(output, [x, *layer.weights, *given.values()], tf.constant(cotangent))
    values = [X.copy(), *random_weights(layer)]
    with quick_session() as opened:
        load(opened, layer, values[1:])
        output, gradients = opened.run([output, gradients])

    def loss():
        return np.sum(numpy_layer(kind, *values, masks) * cotangent)

    assert_all_close(output, numpy_layer(kind, *values, masks))
    expected = [finite_differences(loss, value) for value in [*values, *masks.values()]]
    assert_all_close(gradients, expected, 1e-7)


@pytest.mark.parametrize("implementation, gates", [(1, 4), (2, 1)])
def test_a_call_uses_one_draw_for_all_steps(implementation, gates):
    """Two graphs with one seed draw the same masks, so one can show what the other used."""
    with tf.Graph().as_default():
        layer = make_layer(implementation=implementation, seed=3, **RATES)
        masks = run(layer.draw_masks(BATCH, input_dim=FEATURES))
    with tf.Graph().as_default():
        layer = make_layer(implementation=implementation, seed=3, **RATES)
        output, weights = run([layer(fed(X), training=True), layer.weights])
    assert masks["input"].shape == (BATCH, gates, FEATURES)
    assert masks["recurrent"].shape == (BATCH, gates, UNITS)
    assert masks["weight"].shape == (UNITS, 4 * UNITS)
    assert_all_close(output, numpy_layer("lstm", X, *weights, masks))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_sequence_gate_and_run_has_its_own_mask(dtype):
    layer = make_layer(500, recurrent_dropout=0.2, dtype=dtype)
    masks = layer.draw_masks(tf.constant(16))
    with quick_session() as opened:
        first, second = opened.run(masks), opened.run(masks)
    assert list(first) == ["recurrent"]
    both = np.concatenate([first["recurrent"], second["recurrent"]]).reshape(-1, 500)
    assert both.dtype == dtype
    assert len(np.unique(both, axis=0)) == 2 * 16 * 4
    assert set(np.unique(both)) == {0, 1.25}
    assert abs(np.mean(both == 0) - 0.2) < 0.01


def test_weight_dropout_alone_drops_its_share_of_the_kernel_in_each_call():
    layer, x = our_layer("gru", 40, weight_dropout=0.25, dtype="float64"), tf.constant(X)
    outputs = [layer(x, training=True), layer(x, training=True)]
    gradients = [tf.gradients(output, layer.weights[1])[0] for output in outputs]
    first, second = np.equal(run(gradients), 0)
    assert abs(first.mean() - 0.25) < 0.03 and abs(np.mean(first & second) - 0.25**2) < 0.03


def two_layers_masks(graph_seed, seed):
    with tf.Graph().as_default():
        tf.set_random_seed(graph_seed)
        layers = [make_layer(50, recurrent_dropout=0.5, seed=seed) for _ in range(2)]
        return run([layer.draw_masks(2)["recurrent"] for layer in layers])


@pytest.mark.parametrize("seeds, others", [((None, 0), (None, 1)), ((0, None), (1, None))])
def test_either_seed_repeats_the_masks_and_keeps_layers_independent(seeds, others):
    first = two_layers_masks(*seeds)
    assert np.array_equal(first, two_layers_masks(*seeds))
    assert not np.array_equal(first, two_layers_masks(*others))
    assert not np.array_equal(*first)


def test_without_a_seed_masks_never_repeat():
    assert not np.array_equal(two_layers_masks(None, None), two_layers_masks(None, None))


def test_training_as_a_bool_a_tensor_or_the_learning_phase():
    layer, flag = make_layer(**RATES), tf.placeholder(tf.bool, [])
    phase = keras.backend.learning_phase()
    outputs = [layer(fed(X), training=flag), layer(fed(X))]
    evaluated = layer(tf.constant(X[:3]), training=False)  # at another batch size
    with quick_session() as opened:
        undropped = numpy_layer("lstm", X, *opened.run(layer.weights), {})
        assert_all_close(opened.run(evaluated), undropped[:3])
        assert_all_close(opened.run(outputs, {flag: False}), [undropped] * 2)
        for output in opened.run(outputs, {flag: True, phase: True}):
            assert not np.allclose(output, undropped)


@pytest.mark.slow
def test_nan_in_padded_steps_leaves_gradients_finite():
    x = fed(np.where(PRESENT[..., None], X, np.nan))
    results = []
    for layer in (make_layer(**RATES), keras.layers.LSTM(UNITS, dtype="float64")):
        output = layer(x, mask=tf.constant(PRESENT), training=True)
        results.append([output, *tf.gradients(output, [x, *layer.weights])])
    ours, stock = run(results)
    assert all(np.isfinite(each).all() for each in ours)
    assert np.isfinite(stock[0]).all() and np.isnan(stock[2]).any()


@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.quick_cases(1)
def test_an_empty_batch_and_a_sequence_of_no_steps(device, go_backwards):
    layer = make_layer(return_state=True, go_backwards=go_backwards, **RATES)
    x = tf.placeholder(tf.float64, [None, None, 3])
    sequence, h, c = layer(x, training=True)
    loss = tf.reduce_sum(sequence) + tf.reduce_sum(h + c)
    fetches = [sequence, h, tf.gradients(loss, [x, *layer.weights])]
    with quick_session() as opened:
        zeros = [np.zeros_like(weight) for weight in opened.run(layer.weights)]
        for empty in (X[:0], X[:, :0]):
            batch, steps, _ = empty.shape
            expected = [np.zeros([batch, steps, UNITS]), np.zeros([batch, UNITS]), empty, *zeros]
            assert_all_close(opened.run(fetches, {x: empty}), expected)


def test_a_training_flag_of_unknown_shape():
    training = tf.placeholder(tf.bool)
    layer, x = make_layer(**RATES), tf.constant(X)
    outputs = [layer(x, training=training), layer(x, training=False)]
    np.testing.assert_allclose(*run(outputs, {training: False}))
    assert not np.allclose(*run(outputs, {training: True}))


def test_sizes_may_be_read_from_a_shape():
    batch, _, features = tf.constant(X).shape.dims
    masks = make_layer(features, implementation=2, **RATES).draw_masks(batch, features)
    assert masks["input"].shape == masks["recurrent"].shape == (BATCH, 1, FEATURES)
