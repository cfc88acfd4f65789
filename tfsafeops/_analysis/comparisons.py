"""Ops that do compare the examples' values, as batch norm and in-batch negatives do.

A failed proof says only that examples may mix. This search goes forward from inputs whose example
axis is known, and reports what it is sure of. Privacy does not rest on it.
"""

import collections
from typing import Dict, Iterator, List, Optional, Tuple, Union

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding, Kind
from tfsafeops._analysis.sources import carries_values
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size, is_whole, likely, product
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.record import UNKNOWN, Trait, has, is_a, record_of
from tfsafeops._ops.sources import VARIABLE

# A tensor with the axis of the examples, or with the op that reduced them to the statistic in it.
_Held = Tuple[Node, Union[int, Node]]


def comparisons(graph: ForwardGraph, of_statistics: bool = True) -> List[GraphFinding]:
    """Without `of_statistics`, what is made of a reduction over the examples is left out."""
    search = _Search(graph)
    found = (search.at(node, of_statistics) for node in graph.nodes if search.axes.get(node))
    return [each._replace(kind=Kind.COMPARES) for each in found if each is not None]


class _Search:
    def __init__(self, graph: ForwardGraph) -> None:
        self._graph, inputs = graph, graph.inputs or []
        self._batch = next((node.dims[0] for node in inputs if node.dims), None)
        weights = [node for node in graph.nodes if is_a(node, VARIABLE)]
        self._learned = graph.descendants(weights, carries_values)
        self._statistics: Dict[Node, Node] = {}  # each with the reduction behind it
        self.axes: Dict[Node, List[int]] = collections.defaultdict(list)  # of the examples
        start: List[_Held] = [(node, 0) for node in inputs if self._batch != 1]
        for node, where in reachable(start, self._following):
            self.axes[node] += [where] if isinstance(where, int) else []

    def _following(self, held: _Held) -> Iterator[_Held]:
        for reader, index in self._graph.reads_of(held[0]):
            if carries_values(reader, index) and not has(reader, Trait.READS_SHAPE):
                result = _passed(reader, index, held[1], self._batch)
                if isinstance(result, Node):  # one cause of a statistic is enough
                    result = self._statistics.setdefault(reader, result)
                if result is not None:
                    yield reader, result

    def at(self, node: Node, of_statistics: bool) -> Optional[GraphFinding]:
        if node.signature is None:
            return None
        operands = {index: node.inputs[index] for index in node.signature.inputs}
        labels = [{node.input_label(i, at) for at in self.axes[n]} for i, n in operands.items()]
        if node.signature.across & set().union(*labels):
            return findings.mixing("{} works across the examples", node)
        single = {label for each in labels if len(each) == 1 for label in each} - {None}
        if len(single) > 1 and all(each.tensor.dtype.is_floating for each in operands.values()):
            return findings.mixing("{} pairs each example with all the others", node)
        for operand in operands.values() if of_statistics else ():
            if operand in self._statistics and not self.axes[operand]:
                # Weights that are divided by their sum make a mean, which one example has too.
                is_a_count = operand.rank == 0 and operand not in self._learned and not _adds(node)
                if not (is_a_count or self._is_a_term(node)):
                    return findings.reads_all(self._statistics[operand], node)
        return None

    def _is_a_term(self, node: Node) -> bool:
        """Say whether `node` adds a term to the loss, such as a mean penalty for each example."""
        return _adds(node) and all(
            _adds(each)
            or (has(each, Trait.LINEAR) and sum(bool(self.axes[n]) for n in each.inputs) < 2)
            for each in self._graph.descendants([node], carries_values)
        )


def _passed(
    node: Node, index: int, where: Union[int, Node], batch: Optional[Size]
) -> Union[int, Node, None]:
    """Return what the output holds, given what an input does, or None if that is not known."""
    is_real = node.tensor.dtype.is_floating  # the longest length or a last flag is no comparison
    if isinstance(where, Node):
        return where if is_real and node.signature is not None else None
    if node.signature is None:
        return 0 if node.kind == UNKNOWN and where == 0 and is_real and node.dims != () else None
    if node.axis_ahead(index, where) is not None:
        return node.axis_ahead(index, where)
    if node.input_label(index, where) is not None and has(node, Trait.REDUCES | Trait.SUMS):
        return node if is_real and record_of(node).tracing.places is None else None
    if not (has(node, Trait.KEEPS_ORDER) and where == 0 and node.dims and batch is not None):
        return None
    before = node.inputs[index].dims
    return 0 if before is None or is_whole(likely(product(node.dims[:1], [batch]))) else None


def _adds(node: Node) -> bool:
    return has(node, Trait.LINEAR) and record_of(node).lengths.keeps_zero is all
