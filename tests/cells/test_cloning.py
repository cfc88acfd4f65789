import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cells import zoo
from tests.cells.zoo import UNITS, rnn_cell, sequences, unroll, variables
from tests.support import needs_contrib, run


def test_separates_the_directions():
    def count(second):
        with tf.Graph().as_default():
            cell = rnn_cell.GRUCell(UNITS)
            tf.nn.bidirectional_dynamic_rnn(cell, second(cell), sequences(), dtype=tf.float32)
            return len(variables())

    assert (count(lambda cell: cell), count(tso.clone_cell)) == (4, 8)


def test_the_original_is_untouched_and_the_clone_takes_another_input_size():
    cell = rnn_cell.DropoutWrapper(rnn_cell.LSTMCell(UNITS))
    before, _ = unroll(cell)
    clone = tso.clone_cell(cell)
    assert not clone.wrapped_cell.built and not clone.wrapped_cell.weights
    unroll(clone, sequences(depth=7), scope="other")
    np.testing.assert_array_equal(*run([before, unroll(cell)[0]]))
    assert [shape for _, shape in variables()] == [[8, 16], [16], [11, 16], [16]]


def test_a_cell_from_another_graph():
    with tf.Graph().as_default():
        cell = rnn_cell.LSTMCell(UNITS)
        unroll(cell)
    assert run(unroll(tso.clone_cell(cell))[0]).shape == (2, 3, UNITS)


def test_a_keep_probability_stays_shared():
    keep = tf.placeholder(tf.float32, [])
    clone = tso.clone_cell(rnn_cell.DropoutWrapper(rnn_cell.GRUCell(50), output_keep_prob=keep))
    outputs, _ = unroll(clone)
    assert (run(outputs, {keep: 1.0}) != 0).all()
    assert (run(outputs, {keep: 0.5}) == 0).any()


def test_variational_noise_is_drawn_again():
    cell = zoo.variational(rnn_cell.GRUCell(50))
    first, second = run([unroll(cell)[0], unroll(tso.clone_cell(cell), scope="other")[0]])
    assert ((first == 0) != (second == 0)).any()


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "SimpleRNNCell"])
def test_keras_cells_start_from_different_weights(kind):
    cell = getattr(tf.keras.layers, kind)(UNITS, recurrent_dropout=0.5)
    tf.keras.layers.RNN(cell)(sequences(), training=True)
    clone = tso.clone_cell(cell)
    layer = tf.keras.layers.RNN(clone)
    outputs = layer(sequences(batch=5), training=True)
    old, new, outputs = run([cell.kernel, clone.kernel, outputs])
    assert len(layer.trainable_weights) == 3 and outputs.shape == (5, UNITS)
    assert not np.allclose(old, new)


def test_stacked_keras_cells():
    cell = tf.keras.layers.StackedRNNCells([tf.keras.layers.GRUCell(n) for n in (3, UNITS)])
    layers = []
    for _ in range(2):
        layers.append(tf.keras.layers.RNN(cell))
        layers[-1](sequences())
        cell = tso.clone_cell(cell)
    assert len({id(weight) for layer in layers for weight in layer.weights}) == 12


class TwoLayers(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [tf.keras.layers.Dense(UNITS), tf.keras.layers.Dense(UNITS)]

    def call(self, x):
        return self.parts[1](self.parts[0](x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "helper",
    [
        TwoLayers,
        lambda: tf.keras.Sequential([tf.keras.layers.Dense(UNITS), tf.keras.layers.Dense(UNITS)]),
        lambda: functools.partial(lambda layer, x: layer(x), TwoLayers()),
    ],
    ids=["subclassed_model", "sequential", "partial"],
)
def test_inner_models_are_copied(helper):
    cell = zoo.HoldsHelper(helper())
    unbuilt = tso.clone_cell(cell)
    unroll(cell)
    for scope, clone in [("a", unbuilt), ("b", tso.clone_cell(cell))]:
        outputs, _ = unroll(clone, scope=scope)
        gradients = tf.gradients(outputs, tf.trainable_variables())
        assert [g is not None for g in gradients] == [False] * (len(gradients) - 4) + [True] * 4


class MakesVariable(zoo.Sized):
    def __init__(self, scale):
        super().__init__()
        self.kernel = tf.Variable(tf.ones([UNITS, UNITS]))
        if scale:
            self.kernel = self.kernel * scale


class DrawsMask(zoo.Sized):
    def __init__(self):
        super().__init__()
        self.mask = tf.random.uniform([2, UNITS])


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: MakesVariable(None), "creates the variable MakesVariable.kernel"),
        (lambda: MakesVariable(2.0), "from a variable"),
        (lambda: rnn_cell.ResidualWrapper(DrawsMask()), "random tensor ResidualWrapper.cell.mask"),
        (lambda: zoo.HoldsHelper(tf.get_variable("given", [1])), "variable 'given:0'"),
        (lambda: zoo.HoldsHelper(tf.make_template("t", tf.identity)), "Template"),
    ],
)
def test_what_cannot_be_cloned_asks_for_a_factory(make, cause):
    with pytest.raises(tso.InvalidArgumentError, match=f"{cause}.*factory"):
        tso.multi_rnn_cell(make(), 2)


@needs_contrib
def test_attention_keys_of_the_original_are_not_shared():
    import tensorflow

    seq2seq = tensorflow.contrib.seq2seq
    cell = seq2seq.AttentionWrapper(rnn_cell.GRUCell(4), seq2seq.LuongAttention(4, sequences()))
    with pytest.raises(tso.InvalidArgumentError, match="weights of the original"):
        tso.clone_cell(cell)


class CachesItsKernel(zoo.Sized):
    def __init__(self):
        super().__init__()
        self.cache = {"kernel": None}

    def __call__(self, inputs, state, scope=None):
        if self.cache["kernel"] is None:
            self.cache["kernel"] = tf.transpose(tf.get_variable("kernel", [UNITS, UNITS]))
        return (tf.matmul(inputs + state, self.cache["kernel"]),) * 2


@pytest.mark.parametrize(
    "make",
    [
        CachesItsKernel,
        pytest.param(lambda: zoo.contrib().GLSTMCell(UNITS), marks=needs_contrib, id="GLSTMCell"),
    ],
)
def test_weights_that_a_call_has_cached_are_not_shared(make):
    cell = make()
    tso.clone_cell(cell)
    cell(sequences()[:, 0], cell.zero_state(2, tf.float32))
    with pytest.raises(tso.InvalidArgumentError, match="weights of an earlier call.*factory"):
        tso.clone_cell(cell)


@pytest.mark.parametrize("value", [None, rnn_cell.GRUCell, lambda: None])
def test_refuses_what_is_no_cell(value):
    with pytest.raises(tso.InvalidArgumentError, match="not an RNN cell"):
        tso.clone_cell(value)
