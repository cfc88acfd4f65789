"""The helpers by which records read a graph: patterns, cuts of small integers, and keyed draws."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.support import session
from tfsafeops._analysis.inference import analyse
from tfsafeops._ops import stateless
from tfsafeops._ops.patterns import match
from tfsafeops._tf import randomness


def test_a_pattern_holds_names_numbers_and_attributes():
    x, y = tf.placeholder(tf.int32, []), tf.placeholder(tf.int32, [])
    stack = tf.stack([x, -x, 1])
    assert match("Pack(a, b, 1, axis=0)", stack, b="Neg(a)")["a"] is x
    assert match("Pack(a, Neg(a), 1)", tf.stack([x, -y, 1])) is None
    for wrong in ("Pack(a, _, 2)", "Pack(a, _)", "Pack(a, _, 1, axis=1)", "Pack(a, Abs(_), 1)"):
        assert match(wrong, stack) is None, wrong


def test_the_value_of_a_cut_is_what_a_run_gives():
    table = tf.constant(np.arange(24).reshape(4, 6), tf.int32)
    cuts = [
        *(table[index] for index in np.s_[-1, 1:3, ::-2, None, (..., -2), (2, None, slice(1, -1))]),
        tf.slice(table, [1, 2], [-1, 3]),
        *tf.split(table, 3, 1),
        *tf.split(table, [1, -1, 2], -1),
        *tf.split(table, [tf.rank(table), 2]),
        *tf.unstack(table, axis=1),
    ]
    graph = analyse(tf.concat([tf.reshape(each, [-1]) for each in cuts], 0), {})
    with session() as opened:
        for cut, expected in zip(cuts, opened.run(cuts)):
            assert graph.find(cut).value.tolist() == expected.tolist(), cut.name


@pytest.mark.skipif(not randomness.TAKES_COUNTERS, reason="TensorFlow 1 has no such stateless ops")
@pytest.mark.parametrize(
    "draw", [tf.raw_ops.RandomGamma, tf.raw_ops.RandomPoissonV2], ids=["gamma", "poisson"]
)
def test_a_keyed_draw_has_the_shape_and_the_means_of_the_stateful_one(draw):
    name = "alpha" if draw is tf.raw_ops.RandomGamma else "rate"
    op = draw(shape=[4000], **{name: [2.0, 9.0]}).op
    key = tf.constant([1, 2, 3], tf.int64)
    with session() as opened:
        (found,) = opened.run(stateless.with_key(op, stateless.named(op, op.inputs), key))
    assert found.shape == (4000, 2)
    np.testing.assert_allclose(found.mean(0), [2, 9], 0.06)
