"""Functions that are traced once and then called on arrays, under a strategy or not."""

import contextlib
from typing import Any, Callable, ContextManager, List, Sequence

from tfsafeops._tf import internal, tensors, tf


def traced(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Callable[..., Any]:
    """Return `function`, which takes tensors and returns a nest of them, for NumPy arrays."""
    concrete = tf.function(function, list(specs)).get_concrete_function()

    def run(*arrays: Any) -> Any:
        results = concrete(*map(tf.convert_to_tensor, arrays))
        return tf.nest.map_structure(lambda each: each if each is None else each.numpy(), results)

    return run


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have AutoGraph convert a user's function, although the library's own code calls it."""
    status = internal("autograph.core.ag_ctx:control_status_ctx")()
    return internal("autograph.impl.api:tf_convert")(function, status)


def strategy_of(holders: Sequence[Any]) -> Any:
    """Return the current strategy, or that of a model, an optimizer or a variable, or None."""
    if tf.distribute.has_strategy():
        return tf.distribute.get_strategy()
    names = ("_distribution_strategy", "_distribute_strategy")
    found = (getattr(tensors.backing_variable(each), n, None) for each in holders for n in names)
    default = tf.distribute.get_strategy()
    return next((each for each in found if each not in (None, default)), None)


def scope_of(strategy: Any) -> ContextManager[Any]:
    return contextlib.ExitStack() if strategy is None else strategy.scope()


def adds_up_replicas(optimizer: Any) -> bool:
    """Early versions of Keras 3 try to do so where only one replica's gradient is left."""
    late = getattr(optimizer, "_distributed_tf_update_step", None)
    return late is None or "_all_reduce_sum_gradients" not in late.__code__.co_names


def variables_of(graph: tf.Graph) -> List[Any]:
    """Return the variables that a function has used so far, or those of a session's graph."""
    if graph.building_function:
        return list(graph._watched_variables)
    return graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
