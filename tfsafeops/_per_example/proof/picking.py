"""Gathers by which each example picks from its own rows, and the counters in their indices."""

from typing import List, Optional

from tfsafeops._per_example.graph.node import Node, dims
from tfsafeops._per_example.graph.signature import UnknownAxes
from tfsafeops._per_example.graph.size import Size, likely, product
from tfsafeops._per_example.ops.record import OwnRows, Trait, behind, has, is_a, record_of
from tfsafeops._per_example.ops.sources import VARIABLE
from tfsafeops._per_example.proof.view import ForwardGraph


def own_rows(node: Node, batch: Size) -> Optional[OwnRows]:
    """Say how a gather's indices count through the examples, if they do."""
    find = record_of(node).own_rows
    if find is None or node.signature is None:
        return None
    table = node.inputs[0]
    is_weight = is_a(behind(table, Trait.KEEPS_ORDER), VARIABLE)
    if is_weight or not (table.holds_batch_data or isinstance(batch, int)):
        return None
    try:
        found = find(node, batch)
        fits = found and found.layout.may_fit(dims(table)[found.layout.axis], batch)
        return found if fits else None
    except UnknownAxes:
        return None


def gathers_served(graph: ForwardGraph, counter: Node, batch: Size) -> List[Node]:
    """Return the gathers that `counter` leads to each example's rows, or none if it does more."""
    pending, seen, gathers = [counter], {counter}, []
    while pending:
        index = pending.pop()
        for reader in graph.readers(index):
            picks = own_rows(reader, batch)
            if picks and picks.counter is counter and reader.inputs[0] is not index:
                gathers.append(reader)
            elif not has(reader, Trait.LINEAR | Trait.KEEPS_ORDER) or reader is graph.root:
                return []
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return gathers


def counts_whole_examples(gather: Node, batch: Size) -> bool:
    """Say whether the counter moves on by just as many rows as an example has."""
    picks = own_rows(gather, batch)
    if picks is None or picks.stride is None:
        return False
    rows = dims(gather.inputs[0])[picks.layout.axis]
    return likely(product([picks.stride, batch])) == likely(rows)
