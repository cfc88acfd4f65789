"""Colocation of backward ops that neither breaks a graph nor moves a forward op.

TensorFlow puts each backward op in its forward op's colocation group. That is kept, except
where the op would tie the group to something else: a second group, a resource, a device that the
gradient function chose, or the devices on which the op has a kernel.
"""

import functools
from typing import Any, ContextManager, Optional

from tfsafeops._tf import autodiff, tf
from tfsafeops._tf.op_hooks import Create, NewOp, intercept


def safe_colocation(graph: tf.Graph) -> ContextManager[None]:
    """Loosen the colocation of this thread's new ops wherever it could do harm."""
    return intercept(graph, _create_and_place)


def _create_and_place(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    op = create(new)
    if op.graph is not graph:  # a v2 backward loop hands some ops to the forward one
        return op
    scopes = autodiff.colocation_scopes(graph)
    if not scopes:
        # In a function, an op without a device runs where the function is called.
        if graph.building_function and not op.device:
            _leave_device_without_kernel(op, _device_of_call(graph))
        return op

    anchor = scopes[0]
    resource = _resource_input(new)
    if resource is not None and not autodiff.is_function_call(op):
        autodiff.place(op, resource.device)
    elif autodiff.has_device_scope(graph):
        autodiff.place(op, "")
        autodiff.apply_device_scopes(op)
        autodiff.place(op, _spec(anchor.device).make_merged_spec(_spec(op.device)).to_string())
    elif _leave_device_without_kernel(op, anchor.device):
        pass
    elif resource is not None or getattr(anchor, "graph", None) is not graph:
        autodiff.place(op, anchor.device)
    elif len(scopes) > 1:
        autodiff.place(op, anchor.device, anchor.colocation_groups())
    return op


def _resource_input(new: NewOp) -> Optional[tf.Tensor]:
    """Return an input that the op must share a device with: a handle or a reference."""
    for tensor, dtype in zip(new.inputs, new.input_types or ()):
        dtype = tf.as_dtype(dtype)
        if dtype == tf.resource or dtype != dtype.base_dtype:
            return tensor
    return None


def _device_of_call(function: tf.Graph) -> str:
    graph = autodiff.outer_graph(function)
    while graph is not None:
        scopes = autodiff.colocation_scopes(graph)
        if scopes:
            return scopes[0].device
        graph = autodiff.outer_graph(graph)
    return ""


def _leave_device_without_kernel(op: tf.Operation, device: str) -> bool:
    """If `op` might not run on `device`, keep it only on that machine, and return True."""
    spec = _spec(device)
    # Without a request, the placer prefers a GPU, unless some member of the group needs the CPU.
    wanted = spec.device_type or ("GPU" if autodiff.has_kernels("GPU") else "CPU")
    available = autodiff.device_types(op)
    if wanted in available or not available:
        return False
    # A CPU-only build may be writing a graph for another machine's accelerators. XLA's kernels
    # are registered late, so there the registry's silence promises nothing.
    if not (autodiff.has_kernels(wanted) or wanted.startswith("XLA") or "PyFunc" in op.type):
        return False
    if spec.device_type and "CPU" in available:
        spec = spec.replace(device_type="CPU", device_index=0)
    else:
        spec = spec.replace(device_type=None, device_index=None)
    autodiff.place(op, spec.to_string())
    return True


@functools.lru_cache(maxsize=1024)
def _spec(device: str) -> Any:
    return tf.DeviceSpec.from_string(device)
