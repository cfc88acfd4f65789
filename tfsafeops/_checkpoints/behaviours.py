"""What the cells of a graph compute with their weights.

The objects that built the graph may be gone. Our layers leave notes in it. For any other cell, the
ops between a bias and its activations tell the settings.
"""

import collections
import math
import re
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._checkpoints.cell_weights import GRU, JOINED, KERAS, LSTM, RNN, CellWeights
from tfsafeops._layers import notes
from tfsafeops._layers.notes import Behaviour
from tfsafeops._tf import tf
from tfsafeops._tf.nodes import BACKWARD_NAME, FORWARDERS, Edge, InlinedOp, flattened, source_of
from tfsafeops._tf.stock_cells import NORMS

IRREGULAR = Behaviour(activation=None, gate=None)

_SUMS = ("Add", "AddV2")
_CLIPS = {"Minimum": 1, "ClipByValue": 2}  # the position of the upper bound
_KEEP_VALUES = re.compile(
    r"AddN|BiasAdd|Bitcast|Cast|ConcatV2|Exit|ExpandDims|Gather(V2|Nd)?|Merge|Pack|ReadVariableOp|"
    r"Reshape|Reverse.*|Select(V2)?|(Strided)?Slice|SplitV?|Squeeze|StopGradient|"
    r"Tensor(Array|List).*|Transpose|Unpack"
)
_BYSTANDERS = ("IdentityN", "Shape", "ShapeN", "Size", "TensorListPushBack", "ZerosLike")
# With their defaults of forget_bias and cell_clip, which an export may leave out.
_BLOCK_LSTMS = {"LSTMBlockCell": (1.0, 3.0), "BlockLSTM": (1.0, 3.0), "BlockLSTMV2": (0.0, 0.0)}
_WITH_TANH_AND_SIGMOID = re.compile("GRUBlockCell|CudnnRNN(V.)?")
_KERNEL_OF_0_2 = "TfsafeopsRecurrenceV1"  # in saved graphs, from before there were notes
_ITS_ACTIVATIONS = {0: "tanh", 1: "sigmoid", 4: "relu"}
_CANDIDATE, _FORGET_GATE = 1, 2
_PARTITION = re.compile(r"/part_\d+$")


class _End(NamedTuple):
    """An op at which a variable stops being a term of a sum."""

    node: InlinedOp
    gate: Optional[int]  # which quarter of a joined LSTM's product reaches it
    added: float  # the constants that were added on the way


class GraphReader:
    def __init__(self, graph_def: tf.GraphDef, collection: Iterable[Any]) -> None:
        """`collection` holds the graph's notes."""
        self._notes = notes.read(collection)
        self.order = {_PARTITION.sub("", node.name): at for at, node in enumerate(graph_def.node)}
        self._partitions: Dict[str, List[InlinedOp]] = collections.defaultdict(list)
        # Each with the position at which it reads, and the output that it reads.
        self._consumers: Dict[InlinedOp, List[Tuple[InlinedOp, int, int]]]
        self._consumers = collections.defaultdict(list)
        for node in flattened(graph_def, []):
            self._partitions[_PARTITION.sub("", node.name)].append(node)
            if not BACKWARD_NAME.search(node.name):
                for position, edge in enumerate(node.inputs):
                    while edge.node.op == "IdentityN":  # whose inputs stay apart
                        edge = edge.node.inputs[edge.port]
                    self._consumers[edge.node].append((node, position, edge.port))

    def behaviour(self, cell: CellWeights) -> Optional[Behaviour]:
        """Return None if the graph does not show it, as when the cell is never called."""
        for name in self._notes.keys() & set(cell.names):
            return self._notes[name]
        if cell.layout == JOINED and cell.kind == LSTM:
            return self._joined_lstm(cell)
        names = [name for part, name in zip(cell.parts, cell.names) if part.endswith("bias")]
        ends = [end for name in names for end in self._ends(name) if not end.added]
        if not names and cell.layout == KERAS:  # start behind the products instead
            products = {end.node for name in cell.names[:2] for end in self._ends(name)}
            products = {node for node in products if "MatMul" in node.op}
            ends = self._ends_from(products)
        return _from_activations([end.node for end in ends], cell.kind)

    def _joined_lstm(self, cell: CellWeights) -> Optional[Behaviour]:
        if cell.has_layer_norm:
            shifts = enumerate(cell.name_of(f"{norm}/beta") for norm in NORMS[:4])
            ends = [end._replace(gate=at) for at, name in shifts for end in self._normed(name)]
        elif "bias" in cell.parts:
            bias = self._partitions[cell.name_of("bias")]
            ends = self._ends_from(bias, has_quarters=True, has_peepholes=cell.has_peepholes)
        else:
            return None
        found = {_of_a_block(end.node) for end in ends if end.node.op in _BLOCK_LSTMS}
        gates = [end for end in ends if end.gate is not None]
        if gates:
            found.add(self._from_gates(cell, gates))
        if len(found) > 1:
            return IRREGULAR
        return found.pop() if found else None

    def _from_gates(self, cell: CellWeights, ends: List[_End]) -> Behaviour:
        forget_gates = [end for end in ends if end.gate == _FORGET_GATE]
        gates = {(end.gate, end.node.op) for end in ends if end.gate != _CANDIDATE}
        if (
            gates != {(0, "Sigmoid"), (2, "Sigmoid"), (3, "Sigmoid")}
            or any(end.added for end in ends if end.gate != _FORGET_GATE)
            or len({end.added for end in forget_gates}) > 1
        ):
            return IRREGULAR
        if cell.has_layer_norm:
            after_memory = [end.node for end in self._normed(cell.name_of("state/beta"))]
        else:
            after_memory = self._after([end.node for end in forget_gates], ["Mul"], _SUMS, _CLIPS)
        after_projection = []
        if cell.projection:
            products = [end.node for end in self._ends(cell.name_of("projection/kernel"))]
            after_projection = self._after([n for n in products if n.op == "MatMul"], _CLIPS)
        activation = _one_name({end.node.op.lower() for end in ends if end.gate == _CANDIDATE})
        clips = _bound(after_memory), _bound(after_projection)
        return Behaviour(activation, "sigmoid", forget_gates[0].added, *clips)

    def _after(self, nodes: List[InlinedOp], *steps: Any) -> List[InlinedOp]:
        """Return the ends of the paths from `nodes` whose ops have these types in turn."""
        for op_types in steps:
            following = (node for each in nodes for node, *_ in self._consumers[each])
            nodes = [node for node in following if node.op in op_types]
        return nodes

    def _ends(self, name: str) -> List[_End]:
        return self._ends_from(self._partitions[name])

    def _normed(self, shift: str) -> List[_End]:
        """Return the ends of a layer norm, which subtracts the scaled mean from its `shift`."""
        differences = (end.node for end in self._ends(shift) if end.node.op == "Sub")
        return self._ends_from(node for node in differences if node.inputs[1].node.op == "Mul")

    def _ends_from(
        self, nodes: Iterable[InlinedOp], has_quarters: bool = False, has_peepholes: bool = False
    ) -> List[_End]:
        pending = [_End(node, None, 0.0) for node in nodes]
        seen = set(pending)
        ends: List[_End] = []
        while pending:
            for step, goes_on in self._following(pending.pop(), has_quarters, has_peepholes):
                if step not in seen:
                    seen.add(step)
                    (pending if goes_on else ends).append(step)
        return ends

    def _following(
        self, at: _End, has_quarters: bool, has_peepholes: bool
    ) -> Iterator[Tuple[_End, bool]]:
        splits = (
            has_quarters and at.node.op == "Split" and at.node.definition.attr["num_split"].i == 4
        )
        for node, position, port in self._consumers[at.node]:
            step = _End(node, port if splits else at.gate, at.added)
            if node.op in _SUMS:
                other = node.inputs[1 - position]
                constant = _scalar(other)
                is_peephole = has_peepholes and other.node.op == "Mul"
                goes_on = constant is not None or step.gate is None or is_peephole
                yield step._replace(added=at.added + (constant or 0.0)), goes_on
            elif node.op not in _BYSTANDERS:
                yield step, node.op in FORWARDERS or bool(_KEEP_VALUES.fullmatch(node.op))


def _of_a_block(node: InlinedOp) -> Behaviour:
    pairs = zip(map(node.attr, ("forget_bias", "cell_clip")), _BLOCK_LSTMS[node.op])
    forget_bias, clip = (default if given is None else given.f for given, default in pairs)
    return Behaviour(forget_bias=forget_bias, cell_clip=clip if clip > 0 else None)


def _from_activations(nodes: List[InlinedOp], kind: str) -> Optional[Behaviour]:
    """Tell the candidate's activation from the gates' by their numbers: there are more gates."""
    for node in nodes:
        if node.op == _KERNEL_OF_0_2:
            activation, gate = (node.definition.attr[name].i for name in ("activation", "gate"))
            return Behaviour(_ITS_ACTIVATIONS.get(activation), _ITS_ACTIVATIONS.get(gate))
        if _WITH_TANH_AND_SIGMOID.fullmatch(node.op):
            return Behaviour()
    names = [node.op.lower() for node in set(nodes)]
    if {"mul", "realdiv", *notes.NAMED_ACTIVATIONS}.isdisjoint(names):  # a hard sigmoid scales
        return None
    names = [name for name in names if name in notes.NAMED_ACTIVATIONS]
    if kind == RNN:
        return Behaviour(_one_name(set(names)))
    others = [name for name in names if name != "sigmoid"]
    # One op may serve both gates of a GRU.
    has_sigmoid_gates = len(names) - len(others) >= max(1, len(others) + (kind != GRU))
    return Behaviour(_one_name(set(others))) if has_sigmoid_gates else IRREGULAR


def _one_name(op_names: Any) -> Optional[str]:
    is_named = len(op_names) == 1 and op_names <= set(notes.NAMED_ACTIVATIONS)
    return next(iter(op_names)) if is_named else None


def _bound(nodes: Sequence[InlinedOp]) -> Optional[float]:
    """Return the bound of the clip among `nodes`, if there is one."""
    for node in nodes:
        if node.op in _CLIPS:
            bound = _scalar(node.inputs[_CLIPS[node.op]])
            return math.nan if bound is None else bound
    return None


def _scalar(edge: Edge) -> Optional[float]:
    source = source_of(edge, FORWARDERS | {"Cast"}).node
    value = source.attr("value") if source.op == "Const" else None
    if value is None or value.tensor.tensor_shape.dim:
        return None
    return float(tf.make_ndarray(value.tensor))
