"""`per_example_losses`."""

from typing import Any, Optional

from tfsafeops._analysis.inference import analyse
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._per_example import privacy
from tfsafeops._per_example.losses.alone import BY_HAND, Alone, refusal
from tfsafeops._per_example.losses.locating import NAME_THE_EXAMPLES, Locator
from tfsafeops._per_example.losses.rebuilding import with_numbers
from tfsafeops._per_example.reductions import building
from tfsafeops._tf import tensors, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError, UnsupportedGraphError


@without_autograph
def per_example_losses(
    loss: tf.Tensor, examples: Optional[tf.Tensor] = None, axis: int = 0
) -> tf.Tensor:
    """Return, of shape `[B]`, what the scalar `loss` would be on each example alone.

    So a mean gives the example's own loss, a sum over tokens divided by their count gives its own
    mean, a Python constant stays as it is, and every entry holds the regularisers. The dropout
    masks are those of the run.

    Args:
        loss: a scalar in a graph or a `tf.function`.
        examples: a tensor that the loss is computed from. By default, the examples run along
            axis 0 of the fed or iterated inputs.
        axis: the axis of `examples` that runs over the examples.
    """
    _check_loss(loss)
    return _taken_apart(loss, examples, axis, may_rebuild=True)


def _taken_apart(loss: tf.Tensor, examples: Any, axis: int, may_rebuild: bool) -> tf.Tensor:
    graph = analyse(loss, {})
    named = _named(graph, examples, axis)
    locator = Locator(graph, named, axis % (named.rank or 1) if named else 0)
    with building(loss, "per_example_losses"):
        if locator.batch == 1:
            locator.check_guess()
            return tf.reshape(loss, [1])
        alone = Alone(graph, locator)
        locator.check_guess()
        losses = alone.losses()
        losses.set_shape([alone.count if isinstance(alone.count, int) else None])
        proof = Separation(analyse(losses, {}), set())
        if proof.mixing is not None:
            raise refusal(proof.mixing)
        for reader in alone.size_readers:
            if proof.graph.find(reader.tensor):
                proof.doubts.of_batch_size(reader)
        if proof.doubts.of_the_batch:
            rebuilt = with_numbers(graph, alone.numbers()) if may_rebuild else None
            if rebuilt is not None:
                return _taken_apart(rebuilt, examples, axis, may_rebuild=False)
            raise UnsupportedGraphError(
                "per_example_losses cannot give what the loss would be on one example, since "
                f"{proof.doubts.of_the_batch[0]}. {BY_HAND}"
            )
        # An assertion on the loss, or an update that it waits for, still runs.
        awaited = [loss.op, *privacy.confirm_separation(proof, alone.count, BY_HAND)]
        with tf.control_dependencies(awaited):
            return tf.identity(losses)


def _check_loss(loss: Any) -> None:
    if tensors.is_eager(loss):
        raise InvalidArgumentError(
            "loss is an eager tensor, which has no graph to take apart. Make this call inside a "
            "tf.function, or inside the function that you pass as ys."
        )
    if not isinstance(loss, tf.Tensor) or not loss.dtype.is_floating:
        found = loss.dtype.name if isinstance(loss, tf.Tensor) else type(loss).__name__
        raise InvalidArgumentError(f"loss is of type {found}. Pass a scalar floating-point tensor.")
    if not loss.shape.is_compatible_with([]):
        raise InvalidArgumentError(
            f"loss is '{loss.name}', of shape {loss.shape}, and not a scalar. If axis 0 is the "
            "example, pass it to the per-example functions as it is."
        )


def _named(graph: ForwardGraph, examples: Any, axis: Any) -> Optional[Node]:
    if examples is None and axis == 0:
        return None
    if not isinstance(examples, tf.Tensor):
        raise InvalidArgumentError(f"examples is a {type(examples).__name__}. {NAME_THE_EXAMPLES}")
    node = next(iter(graph.standing_for(examples)), None)
    if node is None or not node.rank:
        flaw = "has no known axes" if node else "is not among what the loss is computed from"
        raise InvalidArgumentError(f"examples {flaw}. {NAME_THE_EXAMPLES}")
    if not isinstance(axis, int) or not -node.rank <= axis < node.rank:
        raise InvalidArgumentError(
            f"axis is {axis!r}, but examples has {node.rank} axes. Pass the one that runs over "
            "the examples."
        )
    return node
