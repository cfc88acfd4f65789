"""Keras' fit, evaluate and predict run the kernel by default, and no export holds it."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cli.launch import python
from tests.layers.reference import assert_all_close, keras, normal, random_weights
from tests.support import TF1, needs_kernel, needs_tf2
from tfsafeops._recurrence.compiled import BACKWARD_OP, FORWARD_OP
from tfsafeops._tf import native

pytestmark = needs_kernel
in_graph_mode = pytest.mark.skipif(not TF1, reason="Keras builds in the user's graph on 1.15")

X, Y = normal(6, 4, 3, dtype="float32"), normal(6, 2, dtype="float32")
X[0, 2:] = 0


def model_with(compiled, optimizer="sgd", **options):
    layers = [
        keras.layers.Masking(),
        tso.lstm_layer(3, return_sequences=True, compiled=compiled),
        tso.gru_layer(2, compiled=compiled),
    ]
    model = keras.Sequential([keras.layers.InputLayer(X.shape[1:]), *layers])
    model.set_weights(random_weights(model))
    model.compile(optimizer, "mse", **options)
    return model


def use(model, after_each=lambda: None):
    model.fit(X, Y, batch_size=3, shuffle=False, verbose=0)
    after_each()
    loss = model.evaluate(X, Y, batch_size=3, verbose=0)
    after_each()
    predictions = model.predict(X, batch_size=3, verbose=0)
    after_each()
    return [loss, predictions, model.get_weights()]


@pytest.fixture
def created(monkeypatch):
    types, create = [], native.create
    monkeypatch.setattr(native, "create", lambda *given: types.append(given[0]) or create(*given))
    return types


@in_graph_mode
@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: "sgd",
        lambda: tf.train.MomentumOptimizer(0.1, 0.9),
    ],
    ids=["keras", "native"],
)
def test_in_a_graph_the_kernel_runs_in_place_of_the_loops(optimizer):
    trace, runs = tf.RunMetadata(), []

    def note():
        runs.append([node.op for part in trace.partition_graphs for node in part.node])
        trace.Clear()

    options = {"options": tf.RunOptions(output_partition_graphs=True), "run_metadata": trace}
    with tf.Session():
        found = use(model_with(None, optimizer(), **options), note)
    with tf.Graph().as_default(), tf.Session():
        assert_all_close(found, use(model_with(False, optimizer())), 1e-5)
    counts = [[ops.count(each) for each in (FORWARD_OP, BACKWARD_OP, "LoopCond")] for ops in runs]
    assert counts == [[2, 2, 0], [2, 0, 0], [2, 0, 0]]


@in_graph_mode
@pytest.mark.slow
def test_the_graph_is_exported_without_the_kernel_and_still_trains(created):
    with tf.Session() as session:
        model = model_with(None)
        model.train_on_batch(X, Y)
        assert BACKWARD_OP in created
        exports = [
            session.graph.as_graph_def(add_shapes=True),
            tf.train.export_meta_graph(clear_devices=True),
            tf.train.export_meta_graph(),
        ]
        feed = {model.input.name: X, model._feed_targets[0].name: Y}
        step = model.train_function.updates_op.name
    assert not any(b"TfsafeopsRecurrence" in each.SerializeToString() for each in exports)
    for export in exports[1:]:
        with tf.Graph().as_default(), tf.Session() as session:
            tf.train.import_meta_graph(export)
            session.run(tf.global_variables_initializer())
            before = session.run(model.output.name, feed)
            session.run(step, feed)
            assert not np.allclose(before, session.run(model.output.name, feed))


@in_graph_mode
@pytest.mark.slow
def test_a_saved_model_made_after_fit_private_runs_on_tensorflow_alone(created, tmp_path):
    folder = str(tmp_path / "export")
    with tf.Session() as session:
        model = model_with(None)
        options = {"clip_norm": 1.0, "batch_size": 3, "noise_multiplier": 1.0, "delta": 1e-3}
        tso.fit_private(model, X, Y, epochs=1, verbose=0, **options)
        assert BACKWARD_OP in created
        tf.saved_model.simple_save(session, folder, {"x": model.input}, {"y": model.output})
        np.savez(tmp_path / "data.npz", x=X, y=model.predict(X))
    program = f"""if True:
        import numpy as np, tensorflow as tf
        with tf.Session() as session, np.load("data.npz") as data:
            tf.saved_model.load(session, ["serve"], {folder!r})
            found = session.run({model.output.name!r}, {{{model.input.name!r}: data["x"]}})
            np.testing.assert_allclose(found, data["y"], atol=1e-5)
    """
    result = python("-c", program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_an_eager_program_each_of_keras_functions_has_it(created, steps):
    options, runs = {"steps_per_execution": steps}, []

    def note():
        runs.append(set(created))
        created.clear()

    model = model_with(None, **options)
    assert not created
    found = use(model, note)
    assert runs == [{FORWARD_OP, BACKWARD_OP}, {FORWARD_OP}, {FORWARD_OP}]
    assert_all_close(found, use(model_with(False, **options)), 1e-5)
    assert not created


@needs_tf2
@pytest.mark.eager
@pytest.mark.slow
def test_a_users_functions_and_exports_do_not(created, tmp_path):
    model = model_with(None)

    def predict_function(x):
        return model(x)

    tensorflow.function(predict_function)(X)
    assert not created
    inner = tensorflow.function(lambda x: model(x))
    outer = keras.Sequential([keras.layers.Lambda(lambda x: inner(x), output_shape=(2,))])
    outer.predict(X, verbose=0)
    assert not created

    predictions = use(model)[1]
    model.export(str(tmp_path / "export"))
    tensorflow.saved_model.save(model, str(tmp_path / "saved"))
    for folder in ("export", "saved"):
        assert b"TfsafeopsRecurrence" not in (tmp_path / folder / "saved_model.pb").read_bytes()
    loaded = tensorflow.saved_model.load(str(tmp_path / "export"))
    assert_all_close(loaded.serve(X), predictions, 1e-5)
