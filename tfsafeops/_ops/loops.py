"""Reading a loop's variables and arrays, in either version of control flow."""

from typing import Any, NamedTuple, Optional

from tfsafeops._graph.node import Node
from tfsafeops._ops.control_flow import EXIT, JOIN, MERGE, NEXT_ITERATION
from tfsafeops._ops.elementwise import ADD
from tfsafeops._ops.record import Trait, has, is_a
from tfsafeops._tf import contexts


class LoopVariable(NamedTuple):
    head: Node  # its value at the start of a step
    initial: Node
    following: Node
    frame: Any  # equal for the variables of one loop


class Write(NamedTuple):
    array: Node
    position: Node
    element: Node


def variable_of(node: Node) -> Optional[LoopVariable]:
    """Return the loop variable of which `node` is the head or the result."""
    if is_a(node, EXIT):
        node = node.inputs[0].inputs[0]
    elif is_a(node, JOIN) and node.choosers and node.op.type.endswith("While"):
        node = node.inputs[0]
    if not is_a(node, MERGE, JOIN) or node.choosers or len(node.inputs) != 2:
        return None
    if is_a(node, MERGE) and not is_a(node.inputs[1], NEXT_ITERATION):
        return None
    frame = node.body, node.tensor.graph, contexts.innermost_loop(contexts.context_of(node.op))
    return LoopVariable(node, node.inputs[0], node.inputs[1], frame)


def condition_of(result: Node) -> Node:
    return result.inputs[0].inputs[1] if is_a(result, EXIT) else result.inputs[1]


def plain(node: Node, through: Trait = Trait.COPIES) -> Node:
    """Return the tensor that `node` only hands on, also into a function or around a loop."""
    while True:
        node = _handed_on(node, through)
        variable = variable_of(node)
        if variable is None or _handed_on(variable.following, Trait.COPIES) is not variable.head:
            return node
        node = variable.initial


def _handed_on(node: Node, through: Trait) -> Node:
    while hands_on(node, through):
        node = node.inputs[0]
    return node


def hands_on(node: Node, through: Trait = Trait.COPIES) -> bool:
    return has(node, through) or (is_a(node, JOIN) and len(node.inputs) == 1)


def is_counter(variable: LoopVariable) -> bool:
    step = plain(variable.following)
    if number_in(variable.initial) != 0 or not is_a(step, ADD):
        return False
    return any(
        plain(a) is variable.head and number_in(b) == 1 for a, b in (step.inputs, step.inputs[::-1])
    )


def number_in(node: Node) -> Any:
    return None if node.value is None or node.value.size != 1 else node.value.flat[0]


def write_of(node: Node) -> Optional[Write]:
    if node.kind == "TensorArrayWriteV3":
        return Write(node.inputs[3], node.inputs[1], node.inputs[2])
    return Write(*node.inputs) if node.kind == "TensorListSetItem" else None


def is_new_array(node: Node) -> bool:
    return has(node, Trait.ARRAY) and node.signature is not None and not node.signature.inputs
