"""The ranks that inputs without a shape must have, judging by the ops that read them."""

from typing import Dict, List

from tfsafeops._graph.node import Node
from tfsafeops._ops.record import record_of


def expected_ranks(nodes: List[Node]) -> Dict[Node, int]:
    """Each of `nodes` comes after its inputs. A run confirms what is found."""
    ranks: Dict[Node, int] = {}
    for node in reversed(nodes):
        if all(each.tensor.shape.ndims is not None for each in node.inputs):
            continue
        static = node.tensor.shape.ndims
        found = record_of(node).inference.ranks(node, ranks.get(node) if static is None else static)
        for index, rank in found.items():
            if node.inputs[index].tensor.shape.ndims is None and rank > 0:
                ranks.setdefault(node.inputs[index], rank)
    return ranks
