"""Saved models, among them golden files that must stay readable."""

import gzip
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.layers.make_golden import X, two_layers
from tests.layers.reference import UNITS, assert_all_close, keras, quick_session, random_weights
from tests.support import needs_keras_2, needs_tf2

GOLDEN = pathlib.Path(__file__).parent / "golden"

IMPORT_AND_TRAIN = """
import sys
import numpy as np
import tensorflow.compat.v1 as tf
import tfsafeops

meta_graph, checkpoint, results = sys.argv[1:]
with tf.Graph().as_default() as graph, tf.Session() as session:
    tf.train.import_meta_graph(meta_graph).restore(session, checkpoint)
    loss, weights = graph.get_tensor_by_name("loss:0"), tf.trainable_variables()
    gradients = tf.gradients(loss, weights)
    before = session.run([loss, *gradients])
    step = tf.train.GradientDescentOptimizer(0.1).apply_gradients(zip(gradients, weights))
    for _ in range(30):
        session.run(step, {"training:0": True})
    np.savez(results, *before, session.run(loss))
"""


def arrays(path):
    with np.load(path) as stored:
        return [stored[f"arr_{k}"] for k in range(len(stored))]


def small_model(make_layer, **options):
    return keras.Sequential([make_layer(UNITS, input_shape=X.shape[1:], **options)])


@pytest.mark.slow
def test_a_fresh_process_differentiates_and_trains_the_golden_meta_graph(tmp_path):
    meta_graph, results = tmp_path / "graph.meta", tmp_path / "results.npz"
    meta_graph.write_bytes(gzip.decompress((GOLDEN / "graph.meta.gz").read_bytes()))
    paths = map(str, (meta_graph, GOLDEN / "graph", results))
    subprocess.run([sys.executable, "-c", IMPORT_AND_TRAIN, *paths], check=True)
    *before, trained_loss = arrays(results)
    assert_all_close(before, arrays(GOLDEN / "stock.npz"), 1e-5)
    assert trained_loss < before[0] / 2


@needs_keras_2
def test_the_golden_checkpoint():
    loss, weights = two_layers(tso.lstm_layer)
    by_name = {w.op.name.replace("lstm_cell/", ""): w for w in weights}  # tf-keras adds a scope
    with quick_session() as opened:
        tf.train.Saver(by_name).restore(opened, str(GOLDEN / "graph"))
        assert_all_close(opened.run(loss), arrays(GOLDEN / "stock.npz")[0], 1e-5)


@needs_keras_2
def test_the_golden_hdf5_file_keeps_the_defaults_it_was_saved_with():
    model = keras.models.load_model(str(GOLDEN / "model.h5"), tso.custom_objects())
    layer = model.layers[0]
    assert type(layer) is tso.LSTM
    assert (layer.seed, layer.recurrent_dropout, layer.implementation) == (7, 0.25, 1)
    stock = small_model(
        keras.layers.LSTM, recurrent_activation="hard_sigmoid", return_sequences=True
    )
    stock.set_weights(random_weights(layer))
    assert_all_close(model.predict_on_batch(X), stock.predict_on_batch(X), 1e-5)


@needs_keras_2
@pytest.mark.slow
def test_hdf5_through_bidirectional(tmp_path):
    both = keras.layers.Bidirectional(tso.lstm_layer(UNITS, seed=2), input_shape=X.shape[1:])
    model, path = keras.Sequential([both]), str(tmp_path / "model.h5")
    model.save(path)
    loaded = keras.models.load_model(path, tso.custom_objects())
    assert loaded.layers[0].backward_layer.seed == 2
    assert_all_close(loaded.predict_on_batch(X), model.predict_on_batch(X))


@needs_keras_2
@pytest.mark.parametrize("name", ["weights.h5", "checkpoint"])
@pytest.mark.quick_cases(1)
def test_weights_move_to_and_from_the_stock_layer(tmp_path, name):
    models = [small_model(make) for make in (tso.lstm_layer, keras.layers.LSTM, tso.lstm_layer)]
    expected = models[0].get_weights()
    for source, target in zip(models, models[1:]):
        source.save_weights(str(tmp_path / name))
        target.load_weights(str(tmp_path / name))
        assert_all_close(target.get_weights(), expected, 0)


@needs_keras_2
@pytest.mark.slow
def test_saved_model_of_a_graph(tmp_path):
    loss, weights = two_layers(tso.lstm_layer)
    names = ["loss:0", weights[0].handle.name]
    with quick_session() as opened:
        expected = opened.run([loss, tf.gradients(loss, weights[0])])
        inputs = {"x": loss.graph.get_tensor_by_name("x:0")}
        tf.saved_model.simple_save(opened, str(tmp_path / "model"), inputs, {"loss": loss})
    with tf.Graph().as_default() as graph, quick_session() as opened:
        tf.saved_model.load(opened, ["serve"], str(tmp_path / "model"))
        loss, weight = map(graph.get_tensor_by_name, names)
        assert_all_close(opened.run([loss, tf.gradients(loss, weight)]), expected, 1e-6)


@needs_keras_2
def test_a_graph_pruned_for_inference_says_why_it_has_no_gradient():
    x = tf.placeholder(tf.float32, X.shape, name="x")
    tf.identity(tso.lstm_layer(UNITS)(x), name="y")
    pruned = tf.graph_util.extract_sub_graph(x.graph.as_graph_def(), ["y"])
    x, y = tf.import_graph_def(pruned, return_elements=["x:0", "y:0"])
    with pytest.raises(tso.UnsupportedGraphError, match="pruned for inference"):
        tf.gradients(y, x)


@needs_tf2
@pytest.mark.eager
@needs_keras_2
def test_saved_model_of_a_keras_model(tmp_path):
    def output_and_gradients(model):
        with tf.GradientTape() as tape:
            output = model(tf.constant(X))
        return [output, tape.gradient(output, list(model.trainable_variables))]

    model = small_model(tso.lstm_layer, recurrent_dropout=0.1)
    model.predict_on_batch(X)
    model.save(str(tmp_path))
    as_keras = keras.models.load_model(str(tmp_path), tso.custom_objects())
    assert type(as_keras.layers[0]) is tso.LSTM
    for loaded in (as_keras, tensorflow.saved_model.load(str(tmp_path))):
        assert_all_close(output_and_gradients(loaded), output_and_gradients(model), 1e-5)
