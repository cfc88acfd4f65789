"""The clipping rules, and the entry that private training uses."""

import decimal
import fractions

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import run
from tfsafeops._per_example import arguments
from tfsafeops._per_example.clipped_sums import clipped_sums
from tfsafeops._per_example.clipping import clip_gradient, clipping_rule
from tfsafeops._per_example.plan import Plan

ROWS = np.array([[3.0, 4, 12], [0.03, 0.04, 0], [0, 0, 0], [1, 0, -2]])
RULES = [2.0, [1.0, 0.5], "auto"]


def _expected(clip_norm, rows):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    if clip_norm == "auto":
        return rows / (norms + 0.01)
    if isinstance(clip_norm, list):
        return np.hstack(list(map(_expected, clip_norm, np.split(rows, [2], 1))))
    return rows * clip_norm / np.maximum(norms, clip_norm)


def _linear(method, dtype=tf.float32):
    """Return a plan in which each example's gradient is its row of `x`."""
    x, shift = tf.placeholder(dtype, [None, 3]), tf.placeholder(dtype, [None])
    first, second = tf.Variable(tf.ones([2, 1], dtype)), tf.Variable(tf.ones([1], dtype))
    ys = (x[:, :2] @ first + x[:, 2:] * second)[:, 0] + shift
    return x, shift, Plan(ys, arguments.checked_targets(ys, [first, second]), method)


def _flat(sums):
    return np.concatenate([np.ravel(each) for each in sums])


@pytest.mark.parametrize("clip_norm", RULES, ids=str)
@pytest.mark.parametrize("method, reruns", [("auto", False), ("auto", True), ("loop", False)])
@pytest.mark.quick_cases(2)
def test_each_rule_gives_sums_and_norms(clip_norm, method, reruns):
    x, shift, plan = _linear(method)
    weights, rule = [1, 1, 1, 0], clipping_rule(clip_norm)
    clipped = clipped_sums(plan, rule, None, weights=tf.constant(weights), caller_reruns=reruns)
    found, expected = run(clipped, {x: ROWS, shift: np.zeros(4)}), _expected(clip_norm, ROWS)
    assert found.holds
    np.testing.assert_allclose(_flat(found.sums), weights @ expected, 1e-5)
    np.testing.assert_allclose(found.norms, np.linalg.norm(ROWS, axis=1), 1e-5)
    assert found.is_clipped.tolist() == [True, False, False, True]
    assert np.linalg.norm(expected, axis=1).max() <= rule.sensitivity * (1 + 1e-9)


def test_a_caller_that_reruns_is_told_when_and_gets_no_branch(graph):
    x, shift, plan = _linear("auto")
    holds = clipped_sums(plan, clipping_rule(1.0), None, caller_reruns=True).holds
    assert not {"Switch", "If", "StatelessIf"} & {op.type for op in graph.get_operations()}
    assert not run(holds, {x: ROWS[:1], shift: np.zeros(4)})  # one row is broadcast to four
    for scale in (np.nan, 1e30):
        assert not run(holds, {x: ROWS * scale, shift: np.zeros(4)})


def test_sums_are_not_rounded_to_half_precision_and_a_dropped_example_shows():
    x, shift, plan = _linear("auto", tf.float16)
    rows = [[2048, 0, 0], [1, 0, 0], [np.inf, 0, 0]]
    found = run(clipped_sums(plan, clipping_rule(np.inf), None), {x: rows, shift: np.zeros(3)})
    assert _flat(found.sums).tolist() == [2049, 0, 0]
    assert np.isfinite(found.norms).tolist() == [True, True, False]


@pytest.mark.parametrize("clip_norm", RULES, ids=str)
def test_one_gradient_with_rows_that_repeat(clip_norm):
    scale = tf.placeholder(tf.float32, [])
    slices = tf.IndexedSlices(tf.constant([1.0, 4, 2]) * scale, tf.constant([0, 1, 0]), [2])
    clipped, factors = clip_gradient([slices, 12 * scale], clipping_rule(clip_norm))
    assert isinstance(clipped.sums[0], tf.IndexedSlices)
    pairs = zip(map(tf.convert_to_tensor, clipped.sums), factors)
    fetches = [each * tf.cast(factor, each.dtype) for each, factor in pairs], clipped.norms
    for value in (1, 1e30):
        sums, norm = run(fetches, {scale: value})
        np.testing.assert_allclose(_flat(sums), _expected(clip_norm, ROWS[:1] * value)[0], 1e-5)
        assert norm == pytest.approx(13 * value)
    sums, norm = run(fetches, {scale: np.nan})
    assert not _flat(sums).any() and np.isnan(norm)


@pytest.mark.parametrize(
    "two", [np.float32(2), np.int8(2), np.array(2.0), fractions.Fraction(2), decimal.Decimal(2)]
)
def test_any_real_scalar_is_a_number(two):
    assert clipping_rule(two).bounds == [2] and clipping_rule([two, 1]).bounds == [2, 1]
    weight = tf.Variable(1.0)
    with pytest.raises(tso.InvalidArgumentError, match="more than max_bytes=2"):
        tso.per_example_gradients(tf.ones([3]) * weight, weight, max_bytes=two)


@pytest.mark.parametrize("bad", [0, np.float32(-1), np.nan, True, np.True_, "1", None, [], [[1]]])
def test_what_is_no_bound_is_refused(bad):
    with pytest.raises(tso.InvalidArgumentError, match="clip_norm.* is .*positive number"):
        clipping_rule(bad)
