"""The path to cuDNN, with ordinary ops standing in for its two kernels."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.layers.reference import (
    BATCH,
    FEATURES,
    PRESENT,
    STEPS,
    TOLERANCE,
    UNITS,
    assert_all_close,
    first_state,
    normal,
    numpy_layer,
    our_layer,
    twins,
    weighted_sum,
)
from tests.support import KERAS_3, TF_VERSION, needs_tf2
from tfsafeops._recurrence import cudnn, eager
from tfsafeops._tf import devices
from tfsafeops._tf.tensors import backing_variable

pytestmark = [pytest.mark.eager, needs_tf2]

X = normal(BATCH, STEPS, FEATURES)
CUDA = {"is_cuda_build": True, "is_rocm_build": False}


def by_nvidias_equations(mode, x, h, c, parameters, lengths):
    gates, features = {"lstm": 4, "gru": 3}[mode], x.shape[2]
    tf.debugging.assert_positive(tf.concat([lengths, tf.shape(x)], 0))
    sizes = [gates * UNITS * size for size in (features, UNITS, 1, 1)]
    w, r, w_bias, r_bias = (tf.reshape(p, [gates, UNITS, -1]) for p in tf.split(parameters, sizes))
    state, outputs = [h[0], c[0] if mode == "lstm" else h[0]], []
    for time in range(STEPS):
        now = x[tf.minimum(time, tf.shape(x)[0] - 1)]
        of_x = tf.einsum("bm,gnm->gbn", now, w) + w_bias[:, None, :, 0]
        of_h = tf.einsum("bm,gnm->gbn", state[0], r) + r_bias[:, None, :, 0]
        z = tf.unstack(of_x + of_h)
        if mode == "lstm":
            new_c = tf.sigmoid(z[1]) * state[1] + tf.sigmoid(z[0]) * tf.tanh(z[2])
            new = [tf.sigmoid(z[3]) * tf.tanh(new_c), new_c]
        else:
            candidate, keep = tf.tanh(of_x[2] + tf.sigmoid(z[0]) * of_h[2]), tf.sigmoid(z[1])
            new = [(1 - keep) * candidate + keep * state[0]] * 2
        running = (time < lengths)[:, None]
        state = [tf.where(running, *pair) for pair in zip(new, state)]
        outputs.append(tf.where(running, new[0], 0 * new[0]))
    last_c = state[1][None] if mode == "lstm" else c
    return [tf.stack(outputs)[: tf.shape(x)[0]], state[0][None], last_c]


def forward(input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major=True, **_):
    if not time_major:
        input, input_h = (tf.transpose(each, [1, 0, 2]) for each in (input, input_h))
        input_c = tf.transpose(input_c, [1, 0, 2]) if rnn_mode == "lstm" else input_c
    results = by_nvidias_equations(rnn_mode, input, input_h, input_c, params, sequence_lengths)
    if not time_major:
        results = [tf.transpose(r, [1, 0, 2]) if np.ndim(r) == 3 else r for r in results]
    return [*results, tf.zeros([1]), tf.zeros([1])]


def backward(input, input_h, input_c, params, sequence_lengths, rnn_mode, **given):
    sources = [tf.identity(each) for each in (input, input_h, input_c, params)]
    results = by_nvidias_equations(rnn_mode, *sources, sequence_lengths)
    gradients = [given[f"output{name}_backprop"] for name in ("", "_h", "_c")]
    return tf.gradients(results, sources, gradients)


class _Call:
    """Stands in for the op behind the results, which the gradient reads."""

    def __init__(self, **arguments):
        names = ("input", "input_h", "input_c", "params", "sequence_lengths")
        self.inputs, self.get_attr = [arguments[name] for name in names], arguments.get
        self.outputs = tf.identity_n(forward(**arguments))


@pytest.fixture
def stand_ins(on_a_gpu, monkeypatch):
    calls, gradient = {}, cudnn._gradient

    def call(**arguments):
        made = _Call(**arguments)
        calls[made.outputs[0].op] = made
        return made.outputs

    monkeypatch.setattr(tf.compat.v1.raw_ops, "CudnnRNNV3", call)
    monkeypatch.setattr(tf.compat.v1.raw_ops, "CudnnRNNBackpropV3", backward)
    monkeypatch.setattr(cudnn, "_gradient", lambda op, given: gradient(calls[op], given))
    yield calls
    eager._traces.cache_clear()


@pytest.mark.skipif(TF_VERSION < (2, 16), reason="this Keras calls the older op CudnnRNN")
@pytest.mark.parametrize("kind", ["lstm", "gru_reset_after"])
def test_the_stand_in_gives_keras_own_call_the_right_results(kind, monkeypatch):
    if kind != "lstm" and KERAS_3 and TF_VERSION == (2, 16):
        pytest.skip("on cuDNN, the GRU of this Keras returns each row of its state as a state")
    keras_tf = tf if KERAS_3 else tf.compat.v2
    monkeypatch.setattr(keras_tf.sysconfig, "get_build_info", lambda: CUDA)
    _, stock = twins(kind, dtype="float32")
    x = tf.constant(X, tf.float32)
    expected = stock(x)
    monkeypatch.setattr(keras_tf.config, "list_logical_devices", lambda *_: ["GPU"])
    with mock.patch.object(keras_tf.raw_ops, "CudnnRNNV3", side_effect=forward) as call:
        assert_all_close(stock(x), expected, 1e-5)
    assert call.called


@pytest.mark.parametrize(
    "kind, options",
    [
        pytest.param("gru_reset_after", {"go_backwards": True}, marks=pytest.mark.slow),
        pytest.param("lstm", {"return_sequences": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_results_gradients_and_rows_with_any_padding(kind, options, stand_ins):
    ours, stock = twins(kind, **options)
    state = list(map(tf.constant, first_state(kind)))

    def results(layer, x, rows=slice(None)):
        with tf.GradientTape() as tape:
            tape.watch([x, state])
            given = [each[rows] for each in state]
            outputs = layer(x[rows], mask=tf.constant(PRESENT[rows]), initial_state=given)
            losses = sum(tf.reduce_sum(tf.sin(y), list(range(1, len(y.shape)))) for y in outputs)
        weights = list(map(backing_variable, layer.weights))
        return losses, outputs, tape.gradient(losses, [x, *state, *weights])

    @tf.function(autograph=False)
    def with_rows(x):
        losses, *found = results(ours, x)
        weights = list(map(backing_variable, ours.weights))
        return found, [
            each[2] for each in tso.per_example_gradients(losses, weights, method="one_pass")
        ]

    x = tf.constant(X)
    expected = results(stock, x)[1:], results(stock, x, slice(2, 3))[2][-3:]
    assert_all_close(with_rows(x), expected, TOLERANCE)
    assert len(stand_ins) == 1


@pytest.mark.slow
def test_an_input_mask_per_gate_and_empty_inputs(stand_ins):
    rates = {"dropout": 0.5, "weight_dropout": 0.5, "implementation": 1}
    layer = our_layer("lstm", return_sequences=True, dtype="float64", **rates)
    masks = layer.draw_masks(BATCH, FEATURES)
    call = tf.function(lambda x, masks: layer(x, dropout_masks=masks), reduce_retracing=True)
    found = call(X, masks)
    arrays = {kind: mask.numpy() for kind, mask in masks.items()}
    assert_all_close(found, numpy_layer("lstm", X, *layer.get_weights(), arrays))
    assert [layer(empty).shape for empty in (X[:0], X[:, :0])] == [(0, 5, 2), (4, 0, 2)]
    assert stand_ins


def op_types(layer, **options):
    def gradients(x):
        output = layer(x, training=True)
        return tf.gradients(weighted_sum(output), list(map(backing_variable, layer.weights)))

    layer.build(X.shape)
    function = tf.function(gradients, autograph=False, **options)
    graph = function.get_concrete_function(tf.TensorSpec([None, None, FEATURES])).graph
    return {op.type for op in graph.get_operations()}


def test_the_real_ops_are_built_and_no_loop_or_branch(on_a_gpu):
    types = op_types(tso.gru_layer(UNITS, dropout=0.1, weight_dropout=0.1))
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= types
    assert not types & {"While", "StatelessWhile", "If", "StatelessIf"}


@pytest.mark.slow
def test_not_where_keras_would_not(on_a_gpu):
    changes = [{"recurrent_dropout": 0.1}, {"reset_after": False}, {"activation": "relu"}]
    for options in changes + [{"use_cudnn": False}] * KERAS_3:
        assert "CudnnRNNV3" not in op_types(tso.gru_layer(UNITS, **options))
    assert "CudnnRNNV3" not in op_types(tso.gru_layer(UNITS), jit_compile=True)


def test_not_on_a_card_that_is_not_cudas(on_a_gpu, monkeypatch):
    config = tf.compat.v1.config.experimental
    monkeypatch.setattr(config, "get_visible_devices", lambda kind: [kind])
    for is_cuda_build, details in ((False, {"compute_capability": (8, 0)}), (True, {})):
        monkeypatch.setattr(tf.compat.v1.test, "is_built_with_cuda", lambda it=is_cuda_build: it)
        monkeypatch.setattr(config, "get_device_details", lambda _, it=details: it, raising=False)
        assert "CudnnRNNV3" not in op_types(tso.gru_layer(UNITS))


def test_a_device_scope_decides_before_the_cards_do(monkeypatch):
    monkeypatch.setattr(tf.compat.v1.config.experimental, "get_visible_devices", lambda k: [k])
    answers = [devices.building_for_gpu()]
    with tf.device("/cpu:0"):
        tf.function(lambda: answers.append(devices.building_for_gpu()))()
    with tf.Graph().as_default(), tf.device("/job:worker/cpu:0"):
        answers.append(devices.building_for_gpu())
    assert answers == [True, False, False]
