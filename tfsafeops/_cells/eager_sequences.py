"""One random key for each unrolling of a cell in eager mode.

An eager tensor does not show where it came from, so a step is recognised by its state's value.
The end of a `GradientTape` ends the sequences that it recorded, as the end of a run does.
"""

import threading
import weakref
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

import numpy as np

from tfsafeops._cells.sequence_keys import Draw
from tfsafeops._tf import tf
from tfsafeops._tf.tapes import is_on_a_tape

# Sequences that one cell takes in turn, as tied layers and directions do. Any more are known only
# by the very tensor that their last step returned.
MAX_OPEN_SEQUENCES = 16


class _LastStep(NamedTuple):
    draw: Draw
    state: Optional[tf.Tensor]  # None for a first step, whose state other sequences start from too
    new_state: tf.Tensor
    was_on_a_tape: bool

    def leads_to(self, state: tf.Tensor) -> bool:
        if state.shape[1:] != self.new_state.shape[1:]:
            return False
        # Padding holds rows back, and decoders reorder or remove them. So one row is enough.
        ours = {row.tobytes() for row in self.new_state.numpy() if row.any()}
        if any(row.tobytes() in ours for row in state.numpy()):
            return True
        held_back = self.state is not None and np.array_equal(state, self.state)
        return held_back and bool(state.numpy().any())


class EagerSequences(threading.local):
    def __init__(self, start: Callable[[], Draw]) -> None:
        self._start = start
        self._open: List[_LastStep] = []  # the latest first
        self._waiting: Dict[int, Tuple[Draw, bool]] = {}  # by the id of a state that is still alive

    def draw_for(self, state: Any) -> Draw:
        """Return the draw of the step that gave `state`, or a new one if a sequence starts here."""
        self._open = [
            step for step in self._open if not step.was_on_a_tape or is_on_a_tape(step.new_state)
        ]
        part = tf.nest.flatten(state)[0]
        for step in self._open:
            if step.new_state is part:
                return step.draw
        draw, was_on_a_tape = self._waiting.get(id(part), (None, False))
        if draw is not None and (not was_on_a_tape or is_on_a_tape(part)):
            return draw
        for step in self._open:
            if step.leads_to(part):
                return step.draw
        return self._start()

    def record(self, draw: Draw, state: Any, new_state: Any) -> None:
        others = [step for step in self._open if step.draw is not draw]
        old = tf.nest.flatten(state)[0] if len(others) < len(self._open) else None
        new = tf.nest.flatten(new_state)[0]
        self._open = [_LastStep(draw, old, new, is_on_a_tape(new)), *others]
        if len(self._open) > MAX_OPEN_SEQUENCES:
            oldest = self._open.pop()
            waiting, key = self._waiting, id(oldest.new_state)
            waiting[key] = oldest.draw, oldest.was_on_a_tape
            weakref.finalize(oldest.new_state, lambda: waiting.pop(key, None))
