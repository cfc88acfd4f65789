"""Run the recurrence over a sequence with Keras' meaning of padding, direction and layout."""

from typing import Any, List, Optional

from tfsafeops._rnn.lstm_activations import is_elementwise, simplest
from tfsafeops._rnn.lstm_fused import fused
from tfsafeops._rnn.lstm_plain import plain
from tfsafeops._rnn.lstm_step import Operands, Results, Settings
from tfsafeops._tf import tf
from tfsafeops._tf.fixed_gradients import tracing_for_saved_model
from tfsafeops.errors import InvalidArgumentError


def run_sequence(
    layer: Any,
    inputs: tf.Tensor,
    present: Optional[tf.Tensor],
    state: List[tf.Tensor],
    masks: List[Optional[tf.Tensor]],
) -> List[tf.Tensor]:
    """Return `layer`'s output, last h and last c. `masks` are the input and recurrent dropout's."""
    time = 0 if layer.time_major else 1
    steps = None
    if layer.go_backwards:
        inputs = tf.reverse(inputs, [time])
    if present is not None:
        present = _checked_padding(present, inputs)
        present = tf.reverse(present, [time]) if layer.go_backwards else present
        # Multiplying by zero would let a NaN in the padding into the gradients.
        inputs = _zero_unless(present, inputs)
        steps = present if layer.time_major else tf.transpose(present, [1, 0])
    cell = layer.cell
    h, c, kernel, recurrent_kernel, bias = (
        None if each is None else tf.cast(tf.convert_to_tensor(each), inputs.dtype)
        for each in (*state, cell.kernel, cell.recurrent_kernel, cell.bias)
    )
    operands = Operands(inputs, h, c, kernel, recurrent_kernel, bias, masks[0], masks[1], steps)
    sequence, h, c = _recurrence(layer, operands)

    # A skipped step gives zeros or repeats the last output, which at first is zero and not h.
    if sequence is None:
        if steps is None:
            return [h, h, c]
        shown = tf.reduce_any(steps[-1:] if layer.zero_output_for_mask else steps, axis=0)
        return [_zero_unless(shown, h), h, c]
    sequence.set_shape(inputs.shape[:2].concatenate([layer.units]))
    if present is not None:
        if not layer.zero_output_for_mask:
            present = tf.cumsum(tf.cast(present, tf.float32), axis=time) > 0
        sequence = _zero_unless(present, sequence)
    return [sequence, h, c]


def _recurrence(layer: Any, operands: Operands) -> Results:
    activations = (simplest(layer.activation), simplest(layer.recurrent_activation))
    settings = Settings(*activations, bool(layer.return_sequences), bool(layer.time_major))
    if layer.unroll:
        if not operands.inputs.shape.as_list()[0 if layer.time_major else 1]:
            raise InvalidArgumentError(
                f"Layer '{layer.name}' has unroll=True, but the length of its input is unknown or "
                "zero. Give the input a fixed number of steps, or pass unroll=False."
            )
        return plain(operands, settings, unroll=True)
    fusable = all(is_elementwise(each, layer.units, operands.h.dtype) for each in activations)
    if fusable and not tracing_for_saved_model():
        return fused(operands, settings)
    return plain(operands, settings, unroll=False)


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


def _zero_unless(flags: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(tf.expand_dims(flags, -1), values, tf.zeros([], values.dtype))
