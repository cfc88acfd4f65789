"""Gradients that are taken inside a loop, back through the loop's own elements."""

from typing import Iterator, List, Tuple

from tfsafeops._tf.nodes import FORWARDERS, InlinedOp, source_of

FIX = (
    "Use tso.map_fn or tso.scan. For one gradient per example, tso.per_example_gradients is faster."
)
_MESSAGE = (
    "A gradient is taken inside a loop, through the elements that it reads from '{}'. That fails "
    "with 'Could not write to TensorArray index'."
)


def find(nodes: List[InlinedOp]) -> Iterator[Tuple[InlinedOp, str]]:
    """Find a `TensorArray` that a loop reads, and whose gradient the same loop uses.

    An ordinary backward pass has a loop of its own.
    """
    reads = set()
    for node in nodes:
        if node.op == "TensorArrayReadV3" and node.frames and node.inputs:
            array = source_of(node.inputs[0], FORWARDERS).node
            if len(array.frames) < len(node.frames):
                reads.add((array, node.frames[-1]))
    for node in nodes:
        if node.op == "TensorArrayGradV3" and node.inputs:
            array = source_of(node.inputs[0], FORWARDERS).node
            loops = {(array, frame) for frame in node.frames} & reads
            if loops:
                reads -= loops
                yield node, _MESSAGE.format(array.name)
