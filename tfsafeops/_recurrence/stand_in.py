"""The kernel in Keras' runs of a TensorFlow 1 graph, which the user may export at any time.

The graph holds the portable loops, whose results pass through `placeholder_with_default`. When
Keras prepares a run, the kernel's ops are built beside them, hidden from exports, and are
connected to those placeholders for that run alone.
"""

from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple

from tfsafeops._graph.solver import reachable
from tfsafeops._recurrence.operands import ForwardRecord, Results, map_given
from tfsafeops._tf import keras_runs, tf
from tfsafeops._tf.fixed_gradients import Gradients

_ALL = "_tfsafeops_stand_ins"

# Given whether gradients are wanted, builds the results and a function that builds gradients.
Build = Callable[[bool], Tuple[Results, Callable[[Gradients], Gradients]]]


class StandIn:
    """For one call of a layer."""

    def __init__(self, results: Results, record: ForwardRecord, build: Build) -> None:
        self.results: Results = _replaceable(results)
        self._slopes, self._build = record.slopes[0], build
        self._gradients: List[Tuple[Gradients, Gradients]] = []  # given, and found
        self._built: Dict[Tuple[int, ...], Any] = {}  # by the gradients that a run needs
        _of_graph(self._slopes.graph)[self.results.state[0].op] = self
        keras_runs.connect_in_sessions(_connections)

    def connections(self, needed: Set[tf.Operation]) -> keras_runs.Connections:
        used = tuple(k for k, (_, found) in enumerate(self._gradients) if _any_in(found, needed))
        # Each backward pass reads the slopes once. One that is not Keras' needs the portable loop.
        readers = needed.intersection(self._slopes.consumers())
        if not _any_in(tf.nest.flatten(self.results), needed) or len(readers) != len(used):
            return []
        if used not in self._built:
            with tf.device(self._slopes.device):
                results, differentiate = self._build(bool(used))
                self._built[used] = [results, *(differentiate(self._gradients[k][0]) for k in used)]
        targets = [self.results, *(self._gradients[k][1] for k in used)]
        pairs = zip(tf.nest.flatten(targets), tf.nest.flatten(self._built[used]))
        return [pair for pair in pairs if _any_in(pair[:1], needed)]

    def with_gradients(self, given: Gradients, found: Gradients) -> Gradients:
        self._gradients.append((given, _replaceable(found)))
        # An optimizer may wait for these ops. Were they mere identities, Grappler would have it
        # wait for the placeholders, which runs the loops all the same. These print nothing.
        return map_given(
            lambda each: tf.raw_ops.Print(input=each, data=[], first_n=0), self._gradients[-1][1]
        )


def offered(op: tf.Operation, given: Gradients, found: Gradients) -> Gradients:
    """Return the gradients `found` for the fused `op`, replaceable if Keras asked for them."""
    stand_in: Optional[StandIn] = getattr(op.graph, _ALL, {}).get(op.inputs[1].op)
    if stand_in is None or not keras_runs.in_training_code():
        return found
    return stand_in.with_gradients(given, found)


def _connections(graph: tf.Graph, fetched: Sequence[tf.Operation]) -> keras_runs.Connections:
    if not hasattr(graph, _ALL):
        return []
    needed = set(reachable(fetched, lambda op: [*(t.op for t in op.inputs), *op.control_inputs]))
    with graph.as_default(), graph.control_dependencies(None), graph.name_scope("stand_in"):
        return [pair for each in _of_graph(graph).values() for pair in each.connections(needed)]


def _of_graph(graph: tf.Graph) -> Dict[tf.Operation, StandIn]:
    return vars(graph).setdefault(_ALL, {})


def _any_in(tensors: Gradients, ops: Set[tf.Operation]) -> bool:
    return any(each is not None and each.op in ops for each in tensors)


def _replaceable(structure: Any) -> Any:
    # Grappler gives up on a run that replaces any other kind of op.
    return map_given(lambda each: tf.placeholder_with_default(each, each.shape), structure)
