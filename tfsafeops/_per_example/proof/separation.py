"""The proof that no example's loss reads another example, with or without a gradient."""

from typing import Optional

from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.graph.node import (
    Node,
)
from tfsafeops._per_example.graph.size import symbols
from tfsafeops._per_example.ops.control_flow import (
    LOOP_COND,
    SWITCH,
)
from tfsafeops._per_example.ops.record import (
    UNKNOWN,
    Trait,
    has,
    is_a,
)
from tfsafeops._per_example.ops.slices import SLICE, STRIDED_SLICE
from tfsafeops._per_example.ops.sources import IDENTITY
from tfsafeops._per_example.proof import lengths
from tfsafeops._per_example.proof.sources import is_source, may_hold_batch
from tfsafeops._per_example.proof.trace import Shared, State, Trace, Unproved, Use, mixing
from tfsafeops._per_example.proof.view import ForwardGraph
from tfsafeops._tf import contexts


class Separation(Trace):
    """The states of all the loss's ancestors. `mixing` says why they are not separate, if so."""

    def __init__(self, graph: ForwardGraph) -> None:
        super().__init__(graph)
        self.mixing = next(filter(None, map(self._verdict, reversed(graph.nodes))), None)

    def follows(self, node: Node, index: int) -> bool:
        if has(node, Trait.FED):
            return node.signature is not None  # to its default
        return node.signature is None or index not in node.signature.ignored

    def visit(self, node: Node) -> None:
        super().visit(node)
        state = self.states[node]
        if has(node, Trait.READS_SHAPE) and isinstance(state, Shared):
            for size in node.inputs[node.tensor.value_index].dims or ():
                for symbol in symbols(size):
                    origin = self.graph.find(symbol.tensor)
                    if origin is not None and origin.kind == UNKNOWN:
                        self.assign(origin, state)

    def operand_state(self, node: Node, index: int, state: State) -> Optional[State]:
        operand = node.inputs[index]
        if is_a(operand, LOOP_COND) or (node.chooses(index) and node.op.type.endswith("While")):
            return Shared(Use.LOOP_BOUND, node, node)
        if node.chooses(index):
            use = Use.SETTING if lengths.serves_loop(self.graph, node) else Use.BRANCH
            return Shared(use, node, node)
        if is_a(node, SWITCH) and index == 1 and contexts.is_cond(contexts.context_of(node.op)):
            return None  # whatever leaves a branch is chosen again at its merge
        if isinstance(state, Layout) and index == 0 and self._cuts_batch(node):
            return None
        if isinstance(state, Shared):
            return self._behind_shared(node, index, state)
        return super().operand_state(node, index, state)

    def _behind_shared(self, node: Node, index: int, state: Shared) -> Optional[State]:
        use = state.use
        if use < Use.UNALIGNED and lengths.finds_longest(self.graph, node, use):
            return None
        if use is Use.UNALIGNED and node.inputs[index].rank == 0:
            use = Use.VALUE
        elif use is Use.UNALIGNED and not has(node, Trait.ELEMENTWISE | Trait.IDENTITY):
            return Unproved(f"{node} has a result of unknown rank; set_shape may help")
        if node.signature is not None and index not in node.signature.inputs:
            use = min(use, Use.SETTING)
        elif has(node, Trait.REDUCES) and use >= Use.BRANCH:
            use = Use.STATISTIC
        return Shared(use, state.entry, node)

    def _cuts_batch(self, node: Node) -> bool:
        """Say whether `node` takes the batch from a data set that nothing else reads."""
        if not is_a(node, SLICE, STRIDED_SLICE):
            return False
        whole = node.inputs[0]
        while is_a(whole, IDENTITY) and len(self.graph.readers(whole)) == 1:
            whole = whole.inputs[0]
        return (
            not whole.inputs and len(self.graph.readers(whole)) == 1 and not has(whole, Trait.FED)
        )

    def _verdict(self, node: Node) -> Optional[str]:
        state = self.states.get(node)
        if isinstance(state, Unproved) and is_source(node):
            return state.reason
        if not isinstance(state, Shared) or state.use is Use.UNALIGNED:
            return None
        reduced = state.use is Use.STATISTIC and may_hold_batch(node, self.batch)
        if reduced or node in self.graph.batch_sources:
            return (
                f"{mixing(state).reason}; if {node} holds no example's data, say so with "
                "tso.declare_separable"
            )
        return None
