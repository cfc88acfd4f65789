"""Activations whose derivative is one slope per element, which the fused recurrence needs."""

from typing import Any, Callable, NoReturn, Tuple

from tfsafeops._rnn.lstm_step import Activation
from tfsafeops._tf import tf
from tfsafeops._tf.keras import keras

TimesSlope = Callable[[tf.Tensor], tf.Tensor]

_ELEMENTWISE_NAMES = (
    "elu", "exponential", "gelu", "hard_sigmoid", "linear", "mish", "relu", "selu",
    "softplus", "softsign", "swish",
)  # fmt: skip
_ELEMENTWISE_OPS = {
    "Abs", "Acos", "Acosh", "Add", "AddN", "AddV2", "Asin", "Asinh", "Atan", "Atanh", "Cast",
    "Ceil", "ClipByValue", "Const", "Cos", "Cosh", "Elu", "Equal", "Erf", "Erfc", "Exp", "Expm1",
    "Floor", "Greater", "GreaterEqual", "Identity", "LeakyRelu", "Less", "LessEqual", "Log",
    "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "Neg",
    "NotEqual", "OnesLike", "Placeholder", "Pow", "RealDiv", "Reciprocal", "Relu", "Relu6", "Round",
    "Rsqrt", "Select", "SelectV2", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign",
    "Sqrt", "Square", "StopGradient", "Sub", "Tan", "Tanh", "ZerosLike",
}  # fmt: skip


def simplest(activation: Activation) -> Activation:
    """Return `activation` as a single op where it is one."""
    if activation is keras.activations.tanh or activation is tf.tanh:
        return _tanh
    return tf.sigmoid if activation is keras.activations.sigmoid else activation


def _tanh(z: tf.Tensor) -> tf.Tensor:
    # In float64, TensorFlow 2.22's tf.tanh has a custom gradient, which an export would lose.
    return tf.raw_ops.Tanh(x=z)


def is_elementwise(activation: Activation, units: int, dtype: tf.DType) -> bool:
    """Whether `activation` is proved to map each element alone, and to read nothing else."""
    known = [getattr(keras.activations, name, None) for name in _ELEMENTWISE_NAMES]
    if any(activation is each for each in [*known, _tanh, tf.sigmoid, tf.nn.swish]):
        return True
    layers = keras.layers
    if type(activation) in (layers.ELU, layers.LeakyReLU, layers.ReLU, layers.ThresholdedReLU):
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
        and all(op.type in _ELEMENTWISE_OPS for op in ops)
        and not any("_gradient_op_type" in op.node_def.attr for op in ops)
    )


def _refuse_variable(*_: Any, **__: Any) -> NoReturn:
    raise LookupError("An activation's variables belong in the real graph.")


def linearize(activation: Activation, z: tf.Tensor) -> Tuple[tf.Tensor, TimesSlope]:
    """Return `activation(z)`, and a function that multiplies by the slope at `z`, once."""
    if activation is keras.activations.hard_sigmoid:
        return _hard_sigmoid(z)
    if activation is tf.sigmoid:
        y = tf.sigmoid(z)
        return y, lambda factor: tf.raw_ops.SigmoidGrad(y=y, dy=factor)
    if activation is _tanh:
        y = _tanh(z)
        return y, lambda factor: tf.raw_ops.TanhGrad(y=y, dy=factor)
    with tf.GradientTape() as tape:
        tape.watch(z)
        y = activation(z)
    return y, lambda factor: tape.gradient(y, z, factor, unconnected_gradients="zero")


def _hard_sigmoid(z: tf.Tensor) -> Tuple[tf.Tensor, TimesSlope]:
    """Keras' function, slope at the corners included, in a third of the ops."""
    line = z * 0.2 + 0.5
    y = tf.maximum(tf.minimum(line, 1), 0)
    return y, lambda factor: factor * tf.cast(tf.equal(line, y), z.dtype) * 0.2
