"""Variables that no collection, checkpoint or strategy knows, and those that a graph uses."""

import contextlib
from typing import Any, Callable, List, Sequence

from tfsafeops._tf import internal, tensors, tf

_ResourceVariable = internal("ops.resource_variable_ops:ResourceVariable")
_AS_A_METRIC = {
    "aggregation": tf.VariableAggregation.SUM,
    "synchronization": tf.VariableSynchronization.ON_READ,
}


def is_eager_outside() -> bool:
    """Whether the program is eager, though this call may be traced."""
    with tf.init_scope():
        return tf.executing_eagerly()


def unlisted_zeros(
    shape: Sequence[int], dtype: tf.DType, device: str, is_fixed: bool = True
) -> Any:
    """Return a variable of the current replica alone. In a session, nothing initialises it."""
    # Unlike `tf.Variable`, the class asks no variable creator, such as a strategy's.
    with tf.init_scope(), tf.device(device):
        return _ResourceVariable(
            tf.zeros(shape, dtype),
            trainable=False,
            collections=[],
            name="total",
            shape=tf.TensorShape(shape if is_fixed else None),
            **_AS_A_METRIC,
        )


def once_initialised(unlisted: Any, initialise: Callable[[], tf.Operation]) -> Any:
    """Return a scope whose ops run after `initialise`, if `unlisted` still needs that."""
    if is_eager_outside():
        return contextlib.ExitStack()
    return tf.control_dependencies([tf.cond(unlisted.is_initialized(), tf.no_op, initialise)])


def used_by(graph: tf.Graph) -> List[Any]:
    """Return the variables that a function has used so far, and those that a `Saver` saves."""
    around = tensors.enclosing_graphs(graph)
    watched = [variable for each in around for variable in getattr(each, "_watched_variables", ())]
    return [*watched, *around[-1].get_collection(tf.GraphKeys.GLOBAL_VARIABLES)]


def is_of_a_metric(variable: Any) -> bool:
    """Whether it is made as `tf.metrics` and Keras make a metric's totals."""
    whole = tf.distribute.get_strategy().extended.value_container(variable)
    return all(getattr(whole, name, None) == value for name, value in _AS_A_METRIC.items())
