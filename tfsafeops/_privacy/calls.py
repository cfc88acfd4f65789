"""From what an optimizer's `minimize` is given, eagerly or in a graph, to the clipped sums."""

from typing import Any, Callable, List, Sequence

from tfsafeops._per_example import arguments, callables
from tfsafeops._privacy.releases import replica_device
from tfsafeops._privacy.sums import clipped_sums
from tfsafeops._tf import callers, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import FallbackWarning, InvalidArgumentError


def listed(var_list: Any) -> List[Any]:
    if var_list is None:
        resources = tf.get_collection(tf.GraphKeys.TRAINABLE_RESOURCE_VARIABLES)
        return [*tf.trainable_variables(), *resources]
    return tf.nest.flatten(var_list() if callable(var_list) else var_list)


def is_trainable(variable: Any) -> bool:
    """A step counter that was left trainable gets no gradient, as from any optimizer."""
    dtype = getattr(backing_variable(variable), "dtype", None)
    return not (isinstance(dtype, tf.DType) and (dtype.is_integer or dtype.is_bool))


class Clipper:
    def __init__(self, clip_norm: Any) -> None:
        self._clip_norm = clip_norm
        self._closures_traced = 0

    def bounds(self, variables: Sequence[Any]) -> Any:
        """Return the one bound, or those of the trainable among `variables`."""
        if not isinstance(self._clip_norm, list):
            return self._clip_norm
        arguments.check_number_of_bounds(self._clip_norm, len(variables))
        return [bound for bound, each in zip(self._clip_norm, variables) if is_trainable(each)]

    def sums(self, loss: Any, var_list: Any, args: Any) -> List[tf.Tensor]:
        """Return one for each variable. Outside a session's graph, empty `args` skip `loss`."""
        is_eager = callables.is_traced(loss, args)
        if is_eager and var_list is None:
            raise InvalidArgumentError("In eager mode, pass the variables to train as var_list.")
        # Without a list, the function may be what makes the variables.
        variables = [] if var_list is None else listed(var_list)
        arrays = [each for each in tf.nest.flatten(args) if variables and _has_rows(each)]
        counts = [tf.TensorShape(each.shape).as_list()[0] for each in arrays]

        def zeros() -> List[tf.Tensor]:
            trained = map(backing_variable, filter(is_trainable, variables))
            return [tf.zeros(each.shape, each.dtype.base_dtype) for each in trained]

        def in_graph(never_empty: bool = False) -> List[tf.Tensor]:
            return self._of(loss(*args) if callable(loss) else loss, var_list, never_empty)

        if 0 in counts:
            return zeros()
        if is_eager:
            build = without_autograph(lambda losses, *_: self._of(losses, var_list, bool(arrays)))
            settings = (self, replica_device(), *map(id, variables))
            return callables.with_losses(
                build, settings, loss if args else self._anew(loss), args, []
            )
        if None not in counts or not tf.get_default_graph().building_function:
            return in_graph()
        has_examples = tf.shape(arrays[counts.index(None)])[0] > 0
        return tf.cond(has_examples, lambda: in_graph(never_empty=True), zeros, strict=True)

    def _of(self, loss: Any, var_list: Any, never_empty: bool) -> List[tf.Tensor]:
        variables = listed(var_list)
        trained = list(filter(is_trainable, variables))
        if not trained and not tf.executing_eagerly():
            raise InvalidArgumentError(
                "There are no variables to train. Build the model first, or pass them as var_list."
            )
        return clipped_sums(loss, trained, self.bounds(variables), never_empty=never_empty)

    def _anew(self, loss: Callable[[], Any]) -> Callable[[], Any]:
        """A function without arguments finds its batch elsewhere, so no trace of it stays right."""
        self._closures_traced += 1
        if self._closures_traced == 2:
            callers.warn(
                "The loss is traced anew in each step, which is slow. Have it take the batch, and "
                "pass args=(batch,); or make this call in a tf.function.",
                FallbackWarning,
            )
        return lambda: loss()


def _has_rows(value: Any) -> bool:
    return bool(tf.TensorShape(getattr(value, "shape", None)).ndims)
