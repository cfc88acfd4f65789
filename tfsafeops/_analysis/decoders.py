"""Loops that run until every example has reached its own length, as a decoder in training does.

Such a loop is as long as the longest example. It reads all the examples in other places too, which
change nothing: where it prepares a step that it will not take, or asks what it already knows.
"""

from typing import Callable, List, NamedTuple, Optional

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._ops import flags, loops
from tfsafeops._ops.elementwise import ADD
from tfsafeops._ops.loops import LoopVariable, number_in, plain
from tfsafeops._ops.record import Trait, is_a
from tfsafeops._ops.reductions import MAX
from tfsafeops._tf import tf


class EndFlags(NamedTuple):
    """A loop variable that is true from step `lengths[i]` on, and from each of `limits` on."""

    lengths: Node
    limits: List[Node]


class _Ending(NamedTuple):
    """The first value of such a variable, or the one that a step gives it."""

    own: Node  # the flag of each example
    lengths: Node
    limits: List[Node]


def add_decoders(graph: ForwardGraph) -> None:
    """Fill in the graph's `end_flags` and `idle_reads`."""
    found = {node: loops.variable_of(node) for node in graph.nodes if len(node.inputs) in (1, 2)}
    variables = [each for node, each in found.items() if each and each.head is node]
    results = {each.head: node for node, each in found.items() if each and each.head is not node}
    for flag in (each for each in variables if each.head.tensor.dtype == tf.bool):
        first = _ending(graph, flag, flag.initial, lambda time, _: number_in(time) == 0)
        later = _ending(graph, flag, flag.following, _is_next_step)
        if first is None or later is None or first.lengths is not later.lengths:
            continue
        graph.end_flags[flag.head] = EndFlags(first.lengths, first.limits + later.limits)
        beside = [each for each in variables if each.frame == flag.frame]
        result = next((results[each.head] for each in beside if each.head in results), None)
        tests = flags.tests_of(result) if result else []
        if flag.head in (flags.all_of(flags.negated(test)) for test in tests):
            for each in (each for each in beside if each.head not in results):
                _note_idle_choice(graph, each.initial, first.own)
                _note_idle_choice(graph, each.following, later.own)


def _ending(
    graph: ForwardGraph,
    flag: LoopVariable,
    value: Node,
    is_time: Callable[[Node, LoopVariable], bool],
) -> Optional[_Ending]:
    limits = {}
    for test in flags.alternatives(value):
        pair = flags.reaching(test)
        if pair is not None and is_time(plain(pair[0]), flag):
            limits[test] = plain(pair[1], Trait.KEEPS_ORDER)
        elif test is not flag.head:
            return None
    own = [test for test in limits if test.rank != 0]
    if len(own) != 1 or own[0].rank != 1:
        return None
    lengths = limits.pop(own[0])
    for test, limit in limits.items():
        if is_a(limit, MAX) and plain(limit.inputs[0], Trait.KEEPS_ORDER) is lengths:
            # An example that has reached the longest length has reached its own.
            reads = graph.reads_of(test)
            graph.idle_reads.update(each for each in reads if own[0] in flags.alternatives(each[0]))
    return _Ending(own[0], lengths, list(limits.values()))


def _is_next_step(time: Node, flag: LoopVariable) -> bool:
    for counter, step in (time.inputs, time.inputs[::-1]) if is_a(time, ADD) else ():
        variable = loops.variable_of(plain(counter))
        if variable and variable.frame == flag.frame and number_in(step) == 1:
            return loops.is_counter(variable)
    return False


def _note_idle_choice(graph: ForwardGraph, value: Node, own: Node) -> None:
    """Only the next step reads `value`. If all have ended, there is none, whatever is chosen."""
    while len(graph.readers(value)) == 1 and loops.hands_on(value):
        value = value.inputs[0]
    is_choice = value.choosers == 1 and loops.variable_of(value) is None
    if is_choice and len(graph.readers(value)) == 1:
        is_at_end = flags.all_of(plain(value.inputs[-1], Trait.KEEPS_ORDER)) is own
        graph.idle_reads.update([(value, len(value.inputs) - 1)] * is_at_end)
