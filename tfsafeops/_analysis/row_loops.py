"""Recognising a loop whose step `i` reads only row `i`, whatever ops it then applies."""

import collections
from typing import Any, Dict, List, Mapping, Optional, Set

from tfsafeops._analysis import row_reads
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import (
    Size,
    Symbol,
    broadcast_parts,
    is_top_level,
    likely,
    product,
    symbols,
)
from tfsafeops._ops import loops
from tfsafeops._ops.control_flow import ENTER, JOIN, SWITCH
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.elementwise import AND
from tfsafeops._ops.loops import LoopVariable, plain
from tfsafeops._ops.record import Trait, has, is_a
from tfsafeops._ops.reductions import MAX
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._tf import contexts, effects


class _Flaw(Exception):
    """Why a loop is not proved to keep the rows apart."""


def add_row_loops(graph: ForwardGraph) -> None:
    """Give each array that a loop fills, once stacked, its `by_rows`."""
    for stack in list(graph.nodes):
        array = row_reads.stacked_array(stack)
        variable = None if array is None else loops.variable_of(array)
        if array is None or variable is None or variable.head is array:
            continue
        try:
            stack.by_rows = _Loop(graph, array, variable).closed(stack)
            graph.add(stack.by_rows)
        except _Flaw as flaw:
            stack.by_rows = f"{array} is a loop over the examples, but {flaw}"


def has_steps_of_its_own(node: RowLoop, states: Mapping[Node, Any]) -> bool:
    """Say whether a step's whole gradient belongs to the example that has its row in `node`."""
    for other, state in states.items():
        variable = loops.variable_of(other)
        if variable is not None and variable.frame == node.frame:
            return False
        if isinstance(other, RowLoop) and other.frame == node.frame and state != states[node]:
            return False
    return True


class _Loop:
    def __init__(self, graph: ForwardGraph, result: Node, variable: LoopVariable) -> None:
        self._graph, self._result, self._variable = graph, result, variable
        self._context = contexts.innermost_loop(contexts.context_of(variable.head.op))
        self._rows: Dict[Node, None] = {}
        self._whole: Dict[Node, List[Node]] = collections.defaultdict(list)
        self._sizes: List[Node] = []
        self._tells_position = False

    def closed(self, stack: Node) -> RowLoop:
        variable, write = self._variable, loops.write_of(plain(self._variable.following))
        array = plain(variable.initial)
        if write is None or not self._writes_own_row(write, array):
            raise _Flaw("step i does not just write row i")
        if not loops.is_new_array(array):
            raise _Flaw("the array that it fills is not a new one")
        if not row_reads.gives_one_row(stack, write.element):
            raise _Flaw("a step may give any number of rows")
        self._follow(write.element, array)
        self._check_steps(array)
        self._check_effects()
        closed = RowLoop(stack, self._result, list(self._rows), [*self._whole, *self._sizes])
        closed.frame, closed.entries = variable.frame, dict(self._whole)
        closed.tells_position = self._tells_position
        return closed

    def _writes_own_row(self, write: loops.Write, array: Node) -> bool:
        head, position = self._variable.head, plain(write.position)
        # An array that starts empty has as many elements as there were steps.
        appends = (
            position.kind in ("TensorListLength", "TensorArraySizeV3")
            and plain(position.inputs[-1]) is head
            and loops.is_new_array(array)
            and self._number(row_reads.size_of_array(array)) == 0
        )
        return plain(write.array) is head and (appends or self._counts(position))

    def _follow(self, element: Node, array: Node) -> None:
        """Find all that a step's `element` is computed from."""
        pending, seen = [element], set()
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                pending += self._inputs_inside(node, array)

    def _inputs_inside(self, node: Node, array: Node) -> List[Node]:
        if self._is_entry(node):
            if plain(node).op is array.op:
                raise _Flaw("a step reads what other steps wrote")
            self._whole[node.inputs[0]].append(node)
            return []
        if self._is_own(node):
            if not self._counts(node):
                raise _Flaw(f"it carries {plain(node.inputs[1])} from one example to the next")
            self._tells_position = True
            return []
        if node.is_known and all(map(is_top_level, node.value.flat)):
            self._sizes += [node] * any(map(symbols, node.value.flat))
            return []
        start = self._start_of_state(node.inputs[0]) if has(node, Trait.READS_SHAPE) else None
        if start is not None and len(node.inputs) == 1:
            self._whole.setdefault(start, [])
            return []
        read = self._row_read(node)
        if read is not None:
            self._rows[read.source] = None
            return read.others
        if has(node, Trait.FED):
            raise _Flaw(f"each step takes more data from {node}")
        is_vouched = node.override in (None, *FUSED_OPS) or declaration_of(node.op, node.override)
        if not is_vouched:
            raise _Flaw(
                f"{node} has a custom gradient, which may read other examples; if it does not, "
                "say so with tso.declare_separable"
            )
        return (
            node.inputs[:1] if is_a(node, SWITCH) and self._is_own(node.inputs[0]) else node.inputs
        )

    def _start_of_state(self, node: Node) -> Optional[Node]:
        """Return the first value of the state that `node` is, if no step changes its shape."""
        head = plain(node)
        variable = loops.variable_of(head)
        if variable is None or not self._is_own(head):
            return None
        shapes = [each.dims or () for each in (variable.initial, head, variable.following)]
        if not shapes[0] or len(set(map(len, shapes))) > 1:
            return None
        for first, now, then in zip(*shapes):
            if not broadcast_parts(then) <= broadcast_parts(first) | {now}:
                return None
        return variable.initial.inputs[0] if is_a(variable.initial, ENTER) else variable.initial

    def _is_entry(self, node: Node) -> bool:
        """Say whether `node` brings a tensor into the body, which is the same in every step."""
        if node.body is not self._variable.head.body:
            return False
        if self._context is not None:
            return is_a(node, ENTER) and contexts.context_of(node.op) is self._context
        return (
            is_a(node, JOIN)
            and len(node.inputs) == 1
            and node.inputs[0].body is not node.body
            and not node.op.inputs
        )

    def _is_own(self, node: Node) -> bool:
        variable = loops.variable_of(node)
        return bool(variable and variable.head is node and variable.frame == self._variable.frame)

    def _outside(self, node: Node) -> Optional[Node]:
        while not self._is_entry(node):
            if not loops.hands_on(node):
                return None
            node = node.inputs[0]
        return node.inputs[0]

    def _counts(self, node: Node) -> bool:
        """Say whether `node` holds the number of the step."""
        node = row_reads.same_number(node)
        variable = loops.variable_of(node)
        if variable is not None:
            return self._is_own(node) and loops.is_counter(variable)
        read = self._row_read(node)
        return read is not None and row_reads.counts_from_zero(read.source)

    def _row_read(self, node: Node) -> Optional[row_reads.Read]:
        """Say of which tensor outside the loop `node` is the step's own row, if it is one."""
        read = row_reads.read_of(node, self._counts)
        source = None if read is None else self._outside(read.source)
        if read is not None and source is not None and read.is_array:
            source = row_reads.unstacked(source)
        return None if read is None or source is None else read._replace(source=source)

    def _check_steps(self, array: Node) -> None:
        """Each row has to get its step, whatever the others hold."""
        limits: Set[object] = set()
        pending = [loops.condition_of(self._result)]
        while pending:
            test = plain(pending.pop(), Trait.KEEPS_ORDER)
            if is_a(test, AND):
                pending += test.inputs
            elif test.kind == "Less" and self._counts(test.inputs[0]):
                limits.add(self._number(test.inputs[1]))
            else:
                raise _Flaw(f"{test} may end it before each has had its step")
        limits |= {self._number(row_reads.size_of_array(array))} - {0}
        if len(limits) > 1 or not self._is_the_batch(limits.pop()):
            raise _Flaw("its steps may be fewer or more than the rows; count to tf.shape(x)[0]")

    def _number(self, node: Node) -> object:
        number = row_reads.number_of(node)
        return row_reads.same_number(node) if number is None else number

    def _is_the_batch(self, steps: object) -> bool:
        """A number that some values decide would let them choose which examples count."""
        if isinstance(steps, Node):
            sizes = plain(steps.inputs[0]).value if is_a(steps, MAX) else None
            is_longest = sizes is not None and all(e and self._is_the_batch(e) for e in sizes.flat)
            return is_longest or has(steps, Trait.FED)
        count: Size = steps  # type: ignore
        lengths = [rows.dims[0] for rows in self._rows if rows.dims]
        ratios = [
            likely(product([size], over=[count]))
            for size in lengths
            if count != 0 and isinstance(size, int) == isinstance(count, int)
        ]
        if any(getattr(ratio, "coefficient", ratio) != 1 for ratio in ratios):
            return False
        return count in lengths or all(map(self._is_fed, symbols(count)))

    def _is_fed(self, symbol: Symbol) -> bool:
        origin = self._graph.find(symbol.tensor, symbol.body)
        return origin is not None and has(origin, Trait.FED)

    def _check_effects(self) -> None:
        head = self._variable.head
        if self._context is None:
            ops = head.tensor.graph.get_operations()
        else:
            ops = contexts.ops_within(head.tensor.graph, self._context)
        writer = effects.first_writer(ops)
        if writer is not None:
            raise _Flaw(
                f"'{writer.name}' ({writer.type}) changes a state that later steps may read"
            )
