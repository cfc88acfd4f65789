"""Following the examples backward from the loss, op by op."""

import enum
import heapq
from typing import Dict, List, NamedTuple, Optional, Set, Tuple, Union

from tfsafeops._analysis.picking import own_rows, placing_of
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout, unified
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import Size, Symbol, expect_equal, of_symbol
from tfsafeops._ops.record import record_of


class Use(enum.IntEnum):
    """What the examples do with a shared tensor, from the least telling to the most."""

    SIZE = enum.auto()  # it decides a size that shows in a result
    STEP = enum.auto()  # it chooses a branch in a loop, or one that starts a loop
    BRANCH = enum.auto()
    SETTING = enum.auto()
    UNALIGNED = enum.auto()  # of unknown rank, so either broadcast or one row for each example
    VALUE = enum.auto()
    STATISTIC = enum.auto()  # a value that is reduced on its way


class Shared(NamedTuple):
    """Every example may read all of the tensor."""

    use: Use
    entry: Node  # the op that hands it, or something made of it, to each example
    reader: Node  # the op that reads it


class Unproved(NamedTuple):
    reason: str


State = Union[Layout, Shared, Unproved]


class Start(NamedTuple):
    """Where a trace begins, if not at the loss."""

    node: Node
    layout: Layout
    batch: Size


def mixing(state: Shared) -> Unproved:
    handed = "" if state.entry is state.reader else f", and {state.entry} hands the result to each"
    return Unproved(f"{state.reader} reads all the examples together{handed}")


class Trace:
    """The state of each tensor that the loss reaches by the edges that a subclass `follows`.

    A `Layout` says that `ys[i]` reads only the entries that it assigns to example `i`.
    """

    def __init__(self, graph: ForwardGraph, start: Optional[Start] = None) -> None:
        self.graph = graph
        root = graph.root
        batch = root.dims[0] if root.dims else of_symbol(Symbol(root.tensor, 0, True))
        root, layout, self.batch = start or Start(root, Layout(0), batch)
        self.states: Dict[Node, State] = {}
        self._queue: List[Tuple[int, Node]] = []
        self._queued: Set[Node] = set()
        self.assign(root, layout)
        self.settle()

    def settle(self) -> None:
        while self._queue:
            node = heapq.heappop(self._queue)[1]
            self._queued.remove(node)
            self.visit(node)

    def follows(self, node: Node, index: int) -> bool:
        raise NotImplementedError

    def visit(self, node: Node) -> None:
        own = self.states[node]
        if isinstance(node.by_rows, Node) and isinstance(own, Layout) and own.axis == 0:
            return self.assign(node.by_rows, own)
        for index, operand in enumerate(node.inputs):
            if self.follows(node, index):
                state = self.operand_state(node, index, self.states[node])
                if state is not None:
                    self.assign(operand, state)

    def operand_state(self, node: Node, index: int, state: State) -> Optional[State]:
        if isinstance(state, Unproved):
            return state
        if isinstance(state, Shared):
            return state._replace(reader=node)
        try:
            return self._behind_layout(node, index, state)
        except UnknownAxes:
            return _unknown_axes(node)

    def assign(self, node: Node, state: State) -> None:
        before = self.states.get(node)
        if isinstance(state, Layout) and (state.outer, state.inner) == (1, 1):
            for size in (node.dims or ())[state.axis : state.axis + 1]:
                expect_equal(size, state.units(self.batch))
        after = state if before is None else combined(node, before, state)
        if after is not before:
            self.states[node] = after
            if node not in self._queued:
                self._queued.add(node)
                heapq.heappush(self._queue, (-node.position, node))

    def _behind_layout(self, node: Node, index: int, layout: Layout) -> Optional[State]:
        signature = node.signature
        if isinstance(node.by_rows, str) and layout.axis == 0:
            return Unproved(node.by_rows)
        if signature is None:
            return _without_signature(node)
        placing = placing_of(node, layout, self.batch)
        if placing is not None and index in placing.inputs:
            return placing.inputs[index]
        if index not in signature.inputs:
            return Shared(Use.SETTING, node, node)
        label = node.label_of(layout.axis)
        if label in signature.across:
            return Unproved(f"{node} works across the examples")
        if label is None and placing is not None:
            return Shared(Use.VALUE, node, node)
        if label is None:
            return self._regrouped(node, index, layout)
        labels = signature.inputs[index]
        if labels is None:
            return Shared(Use.UNALIGNED, node, node)
        if label not in labels:
            picked = own_rows(node, self.batch) if index == 0 and not layout.items else None
            return picked.layout if picked else Shared(Use.VALUE, node, node)
        axis, sizes = labels.index(label), node.inputs[index].dims or ()
        if (
            sizes[axis : axis + 1] == (1,) and layout.units(self.batch) != 1
        ):  # broadcast after a loop or a cond
            return Shared(Use.VALUE, node, node)
        return layout._replace(axis=axis)

    def _regrouped(self, node: Node, index: int, layout: Layout) -> State:
        regroup = record_of(node).tracing.regroup
        found = regroup and regroup(node, layout, self.batch)
        if isinstance(found, str):
            return Shared(Use.VALUE, node, node)
        return found or Unproved(f"{node} moves values along the example axis")


def combined(node: Node, before: State, new: State) -> State:
    """Return the state of a tensor that has both uses: `before` itself if that covers them."""
    if isinstance(before, Unproved) or before == new:
        return before
    if isinstance(new, Unproved):
        return new
    if isinstance(before, Shared):
        if isinstance(new, Shared):
            return new if new.use > before.use else before
        return new if before.use is Use.UNALIGNED else mixing(before)
    if isinstance(new, Shared):
        return before if new.use is Use.UNALIGNED else mixing(new)
    both = unified(before, new)
    if both is None:
        return Unproved(f"the examples read {node} along two different axes")
    return before if both == before else both


def _without_signature(node: Node) -> Unproved:
    declare = "; if it keeps them apart, say so with tso.declare_separable"
    if node.override is not None:
        return Unproved(f"{node} has a custom gradient, which may mix examples{declare}")
    if node.strange_attribute:
        return Unproved(f"{node} sets '{node.strange_attribute}', whose effect is unknown{declare}")
    if record_of(node).axes is not None:
        return _unknown_axes(node)
    return Unproved(f"{node} is an op that may mix examples{declare}")


def _unknown_axes(node: Node) -> Unproved:
    return Unproved(
        f"the example axis cannot be followed through {node}, since a rank or an axis is unknown "
        "until run time; set_shape may help"
    )
