"""The ways from the batch to a variable that pass by the noise."""

import collections
import contextlib
import re
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Set

from tfsafeops._analysis.sources import brings_data, is_source
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.record import Trait, is_a, type_has
from tfsafeops._ops.sources import CONSTANT, VARIABLE
from tfsafeops._tf import bodies, callers, contexts, tensors, tf, variables
from tfsafeops.errors import ExamplesMixError, SafetyWarning, UnsupportedGraphError

_WRITES = re.compile("Assign|Scatter|Apply")  # such types, where input 0 is a variable
_IN_AN_OPTIMIZER = re.compile("apply_gradients|_distributed_apply")
_MARK = "_tfsafeops_release"


def mark_released(gradients: Iterable[tf.Tensor], release: Any) -> None:
    """Note that `gradients` have their noise, so that nothing made of them is a leak."""
    for each in gradients:
        setattr(each, _MARK, release)


def releases_behind(gradient: Any) -> Optional[List[Any]]:
    """Return the marks that `gradient` is computed from, or None if it reads data past them."""
    found, seen = [], set()
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    pending = [gradient.values, gradient.indices] if is_sparse else [gradient]
    while pending:
        tensor = _outermost(pending.pop())
        if hasattr(tensor, _MARK):
            found.append(getattr(tensor, _MARK))
        elif not isinstance(tensor, tf.Tensor) or tensors.is_eager(tensor):
            if not (tensors.is_eager(tensor) and tensor.shape.ndims == 0):  # a setting, or a handle
                return None
        elif tensor.op not in seen:
            if _is_data(tensor):
                return None
            seen.add(tensor.op)
            pending += tensor.op.inputs
    return found


@contextlib.contextmanager
def checking_updates() -> Iterator[None]:
    """Raise if an optimizer's ops that are built here read the batch, as by a learning rate."""
    graph = None if tf.executing_eagerly() else tf.get_default_graph()
    before = len(graph.get_operations()) if graph else 0
    yield
    built = graph.get_operations()[before:] if graph else []
    # Other replicas build their own ops meanwhile.
    updates = [op for op in built if list(_written_by(op)) and _is_of_an_optimizer(op)]
    pending, seen = [each for op in updates for each in op.inputs], set()
    while pending:
        tensor = _outermost(pending.pop())
        if hasattr(tensor, _MARK) or tensors.is_eager(tensor) or tensor.op in seen:
            continue
        if _is_data(tensor):
            raise ExamplesMixError(
                "A setting of the optimizer, such as its learning rate, is computed from the batch "
                f"(from '{tensor.name}'), so the update would tell of it without noise. Use a "
                "constant, a fed number or a schedule."
            )
        seen.add(tensor.op)
        pending += tensor.op.inputs
        # Only a control edge ties a constant in a v1 branch to the predicate.
        if not tensor.op.inputs and contexts.is_cond(contexts.context_of(tensor.op)):
            pending += [each for op in tensor.op.control_inputs for each in op.outputs]


def check_assignments(
    forward: ForwardGraph, clip_norm: Any, inputs: Sequence[tf.Tensor], metrics: Sequence[Any]
) -> None:
    """Raise if the graph, as far as it is built, assigns a variable from the batch.

    That is what the loss reads, and any further `inputs`.
    """
    graph = forward.root.op.graph
    from_batch = forward.descendants(_batch(forward), lambda node, index: True)
    seeds = [node.caller or node.op for node in from_batch] + [each.op for each in inputs]
    for op in seeds:
        _batch_ops(op.graph)[op] = None
    around = tensors.enclosing_graphs(graph)
    reached = _reached(op for op in seeds if op.graph in around)
    for bound in tf.nest.flatten(clip_norm):
        if isinstance(bound, tf.Tensor) and not tensors.is_eager(bound) and bound.op in reached:
            raise ExamplesMixError(
                f"clip_norm ('{bound.name}') is computed from the batch, so the size of the noise "
                "would tell of it. Pass a bound that the batch does not set."
            )
    written = [(op, _variable_behind(handle)) for op in reached for handle in _written_by(op)]
    is_private = _privacy_test(forward, metrics) if written else None
    trained = None
    for op, handle in written:
        name = is_private and is_private(handle)
        # In a session, another optimizer's step runs only if it is asked for.
        if name and not op.graph.building_function and _is_of_an_optimizer(op):
            trained = trained or name
        elif name:
            line = callers.users_line(op)
            raise UnsupportedGraphError(
                f"The variable '{name}' is assigned from the batch, by '{op.name}'"
                f"{f' at {line}' if line else ''}, so it would hold private data without noise. "
                "Leave that update out, as a moving average or a stateful layer makes it; or, for "
                "a statistic that you only log, use a metric, which is no part of the model."
            )
    if trained:
        callers.warn(
            f"Another optimizer in this graph updates '{trained}' from the same batch, without "
            "privacy. Run that step on public data only.",
            SafetyWarning,
        )


def _batch(forward: ForwardGraph) -> List[Node]:
    """Return the fed arrays, and the constant ones that are as long as the batch."""
    count = forward.root.dims and forward.root.dims[0]
    return [
        node
        for node in forward.nodes
        if node.dims != () and declaration_of(node.op, None) is None
        if brings_data(node)
        or (is_a(node, CONSTANT) and node.static_shape[0] == count and is_source(node))
    ]


def _batch_ops(graph: tf.Graph) -> Dict[tf.Operation, None]:
    return tensors.private_store(graph, "batch_ops")


def _is_data(tensor: tf.Tensor) -> bool:
    op = tensor.op
    is_setting = op.type.startswith("Placeholder") and (
        tensor.dtype == tf.resource or not tensor.shape.ndims
    )
    return op in _batch_ops(op.graph) or (type_has(op.type, Trait.FED) and not is_setting)


def _reached(seeds: Iterable[tf.Operation]) -> Dict[tf.Operation, None]:
    """Return, in a repeatable order, the ops that read `seeds` other than through the noise."""
    reached = dict.fromkeys(sorted(seeds, key=lambda op: op.name))
    pending = collections.deque(reached)
    while pending:
        for output in pending.popleft().outputs:
            is_open = not (hasattr(output, _MARK) or output.dtype == tf.resource)
            # A branch hands the handle on, so that the batch decides whether it is written.
            for reader in output.consumers() if is_open or "Switch" in output.op.type else ():
                if reader not in reached:
                    reached[reader] = None
                    pending.append(reader)
    return reached


def _written_by(op: tf.Operation) -> Iterator[tf.Tensor]:
    """Yield the variables among the inputs that `op` sets from its other inputs."""
    inputs = list(op.inputs)
    if op.type in bodies.TYPES:
        for body in bodies.functions_of(op).graphs if op.op_def.is_stateful else ():
            outside = dict(zip(map(id, body.inputs[::-1]), inputs[::-1]))
            values = [each.op for each in body.inputs if each.dtype != tf.resource]
            is_branch = op.type in bodies.BRANCHES  # whose running tells of its predicate
            for inner in body.get_operations() if is_branch else _reached(values):
                handles = (_handed_from(handle) for handle in _written_by(inner))
                yield from (outside[id(each)] for each in handles if id(each) in outside)
    elif inputs and _WRITES.search(op.type) and _is_variable(inputs[0]):
        yield inputs[0]


def _is_variable(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def _handed_from(handle: tf.Tensor) -> tf.Tensor:
    while len(handle.op.inputs) and _is_variable(handle.op.inputs[0]):
        handle = handle.op.inputs[0]
    return handle


def _outermost(tensor: Any) -> Any:
    """Return what a function has captured as `tensor`, or else itself."""
    while isinstance(tensor, tf.Tensor) and not tensors.is_eager(tensor) and not tensor.op.inputs:
        captures = tensors.captures(tensor.graph) if tensor.op.type == "Placeholder" else ()
        outer = [outer for outer, inner in captures if inner is tensor]
        if not outer:
            break
        tensor = outer[0]
    return tensor


def _variable_behind(handle: tf.Tensor) -> tf.Tensor:
    return _outermost(_handed_from(handle))


def _privacy_test(forward: ForwardGraph, metrics: Sequence[Any]) -> Callable[[Any], Optional[str]]:
    """Return what gives the name of a variable that is read or saved, and None for any other."""
    read = {id(_variable_behind(node.tensor)) for node in forward.nodes if is_a(node, VARIABLE)}
    logged: Set[int] = {id(tensors.differentiated_as(each)) for each in metrics}
    names = {}
    for variable in variables.used_by(forward.root.op.graph):
        parts = tf.distribute.get_strategy().experimental_local_results(variable)
        handles = [id(tensors.differentiated_as(part)) for part in parts]
        names.update(dict.fromkeys(handles, variable.name))
        logged.update(handles if variables.is_of_a_metric(variable) else ())

    def test(handle: Any) -> Optional[str]:
        is_eager = tensors.is_eager(handle)
        is_saved = id(handle) not in logged and (is_eager or id(handle) in names)
        if is_saved or id(handle) in read:
            return names.get(id(handle), "Variable" if is_eager else handle.name)
        return None

    return test


def _is_of_an_optimizer(op: tf.Operation) -> bool:
    return any(_IN_AN_OPTIMIZER.search(frame[2]) for frame in op.traceback or ())
