"""The sizes of a static batch, which TensorFlow turns into constants with no edge to the batch.

Only its name tells such a size from a number that the user wrote.
"""

import contextlib
import copy
import re
from typing import Dict, List, Mapping, NamedTuple, Set

import numpy as np

from tfsafeops._analysis.sources import carries_values, is_source
from tfsafeops._analysis.view import ForwardGraph, ancestors_of
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import Size
from tfsafeops._ops import values
from tfsafeops._ops.record import Trait, behind, first, has, is_a, record_of
from tfsafeops._ops.reductions import PRODUCT
from tfsafeops._ops.sources import CONSTANT, VARIABLE, constant_in
from tfsafeops._tf import tensors

_SIZES = re.compile(r"(^|/)(Shape|Size|num_elements)(_\d+)?$")
_COUNTS_LOSSES = re.compile(r"(^|/)num_(elements|present)(_\d+)?($|/)")
_ARITHMETIC = Trait.ELEMENTWISE | Trait.SELECTS | Trait.KEEPS_ORDER | Trait.REDUCES


class Folded(NamedTuple):
    """A constant that holds `sizes` for one example, or that `is_filled` to them."""

    sizes: np.ndarray
    is_filled: bool
    is_clear: bool  # they cannot be another tensor's


def folded_sizes(
    graph: ForwardGraph, layouts: Mapping[Node, Layout], batch: int
) -> Dict[Node, Folded]:
    found = {}
    rows = [node for node in layouts if node.dims and None not in node.static_shape]
    reduced = [node for node in rows if _reductions(graph, node)]
    weights = [node for node in graph.nodes if is_a(node, VARIABLE) and node.dims is not None]
    of_rows = graph.descendants(list(layouts), lambda node, index: True)
    for node in graph.nodes:
        is_constant = is_a(node, CONSTANT)
        if node in layouts or node.dims is None or not (is_constant or has(node, Trait.FILLS)):
            continue
        is_sizes = is_constant and node.tensor.dtype.is_integer
        # Keras 3 multiplies the entries of a shape that it holds as Python numbers.
        is_multiplied = is_sizes and any(is_a(each, PRODUCT) for each in _reductions(graph, node))
        is_filled = not (is_multiplied or (is_sizes and _SIZES.search(node.op.name)))
        if is_filled and (not node.rank or is_source(node)):
            continue
        is_sure = is_multiplied or bool(_COUNTS_LOSSES.search(node.op.name))
        sizes = np.array(node.static_shape) if is_filled else tensors.constant(node.op)
        matches = [each for each in (reduced if is_sure else rows) if _measures(sizes, each)]
        options = [_for_one(sizes, layouts[each].axis, batch) for each in matches]
        fits_a_weight = any(_measures(sizes, weight) for weight in weights)
        multiples = [at for at, size in enumerate(sizes.flat) if size and not size % batch]
        is_a_penalty = bool(multiples) and _divides_a_penalty(graph, node, sizes, of_rows)
        if is_a_penalty and (is_sure or not options):
            continue
        fits_a_weight |= is_a_penalty
        if options:
            agree = all(np.array_equal(option, options[0]) for option in options)
            found[node] = Folded(options[0], is_filled, is_sure or (agree and not fits_a_weight))
        elif multiples and not fits_a_weight and (not is_filled or sizes.flat[0] == batch):
            # It may measure a part of the batch that the loss does not read.
            found[node] = Folded(_for_one(sizes, multiples[0], batch), is_filled, False)
    return found


def readers_of_the_size(graph: ForwardGraph, folded: Mapping[Node, Folded]) -> List[Node]:
    """Return the nodes that make a real number of a size that one example would not have."""
    changed: Dict[Node, Node] = {}
    readers = []
    for node in graph.nodes:
        read = [index for index, operand in enumerate(node.inputs) if operand in changed]
        twin = copy.copy(node) if read or node in folded else node
        if node in folded and not folded[node].is_filled:
            twin.value = values.array(folded[node].sizes.ravel().tolist(), node.static_shape)
        elif read and node.is_known:
            twin.inputs = [changed.get(operand, operand) for operand in node.inputs]
            with contextlib.suppress(UnknownAxes, ValueError):
                twin.value = (record_of(node).inference.value or (lambda _: None))(twin)
        elif any(carries_values(node, index) for index in read):
            readers.append(node)
        if twin.value is not node.value and not np.array_equal(twin.value, node.value):
            changed[node] = twin
    filled = [node for node, each in folded.items() if each.is_filled]
    readers += [node for node in graph.descendants(filled, carries_values) if node.rank == 0]
    # An integer or a flag counts once it enters arithmetic, and not while it only finds places.
    onward = graph.descendants(
        [node for node in readers if not node.tensor.dtype.is_floating],
        lambda node, index: has(node, _ARITHMETIC) and carries_values(node, index),
    )
    readers += [node for node in graph.nodes if node in onward]
    return [node for node in readers if node.tensor.dtype.is_floating]


def gradients_of_means(
    graph: ForwardGraph, layouts: Mapping[Node, Layout], batch: Size
) -> List[Node]:
    """Return where a backward pass divides by the entries of a mean over the examples.

    It spreads a gradient along their axis, and divides by the number of copies as a constant.
    One without a layout may spread it over stacked batches.
    """
    found = []
    for node in graph.nodes:
        spread = node.inputs[0] if node.kind == "RealDiv" else None
        if spread is None or spread.kind not in ("BroadcastTo", "Tile"):
            continue
        shapes = [each.dims and each.static_shape or () for each in (spread, spread.inputs[0])]
        if spread.inputs[0] not in layouts and None not in (*shapes[0], *shapes[1]):
            copies = np.prod(shapes[0]) / np.prod(shapes[1])
            is_mean = constant_in(behind(node.inputs[1], Trait.KEEPS_ORDER)) == copies
            may_be_batches = isinstance(batch, int) and not copies % batch
            found += [node] * bool(is_mean and (spread in layouts or may_be_batches))
    return found


def _divides_a_penalty(
    graph: ForwardGraph, node: Node, sizes: np.ndarray, of_rows: Set[Node]
) -> bool:
    """Say whether `node` divides a sum that has its `sizes` and reads no example."""
    counts = graph.descendants([node], lambda each, index: each not in of_rows)
    sums = [
        each.inputs[0]
        for each in counts
        if record_of(each).lengths.keeps_zero is first and each.inputs[0] not in counts
    ]
    return any(
        has(each, Trait.REDUCES) and each.inputs[0].dims and _measures(sizes, each.inputs[0])
        for each in ancestors_of(sums)
    )


def _reductions(graph: ForwardGraph, node: Node) -> List[Node]:
    readers = graph.readers(node)
    return [each for each in readers if has(each, Trait.REDUCES) and each.inputs[0] is node]


def _measures(sizes: np.ndarray, node: Node) -> bool:
    shape = node.static_shape
    return None not in shape and np.array_equal(sizes, shape if sizes.ndim else np.prod(shape))


def _for_one(sizes: np.ndarray, axis: int, batch: int) -> np.ndarray:
    entries = np.array(sizes).ravel()
    entries[axis if sizes.ndim else 0] //= batch
    return entries.reshape(sizes.shape)
