"""Naming the forward op at fault, in a run whose gradient is not finite.

An infinity on the way need not reach the result, so no op can fail on the spot. Each leaves a
note in Python, which works from any loop or function, and the results' check reads the notes.
"""

import functools
from typing import Any, Dict, List, NamedTuple, Sequence

import numpy as np

from tfsafeops._backprop.dead.flow import FlowOp
from tfsafeops._backprop.dead.hazards import Hazards
from tfsafeops._backprop.dead.rules import Family
from tfsafeops._graph.ordering import sources_first
from tfsafeops._tf import callers, tf, xla
from tfsafeops.errors import UnsupportedGraphError


class _Note(NamedTuple):
    """What was finite, in a step in which an op's gradient was not."""

    incoming: bool
    inputs: bool
    outputs: bool


class NumericsCheck:
    def __init__(self, hazards: Hazards) -> None:
        if xla.is_compiling():
            raise UnsupportedGraphError(
                "check_numerics runs Python, which XLA cannot compile. Pass jit_compile=False to "
                "tf.function or to Keras' compile while you look for the fault."
            )
        self._hazards = hazards
        self._notes: Dict[FlowOp, List[_Note]] = {}
        self._watched: Dict[FlowOp, str] = {}

    def noting(
        self, source: FlowOp, op: tf.Operation, given: Sequence[Any], found: List[Any]
    ) -> List[Any]:
        """Return `found`, the op's gradients, once the note of this step is taken."""
        places = [
            index
            for index, value in source.inputs.items()
            if value.moves and _is_number(found[index])
        ]
        if not places or source.rule.family is Family.CARRIER:
            return found
        line = callers.users_line(source.first_op)
        self._watched[source] = f"{op.type} '{op.name}'" + (f" at {line}" if line else "")
        groups = [[found[index] for index in places], given, op.inputs, op.outputs]
        note = tf.py_func(
            functools.partial(self._note, source), list(map(_finite, groups)), tf.bool
        )
        return [_after(note, each) if at in places else each for at, each in enumerate(found)]

    def _note(self, source: FlowOp, is_finite: bool, *note: bool) -> np.bool_:
        if not is_finite:
            self._notes.setdefault(source, []).append(_Note(*note))
        return np.True_

    def checked(self, gradients: List[Any]) -> List[Any]:
        """Return `gradients`, each of which now fails in a run in which it is not finite."""
        numbers = [each for each in gradients if _is_number(each)]
        if not numbers:
            return gradients
        with tf.name_scope("check_numerics"):
            check = tf.py_func(self._check, [_finite(numbers)], tf.bool)
            return [_after(check, each) if _is_number(each) else each for each in gradients]

    def _check(self, are_finite: bool) -> np.bool_:
        notes, self._notes = self._notes, {}
        if not are_finite:  # TensorFlow makes an InvalidArgumentError of it
            raise ValueError(f"A gradient is not finite. {self._fault(notes)}")
        return np.True_

    def _fault(self, notes: Dict[FlowOp, List[_Note]]) -> str:
        def after(source: FlowOp) -> List[FlowOp]:
            readers = [reader for value in source.outputs for reader, _ in value.readers]
            return [each for each in readers if each in notes or each not in self._watched]

        # Only what came all the way back to xs counts. This lists the forward ops from the first.
        starts = [s for s in self._hazards.flow.sources if any(v.is_target for v in s.outputs)]
        chain = sources_first(starts, lambda source: ((each, False) for each in after(source)))
        steps = [(source, note) for source in reversed(chain) for note in notes.get(source, ())]
        for applies, text in _FAULTS:
            for source, note in steps:
                if applies(note):
                    return text.format(self._watched[source])
        return "Either grad_ys is not, or a sum of finite gradients overflows."


def check_eagerly(gradients: Sequence[Any]) -> None:
    """An eager op remembers no line, so this names only the gradient."""
    for index, gradient in enumerate(gradients):
        if not _finite([gradient]):
            message = (
                f"The tape's gradient number {index} is not finite. Run the step in a tf.function, "
                "which leaves out unselected entries and can name the op and the line at fault."
            )
            raise tf.errors.InvalidArgumentError(None, None, message)


_FAULTS = [
    (
        lambda note: note.inputs and not note.outputs,
        "{} makes NaN or infinity of finite inputs. Keep its inputs within its domain.",
    ),
    (
        lambda note: note.incoming and note.inputs,
        "The slope of {} is infinite or undefined at its inputs, or its gradient overflows. Keep "
        "the inputs away from that point, as with a small epsilon.",
    ),
    (
        lambda note: not note.inputs,
        "An input of {} already holds NaN or infinity. Check the data and the weights.",
    ),
]


def _is_number(tensor: Any) -> bool:
    return isinstance(tensor, (tf.Tensor, tf.IndexedSlices)) and tensor.dtype.is_floating


def _finite(tensors: Sequence[Any]) -> tf.Tensor:
    values = [each.values if isinstance(each, tf.IndexedSlices) else each for each in tensors]
    parts = [tf.reduce_all(tf.is_finite(each)) for each in values if _is_number(each)]
    return functools.reduce(tf.logical_and, parts) if parts else tf.constant(True)


def _after(earlier: Any, gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _after(earlier, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    with tf.control_dependencies([earlier]):
        return tf.identity(gradient)
