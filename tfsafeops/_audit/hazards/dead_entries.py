"""Stock gradients that are NaN where the loss is finite."""

from typing import Iterator, List, Optional, Tuple

from tfsafeops._backprop.dead import exact, rules
from tfsafeops._backprop.dead.flow import Flow, FlowOp
from tfsafeops._backprop.dead.hazards import Hazards, Reach
from tfsafeops._backprop.dead.supervision import SCOPE
from tfsafeops._graph.solver import reachable
from tfsafeops._tf import bodies, op_gradients, tf
from tfsafeops._tf.nodes import BACKWARD_NAME

FIX = (
    "Take the gradients with tso.gradients or tso.safe_optimizer, or run the program with "
    "`tfsafeops run`."
)


def find(graph_def: tf.GraphDef, live: Optional[tf.Graph]) -> Iterator[Tuple[tf.Operation, str]]:
    functions = [node for function in graph_def.library.function for node in function.node_def]
    nodes = [*graph_def.node, *functions]
    if not any(BACKWARD_NAME.search(node.name) for node in nodes):
        return
    if live is None:
        try:
            with tf.Graph().as_default() as live:
                tf.import_graph_def(graph_def, name="")
        except (ValueError, tf.errors.OpError):  # such as an op that this build does not have
            return
    yield from _in_graph(live, any(BACKWARD_NAME.search(node.name) for node in functions))


def _in_graph(graph: tf.Graph, goes_into_functions: bool) -> Iterator[Tuple[tf.Operation, str]]:
    ops = graph.get_operations()
    named = [op for op in ops if BACKWARD_NAME.search(op.name)]
    if not named:  # such as in Keras' training function, around its step
        for op in ops if goes_into_functions else ():
            for body in bodies.functions_of(op).graphs if op.type in bodies.TYPES else ():
                yield from _in_graph(body, True)
        return
    backward = reachable(named, _readers)
    forward = [t for op in ops if op not in backward for t in op.outputs]
    floats = [t for t in forward if t.dtype.is_floating]
    # The loss is among the last values. Control flow has results that only the backward pass uses.
    lasts = [t for t in floats if all(reader in backward for reader in t.consumers())]
    ys = [t for t in lasts if len(t.op.outputs) == 1 and not t.op.type.startswith("Stack")]
    xs = [t for t in forward if t.op.type in rules.VARIABLES or t.dtype == tf.resource]
    xs = xs or [t for t in floats if t.op.type == "Placeholder"]
    hazards = Hazards(Flow(ys, xs), {})
    inexact = exact.replacements(hazards.moving, hazards.ranges)
    for source in hazards.moving:
        message = _message(hazards, source, source in inexact)
        if message and _has_stock_gradient(source, ops, named):
            yield source.op, message


def _readers(op: tf.Operation) -> List[tf.Operation]:
    """A backward pass also adds counters and lists to the forward loops, which stay forward."""
    return [reader for t in op.outputs if t.dtype.is_floating for reader in t.consumers()]


def _message(hazards: Hazards, source: FlowOp, is_inexact: bool) -> Optional[str]:
    op, singularity = source.op, hazards.singular.get(source)
    if is_inexact and hazards.ranges.is_norm(source):
        return "The gradient of this norm or deviation is NaN wherever it is zero."
    if source not in hazards.guarded or singularity is None or op_gradients.stops_gradients(op):
        return None
    if not source.inputs[singularity.operand].moves:
        return None

    def following(each: FlowOp) -> List[FlowOp]:
        passes = each is source or each.rule.family is not rules.Family.PRODUCT
        return [r for value in each.outputs for r, _ in hazards.readers(value)] if passes else []

    for later in reachable([source], following):
        reaches = (hazards.selection(later, at) for at, v in later.inputs.items() if v.moves)
        least = Reach.LAYER if later.rule.selects is rules.Selects.BY_VALUE else Reach.POSITION
        if later is not source and max(reaches, default=Reach.NONE) >= least:
            return (
                f"'{later.op.name}' can leave out entries of this {op.type}. Where one of those is "
                "infinite or NaN, or its slope is, the gradient is NaN although the loss is finite."
            )
    return None


def _has_stock_gradient(source: FlowOp, ops: List[tf.Operation], named: List[tf.Operation]) -> bool:
    while source.scope.call is not None:
        source = source.scope.call
    own = [op.name for op in named if f"/{source.op.name}_grad/" in op.name]
    if own:
        return not all(f"/{SCOPE}" in name for name in own)
    # A tape does not name its ops after the forward ones.
    is_taped = any("gradient_tape/" in op.name for op in named)
    return is_taped and not any(SCOPE in op.name for op in ops)
