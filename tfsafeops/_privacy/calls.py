"""From what an optimizer's `minimize` is given, eagerly or in a graph, to the clipped sums."""

import functools
from typing import Any, Callable, List, Optional, Sequence, Tuple

from tfsafeops._backprop import callables
from tfsafeops._graph.shapes import working_dtype
from tfsafeops._per_example.clipping import ClippingRule
from tfsafeops._per_example.reductions import shares_a_guard
from tfsafeops._privacy import leaks
from tfsafeops._privacy.rekeying import rekeyed
from tfsafeops._privacy.releases import Releases, replica_device
from tfsafeops._privacy.sums import prove
from tfsafeops._privacy.traces import Traces
from tfsafeops._tf import callers, tensors, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import ExamplesMixError, FallbackWarning, InvalidArgumentError

# A sum for each variable, and how many examples were left out of them as not finite.
Sums = Tuple[List[tf.Tensor], tf.Tensor]

_USE_THE_TRAINER = (
    "tso.PrivateTrainer trains any loss whose examples are separate, since it feeds them itself."
)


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
    def __init__(self, rule: ClippingRule, releases: Releases) -> None:
        self._rule, self._releases = rule, releases
        self._traces = Traces()
        self._closures_traced = 0

    def rule(self, variables: Sequence[Any]) -> ClippingRule:
        """Return the rule for the trainable among `variables`."""
        return self._rule.of_variables(list(map(is_trainable, variables)))

    def sums(self, loss: Any, var_list: Any, args: Any) -> Sums:
        """Outside a session's graph, empty `args` skip `loss`."""
        is_eager = callables.is_traced(loss, args)
        if is_eager and var_list is None:
            raise InvalidArgumentError("In eager mode, pass the variables to train as var_list.")
        # Without a list, the function may be what makes the variables.
        variables = [] if var_list is None else listed(var_list)
        arrays = [each for each in tf.nest.flatten(args) if variables and _has_rows(each)]
        counts = [tf.TensorShape(each.shape).as_list()[0] for each in arrays]
        of = functools.partial(self._of, var_list, getattr(loss, "__code__", type(loss)))

        def zeros() -> Sums:
            trained = map(backing_variable, filter(is_trainable, variables))
            dtypes = [(each.shape, working_dtype(each.dtype.base_dtype)) for each in trained]
            return [tf.zeros(*each) for each in dtypes], tf.constant(0)

        def in_graph(around: Optional[tf.Graph] = None) -> Sums:
            return of(loss(*args) if callable(loss) else loss, around is not None, around)

        if 0 in counts:
            return zeros()
        if is_eager:
            build = without_autograph(lambda losses, *_: of(losses, bool(arrays), None))
            settings = (self, replica_device(), *map(id, variables))
            return callables.with_losses(
                build, settings, loss if args else self._anew(loss), args, []
            )
        graph = tf.get_default_graph()
        if None not in counts or not graph.building_function:
            return in_graph()
        has_examples = tf.shape(arrays[counts.index(None)])[0] > 0
        return tf.cond(has_examples, lambda: in_graph(graph), zeros, strict=True)

    def _of(
        self, var_list: Any, code: Any, loss: Any, never_empty: bool, around: Optional[tf.Graph]
    ) -> Sums:
        """The step is taken in the graph `around`, if the sums are built in a branch of it."""
        variables, seed = listed(var_list), self._releases.seed
        trained = list(filter(is_trainable, variables))
        if not trained and not tf.executing_eagerly():
            raise InvalidArgumentError(
                "There are no variables to train. Build the model first, or pass them as var_list."
            )
        if isinstance(loss, tf.Tensor) and not tensors.is_eager(loss):
            seeded = None if seed is None else functools.partial(self._releases.key, "model")
            loss = rekeyed(loss, seeded, seed)
        proof = prove(loss, trained)
        if proof.plan is None or proof.findings:
            raise proof.error("" if proof.refusals else _USE_THE_TRAINER)
        self._traces.check(proof.plan.graph, (code, *map(id, map(backing_variable, trained))))
        clipped = proof.clipped_sums(self.rule(variables), never_empty=never_empty)
        if shares_a_guard(proof.plan) and not proof.plan.can_fall_back:
            raise ExamplesMixError(
                "This loss cannot be trained privately in a loop of the graph: it selects among "
                "values that a weight can make infinite, and one example that takes such a value "
                f"would spoil the others' gradients. {_USE_THE_TRAINER}"
            )
        leaks.watch(proof.plan.graph, around)
        dropped = tf.reduce_sum(tf.cast(~tf.is_finite(clipped.norms), tf.int32))
        *sums, dropped = tf.tuple([*clipped.sums, dropped])  # no update may overtake another's sum
        return sums, dropped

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
