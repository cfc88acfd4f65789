"""Random expressions of singular ops and selections, at points full of zeros and poles."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop.dead.oracle import differences, quick_session, total

POINTS = [0.0, 0.0, 1.0, -1.0, 0.5, -2.0, 1.5]
SHAPE = (3, 3)
MARGIN = 0.1373  # no value lands on it

# Each with a test for the entries that are well inside its domain.
SINGULAR = [
    (tf.log, lambda u: u > MARGIN),
    (tf.sqrt, lambda u: u > MARGIN),
    (tf.rsqrt, lambda u: u > MARGIN),
    (lambda u: u**0.3, lambda u: u > MARGIN),
    (lambda u: u[:, :1] / u, lambda u: tf.abs(u) > MARGIN),
    (lambda u: u ** u[0], lambda u: u > MARGIN),
    (tf.acos, lambda u: tf.abs(u) < 1 - MARGIN),
    (tf.atanh, lambda u: tf.abs(u) < 1 - MARGIN),
    (lambda u: tf.exp(800 * u * u * u * u - 1), lambda u: tf.abs(u) < MARGIN),
]
ENTRYWISE = [tf.sin, tf.tanh, tf.square, tf.negative, tf.sigmoid, lambda u: u + 1, tf.identity]
MIXING = [
    tf.transpose,
    tf.nn.softmax,
    lambda u: tf.cumsum(u, 1),
    lambda u: tf.matmul(u, u) / 3,
    lambda u: u * tf.reduce_mean(u, 0),
    lambda u: tf.math.cumprod(tf.tanh(u), 1),
]


def scattered(keep, value):
    places = tf.where(keep)
    return tf.scatter_nd(places, tf.gather_nd(value, places), SHAPE)


def whole_rows(keep, value):
    mixed = tf.nn.softmax(tf.matmul(value, np.tri(3)))
    return tf.where(tf.reduce_all(keep, 1), mixed, tf.zeros_like(value))


SELECTIONS = [
    lambda keep, value: tf.where(keep, value, tf.zeros_like(value)),
    lambda keep, value: tf.where_v2(~keep, np.float64(0.5), value),
    lambda keep, value: tf.transpose(
        tf.where_v2(tf.transpose(keep), tf.transpose(value), np.eye(3))
    ),
    scattered,
    whole_rows,
]


def expression(random, x, depth, is_careless):
    """Unless it `is_careless`, every singular op is selected only inside its domain."""

    def pick(choices):
        return choices[random.randint(len(choices))]

    def part():
        return expression(random, x, depth - 1, is_careless)

    if not depth:
        return pick([x, tf.transpose(x), x * (random.rand(*SHAPE) < 0.6), x - x[0]])
    kind = random.choice(["singular", "singular", "binary", "smooth"])
    if kind == "binary":
        return pick([tf.add, tf.multiply, tf.subtract])(part(), part())
    if kind == "smooth":
        return pick(ENTRYWISE + MIXING)(part())
    operand, (function, is_inside) = part(), pick(SINGULAR)
    value = pick(ENTRYWISE)(function(operand))
    value = pick([value, value * x, value + tf.sin(value)])
    keep = operand >= 0 if is_careless and random.rand() < 0.6 else is_inside(operand)
    return pick(SELECTIONS)(keep, value)


def check(seed, is_careless):
    """Return whether stock's gradient was spoilt."""
    random = np.random.RandomState(seed)
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float64, SHAPE if seed % 2 else [None, 3])
        y = total(expression(random, x, 3, is_careless))
        both = [tf.convert_to_tensor(each.gradients(y, x)[0]) for each in (tso, tf)]
        at = random.choice(POINTS, SHAPE)
        with quick_session() as session:
            ours, stock = session.run(both, {x: at})
            value = session.make_callable(y, [x])
            fine, coarse = (differences(value, at, step) for step in (1e-7, 1e-6))
            centre = value(at)
            moved = [value(at + 1e-7 * each.reshape(SHAPE)) for each in np.eye(at.size)]
    cured = np.isfinite(ours) & ~np.isfinite(stock)
    if not is_careless:
        assert np.isfinite(centre) and np.isfinite(ours).all(), seed
        cured = np.isfinite(ours)
    with np.errstate(invalid="ignore"):
        one_sided = (np.reshape(moved, SHAPE) - centre) / 1e-7  # a condition may flip just here
    is_smooth = np.isclose(fine, coarse, 1e-3, 1e-5) & np.isclose(fine, one_sided, 1e-2, 1e-3)
    same = np.isfinite(stock) & ~(cured & is_smooth)  # some versions' cumprod is finite and wrong
    with np.errstate(invalid="ignore"):
        is_right = np.isclose(ours, fine, 1e-3, 1e-4)
    assert is_right[cured & is_smooth].all(), seed
    assert (np.isclose(ours, stock, 1e-12, 1e-12) | is_right)[same].all(), seed
    return not np.isfinite(stock).all()


@pytest.mark.parametrize("is_careless", [False, True], ids=["all cured", "nothing invented"])
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 18), marks=pytest.mark.slow)])
def test_against_central_differences(seeds, is_careless):
    assert sum(check(seed, is_careless) for seed in seeds) >= len(seeds) / 3
