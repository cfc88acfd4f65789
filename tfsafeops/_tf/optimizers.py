"""What the optimizers of `tf.train` and of each Keras do differently, and a proxy for all."""

import copy
import functools
import inspect
from typing import Any, Callable, Dict, List, Sequence

import wrapt

from tfsafeops._tf import VERSION, tf
from tfsafeops._tf.variables import is_eager_outside


class Proxy(wrapt.ObjectProxy):
    """Shares all state with an optimizer. The public function `make` gives it from `settings`."""

    def __init__(self, optimizer: Any, make: Callable[..., Any], settings: Dict[str, Any]) -> None:
        super().__init__(optimizer)
        self._self_remake = functools.partial(make, **settings)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return self._self_method(name, found) if inspect.ismethod(found) else found

    def _self_method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return what stands for a method. Its `self` is the optimizer, so it skips the proxy."""
        raise NotImplementedError

    def __copy__(self) -> Any:
        return self._self_remake(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict) -> Any:
        return self._self_remake(copy.deepcopy(self.__wrapped__, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickles name only the public function, so that they outlive this class.
        return self._self_remake, (self.__wrapped__,)


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Create the state of a newer Keras optimizer, outside any branch or function."""
    if hasattr(optimizer, "build") and not getattr(optimizer, "built", False):
        with tf.init_scope():
            optimizer.build(list(variables))


def apply(
    optimizer: Any, gradients: List[Any], variables: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    """Apply gradients of a loss that was not scaled, with all of the optimizer's settings."""
    build(optimizer, variables)
    if type(optimizer).__name__ == "TFOptimizer":  # how Keras holds one of `tf.train`
        optimizer, kwargs = optimizer.optimizer, {"global_step": optimizer.iterations}
    elif "LossScaleOptimizer" in type(optimizer).__name__:
        names = ("inner_optimizer", "_optimizer", "_opt")
        optimizer = next(getattr(optimizer, name) for name in names if hasattr(optimizer, name))
    gradients = [each if each is None else _prepared(optimizer, each) for each in gradients]
    return optimizer.apply_gradients(list(zip(gradients, variables)), *args, **kwargs)


def only_if(is_due: tf.Tensor, update: Callable[[Any], Any], gradients: Any) -> Any:
    """Return an op that runs `update(gradients)` if `is_due`, which is alike in all replicas."""
    if tf.executing_eagerly():
        return update(gradients) if is_due else None

    def branch(flag: tf.Tensor, run: Callable[[], Any]) -> tf.Operation:
        listed = tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)
        before = len(listed)
        chosen = tf.group(tf.cond(flag, lambda: as_op(run()), tf.no_op))
        listed[before:] = [chosen] if listed[before:] else []  # an op in a branch cannot be run
        return chosen

    def across_replicas(strategy: Any, flags: Any, each: Any) -> tf.Operation:
        # A replica may not wait for the others inside a branch, so the branch goes around them.
        local, call = strategy.experimental_local_results, strategy.extended.call_for_each_replica
        return branch(local(flags)[0], lambda: local(call(update, (each,))))

    if tf.distribute.has_strategy():
        op = tf.distribute.get_replica_context().merge_call(across_replicas, (is_due, gradients))
    else:
        op = branch(is_due, lambda: update(gradients))
    return None if is_eager_outside() else op  # a tf.function cannot return an op


def sum_over_replicas(values: List[tf.Tensor]) -> List[tf.Tensor]:
    replica, add = tf.distribute.get_replica_context(), tf.distribute.ReduceOp.SUM

    def reduced(strategy: Any, values: List[Any]) -> List[Any]:
        return strategy.extended.batch_reduce_to(add, list(zip(values, values)))

    # TensorFlow 1's all_reduce looks the variables up by name, and does not find the replicas'.
    found = replica.all_reduce(add, values) if VERSION >= (2, 0) else None
    return [tf.identity(each) for each in found or replica.merge_call(reduced, (values,))]


def as_op(updates: Any) -> tf.Operation:
    """Group what `apply_gradients` returns. An eager program's function runs it unasked."""
    local = tf.distribute.get_strategy().experimental_local_results
    parts = [part for each in tf.nest.flatten(updates) for part in local(each)]
    ops = [getattr(each, "op", each) for each in parts if not is_eager_outside()]
    return tf.group([each for each in ops if isinstance(each, tf.Operation)])


def is_given_scaled_losses(optimizer: Any, holders: Sequence[Any]) -> bool:
    # Those of tf.train leave no mark on the optimizer that they wrap.
    is_marked = getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False)
    return is_marked or any("LossScale" in type(each).__name__ for each in holders)


def is_fitting(holder: Any, loss: Any) -> bool:
    """Say whether `holder` is a Keras model whose own training step is being built."""
    attributes = vars(holder)
    return attributes.get("train_function") is not None or attributes.get("total_loss") is loss


def _prepared(optimizer: Any, gradient: tf.Tensor) -> tf.Tensor:
    if VERSION < (2, 4):  # until then, Keras clips while it takes the gradients
        if getattr(optimizer, "clipnorm", None):
            gradient = tf.clip_by_norm(gradient, optimizer.clipnorm)
        if getattr(optimizer, "clipvalue", None):
            gradient = tf.clip_by_value(gradient, -optimizer.clipvalue, optimizer.clipvalue)
    scale = getattr(optimizer, "loss_scale_factor", None)  # which Keras 3 divides by
    return gradient if scale is None else gradient * scale
