"""Runs that disprove a guess of the proof, and attributes that change an op's meaning."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example
from tests.support import TF1, TF_VERSION, control_flow, run


def broadcast_from_one_row(d):
    return d.floats(4) * (d.fed(np.ones([1, 3]), [None, 3]) @ d.weight(3, 4))


def microbatches_that_share_a_row(d):
    flat = tf.reshape(d.floats(3) @ d.weight(3, 2), [2, -1])
    d.batch = 2
    return flat


def rows_of_the_next_example(d):
    d.static = True
    flat = tf.reshape(d.floats(2, 4) * d.weight(4), [-1, 4])
    return tf.gather(flat, tf.range(3) * 2 + d.fed(np.int32([2, 0, 0]), [None]))


def the_last_step_of_an_empty_sequence(d):
    flat = tf.reshape(d.floats(2, 4), [-1, 4]) @ d.weight(4, 2)
    lengths = d.fed(np.int32([2, 0, 1]), [None])
    return tf.gather(flat, tf.range(tf.size(lengths)) * 2 + lengths - 1)


def a_size_that_happens_to_be_the_batchs(d):
    d.static = True
    return tf.gather(tf.sin(d.weight(12, 2)), tf.range(3) * 2) * d.floats(2)


def a_higher_rank_than_assumed(d):
    return tf.reduce_sum(d.floats(3) * d.weight(3), 1) - d.fed(np.ones([3, 1]), None)


def a_batch_of_one_through_a_bare_squeeze(d):
    d.batch = 1
    hidden = tf.squeeze(tf.expand_dims(d.floats(4) @ d.weight(4, 3), 1))
    return tf.reshape(tf.tanh(hidden * d.weight(3)), [-1, 3])


def a_stack_of_matrices_of_unknown_rank(d):
    return tf.matmul(d.fed(d.random.randn(3, 2, 4), None), d.weight(4, 3))


def a_state_that_starts_as_one_row(d):
    x, kernel, shapes = d.floats(4), d.weight(4, 4), (tf.TensorShape([]), tf.TensorShape([None, 4]))
    step = lambda time, h: (time + 1, tf.tanh(h @ kernel + x))  # noqa: E731
    return tf.while_loop(lambda time, _: time < 3, step, (0, tf.ones([1, 4], d.dtype)), shapes)[1]


def rows_of_the_next_example_in_nested_control_flow(d):
    x, scale, flag = d.floats(2), d.weight(2), d.fed(True, [])
    ends = tf.range(tf.shape(x)[0]) * 2 + d.fed(np.int32([2, 0, 0]), [None])

    def step(time, h):
        picked = lambda: tf.gather(tf.reshape(h * scale, [-1]), ends)[:, None] * h  # noqa: E731
        return time + 1, tf.cond(flag & (time > 0), picked, lambda: h)

    def loop():
        return tf.while_loop(lambda time, _: time < 2, step, (0, x))[1]

    return tf.cond(flag, loop, lambda: x)


def one_row_in_a_branch(d):
    x, row, kernel = d.floats(4), d.fed(np.ones([1, 3]), [None, 3]), d.weight(3, 4)
    return tf.cond(d.fed(True, []), lambda: x * (row @ kernel), lambda: x)


DISPROVED = [
    broadcast_from_one_row,
    microbatches_that_share_a_row,
    rows_of_the_next_example,
    the_last_step_of_an_empty_sequence,
    a_size_that_happens_to_be_the_batchs,
    a_higher_rank_than_assumed,
    a_batch_of_one_through_a_bare_squeeze,
    a_stack_of_matrices_of_unknown_rank,
    a_state_that_starts_as_one_row,
    rows_of_the_next_example_in_nested_control_flow,
    one_row_in_a_branch,
]


@pytest.fixture(autouse=True)
def v1_control_flow():
    with control_flow(1):
        yield


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (at % 3 > 0))
        for at, each in enumerate(DISPROVED)
    ],
)
@pytest.mark.quick_cases(1)
def test_auto_takes_the_loop_in_that_run_and_one_pass_points_to_it(build):
    data = Data()
    ys = per_example(build(data))
    check(ys, data, method="auto", reductions=build is broadcast_from_one_row, mixes=True)
    rows = tso.per_example_gradients(ys, tf.trainable_variables(), method="one_pass")
    message = r"expected \S+ \(\w+\).*method=.*loop"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(rows, data.feed)


def _looping(x, kernel):
    return tf.while_loop(
        lambda time, _: time < 2, lambda time, h: (time + 1, tf.sin(h @ kernel)), (0, x)
    )[1]


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.slow
def test_a_loop_in_a_branch(taken):
    data = Data()
    x, kernel = data.floats(2) * data.weight(2), data.weight(2, 2)
    ys = tf.cond(data.fed(taken, []), lambda: _looping(x, kernel), lambda: x)
    check(per_example(ys), data, method="auto", reductions=False, optimised=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_call_in_a_loop_of_a_model_that_has_a_loop(is_inside):
    data = Data()
    x, row, kernel = data.floats(2), data.fed(np.ones([1, 2]), [None, 2]), data.weight(2, 2)
    model = lambda: per_example(x * _looping(row, kernel))  # noqa: E731
    ys = model()

    def step(time, _):
        return time + 1, tso.per_example_gradients(model() if is_inside else ys, kernel)[0][1]

    (expected,) = tf.gradients(ys[1], kernel)
    _, found = tf.while_loop(lambda time, _: time < 1, step, (0, tf.zeros_like(kernel)))
    np.testing.assert_allclose(*run([found, expected], data.feed))


def test_a_run_that_confirms_the_guesses_does_not_enter_the_loop():
    data, passes = Data(), []
    hidden = data.floats(3) @ data.weight(3, 2)
    spy = tf.custom_gradient(lambda x: (x + 0, lambda g: _noted(g, passes)))
    ys = tso.declare_separable(spy(hidden)) * data.floats(2)
    run(tso.per_example_gradients(ys, tf.trainable_variables()), data.feed)
    assert len(passes) == 1


@pytest.mark.parametrize("has_residual", [True, False])
def test_no_loop_is_built_where_one_row_beside_a_mask_fails_the_forward_pass(has_residual):
    data = Data(batch=3 if has_residual else 1)
    x = data.floats(2, 3) * data.weight(3)
    masked = x + data.fed(data.random.randn(3, 1, 3), [None, 1, 3])
    flat = tf.reshape(masked, [-1, 3]) @ data.weight(3, 3)
    mixed = tf.reshape(flat, [tf.shape(x)[0], -1, 3])
    ys = per_example(tf.sin(mixed + x if has_residual else mixed))
    tso.per_example_gradients(ys, tf.trainable_variables())
    assert any("example_loop" in op.name for op in ys.graph.get_operations()) != has_residual
    check(ys, data, method="auto", reductions=False, mixes=not has_residual)


def _noted(gradient, passes):
    with tf.control_dependencies([tf.py_func(passes.append, [gradient], [])]):
        return tf.identity(gradient)


def test_the_rows_have_a_gradient_unless_the_run_took_the_loop():
    x, scale = tf.placeholder(tf.float32, [None, 1]), tf.placeholder(tf.float32, [None, 1])
    kernel = tf.Variable([[3.0]])
    (rows,) = tso.per_example_gradients(tf.square(x @ kernel) * scale, kernel)
    (curvature,) = tf.gradients(rows, kernel)
    assert run(curvature, {x: [[1], [2]], scale: [[1], [1]]}) == 2 * (1 + 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="took the loop"):
        run(curvature, {x: [[1]], scale: [[1], [1]]})


def test_blocks_of_another_axis_than_the_examples():
    data = Data(batch=2)
    steps = tf.transpose(data.floats(2, 2) * data.weight(2), [1, 0, 2])
    blocks = tf.space_to_batch_nd(steps, [2], [[0, 0]])
    check(
        per_example(tf.reshape(blocks, [2, -1])), data, method="auto", reductions=False, mixes=True
    )


@pytest.mark.skipif(not TF1, reason="later kernels refuse dilations, where this one ignores them")
def test_a_depthwise_convolution_with_dilations():
    data = Data(dtype=tf.float32)
    options = {"strides": [1] * 4, "padding": "SAME", "dilations": [1, 2, 2, 1]}
    ys = tf.nn.depthwise_conv2d_native(data.floats(5, 5, 2), data.weight(3, 3, 2, 1), **options)
    check(per_example(ys), data, method="auto", reductions=False)


@pytest.mark.skipif(TF1, reason="TensorFlow 1 has no grouped convolution on a CPU")
@pytest.mark.eager
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
@pytest.mark.parametrize("channels", [4, None])
def test_a_grouped_convolution(channels):
    random = np.random.RandomState(0)
    window = tf.Variable(np.float32(random.randn(2, 2, 2, 6)))

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([3, 4, 4, channels])])
    def step(x):
        ys = per_example(tf.nn.conv2d(x, window, 1, "SAME"))
        return tso.per_example_gradients(ys, window)[0][1], tf.gradients(ys[1], window)[0]

    np.testing.assert_allclose(*step(np.float32(random.randn(3, 4, 4, 4))), atol=1e-4)


@pytest.mark.skipif(TF_VERSION < (2, 18), reason="GatherNd has no policy for bad indices yet")
def test_an_index_that_gather_nd_ignores():
    data = Data()
    table, tuples = data.weight(3, 2), data.fed(np.int32([[0, 1], [0, 3], [2, -1]]), [None, 2])
    ys = tf.raw_ops.GatherNd(params=table, indices=tuples, bad_indices_policy="IGNORE")
    expected = np.zeros([3, 3, 2])
    expected[0, 0, 1] = 1
    np.testing.assert_array_equal(run(tso.per_example_gradients(ys, table), data.feed)[0], expected)


def test_a_declaration_does_not_make_rows_of_a_sparse_ops_inputs():
    data = Data(static=True)
    items = tf.reduce_sum(data.floats(2) * data.weight(2), 1)
    places, base = [[2], [0], [1]], data.floats()
    unknown = tf.raw_ops.ScatterNdNonAliasingAdd(input=base, indices=places, updates=items)
    known = tf.sparse.add(tf.SparseTensor(places, items, [3]), base)
    both = [per_example(tso.declare_separable(sums)) for sums in (unknown, known)]
    assert "by index" in tso.explain(both[0], tf.trainable_variables())[0].reason
    for ys in both:
        check(ys, data, method="auto", reductions=False, mixes=True)


def test_a_declaration_does_not_make_rows_of_a_weight():
    data = Data(static=True)
    multiply = tf.custom_gradient(
        lambda x, w: (x @ w, lambda g: (g @ tf.transpose(w), tf.transpose(x) @ g))
    )
    ys = tso.declare_separable(multiply(data.floats(3), 2 * data.weight(3, 3)))
    check(per_example(ys), data, method="auto", reductions=False)


def test_a_declaration_does_not_overrule_a_known_axis():
    data = Data()
    ys = tso.declare_separable(tf.cumsum(data.floats(3) * data.weight(3)))
    with pytest.raises(tso.ExamplesMixError, match="works across the examples"):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)


def test_declaring_a_name_that_tensorflow_does_not_know():
    with pytest.warns(tso.SafetyWarning, match="'Softmaks'.*perhaps 'Softmax'"):
        tso.declare_separable("Softmaks")
