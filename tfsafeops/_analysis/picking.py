"""Ops by which each example reaches its own rows, and the counters in their indices."""

from typing import List, Optional

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import if_known
from tfsafeops._graph.size import Size, likely, product, symbols
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import OwnRows, Placing, Trait, behind, has, is_a, record_of
from tfsafeops._ops.slices import only_adds_axes
from tfsafeops._ops.sources import VARIABLE
from tfsafeops._ops.sparse import UNIQUE
from tfsafeops._tf import contexts


def own_rows(node: Node, batch: Size) -> Optional[OwnRows]:
    """Say how a gather's indices count through the examples, if they do."""
    find = record_of(node).tracing.own_rows
    if find is None or node.signature is None:
        return None
    table = node.inputs[0]
    is_weight = is_a(behind(table, Trait.KEEPS_ORDER), VARIABLE)
    if is_weight or not (table.holds_batch_data or isinstance(batch, int)):
        return None
    found = if_known(find, node, batch)
    return found if found and found.layout.may_fit(found.rows, batch) else None


def placing_of(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """Say where the examples lie in the inputs, if `node` moves entries by their coordinates."""
    find = record_of(node).tracing.places
    if find is None or node.signature is None or (is_distinct(layout) and not is_a(node, UNIQUE)):
        return None
    if (layout, batch) not in node.placings:
        node.placings[layout, batch] = if_known(find, node, layout, batch)
    return node.placings[layout, batch]


def is_checkable(graph: ForwardGraph, node: Node, placing: Placing) -> bool:
    """Say whether a run has the coordinates wherever it has the loss."""
    return all(map(graph.is_top_level, [node, *(use.coordinates for use in placing.uses)]))


def is_in_reach(graph: ForwardGraph, node: Node, layout: Layout) -> bool:
    """Say whether a run can confirm a guess about `node`, in its v1 branch if it has one."""
    branches = graph.branches_around(node)
    if branches is None or (branches and layout.items):
        return False
    factors = (symbol for size in [*layout.stated, layout.units(1)] for symbol in symbols(size))
    return all(
        each.top_level or (each.body is None and contexts.context_of(each.tensor) in branches)
        for each in factors
    )


def counted_rows(node: Node, batch: Size) -> Optional[OwnRows]:
    """Say how the indices of a gather or of a scatter count through the examples, if they do."""
    find = record_of(node).tracing.own_places
    return if_known(find, node, batch) if find and node.signature else own_rows(node, batch)


def gathers_served(graph: ForwardGraph, counter: Node, batch: Size) -> List[Node]:
    """Return the gathers that `counter` leads to each example's rows, or none if it does more."""

    def is_served(reader: Node, indices: Node) -> bool:
        picks = counted_rows(reader, batch)
        return bool(picks and picks.counter is counter and reader.inputs[0] is not indices)

    def other_readers(node: Node) -> List[Node]:
        return [each for each in graph.readers(node) if not is_served(each, node)]

    def passes_on(node: Node) -> bool:
        is_linear = has(node, Trait.LINEAR | Trait.KEEPS_ORDER) or only_adds_axes(node)
        return node is counter or (is_linear and node is not graph.root)

    indices = reachable([counter], lambda node: other_readers(node) if passes_on(node) else [])
    gathers = [each for node in indices for each in graph.readers(node) if is_served(each, node)]
    return gathers if all(map(passes_on, indices)) else []


def counts_whole_examples(gather: Node, batch: Size) -> bool:
    """Say whether the counter moves on by just as many rows as an example has."""
    picks = counted_rows(gather, batch)
    if picks is None or picks.stride is None:
        return False
    return likely(product([picks.stride, batch])) == likely(picks.rows)
