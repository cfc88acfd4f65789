"""Where a size that differs from batch to batch reaches an example's gradient.

A size may make a tensor or a loop longer. It shows where it is read as a number, or where an op
works across such an axis or a loop's result depends on its steps, and no mask hides the rest.
"""

from typing import Any, Dict, Hashable, List, Optional, Tuple

from tfsafeops._analysis.padding import Holds, PaddedPart, lengths_in
from tfsafeops._analysis.picking import placing_of
from tfsafeops._analysis.size_origins import (
    ANY_FED,
    Axis,
    LoopSteps,
    SizeOrigins,
    SizeReading,
    grows,
)
from tfsafeops._analysis.trace import Shared, Trace
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size, symbols
from tfsafeops._ops import flags, loops
from tfsafeops._ops.record import Trait, has, record_of


class SizeReaders:
    """Hands `origins` each size that shows."""

    def __init__(self, trace: Trace, origins: SizeOrigins) -> None:
        self._graph, self._states, self._on_path = trace.graph, trace.states, trace.on_path
        self._batch = trace.batch
        self._show, self._padding = origins.follow, origins.padding

    def examine(self, node: Node) -> None:
        """Follow the sizes that show in the value of `node`."""
        variable, state = loops.variable_of(node), self._states[node]
        if node.is_known or has(node, Trait.READS_SHAPE):
            self._show(node, SizeReading(state.entry if isinstance(state, Shared) else node))
        elif variable is not None and variable.head is not node:
            self._examine_loop(node)
        elif node.signature is None:
            for operand in () if has(node, Trait.FED) else node.inputs:
                self._show(Axis(operand), SizeReading(node))
        elif has(node, Trait.KEEPS_ORDER) and node.signature.inputs == {0: None}:
            self._examine_reshape(node)
        else:
            placing = isinstance(state, Layout) and placing_of(node, state, self._batch)
            for index in node.signature.inputs:
                if not placing or placing.inputs.get(index, state) is not None:
                    self._examine_operand(node, index)
        for shape in record_of(node).lengths.shows(node) if node.signature else ():
            self._show(shape, SizeReading(node, past_examples=True))
        if node is self._graph.root:
            self._examine_loss(node)

    def _examine_loss(self, ys: Node) -> None:
        """All its axes but the first are summed."""
        if ys.dims is None:
            self._show(Axis(ys), SizeReading(ys, past_examples=True))
        for axis, size in enumerate(ys.dims or ()):
            if axis and symbols(size):
                self._show_sum(size, SizeReading(ys), {ys: self._padding.along(ys, axis)}, all)

    def _examine_reshape(self, node: Node) -> None:
        """An axis that is cut up or joined with others moves every entry behind it."""
        is_fixed = node.dims is not None and not self._open_axes(node)
        if is_fixed and isinstance(self._states[node], Layout):
            return  # each example has a fixed number of entries, in order
        before = self._open_axes(node.inputs[0])
        kept = [self._padding.reshaped_axis(node, axis) for axis, _, _ in before]
        changed = [each for each, after in zip(before, kept) if after is None]
        changed += [each for each in self._open_axes(node) if each[0] not in kept]
        for _, size, holds_examples in changed:
            self._show(size, SizeReading(node, past_examples=holds_examples))

    def _examine_operand(self, node: Node, index: int) -> None:
        assert node.signature is not None
        signature, operand, record = node.signature, node.inputs[index], record_of(node)
        if operand.dims is None and has(node, Trait.REDUCES):
            self._show(Axis(operand), SizeReading(node, past_examples=True))
        for axis, size, holds_examples in self._open_axes(operand):
            label, is_kept = node.input_label(index, axis), node.axis_ahead(index, axis) is not None
            is_apart = is_kept and label not in signature.across
            # The padding of a flattened axis is read where its entries are sent to their places.
            is_regrouped = holds_examples and (
                is_kept or not record.tracing.places or has(node, Trait.LISTS)
            )
            if is_apart or is_regrouped or record.lengths.from_start(node, index, axis):
                continue
            reading = SizeReading(node, past_examples=holds_examples)
            if (index, axis) in record.lengths.stops_at:
                lengths = node.inputs[record.lengths.stops_at[index, axis]]
                self._show(size, SizeReading(node, lengths_in(lengths)))
            elif label is not None and not is_kept and has(node, Trait.SUMS):
                self._examine_sum(node, label, size, reading)
            else:
                self._show(size, reading._replace(masked_by=self._ignored_past(node, axis)))

    def _ignored_past(self, node: Node, axis: int) -> Optional[Node]:
        """Return the lengths past which flags make `node` ignore its inputs."""
        mask = flags.ignored_unless(node, axis)
        part = self._padding.along(*mask) if mask else None
        return part.lengths if part and part.holds is Holds.ZERO else None

    def _examine_loop(self, result: Node) -> None:
        last = self._padding.after_loop(result)
        if last is not None and last.holds is Holds.SAME and last.lengths is None:
            return  # the loop only hands it on
        if last is not None and grows(result):
            return  # each step adds an element, so the steps show only where the array's size does
        masked_by = None if last is None else last.lengths or ANY_FED
        self._show(LoopSteps(result), SizeReading(result, masked_by))

    def _examine_sum(self, node: Node, label: Hashable, size: Size, reading: SizeReading) -> None:
        assert node.signature is not None
        parts = {}
        for index, labels in node.signature.inputs.items():
            operand = node.inputs[index]
            sizes = [each for own, each in zip(labels or (), operand.dims or ()) if own == label]
            if any(isinstance(each, int) and each > 1 for each in sizes):
                return  # the other factors must match that static size
            axis = labels.index(label) if labels and label in labels else None
            parts[operand] = self._padding.along(operand, axis)
        self._show_sum(size, reading, parts, record_of(node).lengths.keeps_zero)

    def _show_sum(
        self, size: Size, reading: SizeReading, parts: Dict[Node, PaddedPart], keeps_zero: Any
    ) -> None:
        """The reader sums the products of these operands along an axis of `size`."""
        masks = [part.lengths for part in parts.values() if part.holds is Holds.ZERO]
        if keeps_zero([part.holds is Holds.ZERO for part in parts.values()]):
            return self._show(size, reading._replace(masked_by=masks[0]))
        lengths = {part.lengths for part in parts.values()} - {None}
        is_fixed = all(self._padding.has_no_gradient(*pair) for pair in parts.items())
        is_fixed &= record_of(reading.reader).tracing.places is None  # or padding adds items
        # Terms without a gradient shift the sum, which is harmless if the loss is linear in it.
        if not (is_fixed and len(lengths) < 2 and self._reaches_loss_linearly(reading.reader)):
            self._show(size, reading)
        elif lengths:
            self._show(size, reading._replace(masked_by=lengths.pop()))

    def _reaches_loss_linearly(self, node: Node) -> bool:
        return all(
            self._is_linear_in(reader, index)
            for each in self._graph.descendants([node], self._is_linear_in)
            for reader, index in self._graph.reads_of(each)
            if reader.signature is None or index not in reader.signature.ignored
        )

    def _is_linear_in(self, node: Node, index: int) -> bool:
        """Say whether shifting an input shifts the output by what no weight changes."""
        keeps_zero = record_of(node).lengths.keeps_zero
        operands = list(node.signature.inputs) if node.signature else []
        if not has(node, Trait.LINEAR) or keeps_zero is None or index not in operands:
            return False
        others = [node.inputs[each] for each in operands if each != index]
        is_factor = keeps_zero([each == index for each in operands])
        return keeps_zero is all or (is_factor and self._on_path.isdisjoint(others))

    def _open_axes(self, node: Node) -> List[Tuple[int, Size, bool]]:
        """Return each axis of unknown size, and whether the examples are one factor of it."""
        state = self._states.get(node)
        layout = state if isinstance(state, Layout) else None
        is_exact = layout and isinstance(layout.outer, int) and isinstance(layout.inner, int)
        examples = layout and layout.axis
        return [
            (axis, size, axis == examples)
            for axis, size in enumerate(node.dims or ())
            if symbols(size) and not (is_exact and axis == examples)
        ]
