"""Following an integer tensor back to see which places of another axis its entries name.

A column is a position on the last axis. The column None stands for all entries, in order.
"""

import hashlib
from typing import Any, Hashable, List, NamedTuple, Optional, Tuple, Union

import numpy as np

from tfsafeops._graph.layout import Items, Layout, Listing
from tfsafeops._graph.node import Node, dims, entries, integers
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.signature import UnknownAxes
from tfsafeops._graph.size import Size, is_whole, likely, product
from tfsafeops._ops.elementwise import ADD, CAST, MUL
from tfsafeops._ops.loops import hands_on
from tfsafeops._ops.record import CoordinateUse, Trait, has, is_a
from tfsafeops._ops.reshapes import CONCAT, PACK, TRANSPOSE
from tfsafeops._ops.slices import first_column, only_adds_axes
from tfsafeops._ops.sources import CONSTANT, RANGE, constant_in
from tfsafeops._ops.values import MAX_ENTRIES
from tfsafeops._tf import tensors, tf

Column = Optional[int]


class _Digit(NamedTuple):
    """Entry `p` is `p // after % size`, as in a flattened grid."""

    before: Size
    size: Size
    after: Size


class _SparseReshape(NamedTuple):
    """The rows of a sparse tensor are likely those before its reshape, or parts of them."""

    keeps_rank: bool


class IndexPath:
    """How the entries that `reader` takes from a column of `indices` come to name their places.

    Each step maps positions to places, which are the positions of the next step.
    """

    def __init__(self, reader: Node, indices: Node, column: Column) -> None:
        self.uses: List[CoordinateUse] = []
        self.steps: List[Union[Listing, _Digit, _SparseReshape]] = []
        self.lists: List[Node] = []  # whose entries are taken as they come
        self._is_exact = True
        self._follow(reader, indices, column)

    def lift(self, within: Layout, batch: Size) -> Tuple[Layout, bool]:
        """Return the layout of the entries, given that of their places, and whether it is sure."""
        is_exact = self._is_exact
        for step in reversed(self.steps):
            assert within.inner is not None
            if isinstance(step, Listing):
                within = Layout(0, items=Items(step, within))
            elif isinstance(step, _Digit):
                outer = None if within.outer is None else product([step.before, within.outer])
                is_exact &= outer == 1 or within.follows_from(step.size, batch)
                inner = product([within.inner or 1, step.after])
                within = within._replace(outer=outer, inner=inner)
            else:
                within, is_exact = within if step.keeps_rank else within._replace(inner=1), False
        return within, is_exact

    def lower(self, layout: Layout) -> Optional[Layout]:
        """Undo `lift`, if the entries of `layout` came this way."""
        for step in self.steps:
            if isinstance(step, Listing):
                places = layout.places_listed_by(step.key)
                if places is None:
                    return None
                layout = places
            elif isinstance(step, _Digit):
                assert layout.inner is not None
                outer = layout.outer and _quotient(layout.outer, step.before)
                inner = _quotient(layout.inner, step.after)
                if not is_whole(inner) or not is_whole(outer or 1):
                    return None
                layout = layout._replace(outer=outer, inner=inner)
        return layout

    def _follow(self, reader: Node, node: Node, column: Column) -> None:
        first = node, column
        while True:
            column = None if node.dims and node.dims[-1] == 1 else column
            self.uses.append(CoordinateUse(reader, node, column))
            source = column_behind(node, column)
            if source is None:
                break
            if is_a(node, TRANSPOSE):
                self._open_rows(node, source[0])
                reader = self.uses[-1].coordinates
            else:
                reader = node
            node, column = source
        uses: List[CoordinateUse] = []
        digit = _digit_of(node, uses) if column is None else _repeated_rows(node)
        if node.kind == "Where" and (column is not None or dims(node.inputs[0])[1:] == ()):
            self.steps += chosen(node, column or 0)
        elif node.kind == "SparseReshape" and column == 0:
            self._follow(node, node.inputs[0], 0)
            if not _keeps_rows(node):
                self.steps.append(_SparseReshape(dims(node)[1] == dims(node.inputs[0])[1]))
        elif node.kind == "DynamicPartition" and node.inputs[1].rank == 1:
            self.steps.append(listing_of_part(node))
            self._follow(node, node.inputs[0], column)
        elif _gathers_rows(node, column):
            self._follow(node, node.inputs[1], None)
            self._follow(node, node.inputs[0], column)
        elif digit is not None:
            self.uses += uses
            self.steps.append(digit)
            if column is not None:
                self._follow(node, node.inputs[0], column)
        else:
            self.lists.append(node)
            is_rows = not (has(node, Trait.LISTS) and node.tensor.value_index)
            self.steps.append(listing_of(*first, list_key(node, column) if is_rows else None))

    def _open_rows(self, transpose: Node, part: Node) -> None:
        """Note the ops between a transposed stack and one of its rows."""
        reader = transpose
        while not is_a(reader, PACK, CONCAT):
            self.uses.append(CoordinateUse(reader, reader.inputs[0], None))
            reader = reader.inputs[0]
        if is_a(reader, CONCAT):
            self._is_exact &= all(each.dims == part.dims for each in reader.inputs[:-1])


def _quotient(size: Size, divisor: Size) -> Size:
    exact = product([size], over=[divisor])
    return exact if is_whole(exact) else likely(exact)


def listing_of(node: Node, column: Column, key: Hashable = None) -> Listing:
    sizes = dims(node) if column is None else dims(node)[:-1]
    return Listing(
        key or (node, column),
        product(sizes),
        lambda: node.tensor if column is None else node.tensor[..., column],
    )


def list_key(node: Node, column: Column) -> Hashable:
    """An op that makes items has their rows in its first output, whichever `node` is."""
    return ((node.op, node.body) if has(node, Trait.LISTS) else key_of(node)), column


def chosen(where: Node, column: int) -> List[Any]:
    """Return the steps to one coordinate of the flags that are true, whatever their shape."""
    flags = root = where.inputs[0]
    while _only_reshapes(root):
        root = root.inputs[0]

    def places() -> tf.Tensor:
        return where.tensor if flags.rank == 1 else tf.where(tf.reshape(flags.tensor, [-1]))

    sizes = dims(flags)
    return [
        Listing(("chosen", key_of(root)), dims(where)[0], places, is_bounded=True),
        _Digit(product(sizes[:column]), sizes[column], product(sizes[column + 1 :])),
    ]


def listing_of_part(partition: Node) -> Listing:
    """Return the places, in its flattened numbers, of the entries that one part gets."""
    numbers, part = partition.inputs[1], partition.tensor.value_index
    return Listing(
        ("part", key_of(numbers), part),
        dims(partition)[0],
        lambda: tf.where(tf.equal(tf.reshape(numbers.tensor, [-1]), part)),
        is_bounded=True,
    )


def key_of(node: Node) -> str:
    """Return what is equal only for tensors of equal values, also if they are computed twice."""

    def operands(each: Node) -> List[Node]:
        is_pure = not (has(each, Trait.FED | Trait.JOIN) or each.op.op_def.is_stateful)
        is_open = each.signature and is_pure and not each.tensor.dtype.is_floating
        return each.inputs[:1] if hands_on(each, Trait.IDENTITY) else each.inputs if is_open else []

    def unkeyed(each: Node) -> List[Tuple[Node, bool]]:
        return [(operand, False) for operand in operands(each) if each.key is None]

    for each in sources_first([node], unkeyed):
        if each.key is not None:
            continue
        keys = [operand.key for operand in operands(each)]
        if hands_on(each, Trait.IDENTITY):
            each.key = keys[0]
        elif keys or (is_a(each, CONSTANT) and each.tensor.shape.num_elements() <= MAX_ENTRIES):
            attrs = sorted((name, str(value)) for name, value in each.op.node_def.attr.items())
            parts = each.kind, each.tensor.value_index, attrs, keys
            each.key = hashlib.sha256(repr(parts).encode()).hexdigest()
        else:
            each.key = str(id(each))
    return str(node.key)


def column_behind(node: Node, column: Column) -> Optional[Tuple[Node, Column]]:
    """Return the tensor and the column of which a column of `node` is a copy."""
    try:
        return _column_behind(node, column)
    except UnknownAxes:
        return None


def _column_behind(node: Node, column: Column) -> Optional[Tuple[Node, Column]]:
    if hands_on(node, Trait.IDENTITY) or (is_a(node, CAST) and node.tensor.dtype.size >= 4):
        return node.inputs[0], column
    if _only_reshapes(node):
        keeps_column = column is None or dims(node)[-1:] == dims(node.inputs[0])[-1:]
        return (node.inputs[0], column) if keeps_column else None
    start = first_column(node)
    if start is not None:
        is_one = dims(node)[len(dims(node.inputs[0])) - 1 :] in ((), (1,))
        return (node.inputs[0], start + (column or 0)) if is_one or column is not None else None
    if column is None:
        return None
    last = len(dims(node)) - 1
    if is_a(node, PACK) and node.attr("axis") in (-1, last):
        return node.inputs[column], None
    if is_a(node, CONCAT) and integers(node.inputs[-1])[0] in (-1, last):
        for part in node.inputs[:-1]:
            width = dims(part)[-1]
            if not isinstance(width, int):
                return None
            if column < width:
                return part, column
            column -= width
    if is_a(node, TRANSPOSE) and integers(node.inputs[1]) == [1, 0]:
        rows = node.inputs[0]
        if is_a(rows, PACK) and rows.attr("axis") == 0:
            return rows.inputs[column], None
        joined = rows.inputs[0] if _only_reshapes(rows) else rows
        if is_a(joined, CONCAT) and joined.rank == 1 and len(joined.inputs) - 1 == dims(rows)[0]:
            return joined.inputs[column], None
    return None


def _keeps_rows(reshape: Node) -> bool:
    """Say whether a sparse tensor surely has as many rows after its reshape as before."""
    before, after = (None if each.value is None else each.value[0] for each in reshape.inputs[1:])
    return before is not None and before == after


def _only_reshapes(node: Node) -> bool:
    is_reshape = has(node, Trait.KEEPS_ORDER) and has(node, Trait.LINEAR) and not is_a(node, CAST)
    is_stack_of_one = is_a(node, PACK) and len(node.inputs) == 1
    return is_reshape or is_stack_of_one or hands_on(node, Trait.IDENTITY) or only_adds_axes(node)


def _gathers_rows(node: Node, column: Column) -> bool:
    if node.kind != "GatherV2" or node.signature is None or node.attr("batch_dims", 0):
        return False
    is_flat = node.inputs[0].rank == 1 + (column is not None) and node.inputs[1].rank == 1
    return is_flat and integers(node.inputs[2]) == [0]


def _repeated_rows(node: Node) -> Optional[_Digit]:
    """Say which row of its operand each row is, if `node` repeats each along axes of size 1."""
    if not has(node, Trait.KEEPS_ORDER) or not node.dims or node.inputs[0].rank != node.rank:
        return None
    before, after = dims(node.inputs[0]), dims(node)
    if before[-1] != after[-1] or before[0] != after[0] or set(before[1:-1]) - {1}:
        return None
    return _Digit(1, after[0], product(after[1:-1]))


def _digit_of(node: Node, uses: List[CoordinateUse]) -> Optional[_Digit]:
    """Say how the entries count, if they are a range that is only repeated."""
    if is_a(node, RANGE):
        start, _, step = (entries(setting)[0] for setting in node.inputs)
        return _Digit(1, dims(node)[0], 1) if (start, step) == (0, 1) else None
    if is_a(node, CONSTANT):
        return _digit_in(tensors.constant(node.op).ravel())
    index = _repeated_input(node)
    if index is None:
        return None
    operand = node.inputs[index]
    uses.append(CoordinateUse(node, operand, None))
    digit = _digit_of(operand, uses)
    if digit is None or _only_reshapes(node) or is_a(node, CAST):
        return digit
    assert node.signature is not None
    sizes, own = dims(operand), node.signature.inputs[index] or ()
    for axis, label in enumerate(own):
        if (product(sizes[:axis]), sizes[axis]) == digit[:2] and label is not None:
            is_tiled = label not in node.signature.output
            at = axis if is_tiled else node.signature.output.index(label)
            copies = product([dims(node)[at]], over=[digit.size]) if is_tiled else 1
            before, after = dims(node)[:at], dims(node)[at + 1 :]
            return _Digit(product([*before, copies]), digit.size, product(after))
    return None


def _repeated_input(node: Node) -> Optional[int]:
    if node.signature is None or node.dims is None:
        return None
    if has(node, Trait.KEEPS_ORDER) or _only_reshapes(node) or is_a(node, TRANSPOSE):
        return 0
    if not is_a(node, ADD, MUL):
        return None
    neutral = int(is_a(node, MUL))
    return next((i for i in (0, 1) if constant_in(node.inputs[1 - i]) == neutral), None)


def _digit_in(values: np.ndarray) -> Optional[_Digit]:
    size, after = int(values.max(initial=0)) + 1, int(np.argmax(values != 0)) if values.size else 0
    if not after or len(values) % (size * after):
        return None
    counts = np.array_equal(values, np.arange(len(values)) // after % size)
    return _Digit(len(values) // (size * after), size, after) if counts else None
