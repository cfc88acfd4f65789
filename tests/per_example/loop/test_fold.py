"""Where, when and on what `fold_examples` may be called, and what it costs.

Tests that choose no control flow version get v1 on TensorFlow 1 and v2 on TensorFlow 2.
"""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import function

import tfsafeops as tso
from tests import hazards
from tests.per_example.loop.rows import check_rows, flat, looped_rows, trainable
from tests.support import control_flow, needs_tf2, peak_bytes, run, session, weight
from tfsafeops._per_example.loop import fold_examples

STEPS = np.random.RandomState(0).normal(size=[4, 3, 2]).astype(np.float32)
W = np.float32([0.3, -0.7])


def recurrent_losses(w, steps=STEPS):
    """Return one loss for each index on axis 1 of `steps`."""
    states = tf.scan(lambda h, x: tf.tanh(h * w + x), steps * w)
    return tf.reduce_sum(tf.square(states), [0, 2])


def known_weight():
    return tf.get_variable("w", initializer=W)


def numpy_rows():
    """The rows of `recurrent_losses(W)`, by the complex-step derivative."""
    w = W + 1e-20j * np.eye(2)[:, None]
    h = STEPS[0] * w
    total = h**2
    for x in STEPS[1:]:
        h = np.tanh(h * w + x * w)
        total += h**2
    return total.sum(2).imag.T / 1e-20


def defined_rows(ys, xs):
    return tf.stack([flat(tf.gradients(ys[i], xs)) for i in range(3)])


def assert_close(found, expected):
    assert np.any(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_tiny_batches(either_control_flow):
    steps = tf.placeholder(tf.float32, [4, None, 2])
    ys = recurrent_losses(known_weight(), steps)
    initial = {"seen": tf.constant(0), "total": (tf.zeros([2]),)}

    def step(_, row, state):
        return {"seen": state["seen"] + 1, "total": (state["total"][0] + row[0],)}

    folded = fold_examples(ys, trainable(), initial, step)
    with session() as opened:
        for count in (0, 1, 3):
            found = opened.run(folded, {steps: STEPS[:, :count]})
            assert found["seen"] == count
            np.testing.assert_allclose(found["total"][0], numpy_rows()[:count].sum(0), rtol=1e-5)


@pytest.mark.parametrize("dtype, tolerance", [("float16", 1e-2), ("float64", 1e-13)])
def test_other_dtypes_and_unknown_ranks(dtype, tolerance):
    steps = tf.placeholder(dtype)
    ys = recurrent_losses(tf.get_variable("w", initializer=W.astype(dtype)), steps)
    found = run(looped_rows(ys, trainable()), {steps: STEPS})
    np.testing.assert_allclose(found, numpy_rows(), rtol=tolerance)


def test_rows_may_be_sparse_or_none():
    table, blocked = weight("table", 5, 2), weight("blocked", 2)
    ys = tf.reduce_sum(tf.square(tf.gather(table, [4, 0, 4])) * tf.stop_gradient(blocked), 1)
    kinds = []

    def step(_, row, count):
        kinds.extend(map(type, row))
        return count + tf.size(row[0].indices)

    assert run(fold_examples(ys, trainable(), tf.constant(0), step)) == 9
    assert kinds == [tf.IndexedSlices, type(None)]


def test_fed_intermediate_values_and_tensors_as_xs(v1_control_flow):
    w = weight("w", 2)
    hidden = tf.tanh(tf.placeholder(tf.float32, STEPS.shape) * w)
    ys = recurrent_losses(w, hidden)
    check_rows(looped_rows(ys, [hidden]), ys, [hidden], {hidden: STEPS})


def test_side_effects_in_the_forward_loop_happen_once():
    w, calls = weight("w", 2), []
    counter = tf.get_variable("counter", initializer=0.0, trainable=False, use_resource=True)

    def step(h, x):
        noted = tf.numpy_function(lambda v: calls.append(v) or v, [x], tf.float32)
        with tf.control_dependencies([h]):
            return h * w + tf.reshape(noted, x.shape) * counter.assign_add(1.0)

    ys = tf.reduce_sum(tf.scan(step, STEPS, tf.zeros([3, 2]), parallel_iterations=1)[-1], 1)
    found = looped_rows(ys, trainable())
    with session() as opened:
        rows, value = opened.run([found, w])
        assert opened.run(counter) == len(calls) == 4
    assert_close(rows, 3 * value**2 * STEPS[0] + 2 * value * 2 * STEPS[1] + 3 * STEPS[2])


def test_several_calls_on_a_graph_that_has_run(v1_control_flow):
    ys = recurrent_losses(known_weight())
    with session() as opened:
        first = looped_rows(ys, trainable())
        opened.run(first)
        assert_close(opened.run([first, looped_rows(ys, trainable())]), [numpy_rows()] * 2)


def test_hessian_rows():
    w = weight("w", 3)
    scaled = tf.cond(w[0] < 9, lambda: tf.sin(w), lambda: w)
    (ys,) = tf.gradients(tf.reduce_logsumexp(scaled * tf.reduce_sum(w * w)), w)
    check_rows(looped_rows(ys, trainable()), ys, trainable())


def test_rows_without_v1_control_flow_can_be_differentiated():
    w = weight("w", 2)
    ys = tf.reduce_sum(tf.tanh(STEPS[0] * w), 1)
    rows = [looped_rows(ys, trainable()), defined_rows(ys, [w])]
    assert_close(*run([tf.gradients(tf.square(one), w) for one in rows]))


def test_rows_through_a_v1_loop_refuse_a_gradient(v1_control_flow):
    w = weight("w", 2)
    rows = looped_rows(recurrent_losses(w), trainable())
    with pytest.raises(LookupError, match="through v1 loops"):
        tf.gradients(rows, w)


@pytest.mark.parametrize("model_is_inside", [False, True])
def test_in_a_cond(model_is_inside):
    w, wanted = known_weight(), tf.placeholder(tf.bool, [])
    ys = recurrent_losses(w)
    found = tf.cond(
        wanted,
        lambda: looped_rows(recurrent_losses(w) if model_is_inside else ys, trainable()),
        lambda: tf.zeros([3, 2], tf.float64),
    )
    with session() as opened:
        assert_close(opened.run(found, {wanted: True}), numpy_rows())
        assert not opened.run(found, {wanted: False}).any()


@pytest.mark.parametrize("model_is_inside", [False, True])
def test_in_a_loop(model_is_inside):
    w = known_weight()
    ys = recurrent_losses(w)

    def scaled_rows(scale):
        return scale * looped_rows(recurrent_losses(w) if model_is_inside else ys, trainable())

    scales = np.arange(1.0, 9.0)
    assert_close(run(tf.map_fn(scaled_rows, scales)), scales[:, None, None] * numpy_rows())


def test_through_the_element_of_an_enclosing_stock_map(v1_control_flow):
    losses = tf.reduce_sum(tf.sin(STEPS * known_weight()), 2)
    found = tf.map_fn(lambda ys: looped_rows(ys, trainable()), losses, tf.float64)
    assert_close(run(found), np.cos(STEPS * W) * STEPS)


def test_a_v1_model_while_v2_control_flow_is_on():
    w = weight("w", 2)
    with control_flow(1):
        _, h = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.sin(h * w)), (0, STEPS[0]))
    ys = tf.reduce_sum(h, 1)
    with control_flow(2):
        found = looped_rows(ys, trainable())
        with pytest.raises(tso.UnsupportedGraphError, match="v1 loop, .* outside it"):
            tf.cond(ys[0] > 0, lambda: looped_rows(ys, trainable()), lambda: found)
    check_rows(found, ys, trainable())


def test_a_defun_under_either_control_flow(either_control_flow):
    product = function.Defun(tf.float32, tf.float32, func_name="Product")(lambda a, b: a * b)
    ys = tf.reduce_sum(tf.reshape(product(STEPS[0], known_weight()), [3, 2]), 1)
    assert_close(run(looped_rows(ys, trainable())), STEPS[0])


def test_imported_models_and_exported_rows(v1_control_flow):
    tf.add_to_collection("ys", recurrent_losses(known_weight()))
    model = tf.train.export_meta_graph()
    with tf.Graph().as_default():
        tf.train.import_meta_graph(model)
        tf.add_to_collection("rows", looped_rows(tf.get_collection("ys")[0], trainable()))
        with_rows = tf.train.export_meta_graph()
    with tf.Graph().as_default():
        tf.train.import_meta_graph(with_rows)
        assert_close(run(tf.get_collection("rows")[0]), numpy_rows())


@needs_tf2
@pytest.mark.eager
def test_in_a_function():
    w = tf.Variable(W, use_resource=True)
    inner = tf.function(lambda steps: recurrent_losses(w, steps), autograph=False)

    @tf.function(autograph=False)
    def both(steps):
        ys = inner(tf.nn.dropout(steps * w, rate=0.2))
        return looped_rows(ys, [tf.convert_to_tensor(w.handle)]), defined_rows(ys, [w])

    assert_close(*both(tf.constant(STEPS)))


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("method", ["loop", "auto"])
@pytest.mark.parametrize("api", [tf, tso], ids=["tf", "tso"])
def test_in_a_map_in_a_function_with_uses_before_and_in_the_body(api, method):
    w = tf.Variable(W, use_resource=True)

    def rows(h):
        return tso.per_example_gradients(tf.reduce_sum(h * w, 1), w, method=method)[0]

    assert_close(tf.function(lambda: api.map_fn(rows, STEPS * w))(), 2 * W * STEPS)


def test_a_loop_before_the_enclosing_loop_is_refused(v1_control_flow):
    losses = recurrent_losses(weight("w", 2))
    with pytest.raises(tso.UnsupportedGraphError, match="after the loop"):
        tf.map_fn(lambda scale: looped_rows(losses * scale, trainable()), tf.ones([2]))


def test_nested_loops_on_other_devices(v1_control_flow):
    with tf.device("/cpu:1"):
        w = weight("w", 2)

    def step(h, x):
        with tf.device("/cpu:0"):
            h = tf.tanh(h + x)
        with tf.device("/cpu:1"):
            return tf.map_fn(lambda row: row * tf.sin(row * w), h)

    ys = tf.reduce_sum(tf.scan(step, STEPS), [0, 2])
    with tf.device("/cpu:0"):
        found = looped_rows(ys, trainable())
    assert_close(*run([found[-1], flat(tso.gradients(ys[-1], [w]))]))


def test_the_graph_does_not_grow_with_the_batch():
    def size(batch):
        with tf.Graph().as_default() as graph:
            steps = tf.placeholder(tf.float32, [4, batch, 2])
            looped_rows(recurrent_losses(weight("w", 2), steps), trainable())
            built = graph.as_graph_def()
        return len(built.node) + sum(len(function.node_def) for function in built.library.function)

    assert size(2) == size(200)


def test_no_loop_holds_a_wide_sum():
    w = weight("w", 2)

    def fan_out(h):
        return tf.sin(h) * tf.cos(h) * tf.tanh(h) * tf.exp(h)

    ys = tf.reduce_sum(fan_out(tf.scan(lambda h, x: fan_out(h) * x * w, STEPS)), [0, 2])
    assert hazards.wide_sums_in_loops(tf.gradients(ys, w))
    assert not hazards.wide_sums_in_loops(looped_rows(ys, trainable()))


def test_memory_stays_within_twice_a_plain_step():
    w = weight("w", 512)
    ys = recurrent_losses(w, tf.random_normal([16, 24, 512]))
    plain = tf.gradients(ys, w)
    total = fold_examples(ys, trainable(), tf.zeros([512]), lambda _, row, old: old + row[0] ** 2)
    assert 16 * 24 * 512 * 4 < peak_bytes(total) < 2 * peak_bytes(plain)
