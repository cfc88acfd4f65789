import functools
import inspect
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example
from tests.per_example.models import cross_entropy, dense
from tests.support import run, session

METHODS = pytest.mark.parametrize("method", ["one_pass", "loop"])


@METHODS
@pytest.mark.regression
def test_an_id_that_repeats_nine_times(method):
    table = tf.Variable(tf.zeros([5, 1]))
    ys = tf.reduce_sum(tf.gather(table, [[2] * 9, [1] * 9]), [1, 2])
    (stock,) = tf.gradients(ys[0], table)
    norms = tso.per_example_gradient_norms(ys, table, method=method)
    (clipped,) = tso.clipped_gradient_sum(ys, table, 1.0, method=method)
    stock_norm, norms, clipped = run([tf.global_norm([stock]), norms, clipped])
    assert stock_norm == pytest.approx(3)
    np.testing.assert_allclose(norms, [9, 9])
    np.testing.assert_allclose(clipped[:, 0], [0, 1, 1, 0, 0], atol=1e-6)


@pytest.mark.parametrize("length", [8, None])
def test_steps_that_cancel_to_a_sum_30000_times_smaller(length):
    random = np.random.RandomState(0)
    inputs, signs = random.randn(3, 4, 64), random.randn(3, 4, 48)
    inputs = np.float32(np.concatenate([inputs, inputs], 1))
    signs = np.float32(np.concatenate([signs, -signs + random.randn(3, 4, 48) / 30000], 1))
    exact = np.einsum("btm,btn->bmn", np.float64(inputs), np.float64(signs))
    exact_norms = np.sqrt(np.sum(exact**2, (1, 2)))

    x, kernel = tf.placeholder(tf.float32, [None, length, 64]), tf.Variable(tf.zeros([64, 48]))
    cotangents = tf.placeholder(tf.float32, [None, length, 48])
    ys, bound = tf.tensordot(x, kernel, 1) * cotangents, exact_norms[0] / 10
    fetches = (
        tso.per_example_gradient_norms(ys, kernel),
        tso.clipped_gradient_sum(ys, kernel, bound),
    )
    norms, _ = run(fetches, {x: inputs, cotangents: signs})
    np.testing.assert_allclose(norms, exact_norms, rtol=0.02)
    _, (clipped,) = run(fetches, {x: inputs[:1], cotangents: signs[:1]})
    assert np.linalg.norm(clipped) == pytest.approx(bound, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, None])
def test_the_norms_of_a_layer_as_wide_as_a_vocabulary(length):
    x = tf.placeholder(tf.float64, [None, length, 9])
    kernel = tf.Variable(np.random.normal(size=[9, 4096]))
    ys = tf.reduce_sum(tf.sin(tf.tensordot(x, kernel, 1)), [1, 2])
    norms = tso.per_example_gradient_norms(ys, kernel, method="one_pass")
    for inputs in (np.random.normal(size=[batch, 2, 9]) for batch in (0, 3)):
        found, weights = run([norms, kernel], {x: inputs})
        rows = np.einsum("btm,btn->bmn", inputs, np.cos(inputs @ weights))
        np.testing.assert_allclose(found, np.linalg.norm(rows, axis=(1, 2)))


@METHODS
@pytest.mark.quick_cases(1)
def test_a_zero_gradient_gives_no_nan(method):
    data = Data()
    ys = dense(data, data.floats(2, 20), 20) * np.array([0.0, 1.0, 0.0])[:, None, None]
    check(ys, data, method=method)


@METHODS
def test_an_infinite_bound_clips_nothing(method):
    data = Data()
    ys, xs = per_example(dense(data, data.floats(3), 2)), tf.trainable_variables()
    clipped = tso.clipped_gradient_sum(ys, xs, np.inf, method=method)
    for actual, expected in zip(*run([clipped, tf.gradients(ys, xs)], data.feed)):
        np.testing.assert_allclose(actual, expected)


@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
@pytest.mark.parametrize("method", ["one_pass", "loop", "auto"])
def test_a_list_of_bounds_clips_each_x_alone(method):
    x, first, second = (
        tf.placeholder(tf.float32, [None, 2]),
        tf.Variable([1.0, 2]),
        tf.Variable(3.0),
    )
    read = first
    if method == "auto":  # an unknown rank gives it alone the loop
        first = tf.placeholder_with_default(first, None)
        read = tf.reshape(first, [2])
    ys = tf.reduce_sum(x * read, 1) + second * tf.tanh(x[:, 0])
    sums = tso.clipped_gradient_sum(ys, [first, second], (2.5, tf.constant(0.5)), method=method)
    rows = [
        [3, 4],
        [0.1, 0.2],
        [1, np.inf],
    ]  # the last counts in neither
    found = run(sums, {x: rows})
    np.testing.assert_allclose(found[0], [1.5 + 0.1, 2 + 0.2], rtol=1e-6)
    np.testing.assert_allclose(found[1], 0.5 + np.tanh(0.1), rtol=1e-6)
    for bounds, text in [([1], "list of 1, but there are 2"), ([1, 0], r"clip_norm\[1\] is 0")]:
        with pytest.raises(tso.InvalidArgumentError, match=text):
            tso.clipped_gradient_sum(ys, [first, second], bounds, method=method)


@pytest.mark.regression
def test_an_infinite_loss_spoils_only_its_own_row():
    x, kernel = tf.constant([[1.0, 2.0], [0.0, 0.0], [3.0, 1.0]]), tf.Variable([[1.0], [1.0]])
    ys = tf.log(x @ kernel)[:, 0]
    stock, (rows,) = run([tf.gradients(ys[0], kernel), tso.per_example_gradients(ys, kernel)])
    assert np.isnan(stock).all()
    np.testing.assert_allclose(rows[[0, 2], :, 0], [[1 / 3, 2 / 3], [3 / 4, 1 / 4]], rtol=1e-6)
    assert not np.isfinite(rows[1]).any()


def test_reductions_of_one_loss_share_the_backward_pass(graph):
    data = Data()
    ys, xs = tf.nn.relu(dense(data, data.floats(3), 2)), tf.trainable_variables()
    tso.per_example_gradient_norms(ys, xs)
    tso.clipped_gradient_sum(ys, xs, 1.0)
    tso.squared_gradient_sum(ys, xs[:1])
    tso.per_example_gradient_dots(ys, xs, xs)
    assert [op.type for op in graph.get_operations()].count("ReluGrad") == 1


def largest_tensor(fetches, feed):
    """Return the most elements that any op's output had in a run."""
    trace = tf.RunMetadata()
    with session() as opened:
        opened.run(fetches, feed, tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), trace)
    nodes = [node for device in trace.step_stats.dev_stats for node in device.node_stats]
    shapes = [output.tensor_description.shape for node in nodes for output in node.output]
    return max(np.prod([axis.size for axis in shape.dim]) for shape in shapes)


@METHODS
@pytest.mark.quick_cases(1)
def test_no_reduction_forms_a_whole_batch_of_a_large_gradient(method):
    data = Data(batch=8, dtype=tf.float32)
    table, kernel = data.weight(10000, 64), data.weight(64, 64)
    hidden = tf.tensordot(tf.gather(table, data.ids(10000, 3)), tf.nn.l2_normalize(kernel, 0), 1)
    ys = cross_entropy(tf.tensordot(hidden, table, [[2], [1]]), data.ids(10000, 3))
    ys, xs = ys + 1e-3 * tf.nn.l2_loss(table), [table, kernel]
    fetches = [
        tso.clipped_gradient_sum(ys, xs, 1.0, method=method),
        tso.squared_gradient_sum(ys, xs, method=method),
        tso.per_example_gradient_dots(ys, xs, xs, method=method),
    ]
    assert largest_tensor(fetches, data.feed) == 10000 * 64


def test_a_convolution_takes_memory_linear_in_the_batch():
    def largest(batch):
        data = Data(batch, dtype=tf.float32)
        window = data.weight(3, 3, 2, 4)
        ys = tf.nn.conv2d(data.floats(8, 8, 2), window, 1, "SAME")
        return largest_tensor(tso.per_example_gradients(ys, window), data.feed)

    assert largest(128) <= 4 * largest(32)


@METHODS
def test_the_graph_does_not_grow_with_the_batch(method):
    def size(batch):
        with tf.Graph().as_default() as graph:
            data = Data(batch, static=True)
            ys = dense(data, tf.gather(data.weight(5, 3), data.ids(5)), 2)
            tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0, method=method)
            return len(graph.get_operations())

    assert size(200) == size(2)


@pytest.mark.slow
def test_a_long_chain_of_ops_on_a_weight_needs_no_recursion():
    data = Data()
    kernel = data.weight(20, 20)
    for _ in range(150):
        kernel = tf.sin(kernel)
    ys, limit = data.floats(20) @ kernel, sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        (rows,) = tso.per_example_gradients(ys, tf.trainable_variables(), method="one_pass")
    finally:
        sys.setrecursionlimit(limit)
    assert rows.shape[1:] == [20, 20]


BRANCHING = {
    "residual": lambda w: w + tf.tanh(w),
    "rescaled": lambda w: 0.5 * w + 0.4 * w,
    "symmetrised": lambda w: (w + tf.transpose(w)) / 2,
}


@pytest.mark.parametrize("name", BRANCHING)
def test_building_is_linear_in_a_chain_of_transforms_that_branch(name):
    def work(length):
        with tf.Graph().as_default() as graph:
            data = Data()
            kernel = functools.reduce(
                lambda w, _: BRANCHING[name](w), range(length), data.weight(9, 9)
            )
            ys = data.floats(9) @ kernel
            before = len(graph.get_operations())
            tso.per_example_gradients(ys, tf.trainable_variables(), method="one_pass")
            built = graph.get_operations()[before:]
            shapes = [tensor.shape for op in built for tensor in op.outputs if tensor.shape.ndims]
            return len(built), max(size or 0 for shape in shapes for size in shape.as_list())

    (few_ops, small), (many_ops, large) = work(8), work(32)
    assert many_ops <= 4.2 * few_ops
    assert large == small


@pytest.mark.slow
@pytest.mark.parametrize("name", BRANCHING)
def test_a_chain_of_transforms_that_branch_is_exact(name):
    data = Data()
    kernel = functools.reduce(lambda w, _: BRANCHING[name](w), range(6), data.weight(9, 9))
    ys = tf.gather(kernel, data.ids(9)) @ kernel + 0.1 * tf.nn.l2_loss(kernel)
    check(per_example(ys), data)
