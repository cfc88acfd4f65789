"""One random key for each unrolling of a cell.

A cell sees only single steps, and its state may not change shape to carry a mask. So the
steps of a sequence are recognised by where their state comes from.
"""

from typing import Any, Dict, Iterator, List, Optional, Sequence

from tfsafeops._rnn.masks import draw_key
from tfsafeops._tf import nesting, tf
from tfsafeops.errors import UnsupportedGraphError

_SHAPE_ONLY = ("ZerosLike", "OnesLike")


class SequenceKeys:
    def __init__(self, seed: Optional[int]) -> None:
        self._seed = seed
        # By id, with the tensor to keep the id taken: TensorFlow 2 does not hash tensors.
        self._keys_of_states: Dict[int, List[tf.Tensor]] = {}
        self._last_used: Dict[int, int] = {}
        self._keys: Dict[int, tf.Tensor] = {}

    def key_for(self, state: Any) -> tf.Tensor:
        """Return the key of the step that gave `state`, or a new one if a sequence starts here."""
        place = nesting.current_place().outside_conds()
        for generation in _ancestry(tf.nest.flatten(state)):
            keys = [key for tensor in generation for key in self._keys_behind(tensor)]
            if keys:
                # Several sequences lie behind a joined state. They take their steps in turn.
                return min(keys, key=lambda key: self._last_used[id(key)])
            if place.is_loop and any(place.carries(tensor) for tensor in generation):
                place = place.outside().outside_conds()
                break
        if place.is_in_defun:
            raise UnsupportedGraphError(
                "RecurrentDropoutWrapper was called in a Defun, as by tf.contrib.recurrent. Each "
                "call of it, and its gradient, would draw another mask. Use tf.nn.dynamic_rnn."
            )
        with place.entered():
            return draw_key(self._seed)

    def record(self, key: tf.Tensor, new_state: Any) -> None:
        self._keys[id(key)] = key
        self._last_used[id(key)] = len(self._keys_of_states)
        for tensor in tf.nest.flatten(new_state):
            self._keys_of_states[id(tensor)] = [key, tensor]

    def _keys_behind(self, tensor: tf.Tensor) -> List[tf.Tensor]:
        if id(tensor) in self._keys_of_states:
            return self._keys_of_states[id(tensor)][:1]
        if tensor.op.type.endswith("If"):  # a v2 cond hides the step, but takes its key
            return [source for source in tensor.op.inputs if id(source) in self._keys]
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
    if tensor.op.type in _SHAPE_ONLY:
        return []
    return list(tensor.op.inputs) or [nesting.captured(tensor)]
