"""A model built again from where it reads the batch's size, as the gradient of a mean does."""

from typing import Mapping, Set

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.copying import Copier
from tfsafeops._graph.node import Node
from tfsafeops._graph.walk import inputs_first
from tfsafeops._ops.control_flow import ENTER, MERGE, SWITCH
from tfsafeops._ops.record import Trait, has
from tfsafeops._tf import contexts, op_gradients, tf

_CONTROL = frozenset({*ENTER.types, *MERGE.types, *SWITCH.types})


def with_numbers(
    graph: ForwardGraph, numbers: Mapping[Node, tf.Tensor], model: Set[Node]
) -> Copier:
    """Copy the loss with other values for `numbers`, unless its `model` might differ otherwise.

    No size changes, so what the run draws at random serves the copy too.
    """
    changed = graph.computed_from(list(numbers))
    if not numbers or not all(
        graph.is_top_level(each) and _is_plain(each.op) and _keeps_its_sizes(each, changed)
        for each in changed & model - set(numbers)
    ):
        return Copier({})
    copier = Copier({node.tensor.name: value for node, value in numbers.items()})
    for op in inputs_first([graph.root.op], lambda op: (each.op for each in op.inputs)):
        if _is_plain(op) and any(each.name in copier.values for each in op.inputs):
            copier.copy(op)
    return copier


def _keeps_its_sizes(node: Node, changed: Set[Node]) -> bool:
    read = {index for index, operand in enumerate(node.inputs) if operand in changed}
    if node.signature is None or has(node, Trait.SIZED_BY_VALUES):
        return False
    return read <= {*node.signature.inputs, *node.signature.ignored}


def _is_plain(op: tf.Operation) -> bool:
    """Say whether a copy of `op` has the same values and gradient, given the same inputs."""
    has_body = any("func" in each.type for each in op.op_def.attr)
    is_control = op.type in _CONTROL or contexts.context_of(op) is not None
    is_own = op.op_def.is_stateful or op_gradients.gradient_override(op) is not None
    return not (has_body or is_control or is_own)
