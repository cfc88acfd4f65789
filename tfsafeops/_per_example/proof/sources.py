"""Which tensors hold something of the batch, as opposed to weights and constants."""

from typing import Set

import numpy as np

from tfsafeops._per_example.declarations import declaration_of
from tfsafeops._per_example.graph.size import Size, likely
from tfsafeops._per_example.proof.arithmetic import CONVOLUTIONS
from tfsafeops._per_example.proof.graph import ForwardGraph, Node
from tfsafeops._per_example.proof.movement import IDENTITIES
from tfsafeops._tf import tensors

_FED = ("Placeholder", "IteratorGetNext", "QueueDequeue", "Unstage", "ParseExample")


def is_fed(node: Node) -> bool:
    return node.kind.startswith(_FED)


def is_variable(node: Node) -> bool:
    while node.kind in IDENTITIES:
        node = node.inputs[0]
    return node.kind == "Variable"


def is_source(node: Node) -> bool:
    """Say whether `node` may bring differences between the examples into the graph."""
    if node.dims == () or not (is_fed(node) or not node.inputs):
        return False
    return node.kind != "Const" or np.unique(tensors.constant(node.op)).size > 1


def may_hold_batch(node: Node, batch: Size) -> bool:
    """Say whether `node` is fed, and its shape does not rule out one entry for each example."""
    if not is_fed(node) or declaration_of(node.op, None) is not None:
        return False
    return node.dims is None or any(
        not isinstance(size, int) or (isinstance(batch, int) and size % batch == 0)
        for size in node.dims
    )


def batch_sources(graph: ForwardGraph) -> Set[Node]:
    """Return the inputs that look like a batch, whatever the loss does with them."""
    batch = likely(graph.root.dims[0]) if graph.root.dims else None
    fed = [node for node in graph.nodes if is_fed(node) and node.dims]
    other_axes: Set[Size] = {likely(size) for node in fed for size in (node.dims or ())[1:]}

    def is_batch(size: Size) -> bool:
        return size == batch or not (isinstance(size, int) or size in other_axes)

    found = {node for node in fed if node.dims and is_batch(likely(node.dims[0]))}
    for node in graph.nodes:
        # A constant is a batch where a layer takes it as one.
        if node.kind == "MatMul" or node.kind in CONVOLUTIONS:
            inputs, weights = node.inputs
            if inputs.kind == "Const" and inputs.dims and inputs.dims[0] == batch:
                found |= {inputs} if is_variable(weights) else set()
    return {node for node in found if declaration_of(node.op, None) is None}


def carries_values(node: Node, index: int) -> bool:
    signature = node.signature
    return signature is None or index in signature.inputs
