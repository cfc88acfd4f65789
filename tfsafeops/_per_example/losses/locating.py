"""Finding where the examples lie in the tensors that a scalar loss reduces."""

from typing import Dict, Iterator, List, Optional, Union

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.separation import ValueTrace
from tfsafeops._analysis.sources import brings_data, is_declared, is_source, sizing_inputs
from tfsafeops._analysis.trace import Start, State, Unproved
from tfsafeops._analysis.view import ForwardGraph, ancestors_of
from tfsafeops._graph.layout import Layout, unified
from tfsafeops._graph.node import Node, dims
from tfsafeops._graph.size import Size, likely, of_symbol, symbols
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.coordinates import IndexPath
from tfsafeops._ops.placing import places_of
from tfsafeops._ops.record import Trait, behind, has, is_a
from tfsafeops._ops.reshapes import CONCAT, RESHAPE
from tfsafeops._ops.sources import CONSTANT, DECODED
from tfsafeops._ops.sparse import WHERE
from tfsafeops.errors import InvalidArgumentError

NAME_THE_EXAMPLES = "Pass as examples a tensor whose axis runs over the examples."


class ExampleLocator:
    """`layouts` holds all that was located so far, and what that is computed from."""

    def __init__(self, graph: ForwardGraph, examples: Optional[Node], axis: int) -> None:
        self._graph, self._is_named = graph, examples is not None
        self.layouts: Dict[Node, Layout] = {}
        fed = graph.inputs
        if fed is None:
            fed = [node for node in graph.nodes if brings_data(node) and node.dims != ()]
            fed = [node for node in fed if not is_declared(node)]
            fed = fed if self._is_named else _dense_among(graph, fed)
        self.leader, self.axis = examples or _leading_input(fed), axis
        self.batch: Size = dims(self.leader)[axis]
        alike = [node for node in fed if axis == 0 and _may_lead(node, self.batch)]
        self.inputs = {**dict.fromkeys(alike, Layout(0)), self.leader: Layout(axis)}
        self._drawn: Dict[Node, int] = {}
        self._choosers = [node for node in graph.nodes if is_a(node, WHERE) and node.dims]
        self._failures: Dict[Node, Optional[GraphFinding]] = {}

    def add_drawn(self, axes: Dict[Node, int]) -> bool:
        """Give each example its share of these random tensors. Say whether any lacked that."""
        self._drawn = {node: axis for node, axis in axes.items() if node not in self.layouts}
        if self._drawn:
            self._failures.clear()
        return bool(self._drawn)

    def locate(self, node: Node) -> Union[Layout, GraphFinding, None]:
        """Return the layout of `node`, or why it has none. None says that no example reaches it."""
        if node in self.layouts:
            return self.layouts[node]
        if node not in self._failures:
            reasons = []
            chosen = self._of_chosen(node)
            for layout in [chosen] if chosen else _candidates(node, self.batch):
                trace = _Attempt(self._graph, Start({node: layout}, self.batch), self.layouts)
                reasons.append(self._flaw(trace.states))
                if reasons[-1] is None and (chosen or self._is_anchored(trace.states)):
                    found = trace.states.items()
                    self.layouts.update({n: s for n, s in found if isinstance(s, Layout)})
                    return layout
            self._failures[node] = next(filter(None, reasons), None)
        return self._failures[node]

    def check_guess(self) -> None:
        """Raise if the input that was taken for the batch may not be it."""
        is_guess = not self._is_named and self._graph.inputs is None
        for node in self._graph.nodes if is_guess else ():
            doubt = self._doubt_about(node)
            if doubt is not None:
                raise InvalidArgumentError(
                    f"It is unclear which is the batch: {self.leader} seemed to be, but {doubt}. "
                    f"{NAME_THE_EXAMPLES}"
                )

    def _doubt_about(self, node: Node) -> Optional[str]:
        if has(node, Trait.LAYER) and node not in self.layouts:
            rows = behind(node.inputs[0], Trait.KEEPS_ORDER)
            is_fed = brings_data(rows) and not is_declared(rows)
            if rows not in self.inputs and rows not in self.layouts and rows.dims:
                is_other = is_fed or (self.batch == 1 and is_source(rows) and is_a(rows, CONSTANT))
                return f"{node} takes {rows} as one" if is_other else None
        # The rows of such items are no input of the loss, so only TensorFlow's names tell of them.
        is_reduced = has(node, Trait.REDUCES) and not node.rank and "RaggedReduce" in node.op.name
        layout = self.layouts.get(node.inputs[0] if is_reduced else node)
        if (is_reduced or is_a(node, DECODED)) and layout is not None and layout.items is None:
            return f"{node} has the items of a sparse or ragged batch, and not its examples"
        return None

    def chooser(self, size: Size) -> Optional[Node]:
        """Return the op that lists the entries which a mask chose, if `size` counts these."""
        matches = (each for each in self._choosers if likely(dims(each)[0]) == likely(size))
        return next(matches, None)

    def _of_chosen(self, node: Node) -> Optional[Layout]:
        where = self.chooser(node.dims[0]) if node.dims else None
        flags = where and self.locate(where.inputs[0])
        if where is None or not isinstance(flags, Layout) or flags.items:
            return None
        within = places_of(where.inputs[0], flags, self.batch)
        return IndexPath(where, where, flags.axis).lift(within, self.batch)[0]

    def _expected(self, node: Node) -> Optional[Layout]:
        return self.layouts.get(node) or self.inputs.get(node)

    def _is_anchored(self, states: Dict[Node, State]) -> bool:
        rows = {node: state for node, state in states.items() if isinstance(state, Layout)}
        is_drawn = any(state.axis == self._drawn.get(node) for node, state in rows.items())
        if is_drawn and not any(map(is_source, rows)):  # or else it may be noise on a weight
            return True
        return any(_agree(state, self._expected(node)) for node, state in rows.items())

    def _flaw(self, states: Dict[Node, State]) -> Optional[GraphFinding]:
        for node, state in states.items():
            expected = self._expected(node)
            is_guess = self._is_named and node is not self.leader and node not in self.layouts
            is_guess |= isinstance(state, Layout) and bool(state.items) and node in self.inputs
            if expected is None or is_guess or _agree(state, expected):
                continue
            if isinstance(state, Layout):
                template = "the loss does not keep {} apart along axis {}"
                return findings.mixing(template, node, expected.axis, remedy="")
            if isinstance(state, Unproved) or not self._is_anchored(states):
                return state.finding
        return None


class _Attempt(ValueTrace):
    """A trace that stops where an earlier one has found the same layout."""

    def __init__(self, graph: ForwardGraph, start: Start, known: Dict[Node, Layout]) -> None:
        self._known = known
        super().__init__(graph, start)

    def visit(self, node: Node) -> None:
        if not _agree(self.states[node], self._known.get(node)):
            super().visit(node)


def _agree(state: State, expected: Optional[Layout]) -> bool:
    return isinstance(state, Layout) and expected is not None and bool(unified(state, expected))


def _may_lead(node: Node, batch: Size) -> bool:
    return not node.dims or node.dims[0] == batch or bool(symbols(node.dims[0]))


def _dense_among(graph: ForwardGraph, fed: List[Node]) -> List[Node]:
    """Leave out the coordinates, the values and the shapes of sparse and ragged inputs."""
    states: Dict[Node, State] = {}
    pooled = [node for node in reversed(graph.nodes) if has(node, Trait.SCATTERS) and node.dims]
    for node in pooled:
        if node not in states:
            states.update(ValueTrace(graph, Start({node: Layout(0)}, dims(node)[0])).states)
    shapes = {node for node in ancestors_of(pooled) if node.value is not None}
    shapes = shapes.union(*map(sizing_inputs, pooled)) - set(states)
    dense = [n for n in fed if n not in shapes and not getattr(states.get(n), "items", None)]
    return dense or [_in_its_shape(graph, node) for node in pooled[:1]]


def _in_its_shape(graph: ForwardGraph, pooled: Node) -> Node:
    """A lookup reshapes its rows to those of the sparse input, whose number may be static."""
    same = graph.descendants([pooled], lambda node, _: has(node, Trait.SELECTS | Trait.IDENTITY))
    readers = (each for node in graph.nodes if node in same for each in graph.readers(node))
    return next((each for each in readers if is_a(each, RESHAPE) and (each.rank or 0) > 1), pooled)


def _leading_input(fed: List[Node]) -> Node:
    ranked = sorted((node for node in fed if node.dims), key=lambda node: -len(dims(node)))
    unknown = [node for node in ranked if symbols(dims(node)[0])]
    if not ranked:
        raise InvalidArgumentError(
            f"The loss reads no fed or iterated input of a known rank. {NAME_THE_EXAMPLES}"
        )
    other = next((node for node in ranked if dims(node)[0] != dims(ranked[0])[0]), None)
    if other and not unknown:
        raise InvalidArgumentError(
            f"The inputs {ranked[0]} and {other} differ in size along axis 0, so it is unclear "
            f"which is the batch. {NAME_THE_EXAMPLES}"
        )
    return (unknown or ranked)[0]


def _stacked(node: Node, axis: int) -> List[Layout]:
    """Return the layout of whole batches that were joined along `axis`, as a GAN's are."""
    places = reachable([(node, axis)], lambda place: place[0].axes_behind(place[1]))
    joins = [each for each, at in places if is_a(each, CONCAT) and each.label_of(at) is None]
    return [Layout(axis, len(each.inputs) - 1, 1) for each in joins[:1]]


def _candidates(node: Node, batch: Size) -> Iterator[Layout]:
    """Yield the likeliest first, since a wrong one leaves wrong guesses about sizes behind."""
    wanted = symbols(likely(batch)).keys()

    def unlikeness(axis: int) -> tuple:
        size = likely(dims(node)[axis])
        return size != likely(batch), not wanted & symbols(size).keys()

    for axis in sorted(range(node.rank or 0), key=unlikeness):
        size = dims(node)[axis]
        layouts = [Layout(axis, 1, None), Layout(axis, None, 1)]
        is_plain = likely(size) in [batch, *map(of_symbol, symbols(likely(size)))]
        for layout in _stacked(node, axis) + [Layout(axis)] * is_plain + layouts:
            if layout.may_fit(size, batch):
                yield layout
