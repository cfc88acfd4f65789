"""Cells whose weights serve several layers, or both directions.

Op names do not tell, since a cell keeps the scope of its first call. The data flow does: a later
time step gets its state from the cell's last use, but a higher layer gets its input from it.
"""

import collections
import re
from typing import Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from tfsafeops._tf.nodes import (
    BACKWARD_NAME,
    ENTERS,
    FORWARDERS,
    VARIABLES,
    Edge,
    InlinedOp,
    source_of,
)
from tfsafeops._tf.wrappers import SHARED_MARK

FIX = (
    "Build the stack with tso.multi_rnn_cell, with share_weights=True if the tie is meant, and "
    "give the other direction tso.clone_cell(cell). tso.restore_checkpoint(..., untie=True) reads "
    "the old checkpoints."
)

_CELL_NAME = re.compile("cell|rnn|lstm|gru", re.IGNORECASE)
# Such a cell joins its operands as [input, state].
_STOCK_NAME = re.compile(
    r"((lstm|gru|rnn|nas)_?cell|cell_\d).*(kernel|weights|matrix)", re.IGNORECASE
)
_PART_OF_CELL = re.compile(r"(/(gates|candidate|projection))?/[^/]*(/part_\d+)?$")

_WEIGHT_INPUT = {"MatMul": 1, "Conv2D": 1, "Conv3D": 1, "LSTMBlockCell": 3, "GRUBlockCell": 2}
_PIECES = {"Split", "StridedSlice"}
_WEIGHT_VIEWS = FORWARDERS | _PIECES | {"ReadVariableOp", "Cast", "ConcatV2", "ExpandDims"}
_WEIGHTS = VARIABLES | {"Const", "Placeholder"}  # frozen, or a function's argument
_WITHIN_A_GATE = _PIECES | {"BiasAdd", "Identity"}
_STATE_VIEWS = {"Identity", "Switch", "Mul", "Slice"}
# What comes out of these says nothing of the values that went in, or starts a new sequence.
_CUTS = frozenset(
    ["ArgMax", "Multinomial", "OnesLike", "Rank", "Shape", "ShapeN", "Size", "TopKV2", "ZerosLike"]
)
_REVERSALS = ("ReverseSequence", "ReverseV2")
# The ops between a sequence and one step's input, and which of their inputs the sequence is.
_SEQUENCE_INPUT = {
    **dict.fromkeys([*FORWARDERS, *_REVERSALS, "ExpandDims", "Mul", "Transpose", "Unpack"], 0),
    **dict.fromkeys(["TensorListFromTensor", "TensorListGetItem"], 0),
    **dict.fromkeys(["Select", "TensorArrayReadV3", "TensorArrayScatterV3"], 2),
}


class _WeightUse(NamedTuple):
    """A product with a cell's weight, and everything that its gates read."""

    node: InlinedOp
    weight: InlinedOp
    operands: List[Edge]
    is_ordered: bool  # the input is known to come first, and the state last


def find(nodes: List[InlinedOp]) -> Iterator[Tuple[InlinedOp, str]]:
    weights = _products(nodes)
    uses = list(_uses(nodes, weights))
    for tied, what in [
        (_tied_layers(nodes, weights, uses), "several layers"),
        (_tied_directions(nodes, weights, uses), "both directions"),
    ]:
        cells = {_PART_OF_CELL.sub("", weights[node].name): node for node in reversed(tied)}
        for cell, node in sorted(cells.items()):
            yield node, f"The cell '{cell}' serves {what}, which therefore share its weights."


def _products(nodes: List[InlinedOp]) -> Dict[InlinedOp, InlinedOp]:
    """Return the weight of each forward product with a cell's weight."""
    viewed: Dict[InlinedOp, InlinedOp] = {}
    weights = {}
    for node in nodes:
        if node.op in _WEIGHTS and _CELL_NAME.search(node.name):
            viewed[node] = node
        elif node.op in _WEIGHT_VIEWS and node.inputs and _data(node) in viewed:
            viewed[node] = viewed[_data(node)]
        elif len(node.inputs) > _WEIGHT_INPUT.get(node.op, len(node.inputs)):
            view = node.inputs[_WEIGHT_INPUT[node.op]].node
            if view in viewed and not BACKWARD_NAME.search(node.name):
                weights[node] = viewed[view]
    return weights


def _uses(nodes: List[InlinedOp], weights: Dict[InlinedOp, InlinedOp]) -> Iterator[_WeightUse]:
    for node, weight in weights.items():
        joined = source_of(node.inputs[0], ["ExpandDims"]).node
        if node.op.endswith("BlockCell"):
            yield _WeightUse(node, weight, node.inputs[: _WEIGHT_INPUT[node.op]], True)
        elif joined.op == "ConcatV2" and len(joined.inputs) > 2:
            yield _WeightUse(
                node, weight, joined.inputs[:-1], bool(_STOCK_NAME.search(weight.name))
            )
    # Keras' cells add two products instead.
    for node in nodes:
        if node.op in ("Add", "AddV2") and len(node.inputs) == 2:
            first, second = (_product_behind(term) for term in node.inputs)
            if first in weights and second in weights and weights[first] is not weights[second]:
                for one, other in [(first, second), (second, first)]:
                    if "recurrent" not in weights[one].name:
                        operands = [one.inputs[0], other.inputs[0]]
                        yield _WeightUse(
                            one, weights[one], operands, "recurrent" in weights[other].name
                        )


def _product_behind(edge: Edge) -> InlinedOp:
    node = edge.node
    while node.op in _WITHIN_A_GATE and node.inputs:
        node = _data(node)
    return node


def _data(node: InlinedOp) -> InlinedOp:
    return node.inputs[-1 if node.op == "Split" else 0].node


def _tied_layers(
    nodes: List[InlinedOp], weights: Dict[InlinedOp, InlinedOp], uses: List[_WeightUse]
) -> List[InlinedOp]:
    repeated = [w for w, count in collections.Counter(weights.values()).items() if count > 1]
    bits = {weight: 1 << position for position, weight in enumerate(repeated)}
    upstream: Dict[InlinedOp, int] = {}  # the weights that a node's value was computed with
    for node in nodes:
        behind = bits.get(weights[node], 0) if node in weights else 0
        for source in node.inputs:
            behind |= upstream[source.node]
        is_cut = behind and (node.op in _CUTS or BACKWARD_NAME.search(node.name))
        upstream[node] = 0 if is_cut else behind

    def is_higher_layer(use: _WeightUse) -> bool:
        bit = bits.get(use.weight, 0)
        fresh = [each for each in use.operands if not upstream[each.node] & bit]
        if use.is_ordered:
            return use.operands[0] not in fresh and use.operands[-1] in fresh
        return len(fresh) < len(use.operands) and any(map(_is_loop_variable, fresh))

    return [use.node for use in uses if is_higher_layer(use) and not use.node.attr(SHARED_MARK)]


def _is_loop_variable(edge: Edge) -> bool:
    node = source_of(edge, _STATE_VIEWS).node
    if node.op == "Merge":
        return any(source.node.op in ENTERS for source in node.inputs)
    return node.op in ENTERS and not node.definition.op  # the argument of a v2 loop's body


def _tied_directions(
    nodes: List[InlinedOp], weights: Dict[InlinedOp, InlinedOp], uses: List[_WeightUse]
) -> List[InlinedOp]:
    """Find a cell that reads one sequence both ways, or a stock `fw` scope without its `bw`."""
    sequences: Dict[InlinedOp, Tuple[Edge, bool]] = {}

    def sequence_of(edge: Edge) -> Tuple[Edge, bool]:
        return sequences.get(edge.node, (edge, False))

    for node in nodes:
        if len(node.inputs) > _SEQUENCE_INPUT.get(node.op, len(node.inputs)):
            sequence, backwards = sequence_of(node.inputs[_SEQUENCE_INPUT[node.op]])
            sequences[node] = sequence, backwards != (node.op in _REVERSALS)
    read: Set[Tuple[InlinedOp, Edge, bool]] = set()
    tied = []
    for use in uses:
        sequence, backwards = sequence_of(use.operands[0])
        read.add((use.weight, sequence, backwards))
        if (use.weight, sequence, not backwards) in read:
            tied.append(use.node)

    counts = collections.Counter(weights.values())
    complete = {_scope_of(weight, "bw") for weight in counts} | {None}
    return tied + [
        node
        for node, weight in weights.items()
        if counts[weight] > 1 and _scope_of(weight, "fw") not in complete
    ]


def _scope_of(weight: InlinedOp, direction: str) -> Optional[str]:
    match = re.match(rf"(.*bidirectional_rnn)(_\d+)?/{direction}/", weight.name)
    return match and match.group(1)  # type: ignore[return-value]
