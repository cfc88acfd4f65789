"""A cell's checkpoint in a layer, and a layer's in a cell, against the model that saved it."""

import os

import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cells.zoo import UNOPTIMISED, contrib, layer_norm_lstm, rnn_cell
from tests.layers.reference import assert_all_close, keras, normal, randomised_session
from tests.support import needs_contrib

pytestmark = pytest.mark.filterwarnings("error::tfsafeops.SafetyWarning")
slow = pytest.mark.slow

X = normal(2, 4, 3, dtype="float32")
SIGMOID = {"recurrent_activation": "sigmoid", "return_sequences": True}


def cells(*makers, run=tf.nn.dynamic_rnn):
    def build():
        stack = [make() for make in makers]
        cell = rnn_cell.MultiRNNCell(stack) if stack[1:] else stack[0]
        return run(cell, tf.constant(X), dtype=tf.float32)[0]

    return build


def layers(*makers):
    def build():
        x = tf.constant(X)
        for make in makers:
            x = make()(x)
        return x

    return build


def lstm(cls=tso.LSTM, units=3, **options):
    return lambda: cls(units, **{**SIGMOID, **options})


def gru(cls=tso.GRU, **options):
    return lambda: cls(3, **{**SIGMOID, "reset_after": False, **options})


def cell(units=3, **options):
    return lambda: rnn_cell.LSTMCell(units, **options)


def two_bidirectional_layers():
    x = tf.constant(X)
    for at in range(2):
        both = tf.nn.bidirectional_dynamic_rnn(
            cell()(), cell()(), x, dtype=tf.float32, scope=f"layer_{at}"
        )
        x = tf.concat(both[0], 2)
    return x


@pytest.fixture
def moved(tmp_path):
    def save_and_restore(build_first, build_second, meta=True, **options):
        with tf.Graph().as_default():
            outputs = build_first()
            with randomised_session() as opened:
                path = tf.train.Saver().save(opened, str(tmp_path / "model"))
                expected = opened.run(outputs)
        if not meta:
            os.remove(f"{path}.meta")
        with tf.Graph().as_default(), tf.Session(config=UNOPTIMISED) as opened:
            outputs = build_second()
            options = {
                name: value() if callable(value) else value for name, value in options.items()
            }
            tso.restore_checkpoint(opened, path, **options)
            assert_all_close(opened.run(outputs), expected, 1e-4)

    return save_and_restore


def twins(name, first, second, *marks):
    return pytest.param(first, second, id=name, marks=marks)


ELMO = cell(4, use_peepholes=True, num_proj=2, cell_clip=0.3, proj_clip=0.1, forget_bias=0.5)
ELMO_LAYER = lstm(units=4, peepholes=True, projection=2, cell_clip=0.3, projection_clip=0.1)
TWINS = [
    twins("projected", cells(ELMO), layers(ELMO_LAYER)),
    twins("fused", cells(ELMO, run=tso.dynamic_rnn), layers(ELMO_LAYER), slow),
    twins(
        "stock layers",
        cells(lambda: rnn_cell.BasicLSTMCell(3, activation=tf.nn.elu), lambda: rnn_cell.GRUCell(3)),
        layers(lstm(keras.layers.LSTM, activation="elu"), gru(keras.layers.GRU)),
    ),
    twins("stack", cells(cell(), cell(name="top"), cell()), layers(lstm(), lstm(), lstm()), slow),
    twins(
        "bidirectional",
        two_bidirectional_layers,
        layers(*[lambda: keras.layers.Bidirectional(lstm()())] * 2),
        slow,
    ),
    twins(
        "layer norm",
        cells(lambda: contrib().LayerNormBasicLSTMCell(3, forget_bias=2.0)),
        layers(lstm(layer_norm=True)),
        needs_contrib,
    ),
    twins(
        "everything",
        cells(lambda: layer_norm_lstm(4, True, 0.9, None, 2)),
        layers(lstm(units=4, peepholes=True, cell_clip=0.9, projection=2, layer_norm=True)),
        needs_contrib,
        slow,
    ),
    twins(
        "blocks",
        cells(
            lambda: contrib().LSTMBlockCell(3, cell_clip=0.3, use_peephole=True),
            lambda: contrib().GRUBlockCell(3),
        ),
        layers(lstm(cell_clip=0.3, peepholes=True), gru()),
        needs_contrib,
        slow,
    ),
    twins(
        "reset after",
        cells(lambda: tensorflow.contrib.cudnn_rnn.CudnnCompatibleGRUCell(3)),
        layers(gru(reset_after=True)),
        needs_contrib,
        slow,
    ),
]


@pytest.mark.parametrize("of_cells, of_layers", TWINS)
def test_the_outputs_stay_the_same_both_ways(of_cells, of_layers, moved):
    moved(of_cells, of_layers)
    moved(of_layers, of_cells)


@slow
def test_a_layer_without_a_bias_into_a_cell(moved):
    moved(layers(lstm(keras.layers.LSTM, use_bias=False)), cells(cell()))


@slow
def test_a_tied_stack_into_layers(moved):
    def tied():
        shared = cell()()
        return cells(lambda: shared, lambda: shared)()

    moved(tied, layers(lstm(), lstm()), untie=True)


def test_one_weight_in_a_dict_names_the_whole_cell(moved):
    def by_its_kernel():
        return {"rnn/lstm_cell/kernel": tf.global_variables()[0]}

    moved(cells(cell()), layers(lstm()), var_list=by_its_kernel)


def test_without_the_saved_graph_the_default_forget_bias_is_assumed_aloud(moved):
    with pytest.warns(tso.SafetyWarning, match="forget_bias=1.0"):
        moved(cells(cell()), layers(lstm()), meta=False)


@pytest.mark.parametrize(
    "saved, model, message",
    [
        (cells(cell()), layers(lstm(recurrent_activation="hard_sigmoid")), "other activations"),
        (layers(lstm(recurrent_activation="hard_sigmoid")), cells(cell()), "saved one's gates"),
        (cells(cell(activation=tf.nn.relu)), layers(lstm()), 'activation="relu"'),
        (cells(cell(cell_clip=0.3)), layers(lstm(cell_clip=3.0)), "cell_clip=0.3"),
        (cells(cell(num_proj=2, proj_clip=0.5)), layers(lstm(projection=2)), "projection_clip=0.5"),
        (cells(cell(use_peepholes=True)), layers(lstm()), "peepholes=True"),
        (layers(lstm(layer_norm=True)), cells(cell()), "layer_norm=True"),
        (cells(lambda: rnn_cell.GRUCell(3)), layers(gru(reset_after=True)), "reset_after=False"),
        (cells(cell()), layers(lstm(units=2)), "does not fit"),
        (cells(cell(), cell()), layers(lstm()), "has 2 LSTM"),
    ],
)
def test_another_step_is_refused(saved, model, message, moved):
    with pytest.raises(tso.CheckpointError, match=message):
        moved(saved, model)
