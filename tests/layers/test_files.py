"""The files of TensorFlow 2: `.keras`, exports and TensorFlow Lite."""

import pathlib

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.layers.reference import (
    FEATURES,
    STEPS,
    UNITS,
    assert_all_close,
    keras,
    normal,
    our_layer,
    random_weights,
)
from tests.support import KERAS_3, TF_VERSION

pytestmark = [pytest.mark.eager, pytest.mark.skipif(TF_VERSION < (2, 15), reason="are too new")]
slow = pytest.mark.slow

X = normal(2, STEPS, FEATURES, dtype="float32") * np.float32([0, 1, 1, 0, 1])[:, None]


def stack(lstm, gru, batch=None):
    both = keras.layers.Bidirectional(lstm(UNITS, return_sequences=True))
    return keras.Sequential([keras.Input(X.shape[1:], batch), keras.layers.Masking(), both, gru(3)])


def classes(model):
    return type(model.layers[1].backward_layer), type(model.layers[2])


def test_the_stock_layers_of_a_keras_file_become_ours_only_on_request(tmp_path):
    stock, path = stack(keras.layers.LSTM, keras.layers.GRU), str(tmp_path / "model.keras")
    stock.save(path)
    loaded = keras.models.load_model(path, tso.custom_objects())
    assert classes(loaded) == (tso.LSTM, tso.GRU)
    assert_all_close(loaded(X), stock(X), 1e-5)
    assert classes(keras.models.load_model(path)) == classes(stock)


def test_our_layers_load_from_a_keras_file_with_their_arguments(tmp_path):
    options = {"seed": 3, "weight_dropout": 0.25, "recurrent_dropout": 0.5, "implementation": 2}
    model = stack(tso.lstm_layer, lambda units: tso.gru_layer(units, **options))
    model.save(str(tmp_path / "model.keras"))
    loaded = keras.models.load_model(str(tmp_path / "model.keras"))
    assert classes(loaded) == (tso.LSTM, tso.GRU)
    assert options.items() <= loaded.layers[2].get_config().items()
    assert_all_close(loaded(X), model(X), 0)


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 reads its own files in test_saving.py")
def test_keras_3_keeps_the_hard_sigmoid_of_the_golden_hdf5_file(tmp_path):
    def hard_sigmoid(z):
        return tf.clip_by_value(0.2 * z + 0.5, 0, 1)

    golden = pathlib.Path(__file__).parent / "golden" / "model.h5"
    model = keras.models.load_model(str(golden), tso.custom_objects())
    stock = keras.layers.LSTM(UNITS, recurrent_activation=hard_sigmoid, return_sequences=True)
    stock.build(X.shape)
    stock.set_weights(random_weights(stock))
    model.save(str(tmp_path / "model.keras"))
    for loaded in (model, keras.models.load_model(str(tmp_path / "model.keras"))):
        assert_all_close(loaded(X), stock(X), 1e-5)


@slow
def test_an_export_runs(tmp_path):
    model = stack(tso.lstm_layer, tso.gru_layer)
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_all_close(loaded.serve(X), model(X), 1e-5)


@pytest.mark.parametrize(
    "source, kind, options",
    [
        ("function", "gru_reset_after", {}),
        pytest.param("function", "gru", {"activation": "relu", "dropout": 0.5}, marks=slow),
        pytest.param("model", "gru", {}, marks=slow),
    ],
    ids=str,
)
def test_tensorflow_lite(source, kind, options):
    model = stack(tso.lstm_layer, lambda units: our_layer(kind, units, **options), len(X))
    if source == "model":
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
    else:
        function = tf.function(lambda x: model(x)).get_concrete_function(X)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    output = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert_all_close(output, model(X), 1e-5)
