"""Models that map inputs of shape [batch, STEPS, WIDTH] to a tensor whose axis 0 is the batch."""

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import weight

STEPS, WIDTH = 4, 3


def time_major(x):
    return tf.transpose(x, [1, 0, 2])


def centred(h):
    """Mixes the examples."""
    return h - 0.5 * tf.reduce_mean(h, 0)


def lengths(x):
    return STEPS - tf.range(tf.shape(x)[0]) % STEPS


def batch_norm_and_dropout(x):
    h = tf.nn.dropout(tf.tensordot(x, weight("w", WIDTH, 8), 1), rate=0.2)
    mean, variance = tf.nn.moments(h, [0, 1])
    return tf.nn.batch_normalization(h, mean, variance, weight("beta", 8), weight("gamma", 8), 1e-3)


def conds(x):
    w, v = weight("w", WIDTH), weight("v", WIDTH, use_resource=True)
    yes, no = tf.reduce_sum(x * x) > 0, tf.constant(False)
    h = tf.cond(yes, lambda: tf.cond(no, lambda: x * v, lambda: tf.sin(x * w)), lambda: x + w)
    return tf.cond(~yes, lambda: h, lambda: tf.nn.dropout(h * v, rate=0.1))


def array_without_a_loop(x):
    steps = tf.TensorArray(tf.float32, STEPS).unstack(time_major(x * weight("w", WIDTH)))
    return steps.read(0) * steps.read(2)


def dynamic_rnn(x):
    rnn = tf.nn.rnn_cell
    cell = rnn.DropoutWrapper(rnn.LSTMCell(4), output_keep_prob=0.8)
    return centred(tf.nn.dynamic_rnn(cell, x * weight("w", WIDTH), lengths(x), dtype=tf.float32)[0])


def raw_rnn(x):
    cell, batch = tf.nn.rnn_cell.BasicRNNCell(WIDTH), tf.shape(x)[0]
    inputs = tf.TensorArray(tf.float32, STEPS + 1).unstack(time_major(tf.concat([x, x[:, :1]], 1)))

    def loop_fn(time, output, state, _):
        state = cell.zero_state(batch, tf.float32) if output is None else state
        return time >= lengths(x), inputs.read(time), state, output, None

    return time_major(tf.nn.raw_rnn(cell, loop_fn)[0].stack())


def keras_lstm(x):
    layer = tf.keras.layers.LSTM(3, recurrent_dropout=0.2, return_sequences=True)
    return centred(layer(x, training=True))


def keras_gru(x):
    return tf.keras.layers.GRU(2, go_backwards=True, return_sequences=True)(x)


def fused_cell(x):
    cell = tensorflow.contrib.rnn.LSTMBlockFusedCell(3)
    return time_major(cell(time_major(x), dtype=tf.float32)[0])


def graph_network_on_an_lstm(x):
    layer = tso.lstm_layer(4, recurrent_dropout=0.2, return_sequences=True)
    nodes = tf.reshape(layer(x, training=True), [-1, 4])
    count, w = tf.shape(nodes)[0], weight("w", 4, 4)
    senders = tf.random_uniform([20], 0, count, tf.int32)
    receivers = tf.random_uniform([20], 0, count, tf.int32)
    for _ in range(2):
        nodes += tf.unsorted_segment_sum(tf.tanh(tf.gather(nodes, senders) @ w), receivers, count)
    return tf.reshape(nodes, [-1, STEPS, 4])


def map_in_scan(x):
    w = weight("w", WIDTH)

    def step(h, now):
        return centred(tf.map_fn(lambda row: tf.tanh(row * w + tf.random_normal([])), h + now))

    return tf.scan(step, time_major(x))[-1]


def three_loops_of_varying_length(x):
    w = weight("w", WIDTH)

    def repeat(count, step, h):
        return tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, step(i, h)), (0, h))[1]

    def inner(j, h):
        return tf.sin(repeat(j, lambda _, h: h + tf.tanh(h * w), h) + w)

    return repeat(4, lambda i, h: repeat(i, inner, h), x)


def loops_and_conds_in_a_loop(x):
    w = weight("w", WIDTH)

    def step(i, h):
        def mapped():
            return tf.map_fn(lambda row: tf.sin(row * w) + row, h)

        return i + 1, tf.cond(tf.equal(i % 2, 0), mapped, lambda: tf.nn.dropout(h * h, rate=0.1))

    return tf.while_loop(lambda i, _: i < 5, step, (0, x), swap_memory=True)[1]


def loops_in_both_branches(x):
    w = weight("w", WIDTH)

    def branch(activation):
        return lambda: tf.scan(lambda h, now: activation(h * w + now), time_major(x))[-1]

    taken = tf.cond(tf.reduce_sum(x * x) > 0, branch(tf.sin), branch(tf.cos))
    return taken * tf.cond(tf.constant(False), branch(tf.exp), branch(tf.tanh))


def growing_state_and_random_length(x):
    w = weight("w", WIDTH)

    def step(i, history, outputs):
        history = tf.concat([history, tf.tanh(tf.reduce_sum(history, 1, keepdims=True) * w)], 1)
        return i + 1, history, outputs.write(i, history[0] * history[-1])

    _, history, outputs = tf.while_loop(
        lambda i, *_: (i < 2) | (tf.random_uniform([]) < 0.6),
        step,
        (0, x, tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False)),
        (tf.TensorShape([]), tf.TensorShape([None, None, WIDTH]), tf.TensorShape(None)),
    )
    return history[:, -1] + tf.reduce_mean(outputs.concat())


def embedding_in_a_loop(x):
    table = weight("table", 6, WIDTH)

    def step(h, now):
        return tf.tanh(h + now + tf.nn.embedding_lookup(table, tf.argmax(h, 1)))

    return tf.scan(step, time_major(x))[-1]


def python_and_custom_gradients(x):
    w = weight("w", WIDTH)

    @tf.custom_gradient
    def noisy(h):
        noise = tf.numpy_function(lambda: np.float32(np.random.uniform(1, 2)), [], tf.float32)

        def gradient(g):
            product = tf.numpy_function(lambda a, b: a * b, [g, noise], tf.float32)
            return tf.reshape(product, tf.shape(h))

        return h * tf.reshape(noise, []), gradient

    with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
        h = tf.round(8 * x * w) / 8
    return tf.scan(lambda h, now: tf.tanh(noisy(h * w) + now), time_major(noisy(h)))[-1]


def recomputed_loop(x):
    def recurrence(steps):
        def step(time, h):
            return time + 1, tf.tanh(h * steps[time] + 1)

        return tf.while_loop(lambda time, _: time < STEPS, step, (0, steps[0]))[1]

    @tf.custom_gradient
    def forgetful(steps):
        def gradient(g):
            again = tf.identity(steps)
            return tf.gradients(recurrence(again), again, g)[0]

        return recurrence(steps), gradient

    return forgetful(time_major(x * weight("w", WIDTH)))


def complex_intermediates(x):
    w = tf.complex(weight("real", WIDTH, WIDTH), weight("imaginary", WIDTH, WIDTH))
    steps = tf.complex(time_major(x), time_major(tf.sin(x)))
    return tf.abs(tf.scan(lambda h, now: tf.matmul(h, w, adjoint_b=True) + now, steps)[-1])


def nested_functions(x):
    w = weight("w", WIDTH, use_resource=True)
    inner = tf.function(lambda h: tf.nn.dropout(tf.sin(h * w), rate=0.1), autograph=False)

    @tf.function(autograph=False)
    def outer(x):
        return tf.scan(lambda h, now: inner(h) + now, time_major(inner(x)))[-1]

    return outer(x)
