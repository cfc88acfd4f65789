"""TensorFlow 2's own styles, on Keras 2 and 3: eager execution, tapes, `tf.function` and XLA."""

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.layers.reference import (
    BATCH,
    FEATURES,
    KINDS,
    PRESENT,
    STEPS,
    TOLERANCE,
    assert_all_close,
    first_state,
    keras,
    normal,
    numpy_layer,
    our_layer,
    twins,
    weighted_sum,
)
from tests.support import KERAS_3, needs_keras_2, needs_tf2
from tfsafeops._tf.tensors import backing_variable

pytestmark = [pytest.mark.eager, needs_tf2]
slow = pytest.mark.slow

X = normal(BATCH, STEPS, FEATURES)
RATES = {"dropout": 0.3, "recurrent_dropout": 0.3, "weight_dropout": 0.3}


def outputs_and_gradients(kind, layer, call, persistent=False, tape=True):
    x, state = tf.constant(X), list(map(tf.constant, first_state(kind)))
    with tf.GradientTape(persistent) if tape else tf.name_scope("no_tape") as recorder:
        if tape:
            recorder.watch([x, state])
        outputs = call(x, mask=tf.constant(PRESENT), initial_state=state)
        loss = weighted_sum(outputs)
    differentiate = recorder.gradient if tape else tf.gradients
    weights = list(map(backing_variable, layer.weights))
    return [outputs, differentiate(loss, [x, *state, *weights])]


def traced_before_the_tape(kind, layer):
    function = tf.function(layer)
    function(tf.constant(X), mask=tf.constant(PRESENT), initial_state=first_state(kind))
    return outputs_and_gradients(kind, layer, function)


def in_function(**options):
    return tf.function(outputs_and_gradients, autograph=False, **options)


STYLES = {
    "eager": lambda k, layer: outputs_and_gradients(k, layer, layer),
    "tape_in_function": lambda k, layer: in_function()(k, layer, layer),
    "gradients_in_function": lambda k, layer: in_function()(k, layer, layer, tape=False),
    "function_in_tape": traced_before_the_tape,
    "persistent_tape": lambda k, layer: outputs_and_gradients(k, layer, tf.function(layer), True),
    "xla": lambda k, layer: in_function(jit_compile=True)(k, layer, layer),
    "function_in_xla": lambda k, layer: in_function(jit_compile=True)(k, layer, tf.function(layer)),
}
QUICK = [("eager", "gru"), ("function_in_tape", "lstm"), ("xla", "gru_reset_after")]


@pytest.mark.parametrize(
    "style, kind",
    [
        *QUICK,
        *(
            pytest.param(style, kind, marks=slow)
            for style, kind in zip([*STYLES, "xla"], [*KINDS] * 3)
            if (style, kind) not in QUICK
        ),
    ],
)
def test_outputs_and_gradients_are_keras(style, kind):
    ours, stock = twins(kind, activation="tanh" if kind == "gru_reset_after" else "softsign")
    expected = outputs_and_gradients(kind, stock, stock)
    assert_all_close(STYLES[style](kind, ours), expected, TOLERANCE)


@slow
@pytest.mark.parametrize("way", ["map_fn", "cond", "boolean_mask"])
def test_xla_inside_control_flow_and_at_a_size_that_depends_on_values(way):
    def gradients(layer, x):
        def call(x):
            return layer(x)[0]

        with tf.GradientTape() as tape:
            tape.watch(x)
            if way == "map_fn":
                output = tf.map_fn(call, tf.stack([x[:2], x[2:]]))
            elif way == "cond":
                output = tf.cond(x[0, 0, 0] > 0, lambda: call(x), lambda: call(-x))
            else:
                output = call(tf.boolean_mask(x, x[:, 0, 0] > 0))
            loss = tf.reduce_sum(tf.sin(output))
        return tape.gradient(loss, [x, *layer.weights])

    def dense(results):
        return list(map(tf.convert_to_tensor, results))

    ours, stock = twins("lstm")
    compiled = tf.function(lambda x: dense(gradients(ours, x)), jit_compile=True, autograph=False)
    assert_all_close(compiled(X), dense(gradients(stock, tf.constant(X))), TOLERANCE)


def test_explicit_masks_and_fresh_ones():
    layer = our_layer("gru", return_sequences=True, dtype="float64", seed=1, **RATES)
    masks = layer.draw_masks(BATCH, FEATURES)
    output, weights = layer(X, dropout_masks=masks), layer.get_weights()
    masks = {kind: mask.numpy() for kind, mask in masks.items()}
    assert_all_close(output, numpy_layer("gru", X, *weights, masks))
    assert_all_close(layer(X), numpy_layer("gru", X, *weights, {}))
    assert not np.allclose(*(layer(X, training=True) for _ in range(2)))


@slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_draws_new_masks_in_each_call(jit_compile):
    layer = our_layer("lstm", 8, dtype="float64", seed=1, **RATES)
    layer.build(X.shape)
    call = tf.function(lambda x: layer(x, training=True), jit_compile=jit_compile)
    assert not np.allclose(call(X), call(X))


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=slow)])
def test_seeding_again_repeats_the_masks(jit_compile):
    if jit_compile and not KERAS_3:
        pytest.skip("XLA ignores seeds, and only Keras 3 has a way round that")

    def masks():
        keras.utils.set_random_seed(5) if jit_compile else tf.random.set_seed(5)
        layers = [tso.lstm_layer(50, recurrent_dropout=0.5, seed=3) for _ in range(2)]

        def draw():
            return [layer.draw_masks(2)["recurrent"] for layer in layers]

        return tf.function(draw, jit_compile=True)() if jit_compile else draw()

    try:
        first = masks()
        assert np.array_equal(first, masks()) and not np.array_equal(*first)
    finally:
        tf.random.set_seed(None)


def test_eager_calls_share_two_traces_whatever_their_sizes(monkeypatch):
    traces, function = [], tf.function
    monkeypatch.setattr(tf, "function", lambda *a, **k: traces.append(a) or function(*a, **k))
    layers = [our_layer("lstm", 7, return_sequences=True, dtype="float64") for _ in range(2)]
    for layer, (batch, steps) in zip(layers * 3, [(4, 5), (4, 2), (3, 5), (1, 1), (0, 3), (4, 0)]):
        output = layer(X[:batch, :steps])
        assert output.shape == (batch, steps, 7)
        if batch and steps:
            expected = numpy_layer("lstm", X[:batch, :steps], *layer.get_weights(), {})
            assert_all_close(output, expected)
    assert len(traces) == 2


def test_an_eager_call_reads_what_an_activation_reads_now():
    scale = [1.0]
    ours, stock = twins("gru", activation=lambda z: scale[0] * tf.tanh(z))
    for scale[0] in (1.0, 0.5):
        found, expected = (outputs_and_gradients("gru", layer, layer) for layer in (ours, stock))
        assert_all_close(found, expected, TOLERANCE)


@slow
def test_jacobian():
    def jacobian(layer):
        with tf.GradientTape() as tape:
            losses = tf.reduce_sum(layer(tf.constant(X))[1], axis=1)
        return tape.jacobian(losses, list(map(backing_variable, layer.weights)))

    ours, stock = twins("lstm")
    stock.unroll = True
    assert_all_close(jacobian(ours), jacobian(stock), TOLERANCE)


@needs_keras_2
@pytest.mark.parametrize("kind, go_backwards", [("lstm", False), ("gru_reset_after", True)])
def test_ragged_inputs(kind, go_backwards):
    ragged = tf.RaggedTensor.from_tensor(X, lengths=[5, 2, 1, 3])
    ours, stock = (layer(ragged) for layer in twins(kind, go_backwards=go_backwards))
    assert_all_close(*([each[0].to_tensor(), *each[1:]] for each in (ours, stock)))


@pytest.mark.parametrize(
    "kind, policy",
    [("lstm", "mixed_float16"), pytest.param("gru_reset_after", "mixed_bfloat16", marks=slow)],
)
def test_fit_in_mixed_precision(kind, policy):
    layer = our_layer(kind, 8, recurrent_dropout=0.1, weight_dropout=0.1, dtype=policy, seed=0)
    model = keras.Sequential([layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(X, np.ones([BATCH, 1]), epochs=10, verbose=0).history["loss"]
    assert layer.weights[0].dtype == "float32" and losses[-1] < losses[0] / 2
    assert layer(X).dtype == policy.partition("_")[2]
