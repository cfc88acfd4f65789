"""Loops over the examples, such as `map_fn` on a batch."""

import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example, quick_only
from tests.per_example.compiling import Replayed, check_compiled
from tests.support import TF1, control_flow, needs_tf2, run


@pytest.fixture(params=[1, 2])
def version(request):
    with control_flow(request.param):
        yield request.param


def weight(d, *shape):
    return d.weight(*shape, use_resource=True)


def hidden(d):
    return tf.sin(d.floats(3) @ weight(d, 3, 3))


def by_hand(step, x, count=None, size=None, join="stack", carries=0.0):
    """`step(i, carried)` returns row `i`, and what it carries on."""
    count = tf.shape(x)[0] if count is None else count

    def body(i, rows, carried):
        row, carried = step(i, carried)
        return i + 1, rows.write(i, row), carried

    rows = tf.TensorArray(x.dtype, count if size is None else size)
    start = 0, rows, tf.constant(carries, x.dtype)
    return getattr(tf.while_loop(lambda i, *_: i < count, body, start)[1], join)()


def check_without_a_doubt(ys, data):
    with warnings.catch_warnings():
        warnings.simplefilter("error", tso.SafetyWarning)
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0, method="one_pass")
    check(ys, data, reductions=False)


def augmentation(d):
    def augment(image):
        image = tf.image.random_flip_left_right(tf.random_crop(image, [3, 3, 2]))
        return tf.image.per_image_standardization(image)

    return tf.nn.conv2d(tf.map_fn(augment, d.floats(4, 4, 2)), weight(d, 2, 2, 2, 2), 1, "SAME")


def weights_before_inside_and_after(d):
    kernel, table = weight(d, 3, 3), weight(d, 5, 3)

    def of_example(given):
        row, ids = given
        ordered = tf.gather(row, tf.argsort(row)) + tf.gather(table, tf.unique(ids)[0][0])
        return tf.sin(ordered[None] @ kernel)[0], tf.reduce_max(row[:, None] * kernel)

    rows, largest = tf.map_fn(of_example, (hidden(d), d.ids(5, 2)), (d.dtype, d.dtype))
    return rows @ kernel * largest[:, None]


def python_function_in_two_maps(d):
    rolled = tf.map_fn(lambda row: tf.py_func(np.sort, [row], row.dtype), d.floats(3))
    return tf.map_fn(tf.cumsum, tf.reshape(rolled, [-1, 3]) @ weight(d, 3, 2))


def over_the_positions(d):
    x, kernel = hidden(d), weight(d, 3)
    return tf.map_fn(lambda i: tf.cumsum(x[i] * kernel), tf.range(tf.shape(x)[0]), d.dtype)


def written_by_hand(d):
    x, other, scale = hidden(d), d.floats(2, 3), weight(d)

    def step(i, total):
        row = tf.gather(x, i)[::-1] * scale + other[i, 1, : tf.shape(x)[1]]
        return row, total + tf.reduce_sum(row)

    return by_hand(step, x)


def appended(d):
    x = hidden(d)

    def body(i, rows):
        return i + 1, rows.write(rows.size(), tf.sort(x[i]))

    start = 0, tf.TensorArray(x.dtype, 0, dynamic_size=True)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, start)[1].stack()


def concatenated_slices(d):
    x, kernel = hidden(d), weight(d, 3, 2)
    return by_hand(lambda i, c: (tf.reshape(x[i : i + 1], [1, 3]) @ kernel, c), x, join="concat")


def over_flattened_steps(d):
    kernel = weight(d, 3)
    steps = tf.map_fn(lambda row: tf.cumsum(row * kernel), tf.reshape(d.floats(2, 3), [-1, 3]))
    return tf.reshape(steps, [-1, 6])


def with_a_loop_and_a_cond_inside(d):
    kernel = weight(d, 3, 3)

    def of_example(steps):
        last = tf.scan(lambda h, x: tf.sin(h @ kernel + x), steps[:, None])[-1, 0]
        return tf.cond(last[0] > 0, lambda: last, lambda: -last)

    return tf.map_fn(of_example, d.floats(2, 3))


def in_a_loop(d):
    kernel = weight(d, 3)

    def step(time, h):
        return time + 1, tf.map_fn(lambda row: tf.sin(row[::-1] * kernel), h)

    return tf.while_loop(lambda time, _: time < 2, step, (0, d.floats(3)), maximum_iterations=2)[1]


def in_a_branch(d):
    x, kernel = hidden(d), weight(d, 3)
    return tf.cond(d.fed(True, []), lambda: tf.map_fn(lambda r: r[::-1] * kernel, x), lambda: x)


def over_the_steps_of_all_examples(d):
    kernel = weight(d, 3, 3)
    steps = tf.map_fn(lambda x: tf.sin(x @ kernel), tf.transpose(d.floats(3, 3), [1, 0, 2]))
    return tf.transpose(steps, [1, 0, 2])


SEPARATE = {
    model.__name__: model
    for model in (
        augmentation,
        weights_before_inside_and_after,
        python_function_in_two_maps,
        over_the_positions,
        written_by_hand,
        appended,
        concatenated_slices,
        over_flattened_steps,
        with_a_loop_and_a_cond_inside,
        in_a_loop,
        in_a_branch,
        over_the_steps_of_all_examples,
    )
}


@pytest.mark.parametrize("name", quick_only(["weights_before_inside_and_after"], SEPARATE))
@pytest.mark.quick_cases(1)
def test_one_pass_and_clipping(name, version):
    if (name, version) == ("appended", 2) and TF1:
        pytest.skip("TensorFlow 1 grows a list in a cond")
    data = Data(dtype=tf.float32)
    check_without_a_doubt(per_example(SEPARATE[name](data)), data)


@needs_tf2
@pytest.mark.slow
def test_one_pass_under_xla():
    check_compiled(lambda d: per_example(in_a_loop(d)), Replayed(dtype=tf.float32), "one_pass")


@needs_tf2
@pytest.mark.parametrize("static", [False, True])
def test_the_loop_that_vectorized_map_falls_back_to(static):
    data = Data(static=static, dtype=tf.float32)
    given = hidden(data), data.floats(3)
    rows = tf.vectorized_map(lambda pair: tf.math.cumulative_logsumexp(pair[0] * pair[1]), given)
    assert any("While" in op.type for op in rows.graph.get_operations())
    check_without_a_doubt(per_example(rows), data)


def test_a_mean_of_mapped_losses_is_taken_apart(version):
    data = Data(dtype=tf.float32)
    losses = tf.map_fn(lambda row: tf.sort(row)[0], hidden(data))
    np.testing.assert_allclose(
        *run([tso.per_example_losses(tf.reduce_mean(losses)), losses], data.feed), rtol=1e-6
    )


def _through_a_variable(x):
    last = tf.Variable(0.0, trainable=False, use_resource=True)

    def step(row):
        before = last.read_value()
        with tf.control_dependencies([before]), tf.control_dependencies([last.assign(row[0])]):
            return row + before

    return tf.map_fn(step, x)


def _with_a_custom_gradient(x):
    scaled = tf.custom_gradient(lambda row: (tf.identity(row), lambda g: g * tf.reduce_max(x)))
    return tf.map_fn(scaled, x)


def _until_a_positive_row(x):
    def body(i, rows):
        return i + 1, rows.write(i, x[i])

    start = 0, tf.TensorArray(x.dtype, tf.shape(x)[0], element_shape=[3])
    return tf.while_loop(lambda i, _: (i < tf.shape(x)[0]) & (x[i, 0] < 0), body, start)[1].stack()


def _reading_the_last_result(x):
    def body(i, rows):
        return i + 1, rows.write(i, x[i] + tf.cond(i > 0, lambda: rows.read(i - 1), lambda: x[i]))

    start = 0, tf.TensorArray(x.dtype, tf.shape(x)[0], clear_after_read=False)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, start)[1].stack()


def _centred(x):
    mean = tf.reduce_mean(x, 0)
    return tf.map_fn(lambda row: row - mean, x)


def _positives(x):
    return tf.reduce_sum(tf.cast(x[:, 0] > 0, tf.int32))


MIXING = {
    "a scan": lambda x: tf.scan(tf.add, x, tf.zeros([3])),
    "a carried sum": lambda x: by_hand(lambda i, c: (x[i] + c, c + x[i, 0]), x),
    "the row before": lambda x: by_hand(lambda i, c: (x[i - 1], c), x),
    "its own row and the first": lambda x: by_hand(lambda i, c: (x[i] * x[0], c), x),
    "two rows": lambda x: by_hand(lambda i, c: (tf.reduce_sum(x[i : i + 2], 0), c), x),
    "the rows so far": lambda x: by_hand(lambda i, c: (tf.reduce_sum(x[: i + 1], 0), c), x),
    "a column": lambda x: by_hand(lambda i, c: (tf.gather(x, i, axis=1), c), x),
    "a mean inside": lambda x: tf.map_fn(lambda row: row - tf.reduce_mean(x, 0), x),
    "a mean outside": _centred,
    "reversed rows": lambda x: tf.map_fn(tf.add_n, [x, x[::-1]], x.dtype),
    "positions from 1": lambda x: tf.map_fn(lambda i: x[i], tf.range(1, tf.shape(x)[0]), x.dtype),
    "a map in a map": lambda x: tf.map_fn(
        lambda a: tf.map_fn(lambda b: tf.tensordot(a, b, 1), x), x
    ),
    "a count of values": lambda x: by_hand(lambda i, c: (x[i], c), x, _positives(x)),
    "steps left out": lambda x: by_hand(lambda i, c: (x[i], c), x, _positives(x), tf.shape(x)[0]),
    "ragged pieces": lambda x: by_hand(lambda i, c: (x[i][x[i] > 0], c), x, join="concat"),
    "an early end": _until_a_positive_row,
    "the last result": _reading_the_last_result,
    "a variable": _through_a_variable,
    "a custom gradient": _with_a_custom_gradient,
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.quick_cases(25)
def test_a_loop_that_mixes_is_refused(name, version):
    ys = per_example(MIXING[name](hidden(Data(dtype=tf.float32))))
    assert tso.explain(ys, tf.trainable_variables())[0].method == "loop"
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)


@pytest.mark.parametrize(
    "step, doubt",
    [
        (lambda x, i: x[i] * tf.to_float(i), "position"),
        (lambda x, i: x[i] / tf.to_float(tf.shape(x)[0]), "size of the batch"),
    ],
)
def test_a_step_that_knows_its_place_is_warned_of(step, doubt, version):
    x = Data(dtype=tf.float32).floats(3)
    ys = by_hand(lambda i, c: (step(x, i), c), x) * tf.Variable(1.0)
    with pytest.warns(tso.SafetyWarning, match=doubt):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0, method="one_pass")


def test_a_weight_whose_steps_also_serve_a_total_takes_the_loop():
    data = Data(dtype=tf.float32)
    x, scale = data.floats(3), weight(data)

    def body(i, rows, total):
        return i + 1, rows.write(i, x[i] * scale), total * scale

    start = 0, tf.TensorArray(x.dtype, tf.shape(x)[0]), x
    with control_flow(1 if TF1 else 2):
        _, rows, total = tf.while_loop(lambda i, *_: i < tf.shape(x)[0], body, start)
        assert tso.explain(rows.stack() + total, scale)[0].method == "loop"
