"""Recomputation under an eager tape, where the Python function itself has to run again.

In the first run each op that has a state, such as a random draw or the read or update of a
variable, leaves its outputs in a log. In the second it does not run, and gives those outputs.
"""

import collections
import weakref
from typing import Any, Callable, Dict, FrozenSet, Hashable, List, Optional, Sequence, Set

from tfsafeops._backprop.recomputation import is_number
from tfsafeops._tf import (
    eager_ops,
    op_gradients,
    recomputed,
    registry,
    tapes,
    tensors,
    tf,
)
from tfsafeops._tf.eager_ops import EagerOp, id_of
from tfsafeops.errors import UnsupportedGraphError

Tensors = List[tf.Tensor]

_IN_A_FUNCTION = "Take the gradient inside a tf.function, where the function runs only once."


def call_for_tapes(function: Callable[..., Any], args: tuple, kwargs: Dict[str, Any]) -> Any:
    """Call `function`, and let the tapes record it as one op."""
    if not tapes.is_taping():
        return function(*args, **kwargs)
    name, surroundings = getattr(function, "__name__", repr(function)), eager_ops.surroundings()
    first = _FirstRun(name, _numbers((args, kwargs)))
    # Lists and dicts are copied, since a caller or the function may change them.
    later_args, later_kwargs = _shallow((args, kwargs))
    with eager_ops.intercept(first.note), tapes.stop_recording():
        results = _distinct(function(*args, **kwargs), first)
    outputs, log = _numbers(results), first.log()
    sources = [each for each in first.sources.values() if tapes.is_watched(each)]

    def backward(*given: Any) -> List[Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            for source in sources:
                tapes.watch(tape, source)
            with surroundings(), eager_ops.intercept(_SecondRun(name, log).replay):
                again = _numbers(function(*later_args, **later_kwargs))
        with tapes.stop_recording():
            if len(again) != len(outputs) or any(map(_differ, outputs, again)):
                raise _not_repeatable(name)
        wanted = [at for at, each in enumerate(given) if each is not None]
        return tape.gradient([again[at] for at in wanted], sources, [given[at] for at in wanted])

    def refuse(_: Any) -> None:
        raise UnsupportedGraphError(
            f"The loss uses a tensor that {name} computed but did not return, as add_loss does, "
            "and under an eager tape only its results have a gradient. Return it too, or take "
            "the gradient inside a tf.function."
        )

    for tensor, origins in first.escaped(outputs):
        read = [each for each in sources if id_of(each) in origins]
        tapes.record_operation("Escaped", [tensor], read, refuse)
    tapes.record_operation("Recompute", outputs, sources, backward)
    return results


class _LoggedOp:
    """What an op with a state gave in the first run."""

    def __init__(self, key: Hashable, outputs: Tensors) -> None:
        self.key, self.outputs = key, outputs
        self.readers = 0
        self.mask: Optional[tf.Tensor] = None  # that a comparison made of it
        self.stand_in: Optional[tf.TensorSpec] = None  # if only the mask is kept


class _FirstRun:
    def __init__(self, name: str, arguments: Tensors) -> None:
        self.sources = {id_of(each): each for each in arguments}
        self._name, self._start = name, eager_ops.next_id()
        self._entries: List[_LoggedOp] = []
        self._draws: Dict[int, _LoggedOp] = {}
        self._origins: Dict[int, FrozenSet[int]] = {}  # the sources and draws behind each tensor
        self._alive: Any = weakref.WeakValueDictionary()
        self._new_variables: Set[int] = set()
        self._initial_values: Set[int] = set()

    def is_older(self, tensor: tf.Tensor) -> bool:
        return id_of(tensor) < self._start

    def note(self, execute: Callable[[], Tensors], op: EagerOp) -> Tensors:
        key, outputs = _key(self._name, op), execute()
        origins = frozenset().union(*map(self._origins_of, op.inputs))
        for tensor in (each for each in op.inputs if id_of(each) in self._draws):
            draw = self._draws[id_of(tensor)]
            draw.readers += 1
            draw.mask = outputs[0] if [each.dtype for each in outputs] == [tf.bool] else None
        if op.type == "VarHandleOp":
            self._new_variables.add(id_of(outputs[0]))
        elif op.type == "AssignVariableOp" and id_of(op.inputs[0]) in self._new_variables:
            # The second run finds the variable made, and will not draw its value.
            self._new_variables.remove(id_of(op.inputs[0]))
            self._initial_values |= origins
        elif key is not None:
            self._entries.append(_LoggedOp(key, outputs))
            if len(outputs) == 1 and not any(each.dtype == tf.resource for each in op.inputs):
                self._draws[id_of(outputs[0])] = self._entries[-1]
                origins |= {id_of(outputs[0])}
        for output in outputs if op.type != "StopGradient" else ():
            self._origins[id_of(output)] = origins
            if key is None and output.dtype.is_floating:
                self._alive[id_of(output)] = output
        return outputs

    def _origins_of(self, tensor: tf.Tensor) -> FrozenSet[int]:
        is_outside = self.is_older(tensor) or tensor.dtype == tf.resource
        if is_outside and op_gradients.can_carry(tensor):
            return frozenset([id_of(self.sources.setdefault(id_of(tensor), tensor))])
        return self._origins.get(id_of(tensor), frozenset())

    def log(self) -> List[_LoggedOp]:
        for draw in self._draws.values():
            if draw.readers == 1 and draw.mask is not None:  # as in dropout
                draw.stand_in, draw.outputs = tf.TensorSpec.from_tensor(draw.outputs[0]), []
        unwanted = {id(draw) for at, draw in self._draws.items() if at in self._initial_values}
        return [entry for entry in self._entries if id(entry) not in unwanted]

    def escaped(self, results: Tensors) -> List[Any]:
        """Return the other tensors that something still holds, each with its origins."""
        returned = set(map(id_of, results))
        return [(t, self._origins[at]) for at, t in list(self._alive.items()) if at not in returned]


class _SecondRun:
    def __init__(self, name: str, log: Sequence[_LoggedOp]) -> None:
        self._name = name
        self._waiting: Dict[Hashable, Any] = collections.defaultdict(collections.deque)
        self._masks: Dict[int, Optional[tf.Tensor]] = {}
        for entry in log:
            self._waiting[entry.key].append(entry)

    def replay(self, execute: Callable[[], Tensors], op: EagerOp) -> Tensors:
        masks = [self._masks[id_of(each)] for each in op.inputs if id_of(each) in self._masks]
        key = _key(self._name, op)
        if masks or not self._waiting.get(key):
            return masks or execute()
        entry = self._waiting[key].popleft()
        with tapes.stop_recording():
            if entry.stand_in is None:
                return [tf.identity(each) for each in entry.outputs]  # new to the tapes
            stand_in = tf.zeros(entry.stand_in.shape, entry.stand_in.dtype)
        self._masks[id_of(stand_in)] = entry.mask
        return [stand_in]


def _key(name: str, op: EagerOp) -> Optional[Hashable]:
    """Return what an op with a state is known by in both runs, or None for any other."""
    definition = registry.known_definition(op.type)
    culprit = eager_ops.stateful_op_in(op) if definition is None else None
    if culprit:
        raise UnsupportedGraphError(
            f"{name} calls a loaded or concrete function that uses {culprit}, which an eager "
            f"tape could not repeat. {_IN_A_FUNCTION}"
        )
    if definition is None or op.type == "VarHandleOp" or not recomputed.has_state(definition):
        return None
    return (op.type, *(id_of(each) for each in op.inputs if each.dtype == tf.resource))


def _distinct(results: Any, first: _FirstRun) -> Any:
    """Return `results` with a new tensor for each number, since a tape knows one op for each."""
    seen: Set[int] = set()

    def own(part: Any) -> Any:
        if _is_number(part) and (id_of(part) in seen or first.is_older(part)):
            part = tf.raw_ops.Identity(input=part)
        seen.update(map(id_of, _numbers(part)))
        return part

    parts = tf.nest.flatten(results, expand_composites=True)
    owned = [own(part) for part in parts]
    if all(new is old for new, old in zip(owned, parts)):
        return results
    return tf.nest.pack_sequence_as(results, owned, expand_composites=True)


def _shallow(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_shallow, value))
    return {key: _shallow(each) for key, each in value.items()} if type(value) is dict else value


def _numbers(structure: Any) -> Tensors:
    return list(filter(_is_number, tf.nest.flatten(structure, expand_composites=True)))


def _is_number(value: Any) -> bool:
    return tensors.is_eager(value) and is_number(value)


def _differ(first: tf.Tensor, second: tf.Tensor) -> bool:
    """Whether they differ by more than another order of summation explains."""
    if first.shape != second.shape:
        return True
    if not first.shape.num_elements():
        return False
    tolerance = 0.05 if first.dtype.size == 2 else 1e-3
    return bool(tf.reduce_max(tf.abs(first - second)) > tolerance * tf.reduce_max(tf.abs(first)))


def _not_repeatable(name: str) -> UnsupportedGraphError:
    return UnsupportedGraphError(
        f"{name} gave other results when it ran again for the gradient. It depends on Python state "
        f"that has changed, or on random numbers from NumPy or Python. {_IN_A_FUNCTION}"
    )
