"""One pass for weights inside v2 loops, v2 conds and called functions."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, assert_close, check, per_example, quick_only
from tests.per_example.compiling import Replayed, check_compiled
from tests.support import control_flow, needs_tf2

pytestmark = pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning")


@pytest.fixture(autouse=True)
def v2_control_flow():
    with control_flow(2):
        yield


def weight(d, *shape):
    return d.weight(*shape, use_resource=True)


def repeated(step, start, count=2):
    def body(time, h):
        return time + 1, step(time, h)

    return tf.while_loop(lambda time, _: time < count, body, (0, start), maximum_iterations=3)[1]


def called(function):
    return tf.function(function, autograph=False)


def scan_with_a_tied_weight(d):
    kernel, bias, steps = weight(d, 5, 5), weight(d, 5), tf.transpose(d.floats(3, 5), [1, 0, 2])
    states = tf.scan(lambda h, x: tf.sin(h @ kernel + x + bias), steps, d.floats(5))
    return states[-1] @ kernel


def loop_that_never_runs(d):
    kernel, bias = weight(d, 5, 5), weight(d, 5)
    return repeated(lambda _, h: h @ kernel + bias, d.floats(5) * bias, d.fed(np.int32(0), []))


def weights_transformed_in_the_loop(d):
    kernel, table, ids = weight(d, 5, 10), weight(d, 6, 5), d.ids(6, 3)

    def step(time, h):
        gate = h @ tf.nn.l2_normalize(kernel[:, :5], 0)
        return tf.sin(h @ kernel[:, 5:] + tf.gather(table, ids[:, time])) * gate

    return repeated(step, d.floats(5))


def weight_as_a_loop_variable(d):
    def body(time, h, kernel):
        return time + 1, tf.sin(h @ kernel), kernel

    start = 0, d.floats(5), tf.identity(weight(d, 5, 5))
    _, h, kernel = tf.while_loop(lambda time, *_: time < 2, body, start, maximum_iterations=2)
    return h @ kernel


def both_branches(d):
    x, first, second, bias = d.floats(5), weight(d, 5, 5), weight(d, 5, 5), weight(d, 5)
    for taken in (True, False):
        x = tf.cond(
            d.fed(taken, []), lambda x=x: tf.sin(x @ first) + bias, lambda x=x: x @ second @ first
        )
    return x


def weights_that_a_cond_gives_out(d):
    kernel, other, x = weight(d, 5, 5), weight(d, 5, 5), d.floats(5)
    flag = d.fed(True, [])

    def step(time, h):
        return tf.sin(h @ tf.cond(time > 0, lambda: tf.identity(dropped), lambda: other * other))

    dropped = tf.cond(flag, lambda: tf.nn.dropout(kernel, rate=0.3), lambda: tf.identity(kernel))
    noisy = called(lambda: other + tf.random.normal([5, 5]))()
    return repeated(step, x @ dropped) @ noisy


def switch_case(d):
    x, kernels = d.floats(5), [weight(d, 5, 5) for _ in range(3)]
    return tf.switch_case(d.fed(np.int32(1), []), [lambda k=k: tf.sin(x @ k) for k in kernels])


def cond_in_a_loop(d):
    kernel, bias = weight(d, 5, 5), weight(d, 5)

    def step(time, h):
        return tf.cond(time > 0, lambda: tf.sin(h @ kernel), lambda: h * bias)

    return repeated(step, d.floats(5), 3)


def loop_in_a_cond(d):
    kernel, x = weight(d, 5, 5), d.floats(5)
    return tf.cond(d.fed(True, []), lambda: repeated(lambda _, h: tf.sin(h @ kernel), x), lambda: x)


def loop_in_a_loop(d):
    kernel = weight(d, 5, 5)
    return repeated(
        lambda time, h: repeated(lambda _, g: tf.sin(g @ kernel), h, time), d.floats(5), 3
    )


def one_function_with_a_loop_called_twice(d):
    first, second = weight(d, 5, 5), weight(d, 5, 5)
    run = called(lambda x, kernel: repeated(lambda _, h: tf.sin(h @ kernel), x))
    return run(run(d.floats(5), tf.identity(first)), tf.identity(second))


def noise_in_a_call_in_a_loop(d):
    kernel = weight(d, 5, 5)
    cell = called(
        lambda h: tf.nn.dropout(h + tf.random.normal(tf.shape(h), dtype=h.dtype), rate=0.3) @ kernel
    )
    return repeated(lambda _, h: tf.sin(cell(h)), d.floats(5))


def call_in_a_v1_loop(d):
    kernel = weight(d, 5, 5)
    cell = called(lambda h: tf.sin(h @ kernel))
    tf.disable_control_flow_v2()
    return repeated(lambda _, h: cell(h), d.floats(5))


def convolution_in_a_loop(d):
    kernel = weight(d, 3, 3, 4, 4)
    return repeated(lambda _, h: tf.sin(tf.nn.conv2d(h, kernel, 1, "SAME")), d.floats(2, 2, 4))


MODELS = {
    model.__name__: model
    for model in (
        scan_with_a_tied_weight,
        loop_that_never_runs,
        weights_transformed_in_the_loop,
        weight_as_a_loop_variable,
        both_branches,
        weights_that_a_cond_gives_out,
        switch_case,
        cond_in_a_loop,
        loop_in_a_cond,
        loop_in_a_loop,
        one_function_with_a_loop_called_twice,
        noise_in_a_call_in_a_loop,
        call_in_a_v1_loop,
        convolution_in_a_loop,
    )
}


@pytest.mark.parametrize("name", quick_only(["scan_with_a_tied_weight", "both_branches"], MODELS))
@pytest.mark.slow
def test_one_pass(name):
    data = Data(batch=2, dtype=tf.float32)
    check(per_example(MODELS[name](data)), data)


@pytest.mark.parametrize("around", [lambda run: run, called], ids=["loop", "loop_in_a_call"])
@pytest.mark.quick_cases(1)
def test_a_variable_that_a_loop_cuts_up_costs_no_work_for_each_example(around):
    x, kernel = tf.placeholder(tf.float32, [None, 8]), tf.Variable(tf.eye(8, 16), use_resource=True)

    def step(_, h):
        left, right = tf.split(kernel, 2, 1)
        return tf.sin(h @ left) * (h @ right) + h @ kernel[:, 8:]

    ys = per_example(around(lambda x: repeated(step, x))(x))
    norms = tso.per_example_gradient_norms(ys, kernel, method="one_pass")
    last = tf.norm(tf.gradients(ys[-1], kernel)[0])

    def ops_run(batch):
        trace, options = tf.RunMetadata(), tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
        found, expected = session.run((norms, last), {x: np.ones([batch, 8])}, options, trace)
        assert_close(found[-1], expected, 1e-4, "a norm")
        return sum(len(device.node_stats) for device in trace.step_stats.dev_stats)

    with tf.Session() as session:
        session.run(kernel.initializer)
        assert ops_run(40) < 1.1 * ops_run(2)


@needs_tf2
@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [scan_with_a_tied_weight, both_branches, cond_in_a_loop, loop_in_a_loop]
)
def test_one_pass_under_xla(model):
    check_compiled(lambda d: per_example(model(d)), Replayed(2, dtype=tf.float32), "one_pass")


@needs_tf2
@pytest.mark.slow
@pytest.mark.eager
def test_a_loaded_function_keeps_its_own_gradient(tmp_path):
    saved = tf.Module()
    saved.kernel = tf.Variable(np.float32(np.random.randn(3, 3)))
    saved.run = tf.function(
        lambda x: repeated(lambda _, h: tf.sin(h @ saved.kernel), x), [tf.TensorSpec([None, 3])]
    )
    tensorflow.saved_model.save(saved, str(tmp_path))
    loaded = tensorflow.saved_model.load(str(tmp_path))

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def step(x):
        ys = loaded.run(x)
        (rows,) = tso.per_example_gradients(ys, loaded.kernel, method="one_pass")
        return rows[1], tf.gradients(ys[1], loaded.kernel)[0]

    assert_close(*step(np.float32(np.random.randn(2, 3))), 1e-4, "a row")


RECURRENT = {
    "LSTM": lambda layers: layers.LSTM(4),
    "GRU": lambda layers: layers.GRU(4, dropout=0.3),
    "SimpleRNN": lambda layers: layers.SimpleRNN(4, recurrent_dropout=0.3),
    "Bidirectional": lambda layers: layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
    "cells": lambda layers: layers.RNN([layers.GRUCell(4), layers.LSTMCell(3, dropout=0.3)]),
}


@needs_tf2
@pytest.mark.eager
@pytest.mark.filterwarnings("ignore:.*padded length")
@pytest.mark.parametrize(
    "name, masks, jit_compile",
    [
        ("LSTM", False, False),
        pytest.param("GRU", True, True, marks=pytest.mark.slow),
        pytest.param("SimpleRNN", True, False, marks=pytest.mark.slow),
        pytest.param("Bidirectional", False, False, marks=pytest.mark.slow),
        pytest.param("cells", False, False, marks=pytest.mark.slow),
    ],
)
def test_a_stock_recurrent_layer(name, masks, jit_compile):
    layers = tensorflow.keras.layers
    model = tensorflow.keras.Sequential(
        [layers.Embedding(7, 3, mask_zero=masks), RECURRENT[name](layers), layers.Dense(2)]
    )
    ids = np.int32([[1, 2, 3, 4], [5, 6, 0, 0]])
    model(ids)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)], jit_compile=jit_compile)
    def step(ids):
        xs = model.trainable_weights
        with tf.GradientTape() as tape:
            ys = per_example(model(ids, training=True))
            last = ys[1]
        rows = tso.per_example_gradients(ys, xs, method="one_pass")
        total = tso.clipped_gradient_sum(
            ys, xs, 0.01, method="auto" if name == "LSTM" else "one_pass"
        )
        return rows, total, [tf.convert_to_tensor(each) for each in tape.gradient(last, xs)]

    rows, total, expected = step(ids)
    norms = np.sqrt(sum(np.square(each).reshape(2, -1).sum(1) for each in rows))
    for stack, clipped, row in zip(rows, total, expected):
        assert_close(stack[1], row, 1e-4, "a row")
        assert_close(clipped, np.tensordot(0.01 / norms, stack, 1), 1e-4, "the clipped sum")
