"""The general method: one backward pass for each example, in a loop."""

from typing import Any, Callable, List, Sequence, Tuple

from tfsafeops._tf import tf
from tfsafeops.backprop._gradients import gradients

Step = Callable[[tf.Tensor, List[Any], Any], Any]


def fold_examples(ys: tf.Tensor, xs: Sequence[tf.Tensor], initial: Any, step: Step) -> Any:
    """Fold `step(index, row, state)` over the examples; `row` is `gradients(ys[index], xs)`."""
    count = tf.size(ys)

    def body(index: tf.Tensor, state: List[Any]) -> Tuple[tf.Tensor, List[Any]]:
        row = gradients(tf.gather(ys, index), list(xs), colocate_gradients_with_ops=False)
        following = step(index, row, tf.nest.pack_sequence_as(initial, state))
        return index + 1, tf.nest.flatten(following)

    _, final = tf.while_loop(
        lambda index, _: index < count,
        body,
        (0, tf.nest.flatten(initial)),
        parallel_iterations=1,
    )
    return tf.nest.pack_sequence_as(initial, final)
