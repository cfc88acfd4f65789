"""The gradient function of a single op: finding it, and telling whose it is."""

from typing import Any, Callable, List, Mapping, Optional

from tfsafeops._tf import gathers, internal, recomputed, registry, tensors, tf

GradientFunction = Callable[..., Any]

_OVERRIDE = "_gradient_op_type"
_ELEMENTWISE_CUSTOM_GRADIENTS = {
    ("tensorflow.python.ops.math_ops", "tanh"),  # in float64, on TensorFlow 2.22
    ("tensorflow.python.ops.nn_impl", "swish"),
}
stock_function = internal("framework.ops:get_gradient_function")  # before any hook wraps it


def gradient_function(op: tf.Operation) -> GradientFunction:
    """Return TensorFlow's, or ours where that would give wrong numbers."""
    if gathers.has_wrong_gradient(op):
        return gathers.gradient
    if recomputed.result_count(op):
        return registry.gradients.lookup(recomputed.NAME)
    return stock_function(op)


def can_carry(tensor: tf.Tensor) -> bool:
    """Say whether `tensor` has a dtype that a gradient passes through."""
    dtype = tensor.dtype.base_dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)


def has_gradient(op: tf.Operation) -> bool:
    try:
        return stock_function(op) is not None
    except LookupError:
        return False


def body_left_to_the_runtime(op: tf.Operation) -> Optional[tf.Graph]:
    """Return a copy of the v1 or imported function that `op` calls, if it has no gradient."""
    name = op.get_attr("f").name if op.type.endswith("PartitionedCall") else op.type
    functions = tensors.functions_named(op.graph, name)
    if not functions or has_gradient(op):
        return None
    function = getattr(op, "__defun", functions[0])
    has_own = function.python_grad_func is not None or function.grad_func_name
    return None if has_own else tensors.body_named(op, name, op.inputs)


def is_known_name(name: str) -> bool:
    """Say whether `name` is the type of an op, or was given to `tf.RegisterGradient`."""
    return registry.known_definition(name) is not None or name in registry.gradients.list()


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
    return registry.custom_gradient(op).author in _ELEMENTWISE_CUSTOM_GRADIENTS


def is_dense_ctc_loss(op: tf.Operation) -> bool:
    author = registry.custom_gradient(op).author
    return author == ("tensorflow.python.ops.ctc_ops", "ctc_loss_dense")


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
