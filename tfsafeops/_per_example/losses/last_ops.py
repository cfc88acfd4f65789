"""The last ops of a scalar loss, built again as if each example were a batch of its own."""

from typing import Dict, List, Optional, Set

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.sources import brings_data, carries_values, is_source, may_hold_batch
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.copying import Copier
from tfsafeops._graph.layout import Layout, unified
from tfsafeops._graph.node import Node, dims, shaped_like, sizes_for
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.shapes import as_matrix, reshaped, row_sums, sizes_of
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import of_symbol, symbols
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.placing import is_distinct
from tfsafeops._ops.record import Trait, has, is_a
from tfsafeops._ops.reshapes import EXPAND_DIMS, PACK, SQUEEZE
from tfsafeops._per_example.losses.batch_sizes import BatchSizes
from tfsafeops._per_example.losses.locating import ExampleLocator
from tfsafeops._per_example.losses.one_example import (
    BY_HAND,
    ENTRY_BY_ENTRY,
    Dependence,
    ExampleValues,
    is_reshape,
    no_rule,
    rebuilt,
    refusal,
    stacked,
)
from tfsafeops._per_example.losses.rebuilding import with_numbers
from tfsafeops._tf import tf
from tfsafeops.errors import Error, UnsupportedGraphError


class LossSplitter:
    """Takes each example's rows where they are still apart, and builds the rest on those."""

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
        self._values: Dict[Node, ExampleValues] = {}
        self._of_sizes: Set[Node] = set()  # which are built again even where they have a layout
        self._copier = Copier({})
        self._layouts: Dict[Node, Layout] = {}  # of what is built again

    def losses(self) -> tf.Tensor:
        root = self._graph.root
        rows = [node for node in self._in_order([root]) if not self._is_rebuilt(node)]
        model = set(reachable([node for node in rows if node in self._locator.layouts], _values_of))
        self._copier = with_numbers(self._graph, self._numbers_in(model), model)
        self._build([root])
        # An assertion on the loss, or an update that it waits for, still runs.
        with tf.control_dependencies([self._copier.tensor(root.tensor).op]):
            return tf.reshape(stacked(self.count, self._values[root]), [self.count])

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
        of_values = graph.computed_from(varying)
        self._of_sizes = {
            node
            for node in self._of_batch - of_values
            if node.inputs and node.is_its_op and graph.is_top_level(node)
        }
        read = self._of_sizes & counts & model
        wanted = [node for node in graph.nodes if node in read and node.rank == 0]
        wanted = [node for node in wanted if node.tensor.dtype.is_floating]
        self._build(wanted)
        values = ((node, self._values[node]) for node in wanted)
        found = {node: own.tensor for node, own in values if own.dependence is Dependence.SHARED}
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
            except Error:
                raise
            except ValueError:  # an operand has a size of the batch that is not known as one
                raise no_rule(node) from None

    def _note_layout(self, node: Node) -> None:
        """Refuse an op that pairs each example with others, as `x[:, None] - x[None]` does."""
        if node in self._locator.layouts:
            return
        found = []
        for index, operand in enumerate(node.inputs):
            own = self._locator.layouts.get(operand) or self._layouts.get(operand)
            axis = node.axis_ahead(index, own.axis) if own else None
            if own and axis is not None:
                found.append(own._replace(axis=axis))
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
            if node.rank and has(node, ENTRY_BY_ENTRY) and self._is_last(node):
                numbers = [each for each in node.inputs if each.rank == 0]
                if found.intersection(node.inputs) or self._of_batch.intersection(numbers):
                    found.add(node)
        return found

    def _is_rebuilt(self, node: Node) -> bool:
        """Say whether the values of `node` are made of those of its operands."""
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
            is_plain = has(node, ENTRY_BY_ENTRY | Trait.REDUCES)
            is_plain |= is_a(node, EXPAND_DIMS, PACK, SQUEEZE)
            if found is None or is_plain or is_reshape(node):
                return True
        raise refusal(found) if found else no_rule(node)

    def _counted(self, node: Node) -> Optional[Node]:
        """Return the op that lists a mask's entries, if `node` is a multiple of their number."""
        size = node.value[()] if node.is_known and not node.rank else 0
        is_one = list(symbols(size).values()) == [1]
        return self._locator.chooser(of_symbol(*symbols(size))) if is_one else None

    def _value(self, node: Node) -> ExampleValues:
        if node not in self._of_batch:
            return ExampleValues(node.tensor, Dependence.SHARED)
        if node in self.sizes.constants:
            return ExampleValues(self.sizes.for_one_example(node), Dependence.SHARED)
        where = self._counted(node)
        if where is not None:
            count = row_sums(tf.cast(self._rows(where.inputs[0]), node.tensor.dtype))
            return ExampleValues(count * int(node.value[()].coefficient), Dependence.STATISTIC)
        if self._is_rebuilt(node):
            return rebuilt(node, [self._values[operand] for operand in node.inputs], self.count)
        if self._locator.layouts[node].items is not None:
            return self._items(node)
        return ExampleValues(self._rows(node), Dependence.ROWS)

    def _rows(self, node: Node, tensor: Optional[tf.Tensor] = None) -> tf.Tensor:
        """Stack each example's part of `node`, or of a `tensor` that starts with its axes."""
        layout = self._locator.locate(node)
        if node.dims is None:
            raise UnknownAxes
        if not isinstance(layout, Layout) or layout.items:
            raise refusal(layout) if isinstance(layout, GraphFinding) else no_rule(node)
        unfolding = self._examples.unfolding(node, layout)
        whole = self._tensor_of(node) if tensor is None else tensor
        return self._examples.each_alone(whole, unfolding)

    def _items(self, node: Node) -> ExampleValues:
        where, layout = self._locator.chooser(dims(node)[0]), self._locator.layouts[node]
        if where is not None:
            return self._put_back(node, where)
        items = layout.items
        if not (items and items.within.is_plain and layout[:3] == (0, 1, 1)) or is_distinct(layout):
            raise no_rule(node)
        owners = tf.reshape(items.listing.places(), [-1])
        return ExampleValues(self._tensor_of(node), Dependence.ROWS, owners=owners)

    def _put_back(self, node: Node, where: Node) -> ExampleValues:
        """Return the entries that a mask chose, each in its old place."""
        flags, rest = where.inputs[0], sizes_for(node)[1:]
        shape = [tf.cast(n, tf.int64) if tf.is_tensor(n) else n for n in sizes_for(flags) + rest]
        whole = tf.scatter_nd(where.tensor, self._tensor_of(node), shape)
        whole.set_shape([*flags.static_shape, *node.static_shape[1:]])
        chosen = as_matrix(self._rows(flags))
        stack = reshaped(self._rows(flags, whole), [self.count, sizes_of(chosen)[1], *rest])
        return ExampleValues(stack, Dependence.ROWS, chosen)


def _values_of(node: Node) -> List[Node]:
    return [] if has(node, Trait.READS_SHAPE) else node.inputs
