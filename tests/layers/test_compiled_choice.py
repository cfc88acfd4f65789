"""Where `compiled=` takes the kernel, and what happens where it cannot."""

import pickle
import warnings

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cli.launch import python
from tests.layers.reference import (
    BATCH,
    FEATURES,
    STEPS,
    TOLERANCE,
    assert_all_close,
    fed,
    keras,
    normal,
    our_layer,
    twins,
    uses_kernel,
)
from tests.layers.test_eager import STYLES, outputs_and_gradients
from tests.support import TF1, needs_keras_2, needs_kernel, needs_tf2, run, session
from tfsafeops._recurrence import compiled
from tfsafeops._tf import devices, native

slow = pytest.mark.slow

X = normal(BATCH, STEPS, FEATURES, dtype="float32")


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", tso.FallbackWarning)
        yield


@pytest.fixture
def created(monkeypatch):
    """The kernel's ops that are built, as their attributes."""
    ops, create = [], native.create
    monkeypatch.setattr(native, "create", lambda *given: ops.append(given[3]) or create(*given))
    return ops


@needs_kernel
def test_a_graph_has_the_kernel_only_if_it_is_asked_for(no_warnings):
    def used():
        return [uses_kernel(tso.gru_layer(2, compiled=c)(fed(X))) for c in (None, False, True)]

    with compiled.compiled_in_graphs():
        assert used() == [False, False, True]  # as an export has it
        types = [op.type for op in tf.get_default_graph().get_operations()]
        assert types.count(compiled.FORWARD_OP) == 1 + TF1
    assert used() == [False, False, True]


def test_another_process_is_not_expected_to_have_the_kernel(monkeypatch, created):
    monkeypatch.setattr(devices, "eager_device", lambda: "/job:worker/task:0")
    with compiled.compiled_in_graphs():
        tso.gru_layer(2)(fed(X))
    assert not created


def test_without_the_kernel_only_true_warns(monkeypatch, no_warnings):
    monkeypatch.setattr(compiled.native, "failure", lambda: "was not built")
    layer = tso.lstm_layer(2)
    with compiled.compiled_in_graphs():
        expected = layer(fed(X))
    layer.compiled = True
    with pytest.warns(tso.FallbackWarning, match="was not built.*compiler"):
        found = layer(fed(X))
    assert not uses_kernel([found, expected])
    assert_all_close(*run([found, expected]))


@needs_kernel
@pytest.mark.parametrize(
    "options, reason",
    [({"dtype": "float16"}, "not in float16"), ({"activation": "softmax"}, "tanh")],
)
def test_what_the_kernel_lacks_is_named(options, reason):
    x = fed(X.astype(options.get("dtype", "float32")))
    with pytest.warns(tso.FallbackWarning, match=reason):
        output = tso.lstm_layer(2, compiled=True, **options)(x)
    assert not uses_kernel(output)


def test_a_gpu_gets_its_own_loops(on_a_gpu, no_warnings):
    assert not uses_kernel(tso.lstm_layer(2, compiled=True)(fed(X)))


def test_the_config_holds_the_choice():
    assert "compiled" not in tso.LSTM(2).get_config()
    for choice in (True, False):
        assert tso.GRU.from_config(tso.GRU(2, compiled=choice).get_config()).compiled is choice
    with pytest.raises(tso.InvalidArgumentError, match="compiled='yes'"):
        tso.lstm_layer(2, compiled="yes")


@needs_kernel
@needs_keras_2
@slow
def test_an_exported_graph_trains_in_another_program(tmp_path):
    x, layer = tf.constant(X, name="x"), tso.lstm_layer(2, compiled=True, recurrent_dropout=0.5)
    y = tf.identity(layer(x, dropout_masks={"recurrent": 2 * np.ones([BATCH, 4, 2])}), name="y")
    with session() as opened:
        expected = opened.run(tf.gradients(y, x))[0]
        path = tf.train.Saver().save(opened, str(tmp_path / "model"))
    program = f"""if True:
        import pickle, tensorflow.compat.v1 as tf, tfsafeops
        with tf.Graph().as_default() as graph, tf.Session() as session:
            tf.train.import_meta_graph({path + ".meta"!r}).restore(session, {path!r})
            found = session.run(tf.gradients(*map(graph.get_tensor_by_name, ["y:0", "x:0"])))
        pickle.dump(found[0], open("found", "wb"))
    """
    result = python("-c", program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_all_close(pickle.loads((tmp_path / "found").read_bytes()), expected)


@needs_kernel
@slow
def test_it_keeps_to_the_threads_of_the_session():
    program = """if True:
        import glob, numpy as np, tensorflow.compat.v1 as tf, tfsafeops as tso

        def ticks():
            stats = (open(path).read() for path in glob.glob("/proc/self/task/*/stat"))
            return {s.split()[0]: int(s.rpartition(")")[2].split()[11]) for s in stats}

        config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
        with tf.Graph().as_default(), tf.Session(config=config) as session:
            x = tf.placeholder(tf.float32, [None, None, 1])
            y = tso.lstm_layer(256, compiled=True, recurrent_initializer="zeros")(x)
            session.run(tf.global_variables_initializer())
            session.run(y, {x: np.ones([1, 1, 1])})
            before = ticks()
            session.run(y, {x: np.ones([24, 1500, 1])})
            after = ticks()
        assert set(after) <= set(before), "it starts no thread of its own"
        print(sum(after[thread] - before[thread] > 2 for thread in after))
    """
    result = python("-c", program)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) == 1


@needs_kernel
@needs_tf2
@pytest.mark.eager
def test_by_default_only_eager_calls_take_it(created):
    layer = tso.lstm_layer(11)
    in_function = tensorflow.function(lambda x: layer(x))(X)
    assert not created
    assert_all_close(layer(X), in_function, 1e-6)
    assert [op["records"] for op in created] == [0]


@needs_kernel
@needs_tf2
@pytest.mark.eager
def test_hard_sigmoid_is_that_of_the_keras_in_use(created):
    ours, stock = twins("gru", activation=tf.nn.relu, recurrent_activation="hard_sigmoid")
    found, expected = (outputs_and_gradients("gru", layer, layer) for layer in (ours, stock))
    assert_all_close(found, expected, TOLERANCE)
    assert created


@needs_kernel
@needs_tf2
@pytest.mark.eager
@slow
@pytest.mark.parametrize("style", [style for style in STYLES if style != "eager"])
def test_true_in_each_style_of_function(style, created, no_warnings):
    ours, stock = twins("lstm")
    ours.compiled = True
    expected = outputs_and_gradients("lstm", stock, stock)
    assert_all_close(STYLES[style]("lstm", ours), expected, TOLERANCE)
    assert bool(created) == ("xla" not in style)


@needs_kernel
@needs_tf2
@pytest.mark.eager
@slow
def test_under_vectorized_map():
    layer, x = our_layer("gru", compiled=True), tf.constant(X)
    expected = layer(x)
    assert_all_close(tf.vectorized_map(lambda row: layer(row[None])[0], x), expected, 1e-6)


@needs_tf2
@pytest.mark.eager
@slow
@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
@pytest.mark.parametrize("choice", [None, True])
def test_a_saved_model_needs_tensorflow_alone(choice, tmp_path):
    model = keras.Sequential([keras.Input(X.shape[1:]), tso.lstm_layer(2, compiled=choice)])
    expected = model(X)
    model.export(str(tmp_path))
    assert compiled.FORWARD_OP.encode() not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tensorflow.saved_model.load(str(tmp_path))
    assert_all_close(loaded.serve(X), expected, 1e-6)
