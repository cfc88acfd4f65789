"""The ways from the batch to a lasting state that pass by the noise, in a graph that users build.

From a private optimizer's call on, every op that the batch reaches is marked, also those that the
program adds later. A marked op may write nothing but a metric or a log.
"""

from typing import Any, Dict, Iterable, List, Optional, Sequence, Set

from tfsafeops._analysis import effects
from tfsafeops._analysis.effects import StateWrite
from tfsafeops._analysis.sources import brings_data, is_source
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import leaves
from tfsafeops._graph.walk import is_back_edge
from tfsafeops._ops.declarations import declaration_of
from tfsafeops._ops.effects import is_log, is_state
from tfsafeops._ops.record import Trait, is_a, type_has
from tfsafeops._ops.sources import CONSTANT, VARIABLE
from tfsafeops._privacy.mechanism import has_noise
from tfsafeops._tf import bodies, callers, contexts, living, tensors, tf, variables, watching
from tfsafeops.errors import SafetyWarning, UnsupportedGraphError

_DECIDED = (
    "The batch decides whether or how often this private step runs, through '{}', and that would "
    "tell of it without noise. Take the step for every batch, also an empty one: examples that are "
    "not finite are dropped for you."
)


class WrittenFromBatch(UnsupportedGraphError):
    pass


def watch(forward: ForwardGraph, stepping: Optional[tf.Graph] = None) -> None:
    """Raise, now or when it is built, if anything is written from the batch of this loss.

    The step is taken in the default graph, or else in the graph `stepping` around it.
    """
    current = tf.get_default_graph()
    graphs = tensors.enclosing_graphs(
        current if current.building_function else forward.root.op.graph
    )
    seeds = [node.caller or node.op for node in batch_of(forward)]
    read = [tensors.outermost(node.tensor) for node in forward.nodes if is_a(node, VARIABLE)]
    outer = None
    for graph in reversed(graphs[: -1 if variables.is_eager_outside() else None] or graphs):
        own = _watch_of(graph) or _GraphWatch(graph, outer)
        own.holds_step |= stepping is None or graph is not current
        own.read.update({id(each): each for each in read})
        own.step_contexts += contexts.lineage(contexts.current_context(graph))
        own.sources.update(op for op in seeds if op.graph is graph)
        captured = [inner.op for tensor, inner in tensors.captures(graph) if is_from_batch(tensor)]
        own.spread([*own.sources, *captured])
        outer = own


def batch_of(forward: ForwardGraph) -> List[Node]:
    """Return the fed arrays, and the constant ones that are as long as the batch."""
    count = forward.root.dims and forward.root.dims[0]
    return [
        node
        for node in forward.nodes
        if node.dims != () and declaration_of(node.op, None) is None
        if brings_data(node)
        or (is_a(node, CONSTANT) and node.static_shape[0] == count and is_source(node))
    ]


def is_from_batch(tensor: Any) -> bool:
    if not isinstance(tensor, tf.Tensor) or tensors.is_eager(tensor) or has_noise(tensor):
        return False
    own = _watch_of(tensor.graph)
    if own is not None and tensor.op in own.reached:
        return tensor.dtype != tf.resource
    outer = tensors.captured_from(tensor)
    return outer is not None and is_from_batch(outer)


def is_fed(tensor: tf.Tensor) -> bool:
    """Say whether `tensor` brings an array into the graph. A fed scalar is a setting."""
    op = tensor.op
    is_setting = not op.op_def.is_stateful and (is_state(tensor) or not tensor.shape.ndims)
    return type_has(op.type, Trait.FED) and not is_setting


def _watch_of(graph: tf.Graph) -> Optional["_GraphWatch"]:
    return tensors.private_store(graph, "leaks").get("watch")


class _GraphWatch:
    """Of one graph that holds a private step, itself or in a function that it runs."""

    def __init__(self, graph: tf.Graph, outer: Optional["_GraphWatch"]) -> None:
        self.graph = graph
        self.holds_step = False  # or only its sums
        self.sources: Set[tf.Operation] = set()
        self.reached: effects.Ops = {}
        self.read: Dict[int, tf.Tensor] = {}  # the variables of the loss, which are no metrics
        self.step_contexts: List[contexts.Context] = []
        self._of_gradients: effects.Ops = {}
        self._inner: List[_GraphWatch] = []  # whose graphs no op runs yet
        # Ops whose functions have a watch of their own, and those judged as they were built.
        self._settled: Set[tf.Operation] = set()
        self._back_edges: List[tf.Operation] = []
        self._metrics: Set[int] = set()
        self._has_warned = False
        if outer is not None:
            outer._inner.append(self)
        tensors.private_store(graph, "leaks")["watch"] = self
        watching.on_each_new_op(graph, self._see)

    def spread(self, seeds: Iterable[tf.Operation]) -> None:
        seeds = list(seeds)
        found = effects.reached(seeds, has_noise)
        self.reached.update(found)
        backward = [op for op in found if op in self._of_gradients or watching.is_of_a_gradient(op)]
        self._of_gradients.update(effects.reached(backward, has_noise))
        for context in self.step_contexts:
            if is_from_batch(getattr(context, "pivot", None)):
                raise UnsupportedGraphError(_DECIDED.format(context.pivot.op.name))
        writes = effects.writes_from(seeds, has_noise)
        self._judge([w for w in writes if not (w.outer in self._settled or w.op in self.sources)])

    def _see(self, op: tf.Operation) -> None:
        if self._back_edges and not is_back_edge(op):  # a v1 loop has been closed meanwhile
            edges, self._back_edges = self._back_edges, []
            self.spread(edges)
        context = contexts.context_of(op)
        told = [*op.inputs, *(getattr(each, "pivot", None) for each in contexts.lineage(context))]
        told = list(filter(is_from_batch, told))
        if told:
            self.reached[op] = None
            if watching.is_of_a_gradient(op) or any(t.op in self._of_gradients for t in told):
                self._of_gradients[op] = None
        if op.type in bodies.TYPES:
            self._see_functions(op)
            bodies.forget(op)  # TensorFlow has yet to give it the graphs that were traced
        elif told and is_back_edge(op):
            self._back_edges.append(op)
        elif told:
            writes = effects.writes_of(op)
            self._settled.update(write.outer for write in writes)
            self._judge(writes)

    def _see_functions(self, op: tf.Operation) -> None:
        names = bodies.function_names(op) if self._inner else []
        inner = [each for each in self._inner if any(each.graph.name in name for name in names)]
        if inner:
            self._inner = [each for each in self._inner if each not in inner]
            self._settled.add(op)
            for each in inner:
                self._join(op, each)
        elif op in self.reached and op.op_def.is_stateful:
            seeds = [each.op for each in op.inputs if is_from_batch(each)]
            writes = effects.writes_from(seeds, has_noise) if seeds else effects.writes_of(op)
            self._judge([each for each in writes if each.outer is op])

    def _join(self, op: tf.Operation, inner: "_GraphWatch") -> None:
        """Follow the batch across the edge of a function that holds a private step."""
        body = inner.graph
        pairs = list(zip(body.inputs[::-1], list(op.inputs)[::-1]))
        passed = [outer.op for own, outer in pairs if own.op in inner.sources]
        behind = leaves(passed, lambda each: [t.op for t in each.inputs if not _is_source(each)])
        self.sources.update(filter(_is_source, behind))
        self.spread([*filter(_is_source, behind), *passed])
        known = -1
        while known != len(inner.reached):  # what one step of a loop gives, the next one takes
            known = len(inner.reached)
            carried = zip(body.inputs, body.outputs) if op.type in bodies.LOOPS else ()
            inner.spread(own.op for own, other in [*pairs, *carried] if is_from_batch(other))
        deciding = list(op.inputs[:1]) if op.type in bodies.BRANCHES else []
        if op.type in bodies.LOOPS:
            test = tensors.function_body(op, "cond", list(op.inputs))
            read = tensors.ancestors(test.outputs[0])
            deciding = [own for own, its in zip(body.inputs, test.inputs) if its.op in read]
        if inner.holds_step and any(map(is_from_batch, deciding)):
            raise UnsupportedGraphError(_DECIDED.format(op.name))
        if any(map(is_from_batch, body.outputs)):
            self.reached[op] = None
            self.spread(reader for output in op.outputs for reader in output.consumers())
        else:
            self.reached.pop(op, None)

    def _judge(self, writes: Sequence[StateWrite]) -> None:
        for write in writes:
            target = None if write.target is None else tensors.outermost(write.target)
            if is_log(write.op) or variables.is_unlisted(target) or self._is_metric(target):
                continue
            # In a session, another optimizer's step runs only if it is asked for.
            if (
                self.graph.building_function
                or target is None
                or write.outer not in self._of_gradients
            ):
                finding = effects.finding_of(write)
                raise WrittenFromBatch(f"This graph cannot train privately, since {finding}")
            if not self._has_warned:
                self._has_warned = True
                callers.warn(
                    f"Another optimizer in this graph updates '{target.op.name}' from inputs of "
                    "the private loss, without privacy. Run that step on public data only.",
                    SafetyWarning,
                )

    def _is_metric(self, target: Optional[tf.Tensor]) -> bool:
        """Say whether it is the total of a metric that no checkpoint holds."""
        if target is None or id(target) in self.read:
            return False
        listed = tensors.enclosing_graphs(self.graph)[-1].get_collection
        if id(target) in variables.handle_ids(listed(tf.GraphKeys.GLOBAL_VARIABLES)):
            return False
        self._metrics |= variables.handle_ids(listed(tf.GraphKeys.METRIC_VARIABLES))
        if id(target) not in self._metrics:
            self._metrics |= variables.handle_ids(living.unsaved_metric_variables())
        return id(target) in self._metrics


def _is_source(op: tf.Operation) -> bool:
    return any(map(is_fed, op.outputs))
