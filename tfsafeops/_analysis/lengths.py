"""How a loop or a tensor comes to be as long as the batch's longest sequence."""

from typing import List

from tfsafeops._analysis.trace import Use
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._ops.control_flow import JOIN, SWITCH
from tfsafeops._ops.record import Trait, has, is_a, record_of
from tfsafeops._ops.reductions import MAX, MIN, QUANTIFIER
from tfsafeops._ops.sources import CONSTANT, IDENTITY
from tfsafeops._tf import contexts, tf


def serves_loop(graph: ForwardGraph, join: Node) -> bool:
    """Say whether the result of a cond is inside a loop, or only starts one."""
    return _is_in_loop(graph, join) or all(
        _is_in_loop(graph, n) for n in _users(graph, join) or [join]
    )


def _is_in_loop(graph: ForwardGraph, node: Node) -> bool:
    if node.caller is not None:
        return node.caller.type.endswith("While") or any(each.is_loop for each in node.bodies)
    around = contexts.lineage(contexts.context_of(node.op))
    return not graph.is_top_level(node) and any(map(contexts.is_loop, around))


def _users(graph: ForwardGraph, node: Node) -> List[Node]:
    """Return the readers of `node`, past the ops that only hand it on."""
    found, pending = [], graph.readers(node)
    while pending:
        reader = pending.pop()
        hands_on = is_a(reader, IDENTITY, SWITCH) or (
            is_a(reader, JOIN) and len(reader.inputs) == 1
        )
        if hands_on and not _is_in_loop(graph, reader):
            pending += graph.readers(reader)
        else:
            found.append(reader)
    return found


def _masks_steps(graph: ForwardGraph, lengths: Node) -> bool:
    """Say whether each example is also stopped at its own length, as `static_rnn` does it."""
    tests = [
        user for user in _users(graph, lengths) if (record_of(user).lengths.masks or (0, False))[1]
    ]
    return any(has(user, Trait.SELECTS) for test in tests for user in _users(graph, test))


def finds_longest(graph: ForwardGraph, node: Node, use: Use) -> bool:
    """Say whether `node` is the extreme of some lengths, or asks whether all have been reached."""
    if is_a(node, MAX, MIN):
        # Up to the shortest length, a loop may only save itself the masking.
        is_length = use is Use.STEP or (use < Use.STEP and is_a(node, MAX))
        is_length |= use is Use.BRANCH and _masks_steps(graph, node.inputs[0])
        return node.tensor.dtype.is_integer and is_length
    if not is_a(node, QUANTIFIER) or use >= Use.BRANCH:
        return False
    pending, seen = [node.inputs[0]], set()
    while pending:
        flag = pending.pop()
        if flag in seen or flag.tensor.dtype != tf.bool:
            continue
        seen.add(flag)
        if has(flag, Trait.COMPARES):
            # A decoder's loop also ends when every example has given its last token.
            allowed = use <= Use.SIZE or any(map(_may_be_the_time, flag.inputs))
            if not (allowed and flag.inputs[0].tensor.dtype.is_integer):
                return False
        elif has(flag, Trait.IDENTITY | Trait.JOIN):
            pending += flag.inputs[: 1 if is_a(flag, SWITCH) else len(flag.inputs) - flag.choosers]
        elif has(flag, Trait.LOGICAL | Trait.SELECTS):
            pending += flag.inputs
        elif not (is_a(flag, CONSTANT) or has(flag, Trait.FILLS | Trait.KEEPS_ORDER)):
            return False
    return True


def _may_be_the_time(node: Node) -> bool:
    """A loop's counter has no static value, except that it starts at zero."""
    return node.dims == () and (node.value is None or node.value[()] in (0, None))
