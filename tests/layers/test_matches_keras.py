"""With the same weights and no dropout, outputs, states and gradients are stock Keras'."""

from unittest import mock

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.layers.reference import (
    BATCH,
    FEATURES,
    KINDS,
    PRESENT,
    STEPS,
    UNITS,
    assert_all_close,
    fed,
    first_state,
    load,
    normal,
    our_layer,
    quick_session,
    random_weights,
    stock_layer,
    weighted_sum,
)
from tests.support import needs_keras_2
from tfsafeops._tf import devices

pytestmark = needs_keras_2


def compare(
    present=None, kind="lstm", state=True, dtype="float64", tolerance=1e-10, weights=None, **options
):
    options = {"return_sequences": True, "return_state": True, "dtype": dtype, **options}
    x = normal(BATCH, STEPS, FEATURES, dtype=dtype)
    if options.get("time_major"):
        x, present = x.swapaxes(0, 1), None if present is None else present.T
    x = fed(x, known=3 if options.get("unroll") else 1)
    state = list(map(fed, first_state(kind, dtype))) if state else []
    mask = None if present is None else tf.constant(present)
    layers = [our_layer(kind, **options), stock_layer(kind, **options)]
    fetches = []
    for layer in layers:
        outputs = layer(x, mask=mask, initial_state=state or None)
        gradients = tf.gradients(weighted_sum(outputs), [x, *state, *layer.trainable_weights])
        fetches.append([outputs, gradients])
    with quick_session() as opened:
        for layer in layers:
            load(opened, layer, weights or random_weights(layer))
        assert_all_close(*opened.run(fetches), tolerance)


@pytest.mark.regression
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases(1)
def test_defaults(kind):
    compare(PRESENT, kind)


FLAGS = ["state", "use_bias", "return_sequences", "return_state", "go_backwards", "time_major"]


@pytest.mark.slow
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    kind=st.sampled_from(list(KINDS)),
    gpu=st.booleans(),
    present=st.none() | st.lists(st.booleans(), min_size=20, max_size=20),
    options=st.fixed_dictionaries(dict.fromkeys([*FLAGS, "zero_output_for_mask"], st.booleans())),
)
def test_any_options_and_any_mask(kind, gpu, present, options):
    present = None if present is None else np.reshape(present, (BATCH, STEPS))
    with tf.Graph().as_default(), mock.patch.object(devices, "building_for_gpu", lambda: gpu):
        compare(present, kind, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"go_backwards": True, "time_major": True, "use_bias": False},
        {"zero_output_for_mask": True, "unroll": True, "kind": "gru_reset_after"},
        {"return_sequences": False, "state": False, "kind": "gru"},
        {"return_sequences": False, "zero_output_for_mask": True, "go_backwards": True},
    ],
    ids=str,
)
def test_padding(options):
    compare(PRESENT, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "activation, recurrent_activation",
    [
        ("relu", "sigmoid"),
        (None, "softsign"),
        (tf.nn.leaky_relu, lambda z: tf.sigmoid(z) + 0.1 * tf.sin(z) + 0.01 * z),
        (lambda z: z - tf.reduce_mean(z, 1, keepdims=True), "softmax"),
    ],
)
def test_activations(activation, recurrent_activation):
    compare(activation=activation, recurrent_activation=recurrent_activation)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gru", "gru_reset_after"])
def test_a_gru_in_an_ordinary_loop(kind):
    compare(PRESENT, kind, activation="softmax")


@pytest.mark.slow
def test_hard_sigmoid_has_the_same_slope_at_its_corners():
    bias = np.repeat([2.5, -2.5, 1.0, 2.5], UNITS)
    zeros = [np.zeros([size, 4 * UNITS]) for size in (FEATURES, UNITS)]
    compare(weights=[*zeros, bias], recurrent_activation="hard_sigmoid")


@pytest.mark.slow
@pytest.mark.parametrize("dtype, tolerance", [("float16", 3e-2), ("float32", 1e-5)])
def test_precisions(dtype, tolerance):
    compare(PRESENT, dtype=dtype, tolerance=tolerance, recurrent_activation="sigmoid")
