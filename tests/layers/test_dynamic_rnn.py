"""`tso.dynamic_rnn` against the stock loop, on the same cell."""

import warnings

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cells.zoo import contrib, layer_norm_lstm, rnn_cell, variables
from tests.layers.reference import (
    assert_all_close,
    evaluate,
    fed,
    normal,
    randomised_session,
    uses_kernel,
)
from tests.support import needs_contrib, needs_kernel, needs_tf2

pytestmark = pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning")
slow = pytest.mark.slow

X = normal(4, 5, 3, dtype="float32")
LENGTHS = np.array([5, 0, 2, 9])
TOLERANCE = 2e-4  # the contrib cells have no float64


def elmo(**options):
    clips = {"cell_clip": 0.4, "proj_clip": 0.1}
    return rnn_cell.LSTMCell(4, use_peepholes=True, num_proj=3, **clips, **options)


def variational(cell, **options):
    """Its noise is drawn once in a run, so both loops see the same."""
    keep = dict.fromkeys(["input_keep_prob", "output_keep_prob", "state_keep_prob"], 0.7)
    return rnn_cell.DropoutWrapper(
        cell, **keep, variational_recurrent=True, input_size=3, dtype=tf.float32, **options
    )


def joined_stack():
    cells = [elmo(state_is_tuple=False), rnn_cell.GRUCell(2)]
    return variational(rnn_cell.MultiRNNCell(cells, state_is_tuple=False))


def residual_stack():
    on_cpu = rnn_cell.DeviceWrapper(rnn_cell.GRUCell(3, tf.nn.relu), "/cpu:0")
    return rnn_cell.MultiRNNCell([rnn_cell.ResidualWrapper(on_cpu), rnn_cell.LSTMCell(2)])


def case(name, make, *marks):
    return pytest.param(make, id=name, marks=marks)


CELLS = [
    case("basic", lambda: rnn_cell.BasicLSTMCell(2, forget_bias=0.3), slow),
    case("projected", elmo),
    case("residual stack", residual_stack),
    case("joined states", joined_stack, slow),
    case("dropout", lambda: variational(rnn_cell.LSTMCell(2)), slow),
    case("shards", lambda: elmo(num_unit_shards=2, num_proj_shards=2), slow),
    case("layer norm", lambda: contrib().LayerNormBasicLSTMCell(4, 0.5), needs_contrib),
    case(
        "no norm",
        lambda: contrib().LayerNormBasicLSTMCell(2, layer_norm=False),
        needs_contrib,
        slow,
    ),
    case("block", lambda: contrib().LSTMBlockCell(2, use_peephole=True), needs_contrib, slow),
    case("block GRU", lambda: contrib().GRUBlockCellV2(2), needs_contrib, slow),
    case(
        "cuDNN's GRU",
        lambda: tensorflow.contrib.cudnn_rnn.CudnnCompatibleGRUCell(2),
        needs_contrib,
        slow,
    ),
    case(
        "everything",
        lambda: layer_norm_lstm(4, True, 0.9, None, 3, 0.5),
        needs_contrib,
        slow,
    ),
]


def losses_of(results, batch_axis=0):
    outputs, *state = tf.nest.flatten(results)
    of_outputs = tf.reduce_sum(tf.sin(outputs), [1 - batch_axis, 2])
    return sum((tf.reduce_sum(tf.cos(each + 1), 1) for each in state), of_outputs)


def with_gradients(results, xs, batch_axis=0):
    found = tso.gradients(losses_of(results, batch_axis), [*xs, *tf.trainable_variables()])
    return [results, [each for each in found if each is not None]]


def state_for(cell):
    sizes = tf.nest.flatten(cell.state_size)
    parts = [fed(normal(len(X), n, seed=at, dtype="float32")) for at, n in enumerate(sizes)]
    return tf.nest.pack_sequence_as(cell.state_size, parts)


@pytest.mark.parametrize("make", CELLS)
@pytest.mark.quick_cases(1)
def test_results_and_gradients_are_stocks(make):
    cell, x = make(), fed(X)
    state = state_for(cell)
    ours, stock = (
        with_gradients(run(cell, x, fed(LENGTHS, 0), state), [x, *tf.nest.flatten(state)])
        for run in (tso.dynamic_rnn, tf.nn.dynamic_rnn)
    )
    assert repr(tf.nest.map_structure(lambda each: each.shape.as_list(), ours[0])) == repr(
        tf.nest.map_structure(lambda each: each.shape.as_list(), stock[0])
    )
    assert_all_close(*evaluate([ours, stock]), TOLERANCE)


@pytest.mark.parametrize("lengths", [np.array([5, 0, 2, 3]), pytest.param(None, marks=slow)])
def test_both_directions_with_the_time_first(lengths):
    cells, x = (rnn_cell.GRUCell(2), elmo()), tf.constant(X.swapaxes(0, 1))
    ours, stock = (
        run(*cells, x, lengths, dtype=tf.float32, time_major=True)
        for run in (tso.bidirectional_dynamic_rnn, tf.nn.bidirectional_dynamic_rnn)
    )
    assert_all_close(*evaluate([ours, stock]), TOLERANCE)


@slow
def test_variables_have_stocks_names_and_order():
    def build(module):
        with tf.Graph().as_default():
            stack, x = residual_stack(), fed(X)
            module.dynamic_rnn(stack, x, dtype=tf.float32)
            module.dynamic_rnn(stack, x, dtype=tf.float32, scope="again")
            for reuse in (False, True):
                with tf.variable_scope("model", reuse=reuse):
                    module.bidirectional_dynamic_rnn(elmo(), elmo(), x, dtype=tf.float32)
            return variables()

    assert build(tso) == build(tf.nn)


@pytest.mark.parametrize("training", [True, False])
def test_recurrent_dropout_draws_the_masks_of_its_steps(training):
    def outputs(module):
        with tf.Graph().as_default():
            flag = tf.placeholder(tf.bool, [])
            stack = rnn_cell.MultiRNNCell([rnn_cell.GRUCell(4), elmo()])
            cell = tso.RecurrentDropoutWrapper(stack, 0.4, training=flag, input_rate=0.3, seed=1)
            results = module.dynamic_rnn(cell, fed(X), LENGTHS, dtype=tf.float32)
            return evaluate(results, {flag: training})

    assert_all_close(outputs(tso), outputs(tf.nn), TOLERANCE)


def test_state_dropout_has_a_new_mask_in_each_step_and_spares_the_output():
    keep = tf.placeholder(tf.float32, [])
    cell = rnn_cell.DropoutWrapper(rnn_cell.LSTMCell(50), state_keep_prob=keep)
    outputs, state = tso.dynamic_rnn(cell, fed(X), dtype=tf.float32)
    outputs, (c, h) = evaluate([outputs, state], {keep: 0.5})
    assert outputs.all() and c.all() and 0.35 < np.mean(h == 0) < 0.65
    assert_all_close(h[h != 0], 2 * outputs[:, -1][h != 0], TOLERANCE)


@needs_contrib
def test_the_layer_norm_cells_own_dropout_masks_the_candidate():
    cell = contrib().LayerNormBasicLSTMCell(
        50, layer_norm=False, dropout_keep_prob=fed(np.float32(0.5), 0)
    )
    (_, ours), (_, stock) = (
        run(cell, fed(X[:, :1]), dtype=tf.float32) for run in (tso.dynamic_rnn, tf.nn.dynamic_rnn)
    )
    ours, stock = evaluate([ours.c, stock.c])
    both = (ours != 0) & (stock != 0)
    assert 0.35 < np.mean(ours == 0) < 0.65 and both.any()
    assert_all_close(ours[both], stock[both], TOLERANCE)


def test_nan_in_the_padding_reaches_nothing():
    x = fed(np.where(np.arange(5)[:, None] < LENGTHS[:, None, None], X, np.nan))
    results = tso.dynamic_rnn(residual_stack(), x, LENGTHS, dtype=tf.float32)
    assert all(
        np.isfinite(each).all() for each in tf.nest.flatten(evaluate(with_gradients(results, [x])))
    )


@pytest.mark.parametrize(
    "make",
    [
        CELLS[1],
        case("stack", residual_stack, slow),
        case("norm", CELLS[6].values[0], needs_contrib, slow),
    ],
)
def test_per_example_gradients_and_clipping_take_one_pass(make):
    cell, x = make(), fed(X)
    lengths = np.minimum(LENGTHS, X.shape[1])  # clipping refuses one beyond the padded length
    losses = losses_of(tso.dynamic_rnn(cell, x, fed(lengths, 0), dtype=tf.float32))
    weights, pick = tf.trainable_variables(), tf.placeholder(tf.int32, [])
    stock = losses_of(tf.nn.dynamic_rnn(cell, x, LENGTHS, dtype=tf.float32))
    of_one = tso.gradients(stock[pick], weights)
    found = [
        tso.per_example_gradients(losses, weights, method="one_pass"),
        tso.clipped_gradient_sum(losses, weights, 0.1, method="one_pass"),
    ]
    with randomised_session() as session:
        rows = [session.run(of_one, {pick: at}) for at in range(len(X))]
        gradients, sums = session.run(found)
    expected = [np.stack(each) for each in zip(*rows)]
    norms = np.sqrt(sum((each.reshape(len(X), -1) ** 2).sum(1) for each in expected))
    scales = 0.1 / np.maximum(norms, 0.1)
    assert_all_close(gradients, expected, TOLERANCE)
    assert_all_close(sums, [np.tensordot(scales, each, 1) for each in expected], TOLERANCE)


@slow
@needs_kernel
def test_compiled():
    cell, x = elmo(), fed(X)
    ours = tso.dynamic_rnn(cell, x, LENGTHS, dtype=tf.float32, compiled=True)
    portable = tso.dynamic_rnn(cell, x, LENGTHS, dtype=tf.float32)
    assert uses_kernel(ours) and not uses_kernel(portable)
    assert_all_close(*evaluate([with_gradients(each, [x]) for each in (ours, portable)]), TOLERANCE)


@needs_tf2
@pytest.mark.eager
def test_eagerly_and_in_a_function():
    cell, x = residual_stack(), tf.constant(X)

    def step(run):
        with tf.GradientTape() as tape:
            results = run(cell, x, LENGTHS, dtype=tf.float32)
            losses = losses_of(results)
        return results, tape.gradient(losses, cell.trainable_weights)

    found = [step(tso.dynamic_rnn), tensorflow.function(lambda: step(tso.dynamic_rnn))()]
    assert_all_close(found, [step(tf.nn.dynamic_rnn)] * 2, TOLERANCE)


class Doubling(rnn_cell.GRUCell):
    def call(self, inputs, state):
        return super().call(2 * inputs, state)


class Undropped(rnn_cell.DropoutWrapper):
    def _dropout(self, values, *_):
        return values


class Small(rnn_cell.GRUCell):
    def __init__(self):
        super().__init__(2)


@pytest.mark.parametrize(
    "make, named",
    [
        (lambda: rnn_cell.BasicRNNCell(2), "BasicRNNCell is not"),
        (lambda: rnn_cell.MultiRNNCell([Small(), Doubling(2)]), "Doubling has a call"),
        (lambda: Undropped(Small(), 0.5), "Undropped has a _dropout"),
        (lambda: rnn_cell.ResidualWrapper(rnn_cell.GRUCell(3), tf.multiply), "residual_fn"),
        (lambda: rnn_cell.LSTMCell(2, cell_clip=tf.constant(0.1)), "tensor as its clipping"),
        (lambda: Undropped(Small()).wrapped_cell, None),
    ],
)
def test_any_other_step_takes_the_stock_loop(make, named):
    cell = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = tso.dynamic_rnn(cell, fed(X), LENGTHS, dtype=tf.float32)
    said = [str(each.message) for each in caught if each.category is tso.FallbackWarning]
    assert [named in each for each in said] == [True] * bool(named)
    stock = tf.nn.dynamic_rnn(cell, fed(X), LENGTHS, dtype=tf.float32)
    assert_all_close(*evaluate([ours, stock]), TOLERANCE)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"dtype": None}, "must give a dtype"),
        ({"dtype": tf.float64}, "inputs are float32"),
        ({"inputs": X[0]}, r"shape \(5, 3\)"),
        ({"sequence_length": [1]}, "one length for each"),
        ({"initial_state": np.zeros([2, 4], "float32")}, "initial_state has the shapes"),
        ({"compiled": "yes"}, "compiled='yes'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tso.InvalidArgumentError, match=message):
        tso.dynamic_rnn(rnn_cell.GRUCell(2), **{"inputs": X, "dtype": tf.float32, **arguments})


def test_one_length_is_not_spread_over_a_batch_of_unknown_size():
    results = tso.dynamic_rnn(rnn_cell.GRUCell(2), fed(X), fed(LENGTHS[:1], 0), dtype=tf.float32)
    with pytest.raises(tf.errors.InvalidArgumentError):
        evaluate(results)
