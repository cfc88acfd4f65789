"""Colocation of backward ops that neither breaks a graph nor moves a forward op.

TensorFlow puts each backward op in its forward op's colocation group. That is kept, except
where the op would tie the group to something else: a second group, a resource, a device that the
gradient function chose, or the devices on which the op has a kernel.
"""

import contextlib
import functools
from typing import Any, ContextManager, Iterator

from tfsafeops._backprop.loop_variables import home_device
from tfsafeops._tf import autodiff, tensors, tf
from tfsafeops._tf.op_hooks import Create, NewOp, intercept


def safe_colocation(graph: tf.Graph) -> ContextManager[None]:
    """Loosen the colocation of this thread's new ops wherever it could do harm."""
    return intercept(graph, _create_and_place)


@contextlib.contextmanager
def beside(graph: tf.Graph, device: str) -> Iterator[None]:
    """Put new ops on `device`, or on its machine if it may lack their kernels."""
    if _spec(device).device_type is not None and not _is_ordinary(device):
        device = _machine(device) + "/device:CPU:0"
    with tf.device(device), intercept(graph, _create_where_it_runs):
        yield


def _create_where_it_runs(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    op = create(new)
    if _spec(op.device).device_type not in (None, "CPU") and not autodiff.colocation_scopes(graph):
        _leave_device_without_kernel(op, op.device)  # the text of an assertion, for one
    return op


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
    _loosen(op, anchor=scopes[0], nested=len(scopes) > 1)
    return op


def _loosen(op: tf.Operation, anchor: Any, nested: bool) -> None:
    """Place `op`, which TensorFlow has just colocated with `anchor` and any outer scopes."""
    resource = autodiff.resource_input(op)
    device = anchor.device
    if resource is not None and not autodiff.is_function_call(op):
        autodiff.place(op, resource.device)
    elif autodiff.has_device_scope(op.graph):
        autodiff.place(op, "")
        autodiff.apply_device_scopes(op)
        autodiff.place(op, _spec(device).make_merged_spec(_spec(op.device)).to_string())
    elif _leave_device_without_kernel(op, device):
        pass
    elif resource is not None or getattr(anchor, "graph", None) is not op.graph:
        autodiff.place(op, device)  # a group does not reach into or out of a function
    elif device and autodiff.resource_input(anchor) is not None:
        _follow_resource_user(op, anchor)
    elif not device and _is_ordinary(home_device(anchor)):
        autodiff.place(op, home_device(anchor))
        _leave_device_without_kernel(op, op.device)
    elif nested:
        autodiff.place(op, device, anchor.colocation_groups())


def _follow_resource_user(op: tf.Operation, anchor: tf.Operation) -> None:
    # The placer may overrule the anchor's device in favour of the resource's. Asking for both
    # that device and the anchor's group would then be a contradiction.
    if autodiff.is_function_call(anchor):
        autodiff.place(op, anchor.device)
    elif not _leave_device_without_kernel(op, _machine(anchor.device)):
        autodiff.place(op, "", anchor.colocation_groups())


def _device_of_call(function: tf.Graph) -> str:
    around = map(autodiff.colocation_scopes, tensors.enclosing_graphs(function)[1:])
    return next((scopes[0].device for scopes in around if scopes), "")


def _leave_device_without_kernel(op: tf.Operation, device: str) -> bool:
    """If `op` might not run on `device`, keep it only on that machine, and return True."""
    asked = _spec(device).device_type
    # Without a request, the placer prefers a GPU, unless some member of the group needs the CPU.
    if not asked and not autodiff.knows_device("GPU"):
        return False
    likely = asked or "GPU"
    if autodiff.has_kernel(op, likely) or autodiff.is_function_call(op):
        return False
    if asked and _is_beyond_a_cpu(op):
        return False
    # A CPU-only build may be writing a graph for another machine's accelerators, and then it
    # cannot tell. XLA's kernels may merely not be registered yet.
    if not (autodiff.knows_device(likely) or likely.startswith("XLA") or "PyFunc" in op.type):
        return False
    # Naming the CPU keeps an op in a function from inheriting the caller's device.
    host = "/device:CPU:0" if asked and autodiff.has_kernel(op, "CPU") else ""
    autodiff.place(op, _machine(device) + host)
    return True


def _is_beyond_a_cpu(op: tf.Operation) -> bool:
    """A CPU registers kernels for these convolutions and pools, and fails when they run."""
    attrs = op.node_def.attr
    channels_first = "data_format" in attrs and attrs["data_format"].s.startswith(b"NC")
    return channels_first or ("dilations" in attrs and max(attrs["dilations"].list.i) > 1)


def _is_ordinary(device: str) -> bool:
    return _spec(device).device_type in ("CPU", "GPU")


def _machine(device: str) -> str:
    return _spec(device).replace(device_type=None, device_index=None).to_string()


@functools.lru_cache(maxsize=1024)
def _spec(device: str) -> Any:
    return tf.DeviceSpec.from_string(device)
