"""Following the examples backward from the loss, op by op."""

import collections
import enum
from typing import Dict, List, Mapping, NamedTuple, Optional, Set, Union

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.picking import own_rows, placing_of
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout, unified
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import Size, Symbol, expect_equal, likely, of_symbol, product, symbols
from tfsafeops._graph.solver import solve
from tfsafeops._ops.record import Trait, has, record_of


class ReadAs(enum.IntEnum):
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

    use: ReadAs
    entry: Node  # the op that hands it, or something made of it, to each example
    reader: Node  # the op that reads it

    @property
    def finding(self) -> GraphFinding:
        """What is wrong with that, if it holds the batch."""
        return findings.reads_all(self.reader, self.entry)


class Unproved(NamedTuple):
    finding: GraphFinding


State = Union[Layout, Shared, Unproved]


class Start(NamedTuple):
    """Where a trace begins, if not at the loss."""

    states: Mapping[Node, State]
    batch: Size


class Trace:
    """The state of each tensor that the loss reaches by the edges that a subclass `follows`.

    A `Layout` says that `ys[i]` reads only the entries that it assigns to example `i`.

    With `go_on`, the trace notes in `stops` each tensor that would be unproved, and goes on from a
    guess. That finds all that is in the way, and proves nothing.
    """

    on_path: Set[Node]  # where a subclass has targets: the nodes that their gradients may pass

    def __init__(
        self, graph: ForwardGraph, start: Optional[Start] = None, go_on: bool = False
    ) -> None:
        self.graph, self._goes_on = graph, go_on
        root = graph.root
        batch = root.dims[0] if root.dims else of_symbol(Symbol(root.tensor, 0, True))
        first, self.batch = start or Start({root: Layout(0)}, batch)
        self.states: Dict[Node, State] = {}
        self.stops: Dict[GraphFinding, List[Node]] = collections.defaultdict(list)
        self._changed: List[Node] = []
        for node, state in first.items():
            self.assign(node, state)
        self.settle()

    def settle(self) -> None:
        def visit(node: Node) -> List[Node]:
            self._changed = []
            self.visit(node)
            return self._changed

        solve(self._changed, visit, lambda node: -node.position)

    def counts(self) -> Dict[Node, Size]:
        """Return the size of each axis that has one position for each example."""
        return {
            node: node.dims[state.axis]
            for node, state in self.states.items()
            if isinstance(state, Layout) and state.is_plain and node.dims
            if state.axis < len(node.dims)
        }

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
            return Shared(state.use, state.entry, node)
        try:
            return self._behind_layout(node, index, state)
        except UnknownAxes:
            return Unproved(_unknown_axes(node))

    def assign(self, node: Node, state: State) -> None:
        before = self.states.get(node)
        after = state if before is None else _combined(node, before, state)
        if self._goes_on and isinstance(after, Unproved):
            self.stops[after.finding].append(node)
            guess = state if isinstance(state, Layout) else _likely_layout(node, self.batch)
            if guess is None or isinstance(before, Layout):
                return
            state = after = guess
        if isinstance(state, Layout) and (state.outer, state.inner) == (1, 1):
            for size in (node.dims or ())[state.axis : state.axis + 1]:
                expect_equal(size, state.units(self.batch))
        if after is not before:
            self.states[node] = after
            self._changed.append(node)

    def _behind_layout(self, node: Node, index: int, layout: Layout) -> Optional[State]:
        signature = node.signature
        if isinstance(node.by_rows, GraphFinding) and layout.axis == 0:
            return Unproved(node.by_rows)
        if signature is None:
            return Unproved(_without_signature(node))
        placing = placing_of(node, layout, self.batch)
        if placing is not None and index in placing.inputs:
            return placing.inputs[index]
        if index not in signature.inputs:
            return Shared(ReadAs.SETTING, node, node)
        label = node.label_of(layout.axis)
        if label in signature.across:
            return Unproved(findings.mixing("{} works across the examples", node))
        if label is None and placing is not None:
            return Shared(ReadAs.VALUE, node, node)
        if label is None:
            return self._regrouped(node, layout)
        labels = signature.inputs[index]
        if labels is None:
            return Shared(ReadAs.UNALIGNED, node, node)
        if label not in labels:
            picked = own_rows(node, self.batch) if index == 0 and not layout.items else None
            return picked.layout if picked else Shared(ReadAs.VALUE, node, node)
        axis, sizes = labels.index(label), node.inputs[index].dims or ()
        if sizes[axis : axis + 1] == (1,) and layout.units(self.batch) != 1:
            return Shared(ReadAs.VALUE, node, node)  # broadcast after a loop or a cond
        return layout if axis == layout.axis else layout._replace(axis=axis)

    def _regrouped(self, node: Node, layout: Layout) -> State:
        regroup = record_of(node).tracing.regroup
        found = regroup and regroup(node, layout, self.batch)
        if isinstance(found, str):
            return Shared(ReadAs.VALUE, node, node)
        return found or Unproved(findings.mixing("{} moves values along the example axis", node))


def reduction_behind(node: Node) -> Optional[Node]:
    """Return the op that made a statistic of the batch, which a message should name."""
    while has(node, Trait.ELEMENTWISE | Trait.KEEPS_ORDER):
        operands = [operand for operand in node.inputs if operand.holds_batch_data]
        if not operands:
            break
        node = operands[0]
    return node if has(node, Trait.REDUCES) else None


def _combined(node: Node, before: State, new: State) -> State:
    """Return the state of a tensor that has both uses: `before` itself if that covers them."""
    if isinstance(before, Unproved) or before == new:
        return before
    if isinstance(new, Unproved):
        return new
    if isinstance(before, Shared):
        if isinstance(new, Shared):
            return new if new.use > before.use else before
        return new if before.use is ReadAs.UNALIGNED else Unproved(before.finding)
    if isinstance(new, Shared):
        return before if new.use is ReadAs.UNALIGNED else Unproved(new.finding)
    both = unified(before, new)
    if both is None:
        return Unproved(findings.mixing("the examples read {} along two different axes", node))
    return before if both == before else both


def _likely_layout(node: Node, batch: Size) -> Optional[Layout]:
    if not (node.holds_batch_data or node.reads_feeds) or node.dims == ():
        return None
    statistic = reduction_behind(node) if node.holds_batch_data else None
    if statistic and (statistic.inputs[0], 0) not in statistic.axes_behind(0):
        return None
    sizes, batch = list(map(likely, node.dims or ())), likely(batch)
    if batch in sizes:
        return Layout(sizes.index(batch))
    rest = product(sizes[:1], over=[batch])
    if sizes and symbols(sizes[0]).keys() >= symbols(batch).keys() and isinstance(rest, int):
        return Layout(0, 1, None)
    return Layout(0) if not sizes or symbols(sizes[0]) else None


def _without_signature(node: Node) -> GraphFinding:
    if node.override is not None:
        return findings.unknown_op("{} has a custom gradient, which may mix examples", node)
    if node.strange_attribute:
        template = "{} sets '{}', whose effect is unknown"
        return findings.unknown_op(template, node, node.strange_attribute)
    if record_of(node).axes is not None:
        return _unknown_axes(node)
    return findings.unknown_op("{} is an op that may mix examples", node)


def _unknown_axes(node: Node) -> GraphFinding:
    return findings.unknown_shape(
        "the example axis cannot be followed through {}, since a rank or an axis is unknown until "
        "run time",
        node,
    )
