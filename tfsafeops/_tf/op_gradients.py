"""The gradient function of a single op: reading it, and replacing it for one backward pass."""

import contextlib
import inspect
from typing import Any, Callable, Iterator, List, Mapping, Optional

from tfsafeops._tf import internal, recomputed, tensors, tf

GradientFunction = Callable[..., Any]

_OVERRIDE = "_gradient_op_type"
_ELEMENTWISE_CUSTOM_GRADIENTS = {
    ("tensorflow.python.ops.math_ops", "tanh"),  # in float64, on TensorFlow 2.22
    ("tensorflow.python.ops.nn_impl", "swish"),
}
_lookup = internal("framework.ops:get_gradient_function")


def gradient_function(op: tf.Operation) -> GradientFunction:
    return _lookup(op)


def registered_gradient(op_type: str) -> GradientFunction:
    return internal("framework.ops:_gradient_registry").lookup(op_type)


def can_carry(tensor: tf.Tensor) -> bool:
    """Say whether `tensor` has a dtype that a gradient passes through."""
    dtype = tensor.dtype.base_dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)


def has_gradient(op: tf.Operation) -> bool:
    try:
        return _lookup(op) is not None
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
    registry = internal("framework.op_def_registry")
    find = getattr(registry, "get", None) or registry.get_registered_ops().get
    return find(name) is not None or name in internal("framework.ops:_gradient_registry").list()


def stops_gradients(op: tf.Operation) -> bool:
    """Say whether `op` is registered as not differentiable."""
    try:
        return _lookup(op) is None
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
    function = _lookup(op)
    for name in ("tape_grad_fn", "grad_fn"):
        if not inspect.isfunction(function) or name not in function.__code__.co_freevars:
            return None
        function = inspect.getclosurevars(function).nonlocals[name]
    owner = getattr(function, "__qualname__", "").partition(".")[0]
    return getattr(function, "__module__", None), owner


def input_gradients(op: tf.Operation, *output_gradients: Any) -> List[Any]:
    """Call `op`'s gradient function, and return one entry for each input."""
    return as_list(_lookup(op)(op, *output_gradients))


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


@contextlib.contextmanager
def as_built(op: tf.Operation) -> Iterator[None]:
    """Undo `replaced_gradients` for `op`, so that its own gradient can be looked at."""
    if not hasattr(op, "_tso_replacement"):
        yield
        return
    reader, carried = op.get_attr, op._tso_carried
    del op.get_attr
    op._gradient_function = carried
    try:
        yield
    finally:
        op.get_attr, op._gradient_function = reader, None


@tf.RegisterGradient("TsoReplacedGradient")
def _call_replacement(op: tf.Operation, *output_gradients: Any) -> Any:
    return op._tso_replacement(op, *output_gradients)


@contextlib.contextmanager
def replaced_gradients(replacements: Mapping[tf.Operation, GradientFunction]) -> Iterator[None]:
    """Differentiate some ops by other functions. Only their Python objects change."""
    # On TensorFlow 2 a call carries its gradient function, which comes before any attribute.
    carriers = [op for op in replacements if getattr(op, "_gradient_function", None) is not None]
    carried = {op: op._gradient_function for op in carriers}
    try:
        for op, function in replacements.items():
            op._tso_replacement, op._tso_carried = function, carried.get(op)
            op.get_attr = _attribute_reader(op)
        for op in carried:
            op._gradient_function = None
        yield
    finally:
        for op, function in carried.items():
            op._gradient_function = function
        for op in replacements:
            with contextlib.suppress(AttributeError):  # vars() fails on a TensorFlow 2 op
                del op._tso_replacement, op._tso_carried, op.get_attr


def _attribute_reader(op: tf.Operation) -> Callable[[str], Any]:
    read = op.get_attr
    return lambda name: "TsoReplacedGradient" if name == _OVERRIDE else read(name)
