"""`tf.gradients`, safe in loops, across devices and from the NaN of dead entries."""

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, List, Optional

from tfsafeops._backprop import callables
from tfsafeops._backprop.arrays import safe_array_sources
from tfsafeops._backprop.backward_loops import differentiable_backward_loops
from tfsafeops._backprop.dead.supervision import GuardedPass
from tfsafeops._backprop.placement import safe_colocation
from tfsafeops._backprop.recomputation import one_block_at_a_time, recomputing
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._tf import autodiff, contexts, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.op_gradients import as_list
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import InvalidArgumentError


@without_autograph
def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: Optional[str] = "gradients",
    colocate_gradients_with_ops: bool = True,
    gate_gradients: bool = False,
    aggregation_method: Optional[int] = None,
    stop_gradients: Any = None,
    unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    *,
    args: Any = (),
    check_numerics: bool = False,
) -> List[Any]:
    """Return the gradient of `sum(ys)` for each of `xs`, as `tf.gradients` does.

    The arguments and the values are those of `tf.gradients`, with these differences:

    - An entry that `tf.where`, a maximum or a slice leaves out, or that a mask multiplies by zero,
      gives no NaN. A norm has slope 0 at 0.
    - No backward loop holds a sum that can fail with `AlreadyExistsError ... tmp_var`.
    - Each backward op runs on its forward op's device wherever it can, whatever `tf.device` scope
      is open. Pass `colocate_gradients_with_ops=False` for TensorFlow's default placement.
    - Any `name` works, also through a `TensorArray`.
    - The gradient of a gradient is not lost where it enters a `TensorArray`.

    Args:
        ys: Tensors, or a function that returns them, which also works in eager code.
        args: The arguments of that function. A tensor among them may be one of `xs`.
        check_numerics: If true, a run in which a gradient is not finite fails with an
            `InvalidArgumentError` that names the forward op at fault and the line that built it.
    """
    check_switches(check_numerics=check_numerics)
    _check_choices(aggregation_method, unconnected_gradients)
    if callables.is_traced(ys, args) and stop_gradients is not None:
        raise InvalidArgumentError(
            "stop_gradients cannot name the tensors of a function that has not run yet. Use "
            "tf.stop_gradient in the function."
        )

    options = (gate_gradients, aggregation_method)

    def build(ys: Any, xs: Any, grad_ys: Any) -> List[Any]:
        ys, xs, stops = tf.nest.map_structure(backing_variable, (ys, xs, stop_gradients))
        graph = _graph_of(ys, xs)
        colocate = colocate_gradients_with_ops and not autodiff.pfor_rejects_attributes()
        with _safe_pass(graph, name, colocate) as scope, differentiable_backward_loops(ys, xs):
            guarded = GuardedPass(ys, xs, grad_ys, stops, check_numerics)
            with recomputing(graph), guarded.running():
                results = autodiff.stock_gradients(
                    ys, xs, grad_ys, scope, colocate, *options, stops, unconnected_gradients
                )
                return guarded.checked(one_block_at_a_time(results))

    settings = (name, colocate_gradients_with_ops, *options, unconnected_gradients, check_numerics)
    return callables.with_losses(build, settings, ys, args, xs, grad_ys)


@contextmanager
def _safe_pass(graph: tf.Graph, name: Optional[str], colocate: bool) -> Iterator[Optional[str]]:
    """Mend the ops that a backward pass creates. Yield the name to give TensorFlow for it."""
    with graph.as_default(), safe_sums(graph), safe_array_sources(graph), ExitStack() as scopes:
        # After an error TensorFlow would go on building inside the unfinished backward loop.
        scopes.callback(contexts.reset, graph, contexts.current_context(graph))
        if colocate:
            scopes.enter_context(safe_colocation(graph))
        # TensorArrays tell backward passes apart by a unique scope that starts with "gradients".
        if name is not None and ("/" in name or not name.startswith("gradients")):
            scopes.enter_context(tf.name_scope(name))
            name = "gradients"
        yield name


def check_switches(**switches: Any) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} is {value!r}. Pass True or False.")


def called_eagerly(function: str, arguments: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"tso.{function} was called eagerly, but it differentiates a graph. Compute ys and call "
        "it inside one function:\n\n"
        "    @tf.function\n"
        "    def step(batch):\n"
        f"        return tso.{function}({arguments})"
    )


def _graph_of(ys: Any, xs: Any) -> tf.Graph:
    if tf.executing_eagerly():
        raise InvalidArgumentError(
            f"{called_eagerly('gradients', 'loss(batch), variables')}\n\n"
            "Or pass the function: tso.gradients(loss, variables, args=(batch,))."
        )
    values = []
    for argument, given in (("ys", ys), ("xs", xs)):
        for index, value in enumerate(as_list(given)):
            if value is None:
                raise InvalidArgumentError(
                    f"{argument}[{index}] is None, which has no gradient. Pass tensors or "
                    "variables; an earlier gradient is None where its x is not connected."
                )
            values.append(value)
    try:
        return autodiff.graph_of(values)
    except ValueError as error:
        raise InvalidArgumentError(
            f"ys and xs belong to different graphs: {error} Build the model and take its "
            "gradients under one graph.as_default()."
        ) from None


def _check_choices(aggregation_method: Optional[int], unconnected_gradients: Any) -> None:
    methods = {k: v for k, v in vars(tf.AggregationMethod).items() if k.isupper()}
    if aggregation_method is not None and aggregation_method not in methods.values():
        raise InvalidArgumentError(
            f"aggregation_method is {aggregation_method!r}. Pass None or a member of "
            f"tf.AggregationMethod: {', '.join(methods)}."
        )
    wants_zeros(unconnected_gradients)


def wants_zeros(unconnected_gradients: Any) -> bool:
    """Read the argument of that name, and raise if it is neither choice."""
    choice = getattr(unconnected_gradients, "value", unconnected_gradients)
    if not isinstance(choice, str) or choice not in ("none", "zero"):
        raise InvalidArgumentError(
            f'unconnected_gradients is {unconnected_gradients!r}. Pass "none" or "zero".'
        )
    return choice == "zero"
