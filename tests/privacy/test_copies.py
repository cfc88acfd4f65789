"""A fixed batch whose loss cannot be split, against the same code built for one example."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import quick_only
from tests.privacy.oracle import assert_close
from tests.privacy.test_trainer import trainer
from tests.support import session

pytestmark = pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
ROWS = 4
_RANDOM = np.random.RandomState(0)
STEPS = _RANDOM.normal(size=[5, 3, 8]).astype("float32")
KERNEL = _RANDOM.normal(size=[8, 8]).astype("float32") / 3


def opaque(x):
    return tf.ensure_shape(tf.numpy_function(np.copy, [x], tf.float32), x.shape)


def hidden(x, w):
    return tf.tanh(tf.tensordot(opaque(x), w, 1))


def looped(reduce):
    def loss(x, w, rows):
        def step(time, total):
            return time + 1, total + reduce(tf.sin(opaque(x)[:, time] @ w))

        return tf.while_loop(lambda time, _: time < 3, step, [0, 0.0])[1]

    return loss


def masked(x, w, rows):
    mask = tf.cast(opaque(x) > 0, tf.float32)
    return tf.reduce_sum(hidden(x, w) * mask) / (tf.reduce_sum(mask) + 1.0)


def one_by_one(x, w):
    return tf.add_n([tf.reduce_sum(tf.sin(each @ w)) for each in tf.unstack(x)])


def of_hidden(reduce):
    return lambda x, w, rows: reduce(hidden(x, w))


LOSSES = {
    "a sum": of_hidden(tf.reduce_sum),
    "a sum and a penalty": lambda x, w, _: tf.reduce_sum(hidden(x, w)) + tf.nn.l2_loss(w),
    "a mean": of_hidden(tf.reduce_mean),
    "a mean of sums": of_hidden(lambda h: tf.reduce_mean(tf.reduce_sum(h, [1, 2]))),
    "a sum of means": of_hidden(lambda h: tf.reduce_sum(tf.reduce_mean(h, [1, 2]))),
    "the batch's mean first": of_hidden(lambda h: tf.reduce_sum(tf.reduce_mean(h, 0))),
    "the batch's sum first": of_hidden(lambda h: tf.reduce_mean(tf.reduce_sum(h, 0))),
    "a sum and a mean": of_hidden(lambda h: tf.nn.l2_loss(h) + tf.reduce_mean(h)),
    "a norm": of_hidden(lambda h: tf.norm(h)),
    "tokens": of_hidden(lambda h: tf.reduce_sum(tf.reduce_mean(tf.reshape(h, [-1, 8]), 1))),
    "a vector of tokens": of_hidden(lambda h: tf.reduce_sum(tf.reshape(h, [-1, 8]), 1)),
    "a product": of_hidden(lambda h: (tf.transpose(h[:, 0, :1]) @ h[:, 1, :1])[0, 0]),
    "tf.losses": of_hidden(lambda h: tf.losses.mean_squared_error(h[:, 0], h[:, 1])),
    "Keras' mean": of_hidden(lambda h: tf.keras.losses.MeanSquaredError()(h, -h)),
    "a sum over its size": of_hidden(lambda h: tf.reduce_sum(h) / tf.to_float(tf.shape(h)[0])),
    "a sum over a width": of_hidden(lambda h: tf.reduce_sum(h) / tf.to_float(tf.shape(h)[2])),
    "a sum over a number": lambda x, w, rows: tf.reduce_sum(hidden(x, w) / rows),
    "a mean over a number": of_hidden(lambda h: tf.reduce_mean(h / ROWS)),
    "a masked mean": masked,
    "sums in a loop": looped(tf.reduce_sum),
    "means in a loop": looped(tf.reduce_mean),
    "no shape": lambda x, w, _: tf.reduce_sum(
        tf.sin(tf.numpy_function(np.copy, [x], tf.float32) * w[0])
    ),
    "one by one": lambda x, w, _: one_by_one(x, w),
    "a mean one by one": lambda x, w, rows: one_by_one(x, w) / rows,
}


def assert_steps_as_alone(build, fed_rows=ROWS, **options):
    w = tf.Variable(KERNEL)
    one, x = (tf.placeholder(tf.float32, [rows, 3, 8]) for rows in (1, fed_rows))
    (slope,) = tf.gradients(build(one, w, 1), w)
    loss = build(tf.reshape(x, [ROWS, 3, 8]), w, ROWS)
    made = trainer(loss, {x: STEPS}, batch_size=5, clip_norm=np.inf, **options)
    with session() as opened:
        expected = np.mean([opened.run(slope, {one: each[None]}) for each in STEPS], 0)
        list(made.run(opened))
        assert_close([KERNEL - opened.run(w)], [expected])


@pytest.mark.parametrize("name", quick_only(["a sum and a penalty"], LOSSES))
def test_a_step_is_that_of_the_examples_alone(name):
    assert_steps_as_alone(LOSSES[name])


@pytest.mark.slow
def test_a_size_that_only_a_run_shows():
    assert_steps_as_alone(LOSSES["a sum and a penalty"], None, examples_at_once=ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("fed_rows", [ROWS, None])
def test_a_scale_that_cannot_be_known_is_refused(fed_rows):
    def loss(x, w, rows):
        return tf.custom_gradient(lambda h: (tf.reduce_prod(h), lambda g: g * h))(hidden(x, w))

    with pytest.raises(tso.UnsupportedGraphError, match="vector with an entry for each example"):
        assert_steps_as_alone(loss, fed_rows, examples_at_once=ROWS)
