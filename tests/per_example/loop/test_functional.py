import collections
import contextlib
import inspect

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests import hazards
from tests.support import TF_VERSION, control_flow, needs_tf2, run, weight

Pair = collections.namedtuple("Pair", "left right")


def rows_of(outputs, x, count):
    return tf.stack([tf.gradients(outputs[i], x)[0] for i in range(count)])


def assert_equal_in_one_run(found, expected, feed=None):
    found, expected = run([found, expected], feed)
    tf.nest.assert_same_structure(found, expected)
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        assert np.any(other)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)


@pytest.mark.regression
def test_gradient_inside_map_fn():
    with control_flow(1):
        w = weight("w", 5, 3)
        h = tf.matmul(tf.random_normal([4, 5]), w)
        stock = tf.map_fn(lambda row: tf.gradients(row, w)[0], h)
        ours = tso.map_fn(lambda row: tf.gradients(row, w)[0], h)
    hazards.assert_iterations_share_an_array(stock)
    assert_equal_in_one_run(ours, rows_of(h, w, 4))


@pytest.mark.parametrize("use_resource", [False, True])
def test_gradient_reaches_the_element_and_all_before_the_loop(either_control_flow, use_resource):
    w = weight("w", 5, 3, use_resource=use_resource)
    x = tf.placeholder(tf.float32, [None, 5])
    h = tf.nn.dropout(tf.tanh(x @ w), rate=0.3)
    offset = tf.reduce_sum(tf.square(w), 0)

    def loss(row):
        return tf.reduce_sum(tf.sin(row + offset) * w[0])

    def gradients(row):
        return tf.gradients(loss(row), [row, h, x, w])

    found = tso.map_fn(gradients, h, [tf.float32] * 4)
    expected = [tf.stack(rows) for rows in zip(*(gradients(h[i]) for i in range(4)))]
    assert_equal_in_one_run(found, expected, {x: np.linspace(-1, 1, 20).reshape(4, 5)})


@pytest.mark.parametrize("loop", ["map_fn", "scan"])
def test_a_penalty_on_the_gradients_is_differentiated(either_control_flow, loop):
    x, w = weight("x", 3, 2), weight("w", 2, 2)
    h = tf.tanh(x @ w)

    def gradient(row):
        return tf.gradients(row**2, w)[0]

    if loop == "map_fn":
        found = tso.map_fn(gradient, h)
    else:
        found = tso.scan(lambda _, row: gradient(row), h, tf.zeros([2, 2]))
    expected = rows_of(h**2, w, 3)
    assert_equal_in_one_run(*(tf.gradients(rows**2, [x, w]) for rows in (found, expected)))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_accumulates_gradients(reverse):
    w = weight("w", 5, 3)
    h = tf.tanh(tf.random_normal([4, 5]) @ w)
    found = tso.scan(
        lambda total, row: total + tf.gradients(row, w)[0], h, tf.zeros([5, 3]), reverse=reverse
    )
    assert_equal_in_one_run(found, tf.cumsum(rows_of(h, w, 4), reverse=reverse))


def test_nested_structures_and_variables_as_elements():
    w, table = weight("w", 3), weight("table", 4, 3)
    h = tf.random_normal([4, 3]) * w
    elems = {"pair": Pair(h, table), "count": tf.range(4), "scale": np.float32([1, 2, 3, 4])}

    def gradients(element):
        left, right = element["pair"]
        y = left * right * element["scale"] + tf.cast(element["count"], tf.float32)
        return Pair(*tf.gradients(y, [w, table]))

    found = tso.map_fn(gradients, elems, Pair(tf.float32, tf.float32))
    ys = h * table * elems["scale"][:, None]
    assert_equal_in_one_run(found, Pair(rows_of(ys, w, 4), rows_of(ys, table, 4)))


def test_gradient_passes_through_two_nested_maps(either_control_flow):
    w = weight("w", 2)
    h = tf.sin(tf.random_normal([3, 4, 2]) * w)
    found = tso.map_fn(lambda rows: tso.map_fn(lambda row: tf.gradients(row, w)[0], rows), h)
    assert_equal_in_one_run(found, tf.reshape(rows_of(tf.reshape(h, [12, 2]), w, 12), [3, 4, 2]))


def test_gradient_passes_through_a_loop_inside_the_body():
    w = weight("w", 2)
    h = tf.random_normal([3, 4, 2]) * w

    def gradient(rows):
        return tf.gradients(tso.scan(lambda a, row: tf.tanh(a * w + row), rows), w)[0]

    assert_equal_in_one_run(tso.map_fn(gradient, h)[-1], gradient(h[-1]))


def test_the_gradients_can_be_differentiated_again():
    w = weight("w", 5, 3)
    h = tf.tanh(tf.random_normal([4, 5]) @ w)
    found = tso.map_fn(lambda row: tf.gradients(row * row, w)[0], h)
    expected = rows_of(h * h, w, 4)
    assert_equal_in_one_run(*(tf.gradients(tf.square(rows), w) for rows in (found, expected)))


@pytest.mark.parametrize("count", [0, 1])
def test_tiny_batches_of_unknown_rank(count):
    w = weight("w", 3)
    x = tf.placeholder(tf.float32)
    found = tso.map_fn(lambda row: tf.reshape(tf.gradients(row, w)[0], [3]), x * w)
    np.testing.assert_array_equal(run(found, {x: np.ones([count, 3])}), np.ones([count, 3]))


def ops_that_run(fetches):
    seen, pending = set(), [fetch.op for fetch in fetches]
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs] + list(op.control_inputs)
    return collections.Counter(op.type for op in seen if op.type != "Identity")


@pytest.mark.parametrize(
    "loop",
    [
        lambda api, x: api.map_fn(tf.tanh, x, name="rows"),
        lambda api, x: api.scan(lambda a, row: tf.tanh(a + row), x, reverse=True),
    ],
    ids=["map_fn", "scan"],
)
def test_ordinary_use_runs_the_stock_ops(either_control_flow, loop):
    x = weight("x", 4, 3)
    ours, stock = ([y, *tf.gradients(y, x)] for y in (loop(tso, x), loop(tf, x)))
    assert_equal_in_one_run(ours, stock)
    assert ours[0].shape == stock[0].shape
    if either_control_flow == 1:
        assert ops_that_run(ours) == ops_that_run(stock)


@pytest.mark.parametrize("name", ["map_fn", "scan"])
def test_signatures_are_tensorflows(name):
    ours, stock = (
        [(p.name, p.default) for p in inspect.signature(getattr(api, name)).parameters.values()]
        for api in (tso, tf)
    )
    assert ours[: len(stock)] == stock


def test_output_signature_may_hold_specs():
    doubled = tso.map_fn(
        lambda row: tf.cast(2 * row, tf.int32),
        tf.ones([2, 3]),
        fn_output_signature=tf.TensorSpec([3], tf.int32),
    )
    np.testing.assert_array_equal(run(doubled), np.full([2, 3], 2))


def test_gradients_in_the_body_hold_no_wide_sum():
    w = weight("w", 4, 8)

    def gradient(row):
        return tf.gradients([tf.sin(row), tf.cos(row), tf.tanh(row), tf.exp(row)], row)[0]

    assert hazards.wide_sums_in_loops(tf.map_fn(gradient, w))
    assert not hazards.wide_sums_in_loops(tso.map_fn(gradient, w))


@pytest.mark.parametrize("gradients, in_cond", [(tf.gradients, True), (tso.gradients, False)])
def test_a_gradient_across_an_earlier_loop_works_or_says_what_to_call(
    either_control_flow, gradients, in_cond
):
    w = weight("w", 3)

    def recurrence():
        return tf.scan(lambda h, x: tf.tanh(h * w + x), tf.random_normal([5, 4, 3]))[-1]

    h = tf.cond(w[0] < 9, recurrence, lambda: tf.zeros([4, 3])) if in_cond else recurrence()
    refusal = pytest.raises(tso.UnsupportedGraphError, match="tso.per_example_gradients")
    with refusal if either_control_flow == 1 else contextlib.ExitStack():
        found = tso.map_fn(lambda row: gradients(row, w)[0], h)
        assert_equal_in_one_run(found[-1], tf.gradients(h[-1], w)[0])
    assert run(h + 1).any()  # the graph is still usable


def test_other_errors_in_the_body_are_left_alone():
    with pytest.raises(ValueError, match="Dimensions must be equal") as raised:
        tso.map_fn(lambda row: row + tf.ones([2]), tf.ones([4, 3]))
    assert not isinstance(raised.value, tso.Error)


def test_swapped_arguments_are_named():
    with pytest.raises(tso.InvalidArgumentError, match=r"tso.scan\(fn, elems\)"):
        tso.scan(tf.ones([3]), tf.add)


@needs_tf2
@pytest.mark.eager
def test_eager_calls():
    x = tf.constant([1.0, 2.0, 3.0])
    np.testing.assert_array_equal(tso.map_fn(tf.square, x), [1, 4, 9])
    np.testing.assert_array_equal(tso.scan(tf.add, x), [1, 3, 6])


@needs_tf2
@pytest.mark.eager
def test_gradients_reach_eager_variables_in_a_function():
    w = tf.Variable([0.3, -0.7], use_resource=True)

    @tf.function
    def both(x):
        h, offset = tf.sin(x * w), tf.square(w)

        def gradient(row):
            return tf.gradients(row * offset * w, w)[0]

        found = tso.map_fn(lambda rows: tso.map_fn(gradient, rows), h)
        totals = tso.scan(lambda total, row: total + gradient(row), h[0], tf.zeros([2]))
        return found, totals, tf.reshape(rows_of(tf.reshape(h * offset * w, [6, 2]), w, 6), h.shape)

    found, totals, expected = both(tf.constant(np.random.randn(2, 3, 2), tf.float32))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(totals, np.cumsum(expected[0], 0), rtol=1e-5, atol=1e-7)


@pytest.mark.skipif(TF_VERSION < (2, 3), reason="older map_fn takes no ragged elements")
@pytest.mark.eager
def test_ragged_elements_and_autograph_work_as_in_stock():
    def signed_sum(row):
        total = tf.reduce_sum(row)
        if total > 2:
            total = -total
        return total

    @tf.function
    def sums(rows):
        return tso.map_fn(signed_sum, rows, fn_output_signature=tf.float32)

    np.testing.assert_array_equal(sums(tf.ragged.constant([[1.0], [2.0, 3.0]])), [1, -5])
