"""The last ops of a scalar loss, built again as if each example were a batch of its own."""

import collections
import enum
import functools
from typing import Any, Dict, List, NamedTuple, Optional, Set

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.sources import brings_data, carries_values, is_source, may_hold_batch
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.copying import Copier, copy_op
from tfsafeops._graph.layout import Layout, unified
from tfsafeops._graph.node import Node, axes, dims, output_labels, shaped_like, sizes_for
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.shapes import as_matrix, reshaped, row_sums, sizes_of
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import of_symbol, symbols
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.elementwise import ADD_N
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import Trait, first, has, is_a, record_of
from tfsafeops._ops.reshapes import EXPAND_DIMS, PACK, SQUEEZE
from tfsafeops._ops.sources import constant_in, is_zero
from tfsafeops._per_example.losses.batch_sizes import BatchSizes
from tfsafeops._per_example.losses.locating import ExampleLocator
from tfsafeops._per_example.losses.rebuilding import with_numbers
from tfsafeops._tf import tf
from tfsafeops.errors import ExamplesMixError, UnsupportedGraphError

BY_HAND = "Pass the losses before they are reduced, with the examples on axis 0."
SIZE_OF_ONE = "size_of_one_example"
_ENTRY_BY_ENTRY = Trait.ELEMENTWISE | Trait.IDENTITY | Trait.SELECTS


class _Role(enum.IntEnum):
    SHARED = enum.auto()  # it is the same for each example, as weights and sizes are
    ROWS = enum.auto()  # the original has a part for each example
    SCALED = enum.auto()  # and a statistic multiplies it, as it might have after the sum
    STATISTIC = enum.auto()  # the original is reduced across the examples


class _Value(NamedTuple):
    """Unless it is shared, `tensor` has the examples on one more axis, in front."""

    tensor: tf.Tensor
    role: _Role
    chosen: Optional[tf.Tensor] = None  # along its next axis, the entries that a mask has left
    owners: Optional[tf.Tensor] = None  # with these, `tensor` is the original's list of items


def refusal(finding: GraphFinding) -> ExamplesMixError:
    error: Any = ExamplesMixError(
        "per_example_losses needs a loss that joins the examples only in its last reductions, and "
        f"that is not proved: {finding} If the examples are not on axis 0 of the inputs, pass "
        "examples and axis."
    )
    error.finding = finding  # which a private call words in its own way
    return error


class LossSplitter:
    def __init__(self, graph: ForwardGraph, locator: ExampleLocator) -> None:
        self._graph, self._locator = graph, locator
        fed = [node for node in graph.nodes if may_hold_batch(node, locator.batch)]
        self._of_batch = self._reached([*locator.inputs, *(n for n in fed if n.dims != ())])
        self.sizes = self._located()
        if locator.add_drawn(self.sizes.drawn_for_examples()):
            self.sizes = self._located()
        self._scaled, batch = self._scaled_rows(), locator.batch
        leader = locator.leader
        if leader not in locator.layouts:
            leader = next((each for each in locator.inputs if each in locator.layouts), leader)
        self.count = batch if isinstance(batch, int) else tf.shape(leader.tensor)[locator.axis]
        self._examples = Examples(batch, self.count)
        self._values: Dict[Node, _Value] = {}
        self._of_sizes: Set[Node] = set()  # which are built again even where they have a layout
        self._copier = Copier({})
        self._layouts = collections.ChainMap({}, locator.layouts)  # also of what is built again

    def losses(self) -> tf.Tensor:
        root = self._graph.root
        rows = [node for node in self._in_order([root]) if not self._is_rebuilt(node)]
        model = set(reachable([node for node in rows if node in self._locator.layouts], _values_of))
        self._copier = with_numbers(self._graph, self._numbers_in(model), model)
        self._build([root])
        # An assertion on the loss, or an update that it waits for, still runs.
        with tf.control_dependencies([self._copier.tensor(root.tensor).op]):
            return tf.reshape(self._stack(self._values[root]), [self.count])

    def _located(self) -> BatchSizes:
        """Labels and masks that are constants are known as such only once the losses are found."""
        locator = self._locator
        for node in reversed(self._graph.nodes):
            if has(node, Trait.REDUCES) and node not in locator.layouts and self._is_last(node):
                for operand in node.inputs:
                    if operand in self._of_batch:
                        locator.locate(operand)
        sizes = BatchSizes(self._graph, locator)
        self._of_batch |= self._reached([*locator.layouts, *sizes.constants])
        return sizes

    def _numbers_in(self, model: Set[Node]) -> Dict[Node, tf.Tensor]:
        """Return what one example would make of the real numbers that the batch's size decides."""
        graph = self._graph
        counts = graph.descendants(
            list(filter(self.sizes.holds_count, graph.nodes)),
            lambda node, index: carries_values(node, index) and not node.is_known,
        )
        varying = [
            node
            for node in self._of_batch - set(self.sizes.constants)
            if is_source(node) or brings_data(node) or node.op.op_def.is_stateful
        ]
        of_values = graph.descendants(varying, lambda node, _: not has(node, Trait.READS_SHAPE))
        self._of_sizes = {
            node
            for node in self._of_batch - of_values
            if node.inputs and node.is_its_op and graph.is_top_level(node)
        }
        read = self._of_sizes & counts & model
        wanted = [
            n for n in graph.nodes if n in read and n.rank == 0 and n.tensor.dtype.is_floating
        ]
        self._build(wanted)
        found = {n: self._values[n].tensor for n in wanted if self._values[n].role is _Role.SHARED}
        self._of_sizes = set()
        for node in self.sizes.means if isinstance(self.count, int) else ():
            if node in self._locator.layouts:
                found[node.inputs[1]] = node.inputs[1].tensor / self.count
        return found

    def _in_order(self, wanted: List[Node]) -> List[Node]:
        def edges(node: Node) -> list:
            return [(each, False) for each in node.inputs] if self._is_rebuilt(node) else []

        return sources_first(wanted, edges)

    def _build(self, wanted: List[Node]) -> None:
        for node in self._in_order(wanted):
            try:
                self._values[node] = self._value(node)
                self._note_layout(node)
            except UnknownAxes:
                raise UnsupportedGraphError(
                    f"per_example_losses cannot take {node} apart, since a rank or an axis is "
                    f"unknown until run time; set_shape may help. {BY_HAND}"
                ) from None

    def _note_layout(self, node: Node) -> None:
        """Refuse an op that pairs each example with others, as `x[:, None] - x[None]` does."""
        if node in self._locator.layouts or node.signature is None:
            return
        found = []
        for index, labels in node.signature.inputs.items():
            own = self._layouts.get(node.inputs[index])
            label = labels[own.axis] if own and labels else None
            if own and label is not None and label in node.signature.output:
                found.append(own._replace(axis=node.signature.output.index(label)))
        if not all(unified(found[0], each) for each in found[1:]):
            raise refusal(findings.mixing("{} pairs each example with others", node))
        if found:
            self._layouts[node] = found[0]

    def _tensor_of(self, node: Node) -> tf.Tensor:
        return shaped_like(node, self._copier.tensor(node.tensor))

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
        if node not in self._of_batch or node in self.sizes.constants or self._counted(node):
            return False
        if node in self._of_sizes:
            return True
        found = self._locator.locate(node)
        if isinstance(found, Layout):
            return node in self._scaled
        has_state = node.op.op_def.is_stateful and not has(node, Trait.ELEMENTWISE)  # or a check
        is_pure = not (has_state or has(node, Trait.FED | Trait.JOIN))
        if node.signature and is_pure and self._graph.is_top_level(node):
            is_plain = has(node, _ENTRY_BY_ENTRY | Trait.REDUCES)
            is_plain |= is_a(node, EXPAND_DIMS, PACK, SQUEEZE)
            if found is None or is_plain or _is_reshape(node):
                return True
        raise refusal(found) if found else _no_rule(node)

    def _counted(self, node: Node) -> Optional[Node]:
        """Return the op that lists a mask's entries, if `node` is a multiple of their number."""
        size = node.value[()] if node.is_known and not node.rank else 0
        is_one = list(symbols(size).values()) == [1]
        return self._locator.chooser(of_symbol(*symbols(size))) if is_one else None

    def _value(self, node: Node) -> _Value:
        if node not in self._of_batch:
            return _Value(node.tensor, _Role.SHARED)
        if node in self.sizes.constants:
            return self._static_size(node)
        where = self._counted(node)
        if where is not None:
            count = row_sums(tf.cast(self._rows(where.inputs[0]), node.tensor.dtype))
            return _Value(count * int(node.value[()].coefficient), _Role.STATISTIC)
        if not self._is_rebuilt(node):
            has_items = self._locator.layouts[node].items is not None
            return self._items(node) if has_items else _Value(self._rows(node), _Role.ROWS)
        parts = [self._values[operand] for operand in node.inputs]
        roles = {part.role for part in parts}
        if any(part.owners is not None for part in parts):
            return _Value(self._pooled(node, parts[0]), _Role.STATISTIC)
        if has(node, Trait.READS_SHAPE) and len(parts) == 1 and roles != {_Role.SHARED}:
            if parts[0].chosen is not None:
                raise _no_rule(node)
            own = sizes_of(parts[0].tensor, [0, *_shape(parts[0])])[1:]
            sizes = tf.convert_to_tensor(own, tf.int32, name=SIZE_OF_ONE)
            sizes = sizes if node.rank else tf.reduce_prod(sizes, 0)
            return _Value(tf.cast(sizes, node.tensor.dtype), _Role.SHARED)
        if roles == {_Role.SHARED}:
            return _Value(_copy(node, [part.tensor for part in parts]), _Role.SHARED)
        role = _role_of(node, parts)
        if has(node, Trait.REDUCES):
            return _Value(self._reduced(node, parts), _Role.STATISTIC)
        chosen = next((part.chosen for part in parts if part.chosen is not None), None)
        return _Value(self._combined(node, parts), role, chosen)

    def _rows(self, node: Node, tensor: Optional[tf.Tensor] = None) -> tf.Tensor:
        """Stack each example's part of `node`, or of a `tensor` that starts with its axes."""
        layout = self._locator.locate(node)
        if node.dims is None:
            raise UnknownAxes
        if not isinstance(layout, Layout) or layout.items:
            raise refusal(layout) if isinstance(layout, GraphFinding) else _no_rule(node)
        unfolding = self._examples.unfolding(node, layout)
        return self._examples.each_alone(
            self._tensor_of(node) if tensor is None else tensor, unfolding
        )

    def _items(self, node: Node) -> _Value:
        where, layout = self._locator.chooser(dims(node)[0]), self._locator.layouts[node]
        if where is not None:
            return self._put_back(node, where)
        items = layout.items
        if not (items and items.within.is_plain and layout[:3] == (0, 1, 1)) or is_distinct(layout):
            raise _no_rule(node)
        return _Value(
            self._tensor_of(node), _Role.ROWS, owners=tf.reshape(items.listing.places(), [-1])
        )

    def _pooled(self, node: Node, items: _Value) -> tf.Tensor:
        """Reduce each example's items."""

        def total(terms: tf.Tensor) -> tf.Tensor:
            return tf.unsorted_segment_sum(row_sums(terms), items.owners, self.count)

        record = record_of(node)
        if node.rank != 0 or not record.of_sums:
            raise _no_rule(node)
        return record.of_sums(items.tensor, total)

    def _put_back(self, node: Node, where: Node) -> _Value:
        """Return the entries that a mask chose, each in its old place."""
        flags, rest = where.inputs[0], sizes_for(node)[1:]
        shape = [
            tf.cast(size, tf.int64) if tf.is_tensor(size) else size
            for size in sizes_for(flags) + rest
        ]
        whole = tf.scatter_nd(where.tensor, self._tensor_of(node), shape)
        whole.set_shape([*flags.static_shape, *node.static_shape[1:]])
        chosen = as_matrix(self._rows(flags))
        stack = reshaped(self._rows(flags, whole), [self.count, sizes_of(chosen)[1], *rest])
        return _Value(stack, _Role.ROWS, chosen)

    def _static_size(self, node: Node) -> _Value:
        sizes, is_filled, is_clear = self.sizes.constants[node]
        if not is_clear:
            raise UnsupportedGraphError(
                f"per_example_losses cannot tell whether {node} is a size of the batch, since "
                "static sizes become constants. Leave the batch size None, or use tf.reduce_mean."
            )
        if is_filled:
            value = constant_in(node)
            value = tf.reshape(node.tensor, [-1])[0] if value is None else value
            return _Value(tf.fill(sizes, tf.cast(value, node.tensor.dtype)), _Role.SHARED)
        return _Value(tf.constant(sizes, node.tensor.dtype, name=SIZE_OF_ONE), _Role.SHARED)

    def _reduced(self, node: Node, parts: List[_Value]) -> tf.Tensor:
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

    def _combined(self, node: Node, parts: List[_Value]) -> tf.Tensor:
        if is_a(node, PACK):
            axis = node.attr("axis")
            return tf.stack(list(map(self._stack, parts)), axis + (axis >= 0))
        if _is_reshape(node) and parts[0].role is _Role.STATISTIC:
            return tf.reshape(parts[0].tensor, [self.count, *node.static_shape])
        if is_a(node, EXPAND_DIMS, SQUEEZE) and node.label_of(0) == 0:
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
            if part.role is _Role.SHARED or len(_shape(part)) == rank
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

    def _stack(self, part: _Value) -> tf.Tensor:
        if part.role is not _Role.SHARED:
            return part.tensor
        return tf.broadcast_to(part.tensor, [self.count, *sizes_of(part.tensor, _shape(part))])


def _role_of(node: Node, parts: List[_Value]) -> _Role:
    """Refuse a statistic that reaches the examples, unless it only scales their sum."""
    roles = [part.role for part in parts]
    has_rows = _Role.ROWS in roles or _Role.SCALED in roles
    tainted = [at for at, role in enumerate(roles) if role > _Role.ROWS]
    if not (has_rows and tainted):
        return max(roles)
    assert node.signature is not None
    keeps_zero, indices = record_of(node).lengths.keeps_zero, list(node.signature.inputs)
    is_number = roles[tainted[0]] is _Role.SCALED or not node.inputs[tainted[0]].rank
    is_factor = keeps_zero and keeps_zero([at in tainted for at in indices])
    is_divisor = keeps_zero is first and [roles[at] for at in tainted] == [_Role.STATISTIC]
    is_linear = has(node, Trait.LINEAR) and (is_factor or is_divisor)
    if has(node, Trait.SELECTS) and tainted[0]:
        is_linear = is_zero(node.inputs[3 - tainted[0]])
    if len(tainted) == 1 and is_number and is_linear:
        return _Role.SCALED
    raise refusal(findings.mixing("{} hands a statistic of the whole batch to each example", node))


def _shape(part: _Value) -> List[Optional[int]]:
    """Return the static shape for one example."""
    if part.tensor.shape.ndims is None:
        raise UnknownAxes
    return part.tensor.shape.as_list()[part.role is not _Role.SHARED :]


def _is_reshape(node: Node) -> bool:
    shapes = [each.tensor.shape for each in (node, *node.inputs[:1])]
    only_moves = has(node, Trait.KEEPS_ORDER) and not has(node, _ENTRY_BY_ENTRY)
    sizes = [shape.num_elements() for shape in shapes]
    return only_moves and sizes[0] is not None and sizes[0] == sizes[1]


def _copy(node: Node, inputs: List[tf.Tensor]) -> tf.Tensor:
    try:
        return copy_op(node.op, inputs).outputs[node.tensor.value_index]
    except ValueError:  # some operand has a size of the batch that is not known as one
        raise _no_rule(node) from None


def _values_of(node: Node) -> List[Node]:
    return [] if has(node, Trait.READS_SHAPE) else node.inputs


def _no_rule(node: Node) -> UnsupportedGraphError:
    why = "works on the batch as a whole" if node.dims is not None else "needs a static rank"
    return UnsupportedGraphError(
        f"per_example_losses has no rule for {node}, which {why}. {BY_HAND}"
    )
