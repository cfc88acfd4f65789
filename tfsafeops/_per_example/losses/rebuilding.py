"""A loss built again from where it reads the batch's size, as the gradient of a mean does."""

from typing import Dict, Mapping, Optional, Set

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._graph.walk import inputs_first
from tfsafeops._ops.record import Trait, has
from tfsafeops._tf import contexts, op_gradients, tf


def with_numbers(graph: ForwardGraph, numbers: Mapping[Node, tf.Tensor]) -> Optional[tf.Tensor]:
    """Return the loss with other values for `numbers`, or None if a copy might differ otherwise.

    No size changes, so what the run draws at random serves the copy too.
    """
    changed = graph.descendants(list(numbers), lambda node, _: not has(node, Trait.READS_SHAPE))
    if not numbers or not all(
        graph.is_top_level(each) and _is_plain(each.op) and _keeps_its_sizes(each, changed)
        for each in changed - set(numbers)
    ):
        return None
    copies: Dict[str, tf.Tensor] = {node.tensor.name: value for node, value in numbers.items()}
    for op in inputs_first([graph.root.op], lambda op: (each.op for each in op.inputs)):
        if _is_plain(op) and any(each.name in copies for each in op.inputs):
            with tf.device(op.device), tf.control_dependencies(op.control_inputs):
                inputs = [copies.get(each.name, each) for each in op.inputs]
                outputs = op_gradients.with_inputs(op, inputs).outputs
            for original, copy in zip(op.outputs, outputs):
                copy.set_shape(original.shape)
                copies.setdefault(original.name, copy)
    return copies[graph.root.tensor.name]


def _keeps_its_sizes(node: Node, changed: Set[Node]) -> bool:
    read = {index for index, operand in enumerate(node.inputs) if operand in changed}
    if node.signature is None or has(node, Trait.SIZED_BY_VALUES):
        return False
    return read <= {*node.signature.inputs, *node.signature.ignored}


def _is_plain(op: tf.Operation) -> bool:
    """Say whether a copy of `op` has the same values and gradient, given the same inputs."""
    has_body = any("func" in each.type for each in op.op_def.attr)
    is_control = op.type in ("Enter", "Switch", "Merge") or contexts.context_of(op) is not None
    is_own = op.op_def.is_stateful or op_gradients.gradient_override(op) is not None
    return not (has_body or is_control or is_own)
