"""The proof that an example's gradient depends on nothing of the batch but that example.

All that is fed or read counts as private, its shape too, until it is seen to reach an example only
through that example's own rows.
"""

from typing import Dict, List, Optional, Set

from tfsafeops._analysis import items, lengths
from tfsafeops._analysis.doubts import Doubts
from tfsafeops._analysis.exposure import Exposure
from tfsafeops._analysis.picking import (
    counted_rows,
    counts_whole_examples,
    gathers_served,
    is_checkable,
    own_rows,
    placing_of,
)
from tfsafeops._analysis.size_origins import SizeOrigins
from tfsafeops._analysis.sources import brings_data, fed_sizes, is_source, may_hold_batch
from tfsafeops._analysis.trace import Shared, Start, State, Trace, Unproved, Use, mixing
from tfsafeops._analysis.view import ForwardGraph, ancestors_of
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import likely, symbols
from tfsafeops._ops import loops
from tfsafeops._ops.control_flow import LOOP_COND, SWITCH
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.record import Placing, Trait, has, is_a, record_of
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._ops.slices import SLICE, STRIDED_SLICE
from tfsafeops._ops.sources import CONSTANT, IDENTITY, RANGE
from tfsafeops._tf import contexts


class Values(Trace):
    """Follows every edge that carries values, with or without a gradient."""

    def __init__(self, graph: ForwardGraph, start: Optional[Start] = None) -> None:
        self._longest: Dict[Node, Shared] = {}
        self._counters: Dict[Node, List[Node]] = {}  # each with the gathers that it serves
        self.placings: Dict[Node, Placing] = {}
        super().__init__(graph, start)

    def follows(self, node: Node, index: int) -> bool:
        if has(node, Trait.FED):
            return node.signature is not None  # to its default
        if node.signature is None:
            return not node.is_known
        if index in node.signature.ignored or node.is_known or node in self._counters:
            return False
        return index not in record_of(node).lengths.sizing or self._cuts_batch(node)

    def visit(self, node: Node) -> None:
        state = self.states[node]
        placing = placing_of(node, state, self.batch) if isinstance(state, Layout) else None
        if placing is not None:
            self.placings[node] = placing
            flaw = items.flaw(node, placing)
            if flaw is not None:
                return self.assign(node, Unproved(flaw))
            for source, layout in placing.further.items():
                self.assign(source, layout)
        picks = counted_rows(node, self.batch) if isinstance(state, Layout) else None
        if picks and picks.stride and picks.counter not in self._counters:
            gathers = gathers_served(self.graph, picks.counter, self.batch)
            self._counters.update({picks.counter: gathers} if gathers else {})
        super().visit(node)

    def operand_state(self, node: Node, index: int, state: State) -> Optional[State]:
        operand = node.inputs[index]
        if is_a(operand, LOOP_COND) or (node.chooses(index) and loops.variable_of(node)):
            return None  # the number of steps is a size
        if node.chooses(index):
            use = Use.STEP if lengths.serves_loop(self.graph, node) else Use.BRANCH
            return Shared(use, node, node)
        if is_a(node, SWITCH) and index == 1 and contexts.is_cond(contexts.context_of(node.op)):
            return None  # whatever leaves a branch is chosen again at its merge
        if index in record_of(node).lengths.extents:
            return Shared(Use.SIZE, node, node)
        if brings_data(node) and node.signature is None:
            return Shared(Use.VALUE, node, node)
        if index == 0 and self._cuts_batch(node):
            return None
        if isinstance(state, Shared):
            return self._behind_shared(node, index, state)
        return super().operand_state(node, index, state)

    def _behind_shared(self, node: Node, index: int, state: Shared) -> Optional[State]:
        use = state.use
        if lengths.finds_longest(self.graph, node, use):
            self._longest[node] = state
            return None
        if use is Use.UNALIGNED and node.inputs[index].rank == 0:
            use = Use.VALUE
        elif use is Use.UNALIGNED and not has(node, Trait.ELEMENTWISE | Trait.IDENTITY):
            return Unproved(f"{node} has a result of unknown rank; set_shape may help")
        return Shared(Use.STATISTIC if has(node, Trait.REDUCES) else use, state.entry, node)

    def _cuts_batch(self, node: Node) -> bool:
        """Say whether `node` takes the batch from a data set that nothing else reads."""
        state = self.states[node]
        if not (is_a(node, SLICE, STRIDED_SLICE) and node.signature and isinstance(state, Layout)):
            return False
        whole = node.inputs[0]
        while is_a(whole, IDENTITY) and len(self.graph.readers(whole)) == 1:
            whole = whole.inputs[0]
        is_stored = not has(whole, Trait.FED) and (brings_data(whole) or not whole.inputs)
        is_cut = node.label_of(state.axis) is None
        return is_cut and is_stored and len(self.graph.readers(whole)) == 1


class Separation(Values):
    """The states of all the loss's ancestors. A gradient passes only through those `on_path`.

    `mixing` says how an example's loss may read the values of another, if it may. `doubts` says how
    its gradient may depend on the batch's size or padding, or on the example's position.
    """

    def __init__(self, graph: ForwardGraph, on_path: Set[Node]) -> None:
        self.doubts = Doubts(graph.mentions.located)
        self.is_confirmed = True  # each layout is proved, or is asserted in the run
        super().__init__(graph)
        # Sizes come second, since only the layouts tell which of them are the batch's.
        origins = SizeOrigins(self, self.doubts)
        exposure = Exposure(self, on_path, origins)
        examined: Set[Node] = set()
        deciding = []
        while len(examined) < len(self.states):
            for node in [node for node in self.states if node not in examined]:
                examined.add(node)
                if node not in self._counters and node not in self._longest:
                    exposure.examine(node)
            while origins.deciding:
                node, reader = origins.deciding.pop()
                self.assign(node, Shared(Use.SIZE, reader, reader))
                deciding.append(node)
            self.settle()
        # A state holds only the most telling use, which may hide that of a fed shape.
        self._shapes = {n for n in ancestors_of(deciding) if n.rank and n.tensor.dtype.is_integer}
        self._coordinates = items.Coordinates(self, self.placings)
        self._fed_sizes = fed_sizes(self.states)
        # A batch of unknown size may still pass through tensors that fix it.
        self._batch_sizes = {self.batch} | {
            node.dims[state.axis]
            for node, state in self.states.items()
            if isinstance(state, Layout) and state.is_plain
            if node.dims and state.axis < len(node.dims) and node.dims[state.axis] != 1
            if isinstance(node.dims[state.axis], int) and not is_a(node, CONSTANT)
        }
        self.leaks = list(filter(None, map(self._verdict, reversed(graph.nodes))))
        self.mixing = graph.mentions.located(self.leaks[0]) if self.leaks else None

    def _verdict(self, node: Node) -> Optional[str]:
        """Return how `node` mixes the examples, or else note any doubt about it."""
        state = self.states.get(node)
        if state is None or (
            has(node, Trait.FED) and declaration_of(node.op, None) and isinstance(state, Shared)
        ):
            return None
        if isinstance(state, Layout):
            if node in self.placings and items.regroups_examples(
                node, self.placings[node], self.batch
            ):
                return (
                    f"{node} has as many entries as there are examples, and so may regroup them; "
                    "if they are items, leave their number None"
                )
            if items.goes_by_arrival(node, state):
                return f"the examples pick rows of {node} by the order of the batch's distinct ids"
            if self._tells_position(node) or self._picks_by_position(node):
                self.doubts.of_position(node)
            if self._is_unchecked(node, state):
                self.doubts.of_unchecked(node)
                self.is_confirmed = False
        elif isinstance(state, Unproved):
            if is_source(node):
                return state.reason
            if brings_data(node):
                self.doubts.of_unproved(state.reason)
        elif node in self._longest:
            ancestors = ancestors_of([node])
            sources = [
                each
                for each in ancestors
                if each.holds_batch_data or may_hold_batch(each, self.batch)
            ]
            if sources and not any(self._is_read_by_row(each) for each in sources):
                return f"{mixing(state._replace(reader=node)).reason}, and no mask hides that"
            if sources:
                self.doubts.of_padding(state.entry, node)
        elif state.use is not Use.UNALIGNED:
            return self._of_shared(node, state)
        return None

    def _of_shared(self, node: Node, state: Shared) -> Optional[str]:
        may_be_batch = any(may_hold_batch(node, size) for size in self._batch_sizes)
        is_reduced = state.use is Use.STATISTIC and may_be_batch and has(node, Trait.FED)
        if is_reduced or node in self.graph.batch_sources:
            return (
                f"{mixing(state).reason}; if {node} holds no example's data, say so with "
                "tso.declare_separable"
            )
        has_batch_axis = any(size in self._batch_sizes or symbols(size) for size in node.dims or ())
        sets_a_size = state.use is Use.SIZE or node in self._shapes
        if node in self._fed_sizes:
            self.doubts.of_batch_size(state.entry)
        elif (may_be_batch and has_batch_axis) or (brings_data(node) and sets_a_size):
            self.doubts.of_input(state.entry, node)
        return None

    def _is_unchecked(self, node: Node, layout: Layout) -> bool:
        placing = self.placings.get(node)
        if placing and placing.claims:
            return not is_checkable(self.graph, node, placing)
        may_sum = has(node, Trait.SUMS) and not placing and node.label_of(layout.axis) is None
        return not self.graph.is_top_level(node) and (may_sum or self._is_a_guess(node, layout))

    def _is_a_guess(self, node: Node, layout: Layout) -> bool:
        if own_rows(node, self.batch):
            return True
        if not (
            record_of(node).tracing.regroup and node.dims and node.label_of(layout.axis) is None
        ):
            return False
        outer, inner = (factor and likely(factor) for factor in (layout.outer, layout.inner))
        return not Layout(layout.axis, outer, inner).follows_from(
            likely(node.dims[layout.axis]), likely(layout.units(self.batch))
        )

    def _is_read_by_row(self, node: Node) -> bool:
        state = self.states.get(node)
        return isinstance(state, Layout) or getattr(state, "use", None) is Use.UNALIGNED

    def _picks_by_position(self, node: Node) -> bool:
        """Say whether the examples of a fed batch take their rows from a table that is not fed."""
        if not (node.reads_feeds and (node in self.placings or isinstance(node, RowLoop))):
            return False
        tables = [each for each in node.inputs if not each.reads_feeds]
        return any(
            is_source(each) and isinstance(self.states.get(each), Layout)
            for each in ancestors_of(tables)
            if each not in self._coordinates
        )

    def _tells_position(self, node: Node) -> bool:
        if isinstance(node, RowLoop):
            return node.tells_position
        if node in self._counters:
            return not all(counts_whole_examples(each, self.batch) for each in self._counters[node])
        if node in self._coordinates:
            return self._coordinates.are_read_as_numbers(node)
        if not has(node, Trait.KEYED):
            return is_a(node, RANGE)
        keys = ancestors_of(node.inputs[1:])
        return not any(has(each, Trait.FED) or each.op.op_def.is_stateful for each in keys)
