"""Where a size that differs from batch to batch reaches an example's gradient.

A size may make a tensor or a loop longer. It shows where it is read as a number, or where an op
works across such an axis or a loop's result depends on its steps, and no mask hides the rest.
"""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple, Union

from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.graph.node import Node
from tfsafeops._per_example.graph.size import Size, Symbol, likely, symbols
from tfsafeops._per_example.ops import loops
from tfsafeops._per_example.ops.elementwise import AND
from tfsafeops._per_example.ops.record import Trait, has, is_a, record_of
from tfsafeops._per_example.ops.reductions import MAX
from tfsafeops._per_example.proof.doubts import Doubts
from tfsafeops._per_example.proof.padding import Holds, Padding, Tail, lengths_in
from tfsafeops._per_example.proof.sources import brings_data
from tfsafeops._per_example.proof.trace import State
from tfsafeops._per_example.proof.view import ForwardGraph
from tfsafeops._tf import tf

_ANY_FED = "any fed length"


class _Sight(NamedTuple):
    """How `reader` sees a size."""

    reader: Node
    # Lengths, past which it sees nothing. A size that is no less than they are does not show.
    masked_by: Union[Node, str, None] = None
    past_examples: bool = False  # the size holds the batch's too, which does not show


class _Making(NamedTuple):
    """The size of one of a node's axes, or of any, as its op works it out."""

    node: Node
    axis: Optional[int]


class Exposure:
    """Notes its `doubts`, and collects in `deciding` the values that decide a size that shows."""

    def __init__(
        self, graph: ForwardGraph, batch: Size, on_path: Set[Node], doubts: Doubts
    ) -> None:
        self._graph, self._batch, self._on_path, self._doubts = graph, batch, on_path, doubts
        self.deciding: List[Tuple[Node, Node]] = []  # each with the op to which it shows
        self._seen: Set[Any] = set()
        self._found_padding: Optional[Padding] = None

    @property
    def _padding(self) -> Padding:
        if self._found_padding is None:
            self._found_padding = Padding(self._graph, self._batch, self._on_path)
        return self._found_padding

    def examine(self, node: Node, states: Dict[Node, State]) -> None:
        """Follow the sizes that show in the value of `node`."""
        variable = loops.variable_of(node)
        if is_known(node) or has(node, Trait.READS_SHAPE):
            self._show(node, _Sight(getattr(states[node], "entry", node)))
        elif variable is not None and variable.head is not node:
            self._examine_loop(node, variable.frame)
        elif node.signature is None:
            for operand in () if has(node, Trait.FED) else node.inputs:
                self._show(_Making(operand, None), _Sight(node))
        else:
            for index, labels in node.signature.inputs.items():
                self._examine_operand(node, index, labels, states)
        if node is self._graph.root:
            self._examine_loss(node)

    def _examine_loss(self, ys: Node) -> None:
        for axis, size in list(enumerate(ys.dims or ()))[1:]:
            if symbols(size):
                self._show_sum(size, ys, [ys], [self._padding.along(ys, axis)], all)

    def _examine_operand(
        self, node: Node, index: int, labels: Any, states: Dict[Node, State]
    ) -> None:
        assert node.signature is not None
        operand, record = node.inputs[index], record_of(node)
        if operand.dims is None and has(node, Trait.REDUCES):
            self._show(_Making(operand, None), _Sight(node, past_examples=True))
        is_reshape = labels is None and has(node, Trait.KEEPS_ORDER)
        kept = []
        for axis, size in _open_axes(operand, states.get(operand)):
            holds_examples = _holds_examples(states.get(operand), axis)
            label = labels[axis] if labels and axis < len(labels) else None
            if is_reshape:
                kept.append(self._padding.reshaped_axis(node, axis))
                if kept[-1] is None:
                    self._show(size, _Sight(node, past_examples=holds_examples))
            elif holds_examples or record.from_start(node, index, axis):
                continue
            elif label is not None and label in node.signature.output:
                if label in node.signature.across:
                    self._show(size, _Sight(node))
            elif label is not None and has(node, Trait.SUMS):
                tails = [
                    self._padding.along(
                        node.inputs[i], own.index(label) if own and label in own else None
                    )
                    for i, own in node.signature.inputs.items()
                ]
                operands = [node.inputs[i] for i in node.signature.inputs]
                self._show_sum(size, node, operands, tails, record.keeps_zero)
            else:
                self._show(size, _Sight(node))
        for axis, size in _open_axes(node, states[node]) if is_reshape else ():
            if axis not in kept:
                self._show(size, _Sight(node, past_examples=_holds_examples(states[node], axis)))

    def _show_sum(
        self, size: Size, node: Node, operands: List[Node], tails: List[Tail], keeps_zero: Any
    ) -> None:
        masks = [tail.lengths for tail in tails if tail.holds is Holds.ZERO]
        if keeps_zero([tail.holds is Holds.ZERO for tail in tails]):
            return self._show(size, _Sight(node, masks[0]))
        lengths = {tail.lengths for tail in tails} - {None}
        is_fixed = all(map(self._padding.has_no_gradient, operands, tails))
        # Terms without a gradient shift the sum, which is harmless if the loss is linear in it.
        if not (is_fixed and len(lengths) < 2 and self._reaches_loss_linearly(node)):
            self._show(size, _Sight(node))
        elif lengths:
            self._show(size, _Sight(node, lengths.pop()))

    def _reaches_loss_linearly(self, node: Node) -> bool:
        is_linear = functools.partial(_is_linear_in, self._on_path)
        linear = self._graph.descendants([node], is_linear)
        return all(
            is_linear(reader, index)
            for each in linear
            for reader in self._graph.readers(each)
            for index, operand in enumerate(reader.inputs)
            if operand is each
        )

    def _examine_loop(self, result: Node, frame: Any) -> None:
        last = self._padding.after_loop(result)
        if last is not None and last.holds is Holds.SAME and last.lengths is None:
            return  # the loop only hands it on
        sight = _Sight(result, None if last is None else last.lengths or _ANY_FED)
        pending = [loops.condition_of(result)]
        while pending:
            test = loops.plain(pending.pop(), Trait.KEEPS_ORDER)
            position, is_true = record_of(test).masks or (0, True)
            if is_a(test, AND):
                pending += test.inputs
            elif (
                not is_true
                and self._padding.along(test.inputs[position], frame).holds is Holds.COUNT
            ):
                self._show(test.inputs[1 - position], sight)
            else:
                self.deciding.append((test, result))

    def _show(self, first: Any, sight: _Sight) -> None:
        """Follow a size, the making of one, or a node that holds sizes, back to what decides it."""
        pending = [(first, sight)]
        while pending:
            item, sight = pending.pop()
            key = (item, *sight[1:])
            if key in self._seen:
                continue
            self._seen.add(key)
            if isinstance(item, Node):
                pending += self._behind_value(item, sight)
            elif isinstance(item, _Making):
                pending += self._behind_making(item, sight)
            elif isinstance(item, Symbol):
                pending += self._behind_symbol(item, sight)
            else:
                pending += self._behind_size(item, sight)

    def _behind_size(self, size: Size, sight: _Sight) -> List[Any]:
        if getattr(size, "coefficient", 1) < 1:
            sight = sight._replace(masked_by=None)
        if min(symbols(size).values(), default=0) < 0 and not self._holds_batch(size):
            sight = sight._replace(past_examples=True)  # any such factors cancel
        return [(symbol, sight) for symbol in symbols(size)]

    def _holds_batch(self, size: Size) -> bool:
        return bool(symbols(likely(size)).keys() & symbols(likely(self._batch)).keys())

    def _behind_symbol(self, symbol: Symbol, sight: _Sight) -> List[Any]:
        origin = self._graph.find(symbol.tensor)
        if symbol.likely() in symbols(likely(self._batch)):
            if not sight.past_examples:
                self._doubts.of_batch_size(sight.reader)
            return []
        return [] if origin is None else [(_Making(origin, symbol.axis), sight)]

    def _behind_making(self, making: _Making, sight: _Sight) -> List[Any]:
        node, axis = making
        if axis is None and node.dims and node.tensor.dtype not in (tf.resource, tf.variant):
            return [(size, sight) for size in node.dims]
        if brings_data(node):
            lengths = sight.masked_by
            is_masked = lengths is _ANY_FED or (isinstance(lengths, Node) and brings_data(lengths))
            if not is_masked and node.dims != ():
                self._doubts.of_padding(sight.reader, node)
            return []
        signature, record = node.signature, record_of(node)
        if signature is None:
            self.deciding += [(operand, sight.reader) for operand in node.inputs]
            return [
                (_Making(operand, None), sight._replace(masked_by=None)) for operand in node.inputs
            ]
        label = (
            signature.output[axis] if axis is not None and axis < len(signature.output) else None
        )
        if axis is not None and label is None and not record.spans(node):
            sight = sight._replace(masked_by=None)  # the size may be less than those it comes from
        blind = sight._replace(past_examples=True)
        found: List[Any] = []
        for index, operand in enumerate(node.inputs):
            labels = signature.inputs.get(index)
            if index in (*record.sizing, *record.extents):
                found.append((operand, blind if operand.rank != 0 else sight))
            elif node.chooses(index):
                if len({each.dims for each in node.inputs[: -node.choosers]}) > 1:
                    self.deciding.append((operand, sight.reader))
            elif (
                index not in signature.inputs
                and operand.dims == ()
                and operand.tensor.dtype != tf.resource
            ):
                continue
            elif axis is None or labels is None or (signature.any_rank and not operand.dims):
                found.append((_Making(operand, None), blind))
            else:
                sizes = zip((*labels, *[None] * (operand.rank or 0)), operand.dims or ())
                found += [
                    (size, sight)
                    for own, size in sizes
                    if (
                        own == label
                        if label is not None
                        else own is None or own not in signature.output
                    )
                ]
        return found

    def _behind_value(self, node: Node, sight: _Sight) -> List[Any]:
        node = loops.plain(node, Trait.KEEPS_ORDER)
        if is_known(node):
            return [(size, sight) for size in node.value.flat]
        if has(node, Trait.READS_SHAPE):
            return [(_Making(operand, None), sight) for operand in node.inputs]
        if has(node, Trait.PICKS):
            assert node.signature is not None
            return [(node.inputs[index], sight) for index in node.signature.inputs]
        if not (is_a(node, MAX) and lengths_in(node.inputs[0]) is sight.masked_by):
            self.deciding.append((node, sight.reader))
        return []


def is_known(node: Node) -> bool:
    """Say whether `node` is made of sizes and constants that the view knows."""
    return node.value is not None and all(entry is not None for entry in node.value.flat)


def _holds_examples(state: Optional[State], axis: int) -> bool:
    return isinstance(state, Layout) and state.axis == axis


def _open_axes(node: Node, state: Optional[State]) -> List[Tuple[int, Size]]:
    """Return the axes whose size is unknown for another reason than that they hold the examples."""
    plain_axis = (
        state.axis
        if isinstance(state, Layout)
        and len(state.stated) == 2
        and not any(map(symbols, state.stated))
        else None
    )
    return [
        (axis, size)
        for axis, size in enumerate(node.dims or ())
        if symbols(size) and axis != plain_axis
    ]


def _is_linear_in(on_path: Set[Node], node: Node, index: int) -> bool:
    """Say whether shifting an input shifts the output by what no weight changes."""
    keeps_zero, operands = (
        record_of(node).keeps_zero,
        list(node.signature.inputs) if node.signature else [],
    )
    if not has(node, Trait.LINEAR) or keeps_zero is None or index not in operands:
        return False
    others = [node.inputs[each] for each in operands if each != index]
    is_factor = keeps_zero([each == index for each in operands])
    return keeps_zero is all or (is_factor and not on_path.intersection(others))
