"""Models whose stock backward loops hold a wide sum. Each returns a loss and its variables."""

import tensorflow.compat.v1 as tf

from tests.backprop.placements import data
from tests.support import weight


def fan_out(h):
    """Slice `h` four times, so that its gradient is a sum of four terms of a static shape."""
    return tf.tanh(tf.concat([h[:, start::4] for start in range(4)], 1))


def repeat(step, h, times=4):
    return tf.while_loop(lambda i, _: i < times, lambda i, h: (i + 1, step(h)), [0, h])[1]


def simple_loop():
    w = weight("w", 8, 8)
    return tf.reduce_sum(repeat(lambda h: fan_out(h @ w + 1), data(4, 8))), [w]


def nested_loops():
    w = weight("w", 8, 8)

    def outer(h):
        return fan_out(repeat(lambda g: fan_out(g @ w + 1), h, times=2) + 1)

    return tf.reduce_sum(repeat(outer, data(4, 8), times=3)), [w]


def cond_in_a_loop():
    w = weight("w", 8, 8)

    def step(h):
        return tf.cond(h[0, 0] > 0, lambda: fan_out(h @ w + 1), lambda: fan_out(h @ w - 1))

    return tf.reduce_sum(repeat(step, data(4, 8))), [w]


def loop_in_a_cond():
    w = weight("w", 8, 8)
    x = data(4, 8)
    h = tf.cond(x[0, 0] > -9, lambda: repeat(lambda h: fan_out(h @ w + 1), x), lambda: x @ w)
    return tf.reduce_sum(h), [w]


def function_in_a_loop():
    w = weight("w", 8, 8)
    step = tf.function(lambda h, w: fan_out(h @ w + 1), autograph=False)
    return tf.reduce_sum(repeat(lambda h: step(h, tf.identity(w)), data(4, 8))), [w]


def _keras(layer):
    outputs = layer(data(3, 5, 4), training=True)
    return tf.reduce_mean(tf.square(outputs)), layer.trainable_weights


def keras_lstm():
    return _keras(tf.keras.layers.LSTM(6, recurrent_dropout=0.3, return_sequences=True))


def keras_gru():
    return _keras(tf.keras.layers.GRU(6, recurrent_dropout=0.3, return_sequences=True))


def feedback_decoder(cell, first_input, state, steps, project):
    """Run `raw_rnn`, feeding each step's projected output back as the next input."""

    def loop_fn(time, output, new_state, _):
        finished = tf.fill([first_input.shape[0]], time >= steps)
        if output is None:
            return finished, first_input, state, None, None
        return finished, project(output), new_state, output, None

    return tf.nn.raw_rnn(cell, loop_fn)[0].stack()


def raw_rnn():
    w = weight("w", 6, 4)
    cell = tf.nn.rnn_cell.LSTMCell(6, use_peepholes=True)
    state = cell.zero_state(3, tf.float32)
    outputs = feedback_decoder(cell, data(3, 4), state, 4, lambda h: fan_out(h @ w + 1))
    return tf.reduce_sum(tf.square(outputs)), tf.trainable_variables()


def trajectory_predictor(gradients):
    """A ConvLSTM encoder and a feedback decoder, trained on inputs that `gradients` perturbs."""
    encoder = tf.keras.layers.ConvLSTM2D(2, 3, padding="same")
    decoder = tf.nn.rnn_cell.GRUCell(8)
    w = weight("w", 8, 4)

    def loss_of(frames):
        state = tf.reshape(encoder(frames), [3, 8])
        path = feedback_decoder(decoder, data(3, 4), state, 3, lambda h: fan_out(h @ w))
        return tf.reduce_mean(tf.square(path - 1))

    frames = data(3, 3, 2, 2, 1)
    (direction,) = gradients(loss_of(frames), [frames])
    loss = loss_of(frames + tf.stop_gradient(0.1 * tf.nn.l2_normalize(direction)))
    return [direction] + gradients(loss, tf.trainable_variables())
