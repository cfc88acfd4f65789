"""Making a model's own random numbers secret.

With a known seed, an example's dropout mask follows from its position in the batch. One more
example then changes all the masks, and moves the sum by far more than the bound.
"""

import functools
import itertools
from typing import Any, Callable, Dict, List, Optional, Sequence, Union

from tfsafeops._analysis import effects
from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.copying import Copier, copy_op
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import inputs_first
from tfsafeops._ops import stateless
from tfsafeops._ops.losses import LEARNING_SAMPLERS
from tfsafeops._privacy import keys, negatives
from tfsafeops._recurrence.op_format import ops_beside
from tfsafeops._tf import (
    bodies,
    callers,
    contexts,
    living,
    op_gradients,
    randomness,
    rebuilding,
    tensors,
    tf,
    xla,
)
from tfsafeops.errors import UnsupportedGraphError

Outputs = List[tf.Tensor]
_OF_STATEFUL_OPS = 0x5DEECE66D5DEECE6  # keeps their streams far from any seed that a user writes


def rekeyed(
    outputs: Any,
    key: Union[tf.Tensor, Callable[[], tf.Tensor], None] = None,
    seed: Optional[int] = None,
) -> Any:
    """Have the random ops behind `outputs` draw from a secret key, and return the new `outputs`.

    Args:
        key: a key, or what builds one where it is needed. By default each run draws one.
        seed: the private call's own, for the few ops that cannot take a key.
    """
    roots = tf.nest.flatten(outputs)
    ops = inputs_first([each.op for each in roots], _sources)
    random = [op for op in ops if op not in _secret_ops(op.graph) and _is_or_holds_random(op)]
    if not random:
        return outputs
    if xla.is_compiling() and not randomness.TAKES_COUNTERS:
        raise _refusal(
            random[0], "this TensorFlow's XLA takes no key of 128 bits", "Leave XLA out."
        )
    rekeying = _Rekeying(roots[0].graph, key, seed)
    readers = [each for op in random for output in op.outputs for each in output.consumers()]
    if living.has_any_been_run(readers):
        return tf.nest.pack_sequence_as(outputs, rekeying.copied(ops, random, roots))
    replaced = {}
    graphs, chosen = tensors.enclosing_graphs(roots[0].graph)[::-1], set(random)
    for op in [each for graph in graphs for each in graph.get_operations() if each in chosen]:
        with rebuilding.in_place_of(op):
            found = rekeying.replacement(op, list(op.inputs))
        for old, new in zip(op.outputs, found or ()):
            if new is not old and old.dtype != tf.resource:
                replaced[id(old)] = new
                _rewire(old, new, roots[0].graph)
    return tf.nest.pack_sequence_as(outputs, [replaced.get(id(each), each) for each in roots])


class _Rekeying:
    def __init__(self, graph: tf.Graph, key: Any, seed: Optional[int]) -> None:
        self._given, self._seed = key, seed
        self._keys: Dict[tf.Graph, tf.Tensor] = {}
        store = tensors.private_store(key.graph if tf.is_tensor(key) else graph, "keys")
        self._numbers = store.setdefault("streams", itertools.count(1))

    def replacement(self, op: tf.Operation, inputs: Outputs) -> Optional[Outputs]:
        """Build what stands for `op`, in its own graph and context. None leaves it as it is."""
        with tf.name_scope("secret_randomness") as scope:
            is_in_a_loop = contexts.innermost_loop(contexts.context_of(op)) is not None
            found = self._secret(op, inputs, functools.partial(self._key, op.graph), is_in_a_loop)
        if self._given is None:  # a later call may count on it
            own = reachable(
                [each.op for each in found or ()],
                lambda new: [t.op for t in new.inputs if t.op.name.startswith(scope)],
            )
            _secret_ops(op.graph).update(
                (each, None) for each in own if each.name.startswith(scope)
            )
        return found

    def copied(
        self, ops: Sequence[tf.Operation], random: Sequence[tf.Operation], roots: Outputs
    ) -> Outputs:
        """Build all that reads the random ops again, for a session that would miss a change."""
        behind = set(ops)
        changed = reachable(
            random, lambda op: [r for t in op.outputs for r in t.consumers() if r in behind]
        )
        copier = Copier({})
        for op in filter(changed.__contains__, ops):
            if contexts.context_of(op) is not None or not _can_be_copied(op):
                raise _refusal(
                    random[0],
                    f"an open session has run since '{op.name}' was built, and would not notice",
                    "Build the private step before the session's first run, or in a new session.",
                )
            with op.graph.as_default():
                inputs = list(map(copier.tensor, op.inputs))
                _copy(copier, op, self.replacement(op, inputs) if op in random else None)
        return list(map(copier.tensor, roots))

    def _secret(
        self, op: tf.Operation, inputs: Outputs, key: Callable[[], tf.Tensor], repeats: bool
    ) -> Optional[Outputs]:
        if op.type in bodies.TYPES:
            if effects.writes_of(op):
                cause = "it runs a function that draws random numbers and also changes a state"
                raise _refusal(op, cause, "Move that update out of the function.")
            replay = functools.partial(self._replay, key(), repeats or op.type in bodies.LOOPS)
            found: Optional[Outputs] = rebuilding.rebuilt(op, inputs, replay)
        elif op.type in negatives.SAMPLERS:
            found = negatives.with_key(op, inputs[0], key() + self._offset([], repeats))
        elif op.type in LEARNING_SAMPLERS:
            cause = "it learns what to draw from the labels of all earlier examples"
            raise _refusal(op, cause, "Use a sampler with fixed chances, such as the default one.")
        elif stateless.is_for_the_whole_batch(op):
            attrs = dict.fromkeys(["seed", "seed2"], tf.AttrValue(i=self._op_seed()))
            found = list(copy_op(op, inputs, attrs=attrs).outputs)
        else:
            named = stateless.named(op, inputs)
            seeds = stateless.seeds_among(named)
            if seeds and stateless.is_fixed(inputs):
                return None  # a fixed matrix. The analysis objects if the examples get its rows
            with tf.device(op.device):
                found = stateless.with_key(op, named, key() + self._offset(seeds, repeats))
        if found is None:
            remedy = "Make those values of tf.random.uniform or tf.random.normal."
            raise _refusal(op, "TensorFlow has no form of it that takes a key", remedy)
        for old, new in zip(op.outputs, found):
            new.set_shape(old.shape)
        return found

    def _offset(self, seeds: Any, repeats: bool) -> Any:
        """Return what tells this draw from all others that use the key. It need not be secret."""
        if seeds:
            return stateless.as_three_words(seeds)
        if repeats:
            return randomness.as_key(randomness.nonce(next(self._numbers)))
        return tf.constant([next(self._numbers), _OF_STATEFUL_OPS, 0], tf.int64)

    def _op_seed(self) -> int:
        """With 0 the system seeds the op."""
        label = next(self._numbers)
        return 0 if self._seed is None else int(keys.host_key(self._seed, "op", label)[0])

    def _replay(
        self, key: tf.Tensor, repeats: bool, graph: tf.Graph, arguments: Any, wanted: Any
    ) -> Outputs:
        given = {each.name: argument for each, argument in zip(graph.inputs, arguments)}
        copier = Copier(given)
        for op in inputs_first(
            [t.op for t in wanted], lambda op: [*(t.op for t in op.inputs), *_companions(op)]
        ):
            if op.outputs[0].name not in given:
                if not _can_be_copied(op):
                    cause = "it has a custom gradient, in a function that draws random numbers"
                    raise _refusal(op, cause, "Draw them outside that function, loop or cond.")
                inputs, is_random = list(map(copier.tensor, op.inputs)), _is_or_holds_random(op)
                found = self._secret(op, inputs, lambda: key, repeats) if is_random else None
                _copy(copier, op, found)
                if stateless.reads_a_moving_seed(op):  # the copy does not advance it
                    seed = copier.tensor(op.outputs[0])
                    moved = tf.cast(seed, tf.int64) + self._offset([], repeats=True)[:2] % 2**30
                    copier.values[op.outputs[0].name] = tf.cast(moved, seed.dtype)
        return list(map(copier.tensor, wanted))

    def _key(self, graph: tf.Graph) -> tf.Tensor:
        if graph not in self._keys:
            key = self._given
            if tf.is_tensor(key) and key.graph not in tensors.enclosing_graphs(graph):
                key = None
            with contexts.inside(graph, None):
                if key is None:
                    is_traced = graph.building_function
                    key = randomness.fresh_key() if is_traced else keys.session_key(graph)
                self._keys[graph] = randomness.as_key(key() if callable(key) else key)
        return self._keys[graph]


def _copy(copier: Copier, op: tf.Operation, replacement: Optional[Outputs]) -> None:
    """The original keeps its control inputs, such as assertions, and still runs them."""
    if replacement is None:
        replacement = list(copy_op(op, list(map(copier.tensor, op.inputs))).outputs)
    for old, new in zip(op.outputs, replacement):
        new.set_shape(old.shape)
        copier.values[old.name] = new


def _can_be_copied(op: tf.Operation) -> bool:
    """A custom gradient holds tensors of the original, which a copy would go on reading."""
    return op.type in bodies.TYPES or op_gradients.gradient_override(op) in (None, *FUSED_OPS)


def _sources(op: tf.Operation) -> List[tf.Operation]:
    outer = [tensors.captured_from(each) for each in op.outputs[:1]]
    inputs = [*op.inputs, *(t for t in outer if t is not None and not tensors.is_eager(t))]
    read = [each.op for each in inputs if not randomness.is_key(each)]
    return [*read, *op.control_inputs, *_companions(op)]


def _companions(op: tf.Operation) -> List[tf.Operation]:
    """A fused recurrence's gradient reads an op beside it, so a copy needs that too."""
    return ops_beside(op) if op_gradients.gradient_override(op) in FUSED_OPS else []


def _is_or_holds_random(op: tf.Operation) -> bool:
    if op.type not in bodies.TYPES:
        return stateless.draws(op)
    graphs = bodies.functions_of(op).graphs
    return any(_is_or_holds_random(each) for graph in graphs for each in graph.get_operations())


def _secret_ops(graph: tf.Graph) -> Dict[tf.Operation, None]:
    return tensors.private_store(graph, "secret_ops")


def _rewire(old: tf.Tensor, new: tf.Tensor, innermost: tf.Graph) -> None:
    """Have all that reads `old` read `new`, also in the functions that are still being traced."""
    for op in old.consumers():
        for index in [index for index, each in enumerate(op.inputs) if each is old]:
            contexts.replace_input(op, index, new)
    for graph in tensors.enclosing_graphs(innermost):
        for outer, inner in tensors.captures(graph):
            if outer is old:
                _rewire(inner, graph.capture(new), innermost)


def _refusal(op: tf.Operation, cause: str, remedy: str) -> UnsupportedGraphError:
    line = callers.users_line(op)
    return UnsupportedGraphError(
        "A private step must keep the model's random numbers secret, but cannot do so for "
        f"'{op.name}' ({op.type}{f', at {line}' if line else ''}): {cause}. {remedy}"
    )
