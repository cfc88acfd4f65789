"""What the layer's loops hold: no sum that can collide, and memory linear in the length."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.hazards import (
    assert_collides,
    temporaries_at_run_time,
    temporaries_in_loops,
    wide_sums_in_loops,
)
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
    numpy_layer,
    our_layer,
    quick_session,
    weighted_sum,
)
from tests.support import (
    TF_VERSION,
    control_flow,
    needs_keras_2,
    peak_bytes,
    session,
    under_memory_pressure,
)

pytestmark = needs_keras_2

X = normal(BATCH, STEPS, FEATURES)


def reported_model(make_layer, head):
    layer = make_layer(32, recurrent_dropout=0.3, implementation=1, return_sequences=True)
    x = tf.placeholder_with_default(np.ones([256, 20, 4], "float32"), [None, None, 4])
    loss = tf.reduce_mean(tf.square(head(layer(x, training=True))))
    return under_memory_pressure([loss, *tf.gradients(loss, tf.trainable_variables())])


def message_passing(nodes):
    """Each step of each sequence is a node that hears from its neighbours, three times over."""
    weight = tf.get_variable("message", [32, 32])
    for _ in range(3):
        heard = tf.roll(nodes, 1, axis=1) + tf.roll(nodes, -1, axis=1)
        nodes = tf.tanh(nodes + tf.tensordot(heard, weight, 1))
    return nodes


@pytest.mark.slow
@pytest.mark.regression
@pytest.mark.parametrize("head", [tf.identity, message_passing])
def test_recurrent_dropout_under_memory_pressure(head):
    if TF_VERSION <= (2, 1):  # later versions do not collide
        with tf.Graph().as_default(), control_flow(1):
            assert_collides(reported_model(keras.layers.LSTM, head))
    with control_flow(1):
        fetch = reported_model(tso.lstm_layer, head)
    assert temporaries_at_run_time(fetch) == temporaries_in_loops(fetch) == []
    with session() as opened:
        assert all(0 < opened.run(fetch) < np.inf for _ in range(3))


@pytest.mark.regression
@pytest.mark.parametrize(
    "version, options",
    [
        (1, {}),
        (2, {}),
        (1, {"implementation": 2}),
        (1, {"activation": "softmax"}),
        (1, {"kind": "gru"}),
        pytest.param(1, {"kind": "gru", "activation": "softmax"}, marks=pytest.mark.slow),
        pytest.param(2, {"kind": "gru_reset_after"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_stock_gradients_leave_no_wide_sum_in_a_loop(version, options):
    with control_flow(version):
        options = {"kind": "lstm", "dropout": 0.1, "recurrent_dropout": 0.1, **options}
        layer = our_layer(return_sequences=True, **options)
        x = tf.placeholder(tf.float32, X.shape)
        output = layer(x, mask=tf.placeholder(tf.bool, PRESENT.shape), training=True)
        assert wide_sums_in_loops(tf.gradients(output**2, [x, *layer.weights])) == []


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_a_step_split_by_gate_for_speed_equals_one_of_ordinary_ops(rate):
    batch, units = 32, 128
    options = {"dropout": rate, "recurrent_dropout": rate, "implementation": 2, "dtype": "float64"}
    layer = tso.lstm_layer(units, return_sequences=True, **options)
    x, present = tf.constant(normal(batch, 3, FEATURES)), tf.constant(normal(batch, 3) > -1)
    masks = layer.draw_masks(batch, input_dim=FEATURES)

    def results():
        output = layer(x, mask=present, dropout_masks=masks)
        return [output, *tf.gradients(weighted_sum(output), [x, *layer.weights])]

    fused = results()
    definition = tf.get_default_graph().as_graph_def()
    in_loops = [node for node in definition.node if "/while/" in node.name]
    in_loops += [node for body in definition.library.function for node in body.node_def]
    assert sum(node.op == "MatMul" for node in in_loops) == 2 * 4
    assert wide_sums_in_loops(fused) == []
    layer.unroll = True
    ordinary = results()
    with quick_session() as opened:
        assert_all_close(*opened.run([fused, ordinary]))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_inside_the_users_loop_and_cond(version):
    layer, x = tso.lstm_layer(UNITS, return_sequences=True, dtype="float64"), fed(X)
    outside = layer(x)
    with control_flow(version):
        in_loop = tf.map_fn(layer, tf.stack([x[:2], x[2:]]))
        in_cond = tf.cond(fed(np.array(True), 0), lambda: layer(x), lambda: tf.zeros_like(outside))
        outputs = [outside, tf.reshape(in_loop, tf.shape(outside)), in_cond]
        gradients = [tf.gradients(weighted_sum(each), [x, *layer.weights]) for each in outputs]
    with session() as opened:
        outputs, gradients, weights = opened.run([outputs, gradients, layer.weights])
    assert_all_close(outputs, [numpy_layer("lstm", X, *weights, {})] * 3)
    assert_all_close(gradients[1:], [gradients[0]] * 2)


@pytest.mark.slow
def test_memory_is_linear_and_inference_keeps_no_record():
    batch, units = 8, 32
    layer = tso.lstm_layer(units, recurrent_activation="sigmoid")
    x = tf.placeholder(tf.float32, [batch, None, 1])
    output = layer(x)
    gradients = tf.gradients(output, layer.weights)

    def states_a_step(fetch, steps):
        return peak_bytes(fetch, {x: np.ones([batch, steps, 1])}) / (steps * batch * units * 4)

    short, long = states_a_step(gradients, 100), states_a_step(gradients, 1000)
    inference = states_a_step(output, 100)
    assert 6 < long < 1.1 * short < 14
    assert inference < 4.5  # the inputs' share of the four gates, and nothing else
