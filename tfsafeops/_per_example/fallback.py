"""Taking the loop in a run that disproves what one pass guessed."""

import functools
from typing import Any, Callable, List, Sequence

from tfsafeops._graph.walk import inputs_first
from tfsafeops._ops.control_flow import EXIT
from tfsafeops._per_example.assertions import assertion, collecting
from tfsafeops._per_example.loop.fold import needs_template
from tfsafeops._tf import contexts, fixed_gradients, tf
from tfsafeops.errors import UnsupportedGraphError

_GRADIENT_NAME = "TfsafeopsOnePassOnlyV1"


def can_fold(ys: tf.Tensor, xs: Sequence[tf.Tensor]) -> bool:
    """Say whether the loop method can be built here, in a branch."""
    try:
        if not needs_template(tf.get_default_graph(), ys, xs):
            return True
    except UnsupportedGraphError:
        return False
    frame = contexts.innermost_loop(contexts.context_of(ys))
    # In a loop, TensorFlow cannot reverse another one that ran before it.
    return frame is None or all(
        frame in contexts.lineage(contexts.context_of(op))
        for op in inputs_first([ys.op], lambda op: (tensor.op for tensor in op.inputs))
        if op.type in EXIT.types
    )


def unless_disproved(conditions: List[tf.Tensor], fast: Any, by_loop: Callable[[], Any]) -> Any:
    """Return the nest `fast` if all `conditions` hold, and else what `by_loop` builds."""
    results = tf.nest.flatten(fast)
    if not conditions or not results:
        return fast
    holds = functools.reduce(tf.logical_and, conditions)
    # Gradients of these results pass through `fast` alone, so they too have to check.
    flag = tf.cast(holds, tf.float32)
    checked = fixed_gradients.attach(
        _GRADIENT_NAME, [flag, *results], functools.partial(_gradient, flag)
    )

    def exact() -> List[tf.Tensor]:
        with collecting(inherit=True):
            return [tf.stop_gradient(each) for each in tf.nest.flatten(by_loop())]

    chosen = tf.cond(holds, lambda: checked[1:], exact, strict=True)
    for each, result in zip(chosen, results):
        each.set_shape(result.shape)
    return tf.nest.pack_sequence_as(fast, chosen)


def _gradient(flag: tf.Tensor, gradients: Sequence[Any]) -> List[Any]:
    message = (
        "This run took the loop in place of one pass, and that choice has no gradient. Pass "
        'method="loop" to differentiate the per-example gradients of such inputs.'
    )
    with tf.control_dependencies([assertion(flag > 0, message)]):
        return [None, *(each if each is None else tf.identity(each) for each in gradients[1:])]


fixed_gradients.register(_GRADIENT_NAME, lambda op, gradients: _gradient(op.inputs[0], gradients))
