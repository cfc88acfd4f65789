"""The recurrence by cuDNN, for any padding and any input masks, with no branch on a value."""

from typing import Any, List, Optional, Tuple

import numpy as np

from tfsafeops._recurrence.activations import tanh
from tfsafeops._recurrence.equations import LSTM_CELL, RESET_AFTER_GRU_CELL, Equations
from tfsafeops._recurrence.operands import (
    Operands,
    RecurrenceSpec,
    Results,
    as_rows,
    as_steps,
    columns,
    gate_by_gate,
    unpack,
)
from tfsafeops._recurrence.steps import Tensors, choose_rows
from tfsafeops._tf import fixed_gradients, tf
from tfsafeops._tf.fixed_gradients import Gradients

_GRADIENT_NAME = "TfsafeopsCudnnCallV1"
_MODES = {LSTM_CELL: "lstm", RESET_AFTER_GRU_CELL: "gru"}
_GATE_ORDERS = {LSTM_CELL: (0, 1, 2, 3), RESET_AFTER_GRU_CELL: (1, 0, 2)}


def fits(operands: Operands, spec: RecurrenceSpec) -> bool:
    """Keras' conditions, and a card that has cuDNN."""
    return (
        spec.cell in _MODES
        and spec.activation is tanh
        and spec.gate is tf.sigmoid
        and operands.bias is not None
        and operands.recurrent_masks is None
        and not operands.extras.given
        and _gpus_are_cudas()
    )


def _gpus_are_cudas() -> bool:
    """AMD's library has other gates and no padding, and a plugin's "GPU" may lack the op."""
    if not tf.test.is_built_with_cuda() or tf.test.is_built_with_rocm():
        return False
    config = tf.config.experimental
    return not hasattr(config, "get_device_details") or all(  # which is older than the plugins
        "compute_capability" in config.get_device_details(each)
        for each in config.get_visible_devices("GPU")
    )


def run(operands: Operands, spec: RecurrenceSpec) -> Results:
    inputs, kernel = _with_input_masks(spec.cell, operands)
    length, batch = tf.shape(inputs)[0], tf.shape(inputs)[1]
    if operands.present is None:
        counts = tf.fill([batch], length)
    else:
        # cuDNN skips only the last steps, so each sequence's present steps move to its start.
        steps = tf.cast(operands.present, tf.int64)
        taken, column = tf.cumsum(steps), tf.cast(tf.range(batch), tf.int64) + 0 * steps
        rows = tf.where_v2(operands.present, (taken - 1) * tf.cast(batch, tf.int64) + column, -1)
        moved = tf.math.unsorted_segment_sum(
            as_rows(inputs), tf.reshape(rows, [-1]), length * batch
        )
        inputs, counts = as_steps(moved, inputs), tf.cast(tf.reduce_sum(steps, 0), tf.int32)

    # It refuses what is empty. Where nothing is, these pads and slices copy nothing.
    spare_step, spare_row = ([0, tf.maximum(1 - size, 0)] for size in (length, batch))
    sequence, state = _call(
        spec.cell,
        tf.pad(inputs, [spare_step, spare_row, [0, 0]]),
        [tf.pad(each, [spare_row, [0, 0]]) for each in operands.state],
        _parameters(spec.cell, operands._replace(kernel=kernel)),
        tf.maximum(tf.pad(counts, [spare_row]), 1),
    )
    sequence = sequence[:length, :batch]
    state = choose_rows(counts > 0, [each[:batch] for each in state], operands.state)
    for new, old in zip(state, operands.state):
        new.set_shape(old.shape)
    if not spec.sequence:
        return Results(None, state)
    if operands.present is not None:
        from_the_first = tf.concat([operands.state[0][None], sequence], 0)
        sequence = tf.gather_nd(from_the_first, tf.stack([taken, column], 2))
    sequence.set_shape(operands.inputs.shape[:2].concatenate([operands.units]))
    return Results(sequence, state)


def _with_input_masks(cell: Equations, operands: Operands) -> Tuple[tf.Tensor, tf.Tensor]:
    """With a mask per gate, each gate gets its own copy of the inputs, and zeros for the others."""
    reads = [operands.inputs * mask for mask in unpack(operands.input_masks)] or [operands.inputs]
    if len(reads) == 1:
        return reads[0], operands.kernel
    own_columns = np.repeat(np.eye(cell.gates), operands.units, axis=1)[:, None]
    return tf.concat(reads, 2), as_rows(operands.kernel * own_columns)


def _parameters(cell: Equations, operands: Operands) -> tf.Tensor:
    recurrent_bias = operands.recurrent_bias
    if recurrent_bias is None:
        recurrent_bias = tf.zeros_like(operands.bias)
    parts = []
    for weight in (operands.kernel, operands.recurrent_kernel, operands.bias, recurrent_bias):
        gates = columns(weight, gate_by_gate(cell))
        parts += [tf.reshape(tf.transpose(gates[k]), [-1]) for k in _GATE_ORDERS[cell]]
    return tf.concat(parts, 0)


def _call(
    cell: Equations, inputs: tf.Tensor, state: Tensors, parameters: tf.Tensor, counts: tf.Tensor
) -> Tuple[tf.Tensor, List[tf.Tensor]]:
    h, c = [*(each[None] for each in state), tf.zeros([], inputs.dtype)][:2]
    operands = [inputs, h, c, parameters]
    outputs = tf.raw_ops.CudnnRNNV3(
        input=inputs,
        input_h=h,
        input_c=c,
        params=parameters,
        sequence_lengths=counts,
        rnn_mode=_MODES[cell],
    )
    call = outputs[0].op
    sequence, *last = fixed_gradients.attach(
        _GRADIENT_NAME, [*outputs[:3], *operands], lambda each: _gradient(call, each)
    )
    return sequence, [each[0] for each in last[: len(state)]]


def _gradient(call: tf.Operation, gradients: Gradients) -> List[Optional[tf.Tensor]]:
    """TensorFlow's gradient, but on a copy of the reserve space, which cuDNN overwrites.

    The loop method and a persistent tape differentiate one call many times.
    """
    inputs, h, c, parameters, counts = call.inputs
    *results, reserve, host_reserve = call.outputs
    given: List[Any] = [
        tf.zeros_like(result) if gradient is None else tf.convert_to_tensor(gradient)
        for result, gradient in zip(results, gradients)
    ]
    with tf.control_dependencies(given):
        reserve = tf.raw_ops.DeepCopy(x=reserve)
    found = tf.raw_ops.CudnnRNNBackpropV3(
        input=inputs,
        input_h=h,
        input_c=c,
        params=parameters,
        sequence_lengths=counts,
        output=results[0],
        output_h=results[1],
        output_c=results[2],
        output_backprop=given[0],
        output_h_backprop=given[1],
        output_c_backprop=given[2],
        reserve_space=reserve,
        host_reserved=host_reserve,
        rnn_mode=call.get_attr("rnn_mode"),
    )
    return [None, None, None, *found]


fixed_gradients.register(
    _GRADIENT_NAME, lambda op, gradients: _gradient(op.inputs[0].op, gradients)
)
