"""One-pass per-example gradients work through each of the layer's options."""

import numpy as np
import pytest
import tensorflow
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
    normal,
    our_layer,
    quick_session,
)
from tests.support import control_flow, needs_keras_2, needs_tf2

pytestmark = needs_keras_2

X = normal(BATCH, STEPS, FEATURES)
RATES = {"dropout": 0.3, "recurrent_dropout": 0.3, "weight_dropout": 0.3}


def make_layer(kind="lstm", **options):
    return our_layer(kind, dtype="float64", seed=0, **options)


def losses(outputs):
    squares = [tf.square(each - 0.3) for each in tf.nest.flatten(outputs)]
    return tf.add_n([tf.reduce_sum(each, list(range(1, each.shape.rank))) for each in squares])


def assert_rows_are_exact(ys, xs):
    """The oracle is `tf.gradients(ys[i], xs)` for a fed `i`, in the same run for the same masks."""
    example = tf.placeholder(tf.int32, [])
    expected = [tf.convert_to_tensor(each) for each in tf.gradients(ys[example], xs)]
    rows = [each[example] for each in tso.per_example_gradients(ys, xs, method="one_pass")]
    norm = tso.per_example_gradient_norms(ys, xs, method="one_pass")[example]
    with quick_session() as opened:
        for i in range(BATCH):
            ours = opened.run([rows, norm, expected], {example: i})
            oracle = ours.pop()
            assert_all_close(ours, [oracle, np.sqrt(sum(np.sum(each**2) for each in oracle))])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"implementation": 1, "return_sequences": True, "return_state": True},
        {"implementation": 2, "go_backwards": True, "use_bias": False, "activation": "relu"},
        {"time_major": True, "return_sequences": True, "zero_output_for_mask": True},
        {"unroll": True, "return_sequences": True},
        {"kind": "gru_reset_after", "implementation": 2, "return_sequences": True},
        {"kind": "gru", "implementation": 1},
        {"kind": "gru_reset_after", "unroll": True},
    ],
    ids=str,
)
def test_options_with_padding_states_and_a_training_tensor(options):
    layer = make_layer(**RATES, **options)
    steps = 2 if layer.unroll else STEPS
    x, mask = fed(X[:, :steps], known=2 if layer.unroll else 1), fed(PRESENT[:, :steps], known=0)
    start = tf.get_variable("start", [FEATURES, UNITS], tf.float64)
    state = [tf.matmul(x[:, 0], start), fed(normal(BATCH, UNITS))][: 1 if "kind" in options else 2]
    if layer.time_major:
        x, mask = tf.transpose(x, [1, 0, 2]), tf.transpose(mask)
    outputs = layer(x, mask=mask, initial_state=state, training=fed(np.array(True), known=0))
    if layer.time_major:
        outputs = tf.transpose(outputs, [1, 0, 2])
    assert_rows_are_exact(losses(outputs), [start, *layer.weights])


@pytest.mark.slow
def test_a_gru_as_on_a_gpu_and_under_patch(on_a_gpu):
    with tso.patch():
        layer = make_layer("gru", implementation=2, **RATES)
        assert_rows_are_exact(losses(layer(fed(X), training=True)), layer.weights)


@pytest.mark.slow
def test_an_activation_that_is_not_elementwise():
    layer = make_layer(activation="softmax", zero_output_for_mask=True, **RATES)
    with control_flow(1):  # it runs in an ordinary loop, and one pass opens only v1 loops
        ys = losses(layer(fed(X), mask=fed(PRESENT, known=0), training=True))
        assert_rows_are_exact(ys, layer.weights)


@pytest.mark.slow
def test_bidirectional_over_an_embedding():
    embedding = keras.layers.Embedding(5, FEATURES, mask_zero=True, dtype="float64")
    both = keras.layers.Bidirectional(make_layer(return_sequences=True, **RATES), dtype="float64")
    tokens = fed((PRESENT * np.array([1, 2, 2, 3, 4])).astype("int32"), known=0)
    ys = losses(both(embedding(tokens), training=True))
    assert_rows_are_exact(ys, embedding.weights + both.weights)


@pytest.mark.slow
def test_one_layer_called_twice_with_the_same_explicit_masks():
    layer, x = make_layer(return_state=True, **RATES), fed(X)
    masks = layer.draw_masks(tf.shape(x)[0], FEATURES)
    _, *state = layer(x, dropout_masks=masks)
    ys = losses(layer(x[:, :2], initial_state=state, dropout_masks=masks))
    assert_rows_are_exact(ys, layer.weights)


def test_stateful():
    layer = tso.lstm_layer(UNITS, stateful=True, dtype="float64")
    assert_rows_are_exact(losses(layer(tf.constant(X))), layer.trainable_weights)


@needs_tf2
@pytest.mark.eager
def test_inside_a_function():
    layer = make_layer(return_sequences=True, **RATES)
    layer.build(X.shape)

    @tensorflow.function(input_signature=[tf.TensorSpec([None, None, FEATURES], tf.float64)])
    def rows_and_oracle(x):
        ys = losses(layer(x, mask=tf.reduce_sum(x, 2) > -1, training=tf.size(x) > 0))
        rows = tso.per_example_gradients(ys, layer.weights, method="one_pass")
        return [each[1] for each in rows], tf.gradients(ys[1], layer.weights)

    assert_all_close(*rows_and_oracle(X))
