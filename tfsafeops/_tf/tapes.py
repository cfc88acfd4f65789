"""What the gradient tapes of this thread are recording."""

from tfsafeops._tf import VERSION, internal, tf

runtime = internal("eager.execute:pywrap_tfe", "eager.execute:pywrap_tensorflow")
_tapes = internal("eager.record", "eager.tape")
stop_recording, record_operation = _tapes.stop_recording, _tapes.record_operation
_should_record = internal("eager.record:should_record_backprop", "eager.tape:should_record")


def is_taping() -> bool:
    """Whether a tape or a forward-mode accumulator is recording."""
    return bool(_tapes.could_possibly_record())


def is_on_a_tape(tensor: tf.Tensor) -> bool:
    """Whether a `GradientTape` that is open now has recorded `tensor`."""
    return bool(_should_record([tensor]))


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape or a forward-mode accumulator could ask for `tensor`'s gradient."""
    if is_on_a_tape(tensor):
        return True
    if VERSION < (2, 0) or not is_taping():
        return False
    return bool(internal("eager.forwardprop_util:pack_tangents")([tensor]).tangents)


def watch(tape: tf.GradientTape, tensor: tf.Tensor) -> None:
    """Unlike `tape.watch`, take a variable's handle without a warning."""
    runtime.TFE_Py_TapeWatch(tape._tape._tape, tensor)
