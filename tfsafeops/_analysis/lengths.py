"""How a loop or a tensor comes to be as long as the batch's longest sequence."""

from typing import List

from tfsafeops._analysis.trace import ReadAs
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import leaves
from tfsafeops._ops.control_flow import JOIN, SWITCH
from tfsafeops._ops.record import Trait, has, is_a
from tfsafeops._ops.reductions import MAX, MIN, QUANTIFIER
from tfsafeops._ops.sources import CONSTANT, IDENTITY
from tfsafeops._tf import bodies, contexts, tf


def serves_loop(graph: ForwardGraph, join: Node) -> bool:
    """Say whether the result of a cond is inside a loop, or only starts one."""

    def users(node: Node) -> List[Node]:
        hands_on = is_a(node, IDENTITY, SWITCH) or (is_a(node, JOIN) and len(node.inputs) == 1)
        is_passed = (hands_on or node is join) and not _is_in_loop(graph, node)
        return graph.readers(node) if is_passed else []

    return all(_is_in_loop(graph, node) for node in leaves([join], users))


def _is_in_loop(graph: ForwardGraph, node: Node) -> bool:
    if node.caller is not None:
        return node.caller.type in bodies.LOOPS or any(each.is_loop for each in node.bodies)
    around = contexts.lineage(contexts.context_of(node.op))
    return not graph.is_top_level(node) and any(map(contexts.is_loop, around))


def finds_longest(node: Node, use: ReadAs) -> bool:
    """Say whether `node` is the extreme of some lengths, or asks whether all have been reached."""
    if is_a(node, MAX, MIN):
        # Up to the shortest length, a loop may only save itself the masking.
        is_length = use is ReadAs.STEP or (use < ReadAs.STEP and is_a(node, MAX))
        return node.tensor.dtype.is_integer and is_length
    if not is_a(node, QUANTIFIER) or use >= ReadAs.BRANCH:
        return False
    return all(_tells_an_end(flag, use) for flag in leaves(node.inputs[:1], _flags_behind))


def _flags_behind(flag: Node) -> List[Node]:
    if has(flag, Trait.IDENTITY | Trait.JOIN):
        return flag.inputs[: 1 if is_a(flag, SWITCH) else len(flag.inputs) - flag.choosers]
    is_logical = has(flag, Trait.LOGICAL | Trait.SELECTS) and not has(flag, Trait.COMPARES)
    return [each for each in flag.inputs if is_logical and each.tensor.dtype == tf.bool]


def _tells_an_end(flag: Node, use: ReadAs) -> bool:
    if not has(flag, Trait.COMPARES):
        return is_a(flag, CONSTANT) or has(flag, Trait.FILLS | Trait.KEEPS_ORDER)
    # A decoder's loop also ends when every example has given its last token.
    is_allowed = use <= ReadAs.SIZE or any(map(_may_be_the_time, flag.inputs))
    return is_allowed and flag.inputs[0].tensor.dtype.is_integer


def _may_be_the_time(node: Node) -> bool:
    """A loop's counter has no static value, except that it starts at zero."""
    return node.dims == () and (node.value is None or node.value[()] in (0, None))
