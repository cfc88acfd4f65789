"""The second derivative of the sparse cross-entropy, which early TensorFlows refuse.

The op's second output is its own gradient, which the backward pass reads through a
`PreventGradient`. Recurrent models are mostly trained on this loss.
"""

import functools
from typing import Any, Dict, Iterable, List, Optional

from tfsafeops._graph.walk import pushed_value
from tfsafeops._tf import tf
from tfsafeops._tf.gradient_hooks import function_in_effect
from tfsafeops._tf.op_gradients import GradientFunction


def loss_behind(barrier: tf.Operation) -> Optional[tf.Operation]:
    """Return the sparse cross-entropy whose gradient a `PreventGradient` op reads, if any."""
    tensor: Any = barrier.inputs[0]
    while tensor is not None and tensor.op.type in ("IdentityN", "StackPopV2"):  # in a v1 loop
        is_pop = tensor.op.type == "StackPopV2"
        tensor = pushed_value(tensor.op) if is_pop else tensor.op.inputs[tensor.value_index]
    is_loss = tensor is not None and tensor.op.type == "SparseSoftmaxCrossEntropyWithLogits"
    return tensor.op if is_loss and tensor.value_index == 1 else None


def replacements(ops: Iterable[tf.Operation]) -> Dict[tf.Operation, GradientFunction]:
    found: Dict[tf.Operation, GradientFunction] = {}
    for barrier in (op for op in ops if op.type == "PreventGradient"):
        loss = loss_behind(barrier)
        if loss is not None:
            found[barrier] = lambda _, gradient: gradient
            found[loss] = functools.partial(_of_both_outputs, function_in_effect(loss))
    return found


def _of_both_outputs(
    stock: GradientFunction, loss: tf.Operation, of_loss: tf.Tensor, of_slope: tf.Tensor
) -> List[Any]:
    chances = tf.nn.softmax(loss.inputs[0])
    weighted = tf.convert_to_tensor(of_slope) * chances
    curvature = weighted - chances * tf.reduce_sum(weighted, -1, keepdims=True)
    return [stock(loss, of_loss, None)[0] + curvature, None]
