"""Walks over a graph, without recursion."""

from typing import Callable, Iterable, List

from tfsafeops._graph.ordering import sources_first
from tfsafeops._tf import tf

_PASS_HANDLES_ON = frozenset({"Enter", "Switch", "Identity"})


def inputs_first(
    last: Iterable[tf.Operation], sources: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> List[tf.Operation]:
    """Return `last` and all that `sources` leads to, each op after its sources.

    The exception is a loop's Merge, which comes before the NextIteration that closes the cycle.
    """
    return sources_first(last, lambda op: ((each, is_back_edge(each)) for each in sources(op)))


def is_back_edge(op: tf.Operation) -> bool:
    return op.type in ("NextIteration", "RefNextIteration")


def origin(handle: tf.Tensor) -> tf.Tensor:
    """Return a resource's handle as it was before it entered any loops and conds."""
    while handle.op.type in _PASS_HANDLES_ON:
        handle = handle.op.inputs[0]
    return handle
