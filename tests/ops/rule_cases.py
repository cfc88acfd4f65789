"""Small models that take one pass by way of a form or a layout that no record's example has."""

import numpy as np
import tensorflow.compat.v1 as tf

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def cases(**named):
    CASES.update(named)


def batch_size(tensor):
    return tf.shape(tensor)[0]


def through(change, *shape):
    """A dense layer whose kernel, of shape [4, 6], is `change` of a variable of `shape`."""
    return lambda d: tf.tensordot(d.floats(2, 4), change(d.weight(*shape)), 1)


def broadcast(op, *shape):
    def build(d):
        x, w = d.floats(2, 4), d.weight(*shape)
        return op(x, w) * op(w, x)

    return build


def convolution(op, image, window, **options):
    return lambda d: op(d.floats(*image), d.weight(*window), **options)


cases(
    wide_dense=lambda d: d.floats(40) @ d.weight(40, 30),
    wide_sequence=lambda d: tf.tensordot(d.floats(3, 40), d.weight(40, 30), 1),
    unknown_length=lambda d: tf.tensordot(d.floats(3, 40, unknown=[1]), d.weight(40, 30), 1),
    unknown_long_length=lambda d: tf.tensordot(d.floats(9, 8, unknown=[1]), d.weight(8, 9), 1),
    transposed_kernel=lambda d: tf.matmul(d.floats(4), d.weight(5, 4), transpose_b=True),
    batched_matmul=lambda d: tf.matmul(d.floats(2, 4), d.weight(4, 5)),
    matrix_for_each_head=lambda d: tf.matmul(d.floats(3, 2, 4), d.weight(3, 4, 5)),
    tensordot=lambda d: tf.tensordot(d.floats(2, 3, 4), d.weight(4, 5, 2), [[1, 3], [2, 0]]),
    subtract=broadcast(tf.subtract, 2, 1),
    multiply=broadcast(tf.multiply, 1, 2, 4),
    scalar=broadcast(tf.multiply),
    bias_channels_first=lambda d: tf.nn.bias_add(d.floats(3, 2, 2), d.weight(3), "NCHW"),
    embedding=lambda d: tf.nn.embedding_lookup(d.weight(3, 4), d.ids(3, 5)),
    embedding_of_scalars=lambda d: tf.gather(d.weight(3), d.ids(3)),
    gather_columns=lambda d: tf.transpose(
        tf.gather(d.weight(2, 3, 4), d.ids(3), axis=1), [1, 0, 2]
    ),
    conv1d=convolution(tf.nn.conv1d, (7, 2), (3, 2, 4), stride=2, padding="SAME"),
    conv2d=convolution(tf.nn.conv2d, (5, 6, 2), (3, 2, 2, 4), strides=[1, 2, 1, 1], padding="SAME"),
    conv2d_wide=convolution(tf.nn.conv2d, (3, 3, 9), (3, 3, 9, 8), strides=1, padding="VALID"),
    conv2d_wide_same=convolution(tf.nn.conv2d, (2, 2, 9), (3, 3, 9, 8), strides=1, padding="SAME"),
    conv2d_skipping=convolution(tf.nn.conv2d, (8, 8, 2), (1, 1, 2, 3), strides=4, padding="SAME"),
    atrous=convolution(tf.nn.atrous_conv2d, (6, 7, 2), (3, 3, 2, 3), rate=2, padding="SAME"),
    conv3d=convolution(
        tf.nn.conv3d, (3, 4, 4, 2), (2, 2, 3, 2, 3), strides=[1] * 5, padding="SAME"
    ),
    depthwise=convolution(
        tf.nn.depthwise_conv2d, (5, 5, 3), (3, 2, 3, 2), strides=[1, 2, 2, 1], padding="SAME"
    ),
    reshaped=through(lambda w: tf.reshape(w, [4, 6]), 2, 12),
    permuted=through(lambda w: tf.reshape(tf.transpose(w, [2, 0, 1]), [4, 6]), 2, 3, 4),
    sliced=through(lambda w: w[1:5, :6], 5, 8),
    one_of_a_stack=through(lambda w: w[-1], 2, 4, 6),
    strided=through(lambda w: w[::2], 8, 6),
    reversed_columns=through(lambda w: w[:, ::-1], 4, 6),
    split=through(lambda w: tf.add_n(tf.split(w, 2, axis=1)), 4, 12),
    unstacked=through(lambda w: tf.unstack(w, axis=1)[1], 4, 2, 6),
    concatenated=through(lambda w: tf.concat([w, 2 * w], 1), 4, 3),
    tiled=through(lambda w: tf.tile(w, [2, 3]), 2, 2),
    gathered=through(lambda w: tf.gather(w, [0, 2, 2, 1]), 3, 6),
    padded=through(lambda w: tf.pad(w, [[1, 0], [1, 1]]), 3, 4),
    reciprocal=through(lambda w: 1 / (2 + w) + 2**w - (1 - w) * tf.maximum(w * w, 0.1), 4, 6),
    scaled=through(lambda w: 3 * w / 2 - 1, 4, 6),
    normalised=through(lambda w: tf.nn.l2_normalize(w, 0), 4, 6),
    standardised=through(lambda w: w - tf.reduce_mean(w, 0) + tf.reduce_min(w, 0), 4, 6),
    largest_is_one=through(lambda w: w / tf.reduce_max(w, 1, keepdims=True), 4, 6),
    masked=through(lambda w: tf.where(w > 0, w, tf.sin(w)), 4, 6),
    softmax=through(tf.nn.softmax, 4, 6),
    low_rank=through(lambda w: tf.matmul(w[:4], w[4:], transpose_b=True), 10, 2),
    cast=lambda d: d.floats(4) @ tf.cast(tf.Variable(np.ones([4, 9], np.float32)), d.dtype),
)


@case
def separable(d):
    filters = d.weight(3, 3, 2, 2), d.weight(1, 1, 4, 3)
    return tf.nn.separable_conv2d(d.floats(5, 5, 2), *filters, [1] * 4, "VALID", rate=[2, 2])


@case
def transposed_convolution(d):
    x = d.floats(3, 3, 4)
    shape = [batch_size(x), 6, 6, 2]
    return tf.nn.conv2d_transpose(x, d.weight(3, 3, 2, 4), shape, [1, 2, 2, 1], "SAME")


@case
def images_of_unknown_size(d):
    x = d.floats(5, 4, 2, unknown=[1, 2])
    return tf.nn.conv2d(x, d.weight(3, 3, 2, 3), 1, "SAME")


@case
def convolution_over_frames(d):
    frames = tf.reshape(d.floats(2, 4, 4, 2), [-1, 4, 4, 2])
    return tf.reshape(tf.nn.conv2d(frames, d.weight(3, 3, 2, 3), 1, "VALID"), [-1, 2, 12])


@case
def layer_norm(d):
    x = d.floats(2, 4) * d.weight(4)
    mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
    return tf.nn.batch_normalization(x, mean, variance, d.weight(4), d.weight(4), 1e-3)


@case
def learned_state(d):
    x = d.floats(4)
    return x * tf.tile(d.weight(1, 4), [batch_size(x), 1])


@case
def kernel_tiled_for_a_batched_matmul(d):
    x = d.floats(2, 4)
    return tf.matmul(x, tf.tile(d.weight(4, 3)[None], [batch_size(x), 1, 1]))


@case
def position_table(d):
    x = d.floats(3, 4, unknown=[1])
    length = tf.shape(x)[1]
    looked_up = tf.gather(d.weight(6, 4), tf.range(length))
    return x * d.weight(6, 4)[:length] + tf.slice(d.weight(6, 4), [0, 0], [length, -1]) + looked_up


@case
def relative_positions(d):
    x = d.floats(3, 4, unknown=[1])
    return tf.matmul(x, d.weight(6, 4)[: tf.shape(x)[1]], transpose_b=True)


@case
def tied_embedding(d):
    table = d.weight(30, 20)
    return tf.tensordot(tf.tanh(tf.gather(table, d.ids(4, 5))), table, [[2], [1]])


@case
def tied_to_part_of_an_embedding(d):
    table = d.weight(30, 20)
    return tf.matmul(tf.tanh(tf.gather(table, d.ids(4))), table[1:], transpose_b=True)


@case
def embedding_with_a_zero_row(d):
    table = d.weight(5, 4)
    masked = tf.concat([tf.zeros([1, 4], d.dtype), table[1:]], 0) * d.weight(5, 1, trainable=False)
    return tf.gather(tf.concat([masked, table], 1), d.ids(5, 6))


@case
def weight_decay(d):
    table, kernel, bias = d.weight(9, 20), d.weight(20, 30), d.weight(30)
    losses = tf.reduce_sum(tf.tanh(tf.gather(table, d.ids(9)) @ kernel + bias), 1)
    decay = tf.add_n([tf.nn.l2_loss(w) for w in (table, kernel, bias)])
    return losses * (1 + 0.01 * tf.reduce_sum(tf.abs(kernel))) + 0.1 * decay


@case
def gates_from_one_kernel(d):
    x, kernel = d.floats(20), d.weight(20, 60)
    return (x @ kernel[:, :20]) * (x @ kernel[:, 20:40]) + tf.tanh(x) @ kernel[:, 40:]


@case
def overlapping_slices(d):
    x, kernel = d.floats(20), d.weight(20, 30)
    return (x @ kernel[:, :20]) * (x @ kernel[:, 10:])


@case
def used_both_ways(d):
    kernel = d.weight(20, 20)
    return tf.matmul(tf.tanh(d.floats(20) @ kernel), kernel, transpose_b=True)


@case
def time_major(d):
    x = tf.transpose(d.floats(2, 4), [1, 0, 2])
    return tf.transpose(tf.tensordot(x, d.weight(4, 5), 1) + d.weight(2, 1, 5), [1, 0, 2])


@case
def flattened_batch_major(d):
    x = d.floats(2, 4, unknown=[1])
    flat = tf.reshape(x, [-1, 4]) @ d.weight(4, 5) + d.weight(5)
    return tf.reshape(flat, [batch_size(x), tf.shape(x)[1], 5])


@case
def flattened_time_major(d):
    steps = tf.unstack(d.floats(2, 4) * d.weight(4), axis=1)
    flat = tf.concat(steps, 0) @ d.weight(4, 5) + d.weight(5)
    return tf.transpose(tf.reshape(flat, [2, -1, 5]), [1, 0, 2])


@case
def heads_folded_into_the_batch(d):
    x = tf.concat(tf.split(d.floats(3, 4) * d.weight(4), 2, axis=2), 0)
    scores = tf.nn.softmax(tf.matmul(x, x * d.weight(2), transpose_b=True))
    return tf.concat(tf.split(tf.matmul(scores, x), 2, axis=0), 2)


@case
def last_step_by_flat_index(d):
    x = d.floats(3, 4) * d.weight(4)
    return tf.gather(tf.reshape(x, [-1, 4]), tf.range(batch_size(x)) * 3 + (d.ids(4, low=1) - 1))


@case
def last_step_of_a_time_major_tensor(d):
    x = tf.transpose(d.floats(3, 4) * d.weight(4), [1, 0, 2])
    return tf.gather_nd(x, tf.stack([d.ids(3), tf.range(tf.shape(x)[1])], 1))


@case
def chosen_actions(d):
    d.static = True
    flat = tf.reshape(d.floats(4) @ d.weight(4, 5), [-1])
    by_numpy = tf.gather(flat, np.arange(d.batch, dtype=np.int32) * 5 + d.ids(5))
    return by_numpy * tf.gather(flat, tf.range(0, d.batch * 5, 5) + d.ids(5))


@case
def batch_cut_from_a_data_set(d):
    start = d.fed(np.int32(2), [])
    return tf.constant(d.random.randn(9, 4))[start : start + d.batch] @ d.weight(4, 3)


@case
def labels_of_unknown_rank(d):
    labels = d.fed(np.arange(d.batch), None)
    logits = d.floats(4) @ d.weight(4, 5)
    return tf.losses.sparse_softmax_cross_entropy(labels, logits, reduction="none")


@case
def cross_entropies(d):
    logits, labels = d.floats(4) @ d.weight(4, 5), d.ids(5)
    dense = tf.one_hot(labels, 5, dtype=d.dtype)
    return (
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        + tf.nn.softmax_cross_entropy_with_logits_v2(labels=dense, logits=logits)
        + tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels=dense, logits=logits), 1)
    )


@case
def unknown_ranks(d):
    x = d.fed(d.random.randn(d.batch, 4), None)
    labels, rate = d.fed(d.random.randn(d.batch), None), d.fed(0.3, None)
    hidden = tf.nn.dropout(tf.matmul(x, d.weight(4, 5)) + d.weight(5), rate=rate)
    return tf.square(tf.reduce_sum(hidden, 1) - labels)
