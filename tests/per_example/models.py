"""Whole models that must take one pass. Each returns its per-example losses."""

import importlib

import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import per_example

rnn = tf.nn.rnn_cell
FEED_FORWARD, LOOPS, CONTRIB = {}, {}, {}


def listed(table):
    def add(function):
        table[function.__name__] = function
        return function

    return add


def cross_entropy(logits, labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


def dense(d, x, units):
    return tf.tensordot(x, d.weight(int(x.shape[-1]), units), 1) + d.weight(units)


def layer_norm(d, x):
    mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
    width = int(x.shape[-1])
    return (x - mean) * tf.rsqrt(variance + 1e-6) * d.weight(width) + d.weight(width)


def dropout(x, training):
    return tf.cond(training, lambda: tf.nn.dropout(x, rate=0.3), lambda: x)


def sequences(d, steps=4, width=3):
    return d.floats(steps, width, unknown=[1]) * d.weight(width), d.ids(steps + 1, low=1)


@listed(FEED_FORWARD)
def bert(d, width=8, heads=2, vocabulary=11):
    ids, present = d.ids(vocabulary, 5, unknown=[1]), d.ids(2, 5, unknown=[1])
    batch, length = tf.unstack(tf.shape(ids))
    table, training = d.weight(vocabulary, width), d.fed(True, [])
    words = tf.reshape(tf.gather(table, tf.reshape(ids, [-1])), [batch, length, width])
    types = tf.one_hot(tf.reshape(present, [-1]), 2, dtype=d.dtype) @ d.weight(2, width)
    positions = tf.slice(d.weight(9, width), [0, 0], [length, -1])
    x = (
        words
        + tf.reshape(types, [batch, length, width])
        + tf.reshape(positions, [1, length, width])
    )
    x = tf.reshape(dropout(layer_norm(d, x), training), [-1, width])

    def split_heads(flat):
        return tf.transpose(tf.reshape(flat, [batch, length, heads, width // heads]), [0, 2, 1, 3])

    queries, keys, values = (split_heads(x @ d.weight(width, width)) for _ in range(3))
    penalty = (1 - tf.cast(present, d.dtype))[:, None, None, :] * -1e4
    attention = tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) + penalty)
    read = tf.transpose(tf.nn.dropout(attention, rate=0.1) @ values, [0, 2, 1, 3])
    x = layer_norm(d, x + dense(d, tf.reshape(read, [batch * length, width]), width))
    hidden = dense(d, x, 2 * width)
    x = layer_norm(d, x + dense(d, hidden * (1 + tf.erf(hidden)), width))

    masked = tf.reshape(d.ids(5, 2) + tf.reshape(tf.range(batch) * length, [-1, 1]), [-1])
    logits = tf.matmul(tf.gather(x, masked), table, transpose_b=True) + d.weight(vocabulary)
    word_losses = cross_entropy(logits, tf.reshape(d.ids(vocabulary, 2), [-1]))
    first = tf.squeeze(tf.reshape(x, [batch, length, width])[:, :1], 1)
    return tf.reduce_sum(tf.reshape(word_losses, [batch, 2]), 1) + cross_entropy(
        dense(d, tf.tanh(first), 2), d.ids(2)
    )


@listed(FEED_FORWARD)
def microbatches(d):
    d.batch *= 2
    losses = cross_entropy(dense(d, tf.tanh(dense(d, d.floats(4), 6)), 3), d.ids(3))
    d.batch //= 2
    return tf.reshape(losses, [d.batch, -1])


@listed(FEED_FORWARD)
def one_kernel_used_100_times(d):
    x, kernel = d.floats(3), d.weight(3, 3)
    rotation = tf.convert_to_tensor(kernel) * 0.01 + tf.eye(3, dtype=d.dtype)
    for _ in range(100):
        x = x @ rotation
    return per_example(x @ kernel)


@listed(FEED_FORWARD)
def fed_weight_decay(d):
    hidden = dense(d, d.floats(4), 3)
    decay = d.fed(0.1, None) * tf.add_n([tf.nn.l2_loss(w) for w in tf.trainable_variables()])
    return tf.reduce_sum(per_example(hidden), 1) + decay


@listed(FEED_FORWARD)
def language_model(d):
    table, training = d.weight(11, 6), d.fed(True, [])
    layer = tso.lstm_layer(
        6, dropout=0.2, recurrent_dropout=0.3, return_sequences=True, dtype=d.dtype
    )
    hidden = layer(tf.gather(table, d.ids(11, 4)), training=training)
    return cross_entropy(tf.tensordot(dropout(hidden, training), table, [[2], [1]]), d.ids(11, 4))


def _branches(taken):
    def build(d):
        x, small, wide, table = d.floats(20), d.weight(20), d.weight(20, 20), d.weight(5, 20)
        flag, ids = d.fed(taken, []), d.ids(5)
        either = tf.cond(flag, lambda: tf.exp(small), lambda: 2 * small)

        def nested():
            return tf.cond(flag, lambda: x @ wide[:, ::-1], lambda: x * small)

        x = tf.cond(
            flag, lambda: tf.tanh(x @ wide) + tf.gather(table, ids) + nested(), lambda: x + small
        )
        return per_example(tf.cond(~flag, lambda: x @ wide, lambda: x) * either)

    return build


LOOPS.update(weights_in_a_branch=_branches(True), weights_in_the_other_branch=_branches(False))


@listed(LOOPS)
def reported_language_model(d):
    words = dropout(tf.gather(d.weight(11, 5), d.ids(11, 4)), d.fed(True, []))
    hidden, _ = tf.nn.dynamic_rnn(rnn.LSTMCell(6), words, dtype=d.dtype)
    return cross_entropy(dense(d, hidden, 11), d.ids(11, 4))


@listed(LOOPS)
def wrapped_stack_with_lengths(d):
    x, lengths = sequences(d)
    lstm = rnn.LSTMCell(5, use_peepholes=True, num_proj=3, cell_clip=2.0)
    cells = [rnn.DropoutWrapper(lstm, 0.8, 0.8), rnn.ResidualWrapper(rnn.GRUCell(3))]
    return tf.nn.dynamic_rnn(rnn.MultiRNNCell(cells), x, lengths, dtype=d.dtype)[0]


@listed(LOOPS)
def bidirectional_from_a_learned_state(d):
    x, lengths = sequences(d)
    state = tf.tile(d.weight(1, 4), [tf.shape(x)[0], 1])
    outputs, states = tf.nn.bidirectional_dynamic_rnn(
        rnn.BasicRNNCell(4), rnn.BasicRNNCell(4), x, lengths, state, state
    )
    return per_example(tf.reduce_sum(tf.concat(outputs, 2), 1) * tf.concat(states, 1))


@listed(LOOPS)
def static_rnn_with_lengths(d):
    steps = tf.unstack(d.floats(3, 3), axis=1)
    outputs, _ = tf.nn.static_rnn(
        rnn.BasicRNNCell(9), steps, dtype=d.dtype, sequence_length=d.ids(3)
    )
    return per_example(tf.stack(outputs, 1))


@listed(LOOPS)
def raw_rnn_that_feeds_back(d):
    x, lengths = sequences(d)
    cell, feedback = rnn.GRUCell(4), d.weight(4, 3)
    inputs = tf.TensorArray(d.dtype, tf.shape(x)[1]).unstack(tf.transpose(x, [1, 0, 2]))

    def advance(time, output, state, _):
        done = time >= lengths
        zeros = tf.zeros([tf.shape(x)[0], 3], d.dtype)
        read = tf.cond(tf.reduce_all(done), lambda: zeros, lambda: inputs.read(time))
        if output is None:
            return done, read, cell.zero_state(tf.shape(x)[0], d.dtype), None, None
        return done, read + output @ feedback, state, output, None

    return per_example(tf.transpose(tf.nn.raw_rnn(cell, advance)[0].stack(), [1, 0, 2]))


def _keras(kind, **options):
    def build(d):
        words = tf.keras.layers.Embedding(7, 3, mask_zero=True, dtype=d.dtype)(d.ids(7, 4))
        layer = getattr(tf.keras.layers, kind)(12, return_sequences=True, dtype=d.dtype, **options)
        return per_example(layer(words, training=True))

    return build


LOOPS.update(keras_lstm=_keras("LSTM", recurrent_dropout=0.2), keras_gru=_keras("GRU"))


@listed(LOOPS)
def map_fn_inside_scan(d):
    memory = tf.transpose(d.floats(3, 4) * d.weight(4), [1, 0, 2])
    keys, queries, score = d.weight(4, 12), d.weight(4, 12), d.weight(12)

    def step(state, x):
        scores = tf.map_fn(
            lambda m: tf.reduce_sum(tf.tanh(m @ keys + state @ queries) * score, 1), memory
        )
        return x + tf.reduce_sum(tf.nn.softmax(scores, 0)[:, :, None] * memory, 0)

    steps = tf.transpose(d.floats(2, 4), [1, 0, 2])
    return per_example(tf.transpose(tf.scan(step, steps, tf.zeros_like(steps[0])), [1, 0, 2]))


@listed(LOOPS)
def weights_changed_inside_a_loop(d):
    x, ids = d.floats(12), d.ids(5)
    kernel, table, positions = d.weight(12, 12), d.weight(5, 12), d.weight(4, 12)

    kernel, table = tf.convert_to_tensor(kernel), tf.convert_to_tensor(table)
    read = d.weight(12, 12, use_resource=True)

    def step(time, h):
        mixed = h @ tf.nn.l2_normalize(read, 0) + h @ tf.nn.softmax(read) + positions[time]
        odd = tf.cond(time % 2 > 0, lambda: h @ kernel + tf.gather(table, ids), lambda: h)
        return time + 1, tf.tanh(mixed + odd + tf.gather(positions, time))

    return tf.while_loop(lambda time, _: time < 3, step, (0, x))[1]


@listed(LOOPS)
def loops_that_do_not_run(d):
    x, kernel, bias, steps = d.floats(12), d.weight(12, 12), d.weight(12), d.fed(0, [])

    def loop(limit):
        step = lambda time, h: (time + 1, tf.tanh(h @ kernel + bias))  # noqa: E731
        return tf.while_loop(lambda time, _: time < tf.cast(limit, tf.int32), step, (0, x * bias))[
            1
        ]

    return loop(steps) + tf.cond(steps > 0, lambda: loop(2), lambda: loop(1))


def _attention_decoder(mechanism, **options):
    def build(d):
        d.dtype, seq2seq = tf.float32, importlib.import_module("tensorflow.contrib.seq2seq")
        x, lengths = sequences(d)
        memory, state = tf.nn.dynamic_rnn(rnn.GRUCell(4), x, lengths, dtype=d.dtype)
        attention = getattr(seq2seq, mechanism)(4, memory, lengths, **options)
        cell = seq2seq.AttentionWrapper(rnn.GRUCell(4), attention, attention_layer_size=4)
        initial = cell.zero_state(tf.shape(x)[0], d.dtype).clone(cell_state=state)
        targets, target_lengths = d.ids(7, 3), d.ids(4, low=1)
        helper = seq2seq.TrainingHelper(tf.gather(d.weight(7, 3), targets), target_lengths)
        decoder = seq2seq.BasicDecoder(cell, helper, initial, tf.layers.Dense(7))
        logits = seq2seq.dynamic_decode(decoder, impute_finished=True)[0].rnn_output
        return seq2seq.sequence_loss(
            logits,
            targets[:, : tf.reduce_max(target_lengths)],
            tf.sequence_mask(target_lengths, dtype=d.dtype),
            average_across_batch=False,
        )

    return build


CONTRIB.update(
    bahdanau=_attention_decoder("BahdanauAttention", normalize=True),
    luong=_attention_decoder("LuongAttention", scale=True),
)


@listed(CONTRIB)
def conv_lstm(d):
    cells = importlib.import_module("tensorflow.contrib.rnn")
    cell = cells.ConvLSTMCell(2, [3, 3, 2], 2, [2, 2])
    wide = cells.ConvLSTMCell(2, [3, 3, 2], 6, [3, 3], name="wide")
    stack = rnn.MultiRNNCell([cell, wide])
    return tf.nn.dynamic_rnn(stack, d.floats(3, 3, 3, 2), dtype=d.dtype)[0]
