"""Building an op again: in its place, and from the graphs of its functions if it has any."""

import contextlib
import functools
from typing import Any, Callable, Iterator, List, Sequence

from tfsafeops._tf import bodies, calls, contexts, internal, tensors, tf

# Given a function's graph, its arguments and some of its tensors, it builds those tensors again.
Replay = Callable[[tf.Graph, Sequence[tf.Tensor], Sequence[tf.Tensor]], List[tf.Tensor]]

_COUNTER, _LIMIT = 0, 1  # a v2 loop's first two variables


@contextlib.contextmanager
def in_place_of(op: tf.Operation) -> Iterator[None]:
    """Build ops in the context of `op`, and have a function list them right after it.

    A function runs its stateful ops in the order of that list. At its end, a new one would wait
    for the very ops that read it.
    """
    graph = op.graph
    before = len(graph.get_operations()) if graph.building_function else None
    with contexts.inside(graph, contexts.context_of(op)):
        yield
    if before is None:
        return
    ops, store = graph.get_operations(), tensors.private_store(graph, "order")
    if not store:
        stock = graph.get_operations
        graph.get_operations = lambda: store["first"] + stock()[len(store["first"]) :]
    after = ops.index(op) + 1
    store["first"] = ops[:after] + ops[before:] + ops[after:before]


def rebuilt(op: tf.Operation, inputs: Sequence[tf.Tensor], replay: Replay) -> List[tf.Tensor]:
    """Return what stands for the outputs of `op` on `inputs`. A call is laid into its caller."""
    graphs = bodies.functions_of(op).graphs
    if op.type in calls.TYPES:
        return replay(graphs[0], inputs, graphs[0].outputs[: len(op.outputs)])
    if op.type in bodies.LOOPS:
        return _loop(op, graphs, list(inputs), replay)
    branches = [functools.partial(replay, each, inputs[1:], each.outputs) for each in graphs]
    conds = internal("ops.cond_v2")
    if op.type.endswith("Case"):
        return tf.nest.flatten(conds.indexed_case(inputs[0], branches))
    return tf.nest.flatten(conds.cond_v2(inputs[0], *branches))


def _loop(
    op: tf.Operation, graphs: List[tf.Graph], inputs: List[tf.Tensor], replay: Replay
) -> List[tf.Tensor]:
    body, test = graphs
    # The new loop has a counter and a limit of its own, and captures what does not change.
    moving = [
        index
        for index, (given, result) in enumerate(zip(body.inputs, body.outputs))
        if index > _LIMIT and tensors.behind_identities(result) is not given
    ]
    goes_on, limit = tensors.behind_identities(test.outputs[0]), None
    if goes_on.op.type == "LogicalAnd" and _reads(goes_on.op.inputs[0], test.inputs[_COUNTER]):
        goes_on, limit = goes_on.op.inputs[1], inputs[_LIMIT]

    def with_values(values: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        now = dict(zip(moving, values))
        return [now.get(index, each) for index, each in enumerate(inputs)]

    def step(*values: tf.Tensor) -> Any:
        return replay(body, with_values(values), [body.outputs[index] for index in moving])

    results = internal("ops.while_v2:while_loop")(
        lambda *values: replay(test, with_values(values), [goes_on])[0],
        step,
        [inputs[index] for index in moving],
        shape_invariants=[op.outputs[index].shape for index in moving],
        parallel_iterations=op.get_attr("parallel_iterations"),
        maximum_iterations=limit,
    )
    return with_values(results)


def _reads(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    return any(each is source for each in tensor.op.inputs)
