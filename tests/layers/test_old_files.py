"""`.h5` files of cuDNN's layers and of Keras 2.0, written here as they wrote them."""

import json

import h5py
import numpy as np
import pytest

import tfsafeops as tso
from tests.layers.cudnn_oracle import Cudnn
from tests.layers.reference import assert_all_close, keras, normal, numpy_layer
from tests.support import TF1

pytestmark = [] if TF1 else [pytest.mark.eager]

X = normal(2, 4, 5, dtype="float32")
INITIALIZERS = {
    "kernel_initializer": {
        "class_name": "VarianceScaling",
        "config": {"scale": 1.0, "mode": "fan_avg", "distribution": "uniform", "seed": None},
    },
    "recurrent_initializer": {"class_name": "Orthogonal", "config": {"gain": 1.0, "seed": None}},
    "bias_initializer": {"class_name": "Zeros", "config": {}},
}


def config(class_name, name, **options):
    shared = {"name": name, "trainable": True, "units": 3, "return_sequences": True}
    shared.update(go_backwards=False, stateful=False, kernel_regularizer=None, **INITIALIZERS)
    return {"class_name": class_name, "config": {**shared, **options}}


def write(path, *layers):
    """Each of `layers` is a config and its weights."""
    shape = {"batch_input_shape": [None, None, X.shape[2]], "dtype": "float32"}
    configs = [layer for layer, _ in layers]
    configs[0] = {**configs[0], "config": {**configs[0]["config"], **shape}}
    names = [each["config"]["name"] for each in configs]
    with h5py.File(str(path), "w") as file:
        model = json.dumps({"class_name": "Sequential", "config": configs})
        file.attrs["model_config"] = np.bytes_(model)
        weights = file.create_group("model_weights")
        weights.attrs.update(keras_version=np.bytes_("2.0.9"), backend=np.bytes_("tensorflow"))
        weights.attrs["layer_names"] = np.array(names, "S")
        for name, (_, arrays) in zip(names, layers):
            group = weights.create_group(name)
            group.attrs["weight_names"] = np.array([f"w{k}" for k in range(len(arrays))], "S")
            group.update({f"w{k}": array for k, array in enumerate(arrays)})
    return str(path)


def saved(*trained):
    return [array for each in trained for array in each.as_keras_saves_it().values()]


def test_a_model_of_cudnn_layers_runs_on_a_cpu_and_saves_again(tmp_path):
    forward, backward, top = Cudnn("lstm", 5), Cudnn("lstm", 5), Cudnn("gru", 6)
    inner = config("CuDNNLSTM", "inner", unit_forget_bias=True)
    both = {"class_name": "Bidirectional", "config": {"name": "both", "layer": inner}}
    layers = (both, saved(forward, backward)), (config("CuDNNGRU", "top"), saved(top))
    expected = top(np.concatenate([forward(X), backward(X[:, ::-1])[:, ::-1]], 2))
    model = keras.models.load_model(write(tmp_path / "old.h5", *layers), tso.custom_objects())
    assert_all_close(model.predict(X), expected, 1e-5)
    model.save(str(tmp_path / "new.h5"))
    again = keras.models.load_model(str(tmp_path / "new.h5"), tso.custom_objects())
    assert_all_close(again.get_weights(), model.get_weights(), 0)
    assert again.layers[-1].get_config()["recurrent_activation"] == "sigmoid"


@pytest.mark.parametrize("way", ["in order", "by name", "set_weights"])
def test_cudnns_weights_need_its_activations(way, tmp_path):
    def loaded(gate):
        layer = tso.lstm_layer(3, recurrent_activation=gate, return_sequences=True, name="rnn")
        model = keras.Sequential([keras.Input(X.shape[1:]), layer])
        if way == "set_weights":
            layer.set_weights(saved(trained))
        else:
            model.load_weights(path, **({"by_name": True} if way == "by name" else {}))
        return model

    trained = Cudnn("lstm", 5)
    path = write(tmp_path / "old.h5", (config("CuDNNLSTM", "rnn"), saved(trained)))
    assert_all_close(loaded("sigmoid").predict(X), trained(X), 1e-5)
    with pytest.raises(tso.CheckpointError, match='recurrent_activation="sigmoid"'):
        loaded("hard_sigmoid")


def test_a_gru_of_keras_2_0(tmp_path):
    weights = [normal(*shape, seed=7, dtype="float32") for shape in ([5, 9], [3, 9], [9])]
    old = config("GRU", "rnn", recurrent_activation="hard_sigmoid", implementation=0, dropout=0.0)
    path = write(tmp_path / "old.h5", (old, weights))
    expected = numpy_layer("gru", X, *weights, {}, lambda z: np.clip(0.2 * z + 0.5, 0, 1))
    assert_all_close(keras.models.load_model(path, tso.custom_objects()).predict(X), expected, 1e-5)
    model = keras.Sequential([keras.Input(X.shape[1:]), tso.gru_layer(3, reset_after=True)])
    with pytest.raises(tso.CheckpointError, match="reset_after=False"):
        model.load_weights(path)


def test_the_initializers_of_tensorflow_1_beside_our_layers(tmp_path):
    shapes = [5, 9], [3, 9], [9], [3, 2], [2]
    *weights, kernel, bias = (normal(*shape, seed=7, dtype="float32") for shape in shapes)
    old = config("GRU", "rnn", recurrent_activation="hard_sigmoid", implementation=1)
    zeros = {"class_name": "Zeros", "config": {"dtype": "float32"}}
    top = {"class_name": "Dense", "config": {"name": "top", "units": 2, "bias_initializer": zeros}}
    path = write(tmp_path / "old.h5", (old, weights), (top, [kernel, bias]))
    hidden = numpy_layer("gru", X, *weights, {}, lambda z: np.clip(0.2 * z + 0.5, 0, 1))
    model = keras.models.load_model(path, tso.custom_objects())
    assert_all_close(model.predict(X), hidden @ kernel + bias, 1e-5)
