"""`per_example_losses`."""

import functools
from typing import Any, Callable, Optional, Sequence, Union

import numpy as np

from tfsafeops._analysis.findings import Kind
from tfsafeops._analysis.inference import analyse
from tfsafeops._analysis.result import Analysis
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._backprop import callables
from tfsafeops._graph.node import Node
from tfsafeops._graph.shapes import leading_size
from tfsafeops._per_example import privacy
from tfsafeops._per_example.losses.locating import NAME_THE_EXAMPLES
from tfsafeops._per_example.losses.one_example import BY_HAND, refusal
from tfsafeops._per_example.losses.splitting import taken_apart
from tfsafeops._per_example.reductions import building
from tfsafeops._tf import tensors, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError, UnsupportedGraphError


@without_autograph
def per_example_losses(
    loss: Union[tf.Tensor, Callable[..., tf.Tensor]],
    examples: Optional[tf.Tensor] = None,
    axis: int = 0,
    *,
    args: Sequence[Any] = (),
) -> tf.Tensor:
    """Return, of shape `[B]`, what the scalar `loss` would be on each example alone.

    So a mean gives the example's own loss, a sum over tokens divided by their count gives its own
    mean, a Python constant stays as it is, and every entry holds the regularisers. The dropout
    masks are those of the run.

    Args:
        loss: a scalar or a tensor of shape `[1]`, in a graph or a `tf.function`. Or the function
            that computes it from `args`, which works in eager code too.
        examples: a tensor that the loss is computed from, such as one of `args`. By default, the
            examples run along axis 0 of the fed or iterated inputs, or of `args`.
        axis: the axis of `examples` that runs over the examples.
        args: the arguments of `loss`, if that is a function.
    """
    if not isinstance(axis, (int, np.integer)):
        raise InvalidArgumentError(f"axis is {axis!r}. Pass an integer.")
    if isinstance(examples, np.ndarray) and args:
        array, examples = examples, tf.convert_to_tensor(examples)
        args = tf.nest.map_structure(lambda each: examples if each is array else each, args)
    build = without_autograph(functools.partial(_losses, axis=int(axis)))
    return callables.with_losses(build, ("losses", int(axis)), loss, args, examples)


def _losses(loss: Any, examples: Any, _: Any, axis: int) -> tf.Tensor:
    _check_loss(loss)
    graph = analyse(loss, {})
    analysis = taken_apart(graph, [], _named(graph, examples, axis), axis)
    if analysis.has_one_loss:
        return analysis.ys
    _refuse_wrong_values(analysis, examples is not None)
    with building(loss, "per_example_losses"):
        conditions = privacy.conditions_of_layouts(analysis.separation, leading_size(analysis.ys))
        with tf.control_dependencies([each.asserted(BY_HAND) for each in conditions]):
            return tf.identity(analysis.ys)


def _refuse_wrong_values(analysis: Analysis, is_named: bool) -> None:
    """What the padded length changes, it would change for an example alone too."""
    for finding in analysis.findings if is_named else analysis.findings_of_privacy:
        if finding.kind is Kind.NOT_EXAMPLES:
            raise InvalidArgumentError(
                f"It is unclear which is the batch: {finding.fact}. {NAME_THE_EXAMPLES}"
            )
        if finding.may_mix:
            raise refusal(finding)
        if finding.kind in (Kind.BATCH_SIZE, Kind.POSITION):
            raise UnsupportedGraphError(
                "per_example_losses cannot give what the loss would be on one example, since "
                f"{finding._replace(remedy=BY_HAND)}"
            )


def _check_loss(loss: Any) -> None:
    if tensors.is_eager(loss):
        raise InvalidArgumentError(
            "loss is an eager tensor, which has no graph to take apart. Pass the function that "
            "computes it, with args=(batch,); or make this call inside a tf.function."
        )
    if not isinstance(loss, tf.Tensor) or not loss.dtype.is_floating:
        found = loss.dtype.name if isinstance(loss, tf.Tensor) else type(loss).__name__
        raise InvalidArgumentError(f"loss is of type {found}. Pass a scalar floating-point tensor.")
    if loss.shape.ndims is not None and loss.shape.num_elements() != 1:
        raise InvalidArgumentError(
            f"loss is '{loss.name}', of shape {loss.shape}, and not a scalar. If axis 0 is the "
            "example, pass it to the per-example functions as it is."
        )


def _named(graph: ForwardGraph, examples: Any, axis: int) -> Optional[Node]:
    if examples is None and axis == 0:
        return None
    if not isinstance(examples, tf.Tensor):
        raise InvalidArgumentError(f"examples is a {type(examples).__name__}. {NAME_THE_EXAMPLES}")
    node = next(iter(graph.standing_for(examples)), None)
    if node is None or not node.rank:
        flaw = "has no known axes" if node else "is not among what the loss is computed from"
        raise InvalidArgumentError(f"examples {flaw}. {NAME_THE_EXAMPLES}")
    if not -node.rank <= axis < node.rank:
        raise InvalidArgumentError(
            f"axis is {axis!r}, but examples has {node.rank} axes. Pass the one that runs over "
            "the examples."
        )
    return node
