"""Which tensors hold something of the batch, as opposed to weights and constants."""

from typing import Any, List, Mapping, Set

import numpy as np

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size, likely, symbols
from tfsafeops._graph.solver import leaves, reachable
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.loops import plain
from tfsafeops._ops.record import UNKNOWN, Trait, behind, has, is_a, record_of
from tfsafeops._ops.sources import CONSTANT, VARIABLE, constant_in
from tfsafeops._tf import tensors, tf


def brings_data(node: Node) -> bool:
    """Say whether `node` is fed, or is read or decoded from scalars, such as a file's name."""
    if node.is_public:
        return False
    if node.kind != UNKNOWN or node.override is not None or node.dims == ():
        return has(node, Trait.FED)
    dtypes = {operand.tensor.dtype for operand in node.inputs}
    is_opaque = node.op.op_def.is_stateful or bool(dtypes & {tf.string, tf.variant})
    return is_opaque and all(operand.dims == () for operand in node.inputs)


def is_declared(node: Node) -> bool:
    """Say whether the user has vouched that the input `node` holds no example's data."""
    return declaration_of(node.op, None) is not None


def is_source(node: Node) -> bool:
    """Say whether `node` may bring differences between the examples into the graph."""
    if node.dims == () or node.is_key or not (brings_data(node) or not node.inputs):
        return False
    return not is_a(node, CONSTANT) or np.unique(tensors.constant(node.op)).size > 1


def is_uniform(node: Node) -> bool:
    """Say whether all entries of `node` are alike in every run."""

    def parts(each: Node) -> List[Node]:
        count = len(each.inputs) if has(each, Trait.ELEMENTWISE) else has(each, Trait.KEEPS_ORDER)
        return each.inputs[:count] if each.rank != 0 and not each.op.op_def.is_stateful else []

    return all(
        each.dims in ((), (1,)) or has(each, Trait.FILLS) or constant_in(each) is not None
        for each in leaves([node], parts)
    )


def may_hold_batch(node: Node, batch: Size) -> bool:
    """Say whether `node` is fed, and its shape does not rule out one entry for each example."""
    if not brings_data(node) or is_declared(node):
        return False
    return node.dims is None or any(
        not isinstance(size, int) or (isinstance(batch, int) and size % batch == 0)
        for size in node.dims
    )


def batch_sources(graph: ForwardGraph) -> Set[Node]:
    """Return the inputs that look like a batch, whatever the loss does with them."""
    if graph.inputs is not None:
        return set(graph.inputs)
    batch = likely(graph.root.dims[0]) if graph.root.dims else None
    fed = [node for node in graph.nodes if has(node, Trait.FED) and node.dims]
    other_axes: Set[Size] = {likely(size) for node in fed for size in (node.dims or ())[1:]}

    def is_batch(size: Size) -> bool:
        return size == batch or not (isinstance(size, int) or size in other_axes)

    found = {node for node in fed if node.dims and is_batch(likely(node.dims[0]))}
    for inputs, weights in (node.inputs for node in graph.nodes if has(node, Trait.LAYER)):
        # A constant is a batch where a layer takes it as one.
        if is_a(inputs, CONSTANT) and inputs.dims and inputs.dims[0] == batch:
            found |= {inputs} if is_a(behind(weights), VARIABLE) else set()
    return {node for node in found if not is_declared(node)}


def carries_values(node: Node, index: int) -> bool:
    signature = node.signature
    return signature is None or index in signature.inputs


def sizing_inputs(node: Node) -> List[Node]:
    return [each for at, each in enumerate(node.inputs) if at in record_of(node).lengths.sizing]


def fed_sizes(states: Mapping[Node, Any]) -> Set[Node]:
    """Return the fed numbers that say how many examples to make."""
    sizes = [
        each
        for node, state in states.items()
        if isinstance(state, Layout) and state.axis == 0 and node.dims
        if any(symbol.tensor is node.tensor for symbol in symbols(node.dims[0]))
        for each in sizing_inputs(node)
    ]

    def picked_from(node: Node) -> List[Node]:
        node = plain(node, Trait.KEEPS_ORDER)
        return [node, *node.inputs[: has(node, Trait.PICKS)]]

    return {node for node in reachable(sizes, picked_from) if brings_data(node)}
