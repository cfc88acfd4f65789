"""The proof that no example's loss reads another example, with or without a gradient."""

from typing import Optional

from tfsafeops._tf import tf
from tfsafeops.per_example._proof import arithmetic, movement
from tfsafeops.per_example._proof.graph import JOIN, ForwardGraph, Node
from tfsafeops.per_example._proof.signature import kinds
from tfsafeops.per_example._proof.size import symbols
from tfsafeops.per_example._proof.sources import is_fed, is_source
from tfsafeops.per_example._proof.trace import Shared, State, Trace, Unproved, Use, mixing

_SIZED_BY_VALUES = frozenset({"Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff"})
_COMPARISONS = kinds("Equal Greater GreaterEqual Less LessEqual NotEqual")
_PASSING = movement.IDENTITIES | movement.JOINS


class Separation(Trace):
    """The states of all the loss's ancestors.

    One exception is made, for sequences: the longest length may decide how many steps are run.
    """

    def __init__(self, graph: ForwardGraph) -> None:
        super().__init__(graph)
        self.mixing = next(filter(None, map(self._verdict, reversed(graph.nodes))), None)

    def follows(self, node: Node, index: int) -> bool:
        if is_fed(node):
            return node.kind == "PlaceholderWithDefault"
        return node.signature is None or index not in node.signature.ignored

    def visit(self, node: Node) -> None:
        super().visit(node)
        state = self.states[node]
        if node.kind in movement.SHAPE_READERS and isinstance(state, Shared):
            for size in node.inputs[node.tensor.value_index].dims or ():
                for symbol in symbols(size):
                    origin = self.graph.find(symbol.tensor)
                    if origin is not None and origin.kind in _SIZED_BY_VALUES:
                        self.assign(origin, state)

    def operand_state(self, node: Node, index: int, state: State) -> Optional[State]:
        operand = node.inputs[index]
        if isinstance(state, Shared):
            if state.use < Use.UNALIGNED and _finds_longest(node, state.use):
                return None
            if state.use is Use.UNALIGNED:
                if operand.rank == 0:
                    return Shared(Use.VALUE, state.entry, node)
                if node.kind not in arithmetic.ELEMENTWISE | movement.IDENTITIES:
                    return Unproved(f"{node} has a result of unknown rank; set_shape may help")
        found = super().operand_state(node, index, state)
        if isinstance(found, Unproved) and found is not state:
            return found
        if _is_loop_predicate(node, index):
            return Shared(Use.LOOP_BOUND, node, node)
        if not isinstance(found, Unproved) and _is_setting(node, index):
            inherited = state.use if isinstance(state, Shared) else Use.SETTING
            return Shared(min(inherited, Use.SETTING), node, node)
        return found

    def _verdict(self, node: Node) -> Optional[str]:
        state = self.states.get(node)
        if isinstance(state, Unproved) and is_source(node):
            return state.reason
        is_batch = node in self.graph.batch_sources
        if is_batch and isinstance(state, Shared) and state.use is not Use.UNALIGNED:
            return (
                f"{mixing(state).reason}; if {node} holds no example's data, say so with "
                "tso.declare_separable"
            )
        return None


def _is_setting(node: Node, index: int) -> bool:
    return node.signature is not None and index not in node.signature.inputs


def _is_loop_predicate(node: Node, index: int) -> bool:
    if node.kind == JOIN:
        return node.op.type.endswith("While") and index >= len(node.inputs) - node.choosers
    return node.inputs[index].kind == "LoopCond"


def _finds_longest(node: Node, use: Use) -> bool:
    """Say whether `node` is the extreme of some lengths, or asks whether all have been reached."""
    if node.kind in ("Max", "Min"):
        return node.tensor.dtype.is_integer
    if node.kind not in ("All", "Any"):
        return False
    pending, seen = [node.inputs[0]], set()
    while pending:
        flag = pending.pop()
        if flag in seen or flag.tensor.dtype != tf.bool:
            continue
        seen.add(flag)
        if flag.kind in _COMPARISONS:
            # A decoder's loop also ends when every example has given its last token.
            allowed = use is Use.LOOP_BOUND or any(map(_may_be_the_time, flag.inputs))
            if not (allowed and flag.inputs[0].tensor.dtype.is_integer):
                return False
        elif flag.kind in _PASSING:
            pending += flag.inputs[
                : 1 if flag.kind == "Switch" else len(flag.inputs) - flag.choosers
            ]
        elif flag.kind.startswith(("Logical", "Select")):
            pending += flag.inputs
        elif flag.kind not in ("Const", "Fill", "Tile", "ZerosLike"):
            return False
    return True


def _may_be_the_time(node: Node) -> bool:
    """A loop's counter has no static value, except that it starts at zero."""
    return node.dims == () and (node.value is None or node.value[()] in (0, None))
