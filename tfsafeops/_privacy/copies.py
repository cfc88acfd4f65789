"""One example's scalar loss, from that of a fixed batch which holds nothing but copies of it.

A mean over the batch is the example's own already, and a sum is as many times too large as there
are copies. Only the graph decides which is which, and privacy does not rest on it.
"""

import collections
import math
from typing import Any, Callable, Dict, FrozenSet, Iterable, List, Optional, Set, Tuple

from tfsafeops._analysis.sources import carries_values, is_uniform
from tfsafeops._analysis.view import ForwardGraph, ancestors_of
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import is_whole, likely, product
from tfsafeops._graph.solver import reachable, solve
from tfsafeops._ops.elementwise import DIV, MUL, REAL_DIV
from tfsafeops._ops.record import UNKNOWN, Trait, behind, has, is_a, record_of
from tfsafeops._ops.reductions import L2_LOSS, NORM, PRODUCT, SUM
from tfsafeops._ops.sources import constant_in, is_zero
from tfsafeops._per_example.losses.splitting import warn_of_scaling
from tfsafeops._tf import tf
from tfsafeops.errors import UnsupportedGraphError

# Where a tensor may have the copies: on some axis, all reduced to a statistic, or one picked out.
Places = FrozenSet[Any]
_REDUCED, _PICKED = "reduced", "picked"
# With n copies, a tensor is n ** power times what it is with one. None: no power gives it.
Power = Optional[float]
_POWERS_OF_REDUCTIONS = {L2_LOSS.types: 1, NORM.types: 0.5, PRODUCT.types: None}
_MOVES = Trait.IDENTITY | Trait.JOIN | Trait.SELECTS | Trait.KEEPS_ORDER
_MOST_VISITS = 12
_UNREACHED: Any = frozenset()


class UnknownScale(UnsupportedGraphError):
    pass


def fixed_rows(graph: ForwardGraph) -> Optional[int]:
    """Return the static size that the inputs' axis 0 meets, as that of `zero_state(32)`."""

    def ahead(place: Tuple[Node, int]) -> List[Any]:
        found = [(node, node.axis_ahead(at, place[1])) for node, at in graph.reads_of(place[0])]
        return [(node, axis) for node, axis in found if axis is not None]

    places = reachable([(node, 0) for node in graph.inputs or ()], ahead)
    sizes = (node.tensor.shape[axis : axis + 1].num_elements() or 1 for node, axis in places)
    return next((size for size in sizes if size > 1), None)


def loss_of_one(graph: ForwardGraph, rows: int, copies: tf.Tensor) -> tf.Tensor:
    """The batch has `rows` rows if it is fixed. `copies` is their number in a run."""
    places = _CopyPlaces(graph, rows)
    sums = places.sums()
    own = {**sums, **_counts(graph, places, sums)}
    if fixed_rows(graph):
        warn_of_scaling(graph, rows, but=own)
    tail = graph.descendants(list(own), _reads_values)
    powers: Dict[Node, Power] = {}

    def power_of(node: Node) -> Power:
        operands = [
            powers.get(each, 0)
            for each in _operands(node)
            if each in powers or not (each in tail or is_zero(behind(each)))
        ]
        if not operands and node not in own:  # a loop's total that is still zero
            return _UNREACHED
        found = _joint_power(node, operands)
        return None if found is None else found + own.get(node, 0)

    _settle(graph, tail, powers, power_of)
    if powers.get(graph.root, 0) == 0:
        return graph.root.tensor
    again = reachable([graph.root], lambda n: _operands(n) if powers.get(n, 0) is None else [])
    alone: Dict[Node, tf.Tensor] = {}
    for node in sorted(again, key=lambda each: each.position):
        tensor, power = node.tensor, powers.get(node, 0)
        if power is None:
            is_plain = node.is_its_op and node.kind != UNKNOWN and not has(node, Trait.JOIN)
            if not (is_plain and graph.is_top_level(node)) or node.op.op_def.is_stateful:
                raise _unknown(node, rows)
            copy = copy_op(node.op, [alone.get(each, each.tensor) for each in node.inputs])
            tensor, power = copy.outputs[tensor.value_index], own.get(node, 0)
        if power:
            divisor = tf.cast(copies, tf.float64) ** power
            tensor = tf.cast(tf.cast(tensor, tf.float64) / divisor, tensor.dtype)
        alone[node] = tensor
    with tf.control_dependencies([graph.root.op]):  # what the loss waits for still runs
        return tf.identity(alone[graph.root])


class _CopyPlaces:
    """Follows axis 0 of the inputs forward. Where no record says how it passes, sizes have to."""

    def __init__(self, graph: ForwardGraph, rows: int) -> None:
        self._graph, self.rows, inputs = graph, rows, graph.inputs or []
        self.sizes = {rows, *(likely(node.dims[0]) for node in inputs if node.dims)}
        self.found: Dict[Node, Places] = dict.fromkeys(inputs, frozenset([0]))
        _settle(graph, graph.descendants(inputs, _reads_values) - {*inputs}, self.found, self._of)

    def axes(self, node: Node) -> List[int]:
        return [each for each in self.found.get(node, ()) if isinstance(each, int)]

    def sums(self) -> Dict[Node, float]:
        """Return the nodes that add the copies up, each with the power that this gives it."""
        graph, found = self._graph, {}
        # The examples are separate, so what reaches their rows was no sum over them.
        certain = [node for node in self.found if len(self.axes(node)) == len(self.found[node])]
        in_model = reachable(certain, lambda node: [n for n in _operands(node) if n.rank != 0])
        for node in ancestors_of([graph.root]):
            is_reduced = [
                isinstance(place, int) and self._passed(node, index, place) == {_REDUCED}
                for index, operand in enumerate(node.inputs)
                if self.axes(operand) and _reads_values(node, index)
                for place in self.found[operand]
            ]
            usual = int(has(node, Trait.SUMS)) if has(node, Trait.SUMS | Trait.REDUCES) else None
            power = _POWERS_OF_REDUCTIONS.get(record_of(node).types, usual)
            if any(is_reduced) and power != 0 and node not in in_model:
                if power is None or not all(is_reduced):
                    raise _unknown(node, self.rows)
                found[node] = power
        return {**found, **dict.fromkeys(self._picked_terms(), 1)}

    def _picked_terms(self) -> List[Node]:
        """Return the terms of a loss that takes the examples one by one, and adds them."""

        def terms(node: Node) -> List[Node]:
            picked = [each for each in _operands(node) if _PICKED in self.found.get(each, ())]
            is_scaled = len(picked) == 1 or not is_a(node, MUL, DIV, REAL_DIV)
            is_sum = _is_linear(node) and is_scaled and all(each.rank == 0 for each in picked)
            return picked if is_sum else []

        graph = self._graph
        if _PICKED not in self.found.get(graph.root, ()):
            return []
        found = [node for node in reachable([graph.root], terms) if not terms(node)]
        if len(found) == 1 and graph.is_top_level(found[0]):
            raise _unknown(found[0], self.rows)
        return found

    def _of(self, node: Node) -> Places:
        given = [
            frozenset().union(*(self._passed(node, index, at) for at in self.found.get(each, ())))
            for index, each in enumerate(node.inputs)
            if _reads_values(node, index)
        ]
        on_axes = [each for each in given if each - {_REDUCED, _PICKED}]
        return (on_axes and frozenset.intersection(*on_axes)) or frozenset().union(*given)

    def _passed(self, node: Node, index: int, place: Any) -> Set[Any]:
        signature, operand = node.signature, node.inputs[index]
        labels = (signature and signature.inputs[index]) or ()
        new = [
            axis
            for axis in range(node.rank or 0)
            if node.label_of(axis) is None or node.label_of(axis) not in labels
        ]
        if not isinstance(place, int):
            is_stacked = place == _PICKED and has(node, Trait.PICKS | Trait.ARRAY)
            stacked = {axis for axis in new if likely(node.dims[axis]) in self.sizes}  # type: ignore[index]
            return stacked if stacked and is_stacked else {place}
        label = labels[place] if place < len(labels) else None
        if signature and label is not None and label in signature.output:
            return {signature.output.index(label)}
        is_reduction = has(node, Trait.REDUCES | Trait.SUMS) and not record_of(node).tracing.places
        if node.rank == 0 and not signature or (is_reduction and label is not None):
            return {_REDUCED}
        if node.dims is None:
            return {place}
        # An axis that is as long as the batch comes first, and then one that is a multiple of it.
        sizes = {axis: likely(node.dims[axis]) for axis in new}
        exact = {axis for axis, size in sizes.items() if size in self.sizes}
        fitting = exact or {
            axis
            for axis, size in sizes.items()
            if not isinstance(size, int) or not size % self.rows
        }
        if node.kind == UNKNOWN and place in fitting:
            return {place}
        if fitting and not exact and has(node, Trait.KEEPS_ORDER) and operand.dims:
            starts = {axis: product(operand.dims[:place], node.dims[:axis]) for axis in fitting}
            return {
                max((axis for axis in fitting if is_whole(likely(starts[axis]))), default=place)
            }
        is_cut = node.rank == operand.rank and place in new and node.dims[place] != 1
        lost: Any = _PICKED if signature else _REDUCED
        return fitting or {place if is_cut else lost}


def _counts(graph: ForwardGraph, places: _CopyPlaces, sums: Iterable[Node]) -> Dict[Node, float]:
    """Return the numbers that count the copies, as the one that makes a mean of a sum does.

    TensorFlow makes constants of static sizes, so only their value and their use tell them.
    """

    def around(nodes: List[Node]) -> Set[Node]:
        before = reachable(nodes, lambda n: _operands(n) if n in nodes or _is_linear(n) else [])
        return {*before, *graph.descendants(nodes, lambda node, _: _is_linear(node))}

    near_sums = around(list(sums))
    near = near_sums | around([node for node, at in places.found.items() if _REDUCED in at])
    sizes = places.sizes | {
        likely(product(node.dims[:end]))
        for node in [*near, *(graph.inputs or ())]
        for axis in places.axes(node)
        for end in range(axis + 1, (node.rank or 0) + 1)
        if node.dims
    }
    found: Dict[Node, float] = {}

    def factors(node: Node, is_by_a_sum: bool) -> List[Node]:
        source, counted = behind(node, Trait.KEEPS_ORDER), None
        literal = constant_in(source) if is_by_a_sum and source.tensor.dtype.is_floating else None
        if source.is_known and source.value.size == 1:
            counted = source.value.item()
        elif is_a(source, SUM) and source.inputs[0].dims and is_uniform(source.inputs[0]):
            counted = product(source.inputs[0].dims)
        elif literal is not None and 0 < literal < 0.5:  # half of a squared error is no mean
            inverse = round(1 / float(literal))
            if inverse in sizes and math.isclose(inverse * literal, 1, rel_tol=1e-4):
                found[node] = -1
        else:
            counted = literal
        if counted is not None and likely(counted) in sizes:
            found[node] = 1
        return source.inputs if has(source, Trait.ELEMENTWISE) and counted is None else []

    for node in filter(lambda each: is_a(each, MUL, DIV, REAL_DIV), near):
        numbers = [each for each in node.inputs if each.rank == 0 and each not in places.found]
        reachable(numbers, lambda each, at=node: factors(each, at in near_sums))  # type: ignore[misc]
    return found


def _joint_power(node: Node, operands: List[Power]) -> Power:
    if None in operands or not any(operands):
        return None if None in operands else 0
    if is_a(node, DIV, REAL_DIV):
        return operands[0] - operands[-1]  # type: ignore[operator]
    if is_a(node, MUL):
        return sum(operands)  # type: ignore[arg-type]
    is_linear = has(node, Trait.LINEAR | Trait.PICKS | Trait.ARRAY | _MOVES)
    return operands[0] if is_linear and len(set(operands)) == 1 else None


def _settle(
    graph: ForwardGraph, nodes: Set[Node], found: Dict[Node, Any], of: Callable[[Node], Any]
) -> None:
    """Work out `found[node] = of(node)`, which takes a loop's nodes several times."""
    visits: Dict[Node, int] = collections.defaultdict(int)

    def visit(node: Node) -> List[Node]:
        visits[node] += 1
        value = of(node)
        if value in (_UNREACHED, found.get(node, _UNREACHED)) or visits[node] > _MOST_VISITS:
            return []
        found[node] = value
        return [each for each in graph.readers(node) if each in nodes]

    solve(nodes, visit, lambda node: node.position)


def _reads_values(node: Node, index: int) -> bool:
    return carries_values(node, index) and not (node.chooses(index) or has(node, Trait.READS_SHAPE))


def _operands(node: Node) -> List[Node]:
    return [each for index, each in enumerate(node.inputs) if _reads_values(node, index)]


def _is_linear(node: Node) -> bool:
    return has(node, _MOVES) or (has(node, Trait.LINEAR) and has(node, Trait.ELEMENTWISE))


def _unknown(node: Node, rows: int) -> UnknownScale:
    return UnknownScale(
        f"The loss takes exactly {rows} examples and has to run each alone, in a batch of copies. "
        f"Whether {node} then gives the example's own value or a multiple of it cannot be told. "
        "Pass the losses before they are reduced, as a vector with an entry for each example, or "
        "leave the batch size None."
    )
