"""TensorFlow's own gradient builder, and the state that a graph keeps while it builds."""

import functools
import traceback
from typing import Any, Dict, List, Optional, Sequence, Set

from tfsafeops._tf import VERSION, internal, private, tf

# Read once, since `patch` replaces the module's attribute.
_GRADIENTS_HELPER = internal("ops.gradients_util:_GradientsHelper")
_RESOURCE = tf.resource.as_datatype_enum
_LAST_VALUE_TYPE = 100  # a reference's code is its value's plus this


def stock_gradients(*args: Any, **kwargs: Any) -> List[Any]:
    """Do what `tf.gradients` does, even while it is patched."""
    with private(tf.get_default_graph(), "_mutation_lock")():
        return _GRADIENTS_HELPER(*args, **kwargs)


def graph_of(values: Sequence[Any]) -> tf.Graph:
    """Return the graph in which TensorFlow would build an op on `values`."""
    return internal("framework.ops:_get_graph_from_inputs")(values)


def pfor_rejects_attributes() -> bool:
    """Whether the caller builds a body for an old `tf.vectorized_map`.

    That asserts that its arithmetic has no extra attribute, such as a colocation group.
    """
    frames = traceback.walk_stack(None) if VERSION <= (2, 1) else ()
    return any(frame.f_code.co_name == "_pfor_impl" for frame, _ in frames)


def colocation_scopes(graph: tf.Graph) -> List[Any]:
    """Return the ops of the open `colocate_with` scopes, innermost first."""
    return list(private(graph, "_colocation_stack").peek_objs())


def has_device_scope(graph: tf.Graph) -> bool:
    """Whether a `tf.device` scope was opened inside the innermost `colocate_with` scope."""
    return len(private(graph, "_device_function_stack")) > 0


def apply_device_scopes(op: tf.Operation) -> None:
    private(op.graph, "_apply_device_functions")(op)


def is_function_call(op: tf.Operation) -> bool:
    """Whether `op` runs a function: a call, or a v2 loop or conditional."""
    return private(op.graph, "_is_function")(op.type) or any(
        attr.type in ("func", "list(func)") for attr in op.op_def.attr
    )


def place(op: tf.Operation, device: str, groups: Sequence[bytes] = ()) -> None:
    """Replace the requested device and the colocation groups of a new op."""
    private(op, "_set_device")(device)
    if groups:
        names = tf.AttrValue.ListValue(s=groups)
        private(op, "_set_attr")("_class", tf.AttrValue(list=names))
    else:
        private(op, "_clear_attr")("_class")


def resource_input(op: tf.Operation) -> Optional[tf.Tensor]:
    """Return an input that `op` must share a device with: a handle or a reference."""
    for index, tensor in enumerate(op.inputs):
        code = tensor.dtype.as_datatype_enum
        # Most ops that are handed a reference only read its value.
        if code == _RESOURCE or (
            code > _LAST_VALUE_TYPE and private(op, "_input_types")[index] == tensor.dtype
        ):
            return tensor
    return None


def has_kernel(op: tf.Operation, device_type: str) -> bool:
    """Whether this build can run `op`, with its dtypes, on that type of device."""
    kernels = _kernels(op.type, device_type)
    for name in {name for constraints in kernels for name in constraints}:
        value = op.get_attr(name)
        values = value if isinstance(value, list) else [value]
        codes = {getattr(one, "as_datatype_enum", one) for one in values}
        kernels = [allowed for allowed in kernels if codes <= allowed.get(name, codes)]
    return bool(kernels)


def knows_device(device_type: str) -> bool:
    """Whether this build computes on that type of device at all."""
    return bool(_kernels("MatMul", device_type))


def _kernels(op_type: str, device_type: str) -> List[Dict[str, Set[int]]]:
    # XLA registers its kernels when the first session starts, so that answer can change.
    if device_type.startswith("XLA"):
        return _look_up_kernels(op_type, device_type)
    return _remembered_kernels(op_type, device_type)


def _look_up_kernels(op_type: str, device_type: str) -> List[Dict[str, Set[int]]]:
    """Return each kernel's allowed dtypes, by attribute."""
    registered = internal("framework.kernels:get_registered_kernels_for_op")(op_type)
    return [
        {
            constraint.name: set(constraint.allowed_values.list.type)
            for constraint in kernel.constraint
            if constraint.allowed_values.list.type
        }
        for kernel in registered.kernel
        if kernel.device_type in (device_type, "DEFAULT") and not kernel.label
    ]


_remembered_kernels = functools.lru_cache(maxsize=None)(_look_up_kernels)
