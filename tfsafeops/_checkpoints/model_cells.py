"""The cells of a graph, and whether each computes what cuDNN does.

The objects that built the graph may be gone. So the variables' names and shapes tell the cells, and
the ops between a bias and its activations tell their settings.
"""

import collections
import re
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Set, Tuple

from tfsafeops._checkpoints import cell_weights
from tfsafeops._checkpoints.cell_weights import GATES, GRU, JOINED, KERAS, LSTM, RNN, Cell
from tfsafeops._recurrence import compiled
from tfsafeops._tf import saving, tf
from tfsafeops._tf.nodes import BACKWARD_NAME, FORWARDERS, Edge, Node, flattened, source_of

Shapes = Mapping[str, Sequence[int]]

_RECURRENT_KERNEL = re.compile(r"(.*)/recurrent_kernel(_\d+)?")  # Keras 1.15 numbers a stack's
_GRU_KERNEL = re.compile(r"(.*)/(gates/kernel|w_ru)")
_SUMS = ("Add", "AddV2")
_KEEP_VALUES = re.compile(
    r"AddN|BiasAdd|Bitcast|Cast|ConcatV2|Exit|ExpandDims|Gather(V2|Nd)?|Merge|Pack|ReadVariableOp|"
    r"Reshape|Reverse.*|Select(V2)?|(Strided)?Slice|SplitV?|Squeeze|StopGradient|"
    r"Tensor(Array|List).*|Transpose|Unpack"
)
_BYSTANDERS = ("IdentityN", "Shape", "ShapeN", "Size", "TensorListPushBack", "ZerosLike")
_FUSED = re.compile("LSTMBlockCell|BlockLSTM(V2)?|CudnnRNN(V.)?")
_FORGET_GATE = 2
_LSTM_ACTIVATIONS = {(0, "Sigmoid"), (1, "Tanh"), (2, "Sigmoid"), (3, "Sigmoid")}


class Maths(NamedTuple):
    forget_bias: float = 0.0
    obstacle: Optional[str] = None  # why it is not what cuDNN computes, and what to build instead


class _End(NamedTuple):
    """An op at which a bias stops being a term of a sum."""

    node: Node
    gate: Optional[int]  # which quarter of a joined LSTM's product reaches it
    added: float  # the constants that were added on the way


class ModelCells:
    def __init__(self, graph: tf.Graph, variables: Mapping[str, List[tf.Variable]]) -> None:
        """`variables` holds the partitions of each variable, in the order of their creation."""
        self._variables = variables
        nodes = flattened(graph.as_graph_def(), [])
        self._nodes = {node.name: node for node in nodes}
        # Each with the position at which it reads, and the output that it reads.
        self._consumers: Dict[Node, List[Tuple[Node, int, int]]] = collections.defaultdict(list)
        for node in nodes:
            if not BACKWARD_NAME.search(node.name):
                for position, edge in enumerate(node.inputs):
                    while edge.node.op == "IdentityN":  # whose inputs stay apart
                        edge = edge.node.inputs[edge.port]
                    self._consumers[edge.node].append((node, position, edge.port))
        self.shapes = {
            name: saving.whole_shape(parts[0]).as_list()
            for name, parts in variables.items()
            if saving.whole_shape(parts[0]).is_fully_defined()
        }
        found = (self._cell_of(name) for name in self.shapes)
        self.cells = [cell for cell in found if cell is not None]

    def _cell_of(self, name: str) -> Optional[Cell]:
        """Return the cell that `name` is the one telling kernel of."""
        shapes = self.shapes
        if len(shapes[name]) != 2 or 0 in shapes[name]:
            return None
        rows, columns = shapes[name]
        keras, gru = keras_cell(name, shapes), _GRU_KERNEL.fullmatch(name)
        if keras is not None:
            return keras if keras.layout == KERAS else None
        if gru:
            names = tuple(f"{gru.group(1)}/{part}" for part in cell_weights.GRU_PARTS)
            names = names if names[-1] in shapes else (name,)
            return Cell(gru.group(1), GRU, JOINED, names, (rows - columns // 2, columns // 2))
        scope, _, part = name.rpartition("/")
        bias, cell_name = f"{scope}/bias", scope.rpartition("/")[2]
        if part != "kernel" or bias not in shapes or f"{scope}/recurrent_kernel" in shapes:
            return None
        if cell_name.startswith("basic_rnn_cell"):
            return Cell(scope, RNN, JOINED, (name, bias), (rows - columns, columns))
        ends = self._ends(bias, has_quarters=True)
        if re.match(r".*lstm.*cell", cell_name) or any(map(_is_an_lstms, ends)):
            return Cell(scope, LSTM, JOINED, (name, bias), (rows - columns // 4, columns // 4))
        return None

    def maths(self, cell: Cell, rnn_activation: str) -> Maths:
        """Compare `cell` with cuDNN's. `rnn_activation` is the last op of a basic RNN."""
        if cell.layout == JOINED and cell.kind == GRU:
            return Maths() if len(cell.names) > 1 else _RESETS_BEFORE
        bias = cell.names[-1]
        if bias not in self.shapes:
            return Maths(obstacle="it has no bias. Pass use_bias=True")
        if cell.kind == GRU and len(self.shapes[bias]) == 1:
            return _RESETS_BEFORE
        if f"{cell.scope}/projection/kernel" in self.shapes:
            return Maths(obstacle="it has a projection. Leave num_proj out")
        is_joined_lstm = cell.layout == JOINED and cell.kind == LSTM
        ends = self._ends(bias, has_quarters=is_joined_lstm)
        if is_joined_lstm:
            return self._joined_lstm(list(filter(_is_an_lstms, ends)))
        reached = {end.node.op for end in ends if not end.added}
        needed = {rnn_activation} if cell.kind == RNN else {"Sigmoid", "Tanh"}
        if needed <= reached or any(_is_fused_like_cudnn(end.node) for end in ends):
            return Maths()
        arguments = f'activation="{rnn_activation.lower()}"'
        if cell.kind != RNN:
            arguments = 'activation="tanh" and recurrent_activation="sigmoid"'
        return Maths(obstacle=f"it has other activations, or is never called. Pass {arguments}")

    def _joined_lstm(self, ends: List[_End]) -> Maths:
        if not ends:
            return Maths(
                obstacle="it is never called, so its forget_bias is unknown. Call it first"
            )
        forget_biases: Set[float] = set()
        gates = [end for end in ends if end.gate is not None]
        is_plain = not gates or {(end.gate, end.node.op) for end in gates} == _LSTM_ACTIVATIONS
        for end in ends:
            if end.gate is None:
                attributes = end.node.definition.attr
                is_plain &= not attributes["use_peephole"].b and attributes["cell_clip"].f <= 0
                forget_biases.add(attributes["forget_bias"].f)
            elif end.gate == _FORGET_GATE:
                is_plain &= not self._is_clipped(end.node)
                forget_biases.add(end.added)
            else:
                is_plain &= not end.added
        if is_plain and len(forget_biases) == 1:
            return Maths(forget_biases.pop())
        return Maths(
            obstacle="it has peepholes, cell_clip, layer normalisation, another activation than "
            "tanh or a forget_bias that is no number. Use a plain LSTMCell"
        )

    def _is_clipped(self, forget_gate: Node) -> bool:
        nodes = [forget_gate]
        for op_types in (["Mul"], _SUMS, ["Minimum", "ClipByValue"]):
            following = (node for each in nodes for node, *_ in self._consumers[each])
            nodes = [node for node in following if node.op in op_types]
        return bool(nodes)

    def _ends(self, bias: str, has_quarters: bool) -> List[_End]:
        pending = [_End(self._nodes[part.op.name], None, 0.0) for part in self._variables[bias]]
        seen = set(pending)
        ends: List[_End] = []
        while pending:
            for step, goes_on in self._following(pending.pop(), has_quarters):
                if step not in seen:
                    seen.add(step)
                    (pending if goes_on else ends).append(step)
        return ends

    def _following(self, at: _End, has_quarters: bool) -> Iterator[Tuple[_End, bool]]:
        splits = (
            has_quarters and at.node.op == "Split" and at.node.definition.attr["num_split"].i == 4
        )
        for node, position, port in self._consumers[at.node]:
            step = _End(node, port if splits else at.gate, at.added)
            if node.op in _SUMS:
                constant = _scalar(node.inputs[1 - position])
                goes_on = constant is not None or step.gate is None
                yield step._replace(added=at.added + (constant or 0.0)), goes_on
            elif node.op not in _BYSTANDERS:
                yield step, node.op in FORWARDERS or bool(_KEEP_VALUES.fullmatch(node.op))


_RESETS_BEFORE = Maths(
    obstacle="it applies the reset gate before the recurrent product, and cuDNN after it. No "
    "weights make the two equal. Use a Keras GRU or GRUCell with reset_after=True and "
    'recurrent_activation="sigmoid", or tf.contrib.cudnn_rnn.CudnnCompatibleGRUCell'
)


def keras_cell(name: str, shapes: Shapes) -> Optional[Cell]:
    """Return the Keras cell or cuDNN layer whose recurrent kernel `name` is."""
    match = _RECURRENT_KERNEL.fullmatch(name)
    if not match:
        return None
    scope, number = match.group(1), match.group(2) or ""
    names = tuple(f"{scope}/{part}{number}" for part in cell_weights.KERAS_PARTS)
    kernel, recurrent, bias = (list(shapes.get(each, [])) for each in names)
    for kind, gates in GATES.items():
        if len(kernel) == len(recurrent) == 2 and recurrent[1] == gates * recurrent[0]:
            layout = cell_weights.KERAS_CUDNN if bias == [2 * recurrent[1]] else KERAS
            return Cell(scope, kind, layout, names, (kernel[0], recurrent[0]))
    return None


def _is_fused_like_cudnn(node: Node) -> bool:
    if node.op == compiled.FORWARD_OP:
        return compiled.has_default_activations(node.definition)
    return bool(_FUSED.fullmatch(node.op))


def _is_an_lstms(end: _End) -> bool:
    return end.gate is not None or end.node.op in ("LSTMBlockCell", "BlockLSTM", "BlockLSTMV2")


def _scalar(edge: Edge) -> Optional[float]:
    source = source_of(edge, FORWARDERS | {"Cast"}).node
    value = source.attr("value") if source.op == "Const" else None
    if value is None or value.tensor.tensor_shape.dim:
        return None
    return float(tf.make_ndarray(value.tensor))
