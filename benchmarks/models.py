"""The models in TensorFlow. Each gives one loss for each example."""

from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import problems
from benchmarks.startup import compiles_with_xla

Variables = Dict[str, tf.Variable]
KERAS_LSTM_WEIGHTS = ("lstm.kernel", "lstm.recurrent", "lstm.bias")


class Stage:
    """Holds arrays in variables: they stay on the device, and Grappler cannot fold them."""

    def __init__(self) -> None:
        self._values: List[Tuple[tf.Variable, np.ndarray]] = []

    def hold(self, array: np.ndarray) -> tf.Variable:
        with tf.init_scope():
            zeros = tf.zeros(array.shape, array.dtype)
            return self.adopt(tf.Variable(zeros, use_resource=compiles_with_xla()), array)

    def adopt(self, variable: tf.Variable, array: np.ndarray) -> tf.Variable:
        self._values.append((variable, array))
        return variable

    def adopt_keras_lstm(self, layer: Any, weights: problems.Weights) -> Variables:
        """Build `layer`, and give it the problem's weights."""
        with tf.init_scope():
            layer.build(tf.TensorShape([None, None, len(weights["lstm.kernel"])]))
        pairs = zip(KERAS_LSTM_WEIGHTS, layer.weights)
        return {name: self.adopt(variable, weights[name]) for name, variable in pairs}

    def load(self, session: tf.Session) -> None:
        feed = {variable.initializer.inputs[1]: array for variable, array in self._values}
        session.run([variable.initializer for variable, _ in self._values], feed)


class Model:
    """A problem's variables and data. `losses` can be built for any batch."""

    def __init__(self, name: str, problem: problems.Problem, stage: Stage) -> None:
        self._logits = _LOGITS[name]
        self._recurrence, own = _recurrence(name, problem.weights, stage)
        self._variables = {
            key: own[key] if key in own else stage.hold(array)
            for key, array in problem.weights.items()
        }
        self.weights = list(self._variables.values())
        self.inputs = tf.convert_to_tensor(stage.hold(problem.inputs))
        self.labels = tf.convert_to_tensor(stage.hold(problem.labels))
        self.batch = len(problem.inputs)

    def losses(
        self,
        inputs: tf.Tensor = None,
        labels: tf.Tensor = None,
        cross_entropy: Callable[..., tf.Tensor] = tf.nn.sparse_softmax_cross_entropy_with_logits,
    ) -> tf.Tensor:
        if inputs is None:
            inputs, labels = self.inputs, self.labels
        logits = self._logits(self._variables, inputs, *self._recurrence)
        losses = cross_entropy(labels=labels, logits=logits)
        return tf.reduce_mean(losses, 1) if losses.shape.ndims == 2 else losses


def _recurrence(name: str, weights: problems.Weights, stage: Stage) -> Tuple[List[Any], Variables]:
    """The model's cell or layer, if it has one, and the variables that this owns."""
    if "lstm.bias" not in weights:
        return [], {}
    units = len(weights["lstm.bias"]) // 4
    if name == "language_model":
        options = {"recurrent_activation": "sigmoid", "return_sequences": True}
        layer = tso.lstm_layer(units, compiled=True, **options)
        return [layer], stage.adopt_keras_lstm(layer, weights)
    cell = tf.nn.rnn_cell.LSTMCell(units, forget_bias=0.0, dtype=tf.float32)
    with tf.init_scope():
        cell.build(tf.TensorShape([None, units]))
    pairs = zip(("lstm.kernel", "lstm.bias"), cell.weights)
    return [cell], {key: stage.adopt(variable, weights[key]) for key, variable in pairs}


def _dense(weights: Variables, name: str, x: tf.Tensor) -> tf.Tensor:
    kernel = weights[f"{name}.kernel"]
    rows, columns = kernel.shape.as_list()
    flat = x if x.shape.ndims == 2 else tf.reshape(x, [-1, rows])
    y = tf.nn.bias_add(tf.matmul(flat, kernel), weights[f"{name}.bias"])
    return y if flat is x else tf.reshape(y, [-1, *x.shape.as_list()[1:-1], columns])


def _mlp(weights: Variables, x: tf.Tensor) -> tf.Tensor:
    for name in [key[: -len(".bias")] for key in weights if key.endswith(".bias")][:-1]:
        x = tf.nn.relu(_dense(weights, name, x))
    return _dense(weights, "output", x)


def cnn_logits(weights: Variables, images: tf.Tensor) -> tf.Tensor:
    """Tramèr and Boneh's network for DP-SGD on 28 by 28 images: 26,010 parameters."""
    x = tf.pad(images, [[0, 0], [2, 2], [2, 2], [0, 0]])
    for name in ("first", "second"):
        x = tf.nn.conv2d(x, weights[f"{name}.kernel"], [1, 2, 2, 1], "VALID")
        x = tf.tanh(tf.nn.bias_add(x, weights[f"{name}.bias"]))
        x = tf.nn.max_pool(x, [1, 2, 2, 1], [1, 1, 1, 1], "VALID")
    x = tf.tanh(_dense(weights, "dense", tf.reshape(x, [-1, 512])))
    return _dense(weights, "output", x)


def _lstm(weights: Variables, x: tf.Tensor, cell: Any) -> tf.Tensor:
    return _dense(weights, "output", tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0])


def _unrolled_lstm(weights: Variables, x: tf.Tensor, cell: Any) -> tf.Tensor:
    outputs, _ = tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32)
    return _dense(weights, "output", tf.stack(outputs, 1))


def _language_model(weights: Variables, ids: tf.Tensor, layer: Any) -> tf.Tensor:
    return _dense(weights, "output", layer(tf.gather(weights["embedding"], ids)))


def _layer_norm(weights: Variables, name: str, x: tf.Tensor) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, 2, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), 2, keepdims=True)
    normal = centred * tf.rsqrt(variance + problems.NORM_EPSILON)
    return normal * weights[f"{name}.scale"] + weights[f"{name}.bias"]


def _attention(qkv: tf.Tensor) -> tf.Tensor:
    steps, width = qkv.shape.as_list()[1], qkv.shape.as_list()[2] // 3
    depth = width // problems.HEADS
    query, key, value = (
        tf.transpose(tf.reshape(part, [-1, steps, problems.HEADS, depth]), [0, 2, 1, 3])
        for part in tf.split(qkv, 3, 2)
    )
    shares = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * depth**-0.5)
    return tf.reshape(tf.transpose(tf.matmul(shares, value), [0, 2, 1, 3]), [-1, steps, width])


def _transformer(weights: Variables, ids: tf.Tensor) -> tf.Tensor:
    x = tf.gather(weights["embedding"], ids) + weights["positions"]
    for block in problems.blocks(weights):
        attended = _attention(_dense(weights, f"{block}.qkv", x))
        x = _layer_norm(weights, f"{block}.norm1", x + _dense(weights, f"{block}.mix", attended))
        wide = tf.nn.relu(_dense(weights, f"{block}.up", x))
        x = _layer_norm(weights, f"{block}.norm2", x + _dense(weights, f"{block}.down", wide))
    return _dense(weights, "output", tf.reduce_mean(x, 1))


_LOGITS: Dict[str, Callable[..., tf.Tensor]] = {
    "mlp": _mlp,
    "deep_mlp": _mlp,
    "cnn": cnn_logits,
    "lstm": _lstm,
    "unrolled_lstm": _unrolled_lstm,
    "language_model": _language_model,
    "transformer": _transformer,
}
