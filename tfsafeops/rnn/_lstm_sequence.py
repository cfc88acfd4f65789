"""Run the recurrence over a sequence with Keras' meaning of padding, direction and layout."""

from typing import Any, List, Optional

from tfsafeops._tf import tf
from tfsafeops._tf.fixed_gradients import tracing_for_saved_model
from tfsafeops.errors import InvalidArgumentError
from tfsafeops.rnn._lstm_activations import is_elementwise
from tfsafeops.rnn._lstm_fused import fused
from tfsafeops.rnn._lstm_plain import looped, unrolled
from tfsafeops.rnn._lstm_step import Operands


def run_sequence(
    layer: Any,
    inputs: tf.Tensor,
    present: Optional[tf.Tensor],
    state: List[tf.Tensor],
    masks: List[Optional[tf.Tensor]],
) -> List[tf.Tensor]:
    """Return `layer`'s output, last h and last c. `masks` are the input and recurrent dropout's."""
    if present is not None:
        present = _checked_padding(present, inputs)
        # Multiplying by zero would let a NaN in the padding into the gradients.
        inputs = _zero_unless(present, inputs)
        present = _in_step_order(layer, present)
    inputs = _in_step_order(layer, inputs)
    cell = layer.cell
    h, c, kernel, recurrent_kernel, bias = (
        None if each is None else tf.cast(tf.convert_to_tensor(each), inputs.dtype)
        for each in (*state, cell.kernel, cell.recurrent_kernel, cell.bias)
    )
    operands = Operands(inputs, h, c, kernel, recurrent_kernel, bias, masks[0], masks[1], present)
    sequence, h, c = _recurrence(layer, inputs)(
        operands, layer.activation, layer.recurrent_activation, layer.return_sequences
    )

    # A skipped step gives zeros or repeats the last output, which at first is zero and not h.
    if sequence is None:
        if present is None:
            return [h, h, c]
        shown = tf.reduce_any(present[-1:] if layer.zero_output_for_mask else present, axis=0)
        return [_zero_unless(shown, h), h, c]
    sequence.set_shape(inputs.shape[:2].concatenate([layer.units]))
    if present is not None:
        if not layer.zero_output_for_mask:
            present = tf.cumsum(tf.cast(present, tf.float32), axis=0) > 0
        sequence = _zero_unless(present, sequence)
    return [sequence if layer.time_major else tf.transpose(sequence, [1, 0, 2]), h, c]


def _recurrence(layer: Any, inputs: tf.Tensor) -> Any:
    if layer.unroll:
        if not inputs.shape.as_list()[0]:
            raise InvalidArgumentError(
                f"Layer '{layer.name}' has unroll=True, but the length of its input is unknown or "
                "zero. Give the input a fixed number of steps, or pass unroll=False."
            )
        return unrolled
    activations = (layer.activation, layer.recurrent_activation)
    fusable = all(is_elementwise(each, layer.units, inputs.dtype) for each in activations)
    return fused if fusable and not tracing_for_saved_model() else looped


def _checked_padding(mask: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
    mask = tf.convert_to_tensor(mask)
    if mask.shape.rank == 3 and mask.shape[2:].is_compatible_with([1]):
        mask = tf.squeeze(mask, axis=2)
    if not mask.shape.is_compatible_with(inputs.shape[:2]):
        raise InvalidArgumentError(
            f"mask has the shape {mask.shape}, but the inputs have {inputs.shape}. Pass one flag "
            "for each step of each sequence, in the shape of the inputs' first two axes."
        )
    mask = tf.cast(mask, tf.bool)
    return tf.ensure_shape(mask, [None, None]) if mask.shape.rank is None else mask


def _in_step_order(layer: Any, tensor: tf.Tensor) -> tf.Tensor:
    if not layer.time_major:
        tensor = tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])
    return tf.reverse(tensor, [0]) if layer.go_backwards else tensor


def _zero_unless(flags: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(tf.expand_dims(flags, -1), values, tf.zeros([], values.dtype))
