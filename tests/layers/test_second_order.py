"""Derivatives of the layers' gradients are those of stock Keras, at any length."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.hazards import wide_sums_in_loops
from tests.layers.reference import (
    BATCH,
    FEATURES,
    PRESENT,
    STEPS,
    TOLERANCE,
    assert_all_close,
    fed,
    first_state,
    load,
    normal,
    our_layer,
    quick_session,
    random_weights,
    stock_layer,
    twins,
    weighted_sum,
)
from tests.support import control_flow, needs_keras_2, needs_tf2

slow = pytest.mark.slow

X = normal(BATCH, STEPS, FEATURES)
ANY_SIZE = [tf.TensorSpec([None, None, FEATURES], tf.float64)]


@needs_keras_2
@pytest.mark.parametrize(
    "kind, version, options",
    [
        ("lstm", 1, {"return_sequences": True}),
        ("gru_reset_after", 1, {"time_major": True, "go_backwards": True}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_in_a_graph(kind, version, options):
    options = {"dtype": "float64", "return_state": True, **options}
    values = [X[:, :3], PRESENT[:, :3]]
    values = [each.swapaxes(0, 1) for each in values] if options.get("time_major") else values

    def curvature(layer, x, mask):
        state = [fed(each) for each in first_state(kind)]
        loss = weighted_sum([tf.sin(y) for y in layer(x, mask=mask, initial_state=state)])
        sources = [x, *state, *layer.weights]
        return tf.gradients(weighted_sum([g**2 for g in tf.gradients(loss, sources)]), sources)

    layers = our_layer(kind, **options), stock_layer(kind, unroll=True, **options)
    with control_flow(version):
        found = curvature(layers[0], fed(values[0]), fed(values[1], known=0))
    assert wide_sums_in_loops(found) == []
    expected = curvature(layers[1], *map(tf.constant, values))
    with quick_session() as opened:
        for layer in layers:
            load(opened, layer, random_weights(layer))
        assert_all_close(*opened.run([found, expected]))


def slope(layer, x, **arguments):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = weighted_sum([tf.sin(y) for y in layer(x, **arguments)])
    return tape.gradient(loss, x)


def derivative(function, layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = weighted_sum([y**2 for y in tf.nest.flatten(function(x))])
    return tape.gradient(loss, [x, *layer.weights])


def penalty(layer, x):
    return derivative(lambda x: slope(layer, x), layer, x)


def around_a_saliency_map(layer, x):
    model = tensorflow.function(lambda x: (layer(x)[0], slope(layer, x)), ANY_SIZE, autograph=False)
    return derivative(lambda x: model(x)[0], layer, x)


def forward_mode(layer, x):
    with tensorflow.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        output = layer(x)[0]
    return accumulator.jvp(output)


def forward_over_reverse(layer, x):
    with tensorflow.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        found = slope(layer, x)
    return accumulator.jvp(found)


def as_called(style, function):
    if style == "eager":
        return function
    return tensorflow.function(function, ANY_SIZE, autograph=False, jit_compile=style == "xla")


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize(
    "use, style, kind",
    [
        pytest.param(penalty, "function", "gru_reset_after", marks=slow),
        (penalty, "eager", "lstm"),
        pytest.param(penalty, "xla", "gru", marks=slow),
        pytest.param(around_a_saliency_map, "eager", "gru", marks=slow),
        pytest.param(forward_mode, "eager", "gru", marks=slow),
        pytest.param(forward_over_reverse, "function", "gru", marks=slow),
    ],
)
def test_under_tapes(use, style, kind):
    (ours, stock), x = (
        twins(kind, activation="softsign" if kind == "gru" else "tanh"),
        tf.constant(X[:, :3]),
    )
    expected = (
        derivative(lambda x: stock(x)[0], stock, x)
        if use is around_a_saliency_map
        else use(stock, x)
    )
    assert_all_close(as_called(style, lambda x: use(ours, x))(x), expected, 100 * TOLERANCE)


@needs_keras_2
@slow
def test_with_dropout_masks_by_finite_differences():
    layer = our_layer("gru", dropout=0.3, recurrent_dropout=0.3, implementation=1, dtype="float64")
    with quick_session() as opened:
        drawn = opened.run(layer.draw_masks(BATCH, FEATURES))
    x, masks = fed(X), {kind: fed(mask, known=2) for kind, mask in drawn.items()}
    sources, values = [x, *masks.values()], [X, *drawn.values()]
    with control_flow(1):
        first = tf.gradients(weighted_sum(layer(x, dropout_masks=masks)), sources)
        directions = [normal(*value.shape, seed=3) for value in values]
        product = tf.gradients(first, sources, list(map(tf.constant, directions)))
    with quick_session() as opened:
        above, below = (
            opened.run(first, {s: v + step * d for s, v, d in zip(sources, values, directions)})
            for step in (1e-6, -1e-6)
        )
        expected = [(high - low) / 2e-6 for high, low in zip(above, below)]
        assert_all_close(opened.run(product), expected, 1e-6)
    assert all(np.abs(each).max() > 1e-3 for each in expected)


@needs_keras_2
def test_an_activation_from_another_program_is_named_as_missing():
    x = tf.placeholder(tf.float32, [None, None, FEATURES], name="x")
    tf.identity(tso.lstm_layer(2, activation="softsign")(x), name="y")
    definition = x.graph.as_graph_def()
    for node in definition.node:
        if "_tfsafeops_note" in node.attr:
            node.attr["_tfsafeops_note"].s = b"0123 sigmoid"
    x, y = tf.import_graph_def(definition, return_elements=["x:0", "y:0"])
    (first,) = tf.gradients(y, x)
    with pytest.raises(tso.UnsupportedGraphError, match="needs its activations"):
        tf.gradients(first, x)
