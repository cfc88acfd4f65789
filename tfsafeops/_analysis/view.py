"""The tensors that a loss is computed from, with function bodies laid open."""

import collections
from typing import Any, Dict, List, Mapping, Optional, Sequence, Set, Tuple

from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.node import Body, Node
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import pushed_value
from tfsafeops._ops.control_flow import CAPTURE, ENTER, JOIN, MERGE, NEXT_ITERATION
from tfsafeops._ops.ctc import DENSE_CTC
from tfsafeops._ops.record import RECORDS, UNKNOWN, is_a, strange_attribute
from tfsafeops._ops.rows import INPUT
from tfsafeops._ops.sources import IDENTITY
from tfsafeops._ops.vouched import FUSED
from tfsafeops._tf import bodies, contexts, op_gradients, randomness, tensors, tf

_Place = Tuple[tf.Tensor, Optional[Body]]  # a function that two ops call has two sets of nodes
_Key = Tuple[int, Optional[Body]]  # by identity: TensorFlow 2 cannot hash tensors


class ForwardGraph:
    """The ancestors of `ys`. In `nodes`, each follows its inputs, loops' back edges apart.

    `copies` has results of calls that were computed again in the caller's graph. A caller that
    owns the data names its `inputs`, at which the view ends.
    """

    def __init__(
        self,
        ys: tf.Tensor,
        copies: Mapping[tf.Operation, Any],
        inputs: Optional[Sequence[tf.Tensor]] = None,
    ) -> None:
        self.copies, self.named_inputs = copies, inputs
        self._owned = set(map(id, inputs or ()))
        self._nodes: Dict[_Key, Node] = {}
        self._joins: Dict[_Key, Tuple[List[_Place], int]] = {}
        self.bodies: Dict[Tuple[tf.Operation, Optional[Body]], List[Body]] = {}
        self._captured: Dict[int, tf.Tensor] = {}
        self._eager_captures: Dict[int, List[tf.Tensor]] = {}
        for graph in tensors.enclosing_graphs(ys.graph):
            for outer, placeholder in tensors.captures(graph):
                if tensors.is_eager(outer):
                    self._eager_captures.setdefault(id(outer), []).append(placeholder)
                else:
                    self._captured[id(placeholder)] = outer
        self._loop_arguments: Set[_Key] = set()
        self._around_loss = [None, *contexts.lineage(contexts.context_of(ys))]
        self._consumers: Dict[Node, List[Tuple[Node, int]]] = {}
        self.batch_sources: Set[Node] = set()
        self.end_flags: Dict[Node, Any] = {}
        self.idle_reads: Set[Tuple[Node, int]] = set()  # of inputs that change no result
        self.root = self._node(ys, None)
        self.nodes = sources_first([self.root], self._edges)
        self.inputs = None if inputs is None else [n for t in inputs for n in self.standing_for(t)]
        for node in () if inputs is None else self.nodes:
            node.is_public = id(node.tensor) not in self._owned
        read_outputs = collections.Counter((node.op, node.body) for node in self.nodes)
        for position, node in enumerate(self.nodes):
            node.position = position
            node.has_siblings = read_outputs[node.op, node.body] > 1

    def add(self, node: Node) -> None:
        """Add a node that stands for the tensor of another, which `find` still gives."""
        node.position = len(self.nodes)
        self.nodes.append(node)
        self._note_reads(node)

    def _note_reads(self, node: Node) -> None:
        for index, operand in enumerate(node.inputs):
            self._consumers.setdefault(operand, []).append((node, index))

    def find(self, tensor: tf.Tensor, body: Optional[Body] = None) -> Optional[Node]:
        return self._nodes.get((id(tensor), body))

    def standing_for(self, tensor: tf.Tensor) -> List[Node]:
        """Return the node of `tensor`, or those of the placeholders for an eager one."""
        found = map(self.find, self._eager_captures.get(id(tensor), [tensor]))
        return [node for node in found if node is not None]

    def reads_of(self, node: Node) -> Sequence[Tuple[Node, int]]:
        """Return each node that has `node` as an input, with that input's index."""
        return self._consumers.get(node, ())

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

    def branches_around(self, node: Node) -> Optional[List[contexts.Context]]:
        """Return the v1 branches that `node` is in, innermost first, if it is in nothing else."""
        around = contexts.lineage(contexts.context_of(node.tensor))
        found = [each for each in around if each not in self._around_loss]
        return found if node.caller is None and all(map(contexts.is_cond, found)) else None

    def descendants(self, sources: Sequence[Node], follows: Any) -> Set[Node]:
        """Return `sources` and the nodes that they reach by edges `follows(node, index)`."""
        return set(
            reachable(sources, lambda node: [n for n, at in self.reads_of(node) if follows(n, at)])
        )

    def _node(self, tensor: tf.Tensor, body: Optional[Body]) -> Node:
        if (id(tensor), body) not in self._nodes:
            self._nodes[id(tensor), body] = Node(tensor, body)
        return self._nodes[id(tensor), body]

    def _edges(self, node: Node) -> List[Tuple[Node, bool]]:
        self._connect(node)
        return [(each, self._is_back_edge(node, index)) for index, each in enumerate(node.inputs)]

    def _is_back_edge(self, node: Node, index: int) -> bool:
        if (id(node.tensor), node.body) in self._loop_arguments:
            return index > 0
        return node.inputs[index].op.type in NEXT_ITERATION.types

    def _connect(self, node: Node) -> None:
        op, key = node.op, (id(node.tensor), node.body)
        if node.body is None and id(node.tensor) in self._owned:
            node.kind = INPUT
            return
        if randomness.is_key(node.tensor):
            node.kind, node.is_key = UNKNOWN, True
            return
        results = self.copies[op].results[node.tensor.value_index :] if op in self.copies else []
        if not results and (key in self._joins or op.type in bodies.TYPES):
            if key not in self._joins:
                self._open(op, node.body)
            places, node.choosers = self._joins[key]
            node.kind, node.caller = JOIN.types[0], node.caller or op
        else:
            places = [(tensor, node.body) for tensor in self._inputs(node, results[:1])]
        node.inputs = [self._node(*place) for place in places]
        self._note_reads(node)

    def _inputs(self, node: Node, copied: List[tf.Tensor]) -> List[tf.Tensor]:
        if copied:
            node.kind = JOIN.types[0]
            return copied
        if id(node.tensor) in self._captured:
            node.kind = CAPTURE.types[0]
            return [self._captured[id(node.tensor)]]
        node.override = op_gradients.gradient_override(node.op)
        node.kind, inputs = _kind_and_inputs(node)
        has_a_handle = node.kind == UNKNOWN and [each.dtype for each in inputs] == [tf.resource]
        pushed = pushed_value(node.op) if has_a_handle else None
        if pushed is not None:  # the gradient of a v1 loop pops what the loop has pushed
            inputs.append(pushed)
        if is_a(node, MERGE) and inputs[0].op.type not in ENTER.types:
            # A branch may reach its predicate by control edges alone.
            branch = contexts.context_of(inputs[0])
            if contexts.is_cond(branch):
                inputs, node.choosers = [*inputs, contexts.cond_branch(branch)[0]], 1
        return inputs

    def _open(self, op: tf.Operation, outer: Optional[Body]) -> None:
        """Join the tensors of the functions that `op` runs to its inputs and outputs."""
        functions = bodies.functions_of(op)
        opened = self.bodies[op, outer] = [Body(op, functions, g, outer) for g in functions.graphs]
        inputs: List[_Place] = [(tensor, outer) for tensor in op.inputs]
        if op.type in bodies.LOOPS:
            return self._open_loop(inputs, *opened)
        choosers = inputs[:1] if op.type in bodies.BRANCHES else []
        for body in opened:
            for parameter, argument in zip(body.graph.inputs, inputs[len(choosers) :]):
                self._joins[id(parameter), body] = ([argument], 0)
        for index, output in enumerate(op.outputs):
            results: List[_Place] = [(body.graph.outputs[index], body) for body in opened]
            self._joins[id(output), outer] = (results + choosers, len(choosers))

    def _open_loop(self, inputs: List[_Place], body: Body, test: Body) -> None:
        for index, (initial, argument) in enumerate(zip(inputs, body.graph.inputs)):
            following, result = body.graph.outputs[index], (id(body.op.outputs[index]), body.outer)
            self._joins[id(test.graph.inputs[index]), test] = ([(argument, body)], 0)
            if _handed_on(following) is argument:
                self._joins[id(argument), body] = self._joins[result] = ([initial], 0)
            else:
                self._joins[id(argument), body] = ([initial, (following, body)], 0)
                self._joins[result] = ([(argument, body), (test.graph.outputs[0], test)], 1)
                self._loop_arguments.add((id(argument), body))


def _handed_on(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == IDENTITY.types[0] and op_gradients.gradient_override(tensor.op) is None:
        tensor = tensor.op.inputs[0]
    return tensor


def ancestors_of(nodes: Sequence[Node]) -> List[Node]:
    """Return `nodes` and all that they are computed from."""
    return list(reachable(nodes, lambda node: node.inputs))


def _kind_and_inputs(node: Node) -> Tuple[str, List[tf.Tensor]]:
    op, inputs = node.op, list(node.op.inputs)
    if node.override is not None:
        if op_gradients.is_dense_ctc_loss(op) and not node.tensor.value_index:
            return DENSE_CTC.types[0], inputs
        return FUSED.types[0] if node.override in FUSED_OPS else UNKNOWN, inputs
    if op.type not in RECORDS:
        return UNKNOWN, inputs
    node.strange_attribute = strange_attribute(op)
    if node.strange_attribute:
        return UNKNOWN, inputs
    stands_for = RECORDS[op.type].stands_for
    return (stands_for and stands_for(node.tensor)) or (op.type, inputs)
