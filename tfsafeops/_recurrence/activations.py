"""Activations whose derivative is one slope per element, which the fused recurrence needs."""

import uuid
from typing import Any, Callable, Dict, NoReturn, Optional, Tuple

from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import tf
from tfsafeops._tf.keras import KERAS_3, keras, serializable

Activation = Callable[[tf.Tensor], tf.Tensor]
Activated = Tuple[tf.Tensor, Any]  # the result, and a function that multiplies by the slope, once

_ELEMENTWISE_NAMES = (
    "elu", "exponential", "gelu", "hard_sigmoid", "linear", "mish", "relu", "selu",
    "softplus", "softsign", "swish",
)  # fmt: skip
_ELEMENTWISE_LAYERS = ("ELU", "LeakyReLU", "ReLU", "ThresholdedReLU")
_ELEMENTWISE = Trait.ELEMENTWISE | Trait.SELECTS | Trait.IDENTITY | Trait.FILLS | Trait.STATIC


def tanh(z: tf.Tensor) -> tf.Tensor:
    # In float64, TensorFlow 2.22's tf.tanh has a custom gradient, which an export would lose.
    return tf.raw_ops.Tanh(x=z)


@serializable
def keras_2_hard_sigmoid(z: tf.Tensor) -> tf.Tensor:
    """Keras 3 has another function of this name, with a slope of 1/6."""
    return _linearized_hard_sigmoid(z)[0]


# The first three mean the same in every process. The others are added as they are met.
_BY_LABEL: Dict[str, Activation] = {
    "tanh": tanh,
    "sigmoid": tf.sigmoid,
    "hard_sigmoid": keras_2_hard_sigmoid,
}
_LABELS = {id(activation): name for name, activation in _BY_LABEL.items()}


def label(activation: Activation) -> str:
    """Return a word by which an op can name `activation`."""
    if id(activation) not in _LABELS:
        name = uuid.uuid4().hex
        _BY_LABEL[name], _LABELS[id(activation)] = activation, name
    return _LABELS[id(activation)]


def labelled(name: str) -> Optional[Activation]:
    return _BY_LABEL.get(name)


def simplest(activation: Activation) -> Activation:
    """Return `activation` in the fewest ops."""
    if activation is keras.activations.tanh or activation is tf.tanh:
        return tanh
    if activation is tf.nn.relu:
        return keras.activations.relu
    if activation is keras.activations.hard_sigmoid and not KERAS_3:
        return keras_2_hard_sigmoid
    return tf.sigmoid if activation is keras.activations.sigmoid else activation


def is_stock(activation: Activation) -> bool:
    """Whether `activation` is one of the elementwise functions of Keras, which hold no state."""
    known = [getattr(keras.activations, name, None) for name in _ELEMENTWISE_NAMES]
    ours = [tanh, tf.sigmoid, keras_2_hard_sigmoid]
    return any(activation is each for each in [*known, *ours, tf.nn.swish])


def is_elementwise(activation: Activation, units: int, dtype: tf.DType) -> bool:
    """Whether `activation` is proved to map each element alone, and to read nothing else."""
    if is_stock(activation):
        return True
    layers = keras.layers
    if any(type(activation) is getattr(layers, name, None) for name in _ELEMENTWISE_LAYERS):
        return True
    if isinstance(activation, layers.Layer):
        return False
    with tf.Graph().as_default() as scratch, tf.variable_creator_scope(_refuse_variable):
        # The shape is static so that helpers such as zeros_like leave constants only.
        probe = tf.placeholder(dtype, [1, units])
        try:
            result = activation(probe)
        except Exception:  # it reads tensors of the real graph, or fails there too
            return False
    ops = scratch.get_operations()
    return (
        getattr(result, "shape", None) == probe.shape
        and all(op is probe.op or type_has(op.type, _ELEMENTWISE) for op in ops)
        and not any("_gradient_op_type" in op.node_def.attr for op in ops)
    )


def _refuse_variable(*_: Any, **__: Any) -> NoReturn:
    raise LookupError("An activation's variables belong in the real graph.")


def without_slope(activation: Activation, z: tf.Tensor) -> Activated:
    return activation(z), None


def linearize(activation: Activation, z: tf.Tensor) -> Activated:
    if activation is keras_2_hard_sigmoid:
        return _linearized_hard_sigmoid(z)
    if activation is tf.sigmoid:
        y = tf.sigmoid(z)
        return y, lambda factor: tf.raw_ops.SigmoidGrad(y=y, dy=factor)
    if activation is tanh:
        y = tanh(z)
        return y, lambda factor: tf.raw_ops.TanhGrad(y=y, dy=factor)
    if tf.get_default_graph().building_function and not tf.executing_eagerly():
        y = activation(z)  # a function may be traced while new tapes are kept from recording
        return y, lambda factor: tf.gradients(y, z, factor, unconnected_gradients="zero")[0]
    with tf.GradientTape() as tape:
        tape.watch(z)
        y = activation(z)
    return y, lambda factor: tape.gradient(y, z, factor, unconnected_gradients="zero")


def _linearized_hard_sigmoid(z: tf.Tensor) -> Activated:
    """Keras' function, slope at the corners included, in a third of the ops."""
    line = z * 0.2 + 0.5
    y = tf.maximum(tf.minimum(line, 1), 0)
    return y, lambda factor: factor * tf.cast(tf.equal(line, y), z.dtype) * 0.2
