"""Central differences, against which the gradients of dead entries are held."""

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso

NAN, INF = np.nan, np.inf


def quick_session():
    """Grappler takes most of a small graph's time."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.Session(config=config)


def differences(function, at, step=1e-6):
    at = np.array(at, float)
    moves = step * np.eye(at.size).reshape(-1, *at.shape)
    with np.errstate(invalid="ignore"):
        found = [function(at + move) - function(at - move) for move in moves]
    return np.reshape(found, at.shape) / (2 * step)


def total(y):
    """A sum with unequal weights, so that no mistake cancels."""
    flat = tf.reshape(y, [-1])
    if flat.shape.is_fully_defined():
        return tf.reduce_sum(flat * np.arange(1.0, flat.shape.num_elements() + 1))
    return tf.reduce_sum(flat * tf.cast(tf.range(tf.size(flat)) + 1, y.dtype))


def assert_cured(function, at, shape="static", session=quick_session, stock_fails=True):
    """`function`'s gradient is the true one at `at`, where stock's is not finite."""
    rank = np.ndim(at)
    shapes = {"static": np.shape(at), "rank": [None] * rank, "unknown": None}
    x = tf.placeholder(tf.float64, shapes[shape])
    y = total(function(x))
    ours, stock = (tf.convert_to_tensor(each.gradients(y, x)[0]) for each in (tso, tf))
    with session() as opened:
        expected = differences(lambda value: opened.run(y, {x: value}), at)
        found, spoilt = opened.run([ours, stock], {x: at})
    assert not (stock_fails and np.isfinite(spoilt).all())
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, equal_nan=False)
