"""What the analysis finds in the way of one pass or of privacy, as data."""

import enum
import re
from typing import Any, Hashable, Iterable, List, NamedTuple, Optional, Tuple

from tfsafeops._graph.node import Node
from tfsafeops._ops.channels import BATCH_NORM
from tfsafeops._ops.record import is_a
from tfsafeops._tf import callers


class Kind(enum.Enum):
    COMPARES = enum.auto()  # a known op does compare the examples' values
    WRITES = enum.auto()  # a state is set from the batch
    MIXES = enum.auto()  # an example's loss may read the values of another
    UNKNOWN_OP = enum.auto()
    UNKNOWN_SHAPE = enum.auto()
    NOT_SPLIT = enum.auto()  # a scalar loss could not be taken apart
    NOT_EXAMPLES = enum.auto()  # the losses are those of tokens, of groups or of the whole batch
    BATCH_SIZE = enum.auto()
    POSITION = enum.auto()  # of an example in the batch
    PADDING = enum.auto()
    SHARED_INPUT = enum.auto()  # that may hold the batch
    UNCHECKED = enum.auto()  # a guess that no run can confirm
    BOUND = enum.auto()  # the batch sets `clip_norm`
    NO_RULE = enum.auto()  # one pass cannot split a weight's gradient by example


# With each example alone, these would train another model than its author meant.
CHANGES_THE_MODEL = frozenset({Kind.COMPARES, Kind.WRITES})
# With these, an example's gradient may depend on the batch, but not on other examples' values.
KEEPS_VALUES_APART = frozenset(
    {Kind.BATCH_SIZE, Kind.POSITION, Kind.PADDING, Kind.SHARED_INPUT, Kind.UNCHECKED, Kind.BOUND}
)

DECLARE = "say so with tso.declare_separable."
_OTHER_OPS = "Write that part with other ops."
_COMPUTE_ALONE = "Compute that from each example alone, or take it from outside the batch."
_REPLACE_BATCH_NORM = (
    "Use layer or group normalisation, or freeze it with training=False, as a bool, not a tensor."
)
_NORMALISING = re.compile(r"(?i)(.*?(batch_?norm|(?<![^/])moments)[^/]*)")


class GraphFinding(NamedTuple):
    kind: Kind
    fact: str  # a clause that names the nodes
    nodes: Tuple[Node, ...]
    remedy: str  # whole sentences

    @property
    def may_mix(self) -> bool:
        """Whether an example may read the values of another."""
        return self.kind not in KEEPS_VALUES_APART

    @property
    def culprits(self) -> List[Node]:
        """An input counts only if nothing else is named."""
        return [node for node in self.nodes if node.inputs] or list(self.nodes)

    @property
    def locations(self) -> Tuple[str, ...]:
        """The "file:line" of the user's code that built the nodes."""
        lines = (callers.users_line(node.op) for node in self.culprits)
        return tuple(dict.fromkeys(filter(None, lines)))

    def __str__(self) -> str:
        return f"{located(self.fact, self.locations)}. {self.remedy}".rstrip()


def located(fact: str, locations: Tuple[str, ...]) -> str:
    return f"{fact} (at {' and '.join(locations)})" if locations else fact


def described(findings: Iterable[GraphFinding]) -> str:
    """Return the first of the findings that share a remedy, one after another."""
    firsts: dict = {}
    for finding in findings:
        firsts.setdefault(finding.remedy, finding)
    return " ".join(map(str, firsts.values()))


def found(kind: Kind, template: str, *parts: Any, remedy: str) -> GraphFinding:
    """The nodes among `parts`, which fill `template`, become those of the finding."""
    nodes = tuple(part for part in parts if isinstance(part, Node))
    return GraphFinding(kind, template.format(*parts), nodes, remedy)


def mixing(template: str, *parts: Any, remedy: str = _COMPUTE_ALONE) -> GraphFinding:
    finding = found(Kind.MIXES, template, *parts, remedy=remedy)
    is_batch_norm = any(map(batch_norm_of, finding.nodes))
    return finding._replace(remedy=_REPLACE_BATCH_NORM) if is_batch_norm else finding


def reads_all(reader: Node, entry: Node) -> GraphFinding:
    if entry is reader:
        return mixing("{} reads all the examples together", reader)
    template = "{} reads all the examples together, and {} hands the result to each"
    return mixing(template, reader, entry)


def no_rule(template: str, *parts: Any, remedy: str = _OTHER_OPS) -> GraphFinding:
    return found(Kind.NO_RULE, template, *parts, remedy=remedy)


def unknown_shape(template: str, *parts: Any) -> GraphFinding:
    remedy = "Give the inputs their shapes, as set_shape does."
    return found(Kind.UNKNOWN_SHAPE, template, *parts, remedy=remedy)


def unknown_op(template: str, *parts: Any) -> GraphFinding:
    remedy = f"If it keeps the examples apart, {DECLARE}"
    return found(Kind.UNKNOWN_OP, template, *parts, remedy=remedy)


def batch_size(reader: Node) -> GraphFinding:
    remedy = "Pass losses that do not, and divide the clipped sum by a constant."
    return found(Kind.BATCH_SIZE, "{} depends on the size of the batch", reader, remedy=remedy)


def position(node: Node) -> GraphFinding:
    remedy = "Feed such values with the examples, or draw them anew in each run."
    template = "{} depends on an example's position in the batch"
    return found(Kind.POSITION, template, node, remedy=remedy)


def padding(reader: Node, source: Node, is_masked: bool = False) -> GraphFinding:
    if source.tensor.shape.ndims is None:
        template = "{} may depend on a size of {}, whose rank is unknown"
        return found(Kind.PADDING, template, reader, source, remedy="Give it a shape.")
    remedy = (
        "A mask hides that only if it is made of the very lengths that set this size. Otherwise "
        "give all batches one static length."
        if is_masked
        else "Multiply by tf.sequence_mask(lengths) before you sum over steps, or give all batches "
        "one static length."
    )
    template = "{} may depend on the padded length, which comes from {}"
    return found(Kind.PADDING, template, reader, source, remedy=remedy)


def batch_norm_of(node: Node) -> Optional[Hashable]:
    """Return what the ops of one batch norm share. Without the fused op, only their names tell.

    That chooses the words of a finding, and never whether there is one.
    """
    if is_a(node, BATCH_NORM):
        return node.op, node.body
    scope = _NORMALISING.match(node.op.name)
    return scope and (scope.group(), node.body)
