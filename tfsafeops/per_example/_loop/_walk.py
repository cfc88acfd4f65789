"""Walks over a graph, without recursion."""

from typing import Callable, Iterable, List, Set

from tfsafeops._tf import tf

_PASS_HANDLES_ON = frozenset({"Enter", "Switch", "Identity"})


def inputs_first(
    last: Iterable[tf.Operation], sources: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> List[tf.Operation]:
    """Return `last` and all that `sources` leads to, each op after its sources.

    The exception is a loop's Merge, which comes before the NextIteration that closes the cycle.
    """
    ordered = []
    seen: Set[tf.Operation] = set()
    pending = [(op, False) for op in last]
    back_edges: List[tf.Operation] = []
    while pending or back_edges:
        op, is_ready = pending.pop() if pending else (back_edges.pop(), False)
        if is_ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            pending.append((op, True))
            for source in sources(op):
                if is_back_edge(source):
                    back_edges.append(source)
                elif source not in seen:
                    pending.append((source, False))
    return ordered


def is_back_edge(op: tf.Operation) -> bool:
    return op.type in ("NextIteration", "RefNextIteration")


def origin(handle: tf.Tensor) -> tf.Tensor:
    """Return a resource's handle as it was before it entered any loops and conds."""
    while handle.op.type in _PASS_HANDLES_ON:
        handle = handle.op.inputs[0]
    return handle
