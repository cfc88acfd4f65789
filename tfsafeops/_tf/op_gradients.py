"""The gradient function of a single op: finding it, and telling whose it is."""

import inspect
from typing import Any, Callable, List, Mapping, Optional

from tfsafeops._tf import gathers, internal, recomputed, tensors, tf

GradientFunction = Callable[..., Any]

_OVERRIDE = "_gradient_op_type"
_ELEMENTWISE_CUSTOM_GRADIENTS = {
    ("tensorflow.python.ops.math_ops", "tanh"),  # in float64, on TensorFlow 2.22
    ("tensorflow.python.ops.nn_impl", "swish"),
}
stock_function = internal("framework.ops:get_gradient_function")  # read before any hook wraps it
_registry = internal("framework.ops:_gradient_registry")


def gradient_function(op: tf.Operation) -> GradientFunction:
    """Return TensorFlow's, or ours where that would give wrong numbers."""
    if gathers.has_wrong_gradient(op):
        return gathers.gradient
    return _registry.lookup(recomputed.NAME) if recomputed.result_count(op) else stock_function(op)


def can_carry(tensor: tf.Tensor) -> bool:
    """Say whether `tensor` has a dtype that a gradient passes through."""
    dtype = tensor.dtype.base_dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)


def has_gradient(op: tf.Operation) -> bool:
    try:
        return stock_function(op) is not None
    except LookupError:
        return False


def is_left_to_the_runtime(op: tf.Operation) -> bool:
    """Say whether `op` calls a v1 or an imported function that has no gradient of its own."""
    function = _function_called_by(op)
    if function is None or has_gradient(op):
        return False
    function = getattr(op, "__defun", function)
    return function.python_grad_func is None and not function.grad_func_name


def called_function(op: tf.Operation) -> tf.Graph:
    """Return a copy of the function of such an op."""
    definition = tensors.definition_of(_function_called_by(op))
    convert = internal("framework.function_def_to_graph:function_def_to_graph")
    with op.graph.as_default():
        body = convert(definition, input_shapes=[each.shape for each in op.inputs])
    return tensors.as_copy_for(op, body)


def _function_called_by(op: tf.Operation) -> Any:
    name = op.get_attr("f").name if op.type.endswith("PartitionedCall") else op.type
    return next(iter(tensors.functions_named(op.graph, name)), None)


def is_known_name(name: str) -> bool:
    """Say whether `name` is the type of an op, or was given to `tf.RegisterGradient`."""
    return recomputed.op_definition(name) is not None or name in _registry.list()


def stops_gradients(op: tf.Operation) -> bool:
    """Say whether `op` is registered as not differentiable."""
    try:
        return stock_function(op) is None
    except LookupError:
        return False


def gradient_override(op: tf.Operation) -> Optional[str]:
    """Return the name of the gradient that takes the place of `op`'s own, if there is one."""
    if recomputed.result_count(op):
        return None
    function = getattr(op, "_gradient_function", None)
    if function is not None:
        return getattr(function, "__name__", repr(function))
    try:
        name = tf.compat.as_str(op.get_attr(_OVERRIDE))
    except ValueError:
        return None
    return None if name == op.type else name


def has_stock_elementwise_gradient(op: tf.Operation) -> bool:
    """Say whether `op` is a `tf.custom_gradient` that TensorFlow itself puts on an activation."""
    return _author_of_custom_gradient(op) in _ELEMENTWISE_CUSTOM_GRADIENTS


def is_dense_ctc_loss(op: tf.Operation) -> bool:
    return _author_of_custom_gradient(op) == ("tensorflow.python.ops.ctc_ops", "ctc_loss_dense")


def _author_of_custom_gradient(op: tf.Operation) -> Any:
    """Return the module and the outermost function in which the gradient is written."""
    if op.type != "IdentityN" or not has_gradient(op):
        return None
    function = stock_function(op)
    for name in ("tape_grad_fn", "grad_fn"):
        if not inspect.isfunction(function) or name not in function.__code__.co_freevars:
            return None
        function = inspect.getclosurevars(function).nonlocals[name]
    owner = getattr(function, "__qualname__", "").partition(".")[0]
    return getattr(function, "__module__", None), owner


def input_gradients(op: tf.Operation, *output_gradients: Any) -> List[Any]:
    """Call `op`'s gradient function, and return one entry for each input."""
    return as_list(gradient_function(op)(op, *output_gradients))


def input_gradient(op: tf.Operation, index: int, cotangents: Mapping[int, tf.Tensor]) -> Any:
    """Return one input's gradient. An output that is not among `cotangents` has zeros."""
    given = [
        tf.cast(cotangents[position], output.dtype.base_dtype)
        if position in cotangents
        else tf.zeros_like(output)
        if output.dtype.is_floating
        else None
        for position, output in enumerate(op.outputs)
    ]
    return input_gradients(op, *given)[index]


def as_list(gradients: Any) -> List[Any]:
    return list(gradients) if isinstance(gradients, (list, tuple)) else [gradients]
