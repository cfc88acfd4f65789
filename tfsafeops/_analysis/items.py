"""What the bound needs of items: that the data says whose they are, and that nothing reads this."""

from typing import Iterator, List, Mapping, Optional, Sequence, Set

from tfsafeops._analysis.findings import GraphFinding, mixing
from tfsafeops._analysis.sources import brings_data, is_source
from tfsafeops._analysis.trace import State, Trace
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, dims
from tfsafeops._graph.size import Size, likely
from tfsafeops._ops.coordinates import column_behind
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import CoordinateUse, Placing, Trait, has, is_a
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


def mixings(
    trace: Trace, node: Node, layout: Layout, placing: Optional[Placing]
) -> Iterator[GraphFinding]:
    """Say how `node` may bring other examples into a row, although its items are located."""
    if placing and _regroups_examples(node, placing, trace.batch):
        template = "{} has as many entries as there are examples, and so may regroup them"
        yield mixing(template, node, remedy="If they are items, leave their number None.")
    labels = [ids for ids in placing.lists if _are_labels(ids, trace.states)] if placing else []
    if labels:
        yield mixing("{} counts the values of {} over the batch", node, labels[0])
    if _goes_by_arrival(node, layout):
        yield mixing("the examples pick rows of {} by the order of the batch's distinct ids", node)


def _regroups_examples(node: Node, placing: Placing, batch: Size) -> bool:
    """Say whether segment ids have one entry for each example, as labels would."""
    sizes = (dims(node.inputs[index])[0] for index in placing.inputs if node.inputs[index].dims)
    is_by_vector = any(
        source.rank == 1 and not has(source, Trait.LISTS) for source in placing.lists
    )
    return is_by_vector and not placing.further and likely(batch) in map(likely, sizes)


def _are_labels(ids: Node, states: Mapping[Node, State]) -> bool:
    """Say whether `ids` are fed, and no other input has items for them."""
    if ids.rank != 1 or not brings_data(ids) or composites.is_part(ids.tensor):
        return False
    with_items = (node for node, state in states.items() if getattr(state, "items", None))
    return list(filter(brings_data, with_items)) == [ids]


def _goes_by_arrival(node: Node, layout: Layout) -> bool:
    """Say whether a row for a distinct id comes from its place, which the other examples decide."""
    if not is_distinct(layout) or has(node, Trait.FILLS) or is_a(node, UNIQUE):
        return False
    return is_source(node) or (node.signature is not None and not node.signature.inputs)


def are_read_as_numbers(trace: Trace, coordinates: Node, uses: List[CoordinateUse]) -> bool:
    """Say whether a value reads the examples' positions, which `uses` take only to find places."""
    placers, columns = {use.reader for use in uses}, {use.column for use in uses}
    return any(
        not _takes_other_columns(reader, coordinates, columns)
        for reader, index in trace.graph.reads_of(coordinates)
        if reader not in placers or reader.inputs.count(coordinates) > 1
        if isinstance(trace.states.get(reader), Layout) and trace.follows(reader, index)
    )


def _takes_other_columns(reader: Node, coordinates: Node, columns: Set[Optional[int]]) -> bool:
    if None in columns or reader.dims is None:
        return False
    width = reader.dims[-1] if reader.rank == coordinates.rank else 1
    own: Sequence[Optional[int]] = range(width) if isinstance(width, int) else []
    taken = [column_behind(reader, column) for column in ([None] if width == 1 else own)]
    return bool(taken) and all(each and each[1] not in (None, *columns) for each in taken)
