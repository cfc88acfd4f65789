"""Copying the body of a nested `tf.function` into its caller, where a run can check guesses.

The copy computes the body's values again, so it holds only what must come out the same. Random
values are read from the call, which gives them out once TensorFlow has differentiated it.
"""

from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence

from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.trace import ReadAs, Shared, Start
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import calls, op_gradients, tensors, tf

Tensors = List[Optional[tf.Tensor]]


class Copy(NamedTuple):
    arguments: List[tf.Tensor]
    results: List[tf.Tensor]


def copies_for(paths: GradientPaths) -> Dict[tf.Operation, Copy]:
    """Copy the calls that one pass serves better outside, unless it must enter a loop or a cond."""
    holders = {node.caller for node in paths.best_outside}
    holders -= {n.caller for n in paths.in_functions if not all(b.is_call for b in n.bodies)}
    last_read: Dict[tf.Operation, int] = {}
    for node in [each for each in paths.states if holders and each in paths.on_path]:
        # Some ops of a compiled function have no kernel without XLA.
        if node.op in holders and node.op.type in calls.TYPES and not calls.is_compiled(node.op):
            last_read[node.op] = max(node.tensor.value_index, last_read.get(node.op, 0))
    copies = {op: _inlined(op, index) for op, index in last_read.items()}
    return {op: copy for op, copy in copies.items() if copy}


def copies_ahead(
    graph: ForwardGraph, xs: Sequence[tf.Tensor], layouts: Mapping[Node, Layout], batch: Size
) -> Dict[tf.Operation, Copy]:
    """The same from the view of a scalar loss, so that its examples' losses take one view."""
    results = [node for node in graph.nodes if node.op is node.caller]
    results = [node for node in results if node.op.type in calls.TYPES]
    if not results:
        return {}
    states = {node: layouts.get(node) or Shared(ReadAs.VALUE, node, node) for node in results}
    targets = [node for x in xs for node in graph.standing_for(x)]
    return copies_for(_PathsInCalls(graph, targets, Start(states, batch)))


class _PathsInCalls(GradientPaths):
    def follows(self, node: Node, index: int) -> bool:
        return node.caller is not None and super().follows(node, index)


def _inlined(call: tf.Operation, last_read: int) -> Optional[Copy]:
    """Return a copy of `call`, or None unless its outputs up to `last_read` can be repeated."""
    # Only a function orders a new read of a variable before the updates that follow.
    if not call.graph.building_function or call.graph is not tf.get_default_graph():
        return None
    copies = tensors.private_store(call.graph, "inlined")
    if call not in copies:
        calls.expose_intermediates(call)
        with tf.name_scope(f"{call.name.rpartition('/')[2]}_copy"):
            arguments = [tf.identity(tensor) for tensor in call.inputs]
            given = [
                _Value(None if _may_change(original) else each, op_gradients.can_carry(each))
                for original, each in zip(call.inputs, arguments)
            ]
            results = [each.tensor for each in _copy_body(call, given, list(call.outputs))]
        copies[call] = Copy(arguments, results)
    arguments, results = copies[call]
    read = results[: last_read + 1]
    return None if any(result is None for result in read) else Copy(arguments, read)


class _Value(NamedTuple):
    tensor: Optional[tf.Tensor]  # in the caller, unless it cannot be had there
    carries: bool  # whether a gradient may pass through it


def _copy_body(call: tf.Operation, arguments: List[_Value], given: Tensors) -> List[_Value]:
    """`given` has, for each output of `call`, the caller's own tensor of that value, if any."""
    body = tensors.function_body(call, "f", list(call.inputs))
    values = {parameter.name: each for parameter, each in zip(body.inputs, arguments)}
    exposed = {result.name: outer for result, outer in zip(body.outputs, given)}
    for op in body.get_operations():
        if not op.outputs or op.outputs[0].name in values:
            continue
        inputs = [values[tensor.name] for tensor in op.inputs]
        if op.type in calls.TYPES:
            found = _copy_body(op, inputs, [exposed.get(each.name) for each in op.outputs])
        else:
            carries = any(each.carries for each in inputs) and not op_gradients.stops_gradients(op)
            pairs = zip(_repeated(op, [each.tensor for each in inputs]), op.outputs)
            found = [_Value(copy, carries and op_gradients.can_carry(own)) for copy, own in pairs]
        for output, (value, carries) in zip(op.outputs, found):
            if value is None and not carries and exposed.get(output.name) is not None:
                value = tf.stop_gradient(exposed[output.name])
            if value is not None:
                value.set_shape(output.shape)
            values[output.name] = _Value(value, carries)
    return [values[result.name] for result in body.outputs]


def _repeated(op: tf.Operation, inputs: Tensors) -> Tensors:
    # A custom gradient's closure holds tensors of the original body.
    has_own_gradient = op_gradients.gradient_override(op) not in (None, *FUSED_OPS)
    has_state = op.op_def.is_stateful and not type_has(op.type, Trait.READS_VARIABLE)
    if has_own_gradient or has_state or any(tensor is None for tensor in inputs):
        return [None] * len(op.outputs)
    return list(copy_op(op, inputs, op.name).outputs)


def _may_change(handle: tf.Tensor) -> bool:
    return handle.dtype == tf.resource and any(
        not type_has(op.type, Trait.READS_VARIABLE) and not calls.only_reads(op, handle)
        for op in handle.consumers()
    )
