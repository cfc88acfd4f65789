"""Fills in each node's signature, sizes and value, from the sources to the loss."""

from typing import Any, Dict, FrozenSet, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._analysis.endings import add_endings
from tfsafeops._analysis.row_loops import add_row_loops
from tfsafeops._analysis.sources import batch_sources, carries_values
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Dims, Node, dims
from tfsafeops._graph.signature import Signature, if_known
from tfsafeops._graph.size import (
    Product,
    Size,
    Symbol,
    broadcast_parts,
    expect_equal,
    likely,
    note_fit,
    of_symbol,
    product,
    symbols,
)
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.control_flow import JOIN
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.indexing import masked_by
from tfsafeops._ops.loops import is_new_array
from tfsafeops._ops.record import Trait, has, is_a, record_of
from tfsafeops._ops.values import MAX_ENTRIES
from tfsafeops._ops.vouched import DECLARED
from tfsafeops._tf import tensors, tf

Partial = Sequence[Optional[Size]]


def analyse(
    ys: tf.Tensor, copies: Mapping[tf.Operation, Any], inputs: Optional[Sequence[tf.Tensor]] = None
) -> ForwardGraph:
    graph = ForwardGraph(ys, copies, inputs)
    sizes = _Sizes(graph)
    for node in graph.nodes:
        is_fed = has(node, Trait.FED) and node.tensor.shape.ndims != 0
        node.reads_feeds = is_fed or any(each.reads_feeds for each in node.inputs)
        sizes.rank_operands(node)
        node.signature = if_known(record_of(node).signature, node)
        if node.signature is None and node.inputs and declaration_of(node.op, node.override):
            node.kind = DECLARED.types[0]
            node.signature = if_known(DECLARED.signature, node)
        sizes.fill_in(node)
        node.value = _value(node)
    for node in graph.nodes:
        if has(node, Trait.ARRAY):
            _expect_elements(node)
    graph.batch_sources = batch_sources(graph)
    for node in graph.descendants(list(graph.batch_sources), carries_values):
        node.holds_batch_data = True
    if any(has(node, Trait.JOIN) for node in graph.nodes):
        add_row_loops(graph)
        add_endings(graph)
    return graph


def _expected_ranks(nodes: List[Node]) -> Dict[Node, int]:
    """Judge the ranks of inputs without a shape by the ops that read them. A run confirms them."""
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


def _expect_elements(node: Node) -> None:
    """What is read from an array likely has the sizes of what was written, which may come later."""

    def behind(place: Tuple[Node, int]) -> List[Tuple[Node, int]]:
        return [] if place[1] < (place[0].rank or 0) else place[0].axes_behind(place[1])

    for axis, size in enumerate(node.dims or ()):
        is_length = not node.axes_behind(axis)
        start = [] if isinstance(size, int) else node.axes_behind(axis + is_length)
        for each, at in reachable(start, behind):
            if at < (each.rank or 0):
                found: List[Any] = [] if is_length else [dims(each)[at]]
            else:
                lengths = each.inputs if is_length and is_new_array(each) else []
                found = [x.value[()] for x in lengths if x.rank == 0 and x.value is not None]
            for other in found:
                expect_equal(size, other or size)


def _value(node: Node) -> Optional[np.ndarray]:
    if node.tensor.dtype.base_dtype.name not in ("int32", "int64"):  # names compare faster
        return None
    shape, rule = node.tensor.shape, record_of(node).inference.value
    if shape.is_fully_defined() and shape.num_elements() > MAX_ENTRIES:
        return None
    found = rule and if_known(rule, node)
    is_open = found is None and shape.is_fully_defined()
    return np.full(shape.as_list(), None) if is_open else found


class _Sizes:
    def __init__(self, graph: ForwardGraph) -> None:
        self._graph, self._ranks = graph, _expected_ranks(graph.nodes)
        self._rows: Optional[Size] = None
        self._broadcasts: Dict[FrozenSet[Size], Size] = {}
        self._flattened: Dict[Size, List[Size]] = {}

    def fill_in(self, node: Node) -> None:
        node.dims = self._inferred(node)
        if node.dims is None and node in self._ranks and has(node, Trait.FED):
            node.dims, node.assumed_rank = self._unknown(node, self._ranks[node]), True
        if self._graph.inputs and node.dims and not node.is_public and symbols(node.dims[0]):
            self._rows = self._rows or node.dims[0]  # the caller feeds each the same examples
            node.dims = (self._rows, *node.dims[1:])
        self._note_flattening(node)
        masked = masked_by(node)
        if masked and masked[0].dims:
            self._expect_alike(masked[0].dims[0], dims(masked[1])[0])

    def _inferred(self, node: Node) -> Dims:
        tensor = node.tensor
        shape = tensors.stored_shape(tensor) if tensor.dtype == tf.resource else tensor.shape
        static = None if shape.ndims is None else shape.as_list()
        if static is not None and all(static):
            return tuple(static)
        derived = if_known(self._derive, node, static)
        derived = static if derived is None else derived
        if derived is None:
            return None
        known_sizes: Partial = [None] * len(derived) if static is None else static
        if len(known_sizes) != len(derived):
            derived = known_sizes
        # A size of zero becomes a symbol too, so that sizes can always be divided.
        return tuple(
            known or size or self._fresh(node, axis)
            for axis, (known, size) in enumerate(zip(known_sizes, derived))
        )

    def rank_operands(self, node: Node) -> None:
        """Give sizes to operands whose rank only the op that reads them tells."""
        find = record_of(node).inference.operand_rank
        rank = find and find(node)
        for operand in node.inputs if rank else ():
            if operand.dims is None:
                operand.dims = self._unknown(operand, rank or 0)
                node.assumed_rank = node.tensor.shape.ndims is None

    def _unknown(self, node: Node, rank: int) -> Dims:
        return tuple(self._fresh(node, axis) for axis in range(rank))

    def _note_flattening(self, node: Node) -> None:
        """Remember in which order the symbols of a product lay before they were one axis."""
        before = node.inputs[0].dims if has(node, Trait.KEEPS_ORDER) else None
        for size in node.dims or () if before else ():
            if len(symbols(size)) > 1 and size not in self._flattened:
                parts = [
                    part for each in before or () for part in self._flattened.get(each, [each])
                ]
                self._flattened[size] = [
                    part for part in parts if symbols(part).keys() & symbols(size).keys()
                ]

    def _expect_alike(self, size: Size, other: Size) -> None:
        mine, theirs = (self._flattened.get(each, []) for each in (size, other))
        for pair in zip(mine, theirs) if len(mine) == len(theirs) else ():
            expect_equal(*(product(map(of_symbol, symbols(part))) for part in pair))
        expect_equal(size, other)

    def _fresh(self, node: Node, axis: int, like: Sequence[Size] = ()) -> Product:
        symbol = Symbol(node.tensor, axis, self._graph.is_top_level(node), node.body)
        size = of_symbol(symbol)
        for guess in map(likely, like[:1]):
            if isinstance(guess, Product) and (len(guess.powers) > 1 or guess.coefficient != 1):
                symbol.alike = guess
        for other in like:
            expect_equal(size, other)
        return size

    def _derive(self, node: Node, static: Optional[Partial]) -> Optional[Partial]:
        signature, rule = node.signature, record_of(node).inference.shape
        if signature is None:
            return static
        if has(node, Trait.JOIN):
            return self._joined(node, signature, static)
        if rule is not None:
            return rule(node)
        if signature.any_rank and static is None:
            return None
        rank = len(static) if signature.any_rank and static is not None else len(signature.output)
        return [self._along(node, signature, axis) for axis in range(rank)]

    def _joined(
        self, node: Node, signature: Signature, static: Optional[Partial]
    ) -> Optional[Partial]:
        options = [node.inputs[index].dims for index in signature.inputs]
        if is_a(node, JOIN) and len(node.inputs) == 1:
            return options[0] or static
        ranks = {None if option is None else len(option) for option in options}
        rank = len(static) if static is not None else ranks.pop() if len(ranks) == 1 else None
        if rank is None:
            return None
        ranked = [option for option in options if option is not None and len(option) == rank]
        sizes: List[Size] = []
        for axis in range(rank):
            along = [option[axis] for option in ranked]
            settled = len(ranked) == len(options) and len(set(along)) == 1
            # A symbol may stand for another size in the next iteration, so it stays inside.
            fixed = settled and isinstance(along[0], int)
            sizes.append(along[0] if fixed else self._fresh(node, axis, along))
        return sizes

    def _along(self, node: Node, signature: Signature, axis: int) -> Optional[Size]:
        label = node.label_of(axis)
        if label is None:
            return None
        found: List[Size] = []
        certain = not node.assumed_rank or not has(node, Trait.ELEMENTWISE)
        for index, labels in signature.inputs.items():
            operand = node.inputs[index]
            if labels is None or label not in labels:
                certain &= labels is not None
            elif operand.dims is None or labels.index(label) >= len(operand.dims):
                certain = False
            else:
                found.append(operand.dims[labels.index(label)])
        known = [size for size in found if isinstance(size, int) and size > 1]
        if known:
            for size in found if self._graph.is_top_level(node) else ():
                note_fit(size, known[0])
            return known[0]
        if not certain:
            return self._fresh(node, axis, found)
        if not found:
            return 1 if has(node, Trait.ELEMENTWISE) else None
        if not has(node, Trait.ELEMENTWISE | Trait.BROADCASTS) and 1 not in found:
            for other in found[1:]:
                self._expect_alike(other, found[0])
            return found[0]  # the op fails unless they are equal
        return self._broadcast(node, axis, [size for size in found if size != 1] or [1])

    def _broadcast(self, node: Node, axis: int, sizes: List[Size]) -> Size:
        if len(set(sizes)) == 1:
            return sizes[0]
        parts = frozenset().union(*map(broadcast_parts, sizes))
        if parts not in self._broadcasts:
            for other in sizes[1:]:
                self._expect_alike(other, sizes[0])
            size = self._broadcasts[parts] = self._fresh(node, axis, sizes)
            next(iter(size.powers))[0].broadcast_of = parts
            if sizes[0] in self._flattened:
                self._flattened[size] = self._flattened[sizes[0]]
        return self._broadcasts[parts]
