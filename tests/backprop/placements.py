"""Models that span two devices. Each returns a loss and the tensors to differentiate it by."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.support import weight

FIRST, SECOND = "/device:CPU:0", "/device:CPU:1"


def data(*shape):
    """Values that Grappler cannot fold away."""
    values = np.random.RandomState(0).uniform(-1, 1, shape).astype("float32")
    return tf.placeholder_with_default(values, shape)


def map_fn_inside_scan():
    with tf.device(SECOND):
        x = weight("x", 3, 2)
        states = tf.scan(lambda h, _: h + tf.reduce_sum(tf.map_fn(lambda m: m * h, x), 0), x)
        return tf.reduce_sum(states), [x]


def loop_body_on_two_devices():
    w = weight("w", 8, 8)

    def step(h, x):
        with tf.device(FIRST):
            h = tf.tanh(h + x)
        with tf.device(SECOND):
            return tf.matmul(h, w)

    return tf.reduce_sum(tf.scan(step, data(5, 2, 8))), [w]


def rnn_on_the_second_device():
    with tf.device(SECOND):
        outputs, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(4), data(2, 5, 3), dtype=tf.float32)
        return tf.reduce_sum(tf.square(outputs)), tf.trainable_variables()


def device_wrapper_stack():
    cells = tf.nn.rnn_cell
    stack = [cells.DeviceWrapper(cells.LSTMCell(4), device) for device in (FIRST, SECOND, FIRST)]
    outputs, _ = tf.nn.dynamic_rnn(
        cells.MultiRNNCell(stack), data(2, 5, 3), sequence_length=[5, 3], dtype=tf.float32
    )
    return tf.reduce_sum(tf.square(outputs)), tf.trainable_variables()


def two_layer_device_wrapper_stack():
    cells = tf.nn.rnn_cell
    stack = [cells.DeviceWrapper(cells.GRUCell(4), device) for device in (FIRST, SECOND)]
    outputs, _ = tf.nn.dynamic_rnn(cells.MultiRNNCell(stack), data(2, 5, 3), dtype=tf.float32)
    return tf.reduce_sum(tf.square(outputs)), tf.trainable_variables()


def _lookup_in_a_loop(lookup):
    with tf.device(FIRST):
        table = weight("table", 7, 4)
    with tf.device(SECOND):
        w = weight("w", 4, 4)
        ids = tf.constant([[1, 2], [2, 6], [0, 1]])
        states = tf.scan(lambda h, i: tf.tanh(h @ w + lookup(table, i)), ids, data(2, 4))
        return tf.reduce_sum(states), [table, w]


def embedding_lookup_in_a_loop():
    return _lookup_in_a_loop(tf.nn.embedding_lookup)


def gather_away_from_its_table():
    return _lookup_in_a_loop(lambda table, ids: tf.gather(table, ids))


def py_func_gradient(device=SECOND):
    @tf.custom_gradient
    def sine(x):
        def backward(dy):
            return tf.reshape(tf.numpy_function(lambda v: np.cos(v), [x], tf.float32), x.shape) * dy

        return tf.sin(x), backward

    with tf.device(device):
        w = weight("w", 3, 3)
        return tf.reduce_sum(sine(data(2, 3) @ w)), [w]


def attention_decoder():
    with tf.device(FIRST):
        encoder = weight("encoder", 3, 4)
        memory = tf.tanh(tf.tensordot(data(6, 2, 3), encoder, 1))
    with tf.device(SECOND):
        query, update = weight("query", 4, 4), weight("update", 8, 4)

        def step(h, x):
            scores = tf.map_fn(lambda m: tf.reduce_sum(m * (h @ query), 1), memory)
            context = tf.reduce_sum(tf.nn.softmax(scores, 0)[..., None] * memory, 0)
            return tf.tanh(tf.concat([context, x], 1) @ update + h)

        return tf.reduce_sum(tf.scan(step, data(5, 2, 4))), [encoder, query, update]


def cond_in_a_loop_on_two_devices():
    with tf.device(SECOND):
        w = weight("w", 3, 3)

    def on(device, function, h):
        with tf.device(device):
            return function(h @ w)

    def step(i, h):
        even = tf.equal(i % 2, 0)
        return i + 1, tf.cond(even, lambda: on(FIRST, tf.sin, h), lambda: on(SECOND, tf.tanh, h))

    return tf.reduce_sum(tf.while_loop(lambda i, _: i < 4, step, [0, data(2, 3)])[1]), [w]
