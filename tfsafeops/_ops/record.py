"""The record of an op, and the table of all records."""

import enum
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np

from tfsafeops._backprop.fused import WeightFactors
from tfsafeops._forms.examples import Examples, Unfolding
from tfsafeops._forms.form import Form
from tfsafeops._graph.layout import Items, Layout
from tfsafeops._graph.node import Node, shaped_like
from tfsafeops._graph.signature import Signature
from tfsafeops._graph.size import Size
from tfsafeops._ops.patterns import Simpler
from tfsafeops._ops.sample import Example
from tfsafeops._tf import tf

ANY = -1  # in `rules`, every input
WHOLE = "each example gets all of the input"  # what `regroup` may say in place of a layout


class Trait(enum.Flag):
    """What is true of an op, apart from its axes."""

    NONE = 0
    # How the output is made of the inputs' entries.
    IDENTITY = enum.auto()  # it gives input 0 as it is
    COPIES = enum.auto()  # and its gradient too
    KEEPS_ORDER = enum.auto()  # it gives the entries of input 0 in order, perhaps repeated
    PICKS = enum.auto()  # each entry of the output is one of the inputs' entries
    SELECTS = enum.auto()  # input 0 chooses between the other two
    JOIN = enum.auto()  # it gives one of its inputs, as control flow decides
    FILLS = enum.auto()  # its entries are all alike
    ELEMENTWISE = enum.auto()  # with broadcasting
    BROADCASTS = enum.auto()  # along its labels, though it is not elementwise
    COMPARES = enum.auto()
    LOGICAL = enum.auto()  # it makes flags of flags
    REDUCES = enum.auto()
    SUMS = enum.auto()  # along the labels that the output lacks
    LINEAR = enum.auto()  # in each input whose zero gives zero, or in all together
    # What it does with items, such as the entries of a sparse tensor.
    LISTS = enum.auto()  # it makes items, and the rows that they belong to
    SCATTERS = enum.auto()  # it makes a row of the items that name it
    ARRAY = enum.auto()  # it makes, changes or reads a TensorArray or a tensor list
    # Where its values and sizes come from.
    FED = enum.auto()  # it brings data into the graph
    KEYED = enum.auto()  # it makes random values of its settings alone
    READS_VARIABLE = enum.auto()  # it has state, but changes none
    READS_SHAPE = enum.auto()
    SIZED_BY_VALUES = enum.auto()  # its inputs' values decide how large the output is
    # What only guides a guess, or the building of the loop method.
    LAYER = enum.auto()  # input 0 is usually a batch, and input 1 a weight
    LOOKS_UP = enum.auto()  # it makes a row of each id
    STATIC = enum.auto()  # XLA knows its value while it compiles
    UNIQUE = enum.auto()  # a copy of it would be another one, uninitialised or unfed
    ANY_ROWS = enum.auto()  # its gradient takes the batch's size from its operands alone


class OwnRows(NamedTuple):
    """The layout of some `rows`, and the term of the indices that moves on `stride` an example."""

    layout: Layout
    rows: Size
    counter: Node
    stride: Optional[Size]


class CoordinateUse(NamedTuple):
    """`reader` uses a column of `coordinates`, or all of them, only to find places."""

    reader: Node
    coordinates: Node
    column: Optional[int]


class Claim(NamedTuple):
    """That `items` belong to the examples which `layout` gives them."""

    items: Items
    layout: Layout


class Placing(NamedTuple):
    """Where the examples lie in the inputs of an op that moves entries by their coordinates."""

    inputs: Mapping[int, Optional[Layout]]  # None for one whose values do not matter
    uses: Sequence[CoordinateUse] = ()
    lists: Sequence[Node] = ()  # whose entries say whose each item is
    claims: Sequence[Claim] = ()  # which a run has to confirm
    further: Mapping[Node, Layout] = {}  # what is read in place of some inputs

    @property
    def needs_coordinates(self) -> bool:
        """Whether a run has to read them, to find the examples or to confirm a claim."""
        return bool(self.claims) or any(each and each.items for each in self.inputs.values())


class Output(NamedTuple):
    """An output that the examples read, and how its cotangent unfolds into theirs."""

    node: Node
    cotangent: tf.Tensor
    unfolding: Unfolding


class SharedInput(NamedTuple):
    """An op whose input at `position` is shared. `node` is the first of its `outputs`."""

    node: Node
    position: int
    outputs: Mapping[int, Output]
    examples: Examples
    factors: Optional[Dict[int, List[WeightFactors]]]  # from a hand-written gradient
    inputs: Sequence[tf.Tensor]  # as the op's gradient read them: finite wherever they are dead

    def value(self, index: int) -> tf.Tensor:
        return shaped_like(self.node.inputs[index], self.inputs[index])

    @property
    def operand(self) -> Node:
        return self.node.inputs[self.position]

    @property
    def cotangent(self) -> tf.Tensor:
        return self.outputs[self.node.tensor.value_index].cotangent

    @property
    def unfolding(self) -> Unfolding:
        return self.outputs[self.node.tensor.value_index].unfolding


class Rule(NamedTuple):
    """Gives each example's gradient of a shared input, wherever it `applies`."""

    form: Callable[[SharedInput], Form]
    applies: Callable[[Node, int], bool] = lambda node, index: True


class InferenceFacts(NamedTuple):
    """What gives a node its rank, its sizes and its value."""

    # The sizes of the output, where `axes` does not give them, and the value of a small integer.
    shape: Optional[Callable[[Node], Sequence[Optional[Size]]]] = None
    value: Optional[Callable[[Node], np.ndarray]] = None
    # The rank that it tells of an operand of unknown rank.
    operand_rank: Optional[Callable[[Node], Optional[int]]] = None
    # The ranks of its inputs, given that of the output if anything tells it.
    ranks: Callable[[Node, Optional[int]], Mapping[int, int]] = lambda node, rank: {}


class TracingFacts(NamedTuple):
    """What follows the examples through an op, where its signature cannot."""

    # Where the examples lie in an input, if the output has them on an axis without a label.
    regroup: Optional[Callable[[Node, Layout, Size], Union[Layout, str, None]]] = None
    # Where the examples lie in input 0, if each picks from its own rows.
    own_rows: Optional[Callable[[Node, Size], Optional[OwnRows]]] = None
    # The same of the output, if each example sends entries to its own rows.
    own_places: Optional[Callable[[Node, Size], Optional[OwnRows]]] = None
    # Where the examples lie in the inputs, if coordinates decide that. None leaves it to `axes`.
    places: Optional[Callable[[Node, Layout, Size], Optional[Placing]]] = None
    # What the output holds wherever no entry was placed.
    background: Callable[[Node], Any] = lambda node: None


class LengthFacts(NamedTuple):
    """What tells whether the batch's size or a padded length shows in a loss."""

    # The shapes whose entries show in the output's values.
    shows: Callable[[Node], List[Node]] = lambda node: []
    # By input and axis, the input with the lengths past which nothing is read.
    stops_at: Mapping[Tuple[int, int], int] = {}
    # The settings that only say how large the output is, and those that stretch its contents too.
    sizing: Tuple[int, ...] = ()
    extents: Tuple[int, ...] = ()
    # A shape whose first entry is the size of the output's first axis, whatever the items are.
    rows_from: Callable[[Node], Optional[Node]] = lambda node: None
    # Whether more entries at the end of an input's axis would leave the output's as they are.
    from_start: Callable[[Node, int, int], bool] = lambda node, index, axis: False
    # By how much at most an axis without a label is shorter than its source or its `sizing`.
    shortens: Callable[[Node], Optional[int]] = lambda node: None
    # Whether the output is zero, given which of the inputs in its signature are.
    keeps_zero: Optional[Callable[[List[bool]], bool]] = None
    # For a comparison: an input, and the result once that is no less than the other.
    masks: Optional[Tuple[int, bool]] = None


class OnePassFacts(NamedTuple):
    """What gives each example's gradient from one backward pass."""

    # By input, for one that is shared while the output is the examples'.
    rules: Mapping[int, Rule] = {}
    # What those rules need to hold in a run. They must not fail if it does not.
    assumes: Callable[[Node], List[tf.Tensor]] = lambda node: []
    # What takes the place of the op's gradient function, where that is slow or cannot run. Only the
    # gradients of the examples' inputs matter.
    gradient: Callable[[Node], Optional[Callable[..., Any]]] = lambda node: None
    # For a shared output: its form to that of an input. None takes the op's own gradient.
    pull: Callable[[Node, int, Form], Optional[Form]] = lambda node, index, form: None
    # Why no form can pass from a shared output to an input.
    blocks: Callable[[Node, int], Optional[str]] = lambda node, index: None


class OpRecord(NamedTuple):
    """All that is known of some op types. A function may raise `UnknownAxes` to say nothing."""

    types: Tuple[str, ...]
    # How the example axis passes through. Without it, the op may mix examples.
    axes: Union[Signature, Callable[[Node], Signature], None]
    example: Optional[Example] = None
    # Any other attribute that has a default must be at it, apart from dtypes, shapes and counts.
    attributes: str = ""
    traits: Trait = Trait.NONE
    # For a reduction of all axes: its result, from its input and a function that sums any terms.
    of_sums: Optional[Callable[[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]], tf.Tensor]] = None
    stands_for: Optional[Callable[[tf.Tensor], Simpler]] = None
    inference: InferenceFacts = InferenceFacts()
    tracing: TracingFacts = TracingFacts()
    lengths: LengthFacts = LengthFacts()
    one_pass: OnePassFacts = OnePassFacts()

    def with_facts(self, **facts: Any) -> "OpRecord":
        """Return a copy that has each of `facts` in the group with such a field."""
        for name in ("inference", "tracing", "lengths", "one_pass"):
            group = getattr(self, name)
            own = {field: facts.pop(field) for field in group._fields if field in facts}
            facts[name] = group._replace(**own)
        return self._replace(**facts)

    def signature(self, node: Node) -> Optional[Signature]:
        return self.axes(node) if callable(self.axes) else self.axes

    def rule(self, index: int) -> Optional[Rule]:
        return self.one_pass.rules.get(index, self.one_pass.rules.get(ANY))


def first(are_zero: List[bool]) -> bool:
    return are_zero[0]


def rank_changed_by(change: int, index: int = 0) -> Callable[[Node, Optional[int]], Dict[int, int]]:
    return lambda node, rank: {} if rank is None else {index: rank - change}


def always(node: Node, index: int, axis: int) -> bool:
    return True


RECORDS: Dict[str, OpRecord] = {}
UNKNOWN = "<unknown>"
_NO_RECORD = OpRecord((), None)
_DEFAULTS: Dict[str, Dict[str, Any]] = {}  # by op type, since its definition is slow to read


def define(
    types: str, axes: Any, example: Example, traits: Trait = Trait.NONE, **facts: Any
) -> OpRecord:
    """Record ops. A type in angle brackets is a kind of node that TensorFlow has no op for."""
    record = OpRecord(tuple(types.split()), axes, example, traits=traits).with_facts(**facts)
    assert not RECORDS.keys() & set(record.types), types
    RECORDS.update(dict.fromkeys(record.types, record))
    return record


def family(axes: Any, traits: Trait = Trait.NONE, **shared: Any) -> Callable[..., OpRecord]:
    """Return a `define` for ops that have these in common. Each may add traits, or set facts."""
    return lambda types, example, own=Trait.NONE, axes=axes, **facts: define(
        types, axes, example, traits | own, **{**shared, **facts}
    )


def record_of(node: Node) -> OpRecord:
    return RECORDS.get(node.kind, _NO_RECORD)


def is_a(node: Node, *records: OpRecord) -> bool:
    return any(node.kind in record.types for record in records)


def has(node: Node, traits: Trait) -> bool:
    """Say whether `node` has any of `traits`."""
    return type_has(node.kind, traits)


def type_has(op_type: str, traits: Trait) -> bool:
    return bool(RECORDS.get(op_type, _NO_RECORD).traits._value_ & traits._value_)  # `value` is slow


def behind(node: Node, traits: Trait = Trait.IDENTITY) -> Node:
    """Follow input 0 back through the ops that have any of `traits`."""
    while has(node, traits):
        node = node.inputs[0]
    return node


def strange_attribute(op: tf.Operation) -> Optional[str]:
    """Name an attribute that `op`'s record does not know, and that is not at its default."""
    if op.type not in _DEFAULTS:
        definition = op.op_def
        counts = [each.number_attr for each in (*definition.input_arg, *definition.output_arg)]
        _DEFAULTS[op.type] = {
            each.name: each.default_value
            for each in definition.attr
            if each.HasField("default_value") and each.name not in counts
            if "type" not in each.type and "shape" not in each.type
        }
    known = RECORDS[op.type].attributes.split()
    for name, default in _DEFAULTS[op.type].items():
        if name not in known and op.node_def.attr.get(name, default) != default:
            return name
    return None
