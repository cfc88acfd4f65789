"""Configs and weights that an older Keras saved, or a layer of cuDNN's."""

import copy
from typing import Any, Dict, List, Sequence

import numpy as np

from tfsafeops._layers.notes import name_of
from tfsafeops._recurrence.activations import keras_2_hard_sigmoid
from tfsafeops._tf.keras import KERAS_3, keras
from tfsafeops.errors import CheckpointError, InvalidArgumentError

Config = Dict[str, Any]


def is_of_keras_2(config: Config) -> bool:
    """Keras 3 always writes `zero_output_for_mask`. Keras 2.0 to 2.3 had no `time_major` yet."""
    is_whole = "implementation" in config and "recurrent_initializer" in config
    return "time_major" in config or (is_whole and "zero_output_for_mask" not in config)


def for_this_keras(config: Config) -> Config:
    if not (KERAS_3 and is_of_keras_2(config)):
        return config
    config = copy.deepcopy(config)
    if config.pop("time_major", False):
        raise InvalidArgumentError(
            f"Layer '{config.get('name')}' was saved with time_major=True, which Keras 3 does "
            "not have. Install tf-keras, and load it with TF_USE_LEGACY_KERAS=1."
        )
    if len(config.get("input_shape") or ()) == 3:  # Keras 3's loader leaves the batch in
        config["input_shape"] = config["input_shape"][1:]
    config.pop("batch_input_shape", None)  # inside a Bidirectional, where it means nothing
    for name in ("kernel_initializer", "recurrent_initializer", "bias_initializer"):
        if isinstance(config.get(name), dict):
            config[name]["config"].pop("dtype", None)
            # Early versions of Keras 3 export Orthogonal, but do not find it by that name.
            stock = getattr(keras.initializers, config[name].get("class_name", ""), None)
            if stock is not None:
                config[name]["class_name"] = stock.__name__
    for name in ("activation", "recurrent_activation"):
        if config.get(name) == "hard_sigmoid":
            config[name] = keras_2_hard_sigmoid
    return config


class CudnnConverter:
    """Loads in the place of `CuDNNLSTM` or `CuDNNGRU`. Keras asks it only for `from_config`."""

    def __init__(self, layer_class: Any, **arguments: Any) -> None:
        self._layer_class = layer_class
        self._arguments = {"activation": "tanh", "recurrent_activation": "sigmoid", **arguments}

    def from_config(self, config: Config) -> Any:
        return self._layer_class.from_config({"time_major": False, **config, **self._arguments})


def from_cudnn(kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray) -> List[np.ndarray]:
    """cuDNN reads each gate's block as its transpose's rows, and has a bias for each product."""
    gates = recurrent.shape[1] // recurrent.shape[0]
    kernels = [
        np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(each, gates)])
        for each in (kernel, recurrent)
    ]
    biases = bias.reshape(2, -1)
    return [*kernels, biases if gates == 3 else biases.sum(0)]


def fitted_weights(layer: Any, saved: Sequence[Any]) -> Sequence[Any]:
    """Return the weights that were `saved` for one of our layers, converted if they are cuDNN's."""
    is_gru = hasattr(layer, "reset_after")
    columns = layer.units * (3 if is_gru else 4)
    if len(saved) != 3 or np.shape(saved[1]) != (layer.units, columns):
        return saved
    if np.shape(saved[2]) != (2 * columns,):
        if is_gru and layer.use_bias and np.ndim(saved[2]) != 1 + bool(layer.reset_after):
            raise CheckpointError(
                f"The weights for layer '{layer.name}' are those of a GRU with "
                f"reset_after={not layer.reset_after}, which computes something else. Build the "
                "layer with that argument."
            )
        return saved
    has_activations = name_of(layer.activation), name_of(layer.recurrent_activation)
    if has_activations != ("tanh", "sigmoid") or not getattr(layer, "reset_after", True):
        raise CheckpointError(
            f"cuDNN trained the weights for layer '{layer.name}', which would give other outputs "
            'with them. Build it with activation="tanh", recurrent_activation="sigmoid"'
            f"{', reset_after=True' * is_gru}. These are not the defaults of TensorFlow 1."
        )
    return from_cudnn(*map(np.asarray, saved))
