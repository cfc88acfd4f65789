"""Where examples mix or an op is not understood, "auto" is still exact, and says so."""

import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example
from tests.per_example.models import cross_entropy, dense, rnn
from tests.support import control_flow, needs_keras_2


@tf.custom_gradient
def clip_gradient(x):
    return tf.identity(x), lambda gradient: tf.clip_by_value(gradient, -0.1, 0.1)


@tf.custom_gradient
def normalise_gradient(x):
    return tf.identity(x), lambda gradient: gradient / (tf.norm(gradient) + 1)


def straight_through(x):
    with tf.get_default_graph().gradient_override_map({"Sign": "Identity"}):
        return tf.sign(x)


def centred(x):
    return x - tf.reduce_mean(x, 0, name="batch_mean")


def mixup(x):
    return 0.7 * x + 0.3 * tf.gather(x, tf.roll(tf.range(tf.shape(x)[0]), 1, 0))


MIXERS = {
    "batch_mean": centred,
    "batch_norm": lambda x: tf.layers.batch_normalization(x, training=True),
    "mixup": mixup,
    "attention_across_the_batch": lambda x: tf.nn.softmax(x @ tf.transpose(x)) @ x,
    "custom_gradient": normalise_gradient,
    "overridden_gradient": straight_through,
    "unknown_op": lambda x: tf.dynamic_stitch([[1, 2, 0]], [x]),
}


def sandwich(data, middle):
    """Return the losses, and the variables before and after `middle`."""
    hidden = middle(tf.tanh(dense(data, data.floats(3), 4)))
    losses = per_example(dense(data, hidden, 2))
    return losses, tf.trainable_variables()[:2], tf.trainable_variables()[-2:]


def methods(ys, xs):
    return {entry.method for entry in tso.explain(ys, xs)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_keras_2] * (name == "batch_norm")) for name in MIXERS]
)
def test_only_the_layers_before_the_op_fall_back(name):
    data = Data()
    ys, before, after = sandwich(data, MIXERS[name])
    assert (methods(ys, before), methods(ys, after)) == ({"loop"}, {"one_pass"})
    with pytest.raises(tso.UnsupportedGraphError, match='method="auto"'):
        tso.per_example_gradients(ys, before, method="one_pass")
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(ys, after, 1.0)
    check(ys, data, method="auto", mixes=True, reductions=name == "batch_mean")


@pytest.mark.parametrize("constants", [False, True])
def test_in_batch_negatives(constants):
    data = Data()
    inputs = [tf.constant(data.random.randn(3, 4)) if constants else data.floats(4) for _ in "ab"]
    queries, documents = (x @ data.weight(4, 3) for x in inputs)
    scores = tf.matmul(queries, documents, transpose_b=True)
    ys = cross_entropy(scores, tf.range(tf.shape(scores)[0]))
    assert [entry.method for entry in tso.explain(ys, tf.trainable_variables())] == [
        "one_pass",
        "loop",
    ]
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    check(ys, data, method="auto", reductions=False, mixes=True)


@pytest.mark.slow
@needs_keras_2
def test_a_batch_mean_after_a_v1_loop_with_dropout():
    data = Data()
    with control_flow(1):
        cell = rnn.DropoutWrapper(rnn.GRUCell(3), output_keep_prob=0.7)
        hidden, _ = tf.nn.dynamic_rnn(cell, data.floats(3, 2), dtype=data.dtype)
        ys = per_example(dense(data, centred(hidden), 2))
        check(ys, data, method="auto", reductions=False, mixes=True)


def test_hessian_rows():
    data = Data()
    w = data.weight(3)
    (slope,) = tf.gradients(tf.reduce_sum(tf.tanh(data.floats(3) * w * w[::-1])), w)
    check(slope, data, method="auto", reductions=False, mixes=True)


@pytest.mark.parametrize("batch", [0, 1, 3])
@pytest.mark.quick_cases(1)
def test_the_loop_gives_every_reduction(batch):
    data = Data(batch)
    hidden = tf.gather(data.weight(4, 3, use_resource=True), data.ids(4, 2))
    check(per_example(dense(data, hidden, 2)), data, method="loop")


@pytest.mark.slow
def test_real_and_complex_weights_through_a_complex_matmul():
    data = Data()
    x = tf.complex(data.floats(3), data.floats(3))
    parts = tf.complex(data.weight(3, 2), data.weight(3, 2))
    whole = tf.Variable(data.random.randn(2, 2) + 1j * data.random.randn(2, 2))
    check(tf.abs(x @ parts @ whole), data, method="auto")


def test_a_fallback_warns_once_and_names_the_op_and_the_cost():
    ys, before, after = sandwich(Data(), centred)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tso.per_example_gradients(ys, after)
        tso.per_example_gradients(ys, before, method="loop")
        assert not [each for each in caught if each.category is tso.FallbackWarning]
        tso.per_example_gradients(ys, before + after)
        tso.per_example_gradient_norms(ys, before)
    (warning,) = [each for each in caught if each.category is tso.FallbackWarning]
    assert "'batch_mean' (Mean)" in str(warning.message)
    assert "backward pass for each example" in str(warning.message)
    assert warning.filename == __file__


def test_explain_prints_a_line_for_each_x_and_builds_nothing(graph):
    ys, before, after = sandwich(Data(), centred)
    unused = tf.Variable(1.0, name="unused")
    size = len(graph.get_operations())
    first, second, third = str(tso.explain(ys, [before[0], after[0], unused])).splitlines()
    assert first.split()[:2] == [before[0].name, "loop"] and "batch_mean" in first
    assert second.split()[:2] == [after[0].name, "one_pass"]
    assert third.split()[:2] == ["unused:0", "unconnected"]
    assert len(graph.get_operations()) == size


@tf.RegisterGradient("DoubledForATest")
def _doubled(op, gradient):
    return 2 * gradient


def doubled(x):
    tso.declare_separable("DoubledForATest", elementwise=True)
    with tf.get_default_graph().gradient_override_map({"Identity": "DoubledForATest"}):
        return tf.transpose(tf.identity(tf.transpose(x)))


@pytest.mark.parametrize(
    "middle", [lambda x: tso.declare_separable(clip_gradient(x)), doubled], ids=["op", "name"]
)
def test_a_declared_gradient_takes_one_pass(middle):
    data = Data()
    check(sandwich(data, middle)[0], data)


@pytest.mark.slow
def test_a_declared_gradient_of_a_weight_takes_one_pass():
    data = Data()
    kernel = clip_gradient(data.weight(3, 4) * 1)
    ys = per_example(data.floats(3) @ kernel)
    assert methods(ys, tf.trainable_variables()) == {"loop"}
    tso.declare_separable(kernel)
    check(ys, data)


@pytest.mark.parametrize("target", [3, None, clip_gradient])
def test_declaring_what_is_no_op(target):
    with pytest.raises(tso.InvalidArgumentError, match="names no op"):
        tso.declare_separable(target)


HIDDEN_MIXING = {
    "stopped_gradient": lambda x, h: h - tf.stop_gradient(tf.reduce_mean(h, 0)),
    "normalised_inputs": lambda x, h: h / tf.reduce_max(x),
    "batch_wide_condition": lambda x, h: (
        h * tf.cond(tf.reduce_any(x > 2), lambda: np.float64(1), lambda: np.float64(2))
    ),
    "count_over_the_batch": lambda x, h: h / tf.cast(tf.size(tf.where(x > 0)), h.dtype),
    "longest_as_a_value": lambda x, h: h * tf.cast(tf.reduce_max(tf.argmax(x, 1)), h.dtype),
    "default_of_a_placeholder": lambda x, h: h * tf.placeholder_with_default(centred(x), x.shape),
    "python_function": lambda x, h: h * tf.reshape(tf.py_func(np.flipud, [x], x.dtype), [-1, 3]),
}


@pytest.mark.parametrize("name", HIDDEN_MIXING)
def test_mixing_that_no_gradient_follows_still_stops_clipping(name):
    data = Data()
    x = data.floats(3)
    ys = per_example(HIDDEN_MIXING[name](x, x @ data.weight(3, 3)))
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    check(ys, data, reductions=False, mixes=True)


def _tokens(shape, declared):
    return lambda d: tf.reduce_sum(d.fed(np.ones(shape), declared))


def _one_or_two(predicate):
    return lambda d: tf.cond(predicate(d.ids(3)), lambda: np.float64(1), lambda: np.float64(2))


BATCH_WIDE_FACTORS = {
    "mask_of_unknown_rank": _tokens([3, 5], None),
    "mask_before_microbatches": _tokens([6], [6]),
    "time_major_mask": _tokens([5, 3], [5, 3]),
    "any_label": _one_or_two(lambda labels: tf.reduce_any(labels > 0)),
    "largest_label": _one_or_two(lambda labels: tf.reduce_max(labels) > 1),
}


@pytest.mark.parametrize("name", BATCH_WIDE_FACTORS)
def test_a_statistic_of_an_input_that_has_no_other_use_stops_clipping(name):
    data = Data(static=True)
    ys = data.floats(3) @ data.weight(3, 3) / BATCH_WIDE_FACTORS[name](data)
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)


def test_one_row_that_is_broadcast_after_a_cond():
    data = Data()
    x, row = data.floats(3), data.weight(1, 3)
    with control_flow(1):
        chosen = tf.cond(data.fed(True, []), lambda: tf.identity(row), lambda: x)
        check(per_example(x * chosen), data, method="auto", reductions=False)


def test_a_fed_tensor_can_be_declared_shared():
    data = Data()
    prototypes = data.fed(data.random.randn(5, 4), [None, 4])
    ys = per_example(tf.matmul(data.floats(3), prototypes @ data.weight(4, 3), transpose_b=True))
    with pytest.raises(tso.ExamplesMixError, match="declare_separable"):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    tso.declare_separable(prototypes)
    check(ys, data)
