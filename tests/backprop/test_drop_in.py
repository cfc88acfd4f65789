"""Every argument means what it does in `tf.gradients`, and no call leaves a trace."""

import inspect
import threading

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops

import tfsafeops as tso
from tests.backprop import loops
from tests.backprop.checks import assert_close, dense
from tests.backprop.placements import SECOND, data
from tests.hazards import has_wide_sum
from tests.support import control_flow, needs_tf2, run, weight


def test_the_signature_is_that_of_stock_but_for_one_default():
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    flag = "colocate_gradients_with_ops"
    expected = [(name, name == flag or default) for name, default in defaults(tf.gradients)]
    assert defaults(tso.gradients) == [*expected, ("args", ()), ("check_numerics", False)]


@pytest.mark.parametrize("version", [1, 2])
def test_all_arguments_together(version):
    with control_flow(version):
        with tf.device(SECOND):
            w, unused = weight("w", 8, 8), weight("unused", 2)
        stopped = tf.sin(w)
        h = loops.repeat(lambda h: loops.fan_out(h @ w), data(4, 8) @ stopped)
        options = {
            "grad_ys": [data(4, 8), None],
            "gate_gradients": True,
            "stop_gradients": stopped,
            "unconnected_gradients": tf.UnconnectedGradients.ZERO,
        }
        ys, xs = (h, tf.reduce_sum(w)), (w, stopped, unused)
        assert_close(*run([tso.gradients(ys, xs, **options), tf.gradients(ys, xs, **options)]))


def test_gated_gradients_wait_for_each_other():
    a, b = data(2), data(2)
    first, second = tso.gradients(a * b, [a, b], gate_gradients=True)
    assert first.op.control_inputs == second.op.control_inputs != []


def test_unconnected_and_integer_xs_give_none():
    x, count = data(2), tf.constant([1, 2])
    assert tso.gradients(x * tf.cast(count, tf.float32), [data(2), count]) == [None, None]
    assert tso.gradients(x, []) == []


@pytest.mark.parametrize("use_resource", [False, True])
def test_sparse_gradients_stay_sparse(use_resource):
    table = weight("table", 7, 4, use_resource=use_resource)

    def step(h):
        return tf.tanh(h + sum(tf.gather(table, [row, 6]) for row in range(3)))

    with control_flow(1):
        y = loops.repeat(step, data(2, 4))
        safe, stock = tso.gradients(y, table), tf.gradients(y, table)
    assert isinstance(safe[0], tf.IndexedSlices)
    assert_close(*run([dense(safe), dense(stock)]))


def test_second_derivatives():
    x = data(3)
    with tf.device(SECOND):
        y = tf.sin(x) * x
    values, curvature = run([x, tso.gradients(tso.gradients(y, x), x)[0]])
    np.testing.assert_allclose(curvature, 2 * np.cos(values) - values * np.sin(values), rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["backward", "a/b", "a/", "gradients/", "gradients_of_y", "", None]
)
@pytest.mark.quick_cases(2)
def test_any_name_works_through_a_tensor_array(name):
    x = data(3)
    with control_flow(1):
        y = tf.map_fn(tf.square, x)
        # Two passes of one name must not add up in one gradient array.
        (first,), (second,) = (tso.gradients(y, x, name=name) for _ in range(2))
    assert first.name.startswith(name or "gradients")
    values, *gradients = run([x, first, second])
    assert_close(gradients, [2 * values] * 2)


def test_stock_refuses_such_a_name():
    x = data(3)
    with control_flow(1), pytest.raises(ValueError, match="gradients"):
        tf.gradients(tf.map_fn(tf.square, x), x, name="backward")


def test_the_graph_need_not_be_the_default_one():
    with tf.Graph().as_default() as other:
        loss, xs = loops.simple_loop()
    assert tso.gradients(loss, xs)[0].graph is other
    assert not has_wide_sum(other)


def interrupted(x, action):
    """Return `x`, with a gradient function that calls `action`."""

    @tf.custom_gradient
    def identity(x):
        def backward(dy):
            action()
            return dy

        return tf.identity(x), backward

    return identity(x)


def test_threads_that_build_other_graphs_are_not_affected():
    both_inside = threading.Barrier(3, timeout=60)
    hazards = {}

    def differentiate(label, gradients):
        with tf.Graph().as_default() as graph:
            loss, xs = loops.simple_loop()
            gradients(interrupted(loss, both_inside.wait), xs)
        hazards[label] = has_wide_sum(graph)

    jobs = {"stock": tf.gradients, "first": tso.gradients, "second": tso.gradients}
    threads = [threading.Thread(target=differentiate, args=job) for job in jobs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert hazards == {"stock": True, "first": False, "second": False}


@pytest.mark.parametrize("version", [1, 2])
def test_an_exception_leaves_tensorflow_as_it_was(graph, version):
    def hooks():
        names = ("create_op", "_create_op_internal")
        return [getattr(graph, n, None) for n in names] + [ops._default_graph_stack.get_controller]

    with control_flow(version):
        x = data(4, 8)
        broken = loops.repeat(lambda h: interrupted(tf.sin(h), lambda: 1 / 0), x)
        before = hooks()
        with pytest.raises(ZeroDivisionError):
            tso.gradients(broken, x)
        assert hooks() == before
        # Stock would stay inside the half-built backward loop, and refuse to run this.
        assert run(tf.ones([]) + 1) == 2


@needs_tf2
@pytest.mark.eager
def test_inside_a_function_without_noise(caplog):
    w = tensorflow.Variable(np.eye(8, dtype="float32"))

    def traced(gradients):
        @tf.function
        def step(h):
            for _ in tf.range(3):
                h = loops.fan_out(h @ w)
            return gradients(h, [w])

        return step.get_concrete_function(tf.TensorSpec([4, 8]))

    stock, safe = traced(tf.gradients), traced(tso.gradients)
    assert has_wide_sum(stock.graph) and not has_wide_sum(safe.graph)
    assert_close(*([step(tf.ones([4, 8]))[0].numpy()] for step in (safe, stock)))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@needs_tf2
@pytest.mark.eager
def test_an_eager_call_shows_the_function_to_write():
    with pytest.raises(tso.InvalidArgumentError, match="@tf.function"):
        tso.gradients(tf.ones([]), tf.ones([]))


def test_bad_arguments():
    x = data(2)
    with tf.Graph().as_default():
        foreign = data(2)
    for message, arguments in {
        r"xs\[1\] is None": {"xs": [x, None]},
        "different graphs": {"xs": foreign},
        "aggregation_method is 'tree'": {"xs": x, "aggregation_method": "tree"},
        "unconnected_gradients is 'zeros'": {"xs": x, "unconnected_gradients": "zeros"},
    }.items():
        with pytest.raises(tso.InvalidArgumentError, match=message):
            tso.gradients(x, **arguments)


@pytest.mark.regression
@pytest.mark.parametrize("inside", [False, True])
def test_the_gradient_of_a_gradient_enters_a_tensor_array(inside):
    w, head = weight("w", 3, 2), weight("head", 2)

    def penalty(apply):
        if inside:
            return apply(lambda row: tf.gradients(row**3, row)[0], w)
        return tf.gradients(apply(tf.tanh, w) * head, head)[0] ** 2

    with control_flow(1):
        looped, direct = penalty(tf.map_fn), penalty(lambda function, x: function(x))
        stock, ours, expected = run(
            [tf.gradients(looped, w), tso.gradients(looped, w), tf.gradients(direct, w)]
        )
    assert not np.allclose(stock, expected)
    np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_gradients_in_the_body_of_vectorized_map():
    x = tf.constant([[1.0, 2.0], [3.0, 4.0]])

    def slopes():
        return tf.vectorized_map(lambda row: tso.gradients(row**3 + row * row, row)[0], x)

    found = run([slopes(), tf.function(slopes, autograph=False)()])
    np.testing.assert_allclose(found, [run(3 * x**2 + 2 * x)] * 2, rtol=1e-5)
