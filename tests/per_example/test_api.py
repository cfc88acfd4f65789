import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, definition, per_example
from tests.per_example.models import dense, rnn
from tests.support import TF1, control_flow, needs_keras_2, run, session

METHODS = pytest.mark.parametrize("method", ["one_pass", "loop"])
FUNCTIONS = {
    "per_example_gradients": tso.per_example_gradients,
    "per_example_gradient_norms": tso.per_example_gradient_norms,
    "clipped_gradient_sum": lambda ys, xs, **more: tso.clipped_gradient_sum(ys, xs, 1.0, **more),
    "squared_gradient_sum": tso.squared_gradient_sum,
    "per_example_gradient_dots": lambda ys, xs, **more: tso.per_example_gradient_dots(
        ys, xs, xs, **more
    ),
}


@pytest.fixture
def model():
    data = Data()
    return data, per_example(dense(data, data.floats(3), 2)), tf.trainable_variables()


@pytest.mark.regression
@pytest.mark.skipif(not TF1, reason="TensorFlow 2 builds this map_fn with other control flow")
@METHODS
def test_what_map_fn_over_gradients_cannot_do(method):
    data = Data(dtype=tf.float32)
    kernel = data.weight(3, 2)
    ys = tf.reduce_sum(tf.tanh(data.floats(3) @ kernel), 1)
    with pytest.raises((tf.errors.OpError, ValueError, AttributeError, TypeError)):
        run(tf.map_fn(lambda y: tf.gradients(y, kernel)[0], ys), data.feed)
    check(ys, data, method=method, reductions=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_input(name, model):
    _, ys, xs = model
    with tf.Graph().as_default():
        foreign = tf.Variable(1.0)
    for arguments, options, message in [
        ((tf.reduce_mean(ys, name="mean"), xs), {}, "scalar 'mean:0'.*Reduction.NONE"),
        ((tf.cast(ys, tf.int32), xs), {}, "ys is .* int32"),
        (([ys], xs), {}, "ys is a list"),
        ((ys, []), {}, "xs is empty"),
        ((ys, [xs[0], None]), {}, r"xs\[1\] is a NoneType"),
        ((ys, [foreign]), {}, "different graphs"),
        ((ys, xs), {"method": "fast"}, "method is 'fast'.*one_pass"),
        ((ys, xs), {"unconnected_gradients": "nan"}, "unconnected_gradients is 'nan'"),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match=message):
            FUNCTIONS[name](*arguments, **options)


@pytest.mark.parametrize("clip_norm", [0, -1.0, np.nan, None, "1", [1.0], True])
def test_a_bad_clip_norm(clip_norm, model):
    with pytest.raises(tso.InvalidArgumentError, match="clip_norm is"):
        tso.clipped_gradient_sum(*model[1:], clip_norm)


def test_a_fed_clip_norm_is_checked_in_each_run(model):
    data, ys, xs = model
    sums = tso.clipped_gradient_sum(ys, xs, data.fed(np.float32(-1), None))
    with pytest.raises(tf.errors.InvalidArgumentError, match="positive number"):
        run(sums, data.feed)


def test_bad_vectors(model):
    _, ys, xs = model
    with pytest.raises(tso.InvalidArgumentError, match="vectors has 1 entries, but xs has 2"):
        tso.per_example_gradient_dots(ys, xs, xs[:1])
    with pytest.raises(tso.InvalidArgumentError, match=r"vectors\[0\] has the shape"):
        tso.per_example_gradient_dots(ys, xs, xs[::-1])
    for second in (xs[1], tf.stack([xs[1]] * 3)):
        with pytest.raises(tso.InvalidArgumentError, match=r"vectors\[1\] .* the same positive"):
            tso.per_example_gradient_dots(ys, xs, [tf.stack([xs[0]] * 2), second])


@METHODS
@pytest.mark.parametrize("batch, count", [(3, 2), (3, None), (0, 2), (1, 1)])
@pytest.mark.quick_cases(4)
def test_stacked_vectors(method, batch, count):
    data = Data(batch)
    table, kernel, tied = data.weight(5, 2), data.weight(2, 2, 3), data.weight(6, 6)
    hidden = tf.nn.conv1d(tf.gather(table, data.ids(5, 3)), kernel, 1, "VALID")
    hidden = tf.tanh(tf.reshape(hidden, [-1, 6]) @ tf.transpose(tied))
    ys = per_example(hidden) + tf.nn.l2_loss(table)
    xs = [table, kernel, tied, data.weight(2)]
    stacks = [data.random.randn(count or 4, *x.shape.as_list()) for x in xs[:3]]
    vectors = [data.fed(each, [count, *each.shape[1:]]) for each in stacks]
    dots = tso.per_example_gradient_dots(ys, xs, [*vectors, None], method=method)
    assert dots.shape.as_list() == [None, count]
    found, rows = run([dots, [definition(ys, xs[:3], i) for i in range(batch)]], data.feed)
    expected = [sum(map(np.tensordot, stacks, row, [2, 3, 2])) for row in rows]
    np.testing.assert_allclose(found, np.reshape(expected, [batch, count or 4]), atol=1e-12)


def test_a_loss_of_unknown_rank_that_turns_out_scalar():
    x, scale = tf.placeholder(tf.float32), tf.Variable(2.0)
    rows = tso.per_example_gradients(x * scale, scale, method="loop")
    np.testing.assert_allclose(run(rows, {x: [[1, 2], [3, 4]]}), [[3, 7]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Reduction.NONE"):
        run(rows, {x: 1})


@METHODS
def test_unconnected_variables(method, model):
    data, ys, xs = model
    xs = [xs[0], data.weight(4), tf.Variable(1)]
    assert tso.per_example_gradients(ys, xs, method=method)[1:] == [None, None]
    assert tso.squared_gradient_sum(ys, xs, method=method)[1:] == [None, None]
    zeros = tso.per_example_gradients(
        ys, xs, method=method, unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    np.testing.assert_array_equal(run(zeros[1], data.feed), np.zeros([3, 4]))


def test_a_fresh_slice_is_warned_of(model):
    _, ys, xs = model
    with pytest.warns(tso.SafetyWarning, match="none of xs.*'fresh:0'"):
        tso.per_example_gradients(ys, tf.identity(xs[0][0], "fresh"), unconnected_gradients="zero")


@METHODS
def test_tensors_as_xs(method):
    data = Data()
    x, kernel = data.floats(2, 3, unknown=[1]), data.weight(3, 2)
    doubled = 2 * kernel
    hidden = tf.transpose(tf.tensordot(x, doubled, 1), [1, 0, 2])
    ys = tf.transpose(per_example(hidden), [1, 0, 2])
    check(ys, data, [x, hidden, doubled, kernel, kernel], method)


@METHODS
def test_static_shapes(method):
    data = Data(batch=5, static=True)
    ys, xs = dense(data, data.floats(3), 2), tf.trainable_variables()
    assert [g.shape for g in tso.per_example_gradients(ys, xs, method=method)] == [
        [5, 3, 2],
        [5, 2],
    ]
    assert [g.shape for g in tso.clipped_gradient_sum(ys, xs, 1, method=method)] == [[3, 2], [2]]
    assert tso.per_example_gradient_norms(ys, xs, method=method).shape == [5]


def test_a_static_batch_of_one_needs_no_proof():
    data = Data(batch=1, static=True)
    hidden = dense(data, data.floats(3), 2)
    check(per_example(hidden * tf.reduce_mean(hidden, 0)), data)


@METHODS
def test_too_large_a_result_is_refused(method, model):
    data, ys, xs = model
    row = (3 * 2 + 2) * 8
    run(tso.per_example_gradients(ys, xs, method=method, max_bytes=3 * row), data.feed)
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_bytes=191.*clipped_gradient_sum"):
        run(tso.per_example_gradients(ys, xs, method=method, max_bytes=3 * row - 1), data.feed)
    table = tf.get_variable("table", [50000, 1000])
    with pytest.raises(tso.InvalidArgumentError, match="12,800,000,000 bytes"):
        tso.per_example_gradients(tf.gather(table, [0] * 64), table, method=method)


@needs_keras_2
@METHODS
def test_a_graph_that_a_session_has_run(method):
    data = Data(batch=2)
    with control_flow(1):
        ys = tf.nn.dynamic_rnn(rnn.BasicRNNCell(9), data.floats(3, 2), dtype=data.dtype)[0]
        xs = tf.trainable_variables()
        with session() as opened:
            before = opened.run(ys, data.feed)
            opened.run(tso.per_example_gradient_norms(ys, xs, method=method), data.feed)
            rows = tso.per_example_gradients(ys, xs, method=method)
            after, rows, last = opened.run([ys, rows, definition(ys, xs, 1)], data.feed)
    np.testing.assert_array_equal(after, before)
    for stack, expected in zip(rows, last):
        np.testing.assert_allclose(stack[1], expected)


@METHODS
@pytest.mark.parametrize("version", [1, 2])
def test_inside_the_callers_loop_and_cond(method, version):
    data = Data()
    x, kernel = data.floats(3), data.weight(3, 2, use_resource=True)

    def norms():
        return tso.per_example_gradient_norms(tf.square(x @ kernel), kernel, method=method)

    expected = norms()
    with control_flow(version):
        chosen = tf.cond(data.fed(True, []), norms, lambda: tf.zeros_like(expected))
        step = lambda i, total: (i + 1, total + norms())  # noqa: E731
        _, twice = tf.while_loop(lambda i, _: i < 2, step, (0, tf.zeros_like(expected)))
    expected, chosen, twice = run([expected, chosen, twice], data.feed)
    np.testing.assert_allclose([chosen, twice / 2], [expected, expected])


def test_the_loss_of_a_graph_that_is_not_the_default(model):
    data, ys, xs = model
    with tf.Graph().as_default():
        norms = tso.per_example_gradient_norms(ys, xs)
    assert run(norms, data.feed).shape == (3,)


def test_no_warning_and_no_log_line(model, caplog):
    data, ys, xs = model
    tf.logging.set_verbosity(tf.logging.WARN)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            for function in FUNCTIONS.values():
                function(ys, xs)
    finally:
        tf.logging.set_verbosity(tf.logging.ERROR)
    assert not caplog.text
