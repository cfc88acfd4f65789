"""Hand-written gradients under fixed names, for `tf.gradients` and for tapes alike.

`tf.custom_gradient` names a gradient anew in each process, so an exported graph loses it.
"""

from typing import Any, Callable, List, Optional, Sequence

from tfsafeops._tf import VERSION, internal, tapes, tf

Tensors = Sequence[tf.Tensor]
Gradients = Sequence[Optional[tf.Tensor]]

_INTEGERS = {2: tf.uint16, 4: tf.uint32, 8: tf.uint64}  # a GPU would hold int32 in host memory
_NOTE = "_tfsafeops_note"


def cut(tensor: tf.Tensor) -> tf.Tensor:
    """Return `tensor`'s value, with no copy, as a tensor that autodiff cannot reach.

    `tf.gradients` and tapes follow `tf.stop_gradient`, and keep accounts for every loop behind
    it. They follow no integers.
    """
    if tensor.dtype.is_floating:
        value = tf.bitcast(tf.bitcast(tensor, _INTEGERS[tensor.dtype.size]), tensor.dtype)
    else:
        value = tf.identity(tensor)
    value.set_shape(tensor.shape)  # the gradient of a v2 loop forgets it
    return value


def register(name: str, gradient: Callable[[tf.Operation, Gradients], Gradients]) -> None:
    """Make `gradient(op, output_gradients)` the gradient of the ops that `attach` names `name`."""

    @tf.RegisterGradient(name)
    def _gradient(op: Optional[tf.Operation], *gradients: Optional[tf.Tensor]) -> Gradients:
        if op is not None:
            return gradient(op, gradients)
        # Only tf.saved_model.save passes no op. It stores one trace for all ops of this name,
        # which cannot be right, so the trace has to fail if it is ever run.
        message = (
            f"{name} cannot be differentiated in this SavedModel, because its function was traced "
            "before tf.saved_model.save. Save the tf.function, not a concrete function of it."
        )
        with tf.control_dependencies([tf.Assert(False, [message])]):
            return [tf.identity(each) for each in gradients]


def attach(
    name: str, tensors: Tensors, on_tape: Callable[[Gradients], Gradients], note: str = ""
) -> List[tf.Tensor]:
    """Pass `tensors` through an `IdentityN` whose gradient is the one registered as `name`.

    Tapes ignore that name, and call `on_tape(output_gradients)` in its place. The op keeps `note`.
    """
    with tapes.stop_recording(), tf.get_default_graph().gradient_override_map({"IdentityN": name}):
        outputs = tf.identity_n(list(tensors))
    if note and not tf.executing_eagerly():
        outputs[0].op._set_attr(_NOTE, tf.AttrValue(s=note.encode()))
    tapes.record_operation(name, outputs, list(tensors), lambda *each: list(on_tape(each)))
    return outputs


def note_of(op: tf.Operation) -> str:
    return op.node_def.attr[_NOTE].s.decode()


def call_unchecked(function: Any, arguments: Tensors) -> List[tf.Tensor]:
    """Call a concrete function without matching its signature, which takes a millisecond."""
    return function._call_flat(list(arguments), function.captured_inputs)


def tracing_for_saved_model() -> bool:
    """Whether a `tf.saved_model.save` that would lose the gradients' names is tracing."""
    return VERSION > (2, 1) and internal("saved_model.save_context:in_save_context")()
