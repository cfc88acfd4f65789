import copy
import logging

import hypothesis
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import strategies as st

import tfsafeops as tso
from tests.cells.zoo import FACTORIES, UNITS, UNOPTIMISED, rnn_cell, sequences, unroll, variables
from tests.support import run, session
from tfsafeops._cells.holdings import repeated_cells


def parameters():
    return sum(int(np.prod(shape)) for _, shape in variables())


def step_input(cell):
    return sequences() if isinstance(cell.output_size, tf.TensorShape) else sequences()[:, 0]


def some_state(cell):
    return tf.nest.map_structure(
        lambda size: tf.ones([2] + tf.TensorShape(size).as_list()), cell.state_size
    )


def evaluate(build):
    """Return the variables and outputs of a stack, with weights that depend only on position."""
    with tf.Graph().as_default():
        stack = build()
        before = len(variables())
        outputs, _ = stack(step_input(stack), some_state(stack))
        random = np.random.RandomState(0)
        weights = [
            (v, random.uniform(-1, 1, v.shape.as_list())) for v in tf.global_variables()[before:]
        ]
        with tf.Session(config=UNOPTIMISED) as opened:
            feed = {v.initializer.inputs[1]: value for v, value in weights}
            opened.run([v.initializer for v, _ in weights], feed)
            trainable = [any(v is t for t in tf.trainable_variables()) for v, _ in weights]
            return variables()[before:], trainable, opened.run(outputs)


@pytest.mark.regression
def test_one_cell_in_a_stack():
    with tf.Graph().as_default(), pytest.raises(ValueError, match="Dimensions must be equal"):
        unroll(rnn_cell.MultiRNNCell([rnn_cell.LSTMCell(4)] * 3), sequences(depth=5))

    inputs = sequences(depth=5)
    outputs, _ = unroll(tso.multi_rnn_cell([rnn_cell.LSTMCell(4)] * 3), inputs)
    got, expected, weights = run([outputs, inputs, tf.trainable_variables()])

    assert len(weights) == 6
    for kernel, bias in zip(weights[::2], weights[1::2]):
        c = h = np.zeros([2, 4])
        steps = []
        for x in expected.transpose(1, 0, 2):
            i, j, f, o = np.split(np.hstack([x, h]) @ kernel + bias, 4, axis=1)
            c = c / (1 + np.exp(-f - 1)) + np.tanh(j) / (1 + np.exp(-i))
            h = np.tanh(c) / (1 + np.exp(-o))
            steps.append(h)
        expected = np.stack(steps, 1)
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("make", FACTORIES)
@pytest.mark.quick_cases(8)
def test_one_cell_gives_the_stack_that_a_factory_would(make):
    names, trainable, outputs = evaluate(lambda: rnn_cell.MultiRNNCell([make(), make()]))
    got = evaluate(lambda: tso.multi_rnn_cell(make(), 2))
    assert got[:2] == (names, trainable)
    np.testing.assert_allclose(got[2], outputs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("make", FACTORIES)
def test_a_built_cell_gives_the_same_stack(make):
    def built():
        cell = make()
        with tf.variable_scope("before"):
            cell(step_input(cell), some_state(cell))
        return cell

    def stock():
        built()
        return rnn_cell.MultiRNNCell([make(), make()])

    names, trainable, outputs = evaluate(stock)
    got = evaluate(lambda: tso.multi_rnn_cell(built(), 2))
    assert got[:2] == (names, trainable)
    np.testing.assert_allclose(got[2], outputs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "SimpleRNNCell"])
def test_keras_cells_need_no_initial_state(kind):
    cells = [getattr(tf.keras.layers, kind)(units) for units in (3, UNITS)]
    expected = inputs = sequences()
    got, _ = unroll(tso.multi_rnn_cell(cells), inputs, sequence_length=[3, 3])
    for cell in cells:
        expected = tf.keras.layers.RNN(cell, return_sequences=True)(expected)
    np.testing.assert_allclose(*run([got, expected]), atol=1e-6)


def used(cell):
    with tf.variable_scope("before"):
        unroll(cell)
    return cell


@pytest.mark.parametrize(
    "repeat",
    [
        lambda cell: [cell] * 3,
        lambda cell: [copy.copy(rnn_cell.DropoutWrapper(cell)) for _ in range(3)],
        lambda cell: [copy.copy(cell) for cell in [used(cell)] * 3],
        lambda cell: [rnn_cell.DropoutWrapper(cell, 0.9) for _ in range(3)],
        lambda cell: [cell, rnn_cell.ResidualWrapper(cell), rnn_cell.MultiRNNCell([cell])],
    ],
    ids=["repeated", "copied_wrapper", "copied_built", "separate_wrappers", "mixed_wrappers"],
)
def test_silently_tied_layers_become_distinct(repeat):
    with tf.Graph().as_default():
        unroll(rnn_cell.MultiRNNCell(repeat(rnn_cell.LSTMCell(UNITS))))
        assert parameters() == 144
    cells = repeat(rnn_cell.LSTMCell(UNITS))
    before = parameters()
    unroll(tso.multi_rnn_cell(cells))
    assert parameters() - before == 432


def test_a_factory_that_returns_one_object():
    cell = rnn_cell.LSTMCell(UNITS)
    unroll(tso.multi_rnn_cell(lambda: cell, 3))
    assert parameters() == 432


@pytest.mark.parametrize("form", ["cell", "factory", "list"])
def test_share_weights_ties(form):
    cell = rnn_cell.LSTMCell(UNITS)
    cells = {"cell": cell, "factory": lambda: rnn_cell.LSTMCell(UNITS), "list": [cell] * 3}[form]
    _, state = unroll(tso.multi_rnn_cell(cells, 3, share_weights=True))
    assert (parameters(), len(state)) == (144, 3)


def test_share_weights_warns_if_it_ties_nothing():
    with pytest.warns(tso.SafetyWarning, match="ties nothing"):
        tso.multi_rnn_cell([rnn_cell.GRUCell(2), rnn_cell.GRUCell(2)], share_weights=True)


@pytest.mark.parametrize("layers", [1, 2])
def test_two_stacks_of_one_cell_share_nothing(layers):
    cell = rnn_cell.LSTMCell(UNITS)
    forward, backward = (tso.multi_rnn_cell(cell, layers) for _ in range(2))
    tf.nn.bidirectional_dynamic_rnn(forward, backward, sequences(), dtype=tf.float32)
    assert parameters() == 2 * layers * 144
    assert not cell.built


def test_scope_reuse():
    cell = rnn_cell.LSTMCell(UNITS)
    outputs = []
    for reuse in (False, True):
        with tf.variable_scope("model", reuse=reuse):
            outputs.append(unroll(tso.multi_rnn_cell(cell, 3), sequences(depth=UNITS))[0])
    assert parameters() == 432
    np.testing.assert_array_equal(*run(outputs))


def test_result_is_stock_and_keeps_distinct_cells():
    cells = [rnn_cell.GRUCell(2), rnn_cell.GRUCell(3)]
    stack = tso.multi_rnn_cell((cell for cell in cells), state_is_tuple=False)
    unroll(stack)
    assert type(stack) is rnn_cell.MultiRNNCell
    assert stack.state_size == 5
    assert all(cell.built for cell in cells)


def test_object_checkpoints_carry_over(tmp_path):
    def make():
        return rnn_cell.ResidualWrapper(rnn_cell.GRUCell(UNITS))

    def keys(name, stack):
        unroll(stack, scope=name)
        with session():
            path = tf.train.Checkpoint(stack=stack).write(str(tmp_path / name))
        return tf.train.list_variables(path)[1:]

    expected = keys("stock", rnn_cell.MultiRNNCell([make(), make()]))
    assert keys("ours", tso.multi_rnn_cell(make(), 2)) == expected
    assert len(expected) == 8


def test_emits_no_deprecation_notice(caplog):
    cell = rnn_cell.GRUCell(2)
    with caplog.at_level(logging.WARNING, logger="tensorflow"):
        tso.multi_rnn_cell(cell, 2)
    assert "deprecated" not in caplog.text


@hypothesis.settings(max_examples=10, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=4))
def test_any_pattern_of_repeats(picks):
    with tf.Graph().as_default():
        pool = [rnn_cell.BasicRNNCell(UNITS) for _ in range(3)]
        cells = [rnn_cell.ResidualWrapper(pool[i]) if wrap else pool[i] for i, wrap in picks]
        groups = [[at for at, pick in enumerate(picks) if pick[0] == i] for i in range(3)]
        assert repeated_cells(cells) == sorted(group for group in groups if len(group) > 1)
        stack = tso.multi_rnn_cell(cells)
        stack(sequences()[:, 0], stack.zero_state(2, tf.float32))
        assert len(variables()) == 2 * len(picks)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda cell: ([cell], True), "state_is_tuple=True"),
        (lambda cell: (cell, 0), "num_layers=0"),
        (lambda cell: (cell, 2.0), "num_layers=2.0"),
        (lambda cell: (cell,), "num_layers is missing"),
        (lambda cell: ([cell], 2), "the list cells has 1"),
        (lambda cell: ([],), "cells is empty"),
        (lambda cell: ([cell, 3],), "position 1"),
        (lambda cell: (None, 2), "not an RNN cell"),
        (lambda cell: (lambda: None, 2), "returned None"),
        (lambda cell: (lambda units: cell, 2), "needs arguments"),
        (lambda cell: (rnn_cell.GRUCell, 2), "needs arguments"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tso.InvalidArgumentError, match=message):
        tso.multi_rnn_cell(*arguments(rnn_cell.GRUCell(2)))
