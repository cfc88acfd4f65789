"""One tensor of the forward graph, and what the proof knows about it."""

from typing import Any, Dict, Hashable, List, Optional, Tuple

from tfsafeops._graph.shapes import sizes_of
from tfsafeops._graph.signature import Labels, Signature, UnknownAxes
from tfsafeops._graph.size import Size
from tfsafeops._tf import bodies, calls, tf

Dims = Optional[Tuple[Size, ...]]


class Body:
    """A function as one op runs it: a call, a v2 loop or a v2 cond. That op is in `outer`."""

    def __init__(
        self,
        op: tf.Operation,
        functions: bodies.Functions,
        graph: tf.Graph,
        outer: Optional["Body"],
    ) -> None:
        self.op, self.functions, self.graph, self.outer = op, functions, graph, outer
        self.is_call, self.is_loop = op.type in calls.TYPES, op.type in bodies.LOOPS
        self.lineage: List[Body] = [self, *(outer.lineage if outer else ())]


class Node:
    def __init__(self, tensor: tf.Tensor, body: Optional[Body]) -> None:
        self.tensor, self.op, self.body = tensor, tensor.op, body
        self.bodies = body.lineage if body else []  # innermost first
        # The outermost op that runs the function which this tensor is in, or is a result of.
        self.caller: Optional[tf.Operation] = self.bodies[-1].op if body else None
        self.kind: str = self.op.type  # names its record
        self.inputs: List[Node] = []
        self.choosers = 0  # how many of a join's last inputs only decide among the others
        self.override: Optional[str] = None
        self.strange_attribute: Optional[str] = None  # one that its type's record does not know
        self.position = -1
        self.signature: Optional[Signature] = None
        self.dims: Dims = None
        self.assumed_rank = False
        self.has_siblings = False  # the loss reads other outputs of its op too
        self.has_gradient: Optional[bool] = None  # once that is asked for
        self.reads_feeds = False
        self.is_key = False  # the secret from which a private step makes its random numbers
        self.is_public = False  # the caller owns the data, and this is none of its inputs
        self.holds_batch_data = False
        self.key: Optional[str] = None  # of its value, once that is asked for
        self.placings: Dict[Any, Any] = {}  # by layout and batch, so that a guess is made once
        # Of a loop's stacked results: what stands for it if its rows are the examples, or why none.
        self.by_rows: Any = None
        self.value: Any = None  # of a small integer tensor: an array of sizes and Nones

    @property
    def rank(self) -> Optional[int]:
        return None if self.dims is None else len(self.dims)

    @property
    def static_shape(self) -> Tuple[Any, ...]:
        assert self.dims is not None
        return tuple(size if isinstance(size, int) else None for size in self.dims)

    @property
    def is_known(self) -> bool:
        """Whether its value is made of sizes and constants alone."""
        return self.value is not None and all(entry is not None for entry in self.value.flat)

    def attr(self, name: str, default: Any = None) -> Any:
        try:
            value = self.op.get_attr(name)
        except ValueError:
            return default
        return value.decode() if isinstance(value, bytes) else value

    @property
    def is_its_op(self) -> bool:
        """A node that stands for several ops has other inputs than its last one."""
        given = list(self.op.inputs)
        return len(given) == len(self.inputs) and all(
            each.tensor is tensor for each, tensor in zip(self.inputs, given)
        )

    def chooses(self, index: int) -> bool:
        return index >= len(self.inputs) - self.choosers

    def label_of(self, axis: int) -> Hashable:
        output = self.signature.output if self.signature else ()
        return output[axis] if axis < len(output) else None

    def input_label(self, index: int, axis: int) -> Hashable:
        labels = self.signature.inputs.get(index) if self.signature else None
        return labels[axis] if labels and axis < len(labels) else None

    def axis_ahead(self, index: int, axis: int) -> Optional[int]:
        """Return the output's axis that has the label of an input's `axis`."""
        label = self.input_label(index, axis)
        output = self.signature.output if self.signature else ()
        return output.index(label) if label is not None and label in output else None

    def axes_behind(self, axis: int) -> List[Tuple["Node", int]]:
        """Return the inputs that have the label of `axis`, each with its own axis."""
        label = self.label_of(axis)
        inputs = self.signature.inputs.items() if self.signature and label is not None else ()
        return [(self.inputs[i], own.index(label)) for i, own in inputs if own and label in own]

    def __str__(self) -> str:
        caller = None if self.caller is self.op else self.caller
        place = "" if caller is None else f" inside '{caller.name}'"
        return f"'{self.op.name}' ({self.op.type}){place}"


def dims(node: Node) -> Tuple[Size, ...]:
    if node.dims is None:
        raise UnknownAxes
    return node.dims


def labels(node: Node) -> Labels:
    return tuple(range(len(dims(node))))


def output_rank(node: Node) -> int:
    if node.tensor.shape.ndims is None:
        raise UnknownAxes
    return node.tensor.shape.ndims


def entries(node: Node) -> List[Optional[Size]]:
    """Return the entries of a small integer tensor, with None for each unknown one."""
    if node.value is None:
        raise UnknownAxes
    return list(node.value.flat)


def integers(node: Node) -> List[int]:
    found = [entry for entry in entries(node) if isinstance(entry, int)]
    if len(found) != node.value.size:
        raise UnknownAxes
    return found


def axes(node: Node, rank: int) -> List[int]:
    """Return the entries of `node` as non-negative axes."""
    return [axis % rank for axis in integers(node)] if rank else []


def output_labels(node: Node) -> Labels:
    assert node.signature is not None
    return node.signature.output[: node.rank]


def input_labels(node: Node, index: int) -> Labels:
    assert node.signature is not None
    return (node.signature.inputs[index] or ())[: node.inputs[index].rank]


def sizes_for(node: Node) -> List[Any]:
    return sizes_of(node.tensor, node.static_shape)


def tensor_of(node: Node) -> tf.Tensor:
    """Return `node`'s tensor with all that the proof knows of its shape."""
    return shaped_like(node, node.tensor)


def shaped_like(node: Node, tensor: tf.Tensor) -> tf.Tensor:
    shape = tensor.shape  # TensorFlow 1 takes no two unknown sizes for equal
    if node.dims is None or (shape.ndims is not None and (*shape.as_list(),) == node.static_shape):
        return tensor
    tensor = tf.identity(tensor)
    tensor.set_shape(node.static_shape)
    return tensor
