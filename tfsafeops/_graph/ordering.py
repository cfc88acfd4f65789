"""A topological order of a graph that may have loops, found without recursion."""

from typing import Callable, Iterable, List, Set, Tuple, TypeVar

Vertex = TypeVar("Vertex")


def sources_first(
    last: Iterable[Vertex], edges: Callable[[Vertex], Iterable[Tuple[Vertex, bool]]]
) -> List[Vertex]:
    """Return `last` and all that it comes from, each vertex after its sources.

    `edges` is called once for each vertex. It gives each source, and whether the edge closes a
    loop. Such a source may come later.
    """
    ordered = []
    seen: Set[Vertex] = set()
    pending = [(vertex, False) for vertex in last]
    closing: List[Vertex] = []
    while pending or closing:
        vertex, is_ready = pending.pop() if pending else (closing.pop(), False)
        if is_ready:
            ordered.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            pending.append((vertex, True))
            for source, closes_loop in edges(vertex):
                if closes_loop:
                    closing.append(source)
                else:
                    pending.append((source, False))
    return ordered
