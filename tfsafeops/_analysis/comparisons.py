"""Ops that do compare the examples' values, as batch norm and in-batch negatives do.

A failed proof says only that examples may mix. This search goes forward from inputs whose example
axis is known, and reports what it is sure of. Privacy does not rest on it.
"""

import collections
from typing import Dict, Iterator, List, Optional, Set, Tuple, Union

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
    axes, statistics = _followed(graph)
    statistics = statistics if of_statistics else {}
    learned = graph.descendants([n for n in graph.nodes if is_a(n, VARIABLE)], carries_values)
    found = (
        _compared(graph, node, axes, statistics, learned) for node in graph.nodes if axes.get(node)
    )
    return [each._replace(kind=Kind.COMPARES) for each in found if each is not None]


def _followed(graph: ForwardGraph) -> Tuple[Dict[Node, List[int]], Dict[Node, Node]]:
    """Return the example axes of each tensor, and the reduction behind each statistic."""
    inputs = graph.inputs or []
    batch = next((node.dims[0] for node in inputs if node.dims), None)
    axes: Dict[Node, List[int]] = collections.defaultdict(list)
    statistics: Dict[Node, Node] = {}

    def following(held: _Held) -> Iterator[_Held]:
        for reader, index in graph.reads_of(held[0]):
            if carries_values(reader, index) and not has(reader, Trait.READS_SHAPE):
                result = _passed(reader, index, held[1], batch)
                if isinstance(result, Node):  # one cause of a statistic is enough
                    result = statistics.setdefault(reader, result)
                if result is not None:
                    yield reader, result

    start: List[_Held] = [(node, 0) for node in inputs if batch != 1]
    for node, where in reachable(start, following):
        axes[node] += [where] if isinstance(where, int) else []
    return axes, statistics


def _passed(
    node: Node, index: int, where: Union[int, Node], batch: Optional[Size]
) -> Union[int, Node, None]:
    """Return what the output holds, given what an input does, or None if that is not known."""
    is_real = node.tensor.dtype.is_floating  # the longest length or a last flag is no comparison
    if isinstance(where, Node):
        return where if is_real and node.signature is not None else None
    if node.signature is None:
        return 0 if node.kind == UNKNOWN and where == 0 and is_real and node.dims != () else None
    label = _label(node, index, where)
    if label is not None and label in node.signature.output:
        return node.signature.output.index(label)
    if label is not None and has(node, Trait.REDUCES | Trait.SUMS):
        return node if is_real and record_of(node).tracing.places is None else None
    if not (has(node, Trait.KEEPS_ORDER) and where == 0 and node.dims and batch is not None):
        return None
    before = node.inputs[index].dims
    return 0 if before is None or is_whole(likely(product(node.dims[:1], [batch]))) else None


def _label(node: Node, index: int, axis: int) -> object:
    labels = node.signature.inputs.get(index) if node.signature else None
    return labels[axis] if labels and axis < len(labels) else None


def _compared(
    graph: ForwardGraph,
    node: Node,
    axes: Dict[Node, List[int]],
    statistics: Dict[Node, Node],
    learned: Set[Node],
) -> Optional[GraphFinding]:
    if node.signature is None:
        return None
    operands = [(index, node.inputs[index]) for index in node.signature.inputs]
    labels = [{_label(node, at, axis) for axis in axes.get(each, ())} for at, each in operands]
    if node.signature.across & set().union(*labels):
        return findings.mixing("{} works across the examples", node)
    single = {label for each in labels if len(each) == 1 for label in each} - {None}
    if len(single) > 1 and all(each.tensor.dtype.is_floating for _, each in operands):
        return findings.mixing("{} pairs each example with all the others", node)
    for _, operand in operands:
        if operand in statistics and not axes.get(operand):
            # Weights that are divided by their sum make a mean, which one example has too.
            is_a_count = operand.rank == 0 and operand not in learned and not _adds(node)
            if not (is_a_count or _is_a_term(graph, node, axes)):
                return findings.reads_all(statistics[operand], node)
    return None


def _adds(node: Node) -> bool:
    return has(node, Trait.LINEAR) and record_of(node).lengths.keeps_zero is all


def _is_a_term(graph: ForwardGraph, node: Node, axes: Dict[Node, List[int]]) -> bool:
    """Say whether `node` adds a term to the loss, as a mean penalty that each example gets does."""
    return _adds(node) and all(
        _adds(each) or (has(each, Trait.LINEAR) and sum(bool(axes.get(n)) for n in each.inputs) < 2)
        for each in graph.descendants([node], carries_values)
    )
