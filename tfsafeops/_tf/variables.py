"""Variables that no collection, checkpoint or strategy knows."""

import contextlib
from typing import Any, Callable, Iterable, Optional, Sequence, Set

from tfsafeops._tf import internal, tensors, tf

_ResourceVariable = internal("ops.resource_variable_ops:ResourceVariable")
_eager_outside_functions = internal("framework.ops:executing_eagerly_outside_functions")
_UNLISTED = "_tfsafeops_unlisted"
_AS_A_METRIC = {
    "aggregation": tf.VariableAggregation.SUM,
    "synchronization": tf.VariableSynchronization.ON_READ,
}


def is_eager_outside() -> bool:
    """Whether the program is eager, though this call may be traced. If not, it has sessions."""
    return _eager_outside_functions()


def unlisted_zeros(
    shape: Sequence[Any], dtype: tf.DType, device: str, is_fixed: bool = True
) -> Any:
    """Return a variable of the current replica alone. In a session, nothing initialises it."""
    # Unlike `tf.Variable`, the class asks no variable creator, such as a strategy's.
    with tf.init_scope(), tf.device(device):
        variable = _ResourceVariable(
            tf.zeros(shape, dtype),
            trainable=False,
            collections=[],
            name="total",
            shape=tf.TensorShape(shape if is_fixed else [None] * len(shape)),
            **_AS_A_METRIC,
        )
    setattr(variable.handle, _UNLISTED, True)
    return variable


def is_unlisted(handle: Any) -> bool:
    return hasattr(handle, _UNLISTED)


def once_initialised(unlisted: Any, initialise: Callable[[], tf.Operation]) -> Any:
    """Return a scope whose ops run after `initialise`, if `unlisted` still needs that."""
    if is_eager_outside():
        return contextlib.ExitStack()
    return tf.control_dependencies([tf.cond(unlisted.is_initialized(), tf.no_op, initialise)])


def handle_ids(listed: Iterable[Any]) -> Set[int]:
    """Return the id of the handle or the reference of each variable, on every replica."""
    parts = (part for each in listed for part in getattr(each, "values", None) or [each])
    return {id(tensors.differentiated_as(part)) for part in parts}


def name_behind(handle: tf.Tensor) -> Optional[str]:
    """Return the name of the variable that a graph writes through `handle`, if it is one."""
    outer = tensors.outermost(handle)
    if not tensors.is_eager(outer):
        return outer.op.name if outer.op.type.startswith("Var") else None
    graphs = tensors.enclosing_graphs(handle.graph)
    used = (each for graph in graphs for each in getattr(graph, "_watched_variables", ()))
    return next((each.name for each in used if id(outer) in handle_ids([each])), None)
