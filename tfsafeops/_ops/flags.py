"""Reading the flags that end a loop or choose a branch."""

from typing import List, Optional, Tuple

from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import leaves
from tfsafeops._ops.control_flow import MERGE
from tfsafeops._ops.loops import condition_of, number_in, plain
from tfsafeops._ops.record import Trait, is_a, record_of
from tfsafeops._ops.vouched import FUSED
from tfsafeops._tf import contexts, tf


def tests_of(result: Node) -> List[Node]:
    """Return the flags that must all hold for the loop of `result` to go on."""
    return _joined_by("LogicalAnd", condition_of(result))


def alternatives(flag: Node) -> List[Node]:
    """Return the flags of which one must hold for `flag` to."""
    return _joined_by("LogicalOr", flag)


def branches_of(choice: Node) -> Optional[Tuple[Node, Node]]:
    """Return what a cond gives if its predicate, input 2, is true, and what it gives otherwise."""
    if choice.choosers != 1 or len(choice.inputs) != 3 or choice.inputs[2].tensor.dtype != tf.bool:
        return None
    first, second = map(plain, choice.inputs[:2])
    is_v1 = is_a(choice, MERGE)
    is_swapped = is_v1 and not contexts.cond_branch(contexts.context_of(choice.inputs[0].tensor))[1]
    return (second, first) if is_swapped else (first, second)


def ignored_unless(node: Node, axis: int) -> Optional[Tuple[Node, int]]:
    """Return flags, and an axis of theirs along which `node` ignores the positions that are false.

    A fused recurrence skips such steps, and `reduce_any` along `axis` such entries.
    """
    if node.kind == "Any":
        return node.inputs[0], axis
    flags = (each for each in node.inputs if each.tensor.dtype == tf.bool and each.rank == 2)
    return next(((each, 0) for each in flags), None) if is_a(node, FUSED) else None


def negated(flag: Node) -> Optional[Node]:
    return _plain(flag.inputs[0]) if flag.kind == "LogicalNot" else None


def all_of(flag: Optional[Node]) -> Optional[Node]:
    """Return the flags that must all hold for the scalar `flag` to."""
    is_all = flag is not None and flag.kind == "All" and flag.rank == 0
    return _plain(flag.inputs[0]) if flag and is_all else None


def reaching(flag: Node, is_reached: bool = True) -> Optional[Tuple[Node, Node]]:
    """Return the time and the length, if `flag` is `time >= length`, or else its opposite."""
    if flag.kind == "Equal" and is_reached:  # no length is less than zero
        pairs = (pair for pair in (flag.inputs, flag.inputs[::-1]) if number_in(pair[0]) == 0)
        return next(((time, length) for time, length in pairs), None)
    at, holds = record_of(flag).lengths.masks or (0, None)
    return (flag.inputs[at], flag.inputs[1 - at]) if holds is is_reached else None


def _joined_by(kind: str, flag: Node) -> List[Node]:
    return leaves(
        [_plain(flag)], lambda each: [_plain(n) for n in each.inputs if each.kind == kind]
    )


def _plain(flag: Node) -> Node:
    return plain(flag, Trait.KEEPS_ORDER if flag.rank == 0 else Trait.IDENTITY)
