"""The proof that one backward pass gives each example's gradient of some tensors."""

from typing import Dict, List, Optional, Sequence, Set

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding, no_rule
from tfsafeops._analysis.picking import is_checkable, own_rows, placing_of
from tfsafeops._analysis.row_loops import has_steps_of_its_own
from tfsafeops._analysis.trace import (
    ReadAs,
    Shared,
    Start,
    State,
    Trace,
    Unproved,
    reduction_behind,
)
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._ops.control_flow import CAPTURE, ENTER, JOIN, SWITCH
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import Trait, has, is_a, record_of
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._ops.sources import same_form
from tfsafeops._ops.vouched import DECLARED, FUSED, finds_rows_by_index
from tfsafeops._tf import contexts, op_gradients

_STOPS_GRADIENTS: Dict[str, bool] = {}  # by op type, since TensorFlow is slow to tell


def _stops_gradients(node: Node) -> bool:
    if node.override is not None or node.kind != node.op.type:
        return op_gradients.stops_gradients(node.op)
    if node.kind not in _STOPS_GRADIENTS:
        _STOPS_GRADIENTS[node.kind] = op_gradients.stops_gradients(node.op)
    return _STOPS_GRADIENTS[node.kind]


def is_differentiable(node: Node, index: int) -> bool:
    if node.chooses(index) or (node.signature is not None and index in node.signature.ignored):
        return False
    if node.has_gradient is None:
        is_passed = is_a(node, JOIN, CAPTURE) or not _stops_gradients(node)
        node.has_gradient = is_passed and op_gradients.can_carry(node.tensor)
    return node.has_gradient


class GradientPaths(Trace):
    """The states of the tensors between `targets` and the loss.

    Where a tensor with a layout is computed from a shared one, the two sides meet.
    """

    def __init__(
        self,
        graph: ForwardGraph,
        targets: Sequence[Node],
        start: Optional[Start] = None,
        go_on: bool = False,
    ) -> None:
        self.on_path = graph.descendants(targets, is_differentiable)
        self.in_functions: List[Node] = []  # those that one pass has to reach there
        self.best_outside: List[Node] = []  # those of them that it serves better in the caller
        super().__init__(graph, start, go_on)
        for node in [each for each in self.states if isinstance(each, RowLoop)]:
            if self.shared_operands(node):
                self.in_functions += [entry for each in node.entries.values() for entry in each]
                if not has_steps_of_its_own(node, self.states):
                    finding = no_rule("the steps of {} serve more than their rows", node)
                    self.assign(node, Unproved(finding))
        self.settle()

    def follows(self, node: Node, index: int) -> bool:
        on_path = node in self.on_path and node.inputs[index] in self.on_path
        return on_path and is_differentiable(node, index)

    def operand_state(self, node: Node, index: int, state: State) -> Optional[State]:
        if isinstance(state, Layout) and finds_rows_by_index(node):
            template = (
                "{} finds its rows by index, so a declaration does not say where the examples lie "
                "in its inputs"
            )
            return Unproved(no_rule(template, node))
        found = super().operand_state(node, index, state)
        placing = isinstance(state, Layout) and placing_of(node, state, self.batch)
        if placing and placing.needs_coordinates and not is_checkable(self.graph, node, placing):
            self._note_inside(node, is_best_outside=True)
            template = "{} finds its rows by index inside a loop, a branch or a function"
            return Unproved(no_rule(template, node, remedy="Move it out of there."))
        if isinstance(found, Layout) and is_distinct(found):
            found = Shared(ReadAs.VALUE, node, node)
        if isinstance(found, Shared):
            obstacle = self._obstacle(node, index, state, found)
            return found if obstacle is None else Unproved(obstacle)
        if node.caller is not None and isinstance(state, Layout) and self.is_assumed(node, state):
            self._note_inside(node, is_best_outside=True)
            if not _can_reach(node):
                template = "the shapes at {} cannot be checked inside its function"
                return Unproved(findings.unknown_shape(template, node))
        return found

    def is_assumed(self, node: Node, layout: Layout) -> bool:
        """Say whether the layout behind `node` rests on something that only a run can confirm."""
        if self.assumes_rank(node) or own_rows(node, self.batch):
            return True
        signature, placing = node.signature, placing_of(node, layout, self.batch)
        if placing and placing.claims:
            return True
        if not (record_of(node).tracing.regroup or placing) or signature is None:
            return False
        fits = node.dims is not None and layout.follows_from(node.dims[layout.axis], self.batch)
        return (placing is not None or node.label_of(layout.axis) is None) and not fits

    def assumes_rank(self, node: Node) -> bool:
        if node.dims is None or node.tensor.shape.ndims is not None:
            return False
        return node.assumed_rank or any(
            operand.tensor.shape.ndims is None and operand not in self.on_path
            for operand in node.inputs
        )

    def shared_operands(self, node: Node) -> List[int]:
        return [
            index
            for index, operand in enumerate(node.inputs)
            if isinstance(self.states.get(operand), Shared) and self.follows(node, index)
        ]

    def leading_to(self, targets: Sequence[Node]) -> Dict[Node, State]:
        """Return the states between `targets` and the loss, in the order of the graph."""
        between: Set[Node] = self.graph.descendants(targets, self.follows)
        return {n: self.states[n] for n in self.graph.nodes if n in between and n in self.states}

    def _note_inside(self, node: Node, is_best_outside: bool) -> None:
        if node.caller is not None:
            self.in_functions.append(node)
            self.best_outside += [node] * is_best_outside

    def _obstacle(
        self, node: Node, index: int, state: State, found: Shared
    ) -> Optional[GraphFinding]:
        """Say why the examples' gradients cannot be kept apart at a shared input of `node`."""
        operand = node.inputs[index]
        if node.caller is not None:
            # The gradients of a weight's norm or penalty would leave the function fully formed.
            is_formed = has(node, Trait.REDUCES) and not isinstance(state, Layout)
            self._note_inside(node, is_formed or not _can_reach(node))
            if not (_can_reach(node) and _can_reach(operand)):
                return no_rule("{} uses weights inside a function that one pass cannot open", node)
        if operand.tensor.dtype.is_complex:
            return no_rule("{} takes complex weights", node)
        if operand.dims is None or found.use is ReadAs.UNALIGNED:
            return findings.unknown_shape("{} takes an input of unknown rank", node)
        if operand.holds_batch_data:
            return findings.reads_all(reduction_behind(operand) or node, found.entry)
        if not isinstance(state, Layout):
            return _among_weights(node, index)
        rule = record_of(node).rule(index)
        is_value = node.signature is not None and index in node.signature.inputs
        is_plain = node.dims is not None and not node.tensor.dtype.is_complex
        if rule and is_value and (is_plain or is_a(node, FUSED)) and rule.applies(node, index):
            return None
        return no_rule("no rule splits the gradient of input {} of {} by example", index, node)


def _among_weights(node: Node, index: int) -> Optional[GraphFinding]:
    """Say why the examples' gradients of the shared `node` cannot be pulled back to an input."""
    facts = record_of(node).one_pass
    blocked = facts.blocks(node, index)
    if blocked:
        return no_rule("{}", blocked)._replace(nodes=(node,))
    if facts.pull is same_form or is_a(node, ENTER, SWITCH):
        return None
    in_loop = contexts.innermost_loop(contexts.context_of(node.op)) is not None
    if node.override is not None:
        if not is_a(node, DECLARED) or in_loop:
            return no_rule("{} has a custom gradient", node)
        if node.has_siblings:
            return no_rule("{} has a custom gradient of several results", node)
    elif not op_gradients.has_gradient(node.op):
        return no_rule("{} is a function or has no registered gradient", node)
    elif in_loop and node.op.op_def.is_stateful and not has(node, Trait.READS_VARIABLE):
        return no_rule("{} has state, and is inside a loop", node)
    return None


def _can_reach(node: Node) -> bool:
    return all(body.functions.can_open for body in node.bodies)
