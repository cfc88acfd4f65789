"""The one worklist behind every search and every fixed point, without recursion."""

import heapq
import itertools
from typing import Callable, Dict, Iterable, List, Set, Tuple, TypeVar

Vertex = TypeVar("Vertex")


def solve(
    start: Iterable[Vertex],
    visit: Callable[[Vertex], Iterable[Vertex]],
    priority: Callable[[Vertex], int] = lambda vertex: 0,
) -> None:
    """Visit `start`, and each vertex that a visit returns, until none waits. The least goes first.

    A vertex may be visited many times, so `visit` returns only those for which something changed.
    """
    queue: List[Tuple[int, int, Vertex]] = []
    waiting: Set[Vertex] = set()
    arrival = itertools.count()
    while True:
        for vertex in start:
            if vertex not in waiting:
                waiting.add(vertex)
                heapq.heappush(queue, (priority(vertex), next(arrival), vertex))
        if not queue:
            return
        vertex = heapq.heappop(queue)[2]
        waiting.remove(vertex)
        start = visit(vertex)


def reachable(
    start: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> Dict[Vertex, None]:
    """Return `start` and all that it leads to, nearest first. Each is asked once for neighbours."""
    found = dict.fromkeys(start)
    queue = list(found)
    for vertex in queue:
        for each in neighbours(vertex):
            if each not in found:
                found[each] = None
                queue.append(each)
    return found


def leaves(start: Iterable[Vertex], parts: Callable[[Vertex], List[Vertex]]) -> List[Vertex]:
    """Take `start` apart as far as `parts` gives any, and return what is left."""
    return [vertex for vertex in reachable(start, parts) if not parts(vertex)]
