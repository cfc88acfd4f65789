import os
import pathlib
import re
import subprocess
import sys

import hypothesis
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import strategies as st

import tfsafeops as tso
from tests.cells import zoo
from tests.cells.zoo import UNITS, contrib, rnn_cell, sequences, unroll, variables
from tests.support import TF_VERSION, control_flow, needs_contrib, needs_tf2, run, session

Wrapper = tso.RecurrentDropoutWrapper
WIDTH, BATCH, STEPS = 48, 6, 3
both_control_flows = pytest.mark.parametrize("version", [1, 2])


def probe():
    """A cell whose output is `input + state`, as they are after dropout."""
    identities = tf.constant_initializer(np.vstack([np.eye(WIDTH)] * 2))
    cell = rnn_cell.BasicRNNCell(WIDTH, activation=lambda x: x)
    with tf.variable_scope(None, "probe", initializer=identities):
        cell(tf.zeros([1, WIDTH]), tf.zeros([1, WIDTH]))
    return cell


def ones(batch=BATCH):
    return tf.placeholder_with_default(tf.ones([batch, STEPS, WIDTH]), [None, STEPS, WIDTH])


def masks_of(outputs):
    """Return the probe's mask, given its outputs for inputs of one, and check that it is fixed."""
    masks = (outputs[:, 1:] - 1) / outputs[:, :-1]
    np.testing.assert_allclose(masks, masks[:, :1].repeat(STEPS - 1, 1), atol=1e-5)
    assert set(np.unique(masks)) == {0, 2}
    return masks[:, 0]


def all_differ(rows):
    return len(np.unique(rows, axis=0)) == len(rows)


def static(cell, x, **options):
    outputs, _ = tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32, **options)
    return tf.stack(outputs, 1)


def raw(cell, x):
    def loop(time, output, state, _):
        state = cell.zero_state(tf.shape(x)[0], tf.float32) if state is None else state
        return tf.fill(tf.shape(x)[:1], time >= STEPS), x[:, 0], state, output, None

    return tf.transpose(tf.nn.raw_rnn(cell, loop)[0].stack(), [1, 0, 2])


def decoder(cell, x):
    import tensorflow

    seq2seq = tensorflow.contrib.seq2seq
    helper = seq2seq.TrainingHelper(x, [STEPS] * BATCH)
    basic = seq2seq.BasicDecoder(cell, helper, cell.zero_state(BATCH, tf.float32))
    return seq2seq.dynamic_decode(basic)[0].rnn_output


def each_example_in_map_fn(driver):
    return lambda cell, x: tf.map_fn(lambda row: driver(cell, row[None])[0], x)


DRIVERS = zoo.cases(
    {
        "dynamic": lambda cell, x: unroll(cell, x, sequence_length=[STEPS] * BATCH)[0],
        "static": static,
        "static_lengths": lambda cell, x: static(cell, x, sequence_length=[STEPS] * BATCH),
        "raw": raw,
        "keras": lambda cell, x: tf.keras.layers.RNN(cell, return_sequences=True)(x),
        "dynamic_in_map_fn": each_example_in_map_fn(lambda cell, x: unroll(cell, x)[0]),
        "static_in_map_fn": each_example_in_map_fn(static),
    },
    {"decoder": decoder},
)


@both_control_flows
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.quick_cases(2)
def test_one_mask_per_sequence_fixed_over_time_and_new_in_each_run(driver, version):
    with control_flow(version):
        cell = Wrapper(probe(), 0.5, training=True)
        outputs = [driver(cell, ones()), driver(cell, ones())]
    with session(zoo.UNOPTIMISED) as opened:
        results = opened.run(outputs) + opened.run(outputs)
    assert all_differ(np.vstack([masks_of(result) for result in results]))


@pytest.mark.regression
def test_stock_variational_dropout_has_one_mask_for_all_rows():
    stock = rnn_cell.DropoutWrapper(
        probe(), state_keep_prob=0.5, variational_recurrent=True, dtype=tf.float32
    )
    ours = Wrapper(probe(), 0.5, training=True)
    stock, ours = run([unroll(cell, ones(16))[0] for cell in (stock, ours)])
    assert len(np.unique(masks_of(stock), axis=0)) == 1
    assert all_differ(masks_of(ours))


@needs_contrib
def test_steps_in_a_defun_are_refused():
    import tensorflow

    cell = Wrapper(probe(), 0.5, training=True)
    with pytest.raises(tso.UnsupportedGraphError, match="Defun.*dynamic_rnn"):
        tensorflow.contrib.recurrent.functional_rnn(
            cell, tf.ones([BATCH, STEPS, WIDTH]), dtype=tf.float32
        )


def test_a_state_that_is_fed_back_gets_a_new_mask():
    cell = Wrapper(probe(), 0.5, training=True)
    initial = cell.zero_state(BATCH, tf.float32)
    outputs, final = unroll(cell, ones(), initial_state=initial)
    with session() as opened:
        first, state = opened.run([outputs, final])
        second = opened.run(outputs, {initial: state})
    np.testing.assert_allclose(second[:, 0], 1 + state * masks_of(second))
    assert all_differ(np.vstack([masks_of(first), masks_of(second)]))


def test_input_masks_are_fixed_and_independent_of_the_state_masks():
    cell = Wrapper(probe(), 0.5, input_rate=0.25, training=True)
    outputs = run(unroll(cell, ones(200))[0])
    kept = outputs[:, 0] > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert not outputs.transpose(0, 2, 1)[~kept].any()
    assert masks_of(outputs.transpose(0, 2, 1)[kept] * 0.75).mean() == pytest.approx(1, abs=0.04)


def test_the_directions_have_independent_masks():
    cell = Wrapper(probe(), 0.5, training=True)
    forward, backward = run(tf.nn.bidirectional_dynamic_rnn(cell, cell, ones(), dtype="float32")[0])
    assert all_differ(np.vstack([masks_of(forward), masks_of(backward[:, ::-1])]))


@pytest.mark.parametrize(
    "stack",
    [
        lambda wrap: tso.multi_rnn_cell(lambda: wrap(probe()), 2),
        lambda wrap: wrap(tso.multi_rnn_cell(probe, 2)),
        lambda wrap: tso.multi_rnn_cell(wrap(probe()), 2, share_weights=True),
        lambda wrap: tso.multi_rnn_cell(wrap(probe()), 2, share_weights=True, state_is_tuple=False),
    ],
    ids=["factory", "wrapped_stack", "tied", "tied_joined_state"],
)
def test_layers_with_one_seed_have_independent_masks(stack):
    cell = stack(lambda inner: Wrapper(inner, 0.5, training=True, seed=3))
    states = [cell.zero_state(BATCH, tf.float32)]
    for _ in range(STEPS):
        states.append(cell(ones()[:, 0], states[-1])[1])
    joined = np.stack([np.hstack(tf.nest.flatten(state)) for state in run(states[1:])], 1)
    lower, upper = np.split(joined, 2, axis=2)
    upper_masks = (upper[:, 1:] - lower[:, 1:]) / upper[:, :-1]
    np.testing.assert_array_equal(upper_masks[:, 0], upper_masks[:, 1])
    assert all_differ(np.vstack([masks_of(lower), upper_masks[:, 0]]))


def test_one_wrapper_is_cloned_into_distinct_layers():
    training = tf.placeholder(tf.bool, [])
    cell = Wrapper(rnn_cell.GRUCell(UNITS), 0.5, training=training)
    with tf.variable_scope("before"):
        unroll(cell)
    stack = tso.multi_rnn_cell(cell, 2)
    outputs, _ = unroll(stack)
    assert [name for name, _ in variables()][4::4] == [
        f"rnn/multi_rnn_cell/cell_{layer}/gru_cell/gates/kernel" for layer in (0, 1)
    ]
    assert len(stack.trainable_weights) == 8
    with session() as opened:
        for flag in (False, True):
            first, second = (opened.run(outputs, {training: flag}) for _ in range(2))
            assert np.array_equal(first, second) != flag


@pytest.mark.parametrize("graph_seed, seed", [(1, None), (None, 1), (None, None)])
def test_either_seed_makes_the_masks_repeatable(graph_seed, seed):
    def masks():
        with tf.Graph().as_default():
            tf.set_random_seed(graph_seed)
            return masks_of(run(static(Wrapper(probe(), 0.5, training=True, seed=seed), ones())))

    assert np.array_equal(masks(), masks()) == bool(graph_seed or seed)


def seeded_masks():
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        return masks_of(run(static(Wrapper(probe(), 0.5, training=True), ones()))).tolist()


@pytest.mark.slow
def test_the_graph_seed_gives_the_same_masks_in_another_process():
    assert in_another_process(f"from {__name__} import *; print(seeded_masks())") == [
        str(seeded_masks())
    ]


def in_another_process(program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    return done.stdout.splitlines()


UNDER_KERAS_3 = """
import tensorflow.compat.v1 as tf, tfsafeops as tso
for call in (tso.multi_rnn_cell, tso.clone_cell):
    try:
        call(None)
    except tso.UnsupportedTensorFlowError as error:
        print("TF_USE_LEGACY_KERAS=1" in str(error))
with tf.Graph().as_default() as graph, tf.Session() as session:
    tf.Variable(0.0, name="beta1_power")
    restored = tso.restore_checkpoint(session, "tests/checkpoints/golden/tied")
    print(len(restored.unused), tso.audit(graph))
"""


@pytest.mark.skipif(TF_VERSION < (2, 16), reason="tf.keras is Keras 3 from TensorFlow 2.16 on")
def test_under_keras_3():
    assert in_another_process(UNDER_KERAS_3, TF_USE_LEGACY_KERAS="0") == ["True"] * 2 + ["7 []"]


def test_evaluation_at_another_batch_size_has_no_dropout():
    training, rate = tf.placeholder(tf.bool, []), tf.placeholder_with_default(0.5, [])
    inner, x = probe(), ones()
    outputs, _ = unroll(Wrapper(inner, rate, training=training), x)
    never, _ = unroll(Wrapper(inner, 0.5, training=False), ones(2))
    expected = np.ones([2, STEPS, WIDTH]).cumsum(1)
    with session() as opened:
        assert all_differ(masks_of(opened.run(outputs, {training: True})))
        feed = {training: False, x: np.ones([2, STEPS, WIDTH])}
        np.testing.assert_array_equal(opened.run([outputs, never], feed), [expected] * 2)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"rate is not in \[0, 1\)"):
            opened.run(outputs, {training: True, rate: 50})


def conv_lstm():
    return contrib().Conv1DLSTMCell(input_shape=[3, UNITS], output_channels=2, kernel_shape=[2])


CELLS = zoo.cases(
    {
        "rnn": lambda: rnn_cell.BasicRNNCell(UNITS),
        "gru": lambda: rnn_cell.GRUCell(UNITS),
        "lstm": lambda: rnn_cell.LSTMCell(5, use_peepholes=True, num_proj=UNITS),
        "joined_lstm": lambda: rnn_cell.LSTMCell(5, num_proj=UNITS, state_is_tuple=False),
        "basic_lstm": lambda: rnn_cell.BasicLSTMCell(UNITS, state_is_tuple=False),
        "residual": lambda: rnn_cell.ResidualWrapper(rnn_cell.GRUCell(UNITS)),
        "keras_rnn": lambda: tf.keras.layers.SimpleRNNCell(UNITS),
        "keras_gru": lambda: tf.keras.layers.GRUCell(UNITS, reset_after=True, implementation=2),
        "keras_lstm": lambda: tf.keras.layers.LSTMCell(UNITS, implementation=2),
    },
    {
        "block": lambda: contrib().LSTMBlockCell(UNITS),
        "block_gru": lambda: contrib().GRUBlockCell(UNITS),
        "coupled": lambda: contrib().CoupledInputForgetGateLSTMCell(UNITS),
        "layer_norm": lambda: contrib().LayerNormBasicLSTMCell(UNITS, layer_norm=False),
        "ugrnn": lambda: contrib().UGRNNCell(UNITS),
    },
)


@pytest.mark.parametrize("make", CELLS)
def test_a_mask_equals_scaled_rows_of_the_recurrent_weights(make):
    """For one sequence, that is what it means to touch only what the gates read."""
    cell, x = make(), sequences(batch=1, steps=2)
    outputs = static(Wrapper(cell, 0.5, training=True, seed=1), x)
    noise = next(op for op in x.graph.get_operations() if op.type.startswith("StatelessRandomUni"))
    kernels = [
        v
        for v in tf.trainable_variables()
        if v.shape[0] == 2 * UNITS and v.shape.ndims == 2 or "recurrent_kernel" in v.name
    ]
    plain = static(cell, x)
    with session(zoo.UNOPTIMISED) as opened:
        got, uniform = opened.run([outputs, noise.outputs[0]])
        mask = 2.0 * (uniform[0] >= 0.5)
        for kernel in kernels:
            value = opened.run(kernel)
            value[-UNITS:] *= mask[:, None]
            kernel.load(value, opened)
        np.testing.assert_allclose(got, opened.run(plain), atol=1e-6)
    assert 0 < mask.sum() < 2 * UNITS


@pytest.mark.slow
@needs_contrib
@pytest.mark.parametrize(
    "name",
    ["Conv", "IndRNN", "IndyGRU", "IndyLSTM", "NAS", "GLSTM", "CudnnGRU"],
)
def test_other_contrib_cells(name):
    import tensorflow

    special = {
        "Conv": conv_lstm,
        "CudnnGRU": lambda: tensorflow.contrib.cudnn_rnn.CudnnCompatibleGRUCell(UNITS),
    }
    cell = special[name]() if name in special else getattr(contrib(), f"{name}Cell")(UNITS)
    training = tf.placeholder(tf.bool, [])
    outputs = [unroll(each)[0] for each in (Wrapper(cell, 0.5, training=training), cell)]
    with session(zoo.UNOPTIMISED) as opened:
        np.testing.assert_allclose(*opened.run(outputs, {training: False}), atol=1e-6)
        dropped, plain = opened.run(outputs, {training: True})
    np.testing.assert_allclose(dropped[:, 0], plain[:, 0], atol=1e-6)
    assert not np.allclose(dropped, plain)


@pytest.mark.regression
@pytest.mark.parametrize(
    "make, bound",
    [
        (lambda: rnn_cell.GRUCell(16), 1),
        (lambda: rnn_cell.BasicLSTMCell(16, state_is_tuple=False), 100),
    ],
    ids=["gru", "joined_lstm"],
)
def test_carried_memory_is_never_rescaled(make, bound):
    cell, x = make(), sequences(batch=4, steps=100)
    stock = rnn_cell.DropoutWrapper(
        cell, state_keep_prob=0.5, variational_recurrent=True, dtype=tf.float32
    )
    stock, ours = run([unroll(c, x)[1] for c in (stock, Wrapper(cell, 0.5, training=True))])
    assert np.abs(stock).max() > 1e10
    assert np.abs(ours).max() <= bound


@hypothesis.settings(max_examples=4, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(st.floats(0, 0.95), st.integers(0, 3), st.sampled_from(["float16", "float64"]))
def test_a_gru_stays_bounded(rate, batch, dtype):
    with tf.Graph().as_default():
        cell = Wrapper(rnn_cell.GRUCell(8), rate, input_rate=rate, training=True, seed=0)
        outputs = run(unroll(cell, tf.cast(sequences(batch, 30), dtype))[0])
    assert outputs.shape == (batch, 30, 8) and (np.abs(outputs) <= 1).all()


@pytest.mark.slow
@both_control_flows
def test_gradients_match_finite_differences(version):
    x = tf.cast(sequences(), tf.float64)
    with control_flow(version):
        cell = Wrapper(rnn_cell.GRUCell(UNITS), 0.5, input_rate=0.3, training=True)
        loss = tf.reduce_sum(unroll(cell, x, sequence_length=[3, 2])[0] ** 2)
        [gradient] = tso.gradients(loss, x)
    at, step = run(x), 1e-6 * np.random.RandomState(1).randn(2, 3, UNITS)
    # Each new session repeats the seeded weights and masks.
    (up, slope), (down, _) = (run([loss, gradient], {x: at + s}) for s in (step, -step))
    assert (up - down) / 2 == pytest.approx((slope * step).sum(), rel=1e-4)


@pytest.mark.regression
def test_nan_in_padded_steps():
    values = np.ones([2, 3, UNITS], "float32")
    values[1, 2, 0] = np.nan
    cell, x, lengths = rnn_cell.LSTMCell(UNITS), tf.constant(values), tf.constant([3, 2])
    cells = (cell, Wrapper(cell, 0.5, training=True))
    outputs = [unroll(each, x, sequence_length=lengths)[0] for each in cells]
    gradients = [tf.gradients(output, cell.weights)[0] for output in outputs]
    stock, ours = run(gradients)
    assert np.isnan(stock).any() and np.isfinite(ours).all() and ours.any()
    # A NaN in a real step is not hidden.
    np.testing.assert_array_equal(*np.isnan(run(outputs, {lengths: [3, 3]})))


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnn_cell.LSTMCell(UNITS),
        lambda: tso.multi_rnn_cell(rnn_cell.ResidualWrapper(rnn_cell.GRUCell(UNITS)), 2),
        lambda: tf.keras.layers.GRUCell(UNITS),
    ],
    ids=["lstm", "stack", "keras"],
)
def test_names_state_and_checkpoint_keys_are_kept(make, tmp_path):
    def describe(wrap):
        with tf.Graph().as_default():
            cell = wrap(make())
            _, state = unroll(cell)
            with session():
                path = tf.train.Checkpoint(cell=cell).write(str(tmp_path / "objects"))
            shapes = tf.nest.map_structure(lambda part: part.shape.as_list(), state)
            weights = [weight.name for weight in cell.trainable_weights]
            return variables(), weights, repr(shapes), tf.train.list_variables(path)

    assert describe(lambda cell: Wrapper(cell, 0.5, training=True)) == describe(lambda cell: cell)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_keras_layer_has_the_names_that_0_1_0_saved(stacked):
    cell = Wrapper(tf.keras.layers.GRUCell(UNITS, name="cell"), 0.5, training=True)
    tf.keras.layers.RNN([cell] if stacked else cell, name="rnn")(sequences())
    name = variables()[0][0]
    in_stack = r"stacked_rnn_cells[_\d]*/" if stacked and TF_VERSION > (2, 1) else ""
    assert re.fullmatch(f"rnn/{in_stack}cell/kernel", name)


@needs_tf2
@pytest.mark.eager
def test_a_variable_as_the_flag_in_a_function():
    training = tf.Variable(True)
    inner = tf.keras.layers.SimpleRNNCell(
        WIDTH, None, kernel_initializer="identity", recurrent_initializer="identity"
    )
    cell, x = Wrapper(inner, 0.5, training=training), tf.ones([BATCH, STEPS, WIDTH])
    outputs = tf.function(lambda: unroll(cell, x)[0])
    assert all_differ(np.vstack([masks_of(outputs().numpy()) for _ in range(2)]))
    training.assign(False)
    np.testing.assert_array_equal(outputs(), np.cumsum(x, 1))


@pytest.mark.parametrize(
    "make, name",
    [
        (zoo.CachesLazily, "CachesLazily"),
        (lambda: zoo.ScaledLSTM(2.0), "ScaledLSTM"),
        (lambda: tso.multi_rnn_cell([rnn_cell.GRUCell(2), zoo.SkipsSuper("s")]), "SkipsSuper"),
        pytest.param(lambda: contrib().PhasedLSTMCell(2), "PhasedLSTMCell", marks=needs_contrib),
    ],
)
def test_unknown_cells_are_refused_by_name(make, name):
    with pytest.raises(tso.InvalidArgumentError, match=f"cannot treat {name}"):
        Wrapper(make(), 0.5, training=True)


@pytest.mark.parametrize(
    "name, value",
    [
        ("rate", -0.2),
        ("rate", 50),
        ("rate", lambda: tf.constant(1.0)),
        ("rate", lambda: tf.placeholder(tf.float32, [2])),
        ("input_rate", 1.0),
        ("training", None),
        ("seed", 0.5),
        ("cell", None),
    ],
)
def test_bad_arguments(name, value):
    arguments = {"cell": rnn_cell.GRUCell(2), "rate": 0.1, "training": True}
    arguments[name] = value() if callable(value) else value
    with pytest.raises(tso.InvalidArgumentError, match=f"^{name}="):
        Wrapper(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, method",
    [
        (lambda: rnn_cell.GRUCell(UNITS), "one_pass"),
        (lambda: rnn_cell.LSTMCell(UNITS, state_is_tuple=False), "one_pass"),
        (lambda: rnn_cell.BasicRNNCell(UNITS), "loop"),
    ],
)
def test_per_example_gradients(make, method):
    x = tf.placeholder_with_default(sequences(), [None, None, UNITS])
    training = tf.placeholder_with_default(True, [])
    with control_flow(1):
        cell = Wrapper(make(), 0.5, input_rate=0.2, training=training)
        losses = tf.reduce_sum(unroll(cell, x, sequence_length=[3, 2])[0] ** 2, [1, 2])
        weights = tf.trainable_variables()
        rows = tso.per_example_gradients(losses, weights, method=method)
        expected = [tf.gradients(losses[i], weights) for i in range(2)]
    with session(zoo.UNOPTIMISED) as opened:
        got, expected = opened.run([rows, expected])
    for ours, *theirs in zip(got, *expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
