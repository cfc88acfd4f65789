"""Decoders and unrolled steps that go on until every example has reached its own length.

They read all the examples in places that change no result: where they prepare a step that they
will not take, save themselves a mask, or ask what they already know.
"""

from typing import Callable, List, NamedTuple, Optional

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._ops import flags, loops
from tfsafeops._ops.elementwise import ADD
from tfsafeops._ops.loops import LoopVariable, number_in, plain
from tfsafeops._ops.record import Trait, has, is_a
from tfsafeops._ops.reductions import MAX, MIN
from tfsafeops._tf import tf


class Ending(NamedTuple):
    """Flags of a loop that are true from step `lengths[i]` on, and from each of `limits` on."""

    own: Node  # the test of each example's length
    lengths: Node
    limits: List[Node]


def add_endings(graph: ForwardGraph) -> None:
    """Fill in the graph's `end_flags` and `idle_reads`."""
    graph.idle_reads.update((node, 2) for node in graph.nodes if _saves_masking(node))
    found = {node: loops.variable_of(node) for node in graph.nodes if len(node.inputs) in (1, 2)}
    variables = [each for node, each in found.items() if each and each.head is node]
    results = {each.head: node for node, each in found.items() if each and each.head is not node}
    for flag in (each for each in variables if each.head.tensor.dtype == tf.bool):
        first = _ending(graph, flag, flag.initial, lambda time, _: number_in(time) == 0)
        later = _ending(graph, flag, flag.following, _is_next_step)
        if first is None or later is None or first.lengths is not later.lengths:
            continue
        graph.end_flags[flag.head] = later._replace(limits=first.limits + later.limits)
        beside = [each for each in variables if each.frame == flag.frame]
        result = next((results[each.head] for each in beside if each.head in results), None)
        tests = flags.tests_of(result) if result else []
        if flag.head in (flags.all_of(flags.negated(test)) for test in tests):
            for each in (each for each in beside if each.head not in results):
                _note_idle_choice(graph, each.initial, first.own)
                _note_idle_choice(graph, each.following, later.own)


def _saves_masking(choice: Node) -> bool:
    """Say whether a cond skips a mask where it is the same for all, as in `static_rnn`."""
    shortcut, masked = flags.branches_of(choice) or (None, choice)
    while shortcut is not None and _saves_masking(masked):
        masked = (flags.branches_of(masked) or (masked, masked))[1]
    own = flags.reaching(plain(masked.inputs[0])) if has(masked, Trait.SELECTS) else None
    if shortcut is None or own is None:
        return False
    test = plain(choice.inputs[2], Trait.KEEPS_ORDER)
    for have_all_ended, extreme in ((True, MAX), (False, MIN)):
        time, limit = map(plain, flags.reaching(test, have_all_ended) or (test, test))
        if is_a(limit, extreme) and limit.rank == 0 and plain(limit.inputs[0]) is plain(own[1]):
            is_same_time = time is plain(own[0]) or (
                time.is_known and time.rank == 0 and number_in(time) == number_in(own[0])
            )
            return is_same_time and shortcut is plain(masked.inputs[1 if have_all_ended else 2])
    return False


def _ending(
    graph: ForwardGraph, flag: LoopVariable, value: Node, is_time: Callable[..., bool]
) -> Optional[Ending]:
    """`value` is the first of the loop variable `flag`, or the one that a step gives it."""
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
    return Ending(own[0], lengths, list(limits.values()))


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
