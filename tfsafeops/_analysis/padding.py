"""What tensors hold in their padding: the entries or the steps past each example's own length."""

import enum
import numbers
from typing import Any, Dict, Hashable, List, NamedTuple, Optional

from tfsafeops._analysis.trace import Trace
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size, likely, product
from tfsafeops._graph.solver import solve
from tfsafeops._ops import loops
from tfsafeops._ops.indexing import ONE_HOT
from tfsafeops._ops.loops import plain
from tfsafeops._ops.record import Trait, has, is_a, record_of
from tfsafeops._ops.sources import RANGE, is_zero


class Holds(enum.Enum):
    COUNT = enum.auto()  # each entry is its own position, in the padding too
    ZERO = enum.auto()  # or False
    TRUE = enum.auto()
    NEGATIVE = enum.auto()
    NO_GRADIENT = enum.auto()
    SAME = enum.auto()  # as another tensor


class PaddedPart(NamedTuple):
    """What a tensor holds from `lengths` on. Without `lengths`, it holds that everywhere."""

    holds: Holds
    lengths: Optional[Node] = None
    other: Optional[Node] = None


# A padded part runs along an axis, along the steps of a loop, or along the elements of an array.
Direction = Hashable
_ELEMENTS = "elements"


class Padding:
    """Finds the padded parts of all tensors."""

    def __init__(self, trace: Trace) -> None:
        self._batch, self._states, self._on_path = trace.batch, trace.states, trace.on_path
        self._end_flags = trace.graph.end_flags
        self._unexamined: Optional[ForwardGraph] = trace.graph  # most models never ask
        self._parts: Dict[Node, Dict[Direction, PaddedPart]] = {}

    def _find_all(self, graph: ForwardGraph) -> None:
        self._unexamined = None
        results = [node for node in graph.nodes if loops.variable_of(node)]

        def visit(node: Node) -> List[Node]:
            found = {**self._find(node), **self._parts.get(node, {})}
            if found == self._parts.get(node, {}):
                return []
            self._parts[node] = found
            # A loop's result depends on its body, which is not among its inputs.
            return [*(reader for reader, _ in graph.reads_of(node)), *results]

        solve(graph.nodes, visit, lambda node: node.position)

    def along(self, node: Node, direction: Direction) -> PaddedPart:
        if self._unexamined is not None:
            self._find_all(self._unexamined)
        found = self._parts.get(node, {}).get(direction)
        if found is not None:
            return found
        if is_zero(plain(node, Trait.IDENTITY)):
            return PaddedPart(Holds.ZERO)
        return PaddedPart(Holds.SAME, other=plain(node))

    def has_no_gradient(self, node: Node, part: PaddedPart) -> bool:
        return part.holds is not Holds.SAME or (part.other or node) not in self._on_path

    def reshaped_axis(self, node: Node, axis: int) -> Optional[int]:
        """Return where a reshape puts its operand's `axis`, if that stays in one piece."""
        before, after = map(self._sizes_for_one, (node.inputs[0], node))

        def place(sizes: Any, at: int) -> List[Size]:
            return [product(some) for some in (sizes[at : at + 1], sizes[at + 1 :])]

        return next(
            (at for at in range(len(after)) if place(after, at) == place(before, axis)), None
        )

    def after_loop(self, result: Node) -> Optional[PaddedPart]:
        """Return the part from which on further steps no longer change a loop's `result`."""
        variable = loops.variable_of(result)
        if variable is None:
            return None
        last = self.along(variable.following, variable.frame)
        if last.holds is Holds.SAME and last.other is plain(variable.head):
            return last
        write = loops.write_of(plain(variable.following))
        if write is None or plain(write.array) is not variable.head:
            return None
        if self.along(write.position, variable.frame).holds is not Holds.COUNT:
            return None
        element = self.along(write.element, variable.frame)
        is_new = loops.is_new_array(plain(variable.initial))
        # Each step fills an element of its own, and the array starts with zeros.
        return element if element.holds is Holds.ZERO and is_new else PaddedPart(Holds.COUNT)

    def _sizes_for_one(self, node: Node) -> List[Size]:
        """Return the likely sizes of `node` in a batch of one example."""
        sizes, state = list(node.dims or ()), self._states.get(node)
        if isinstance(state, Layout) and state.axis < len(sizes):
            sizes[state.axis] = product(state.factors(sizes[state.axis], self._batch))
        return list(map(likely, sizes))

    def _find(self, node: Node) -> Dict[Direction, PaddedPart]:
        if is_a(node, RANGE):
            counts = [loops.number_in(each) for each in node.inputs[::2]] == [0, 1]
            return {0: PaddedPart(Holds.COUNT)} if counts else {}
        variable = loops.variable_of(node)
        if variable is not None and node in self._end_flags:
            return {variable.frame: PaddedPart(Holds.TRUE, self._end_flags[node].lengths)}
        if variable is not None and variable.head is node:
            return {variable.frame: PaddedPart(Holds.COUNT)} if loops.is_counter(variable) else {}
        if variable is not None:
            last = self.after_loop(node)
            return {_ELEMENTS: last} if last and last.holds is Holds.ZERO else {}
        if node.signature is None:
            return {}
        found = _past_the_last_entry(node)
        for index in node.signature.inputs:
            for direction, part in self._parts.get(node.inputs[index], {}).items():
                target = self._carried(node, index, direction, part)
                result = None if target is None else self._combined(node, target, part)
                if result is not None:
                    found[target] = result
        return found

    def _carried(self, node: Node, index: int, direction: Direction, part: PaddedPart) -> Direction:
        """Return the direction of the output that continues that of an input, or None."""
        assert node.signature is not None
        labels, output = node.signature.inputs[index], node.signature.output[: node.rank]
        if direction == _ELEMENTS and not has(node, Trait.IDENTITY | Trait.JOIN):
            # It is stacked whole, or by a list of positions that counts.
            sizing = record_of(node).lengths.sizing
            picks = [each for at, each in enumerate(node.inputs) if at not in (index, *sizing)]
            lists = [each for each in picks if each.rank == 1]
            in_order = not picks or any(self.along(each, 0).holds is Holds.COUNT for each in lists)
            return 0 if has(node, Trait.ARRAY) and output[:1] == (None,) and in_order else None
        if not isinstance(direction, int):
            return direction
        if labels is None:
            return self.reshaped_axis(node, direction) if has(node, Trait.KEEPS_ORDER) else None
        axis = node.axis_ahead(index, direction)
        if axis is None or axis >= len(output):
            return None
        if output[axis] in node.signature.across:
            own = all(lengths_in(each) is part.lengths for each in node.inputs[1:])
            if not (own and record_of(node).lengths.from_start(node, index, direction)):
                return None
        return axis

    def _combined(
        self, node: Node, direction: Direction, cause: PaddedPart
    ) -> Optional[PaddedPart]:
        """Return the output's part, given that an input has the part `cause`."""
        assert node.signature is not None
        facts, indices = record_of(node).lengths, list(node.signature.inputs)
        if len(indices) == 1 and has(node, Trait.JOIN | Trait.KEEPS_ORDER | Trait.ARRAY):
            return cause if cause.holds is not Holds.SAME or has(node, Trait.COPIES) else None
        if len(indices) == 1 and facts.keeps_zero and cause.holds is Holds.ZERO:
            return cause
        if is_a(node, ONE_HOT) and cause.holds is Holds.NEGATIVE and is_zero(node.inputs[3]):
            return PaddedPart(Holds.ZERO, cause.lengths)
        parts = [self._of_operand(node, index, direction) for index in indices]
        if facts.masks is not None:
            position, is_true = facts.masks
            limit = parts[1 - position]
            if parts[position].holds is Holds.COUNT and limit.other and limit.lengths is None:
                return PaddedPart(Holds.TRUE if is_true else Holds.ZERO, lengths_in(limit.other))
            return None
        if has(node, Trait.SELECTS) and parts[0].holds in (Holds.TRUE, Holds.ZERO):
            chosen = parts[1 if parts[0].holds is Holds.TRUE else 2]
            if chosen.lengths in (None, parts[0].lengths) and chosen.holds is not Holds.COUNT:
                return chosen._replace(lengths=parts[0].lengths)
        parts = [t if t.lengths in (None, cause.lengths) else PaddedPart(Holds.SAME) for t in parts]
        if cause.lengths is None:
            return None
        if facts.keeps_zero and facts.keeps_zero([t.holds is Holds.ZERO for t in parts]):
            return PaddedPart(Holds.ZERO, cause.lengths)
        pairs = zip((node.inputs[index] for index in indices), parts)
        is_fixed = all(self.has_no_gradient(*pair) for pair in pairs)
        return PaddedPart(Holds.NO_GRADIENT, cause.lengths) if is_fixed else None

    def _of_operand(self, node: Node, index: int, direction: Direction) -> PaddedPart:
        assert node.signature is not None
        operand, labels = node.inputs[index], node.signature.inputs[index]
        if not isinstance(direction, int):
            return self.along(operand, direction)
        label = node.signature.output[direction]
        if labels is not None and label is not None and label in labels[: operand.rank]:
            found = self.along(operand, labels.index(label))
            # It differs from position to position, so it is neither a length nor a kept state.
            return found._replace(other=None) if found.holds is Holds.SAME else found
        return self.along(operand, None) if labels is not None else PaddedPart(Holds.SAME)


def _past_the_last_entry(node: Node) -> Dict[Direction, PaddedPart]:
    """An op that places entries stands for the lengths that they reach."""
    assert node.signature is not None
    background = record_of(node).tracing.background(node)
    if not isinstance(background, numbers.Real) or float(background) > 0:
        return {}
    part = PaddedPart(Holds.ZERO if background == 0 else Holds.NEGATIVE, node)
    return {axis: part for axis in range(node.rank or 0) if node.label_of(axis) is None}


def lengths_in(node: Node) -> Node:
    return plain(node, Trait.KEEPS_ORDER)
