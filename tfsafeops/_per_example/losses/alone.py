"""The last ops of a scalar loss, built again as if each example were a batch of its own."""

import enum
import functools
from typing import Any, Dict, List, NamedTuple, Optional, Set

from tfsafeops._analysis.sources import brings_data, is_source, may_hold_batch
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, axes, dims, output_labels, sizes_for, tensor_of
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.shapes import as_matrix, reshaped, row_sums, sizes_of
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import of_symbol, symbols
from tfsafeops._ops.elementwise import ADD_N
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import Trait, first, has, is_a, record_of
from tfsafeops._ops.reshapes import PACK
from tfsafeops._ops.sources import constant_in, is_zero
from tfsafeops._per_example.losses.folded import (
    folded_sizes,
    gradients_of_means,
    readers_of_the_size,
)
from tfsafeops._per_example.losses.locating import Locator
from tfsafeops._tf import op_gradients, tf
from tfsafeops.errors import ExamplesMixError, UnsupportedGraphError

BY_HAND = "Pass the losses before they are reduced, with the examples on axis 0."
_ENTRY_BY_ENTRY = Trait.ELEMENTWISE | Trait.IDENTITY | Trait.SELECTS


class _Kind(enum.IntEnum):
    SHARED = enum.auto()  # it is the same for each example, as weights and sizes are
    ROWS = enum.auto()  # the original has a part for each example
    SCALED = enum.auto()  # and a statistic multiplies it, as it might have after the sum
    STATISTIC = enum.auto()  # the original is reduced across the examples


class _Part(NamedTuple):
    """Unless it is shared, `tensor` has the examples on one more axis, in front."""

    tensor: tf.Tensor
    kind: _Kind
    chosen: Optional[tf.Tensor] = None  # along its next axis, the entries that a mask has left
    owners: Optional[tf.Tensor] = None  # with these, `tensor` is the original's list of items


def refusal(reason: str) -> ExamplesMixError:
    return ExamplesMixError(
        "per_example_losses needs a loss that joins the examples only in its last reductions, and "
        f"that is not proved: {reason}. If the examples are not on axis 0 of the inputs, pass "
        "examples and axis."
    )


class Alone:
    def __init__(self, graph: ForwardGraph, locator: Locator) -> None:
        self._graph, self._locator = graph, locator
        fed = [node for node in graph.nodes if may_hold_batch(node, locator.batch)]
        self._of_batch = self._reached([*locator.inputs, *(n for n in fed if n.dims != ())])
        # Labels and masks that are constants are known as such only once the losses are located.
        for node in reversed(graph.nodes):
            if has(node, Trait.REDUCES) and node not in locator.layouts and self._is_last(node):
                for operand in node.inputs:
                    if operand in self._of_batch:
                        locator.locate(operand)
        batch = locator.batch
        self._folded = folded_sizes(graph, locator.layouts, batch) if isinstance(batch, int) else {}
        self._of_batch |= self._reached([*locator.layouts, *self._folded])
        self.size_readers = readers_of_the_size(graph, self._folded)
        means = gradients_of_means(graph, locator.layouts, batch)
        self.size_readers += means
        self._divisors = [node.inputs[1] for node in means if node in locator.layouts]
        self._scaled = self._scaled_rows()
        leader = locator.leader
        if leader not in locator.layouts:
            leader = next((each for each in locator.inputs if each in locator.layouts), leader)
        self.count = batch if isinstance(batch, int) else tf.shape(leader.tensor)[locator.axis]
        self._examples = Examples(batch, self.count)
        self._parts: Dict[Node, _Part] = {}
        self._of_sizes: Set[Node] = set()

    def losses(self) -> tf.Tensor:
        self._build([self._graph.root])
        return self._stack(self._parts[self._graph.root])

    def numbers(self) -> Dict[Node, tf.Tensor]:
        """Return what one example would make of each real number that sizes alone decide."""
        varying = [
            node
            for node in self._of_batch - set(self._folded)
            if is_source(node) or brings_data(node) or node.op.op_def.is_stateful
        ]
        of_values = self._graph.descendants(varying, lambda n, _: not has(n, Trait.READS_SHAPE))
        self._of_sizes = {
            node
            for node in self._of_batch - of_values
            if node.inputs and node.is_its_op and self._graph.is_top_level(node)
        }
        wanted = [
            node
            for node in self._graph.nodes
            if node in self._of_sizes and node.rank == 0 and node.tensor.dtype.is_floating
        ]
        self._build(wanted)
        found = {n: self._parts[n].tensor for n in wanted if self._parts[n].kind is _Kind.SHARED}
        if isinstance(self.count, int):
            found.update({each: each.tensor / self.count for each in self._divisors})
        return found

    def _build(self, wanted: List[Node]) -> None:
        def edges(node: Node) -> list:
            operands = node.inputs if self._is_rebuilt(node) else []
            return [(operand, False) for operand in operands]

        for node in sources_first(wanted, edges):
            try:
                self._parts[node] = self._part(node)
            except UnknownAxes:
                raise UnsupportedGraphError(
                    f"per_example_losses cannot take {node} apart, since a rank or an axis is "
                    f"unknown until run time; set_shape may help. {BY_HAND}"
                ) from None

    def _reached(self, sources: List[Node]) -> Set[Node]:
        def follows(node: Node, index: int) -> bool:
            is_rank = has(node, Trait.STATIC) and not has(node, Trait.READS_SHAPE)
            return not is_rank

        return self._graph.descendants(sources, follows)

    def _is_last(self, node: Node) -> bool:
        return node in self._of_batch and self._graph.is_top_level(node)

    def _scaled_rows(self) -> Set[Node]:
        """Return the rows that a number from the batch has scaled, such as its size."""
        found: Set[Node] = set()
        for node in self._graph.nodes:
            if node.rank and has(node, _ENTRY_BY_ENTRY) and self._is_last(node):
                numbers = [each for each in node.inputs if each.rank == 0]
                if found.intersection(node.inputs) or self._of_batch.intersection(numbers):
                    found.add(node)
        return found

    def _is_rebuilt(self, node: Node) -> bool:
        """Say whether the part of `node` is made of those of its operands."""
        if node not in self._of_batch or node in self._folded or self._counted(node):
            return False
        if node in self._of_sizes:
            return True
        found = self._locator.locate(node)
        if isinstance(found, Layout):
            return node in self._scaled
        has_state = node.op.op_def.is_stateful and not has(node, Trait.ELEMENTWISE)  # or a check
        is_pure = not (has_state or has(node, Trait.FED | Trait.JOIN))
        if node.signature and is_pure and self._graph.is_top_level(node):
            is_plain = has(node, _ENTRY_BY_ENTRY | Trait.REDUCES) or is_a(node, PACK)
            is_plain |= node.kind in ("ExpandDims", "Squeeze")
            if found is None or is_plain or _is_reshape(node):
                return True
        raise refusal(found) if found else _no_rule(node)

    def _counted(self, node: Node) -> Optional[Node]:
        """Return the op that lists a mask's entries, if `node` is a multiple of their number."""
        size = node.value[()] if node.is_known and not node.rank else 0
        is_one = list(symbols(size).values()) == [1]
        return self._locator.chooser(of_symbol(*symbols(size))) if is_one else None

    def _part(self, node: Node) -> _Part:
        if node not in self._of_batch:
            return _Part(node.tensor, _Kind.SHARED)
        if node in self._folded:
            return self._folded_size(node)
        where = self._counted(node)
        if where is not None:
            count = row_sums(tf.cast(self._rows(where.inputs[0]), node.tensor.dtype))
            return _Part(count * int(node.value[()].coefficient), _Kind.STATISTIC)
        if not self._is_rebuilt(node):
            has_items = self._locator.layouts[node].items is not None
            return self._items(node) if has_items else _Part(self._rows(node), _Kind.ROWS)
        parts = [self._parts[operand] for operand in node.inputs]
        kinds = {part.kind for part in parts}
        if any(part.owners is not None for part in parts):
            return _Part(self._pooled(node, parts[0]), _Kind.STATISTIC)
        if has(node, Trait.READS_SHAPE) and len(parts) == 1 and kinds != {_Kind.SHARED}:
            if parts[0].chosen is not None:
                raise _no_rule(node)
            own = sizes_of(parts[0].tensor, [0, *_shape(parts[0])])[1:]
            sizes = tf.convert_to_tensor(own, tf.int32)
            sizes = sizes if node.rank else tf.reduce_prod(sizes, 0)
            return _Part(tf.cast(sizes, node.tensor.dtype), _Kind.SHARED)
        if kinds == {_Kind.SHARED}:
            return _Part(_copy(node, [part.tensor for part in parts]), _Kind.SHARED)
        kind = _kind_of(node, parts)
        if has(node, Trait.REDUCES):
            return _Part(self._reduced(node, parts), _Kind.STATISTIC)
        chosen = next((part.chosen for part in parts if part.chosen is not None), None)
        return _Part(self._combined(node, parts), kind, chosen)

    def _rows(self, node: Node, tensor: Optional[tf.Tensor] = None) -> tf.Tensor:
        """Stack each example's part of `node`, or of a `tensor` that starts with its axes."""
        layout = self._locator.locate(node)
        if node.dims is None:
            raise UnknownAxes
        if not isinstance(layout, Layout) or layout.items:
            raise refusal(layout) if isinstance(layout, str) else _no_rule(node)
        unfolding = self._examples.unfolding(node, layout)
        return self._examples.each_alone(tensor_of(node) if tensor is None else tensor, unfolding)

    def _items(self, node: Node) -> _Part:
        where, layout = self._locator.chooser(dims(node)[0]), self._locator.layouts[node]
        if where is not None:
            return self._put_back(node, where)
        items = layout.items
        if not (items and items.within.is_plain and layout[:3] == (0, 1, 1)) or is_distinct(layout):
            raise _no_rule(node)
        return _Part(tensor_of(node), _Kind.ROWS, owners=tf.reshape(items.listing.places(), [-1]))

    def _pooled(self, node: Node, items: _Part) -> tf.Tensor:
        """Reduce each example's items."""

        def total(terms: tf.Tensor) -> tf.Tensor:
            return tf.unsorted_segment_sum(row_sums(terms), items.owners, self.count)

        record = record_of(node)
        if node.rank != 0 or not record.of_sums:
            raise _no_rule(node)
        return record.of_sums(items.tensor, total)

    def _put_back(self, node: Node, where: Node) -> _Part:
        """Return the entries that a mask chose, each in its old place."""
        flags, rest = where.inputs[0], sizes_for(node)[1:]
        shape = [
            tf.cast(size, tf.int64) if tf.is_tensor(size) else size
            for size in sizes_for(flags) + rest
        ]
        whole = tf.scatter_nd(where.tensor, tensor_of(node), shape)
        whole.set_shape([*flags.static_shape, *node.static_shape[1:]])
        chosen = as_matrix(self._rows(flags))
        stack = reshaped(self._rows(flags, whole), [self.count, sizes_of(chosen)[1], *rest])
        return _Part(stack, _Kind.ROWS, chosen)

    def _folded_size(self, node: Node) -> _Part:
        sizes, is_filled, is_clear = self._folded[node]
        if not is_clear:
            raise UnsupportedGraphError(
                f"per_example_losses cannot tell whether {node} is a size of the batch or of "
                "another tensor, since static sizes become constants. Leave the batch size None, "
                "or use tf.reduce_mean."
            )
        if is_filled:
            value = constant_in(node)
            value = tf.reshape(node.tensor, [-1])[0] if value is None else value
            return _Part(tf.fill(sizes, tf.cast(value, node.tensor.dtype)), _Kind.SHARED)
        return _Part(tf.constant(sizes, node.tensor.dtype), _Kind.SHARED)

    def _reduced(self, node: Node, parts: List[_Part]) -> tf.Tensor:
        stack, record = self._stack(parts[0]), record_of(node)
        rank = len(_shape(parts[0]))
        if parts[0].chosen is not None:
            if node.rank or not record.of_sums:
                raise _no_rule(node)
            flags, zero = parts[0].chosen[(..., *[None] * (rank - 1))], tf.zeros([], stack.dtype)
            return record.of_sums(stack, lambda terms: row_sums(tf.where_v2(flags, terms, zero)))
        if len(parts) == 1 and record.of_sums:  # it has no axes to choose
            return record.of_sums(stack, row_sums)
        shifted = [axis + 1 for axis in axes(node.inputs[1], rank)]
        return _copy(node, [stack, tf.constant(shifted, node.inputs[1].tensor.dtype)])

    def _combined(self, node: Node, parts: List[_Part]) -> tf.Tensor:
        if is_a(node, PACK):
            axis = node.attr("axis")
            return tf.stack(list(map(self._stack, parts)), axis + (axis >= 0))
        if _is_reshape(node) and parts[0].kind is _Kind.STATISTIC:
            return tf.reshape(parts[0].tensor, [self.count, *node.static_shape])
        if node.kind in ("ExpandDims", "Squeeze") and node.label_of(0) == 0:
            sizes: Dict[Any, Any] = dict(enumerate(sizes_of(parts[0].tensor)[1:]))
            return tf.reshape(
                parts[0].tensor, [self.count, *(sizes.get(at, 1) for at in output_labels(node))]
            )
        if has(node, Trait.FILLS) and len(parts) == 1:
            return _copy(node, [parts[0].tensor])
        if not has(node, _ENTRY_BY_ENTRY) or len(node.op.inputs) != len(parts):
            raise _no_rule(node)
        rank = max(len(_shape(part)) for part in parts)
        operands = [
            part.tensor
            if part.kind is _Kind.SHARED
            else part.tensor[(slice(None), *[None] * (rank - len(_shape(part))))]
            for part in parts
        ]
        if is_a(node, ADD_N):
            return functools.reduce(tf.add, operands)
        if not has(node, Trait.SELECTS):
            return _copy(node, operands)
        if not has(node, Trait.ELEMENTWISE) and len(_shape(parts[0])) not in (0, rank):
            raise _no_rule(node)
        return tf.where_v2(*operands)

    def _stack(self, part: _Part) -> tf.Tensor:
        if part.kind is not _Kind.SHARED:
            return part.tensor
        return tf.broadcast_to(part.tensor, [self.count, *sizes_of(part.tensor, _shape(part))])


def _kind_of(node: Node, parts: List[_Part]) -> _Kind:
    """Refuse a statistic that reaches the examples, unless it only scales their sum."""
    kinds = [part.kind for part in parts]
    has_rows = _Kind.ROWS in kinds or _Kind.SCALED in kinds
    tainted = [at for at, kind in enumerate(kinds) if kind > _Kind.ROWS]
    if not (has_rows and tainted):
        return max(kinds)
    assert node.signature is not None
    keeps_zero, indices = record_of(node).lengths.keeps_zero, list(node.signature.inputs)
    is_number = kinds[tainted[0]] is _Kind.SCALED or not node.inputs[tainted[0]].rank
    is_factor = keeps_zero and keeps_zero([at in tainted for at in indices])
    is_divisor = keeps_zero is first and [kinds[at] for at in tainted] == [_Kind.STATISTIC]
    is_linear = has(node, Trait.LINEAR) and (is_factor or is_divisor)
    if has(node, Trait.SELECTS) and tainted[0]:
        is_linear = is_zero(node.inputs[3 - tainted[0]])
    if len(tainted) == 1 and is_number and is_linear:
        return _Kind.SCALED
    raise refusal(f"{node} hands a statistic of the whole batch to each example")


def _shape(part: _Part) -> List[Optional[int]]:
    """Return the static shape for one example."""
    if part.tensor.shape.ndims is None:
        raise UnknownAxes
    return part.tensor.shape.as_list()[part.kind is not _Kind.SHARED :]


def _is_reshape(node: Node) -> bool:
    shapes = [each.tensor.shape for each in (node, *node.inputs[:1])]
    only_moves = has(node, Trait.KEEPS_ORDER) and not has(node, _ENTRY_BY_ENTRY)
    sizes = [shape.num_elements() for shape in shapes]
    return only_moves and sizes[0] is not None and sizes[0] == sizes[1]


def _copy(node: Node, inputs: List[tf.Tensor]) -> tf.Tensor:
    return op_gradients.with_inputs(node.op, inputs).outputs[node.tensor.value_index]


def _no_rule(node: Node) -> UnsupportedGraphError:
    why = "works on the batch as a whole" if node.dims is not None else "needs a static rank"
    return UnsupportedGraphError(
        f"per_example_losses has no rule for {node}, which {why}. {BY_HAND}"
    )
