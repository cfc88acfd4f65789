"""From a user's loss to clipped sums that one example cannot move by more than the bound."""

from typing import Any, List, Optional, Sequence

from tfsafeops._analysis.sources import brings_data, is_source
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._ops.record import is_a
from tfsafeops._ops.sources import CONSTANT
from tfsafeops._per_example import privacy
from tfsafeops._per_example.api import private_sums
from tfsafeops._per_example.losses.api import per_example_losses
from tfsafeops._per_example.plan import Plan
from tfsafeops._privacy import leaks
from tfsafeops._tf import tensors, tf
from tfsafeops.errors import ExamplesMixError, InvalidArgumentError, UnsupportedGraphError


def clipped_sums(
    loss: Any,
    variables: Sequence[Any],
    clip_norm: Any,
    inputs: Sequence[tf.Tensor] = (),
    metrics: Sequence[Any] = (),
    never_empty: bool = False,
) -> List[tf.Tensor]:
    """Return a dense sum for each variable. Only `metrics` may be set from the `inputs`."""

    def check(plan: Plan) -> None:
        leaks.check_assignments(plan.graph, clip_norm, inputs, metrics)

    sums = private_sums(_one_for_each_example(loss), variables, clip_norm, check, never_empty)
    return sums if len(sums) == 1 else tf.tuple(sums)  # no update may overtake another's sum


def _one_for_each_example(loss: Any) -> tf.Tensor:
    if tensors.is_eager(loss):
        raise InvalidArgumentError(
            "loss is an eager tensor, from which no example's own gradient can be had. Pass the "
            "function that computes it, with args=(batch,); or make this call in a tf.function. "
            "For a Keras model, use tso.fit_private."
        )
    if not isinstance(loss, tf.Tensor) or not loss.dtype.is_floating:
        found = loss.dtype.name if isinstance(loss, tf.Tensor) else type(loss).__name__
        raise InvalidArgumentError(f"loss is of type {found}. Pass a floating-point tensor.")
    if loss.shape.ndims is None or any(size != 1 for size in loss.shape.as_list()[1:]):
        raise InvalidArgumentError(
            f"loss has the shape {loss.shape}. Pass a scalar, or a vector with one entry for each "
            "example: reduce the other axes with tf.reduce_sum or tf.reduce_mean, or use set_shape."
        )
    if loss.shape.num_elements() != 1:
        return loss
    with loss.graph.as_default():
        loss = tf.reshape(loss, []) if loss.shape.ndims else loss  # a mean may keep its axes
    examples = _constant_batch(loss)
    try:
        return per_example_losses(loss, examples)
    except ExamplesMixError as error:
        raise ExamplesMixError(
            f"This loss cannot be trained privately: {error} {privacy.KEEP_APART}"
        ) from None
    except (InvalidArgumentError, UnsupportedGraphError) as error:
        raise type(error)(
            "Private training takes a scalar loss apart with tso.per_example_losses, whose result "
            f"you may also pass as the loss. {error}"
        ) from None


def _constant_batch(loss: tf.Tensor) -> Optional[tf.Tensor]:
    """Where nothing is fed, the examples are arrays that became constants. Return the largest."""
    nodes = [node for node in ForwardGraph(loss, {}).nodes if node.tensor.shape.ndims != 0]
    if any(map(brings_data, nodes)):
        return None
    arrays = [node.tensor for node in nodes if is_a(node, CONSTANT) and is_source(node)]
    return max(arrays, key=lambda each: each.shape.num_elements()) if arrays else None
