"""The tensors that a loss is computed from, with function bodies laid open."""

import collections
from typing import Any, Dict, List, Mapping, Optional, Sequence, Set, Tuple

from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.node import Body, Node
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import pushed_value
from tfsafeops._ops.control_flow import CAPTURE, ENTER, JOIN, MERGE, NEXT_ITERATION
from tfsafeops._ops.losses import DENSE_CTC
from tfsafeops._ops.record import RECORDS, UNKNOWN, Trait, has, is_a, strange_attribute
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
        # For a tensor that is just another: its kind of node, and that other.
        self._aliases = {
            id(output): (JOIN.types[0], result)
            for op, copy in copies.items()
            for output, result in zip(op.outputs, copy.results)
        }
        self._eager_captures: Dict[int, List[tf.Tensor]] = {}
        for graph in tensors.enclosing_graphs(ys.graph):
            for outer, placeholder in tensors.captures(graph):
                if tensors.is_eager(outer):
                    self._eager_captures.setdefault(id(outer), []).append(placeholder)
                else:
                    self._aliases[id(placeholder)] = CAPTURE.types[0], outer
        self._loop_arguments: Set[_Key] = set()
        self._around_loss = [None, *contexts.lineage(contexts.context_of(ys))]
        self._consumers: Dict[Node, List[Tuple[Node, int]]] = {}
        self.batch_sources: Set[Node] = set()
        self.end_flags: Dict[Node, Any] = {}
        self.idle_reads: Set[Tuple[Node, int]] = set()  # of inputs that change no result
        self.root = self._node(ys, None)
        self.nodes = sources_first([self.root], self._edges)
        self.inputs = None if inputs is None else [n for t in inputs for n in self.standing_for(t)]
        read_outputs = collections.Counter((node.op, node.body) for node in self.nodes)
        for position, node in enumerate(self.nodes):
            node.position = position
            node.is_public = inputs is not None and id(node.tensor) not in self._owned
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

    def computed_from(self, sources: Sequence[Node]) -> Set[Node]:
        """Return `sources` and the nodes that read more of them than their shapes."""
        return self.descendants(sources, lambda node, _: not has(node, Trait.READS_SHAPE))

    def _node(self, tensor: tf.Tensor, body: Optional[Body]) -> Node:
        if (id(tensor), body) not in self._nodes:
            self._nodes[id(tensor), body] = Node(tensor, body)
        return self._nodes[id(tensor), body]

    def _edges(self, node: Node) -> List[Tuple[Node, bool]]:
        node.inputs = [self._node(*place) for place in self._connect(node)]
        self._note_reads(node)
        return [(each, self._is_back_edge(node, index)) for index, each in enumerate(node.inputs)]

    def _is_back_edge(self, node: Node, index: int) -> bool:
        if (id(node.tensor), node.body) in self._loop_arguments:
            return index > 0
        return node.inputs[index].op.type in NEXT_ITERATION.types

    def _connect(self, node: Node) -> List[_Place]:
        """Give `node` its kind, and return the places of its inputs."""
        op, key = node.op, (id(node.tensor), node.body)
        if node.body is None and id(node.tensor) in self._owned:
            node.kind = INPUT
            return []
        if randomness.is_key(node.tensor):
            node.kind, node.is_key = UNKNOWN, True
            return []
        if id(node.tensor) in self._aliases:
            node.kind, other = self._aliases[id(node.tensor)]
            return [(other, node.body)]
        if key not in self._joins and op.type in bodies.TYPES:
            self._open(op, node.body)
        if key not in self._joins:
            return [(tensor, node.body) for tensor in _inputs_of(node)]
        places, node.choosers = self._joins[key]
        node.kind, node.caller = JOIN.types[0], node.caller or op
        return places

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


def _inputs_of(node: Node) -> List[tf.Tensor]:
    """Give the node of an ordinary op its kind, and return all the tensors that it depends on."""
    node.override = op_gradients.gradient_override(node.op)
    node.kind, inputs = _kind_and_inputs(node)
    if node.kind == UNKNOWN and [each.dtype for each in inputs] == [tf.resource]:
        pushed = pushed_value(node.op)  # the gradient of a v1 loop pops what the loop has pushed
        return inputs if pushed is None else [*inputs, pushed]
    is_choice = is_a(node, MERGE) and inputs[0].op.type not in ENTER.types
    if is_choice and contexts.is_cond(contexts.context_of(inputs[0])):
        node.choosers = 1  # a branch may reach its predicate by control edges alone
        return [*inputs, contexts.cond_branch(contexts.context_of(inputs[0]))[0]]
    return inputs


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
