"""Random scalar losses are refused, or give what the same code gives for a batch of one."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, assert_close, unoptimised

# The other sizes are often the batch's, or a multiple of it.
SIZES = [2, 3, 4, 6]


def random_loss(seed, data):
    random = np.random.RandomState(seed)

    def one_of(*ways):
        return ways[random.randint(len(ways))]()

    steps, width = random.choice(SIZES, 2)
    x, mask = data.floats(steps, width), tf.sigmoid(data.floats(steps))
    kernel = tf.constant(random.randn(width, random.choice(SIZES)), tf.float32)
    hidden = tf.tensordot(x, kernel, 1)

    def rows():
        return one_of(
            lambda: hidden,
            lambda: tf.reduce_sum(hidden**2, 2) * mask,
            lambda: tf.reshape(tf.transpose(hidden, [1, 0, 2]), [-1]),
            lambda: tf.concat([hidden, tf.cos(hidden)], 0),
            lambda: tf.reduce_max(hidden, 0),
            lambda: tf.gradients(one_of(mean_of_sines, sines_over_a_number), x)[0],
        )

    def mean_of_sines():
        return tf.reduce_mean(tf.sin(hidden), one_of(lambda: None, lambda: 0, lambda: 1))

    def sines_over_a_number():
        return tf.reduce_sum(tf.sin(hidden) / float(random.choice([1, *SIZES])))

    def count():
        of = one_of(lambda: x, lambda: mask, lambda: hidden, lambda: kernel, lambda: x[:, :1])
        size = one_of(
            lambda: tf.size(of),
            lambda: tf.shape(of)[random.randint(2)],
            lambda: tf.shape(of, name="sizes")[0],
            lambda: tf.reduce_sum(tf.ones_like(of)),
            lambda: tf.reduce_sum(mask),
            lambda: int(random.choice(SIZES)),
        )
        return tf.cast(size, tf.float32)

    def term():
        return one_of(
            lambda: tf.reduce_mean(tf.sin(rows())),
            lambda: tf.reduce_sum(rows() ** 2) / count(),
            lambda: tf.reduce_sum(rows() / count()),
            lambda: tf.reduce_mean(tf.tanh(hidden * count())),
            lambda: tf.losses.compute_weighted_loss(rows() ** 2),
            lambda: tf.losses.mean_squared_error(tf.zeros_like(kernel), kernel),
            lambda: tf.nn.l2_loss(kernel) / count(),
        )

    return tf.reduce_mean(hidden) + term() + tf.sin(term())


def is_taken_apart(seed):
    data, one = Data(2 + seed % 3, seed % 4 > 0, tf.float32), Data(1, True, tf.float32)
    try:
        losses = tso.per_example_losses(random_loss(seed, data))
    except tso.Error:
        return False
    alone = random_loss(seed, one)
    with tf.Session(config=unoptimised()) as opened:
        pairs = list(zip(one.feed, data.feed.values()))
        feeds = [{x: value[i : i + 1] for x, value in pairs} for i in range(data.batch)]
        expected = [opened.run(alone, feed) for feed in feeds]
        assert_close(opened.run(losses, data.feed), expected, 1e-3, f"seed {seed}")
    return True


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param([*range(12, 50), 69, 143, 183], marks=pytest.mark.slow)]
)
def test_a_random_loss_is_right_or_refused(seeds):
    taken = 0
    for seed in seeds:
        with tf.Graph().as_default():
            taken += is_taken_apart(seed)
    assert taken >= len(seeds) / 2
