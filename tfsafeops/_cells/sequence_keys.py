"""One random key for each unrolling of a cell in a graph.

A cell sees only single steps, and its state may not change shape to carry a mask. So the
steps of a sequence are recognised by where their state comes from.
"""

from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Sequence, Tuple

from tfsafeops._cells.masks import keyed_mask
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import nesting, tf
from tfsafeops._tf.tensors import captured_from
from tfsafeops.errors import UnsupportedGraphError


class Draw(NamedTuple):
    """What decides the masks of one sequence."""

    key: tf.Tensor
    rate: Any
    input_rate: Any

    def mask(self, of_inputs: bool, shape: Any, dtype: tf.DType, dropping: Any) -> Any:
        """Return the mask of the inputs or of the state, or None if nothing is ever dropped."""
        rate = self.input_rate if of_inputs else self.rate
        if dropping is False or (isinstance(rate, float) and rate == 0):
            return None
        return keyed_mask(shape, rate, dtype, self.key + 1 if of_inputs else self.key, dropping)


class GraphSequences:
    def __init__(self, start: Callable[[], Draw]) -> None:
        self._start = start
        # By id, with the tensor to keep the id taken: TensorFlow 2 does not hash tensors.
        self._draws_of_states: Dict[int, Tuple[Draw, tf.Tensor]] = {}
        self._last_used: Dict[int, int] = {}
        self._draws_of_keys: Dict[int, Draw] = {}

    def draw_for(self, state: Any) -> Draw:
        """Return the draw of the step that gave `state`, or a new one if a sequence starts here."""
        place = nesting.current_place().outside_conds()
        for generation in _ancestry(tf.nest.flatten(state)):
            draws = [draw for tensor in generation for draw in self._draws_behind(tensor)]
            if draws:
                # Several sequences lie behind a joined state. They take their steps in turn.
                return min(draws, key=lambda draw: self._last_used[id(draw)])
            if place.is_loop and any(place.carries(tensor) for tensor in generation):
                place = place.outside().outside_conds()
                break
        if place.is_in_defun:
            raise UnsupportedGraphError(
                "RecurrentDropoutWrapper was called in a Defun, as by tf.contrib.recurrent. Each "
                "call of it, and its gradient, would draw another mask. Use tf.nn.dynamic_rnn."
            )
        with place.entered():
            return self._start()

    def record(self, draw: Draw, state: Any, new_state: Any) -> None:
        self._draws_of_keys[id(draw.key)] = draw
        self._last_used[id(draw)] = len(self._draws_of_states)
        for tensor in tf.nest.flatten(new_state):
            self._draws_of_states[id(tensor)] = draw, tensor

    def _draws_behind(self, tensor: tf.Tensor) -> List[Draw]:
        if id(tensor) in self._draws_of_states:
            return [self._draws_of_states[id(tensor)][0]]
        if tensor.op.type.endswith("If"):  # a v2 cond hides the step, but takes its key
            taken = map(id, tensor.op.inputs)
            return [self._draws_of_keys[key] for key in taken if key in self._draws_of_keys]
        return []


def _ancestry(tensors: Sequence[Any]) -> Iterator[List[tf.Tensor]]:
    """Yield the tensors whose values flow into `tensors`, nearest first."""
    seen = set()
    while tensors:
        generation = []
        for tensor in tensors:
            if id(tensor) not in seen and _holds_state(tensor):
                seen.add(id(tensor))
                generation.append(tensor)
        yield generation
        tensors = [source for tensor in generation for source in _sources(tensor)]


def _holds_state(tensor: Any) -> bool:
    return (
        isinstance(tensor, tf.Tensor)
        and hasattr(tensor, "op")  # eager tensors have none
        and (tensor.dtype.is_floating or tensor.dtype == tf.variant)
    )


def _sources(tensor: tf.Tensor) -> List[Any]:
    if type_has(tensor.op.type, Trait.FILLS):
        return []
    return list(tensor.op.inputs) or [captured_from(tensor)]
