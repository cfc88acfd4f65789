"""Going on past what stops a proof, to find all that would stop it next. This proves nothing."""

import collections
from typing import Any, Dict, List, Optional

from tfsafeops._analysis.gradient_paths import GradientPaths, reduction_behind
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.trace import State, Trace, Unproved, combined
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import likely, product, symbols


class _Onward(Trace):
    """`stops` has each reason, with the tensors that would have been unproved for it."""

    def __init__(self, *arguments: Any) -> None:
        self.stops: Dict[str, List[Node]] = collections.defaultdict(list)
        super().__init__(*arguments)

    def assign(self, node: Node, state: State) -> None:
        before = self.states.get(node)
        after = state if before is None else combined(node, before, state)
        if not isinstance(after, Unproved):
            return super().assign(node, state)
        self.stops[after.reason].append(node)
        layout = state if isinstance(state, Layout) else self._likely_layout(node)
        if layout is not None and not isinstance(before, Layout):
            self.states.pop(node, None)
            super().assign(node, layout)

    def _likely_layout(self, node: Node) -> Optional[Layout]:
        if not (node.holds_batch_data or node.reads_feeds) or node.dims == ():
            return None
        statistic = reduction_behind(node) if node.holds_batch_data else None
        if statistic and (statistic.inputs[0], 0) not in statistic.axes_behind(0):
            return None
        sizes, batch = list(map(likely, node.dims or ())), likely(self.batch)
        if batch in sizes:
            return Layout(sizes.index(batch))
        rest = product(sizes[:1], over=[batch])
        if sizes and symbols(sizes[0]).keys() >= symbols(batch).keys() and isinstance(rest, int):
            return Layout(0, 1, None)
        return Layout(0) if not sizes or symbols(sizes[0]) else None


class OnwardPaths(_Onward, GradientPaths):
    pass


class OnwardSeparation(_Onward, Separation):
    pass
