"""The splits of a ragged tensor, which say where each row starts."""

from typing import Optional

from tfsafeops._graph.layout import Items, Layout, Listing
from tfsafeops._graph.node import Node, dims, entries
from tfsafeops._graph.size import Size
from tfsafeops._ops.lookups import ROW_BOUNDS
from tfsafeops._ops.patterns import match
from tfsafeops._ops.record import Placing, Trait, has


def by_splits(splits: Node, within: Layout) -> Placing:
    """Say what is read to get the length of each row. The rows are laid out as `within`."""
    source = _source(splits)
    if source.kind == "ConcatV2" and len(source.inputs) == 3 and source.inputs[0].dims == (1,):
        start, ends = source.inputs[0], _source(source.inputs[1])
        is_forward = not (ends.attr("exclusive") or ends.attr("reverse"))
        if start.is_known and entries(start) == [0] and ends.kind == "Cumsum" and is_forward:
            return Placing({}, further={ends.inputs[0]: within})
    bounds = Listing(("splits", source), dims(source)[0], lambda: None)
    return Placing({}, lists=[source], further={source: Layout(0, items=Items(bounds, within))})


def row_lengths(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """For a difference, which may be `splits[1:] - splits[:-1]`."""
    found = node.tensor.dtype.is_integer and match("Sub(ends, starts)", node.tensor, **ROW_BOUNDS)
    if not found or found["splits"].shape.ndims != 1:
        return None
    return by_splits(node.inputs[0].inputs[0], layout)._replace(inputs={0: None, 1: None})


def _source(node: Node) -> Node:
    while has(node, Trait.IDENTITY) or (node.kind in ("Cast", "<join>") and len(node.inputs) == 1):
        node = node.inputs[0]
    return node
