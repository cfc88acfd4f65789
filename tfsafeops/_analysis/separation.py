"""The proof that an example's gradient depends on nothing of the batch but that example.

All that is fed or read counts as private, its shape too, until it is seen to reach an example only
through that example's own rows.
"""

import collections
from typing import Dict, Iterator, List, Optional, Set

from tfsafeops._analysis import findings, items, lengths
from tfsafeops._analysis.findings import GraphFinding, Kind
from tfsafeops._analysis.padding import Padding
from tfsafeops._analysis.picking import (
    counted_rows,
    counts_whole_examples,
    gathers_served,
    is_checkable,
    is_in_reach,
    own_rows,
    placing_of,
)
from tfsafeops._analysis.size_origins import SizeOrigins
from tfsafeops._analysis.size_readers import SizeReaders
from tfsafeops._analysis.sources import (
    brings_data,
    fed_sizes,
    is_declared,
    is_source,
    may_hold_batch,
)
from tfsafeops._analysis.trace import ReadAs, Shared, Start, State, Trace, Unproved
from tfsafeops._analysis.view import ForwardGraph, ancestors_of
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import likely, symbols
from tfsafeops._ops import loops
from tfsafeops._ops.control_flow import LOOP_COND, SWITCH
from tfsafeops._ops.record import CoordinateUse, Placing, Trait, has, is_a, record_of
from tfsafeops._ops.reductions import QUANTIFIER
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._ops.slices import SLICE, STRIDED_SLICE
from tfsafeops._ops.sources import CONSTANT, IDENTITY, RANGE
from tfsafeops._tf import contexts


class ValueTrace(Trace):
    """Follows every edge that carries values, with or without a gradient."""

    def __init__(
        self, graph: ForwardGraph, start: Optional[Start] = None, go_on: bool = False
    ) -> None:
        self._longest: Dict[Node, Shared] = {}
        self._counters: Dict[Node, List[Node]] = {}  # each with the gathers that it serves
        self.placings: Dict[Node, Placing] = {}
        super().__init__(graph, start, go_on)

    def follows(self, node: Node, index: int) -> bool:
        if has(node, Trait.FED):
            return node.signature is not None  # to its default
        if node.signature is None:
            return not node.is_known
        if self.graph.idle_reads and (node, index) in self.graph.idle_reads:
            return False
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
            use = ReadAs.STEP if lengths.serves_loop(self.graph, node) else ReadAs.BRANCH
            return Shared(use, node, node)
        if is_a(node, SWITCH) and index == 1 and contexts.is_cond(contexts.context_of(node.op)):
            return None  # whatever leaves a branch is chosen again at its merge
        if index in record_of(node).lengths.extents:
            return Shared(ReadAs.SIZE, node, node)
        if brings_data(node) and node.signature is None:
            return Shared(ReadAs.VALUE, node, node)
        if index == 0 and self._cuts_batch(node):
            return None
        if isinstance(state, Shared):
            return self._behind_shared(node, index, state)
        return super().operand_state(node, index, state)

    def _behind_shared(self, node: Node, index: int, state: Shared) -> Optional[State]:
        use = state.use
        if lengths.finds_longest(node, use):
            self._longest[node] = state
            return None
        if use is ReadAs.UNALIGNED and node.inputs[index].rank == 0:
            use = ReadAs.VALUE
        elif use is ReadAs.UNALIGNED and not has(node, Trait.ELEMENTWISE | Trait.IDENTITY):
            return Unproved(findings.unknown_shape("{} has a result of unknown rank", node))
        return Shared(ReadAs.STATISTIC if has(node, Trait.REDUCES) else use, state.entry, node)

    def _cuts_batch(self, node: Node) -> bool:
        """Say whether `node` takes the batch from a data set that nothing else reads."""
        state = self.states[node]
        if not (is_a(node, SLICE, STRIDED_SLICE) and node.signature and isinstance(state, Layout)):
            return False
        if self.graph.inputs is not None:
            return False
        whole = node.inputs[0]
        while is_a(whole, IDENTITY) and len(self.graph.readers(whole)) == 1:
            whole = whole.inputs[0]
        is_stored = not has(whole, Trait.FED) and (brings_data(whole) or not whole.inputs)
        is_cut = node.label_of(state.axis) is None
        return is_cut and is_stored and len(self.graph.readers(whole)) == 1


class Separation(ValueTrace):
    """The states of all the loss's ancestors.

    With no `findings`, an example's gradient is the same in every batch.
    """

    def __init__(self, graph: ForwardGraph, on_path: Set[Node], go_on: bool = False) -> None:
        self.on_path = on_path
        self.is_confirmed = True  # each layout is proved, or is asserted in the run
        super().__init__(graph, go_on=go_on)
        # Sizes come second, since only the layouts tell which of them are the batch's.
        origins = self._follow_sizes()
        self._found = dict.fromkeys(origins.findings)
        self.fed_lengths = list(origins.fed_lengths)  # which each run has to confirm
        # A state holds only the most telling use, which may hide that of a fed shape.
        self._sizing = set(ancestors_of([node for node, _ in origins.deciding]))
        self._fed_sizes = fed_sizes(self.states)
        self._coordinates: Dict[Node, List[CoordinateUse]] = collections.defaultdict(list)
        for use in (use for placing in self.placings.values() for use in placing.uses):
            self._coordinates[use.coordinates].append(use)
        # A batch of unknown size may still pass through tensors that fix it.
        fixed = (size for node, size in self.counts().items() if not is_a(node, CONSTANT))
        self._batch_sizes = {self.batch} | {n for n in fixed if isinstance(n, int) and n != 1}
        for node in reversed(graph.nodes):
            for finding in self._judged(node) if node in self.states else ():
                self.note(finding)
        for finding, stopped in self.stops.items():
            if any(map(is_source, ancestors_of(stopped))):
                self.note(finding)

    def note(self, finding: GraphFinding) -> None:
        self._found[finding] = None

    @property
    def findings(self) -> List[GraphFinding]:
        """Those by which an example may read the values of another come first."""
        return sorted(self._found, key=lambda each: not each.may_mix)

    def _follow_sizes(self) -> SizeOrigins:
        """What decides a size that shows is traced in turn, and may show more sizes."""
        origins = SizeOrigins(self, Padding(self))
        readers = SizeReaders(self, origins)
        examined = traced = 0
        while examined < len(self.states):
            for node in list(self.states)[examined:]:
                if node not in self._counters and node not in self._longest:
                    readers.examine(node)
            examined = len(self.states)
            for node, reader in reversed(origins.deciding[traced:]):
                self.assign(node, Shared(ReadAs.SIZE, reader, reader))
            traced = len(origins.deciding)
            self.settle()
        return origins

    def _judged(self, node: Node) -> Iterator[GraphFinding]:
        state = self.states[node]
        if isinstance(state, Layout):
            yield from self._of_rows(node, state)
        elif isinstance(state, Unproved):
            if is_source(node):
                yield state.finding
            elif brings_data(node):  # a number, which may be the batch's size
                yield state.finding._replace(kind=Kind.SHARED_INPUT)
        elif node in self._longest:
            yield from self._of_longest(node, state)
        elif node in self.graph.batch_sources or brings_data(node):
            yield from self._of_shared(node, state)

    def _of_rows(self, node: Node, layout: Layout) -> Iterator[GraphFinding]:
        yield from items.mixings(self, node, layout, self.placings.get(node))
        if self._tells_position(node) or self._picks_by_position(node):
            yield findings.position(node)
        if self._is_unchecked(node, layout):
            self.is_confirmed = False
            yield findings.found(
                Kind.UNCHECKED,
                "whether {} keeps to each example's own rows cannot be checked inside a loop, a "
                "branch or a function",
                node,
                remedy="Move it out, or give its input a static shape and use batch_dims.",
            )

    def _of_longest(self, node: Node, state: Shared) -> Iterator[GraphFinding]:
        sources = [
            each
            for each in ancestors_of([node])
            if each.holds_batch_data or may_hold_batch(each, self.batch)
        ]
        if sources and not any(map(self._is_read_by_row, sources)):
            finding = findings.reads_all(node, state.entry)
            yield finding._replace(fact=f"{finding.fact}, and no mask hides that")
        elif sources:
            yield findings.padding(state.entry, node, is_masked=is_a(node, QUANTIFIER))

    def _of_shared(self, node: Node, state: Shared) -> Iterator[GraphFinding]:
        is_owned = self.graph.inputs is not None
        if state.use is ReadAs.UNALIGNED:
            if is_owned:
                yield findings.unknown_shape("{} reads {} of unknown rank", state.entry, node)
            return
        if is_owned:
            yield state.finding
            return
        if has(node, Trait.FED) and is_declared(node):
            return
        may_be_batch = any(may_hold_batch(node, size) for size in self._batch_sizes)
        is_reduced = state.use is ReadAs.STATISTIC and may_be_batch and has(node, Trait.FED)
        has_batch_axis = any(size in self._batch_sizes or symbols(size) for size in node.dims or ())
        is_a_shape = node in self._sizing and node.rank and node.tensor.dtype.is_integer
        sets_a_size = state.use is ReadAs.SIZE or is_a_shape
        if is_reduced or node in self.graph.batch_sources:
            declare = f"If {node} holds no example's data, {findings.DECLARE}"
            yield state.finding._replace(remedy=f"{state.finding.remedy} {declare}")
        elif node in self._fed_sizes:
            yield findings.batch_size(state.entry)
        elif (may_be_batch and has_batch_axis) or (brings_data(node) and sets_a_size):
            yield findings.found(
                Kind.SHARED_INPUT,
                "{} lets every example read all of {}, which may come from the batch",
                state.entry,
                node,
                remedy=f"If it does not, {findings.DECLARE}",
            )

    def _is_unchecked(self, node: Node, layout: Layout) -> bool:
        placing = self.placings.get(node)
        if placing and placing.claims:
            return not is_checkable(self.graph, node, placing)
        may_sum = has(node, Trait.SUMS) and not placing and node.label_of(layout.axis) is None
        if may_sum and not self.graph.is_top_level(node):
            return True
        return self._is_a_guess(node, layout) and not is_in_reach(self.graph, node, layout)

    def _is_a_guess(self, node: Node, layout: Layout) -> bool:
        if own_rows(node, self.batch):
            return True
        is_regrouped = record_of(node).tracing.regroup and node.label_of(layout.axis) is None
        if not (is_regrouped and node.dims):
            return False
        outer, inner = (factor and likely(factor) for factor in (layout.outer, layout.inner))
        return not Layout(layout.axis, outer, inner).follows_from(
            likely(node.dims[layout.axis]), likely(layout.units(self.batch))
        )

    def _is_read_by_row(self, node: Node) -> bool:
        state = self.states.get(node)
        return isinstance(state, Layout) or getattr(state, "use", None) is ReadAs.UNALIGNED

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
            return items.are_read_as_numbers(self, node, self._coordinates[node])
        if not has(node, Trait.KEYED):
            return is_a(node, RANGE) or (node.is_public and is_source(node))
        keys = ancestors_of(node.inputs[1:])
        return not any(
            each.is_key or has(each, Trait.FED) or each.op.op_def.is_stateful for each in keys
        )
