"""The tensors that a loss is computed from, with function bodies laid open."""

import collections
from typing import Any, Dict, List, Mapping, Optional, Sequence, Set, Tuple

from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._per_example.graph.node import (
    Node,
)
from tfsafeops._per_example.graph.ordering import sources_first
from tfsafeops._per_example.ops.control_flow import (
    CAPTURE,
    ENTER,
    JOIN,
    MERGE,
    NEXT_ITERATION,
)
from tfsafeops._per_example.ops.record import (
    RECORDS,
    UNKNOWN,
    is_a,
    strange_attribute,
)
from tfsafeops._per_example.ops.vouched import FUSED
from tfsafeops._tf import calls, contexts, op_gradients, tensors, tf

_BRANCHES = frozenset({"If", "StatelessIf"})
_LOOPS = frozenset({"While", "StatelessWhile"})


class ForwardGraph:
    """The ancestors of `ys`. In `nodes`, each follows its inputs, loops' back edges apart.

    `copies` has results of calls that were computed again in the caller's graph.
    """

    def __init__(self, ys: tf.Tensor, copies: Mapping[tf.Operation, Any]) -> None:
        self.copies = copies
        self._nodes: Dict[int, Node] = {}  # by identity: TensorFlow 2 cannot hash tensors
        self._joins: Dict[int, Tuple[List[tf.Tensor], int]] = {}
        self._callers: Dict[tf.Graph, tf.Operation] = {}
        self._captured: Dict[int, tf.Tensor] = {}
        self._eager_captures: Dict[int, List[tf.Tensor]] = {}
        for graph in tensors.enclosing_graphs(ys.graph):
            for outer, placeholder in tensors.captures(graph):
                if tensors.is_eager(outer):
                    self._eager_captures.setdefault(id(outer), []).append(placeholder)
                else:
                    self._captured[id(placeholder)] = outer
        self._loop_arguments: Set[int] = set()
        self._around_loss = [None, *contexts.lineage(contexts.context_of(ys))]
        self._consumers: Dict[Node, List[Tuple[Node, int]]] = {}
        self.batch_sources: Set[Node] = set()
        self.root = self._node(ys)
        self.nodes = sources_first([self.root], self._edges)
        read_outputs = collections.Counter(node.op for node in self.nodes)
        for position, node in enumerate(self.nodes):
            node.position = position
            node.has_siblings = read_outputs[node.op] > 1

    def find(self, tensor: tf.Tensor) -> Optional[Node]:
        return self._nodes.get(id(tensor))

    def standing_for(self, tensor: tf.Tensor) -> List[Node]:
        """Return the node of `tensor`, or those of the placeholders for an eager one."""
        found = map(self.find, self._eager_captures.get(id(tensor), [tensor]))
        return [node for node in found if node is not None]

    def readers(self, node: Node) -> List[Node]:
        """Return the nodes that read more of `node` than its shape."""
        return [
            reader
            for reader, index in self._consumers.get(node, ())
            if reader.signature is None or index not in reader.signature.ignored
        ]

    def is_top_level(self, node: Node) -> bool:
        """Say whether `node` exists once whenever the loss does."""
        return node.caller is None and contexts.context_of(node.tensor) in self._around_loss

    def descendants(self, sources: Sequence[Node], follows: Any) -> Set[Node]:
        """Return `sources` and the nodes that they reach by edges `follows(node, index)`."""
        reached, pending = set(sources), list(sources)
        while pending:
            for node, index in self._consumers.get(pending.pop(), ()):
                if node not in reached and follows(node, index):
                    reached.add(node)
                    pending.append(node)
        return reached

    def _node(self, tensor: tf.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            self._nodes[id(tensor)] = Node(tensor, self._callers.get(tensor.graph))
        return self._nodes[id(tensor)]

    def _edges(self, node: Node) -> List[Tuple[Node, bool]]:
        self._connect(node)
        return [(each, self._is_back_edge(node, index)) for index, each in enumerate(node.inputs)]

    def _is_back_edge(self, node: Node, index: int) -> bool:
        if id(node.tensor) in self._loop_arguments:
            return index > 0
        return node.inputs[index].op.type in NEXT_ITERATION.types

    def _connect(self, node: Node) -> None:
        op, key = node.op, id(node.tensor)
        results = self.copies[op].results[node.tensor.value_index :] if op in self.copies else []
        if results:
            inputs, node.kind = results[:1], JOIN.types[0]
        elif key in self._joins or op.type in calls.TYPES | _BRANCHES | _LOOPS:
            if key not in self._joins:
                self._open(op, node.caller or op)
            inputs, node.choosers = self._joins[key]
            node.kind, node.caller = JOIN.types[0], node.caller or op
        elif key in self._captured:
            inputs, node.kind = [self._captured[key]], CAPTURE.types[0]
        else:
            node.override = op_gradients.gradient_override(op)
            node.kind, inputs = _kind_and_inputs(node)
            if is_a(node, MERGE) and inputs[0].op.type not in ENTER.types:
                # A branch may reach its predicate by control edges alone.
                branch = contexts.context_of(inputs[0])
                if contexts.is_cond(branch):
                    inputs, node.choosers = [*inputs, contexts.cond_branch(branch)[0]], 1
        node.inputs = [self._node(tensor) for tensor in inputs]
        for index, operand in enumerate(node.inputs):
            self._consumers.setdefault(operand, []).append((node, index))

    def _open(self, op: tf.Operation, caller: tf.Operation) -> None:
        """Join the tensors of the functions that `op` calls to its inputs and outputs."""
        inputs = list(op.inputs)
        if op.type in _LOOPS:
            body, test = (self._body(op, name, op.outputs, caller) for name in ("body", "cond"))
            for index, argument in enumerate(body.inputs):
                following = body.outputs[index]
                changes = [] if following is argument else [following]
                self._joins[id(argument)] = ([inputs[index], *changes], 0)
                self._joins[id(test.inputs[index])] = ([argument], 0)
                self._joins[id(op.outputs[index])] = ([argument, test.outputs[0]], 1)
                self._loop_arguments.add(id(argument))
            return
        choosers = inputs[:1] if op.type in _BRANCHES else []
        arguments = inputs[len(choosers) :]
        names = ("then_branch", "else_branch") if choosers else ("f",)
        bodies = [self._body(op, name, arguments, caller) for name in names]
        for body in bodies:
            for parameter, argument in zip(body.inputs, arguments):
                self._joins[id(parameter)] = ([argument], 0)
        for index, output in enumerate(op.outputs):
            results = [body.outputs[index] for body in bodies]
            self._joins[id(output)] = (results + choosers, len(choosers))

    def _body(
        self, op: tf.Operation, name: str, arguments: Sequence[tf.Tensor], caller: tf.Operation
    ) -> tf.Graph:
        body = tensors.function_body(op, name, arguments)
        self._callers[body] = caller
        return body


def ancestors_of(nodes: Sequence[Node]) -> List[Node]:
    """Return `nodes` and all that they are computed from."""
    return sources_first(nodes, lambda node: ((each, False) for each in node.inputs))


def _kind_and_inputs(node: Node) -> Tuple[str, List[tf.Tensor]]:
    op, inputs = node.op, list(node.op.inputs)
    if node.override is not None:
        return FUSED.types[0] if node.override in FUSED_OPS else UNKNOWN, inputs
    if op.type not in RECORDS:
        return UNKNOWN, inputs
    node.strange_attribute = strange_attribute(op)
    if node.strange_attribute:
        return UNKNOWN, inputs
    stands_for = RECORDS[op.type].stands_for
    return (stands_for and stands_for(node.tensor)) or (op.type, inputs)
