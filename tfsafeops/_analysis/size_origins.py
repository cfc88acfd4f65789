"""Following a size back to what decides it: the batch's size, a padded length, or some values."""

from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple, Union

from tfsafeops._analysis import findings
from tfsafeops._analysis.padding import Holds, Padding, lengths_in
from tfsafeops._analysis.sources import brings_data, is_uniform
from tfsafeops._analysis.trace import Trace
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import Size, Symbol, likely, symbols
from tfsafeops._graph.solver import solve
from tfsafeops._ops import flags, loops, rows
from tfsafeops._ops.elementwise import SUB
from tfsafeops._ops.loops import plain
from tfsafeops._ops.record import Trait, has, is_a, record_of
from tfsafeops._ops.reductions import MAX
from tfsafeops._tf import tf

ANY_FED = "any fed length"
_MOST_CUT = 16  # so that a loop which cuts its state is not followed for ever


class SizeReading(NamedTuple):
    """How `reader` sees a size."""

    reader: Node
    # Lengths, past which it sees nothing. A size that is no less than they are does not show.
    masked_by: Union[Node, str, None] = None
    past_examples: bool = False  # the size holds the batch's too, which does not show
    cut: int = 0  # by how much it is less than the size at hand
    is_sure: bool = True  # or the size at hand is only one of several that it may come from


class FedLengths(NamedTuple):
    """A mask hides the size of `padded` along `axis`, unless a length tops it by over `spare`."""

    lengths: Node
    padded: Node
    axis: int
    spare: int


class Axis(NamedTuple):
    """One of a node's axes, or with None any of them and the length of an array."""

    node: Node
    position: Optional[int] = None


class LoopSteps(NamedTuple):
    result: Node  # of the loop


# A node stands for the sizes that its value holds.
_Sized = Union[Size, Symbol, Axis, LoopSteps, Node]
_Step = Tuple[_Sized, SizeReading]


class SizeOrigins:
    """Collects `findings`, and in `deciding` the values that decide a size that shows."""

    def __init__(self, trace: Trace, padding: Padding) -> None:
        self._graph, self._states, self.padding = trace.graph, trace.states, padding
        # Even a static batch may pass through tensors that leave its size unknown.
        counts = trace.counts().values() if isinstance(trace.batch, int) else ()
        self._batch_sizes = {trace.batch, *(n for n in counts if [*symbols(n).values()] == [1])}
        self.findings: List[findings.GraphFinding] = []
        self.deciding: List[Tuple[Node, Node]] = []  # each with the op to which it shows
        self.fed_lengths: Dict[FedLengths, None] = {}
        self._seen: Set[Any] = set()

    def follow(self, first: _Sized, reading: SizeReading) -> None:
        solve([(first, reading)], self._behind)

    def _behind(self, step: _Step) -> List[_Step]:
        item, reading = step
        key = (item, *reading[1:])  # one reader of a size is enough
        if key in self._seen:
            return []
        self._seen.add(key)
        if isinstance(item, Node):
            return self._behind_value(item, reading)
        if isinstance(item, Axis):
            return self._behind_axis(*item, reading)
        if isinstance(item, LoopSteps):
            return self._behind_steps(item.result, reading)
        if isinstance(item, Symbol):
            return self._behind_symbol(item, reading)
        return self._behind_size(item, reading)

    def _behind_steps(self, result: Node, reading: SizeReading) -> List[_Step]:
        variable, limits = loops.variable_of(result), []
        assert variable is not None
        for test in flags.tests_of(result):
            below = flags.reaching(test, is_reached=False)
            ended = self._graph.end_flags.get(flags.all_of(flags.negated(test)))  # type: ignore
            if below and self.padding.along(below[0], variable.frame).holds is Holds.COUNT:
                limits.append(below[1])
            elif ended and ended.lengths is reading.masked_by and not reading.cut:
                limits += ended.limits
            elif ended and is_uniform(ended.lengths):
                limits += ended.limits
                self.deciding.append((ended.lengths, reading.reader))
            else:
                self.deciding.append((test, reading.reader))
        return [(limit, reading._replace(past_examples=False, is_sure=True)) for limit in limits]

    def _behind_size(self, size: Size, reading: SizeReading) -> List[_Step]:
        if getattr(size, "coefficient", 1) < 1:
            reading = reading._replace(masked_by=None)
        is_quotient = min(symbols(size).values(), default=0) < 0
        if is_quotient and not symbols(likely(size)).keys() & self._batch_symbols():
            reading = reading._replace(past_examples=True)  # the batch's size cancels
        return [(symbol, reading) for symbol in symbols(size)]

    def _batch_symbols(self) -> Set[Symbol]:
        return {symbol for size in self._batch_sizes for symbol in symbols(likely(size))}

    def _behind_symbol(self, symbol: Symbol, reading: SizeReading) -> List[_Step]:
        if symbol.likely() in self._batch_symbols():
            if not reading.past_examples:
                self.findings.append(findings.batch_size(reading.reader))
            return []
        origin = self._graph.find(symbol.tensor, symbol.body)
        return [] if origin is None else [(Axis(origin, symbol.axis), reading)]

    def _behind_axis(self, node: Node, axis: Optional[int], reading: SizeReading) -> List[_Step]:
        if axis is None and node.dims and node.tensor.dtype not in (tf.resource, tf.variant):
            return [(size, reading) for size in node.dims]
        if reading.masked_by is node and _places_entries(node) and not reading.cut:
            return []  # it has room for every entry that it places
        if brings_data(node):
            is_owned = self._graph.inputs is not None  # so only axis 0 is private
            is_count = not axis if is_owned else axis == 0 and node not in self._states
            if is_count and not reading.past_examples:
                self.findings.append(findings.batch_size(reading.reader))
            elif not is_owned and node.dims != () and not self._ends_in_time(node, axis, reading):
                self._note_padding(node, reading)
            return []
        shape = record_of(node).lengths.rows_from(node) if axis == 0 and node.signature else None
        if shape is not None:
            return [(shape, reading)]
        if node.signature is None or has(node, Trait.SIZED_BY_VALUES):
            for operand in node.inputs:
                if has(node, Trait.SIZED_BY_VALUES) or not operand.holds_batch_data:
                    self.deciding.append((operand, reading.reader))
                else:
                    self._note_padding(node, reading)
            return [(Axis(operand), reading._replace(masked_by=None)) for operand in node.inputs]
        if axis is not None and node.label_of(axis) is None:
            cut = record_of(node).lengths.shortens(node)
            if cut is None or reading.cut + cut > _MOST_CUT:
                reading = reading._replace(masked_by=None)
            else:
                reading = reading._replace(cut=reading.cut + cut)
        inputs = range(len(node.inputs))
        steps = [step for index in inputs for step in self._in_input(node, axis, index, reading)]
        return [*steps, (LoopSteps(node), reading)] if axis is None and grows(node) else steps

    def _note_padding(self, source: Node, reading: SizeReading) -> None:
        self.findings.append(findings.padding(reading.reader, source, bool(reading.masked_by)))

    def _ends_in_time(self, padded: Node, axis: Optional[int], reading: SizeReading) -> bool:
        """Say whether the mask starts within a fed tensor's length, less what was cut off."""
        lengths, spare = reading.masked_by, 0
        if not isinstance(lengths, Node):
            return lengths is ANY_FED
        if _places_entries(lengths):
            return not reading.cut
        if is_a(lengths, SUB) and lengths.inputs[1].is_known and lengths.inputs[1].rank == 0:
            lengths, spare = lengths_in(lengths.inputs[0]), lengths.inputs[1].value[()]
        if not (brings_data(lengths) and isinstance(spare, int) and spare >= reading.cut):
            return False
        is_checkable = self._graph.is_top_level(lengths) and self._graph.is_top_level(padded)
        if is_checkable and axis is not None and reading.is_sure:
            self.fed_lengths[FedLengths(lengths, padded, axis, spare - reading.cut)] = None
        return is_checkable

    def _in_input(
        self, node: Node, axis: Optional[int], index: int, reading: SizeReading
    ) -> List[_Step]:
        """Return what of one input may decide the size of `node`'s axis."""
        assert node.signature is not None
        operand, record = node.inputs[index], record_of(node)
        # Where the axes cannot be told apart, that of the examples is among them.
        of_all_axes = reading._replace(past_examples=True, is_sure=False)
        if index in (*record.lengths.sizing, *record.lengths.extents):
            bounds: List[_Step] = [(bound, reading) for bound in _cutting_bounds(node, operand)]
            return [(operand, reading if operand.rank == 0 else of_all_axes), *bounds]
        if node.chooses(index):
            differ = len({each.dims for each in node.inputs[: -node.choosers]}) > 1
            if differ and (node, index) not in self._graph.idle_reads:
                self.deciding.append((operand, reading.reader))
            return []
        if index in node.signature.ignored and node.signature.inputs:
            return []  # it is computed from the other inputs
        is_number = operand.dims == () and operand.tensor.dtype != tf.resource
        if is_number and index not in node.signature.inputs:
            return []
        labels = node.signature.inputs.get(index)
        is_told = axis is not None and has(node, Trait.ELEMENTWISE) and node.axes_behind(axis)
        if labels is None and is_told:
            return []  # an operand of unknown rank is broadcast to the others
        if axis is None or labels is None or (node.signature.any_rank and not operand.dims):
            return [(Axis(operand), of_all_axes)]
        label = node.label_of(axis)
        kept = set(node.signature.output) - {None}
        sizes = zip((*labels, *[None] * (operand.rank or 0)), operand.dims or ())
        if label is None:
            return [(size, reading) for own, size in sizes if own not in kept]
        return [(size, reading) for own, size in sizes if own == label]

    def _behind_value(self, node: Node, reading: SizeReading) -> List[_Step]:
        node = plain(node, Trait.KEEPS_ORDER)
        if node.is_known:
            return [(size, reading) for size in node.value.flat]
        if has(node, Trait.READS_SHAPE):
            return [(Axis(operand), reading) for operand in node.inputs]
        if has(node, Trait.PICKS) and node.signature:
            return [(node.inputs[index], reading) for index in node.signature.inputs]
        is_longest = is_a(node, MAX) and lengths_in(node.inputs[0]) is reading.masked_by
        if reading.cut or not is_longest:
            self.deciding.append((node, reading.reader))
        return []


def grows(result: Node) -> bool:
    """Say whether `result` is an array that a loop has filled, and that was empty before."""
    variable = loops.variable_of(result)
    array = plain(variable.initial) if variable and variable.head is not result else result
    return loops.is_new_array(array) and array is not result and rows.is_empty(array)


def _places_entries(node: Node) -> bool:
    return record_of(node).tracing.background(node) is not None


def _cutting_bounds(node: Node, sizing: Node) -> List[Size]:
    """Return the known entries of `sizing` that are not just the size of their axis."""
    if has(node, Trait.ARRAY) or sizing.value is None:
        return []
    shapes = [each.dims or () for each in (node, node.inputs[0])]
    return [
        entry
        for at, entry in enumerate(sizing.value.flat)
        if entry is not None and all(sizes[at : at + 1] != (entry,) for sizes in shapes)
    ]
