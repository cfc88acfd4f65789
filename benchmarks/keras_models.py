"""The benchmark's CNN and LSTM as Keras models."""

from typing import Any

import tensorflow as tf

from benchmarks import problems

layers = tf.keras.layers


def cnn(weights: problems.Weights) -> Any:
    """Tramèr and Boneh's network for DP-SGD on 28 by 28 images."""
    model = tf.keras.Sequential(
        [
            layers.InputLayer((28, 28, 1)),
            layers.ZeroPadding2D(2),
            layers.Conv2D(16, 8, 2, activation="tanh"),
            layers.MaxPool2D(2, 1),
            layers.Conv2D(32, 4, 2, activation="tanh"),
            layers.MaxPool2D(2, 1),
            layers.Flatten(),
            layers.Dense(32, "tanh"),
            layers.Dense(problems.CLASSES),
        ]
    )
    model.set_weights(list(weights.values()))
    return model


def lstm(weights: problems.Weights, steps: int, layer: Any) -> Any:
    """`layer` makes the LSTM: Keras' class, or `tso.lstm_layer`."""
    kernel, bias = (problems.swap_middle_gates(weights[f"lstm.{n}"]) for n in ("kernel", "bias"))
    units = len(kernel) // 2
    recurrent = layer(units, recurrent_activation="sigmoid", return_sequences=True)
    model = tf.keras.Sequential(
        [layers.InputLayer((steps, units)), recurrent, layers.Dense(problems.CLASSES)]
    )
    output = [weights["output.kernel"], weights["output.bias"]]
    model.set_weights([kernel[:units], kernel[units:], bias, *output])
    return model
