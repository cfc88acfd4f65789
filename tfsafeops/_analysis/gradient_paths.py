"""The proof that one backward pass gives each example's gradient of some tensors."""

from typing import Callable, Dict, List, Optional, Sequence, Set

from tfsafeops._analysis.picking import is_checkable, own_rows, placing_of
from tfsafeops._analysis.row_loops import has_steps_of_its_own
from tfsafeops._analysis.trace import Shared, State, Trace, Unproved, Use, mixing
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._ops.control_flow import JOIN
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import Trait, has, is_a, record_of
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._ops.vouched import finds_rows_by_index
from tfsafeops._tf import op_gradients

# Say why a gradient cannot be split by example on its way to an op's input, or give None.
Obstacle = Callable[[Node, int, bool], Optional[str]]


def is_differentiable(node: Node, index: int) -> bool:
    if not op_gradients.can_carry(node.tensor):
        return False
    if node.chooses(index):
        return False
    if node.signature is not None and index in node.signature.ignored:
        return False
    return is_a(node, JOIN) or not node.op.inputs or not op_gradients.stops_gradients(node.op)


class GradientPaths(Trace):
    """The states of the tensors between `targets` and the loss.

    Where a tensor with a layout is computed from a shared one, the two sides meet.
    """

    def __init__(self, graph: ForwardGraph, targets: Sequence[Node], obstacle: Obstacle) -> None:
        self.on_path = graph.descendants(targets, is_differentiable)
        self._obstacle = obstacle
        self.in_functions: List[Node] = []  # those that one pass has to reach there
        super().__init__(graph)
        for node in [each for each in self.states if isinstance(each, RowLoop)]:
            if self.shared_operands(node):
                self.in_functions += [entry for each in node.entries.values() for entry in each]
                if not has_steps_of_its_own(node, self.states):
                    self.assign(node, Unproved(f"the steps of {node} serve more than their rows"))
        self.settle()

    def follows(self, node: Node, index: int) -> bool:
        on_path = node in self.on_path and node.inputs[index] in self.on_path
        return on_path and is_differentiable(node, index)

    def operand_state(self, node: Node, index: int, state: State) -> Optional[State]:
        if isinstance(state, Layout) and finds_rows_by_index(node):
            return Unproved(
                f"{node} finds its rows by index, so a declaration does not say where the "
                "examples lie in its inputs"
            )
        found = super().operand_state(node, index, state)
        placing = isinstance(state, Layout) and placing_of(node, state, self.batch)
        if placing and placing.needs_coordinates and not is_checkable(self.graph, node, placing):
            self.in_functions += [node] * (node.caller is not None)
            return Unproved(f"{node} finds its rows by index inside a loop, a branch or a function")
        if isinstance(found, Layout) and is_distinct(found):
            found = Shared(Use.VALUE, node, node)
        if isinstance(found, Shared):
            return self._vetted(node, index, state, found)
        if node.caller is not None and isinstance(state, Layout) and self.is_assumed(node, state):
            self.in_functions.append(node)
            if not _can_reach(node):
                return Unproved(f"the shapes at {node} cannot be checked inside its function")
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

    def _vetted(self, node: Node, index: int, state: State, found: Shared) -> State:
        operand = node.inputs[index]
        if node.caller is not None:
            self.in_functions.append(node)
            if not (_can_reach(node) and _can_reach(operand)):
                return Unproved(f"{node} uses weights inside a function that one pass cannot open")
        if operand.tensor.dtype.base_dtype.is_complex:
            return Unproved(f"{node} takes complex weights")
        if operand.dims is None or found.use is Use.UNALIGNED:
            return Unproved(f"{node} takes an input of unknown rank; set_shape may help")
        if operand.holds_batch_data:
            return mixing(found._replace(reader=reduction_behind(operand) or node))
        obstacle = self._obstacle(node, index, isinstance(state, Layout))
        return found if obstacle is None else Unproved(obstacle)


def _can_reach(node: Node) -> bool:
    return all(body.functions.can_open for body in node.bodies)


def reduction_behind(node: Node) -> Optional[Node]:
    """Return the op that made a statistic of the batch, which a message should name."""
    while has(node, Trait.ELEMENTWISE | Trait.KEEPS_ORDER):
        node = next(operand for operand in node.inputs if operand.holds_batch_data)
    return node if has(node, Trait.REDUCES) else None
