"""Whether there is one loss for each row of the inputs, and not for each token or group."""

from typing import List, Optional

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding, Kind
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.sources import is_declared
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import leaves
from tfsafeops._ops.record import Trait, behind, has, is_a
from tfsafeops._ops.slices import SLICE, STRIDED_SLICE
from tfsafeops._tf import composites

_ONE_EACH = "Pass one loss for each example, as tso.per_example_losses(loss) gives them."


def of_one_loss(graph: ForwardGraph) -> List[GraphFinding]:
    """There is a single loss. Say why the inputs may still hold several examples."""
    arrays = [node for node in _inputs(graph) if node.dims != ()]
    others = [node for node in arrays if not _has_one_row(node)]
    if len(others) < len(arrays):
        others = [node for node in others if not _is_a_setting(graph, node)]
    template = "there is one loss, but {} may hold several examples"
    remedy = f"{_ONE_EACH} If there is only one, give the inputs an axis of size 1 for it."
    return [findings.found(Kind.NOT_EXAMPLES, template, each, remedy=remedy) for each in others[:1]]


def is_one_of_many(ys: Node) -> bool:
    """Say whether the single loss is cut from several, as `losses[:1]` is."""
    picked = behind(ys, Trait.KEEPS_ORDER)
    return is_a(picked, SLICE, STRIDED_SLICE) and (picked.inputs[0].dims or (1,))[0] != 1


def of_other_units(proof: Separation) -> List[GraphFinding]:
    """The losses are separate. Say why they may not be those of the examples."""
    states = ((node, proof.states.get(node)) for node in _inputs(proof.graph))
    laid_out = {node: state for node, state in states if isinstance(state, Layout)}
    for node, layout in laid_out.items():
        if proof.graph.inputs is not None and layout != Layout(0):
            return [_not_examples("the losses do not follow axis 0 of {} row by row", node)]
        if layout.items is None and composites.lists_items(node.tensor):
            template = "{} has the items of a sparse or ragged batch, and each has its own loss"
            return [_not_examples(template, node)]
    if proof.graph.inputs is not None and not laid_out:
        return [_not_examples("the rows of {} are none of the inputs' rows", proof.graph.root)]
    if not laid_out or any(layout.is_plain for layout in laid_out.values()):
        return []
    grouped = _grouped_by_ids(proof) or next(
        (node for node, layout in laid_out.items() if layout.items is None and node.rank != 1), None
    )
    template = "each loss joins several rows of {}, and no input has one row for each loss"
    return [] if grouped is None else [_not_examples(template, grouped)]


def _not_examples(template: str, node: Node) -> GraphFinding:
    return findings.found(Kind.NOT_EXAMPLES, template, node, remedy=_ONE_EACH)


def _inputs(graph: ForwardGraph) -> List[Node]:
    if graph.inputs is not None:
        return graph.inputs
    return [node for node in graph.nodes if has(node, Trait.FED) and not is_declared(node)]


def _has_one_row(node: Node) -> bool:
    """A sequence of vectors may have its steps first. In an image, axis 1 may be the channels."""
    sizes = node.dims or ()
    return 1 in sizes[: 2 if len(sizes) == 3 else 1] or composites.has_one_row(node.tensor)


def _is_a_setting(graph: ForwardGraph, node: Node) -> bool:
    """Say whether an input beside the one example is a table of a fixed size, or a rate.

    A rate may be fed without a shape. It is then reshaped or broadcast to a number or to one row.
    """

    def is_static(each: Node) -> bool:
        return each.dims is not None and None not in each.static_shape

    def fitted(each: Node) -> List[Node]:
        readers, fits = graph.readers(each), Trait.ELEMENTWISE | Trait.KEEPS_ORDER
        return readers if not is_static(each) and all(has(n, fits) for n in readers) else []

    if node.dims and isinstance(node.dims[0], int):
        return True
    return all(
        is_static(each) and (not each.dims or _has_one_row(each)) for each in leaves([node], fitted)
    )


def _grouped_by_ids(proof: Separation) -> Optional[Node]:
    """Return a fed vector of segment ids, unless it gives the rows of a ragged batch."""
    lists = (source for placing in proof.placings.values() for source in placing.lists)
    vectors = (node for node in lists if has(node, Trait.FED) and node.rank == 1)
    return next((node for node in vectors if not composites.is_part(node.tensor)), None)
