"""The one search for effects. Whatever is not known to be harmless counts as a write."""

import collections
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence

from tfsafeops._analysis.findings import GraphFinding, Kind, located
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.effects import is_state, may_write, runs_python
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import bodies, callers, contexts, tensors, tf, variables

Stops = Callable[[tf.Tensor], bool]
Ops = Dict[tf.Operation, None]  # a set with a repeatable order


class StateWrite(NamedTuple):
    op: tf.Operation
    # The handle or reference in the graph of `outer`. None is a file, Python, or anything else.
    target: Optional[tf.Tensor]
    outer: tf.Operation  # `op`, or the call, loop or cond that runs it


def writes_of(op: tf.Operation) -> List[StateWrite]:
    """Return all that `op`, or any function that it runs, may write or send."""
    if op.type in bodies.TYPES:
        graphs = bodies.functions_of(op).graphs
        inner = [write for g in graphs for each in g.get_operations() for write in writes_of(each)]
        return [_seen_from(op, write) for write in inner]
    if not may_write(op):
        return []
    states = [t for t in op.inputs if t.dtype == tf.resource or _is_taken_by_reference(op, t)]
    return [StateWrite(op, handed_from(t), op) for t in states] or [StateWrite(op, None, op)]


def writes_from(
    seeds: Iterable[tf.Operation], stops: Stops = lambda tensor: False
) -> List[StateWrite]:
    """Return the writes whose values, or whose running, the outputs of `seeds` may decide."""
    seeds = dict.fromkeys(seeds)
    ops = reached(seeds, stops)
    found = []
    for op in ops:
        if op.type not in bodies.TYPES:
            found += writes_of(op)
        elif op.op_def.is_stateful:
            told = [not is_state(t) and (op in seeds or t.op in ops) for t in op.inputs]
            told = [flag and not stops(t) for flag, t in zip(told, op.inputs)]
            found += _writes_inside(op, told, op in seeds, stops)
    return found


def kept_from(
    loss: tf.Tensor, inputs: Sequence[tf.Tensor], allowed: Sequence[Any]
) -> List[GraphFinding]:
    """Find what a step on `loss` would write from its `inputs`, to other than `allowed` variables.

    A function runs all its ops. A session runs what the loss waits for, and a model that has
    `UPDATE_OPS` means them to run too. What a Python function does, nobody can tell.
    """
    graph = loss.graph
    writes = [
        write
        for write in writes_from(tensor.op for tensor in inputs)
        if not runs_python(write.op) and not _is_among(write.target, allowed)
    ]
    if writes and not graph.building_function:
        updates = graph.get_collection(tf.GraphKeys.UPDATE_OPS)
        running = reachable(
            [getattr(each, "op", each) for each in [loss, *updates]],
            lambda op: [*(each.op for each in op.inputs), *op.control_inputs],
        )
        writes = [write for write in writes if write.outer in running]
    return list(map(finding_of, writes))


def finding_of(write: StateWrite) -> GraphFinding:
    op = write.op
    name = None if write.target is None else variables.name_behind(write.target)
    fact = (
        f"the variable '{name}' is assigned from the batch, without noise, by '{op.name}'"
        if name
        else f"'{op.name}' ({op.type}) stores or sends what it gets from the batch, without noise"
    )
    line = callers.users_line(op)
    remedy = (
        "Leave that update out, as a moving average, batch norm or a stateful layer makes it; or, "
        "for a statistic that you only log, use a metric, which is no part of the model."
    )
    return GraphFinding(Kind.WRITES, located(fact, (line,) if line else ()), (), remedy)


def _is_among(handle: Optional[tf.Tensor], allowed: Sequence[Any]) -> bool:
    handles = variables.handle_ids(map(tensors.backing_variable, allowed))
    return handle is not None and id(tensors.outermost(handle)) in handles


def reached(seeds: Iterable[tf.Operation], stops: Stops = lambda tensor: False) -> Ops:
    """Return `seeds`, the ops that read them, and those in the v1 loops and conds they decide."""
    governed: Dict[tf.Graph, Dict[tf.Operation, List[tf.Operation]]] = {}

    def readers(op: tf.Operation) -> List[tf.Operation]:
        tensors = [each for each in op.outputs if each.dtype != tf.resource and not stops(each)]
        found = [reader for each in tensors for reader in each.consumers()]
        if op.graph not in governed:
            governed[op.graph] = _by_pivot(op.graph)
        return found + governed[op.graph].get(op, [])

    return reachable(sorted(seeds, key=lambda op: op.name), readers)


def handed_from(handle: tf.Tensor) -> tf.Tensor:
    """Follow a handle or a reference back through the ops that hand it on."""
    while True:
        op = handle.op
        index = handle.value_index if op.type in bodies.LOOPS or len(op.outputs) > 2 else 0
        is_call = op.type in bodies.TYPES and op.type not in bodies.LOOPS
        if is_call or index >= len(op.inputs) or op.inputs[index].dtype != handle.dtype:
            return handle
        handle = op.inputs[index]


def _is_taken_by_reference(op: tf.Operation, tensor: tf.Tensor) -> bool:
    return any(each.is_ref and t is tensor for each, t in zip(op.op_def.input_arg, op.inputs))


def _by_pivot(graph: tf.Graph) -> Dict[tf.Operation, List[tf.Operation]]:
    """Only a control edge ties a constant in a v1 loop or branch to what decides it."""
    found = collections.defaultdict(list)
    for op in graph.get_operations():
        for context in contexts.lineage(contexts.context_of(op)):
            if getattr(context, "pivot", None) is not None:
                found[context.pivot.op].append(op)
    return found


def _writes_inside(
    op: tf.Operation, told: List[bool], is_seed: bool, stops: Stops
) -> List[StateWrite]:
    """`told` says which inputs of the call, loop or cond `op` the seeds reach."""
    graphs = bodies.functions_of(op).graphs

    def seeds_in(graph: tf.Graph) -> List[tf.Operation]:
        given = [each.op for each, flag in zip(graph.inputs[::-1], told[::-1]) if flag]
        fed = (each for each in graph.get_operations() if is_seed and each.op_def.is_stateful)
        return given + [each for each in fed if type_has(each.type, Trait.FED)]

    decides = op.type in bodies.BRANCHES and told[0]
    if op.type in bodies.LOOPS:
        body, test = graphs
        carried = None
        while carried != told:  # what one step gives, the next one takes
            inside, carried = reached(seeds_in(body), stops), told
            told = [
                flag or (not is_state(result) and result.op in inside)
                for flag, result in zip(told, body.outputs)
            ]
        decides = test.outputs[0].op in reached(seeds_in(test), stops)
    if decides:
        return writes_of(op)
    return [_seen_from(op, write) for g in graphs for write in writes_from(seeds_in(g), stops)]


def _seen_from(op: tf.Operation, write: StateWrite) -> StateWrite:
    pairs = zip(write.outer.graph.inputs[::-1], list(op.inputs)[::-1])
    given = next((outer for inner, outer in pairs if inner is write.target), None)
    return StateWrite(write.op, None if given is None else handed_from(given), op)
