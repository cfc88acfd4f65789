"""Which tensors hold something of the batch, as opposed to weights and constants."""

from typing import Optional, Set

import numpy as np

from tfsafeops._per_example.declarations import declaration_of
from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.graph.node import (
    Node,
    dims,
)
from tfsafeops._per_example.graph.signature import UnknownAxes
from tfsafeops._per_example.graph.size import Size, likely
from tfsafeops._per_example.ops.record import (
    Trait,
    behind,
    has,
    is_a,
    record_of,
)
from tfsafeops._per_example.ops.sources import CONSTANT, VARIABLE
from tfsafeops._per_example.proof.view import ForwardGraph
from tfsafeops._tf import tensors


def is_source(node: Node) -> bool:
    """Say whether `node` may bring differences between the examples into the graph."""
    if node.dims == () or not (has(node, Trait.FED) or not node.inputs):
        return False
    return not is_a(node, CONSTANT) or np.unique(tensors.constant(node.op)).size > 1


def may_hold_batch(node: Node, batch: Size) -> bool:
    """Say whether `node` is fed, and its shape does not rule out one entry for each example."""
    if not has(node, Trait.FED) or declaration_of(node.op, None) is not None:
        return False
    return node.dims is None or any(
        not isinstance(size, int) or (isinstance(batch, int) and size % batch == 0)
        for size in node.dims
    )


def batch_sources(graph: ForwardGraph) -> Set[Node]:
    """Return the inputs that look like a batch, whatever the loss does with them."""
    batch = likely(graph.root.dims[0]) if graph.root.dims else None
    fed = [node for node in graph.nodes if has(node, Trait.FED) and node.dims]
    other_axes: Set[Size] = {likely(size) for node in fed for size in (node.dims or ())[1:]}

    def is_batch(size: Size) -> bool:
        return size == batch or not (isinstance(size, int) or size in other_axes)

    found = {node for node in fed if node.dims and is_batch(likely(node.dims[0]))}
    for node in graph.nodes:
        # A constant is a batch where a layer takes it as one.
        if has(node, Trait.LAYER):
            inputs, weights = node.inputs
            if is_a(inputs, CONSTANT) and inputs.dims and inputs.dims[0] == batch:
                found |= {inputs} if is_a(behind(weights), VARIABLE) else set()
    return {node for node in found if declaration_of(node.op, None) is None}


def carries_values(node: Node, index: int) -> bool:
    signature = node.signature
    return signature is None or index in signature.inputs


def own_rows(node: Node, batch: Size) -> Optional[Layout]:
    """Return the layout of a gather's table, if its indices count through the examples."""
    find = record_of(node).own_rows
    if find is None or node.signature is None:
        return None
    table = node.inputs[0]
    is_weight = is_a(behind(table, Trait.KEEPS_ORDER), VARIABLE)
    if is_weight or not (table.holds_batch_data or isinstance(batch, int)):
        return None
    try:
        layout = find(node, batch)
        return layout if layout and layout.may_fit(dims(table)[layout.axis], batch) else None
    except UnknownAxes:
        return None
