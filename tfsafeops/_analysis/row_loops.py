"""Recognising a loop whose step `i` reads only row `i`, whatever ops it then applies."""

import collections
from typing import Any, Dict, List, Mapping, Optional, Set

from tfsafeops._analysis import effects, findings
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import broadcast_parts, is_top_level, likely, product, symbols
from tfsafeops._graph.solver import reachable
from tfsafeops._ops import flags, loops, rows
from tfsafeops._ops.control_flow import ENTER, JOIN, SWITCH
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.effects import runs_python
from tfsafeops._ops.loops import LoopVariable, plain
from tfsafeops._ops.record import Trait, has, is_a
from tfsafeops._ops.reductions import MAX
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._tf import contexts

_ROW_BY_ROW = "Let step i read and write row i alone, as tf.map_fn does."


class _Flaw(Exception):
    """Why a loop is not proved to keep the rows apart."""

    def __init__(self, template: str, *parts: Any, remedy: str = _ROW_BY_ROW) -> None:
        self.template, self.parts, self.remedy = template, parts, remedy


def add_row_loops(graph: ForwardGraph) -> None:
    """Give each array that a loop fills, once stacked, its `by_rows`."""
    for stack in list(graph.nodes):
        array = rows.stacked_array(stack)
        variable = None if array is None else loops.variable_of(array)
        if array is None or variable is None or variable.head is array:
            continue
        try:
            stack.by_rows = _LoopParts(graph, array, variable).closed(stack)
            graph.add(stack.by_rows)
        except _Flaw as flaw:
            template = "{} is a loop over the examples, but " + flaw.template
            stack.by_rows = findings.mixing(template, array, *flaw.parts, remedy=flaw.remedy)


def has_steps_of_its_own(node: RowLoop, states: Mapping[Node, Any]) -> bool:
    """Say whether a step's whole gradient belongs to the example that has its row in `node`."""
    for other, state in states.items():
        variable = loops.variable_of(other)
        if variable is not None and variable.frame == node.frame:
            return False
        if isinstance(other, RowLoop) and other.frame == node.frame and state != states[node]:
            return False
    return True


class _LoopParts:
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
        if not rows.gives_one_row(stack, write.element):
            raise _Flaw("a step may give any number of rows")
        reachable([write.element], lambda node: self._inputs_inside(node, array))
        self._check_steps(array)
        self._check_effects()
        closed = RowLoop(stack, self._result, list(self._rows), [*self._whole, *self._sizes])
        closed.frame, closed.entries = variable.frame, dict(self._whole)
        closed.tells_position = self._tells_position
        return closed

    def _writes_own_row(self, write: loops.Write, array: Node) -> bool:
        head, position = self._variable.head, plain(write.position)
        # An array that starts empty has as many elements as there were steps.
        is_at_end = rows.measured_array(position) is head and loops.is_new_array(array)
        appends = is_at_end and self._number(rows.size_of_array(array)) == 0
        return plain(write.array) is head and (appends or self._counts(position))

    def _inputs_inside(self, node: Node, array: Node) -> List[Node]:
        if self._is_entry(node):
            if plain(node).op is array.op:
                raise _Flaw("a step reads what other steps wrote")
            self._whole[node.inputs[0]].append(node)
            return []
        if self._is_own(node):
            if not self._counts(node):
                raise _Flaw("it carries {} from one example to the next", plain(node.inputs[1]))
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
            raise _Flaw("each step takes more data from {}", node)
        is_vouched = node.override in (None, *FUSED_OPS) or declaration_of(node.op, node.override)
        if not is_vouched:
            template = "{} has a custom gradient, which may read other examples"
            raise _Flaw(template, node, remedy=f"If it does not, {findings.DECLARE}")
        is_step_test = is_a(node, SWITCH) and self._is_own(node.inputs[0])
        return node.inputs[:1] if is_step_test else node.inputs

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
        is_argument = is_a(node, JOIN) and not node.op.inputs
        return is_argument and len(node.inputs) == 1 and node.inputs[0].body is not node.body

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
        node = rows.same_number(node)
        variable = loops.variable_of(node)
        if variable is not None:
            return self._is_own(node) and loops.is_counter(variable)
        read = self._row_read(node)
        return read is not None and rows.counts_from_zero(read.source)

    def _row_read(self, node: Node) -> Optional[rows.RowRead]:
        """Say of which tensor outside the loop `node` is the step's own row, if it is one."""
        read = rows.read_of(node, self._counts)
        source = None if read is None else self._outside(read.source)
        if read is not None and source is not None and read.is_array:
            source = rows.unstacked(source)
        return None if read is None or source is None else read._replace(source=source)

    def _check_steps(self, array: Node) -> None:
        """Each row has to get its step, whatever the others hold."""
        limits: Set[object] = set()
        for test in flags.tests_of(self._result):
            below = flags.reaching(test, is_reached=False)
            if below is None or not self._counts(below[0]):
                raise _Flaw("{} may end it before each has had its step", test)
            limits.add(self._number(below[1]))
        limits |= {self._number(rows.size_of_array(array))} - {0}
        if len(limits) > 1 or not self._is_the_batch(limits.pop()):
            raise _Flaw(
                "its steps may be fewer or more than the rows", remedy="Count to tf.shape(x)[0]."
            )

    def _number(self, node: Node) -> object:
        number = rows.number_of(node)
        return rows.same_number(node) if number is None else number

    def _is_the_batch(self, steps: Any) -> bool:
        """A number that some values decide would let them choose which examples count."""
        if isinstance(steps, Node):
            sizes = plain(steps.inputs[0]).value if is_a(steps, MAX) else None
            is_longest = sizes is not None and all(e and self._is_the_batch(e) for e in sizes.flat)
            return is_longest or has(steps, Trait.FED)
        lengths = [each.dims[0] for each in self._rows if each.dims]
        ratios = [
            likely(product([size], over=[steps]))
            for size in lengths
            if steps != 0 and isinstance(size, int) == isinstance(steps, int)
        ]
        if any(getattr(ratio, "coefficient", ratio) != 1 for ratio in ratios):
            return False
        origins = (self._graph.find(symbol.tensor, symbol.body) for symbol in symbols(steps))
        return steps in lengths or all(each and has(each, Trait.FED) for each in origins)

    def _check_effects(self) -> None:
        graph, loop = self._variable.head.tensor.graph, self._context
        ops = graph.get_operations() if loop is None else contexts.ops_within(graph, loop)
        for op in (write.op for each in ops for write in effects.writes_of(each)):
            if not runs_python(op):
                template = "'{}' ({}) changes a state that later steps may read"
                raise _Flaw(template, op.name, op.type, remedy="Move it out of the loop.")
