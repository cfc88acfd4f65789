"""Weights that cuDNN trained. The oracle is cuDNN's published equations, in NumPy.

A test checks it against the converters of TensorFlow 1.
"""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cells.zoo import UNOPTIMISED, contrib, rnn_cell
from tests.layers.cudnn_oracle import UNITS, Cudnn
from tests.support import control_flow, needs_contrib, needs_kernel, session

layers = tf.keras.layers
X = np.random.RandomState(0).randn(2, 4, 5).astype("float32")
SIGMOID = {"recurrent_activation": "sigmoid", "return_sequences": True}


def trained(kind, depth=1, both_ways=False, scope=None, by_keras=False, x=X):
    """Return the tensors that such a stack saves, and its outputs."""
    tensors = {}
    for at in range(depth):
        outputs = []
        for way, long_way, step in [("fw", "forward", 1), ("bw", "backward", -1)][: 1 + both_ways]:
            layer = Cudnn(kind, x.shape[2])
            outputs.append(layer(x[:, ::step])[:, ::step])
            if by_keras:
                number = f"_{at}" if at else ""
                prefix = f"bidirectional{number}/{long_way}_" * both_ways + f"cu_dnn{kind}{number}"
                saved = layer.as_keras_saves_it()
            else:
                inner = f"stack_bidirectional_rnn/cell_{at}/bidirectional_rnn/{way}"
                inner = inner if both_ways else f"rnn/multi_rnn_cell/cell_{at}"
                prefix, saved = f"{scope or 'cudnn_' + kind}/{inner}", layer.as_contrib_saves_it()
            tensors.update({f"{prefix}/{name}": value for name, value in saved.items()})
        x = np.concatenate(outputs, 2)
    return tensors, x


@pytest.fixture
def restore(tmp_path):
    def write_and_restore(tensors, fetches, **options):
        path = str(tmp_path / "model")
        with tf.Graph().as_default(), tf.Session(config=UNOPTIMISED) as writer:
            names, values = list(tensors), list(tensors.values())
            slices = [""] * len(names)
            writer.run(
                tf.raw_ops.SaveV2(
                    prefix=path, tensor_names=names, shape_and_slices=slices, tensors=values
                )
            )
        with tf.Session(config=UNOPTIMISED) as opened:
            report = tso.restore_checkpoint(opened, path, **options)
            return opened.run(fetches), report

    return write_and_restore


def dynamic(*cells, x=X, **options):
    return tf.nn.dynamic_rnn(tso.multi_rnn_cell(cells), tf.constant(x), dtype="float32", **options)[
        0
    ]


def bidirectional(make, depth=2):
    x = tf.constant(X)
    for at in range(depth):
        with tf.variable_scope(f"layer_{at}"):
            x = tf.concat(tf.nn.bidirectional_dynamic_rnn(make(), make(), x, dtype=x.dtype)[0], 2)
    return x


def chain(*stack):
    x = tf.constant(X)
    for layer in stack:
        x = layer(x)
    return x


def lstm(**options):
    return rnn_cell.LSTMCell(UNITS, **options)


def keras_gru(cls=layers.GRU):
    return cls(UNITS, reset_after=True, **SIGMOID)


def fused():
    cell = contrib().LSTMBlockFusedCell(UNITS, forget_bias=0.5)
    return tf.transpose(cell(tf.constant(X.transpose(1, 0, 2)), dtype=tf.float32)[0], [1, 0, 2])


def partitioned():
    with tf.variable_scope("model", partitioner=tf.fixed_size_partitioner(2)):
        return dynamic(lstm())


def compatible_gru():
    return tensorflow.contrib.cudnn_rnn.CudnnCompatibleGRUCell(UNITS)


def case(name, saved, build, *marks):
    return pytest.param(saved, build, id=name, marks=marks)


slow = pytest.mark.slow
TWO, BOTH = {"depth": 2}, {"depth": 2, "both_ways": True}
MODELS = [
    case(
        "cells",
        {"kind": "lstm", **TWO},
        lambda: dynamic(lstm(), rnn_cell.BasicLSTMCell(UNITS, forget_bias=0.25)),
    ),
    case("both ways", {"kind": "lstm", **BOTH}, lambda: bidirectional(lstm), slow),
    case("partitioned", {"kind": "lstm"}, partitioned),
    case(
        "dropped",
        {"kind": "lstm"},
        lambda: dynamic(tso.RecurrentDropoutWrapper(lstm(), 0.5, training=tf.constant(False))),
        slow,
    ),
    case("block", {"kind": "lstm"}, lambda: dynamic(contrib().LSTMBlockCell(UNITS)), needs_contrib),
    case("fused", {"kind": "lstm"}, fused, needs_contrib),
    case(
        "keras and ours",
        {"kind": "lstm", **TWO},
        lambda: chain(layers.LSTM(UNITS, **SIGMOID), tso.LSTM(UNITS, **SIGMOID)),
    ),
    case(
        "keras stack",
        {"kind": "lstm", **TWO},
        lambda: chain(
            layers.RNN([layers.LSTMCell(UNITS, "tanh", "sigmoid") for _ in "12"], True),
        ),
        slow,
    ),
    case("gru", {"kind": "gru", **TWO}, lambda: chain(keras_gru(), keras_gru(tso.GRU))),
    case(
        "compiled",
        {"kind": "lstm"},
        lambda: chain(tso.LSTM(UNITS, compiled=True, **SIGMOID)),
        needs_kernel,
    ),
    case(
        "gru both ways",
        {"kind": "gru", **BOTH},
        lambda: chain(*(layers.Bidirectional(keras_gru()) for _ in "12")),
        slow,
    ),
    case(
        "gru cell",
        {"kind": "gru", **TWO},
        lambda: dynamic(*(compatible_gru() for _ in "12")),
        needs_contrib,
    ),
    case("relu", {"kind": "rnn_relu"}, lambda: dynamic(rnn_cell.BasicRNNCell(UNITS, tf.nn.relu))),
    case(
        "from keras", {"kind": "lstm", "by_keras": True, **BOTH}, lambda: bidirectional(lstm), slow
    ),
    case("gru from keras", {"kind": "gru", "by_keras": True}, lambda: chain(keras_gru())),
]


@pytest.mark.parametrize("saved, build", MODELS)
@pytest.mark.quick_cases(3)
def test_the_outputs_are_those_of_cudnn(saved, build, restore):
    tensors, expected = trained(**saved)
    outputs, report = restore(tensors, build())
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert not report.unused and set(report.mapped.values()) <= set(tensors)


@needs_contrib
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_oracle_saves_what_tensorflow_does(kind):
    from tensorflow.contrib.cudnn_rnn.python.ops import cudnn_rnn_ops
    from tensorflow.python.keras.saving.hdf5_format import preprocess_weights_for_loading

    layer = Cudnn(kind, X.shape[2])
    converter = getattr(cudnn_rnn_ops, f"CudnnParamsFormatConverter{kind.upper()}")(1, UNITS, 5)
    theirs = converter._cu_canonical_to_tf_canonical([*layer.w, *layer.r], [*layer.bw, *layer.br])
    stock = keras_gru() if kind == "gru" else layers.LSTM(UNITS, **SIGMOID)
    outputs = chain(stock)
    weights = preprocess_weights_for_loading(stock, list(layer.as_keras_saves_it().values()))
    with session(UNOPTIMISED) as opened:
        np.testing.assert_equal(
            opened.run(list(map(tf.convert_to_tensor, theirs[0] + theirs[1]))),
            list(layer.as_contrib_saves_it().values()),
        )
        for variable, value in zip(stock.weights, weights):
            variable.load(value, opened)
        np.testing.assert_allclose(opened.run(outputs), layer(X), atol=1e-5)


@pytest.mark.regression
def test_a_dict_corrects_the_forget_bias_too(restore, tmp_path):
    tensors, expected = trained("lstm")
    outputs = dynamic(lstm())
    named = dict(zip(tensors, tf.global_variables()))
    np.testing.assert_allclose(restore(tensors, outputs, var_list=named)[0], expected, atol=1e-5)
    with tf.Session() as opened:
        tf.train.Saver(named).restore(opened, str(tmp_path / "model"))
        assert abs(opened.run(outputs) - expected).max() > 0.05


def test_a_dict_names_a_keras_layer_by_its_kernel(restore):
    tensors, expected = trained("lstm")
    layer = layers.LSTM(UNITS, **SIGMOID)
    outputs, _ = restore(tensors, chain(layer), var_list={next(iter(tensors)): layer.weights[0]})
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=slow)])
def test_a_training_graph_with_slots_and_averages(version, restore):
    tensors, expected = trained("lstm")
    with control_flow(version):
        outputs = dynamic(lstm())
        tf.train.MomentumOptimizer(0.1, 0.9).minimize(outputs)
    averages = tf.train.ExponentialMovingAverage(0.9)
    averages.apply(tf.trainable_variables())
    with pytest.raises(tso.CheckpointError, match="(?s)Momentum.*var_list=tf.trainable_variables"):
        restore({**tensors, "cudnn_lstm/opaque_kernel/Momentum": np.zeros(9)}, [])
    for slot in ("Momentum", "ExponentialMovingAverage"):
        tensors.update({f"{name}/{slot}": tensors[name] for name in list(tensors)[:2]})
    got, _ = restore(
        tensors, {v.op.name.partition("lstm_cell/")[2]: v for v in tf.global_variables()}
    )
    np.testing.assert_array_equal(got["bias/Momentum"], list(tensors.values())[1])
    np.testing.assert_array_equal(got["bias/ExponentialMovingAverage"], got["bias"])
    got, _ = restore(tensors, outputs, var_list=averages.variables_to_restore())
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_scopes_and_numbers_pair_the_layers(restore):
    first, middle = trained("lstm", scope="encoder/cudnn_lstm_9")
    second, encoded = trained("lstm", scope="encoder/cudnn_lstm_10", x=middle)
    third, decoded = trained("lstm", scope="decoder/cudnn_lstm")
    tensors = {**first, **second, **third}
    outputs = [dynamic(lstm(), scope="decoder/rnn"), dynamic(lstm(), lstm(), scope="encoder/rnn")]
    np.testing.assert_allclose(restore(tensors, outputs)[0], [decoded, encoded], atol=1e-5)
    _, report = restore(tensors, [], var_list=tf.global_variables()[-2:])
    assert set(report.mapped.values()) == set(second)
    with tf.Graph().as_default(), pytest.raises(tso.CheckpointError, match="could take.*scope"):
        restore(tensors, dynamic(lstm()))


def test_an_ordinary_cell_with_cudnns_name(restore):
    tensors, expected = trained("lstm")
    outputs = dynamic(lstm(name="cudnn_compatible_lstm_cell"), scope="cudnn_lstm/rnn")
    with pytest.warns(tso.SafetyWarning, match="forget_bias=0"):
        biases, _ = restore(tensors, tf.global_variables()[1])
    np.testing.assert_array_equal(biases, list(tensors.values())[1])
    tensors["cudnn_lstm/opaque_kernel"] = np.zeros(9)
    np.testing.assert_allclose(restore(tensors, outputs)[0], expected, atol=1e-5)


def refusal(saved, build, message, *marks):
    return pytest.param(saved, build, message, id=message, marks=marks)


LSTM, GRU = {"kind": "lstm"}, {"kind": "gru"}
REFUSALS = [
    refusal(GRU, lambda: dynamic(rnn_cell.GRUCell(UNITS)), "reset gate before"),
    refusal(GRU, lambda: dynamic(contrib().GRUBlockCell(UNITS)), "reset gate", needs_contrib),
    refusal(GRU, lambda: chain(layers.GRU(UNITS, reset_after=False)), "reset_after=True"),
    refusal(
        LSTM,
        lambda: chain(layers.LSTM(UNITS, recurrent_activation="hard_sigmoid")),
        'recurrent_activation="sigmoid"',
    ),
    refusal(
        LSTM,
        lambda: chain(tso.LSTM(UNITS, recurrent_activation="hard_sigmoid", compiled=True)),
        "other activations",
        needs_kernel,
    ),
    refusal(LSTM, lambda: chain(layers.LSTM(UNITS, use_bias=False)), "use_bias"),
    refusal(LSTM, lambda: dynamic(lstm(use_peepholes=True)), "peepholes"),
    refusal(LSTM, lambda: dynamic(lstm(cell_clip=1.0)), "cell_clip"),
    refusal(LSTM, lambda: dynamic(lstm(activation=tf.nn.relu)), "another activation"),
    refusal(LSTM, lambda: dynamic(lstm(num_proj=UNITS)), "projection"),
    refusal(LSTM, lambda: lstm().build(tf.TensorShape([2, 5])), "never called"),
    refusal(
        LSTM, lambda: dynamic(contrib().LSTMBlockCell(UNITS, cell_clip=1.0)), "clip", needs_contrib
    ),
    refusal(LSTM, lambda: dynamic(rnn_cell.LSTMCell(4)), "4 units.*does not fit.*3 units"),
    refusal({**LSTM, **TWO}, lambda: dynamic(lstm()), "trained 2 LSTM.*has 1"),
    refusal({**LSTM, **TWO}, lambda: bidirectional(lstm, 1), "directions differ"),
    refusal({"kind": "rnn_relu"}, lambda: dynamic(rnn_cell.BasicRNNCell(UNITS)), '"relu"'),
]


@pytest.mark.parametrize("saved, build, message", REFUSALS)
def test_other_maths_is_refused(saved, build, message, restore):
    build()
    with pytest.raises(tso.CheckpointError, match=message):
        restore(trained(**saved)[0], [])
