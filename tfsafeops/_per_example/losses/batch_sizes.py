"""The sizes and numbers of a loss that would be others for a batch of one example.

TensorFlow turns a static shape into a constant with no edge to the batch. Only its name, its value
and its use tell such a size from a number that the user wrote.
"""

import contextlib
import copy
import itertools
import re
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Set

import numpy as np

from tfsafeops._analysis.sources import carries_values, is_source
from tfsafeops._analysis.view import ForwardGraph, ancestors_of
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import Size, likely, symbols
from tfsafeops._graph.solver import reachable
from tfsafeops._ops import values
from tfsafeops._ops.elementwise import DIV, REAL_DIV
from tfsafeops._ops.record import Trait, behind, has, is_a, record_of, type_has
from tfsafeops._ops.reductions import MEAN, PRODUCT
from tfsafeops._ops.sources import CONSTANT, RANDOM, VARIABLE, constant_in
from tfsafeops._per_example.losses.locating import ExampleLocator
from tfsafeops._per_example.losses.one_example import SIZE_OF_ONE
from tfsafeops._tf import tensors, tf
from tfsafeops.errors import UnsupportedGraphError

SIZE_NAME = re.compile(r"(^|/)(Shape|Size|num_elements)(_\d+)?$")
_LITERAL_NAME = re.compile(r"((^|/)Const|/[xy])(_\d+)?$")
_COUNTS_LOSSES = re.compile(r"(^|/)num_(elements|present)(_\d+)?($|/)")
_ENTRY_BY_ENTRY = Trait.ELEMENTWISE | Trait.SELECTS
_ARITHMETIC = _ENTRY_BY_ENTRY | Trait.KEEPS_ORDER | Trait.REDUCES


class StaticSize(NamedTuple):
    """A constant that holds `sizes` for one example, or that `is_filled` to them."""

    sizes: np.ndarray
    is_filled: bool
    is_clear: bool  # they cannot be another tensor's, or a number of the user's


class BatchSizes:
    """What `locator` has found so far decides which they are."""

    def __init__(self, graph: ForwardGraph, locator: ExampleLocator) -> None:
        layouts, batch = locator.layouts, locator.batch
        self._graph, self._layouts, self._batch = graph, layouts, batch
        self._counts = [node.dims[own.axis] for node, own in locator.inputs.items() if node.dims]
        self.constants = _StaticSizes(graph, layouts, batch).found if isinstance(batch, int) else {}
        self._for_one: Dict[Node, Node] = {}  # twins of the small integers that would differ
        # Where a backward pass divides by the entries of a mean over the examples.
        self.means = [node for node in graph.nodes if self._undoes_a_mean(node)]
        self.readers = self._real_numbers() + self.means

    def holds_count(self, node: Node) -> bool:
        """Say whether `node` is a size of the batch, or is filled to one."""
        sizes = node.value.flat if node.is_known else node.dims if has(node, Trait.FILLS) else ()
        return node in self._for_one or node in self.constants or any(map(self._grows, sizes or ()))

    def for_one_example(self, constant: Node) -> tf.Tensor:
        """Build what one of the `constants` would be in a batch of one."""
        (sizes, is_filled, is_clear), tensor = self.constants[constant], constant.tensor
        if not is_clear:
            raise UnsupportedGraphError(
                f"per_example_losses cannot tell whether {constant} is a size of the batch, since "
                "static sizes become constants. Leave the batch size None, or use tf.reduce_mean."
            )
        if not is_filled:
            return tf.constant(sizes, tensor.dtype, name=SIZE_OF_ONE)
        value = constant_in(constant)
        value = tf.reshape(tensor, [-1])[0] if value is None else value
        return tf.fill(sizes, tf.cast(value, tensor.dtype))

    def drawn_for_examples(self) -> Dict[Node, int]:
        """Return the random tensors that are as long as the batch, each with that axis."""
        unclear = {node for node, size in self.constants.items() if not size.is_clear}
        drawn = [(node, node.inputs[0]) for node in self._graph.nodes if is_a(node, *RANDOM)]
        return {
            node: axis
            for node, shape in drawn
            if shape.is_known and not (unclear and unclear.intersection(ancestors_of([shape])))
            for axis, size in enumerate(shape.value)
            if self._grows(size) or size != self._for_one.get(shape, shape).value[axis]
        }

    def _grows(self, size: Size) -> bool:
        own = symbols(likely(size)).keys()
        return bool(own) and any(own & symbols(likely(each)).keys() for each in self._counts)

    def _real_numbers(self) -> List[Node]:
        """Return the nodes that make a real number of a static size of the batch."""
        graph, changed, readers = self._graph, self._for_one, []
        for node in graph.nodes if self.constants else ():
            read = [index for index, operand in enumerate(node.inputs) if operand in changed]
            twin = copy.copy(node) if read or node in self.constants else node
            if node in self.constants and not self.constants[node].is_filled:
                sizes = self.constants[node].sizes
                twin.value = values.array(sizes.ravel().tolist(), node.static_shape)
            elif read and node.is_known:
                twin.inputs = [changed.get(operand, operand) for operand in node.inputs]
                with contextlib.suppress(UnknownAxes, ValueError):
                    twin.value = (record_of(node).inference.value or (lambda _: None))(twin)
            elif any(carries_values(node, index) for index in read):
                readers.append(node)
            if twin.value is not node.value and not np.array_equal(twin.value, node.value):
                changed[node] = twin
        filled = [node for node, each in self.constants.items() if each.is_filled]
        readers += [node for node in graph.descendants(filled, carries_values) if node.rank == 0]
        # An integer or a flag counts once it enters arithmetic, and not while it only finds places.
        onward = graph.descendants(
            [node for node in readers if not node.tensor.dtype.is_floating],
            lambda node, index: has(node, _ARITHMETIC) and carries_values(node, index),
        )
        readers += [node for node in graph.nodes if node in onward]
        return [node for node in readers if node.tensor.dtype.is_floating]

    def _undoes_a_mean(self, node: Node) -> bool:
        """The gradient of a mean spreads its cotangent, and then makes a constant to divide by.

        One without a layout may spread it over stacked batches.
        """
        if not is_a(node, REAL_DIV) or not has(node.inputs[0], Trait.KEEPS_ORDER):
            return False
        spread, divisor = node.inputs[0], behind(node.inputs[1], Trait.KEEPS_ORDER)
        whole, part = (_static_shape(each) for each in (spread, spread.inputs[0]))
        if whole is None or part is None or spread.inputs[0] in self._layouts:
            return False
        copies = np.prod(whole) // np.prod(part)
        may_be_batches = isinstance(self._batch, int) and not copies % self._batch
        if copies == 1 or constant_in(divisor) != copies:
            return False
        earlier = list(_ops_before(spread.op))
        return (
            (spread in self._layouts or may_be_batches)
            and divisor.op not in earlier
            and any(op.type in MEAN.types and op.inputs[0].shape == whole for op in earlier)
        )


class _StaticSizes:
    def __init__(self, graph: ForwardGraph, layouts: Mapping[Node, Layout], batch: int) -> None:
        self._graph, self._layouts, self._batch = graph, layouts, batch
        self._rows = [node for node in layouts if node.dims and None not in node.static_shape]
        self._weights = [node for node in graph.nodes if is_a(node, VARIABLE)]
        self._of_rows = graph.descendants(list(layouts), lambda node, index: True)
        self._of_others = graph.descendants(
            [node for node in graph.nodes if _is_drawn_or_stored(node)], carries_values
        )
        ends = [node for node in graph.nodes if node.tensor.dtype.is_floating and node.inputs]
        self._as_numbers = reachable(
            [node.inputs[0] for node in ends if is_a(node, *RANDOM) or carries_values(node, 0)],
            lambda node: node.inputs if node.is_known else [],
        )
        found = ((node, self._size_in(node)) for node in graph.nodes if node not in layouts)
        self.found = {node: size for node, size in found if size is not None}

    def _size_in(self, node: Node) -> Optional[StaticSize]:
        is_constant, name = is_a(node, CONSTANT), node.op.name
        if node.dims is None or not (is_constant or has(node, Trait.FILLS)):
            return None
        is_integer = is_constant and node.is_known
        # Keras 3 multiplies the entries of a shape that it holds as Python numbers.
        is_multiplied = is_integer and any(is_a(each, PRODUCT) for each in self._reductions(node))
        is_renamed = is_integer and node in self._as_numbers and self._has_own_name(node)
        is_filled = not (is_multiplied or is_renamed or (is_integer and SIZE_NAME.search(name)))
        if is_filled and (not node.rank or is_source(node) or None in node.static_shape):
            return None
        is_sure = is_multiplied or bool(_COUNTS_LOSSES.search(name))
        sizes = np.array(node.static_shape) if is_filled else tensors.constant(node.op)
        matches = [each for each in self._rows if _measures(sizes, _static_shape(each))]
        matches = list(filter(self._reductions, matches)) if is_sure else matches
        options = [self._for_one(sizes, self._layouts[each].axis) for each in matches]
        multiples = [at for at, size in enumerate(sizes.flat) if size and not size % self._batch]
        if not (multiples or node in self._as_numbers) or self._fills_a_penalty(node, sizes):
            return None
        if not (options or is_filled or is_sure) and self._measures_what_is_unread(node, sizes):
            return StaticSize(sizes + 1, False, False)
        is_a_penalty = self._divides_a_penalty(node, sizes)
        if is_a_penalty and (is_sure or not options):
            return None
        fits_a_weight = any(_measures(sizes, _static_shape(each)) for each in self._weights)
        if options:
            agree = all(np.array_equal(option, options[0]) for option in options)
            is_open = fits_a_weight or is_a_penalty or (is_renamed and not node.rank)
            return StaticSize(options[0], is_filled, is_sure or (agree and not is_open))
        is_likely = sizes.flat[0] == self._batch if is_filled else not is_renamed
        if multiples and is_likely and not fits_a_weight:
            return StaticSize(self._for_one(sizes, multiples[0]), is_filled, False)
        return None

    def _has_own_name(self, node: Node) -> bool:
        """A Python number is named after the op that reads it."""
        scope = node.op.name.rpartition("/")[0]
        is_usual = SIZE_NAME.search(node.op.name) or _LITERAL_NAME.search(node.op.name)
        return not is_usual and all(each.op.name != scope for each in self._graph.readers(node))

    def _measures_what_is_unread(self, node: Node, sizes: np.ndarray) -> bool:
        """Say whether `sizes` fit an earlier tensor of the batch that is no part of the loss."""
        if node not in self._as_numbers:
            return False
        reached = {each.op for each in self._layouts}
        for op in _ops_before(node.op):
            is_fed = type_has(op.type, Trait.FED) and any(
                each.shape.ndims and each.shape[:1] == [self._batch] for each in op.outputs
            )
            if is_fed or any(each.op in reached for each in op.inputs):
                reached.add(op)
        return any(
            each.shape.ndims and _measures(sizes, each.shape.as_list())
            for op in reached
            for each in op.outputs
            if each.shape.is_fully_defined() and not self._graph.find(each, node.body)
        )

    def _apart_from_rows(self, node: Node) -> Set[Node]:
        return self._graph.descendants([node], lambda each, _: each not in self._of_rows)

    def _fills_a_penalty(self, node: Node, sizes: np.ndarray) -> bool:
        """Say whether `node` serves a tensor of its `sizes` that reads no example."""
        own = self._apart_from_rows(node)
        entries = self._graph.descendants(
            [node], lambda each, _: each in own and has(each, _ENTRY_BY_ENTRY | Trait.FILLS)
        )
        others = {
            each for reader in entries if has(reader, _ENTRY_BY_ENTRY) for each in reader.inputs
        }
        return sizes.ndim > 0 and any(
            _measures(sizes, _static_shape(each)) for each in others & self._of_others - own
        )

    def _divides_a_penalty(self, node: Node, sizes: np.ndarray) -> bool:
        """Say whether `node` divides a sum that has its `sizes` and reads no example."""
        counts = self._apart_from_rows(node)
        sums = [each.inputs[0] for each in counts if is_a(each, DIV, REAL_DIV)]
        return any(
            has(each, Trait.REDUCES) and _measures(sizes, _static_shape(each.inputs[0]))
            for each in ancestors_of([each for each in sums if each not in counts])
        )

    def _reductions(self, node: Node) -> List[Node]:
        readers = self._graph.readers(node)
        return [each for each in readers if has(each, Trait.REDUCES) and each.inputs[0] is node]

    def _for_one(self, sizes: np.ndarray, axis: int) -> np.ndarray:
        entries = np.array(sizes).ravel()
        entries[axis if sizes.ndim else 0] //= self._batch
        return entries.reshape(sizes.shape)


def _is_drawn_or_stored(node: Node) -> bool:
    return is_a(node, *RANDOM) or (is_source(node) and not node.tensor.dtype.is_integer)


def _ops_before(last: tf.Operation) -> Iterator[tf.Operation]:
    return itertools.takewhile(lambda op: op is not last, last.graph.get_operations())


def _static_shape(node: Node) -> Optional[List[int]]:
    return None if node.dims is None or None in node.static_shape else list(node.static_shape)


def _measures(sizes: np.ndarray, shape: Optional[List[int]]) -> bool:
    return shape is not None and np.array_equal(sizes, shape if sizes.ndim else np.prod(shape))
