"""What the bound needs of items: that the data says whose they are, and that nothing reads this."""

import collections
from typing import DefaultDict, List, Mapping, Optional, Set

from tfsafeops._analysis.findings import GraphFinding, mixing
from tfsafeops._analysis.sources import brings_data, is_source
from tfsafeops._analysis.trace import State, Trace
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, dims
from tfsafeops._graph.size import Size, likely
from tfsafeops._ops.coordinates import column_behind
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import Placing, Trait, has, is_a
from tfsafeops._ops.sources import CONSTANT
from tfsafeops._ops.sparse import UNIQUE
from tfsafeops._tf import composites


def flaw(node: Node, placing: Placing) -> Optional[GraphFinding]:
    """Say why the items that `node` places may not be their examples' own."""
    for source in placing.lists:
        is_rows = has(source, Trait.LISTS) and not source.tensor.value_index
        if not (brings_data(source) or is_rows or is_a(source, CONSTANT)):
            return mixing("{} sends entries to the examples that {} computes", node, source)
    return None


def regroups_examples(node: Node, placing: Placing, batch: Size) -> bool:
    """Say whether segment ids have one entry for each example, as labels would."""
    sizes = (dims(node.inputs[index])[0] for index in placing.inputs if node.inputs[index].dims)
    is_by_vector = any(
        source.rank == 1 and not has(source, Trait.LISTS) for source in placing.lists
    )
    return is_by_vector and not placing.further and likely(batch) in map(likely, sizes)


def labels_among(placing: Placing, states: Mapping[Node, State]) -> Optional[Node]:
    """Return fed ids that no other input has items for. They are labels, which an op counts."""
    for ids in placing.lists:
        items = getattr(states.get(ids), "items", None)
        if items and ids.rank == 1 and brings_data(ids) and not composites.is_part(ids.tensor):
            others = (state for node, state in states.items() if brings_data(node) and node != ids)
            if not any(isinstance(each, Layout) and each.items for each in others):
                return ids
    return None


def goes_by_arrival(node: Node, layout: Layout) -> bool:
    """Say whether a row for a distinct id comes from its place, which the other examples decide."""
    if not is_distinct(layout) or has(node, Trait.FILLS) or is_a(node, UNIQUE):
        return False
    return is_source(node) or (node.signature is not None and not node.signature.inputs)


class Coordinates:
    """The tensors that say where entries go. They hold the examples' positions in the batch."""

    def __init__(self, trace: Trace, placings: Mapping[Node, Placing]) -> None:
        self._trace = trace
        self._readers: DefaultDict[Node, Set[Node]] = collections.defaultdict(set)
        self._columns: DefaultDict[Node, Set[Optional[int]]] = collections.defaultdict(set)
        for placing in placings.values():
            for reader, coordinates, column in placing.uses:
                self._readers[coordinates].add(reader)
                self._columns[coordinates].add(column)

    def __contains__(self, node: Node) -> bool:
        return node in self._columns

    def are_read_as_numbers(self, node: Node) -> bool:
        return any(
            not self._takes_other_columns(reader, node)
            for reader in self._trace.graph.readers(node)
            if reader not in self._readers[node] or reader.inputs.count(node) > 1
            if self._reads(reader, node)
        )

    def _reads(self, reader: Node, node: Node) -> bool:
        return isinstance(self._trace.states.get(reader), Layout) and any(
            operand is node and self._trace.follows(reader, index)
            for index, operand in enumerate(reader.inputs)
        )

    def _takes_other_columns(self, reader: Node, node: Node) -> bool:
        if None in self._columns[node] or reader.dims is None:
            return False
        width = reader.dims[-1] if reader.rank == node.rank else 1
        columns: List[Optional[int]] = [None] if width == 1 else []
        columns = columns or list(range(width if isinstance(width, int) else 0))
        taken = [column_behind(reader, column) for column in columns]
        return bool(taken) and all(
            each and each[1] is not None and each[1] not in self._columns[node] for each in taken
        )
