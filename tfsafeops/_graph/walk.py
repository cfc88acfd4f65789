"""Walks over a graph, without recursion."""

from typing import Callable, Iterable, List, Optional

from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.solver import reachable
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


def push_of(handle: tf.Tensor) -> Optional[tf.Operation]:
    """Return the op that pushes on the stack `handle`, if that is one."""
    stack = origin(handle).op

    def readers(op: tf.Operation) -> List[tf.Operation]:
        passes_on = op.type == "StackV2" or op.type in _PASS_HANDLES_ON
        return [each for output in op.outputs if passes_on for each in output.consumers()]

    found = reachable([stack], readers) if stack.type == "StackV2" else ()
    return next((op for op in found if op.type == "StackPushV2"), None)


def pushed_value(pop: tf.Operation) -> Optional[tf.Tensor]:
    """Return the forward loop's tensor that a backward v1 loop pops. No edge leads to it."""
    push = push_of(pop.inputs[0])
    return None if push is None else push.inputs[1]
