"""The compiled kernel gives what the portable path does, on each instruction set of this CPU."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfsafeops as tso
from tests.layers.reference import (
    BATCH,
    FEATURES,
    KINDS,
    PRESENT,
    STEPS,
    assert_all_close,
    fed,
    load,
    normal,
    numpy_layer,
    our_layer,
    quick_session,
    random_weights,
    uses_kernel,
    weighted_sum,
)
from tests.layers.test_per_example import assert_rows_are_exact, losses
from tests.support import control_flow, instruction_sets, needs_keras_2, needs_kernel, session

pytestmark = [needs_kernel, needs_keras_2]
slow = pytest.mark.slow

X = normal(BATCH, STEPS, FEATURES)
TOLERANCES = {"float32": 3e-4, "float64": 1e-10}
ACTIVATIONS = ["tanh", "sigmoid", "hard_sigmoid", "relu"]


class Pair:
    """A layer's outputs and all its gradients by the kernel, and by the portable path."""

    def __init__(self, kind, features, units, dtype, masks=(), padded=False, **options):
        gates, states = (4, 2) if kind == "lstm" else (3, 1)
        self.x = tf.placeholder(dtype, [None, None, features])
        self.present = tf.placeholder(tf.bool, [None, None]) if padded else None
        self.state = [tf.placeholder(dtype, [None, units]) for _ in range(states)]
        sizes = {"input": features, "recurrent": units}
        self.masks = {
            name: tf.placeholder(dtype, [None, gates if per_gate else 1, sizes[name]])
            for name, per_gate in dict(masks).items()
        }
        self.layer = our_layer(kind, units, dtype=dtype, return_state=True, **options)
        self.results = []
        for self.layer.compiled in (True, False):
            outputs = self.layer(
                self.x, mask=self.present, initial_state=self.state, dropout_masks=self.masks
            )
            sources = [self.x, *self.state, *self.masks.values(), *self.layer.weights]
            self.results.append([*outputs, *tf.gradients(weighted_sum(outputs), sources)])
        assert list(map(uses_kernel, self.results)) == [True, False]

    def load(self, opened):
        load(opened, self.layer, [w / np.sqrt(max(w.shape)) for w in random_weights(self.layer)])

    def feed(self, batch, steps):
        leading = (steps, batch) if getattr(self.layer, "time_major", False) else (batch, steps)
        feed = {self.x: normal(*leading, int(self.x.shape[2]))}
        for seed, tensor in enumerate([*self.state, *self.masks.values()], 1):
            feed[tensor] = np.sin(normal(batch, *tensor.shape.as_list()[1:], seed=seed))
        if self.present is not None:
            feed[self.present] = normal(*leading, seed=9) > -0.5
            feed[self.x][~feed[self.present]] = np.nan
        return feed

    def check(self, sizes):
        with quick_session() as opened:
            self.load(opened)
            for feed in itertools.starmap(self.feed, sizes):
                expected = opened.run(self.results[1], feed)
                for _ in instruction_sets():
                    found = opened.run(self.results[0], feed)
                    assert_all_close(found, expected, TOLERANCES[self.x.dtype.name])


@pytest.mark.regression
@pytest.mark.parametrize(
    "kind, dtype, masks, gate",
    [
        ("lstm", "float32", {"input": True, "recurrent": True}, "hard_sigmoid"),
        ("gru", "float64", {"recurrent": False}, "sigmoid"),
        ("gru_reset_after", "float32", {}, "sigmoid"),
    ],
)
def test_it_matches_the_portable_path(kind, dtype, masks, gate):
    pair = Pair(kind, 5, 37, dtype, masks, True, recurrent_activation=gate, return_sequences=True)
    pair.check([(1, 1), (7, 30), (101, 9), (0, 3), (3, 0)])


@slow
@settings(max_examples=20)
@given(
    st.sampled_from(list(KINDS)),
    st.tuples(st.integers(1, 20), st.integers(1, 70), st.sampled_from(list(TOLERANCES))),
    st.dictionaries(st.sampled_from(["input", "recurrent"]), st.booleans()),
    st.tuples(*[st.sampled_from(ACTIVATIONS)] * 2),
    st.tuples(*[st.booleans()] * 5),
    st.tuples(st.integers(1, 14), st.integers(1, 4)),
)
def test_any_options_and_sizes(kind, sizes, masks, activations, flags, fed_sizes):
    names = ["padded", "use_bias", "go_backwards", "return_sequences", "time_major"]
    options = dict(zip(names, flags))
    options.update(activation=activations[0], recurrent_activation=activations[1])
    with tf.Graph().as_default():
        Pair(kind, *sizes, masks, **options).check([fed_sizes])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_and_its_slope_at_corners_and_extremes(name, dtype):
    """With a closed update gate, a GRU's first output is its activation."""
    points = [0, 1e-20, 1e-4, 0.3, 1, 2.5, 3, 9, 50, 200, 1e4, 1e30]
    z = tf.constant(np.reshape([*points, *np.negative(points)], [-1, 1, 1]), dtype)
    options = {"activation": name, "recurrent_activation": "relu", "use_bias": False}
    layer = our_layer("gru", 1, dtype=dtype, compiled=True, **options)
    found, expected = layer(z), layer.activation(z)[:, 0]
    pairs = [(found, expected), [tf.gradients(y, z)[0] for y in (found, expected)]]
    rounding = 4 * np.finfo(dtype).eps
    with quick_session() as opened:
        load(opened, layer, [[[0, 0, 1]], [[0, 0, 0]]])
        for _ in instruction_sets():
            values, slopes = opened.run(pairs)
            np.testing.assert_allclose(*values, rounding, rounding * ("sigmoid" in name))
            np.testing.assert_allclose(*slopes, 0, rounding)
            assert np.isnan(opened.run(found, {z: np.full(z.shape, np.nan)})).all()


def test_a_sequence_gives_the_same_bits_in_any_batch_and_on_any_threads():
    x = normal(23, 6, 40, dtype="float32")
    inputs, layer = fed(x), our_layer("lstm", 90, compiled=True, return_sequences=True)
    outputs = layer(inputs)
    with quick_session() as opened:
        load(opened, layer, [w / 9 for w in random_weights(layer)])
        whole = opened.run(outputs)
        assert_all_close(whole, numpy_layer("lstm", x, *opened.run(layer.weights), {}), 1e-5)
        assert np.array_equal(opened.run(outputs, {inputs: x[5:6]}), whole[5:6])
        spoilt = np.concatenate([x[:1] * np.inf, x[1:]])
        assert np.array_equal(opened.run(outputs, {inputs: spoilt})[1:], whole[1:])


def test_a_feed_of_the_wrong_shape_is_an_error():
    pair = Pair("lstm", 3, 2, "float32", {"input": False, "recurrent": True}, padded=True)
    ops = [op for op in tf.get_default_graph().get_operations() if "Tfsafeops" in op.type]
    assert [op.op_def.is_stateful for op in ops] == [False, False]
    with quick_session() as opened:
        pair.load(opened)
        for op in ops:
            values = opened.run(list(op.inputs), pair.feed(4, 5))
            inputs = [tf.placeholder(each.dtype) for each in op.inputs]
            dtypes = [each.dtype for each in op.outputs]
            copy = op.graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))
            good = dict(zip(inputs, values))
            assert_all_close(*opened.run([copy.outputs, op.outputs], {**good, **pair.feed(4, 5)}))
            for tensor, value in good.items():
                longer = [value.shape + step for step in np.eye(value.ndim, dtype=int)]
                for shape in [(), (*value.shape, 1), *longer]:
                    with pytest.raises(tf.errors.InvalidArgumentError, match="The layer"):
                        opened.run(copy.outputs, {**good, tensor: np.zeros(shape, value.dtype)})


@slow
def test_an_op_with_attributes_that_do_not_fit_is_an_error():
    op = our_layer("lstm", compiled=True, dtype="float64")(fed(X)).op.graph.get_operations()
    (op,) = (each for each in op if "Tfsafeops" in each.type)
    changes = [("cell", 1), ("cell", 3), ("gate", -1), ("records", 6), ("records", 8)]
    with quick_session() as opened:
        for name, value in changes:
            attrs = {**op.node_def.attr, name: tf.AttrValue(i=value)}
            dtypes = [tf.float64] * (2 + attrs["records"].i)
            changed = op.graph.create_op(op.type, list(op.inputs), dtypes, attrs=attrs)
            with pytest.raises(tf.errors.InvalidArgumentError):
                opened.run(changed.outputs)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("lstm", {"implementation": 2}),
        pytest.param("gru", {"implementation": 1, "time_major": True}, marks=slow),
        pytest.param("gru_reset_after", {"implementation": 2, "go_backwards": True}, marks=slow),
    ],
    ids=str,
)
def test_per_example_gradients_take_one_pass(kind, options):
    rates = {"dropout": 0.3, "recurrent_dropout": 0.3, "weight_dropout": 0.3}
    layer = our_layer(kind, dtype="float64", compiled=True, **rates, **options)
    x, present = (each.swapaxes(0, int(layer.time_major)) for each in (X, PRESENT))
    ys = losses(layer(fed(x), mask=fed(present, known=0), training=True))
    assert uses_kernel(ys)
    assert_rows_are_exact(ys, layer.weights)


@pytest.mark.parametrize("method", ["one_pass", pytest.param("loop", marks=slow)])
def test_clipping_is_proved_and_counts_a_spoilt_example_as_zero(method):
    x = fed(X, known=2)
    layer = our_layer("lstm", dtype="float64", compiled=True, return_sequences=True)
    ys, example = losses(layer(x)), tf.placeholder(tf.int32, [])
    clipped = tso.clipped_gradient_sum(ys, layer.weights, 0.1, method=method)
    row, _ = tf.clip_by_global_norm(tf.gradients(ys[example], layer.weights), 0.1)
    with session() as opened:
        rows = [opened.run(row, {example: i}) for i in range(1, BATCH)]
        found = opened.run(clipped, {x: np.concatenate([X[:1] * np.nan, X[1:]])})
    assert_all_close(found, [sum(each) for each in zip(*rows)])


@slow
@pytest.mark.parametrize("version, time_major", [(1, False), (2, True)])
def test_second_derivatives_and_a_call_in_a_loop(version, time_major):
    x, found = fed(X), []
    layer = our_layer("gru", dtype="float64", return_sequences=True, time_major=time_major)
    layer.build(X.shape)
    with control_flow(version):
        for layer.compiled in (True, False):
            first = tf.gradients(weighted_sum(tf.sin(layer(x))), [x, *layer.weights])
            second = tf.gradients(weighted_sum([each**2 for each in first]), [x, *layer.weights])
            looped = weighted_sum(tf.map_fn(layer, tf.stack([x, -x])))
            found.append([second, tf.gradients(looped, [x, *layer.weights])])
    assert uses_kernel(found[0])
    with quick_session() as opened:
        assert_all_close(*opened.run(found))
