"""The fused recurrence's two loops, which autodiff never sees.

The forward loop notes how each step's results depend on its gates. So the backward loop is a few
products and a matmul per block, whatever the activations, and it leaves the gates' gradients for
one large matmul per weight.
"""

import functools
from typing import List, NamedTuple, Optional, Tuple

from tfsafeops._rnn.lstm_activations import linearize
from tfsafeops._rnn.lstm_step import (
    GATES,
    Masks,
    Operands,
    Results,
    Settings,
    Step,
    choose_rows,
    columns,
    gate_inputs,
    masked,
    new_array,
    project,
    scan,
    unpack,
)
from tfsafeops._tf import tf
from tfsafeops._tf.devices import has_gpu

_SLOPES = 6

# Eigen shares a matmul among threads from about this many multiplications.
_THREADED_FROM = 1_700_000
_USUAL_BATCH = 32


class Record(NamedTuple):
    """What the backward pass reads. The order is part of the fused op's stored format."""

    inputs: tf.Tensor  # [time, batch, features]
    h_before: tf.Tensor  # [time, batch, units]
    slopes: tf.Tensor  # a tensor list, with six [batch, units] entries a step


def _blocks_in_a_step(operands: Operands) -> int:
    """Go gate by gate where that keeps each of a step's matmuls on one CPU thread.

    At such sizes, waking the threads costs more than they save. A GPU is best with the fewest
    kernels, and the device is not known yet, so a machine that has one is left alone.
    """
    batch = operands.h.shape.as_list()[0] or _USUAL_BATCH
    one_gate = batch * operands.units**2
    if one_gate < _THREADED_FROM <= GATES * one_gate and not has_gpu():
        return GATES
    return operands.blocks


def forward(
    operands: Operands, settings: Settings, record: bool
) -> Tuple[Results, Optional[Record]]:
    act, gate, blocks = settings.activation, settings.gate, _blocks_in_a_step(operands)
    length = tf.shape(operands.inputs)[0]
    shares = project(operands, blocks)
    kernels = columns(operands.recurrent_kernel, blocks)
    masks = unpack(operands.recurrent_masks)

    def step(time: tf.Tensor, state: List[tf.Tensor]) -> Step:
        old_h, old_c, *notes = state
        z = gate_inputs([_at(time, each) for each in shares], masked(old_h, masks, blocks), kernels)
        (i, by_i), (f, by_f), (g, by_g), (o, by_o) = map(linearize, (gate, gate, act, gate), z)
        c = f * old_c + i * g
        shown, by_c = linearize(act, c)
        h = o * shown
        if operands.present is not None:
            present = _at(time, operands.present)
            h, c = choose_rows(present, h, old_h), choose_rows(present, c, old_c)
        if record:
            # The slopes of c in the first three z and in the old c; of h in the last z and in c.
            notes = [_push(notes[0], [by_i(g), by_f(old_c), by_g(i), f, by_o(shown), by_c(o)])]
        return [h, c, *notes], [h]

    state = [operands.h, operands.c, *([_new_list(operands.h, length)] if record else [])]
    arrays = [new_array(operands.h, length)] if record or settings.sequence else []
    (h, c, *notes), arrays = scan(step, state, arrays, length, back_prop=False)
    if not arrays:
        return Results(None, h, c), None
    all_h = arrays[0].stack()
    results = Results(all_h[1:] if settings.sequence else None, h, c)
    return results, Record(operands.inputs, all_h[:-1], notes[0]) if record else None


def backward(
    operands: Operands, record: Record, gradients: Results
) -> Tuple[List[tf.Tensor], tf.Tensor, tf.Tensor]:
    """Return the gradients of each block's z, [time, batch, columns], and of the first h and c."""
    blocks, stored_blocks = _blocks_in_a_step(operands), operands.blocks
    length = tf.shape(operands.inputs)[0]
    # A matmul that transposes its weight at every step takes two to five times as long.
    kernels = [tf.transpose(block) for block in columns(operands.recurrent_kernel, blocks)]
    masks = unpack(operands.recurrent_masks)
    zeros = tf.zeros_like(operands.h)
    shape = tf.shape(zeros)

    def step(time: tf.Tensor, state: List[tf.Tensor]) -> Step:
        later_dh, later_dc, notes = state
        notes, (by_i, by_f, by_g, c_by_c, by_o, h_by_c) = _pop(notes, zeros, shape)
        present = None if operands.present is None else _at(time, operands.present)
        if gradients.sequence is not None:
            later_dh = later_dh + _at(time, gradients.sequence)
        dh, dc = later_dh, later_dc
        if present is not None:
            dh, dc = choose_rows(present, dh, zeros), choose_rows(present, dc, zeros)
        dc = dc + dh * h_by_c
        gates = [by_i * dc, by_f * dc, by_g * dc, by_o * dh]
        stored = gates if stored_blocks == GATES else [tf.concat(gates, axis=1)]
        dz = gates if blocks == GATES else stored
        dh = unmasked([tf.matmul(*pair) for pair in zip(dz, kernels)], masks)
        dc = c_by_c * dc
        if present is not None:
            dh, dc = choose_rows(present, dh, later_dh), choose_rows(present, dc, later_dc)
        return [dh, dc, notes], stored

    spare = tf.tile(zeros, [1, GATES // stored_blocks])
    arrays = [new_array(spare, length) for _ in range(stored_blocks)]
    state = [gradients.h, gradients.c, record.slopes]
    (dh, dc, _), arrays = scan(step, state, arrays, length, reverse=True, back_prop=False)
    dz = [array.stack()[1:] for array in arrays]
    for block in dz:
        block.set_shape(operands.inputs.shape[:2].concatenate(spare.shape[1:]))
    return dz, dh, dc


def unmasked(gradients: List[tf.Tensor], masks: Masks) -> tf.Tensor:
    """Return the gradient of a value from those of `masked(value, masks, blocks)`."""
    if len(masks) == GATES:
        return functools.reduce(tf.add, map(tf.multiply, gradients, masks))
    total = functools.reduce(tf.add, gradients)
    return total * masks[0] if masks else total


def _at(time: tf.Tensor, sequence: tf.Tensor) -> tf.Tensor:
    """Return `sequence[time]`, without the ops that work out an end which the kernel ignores."""
    begin = tf.expand_dims(time, 0)
    return tf.strided_slice(sequence, begin, begin, [1], shrink_axis_mask=1)


# One list holds all slopes. It copies nothing, is a single loop variable, and frees each step's
# memory as the backward loop passes it.


def _new_list(like: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.EmptyTensorList(
        element_shape=tf.shape(like), max_num_elements=_SLOPES * length, element_dtype=like.dtype
    )


def _push(notes: tf.Tensor, slopes: List[tf.Tensor]) -> tf.Tensor:
    for slope in slopes:
        notes = tf.raw_ops.TensorListPushBack(input_handle=notes, tensor=slope)
    return notes


def _pop(notes: tf.Tensor, like: tf.Tensor, shape: tf.Tensor) -> Tuple[tf.Tensor, List[tf.Tensor]]:
    slopes: List[tf.Tensor] = []
    for _ in range(_SLOPES):
        notes, slope = tf.raw_ops.TensorListPopBack(
            input_handle=notes, element_shape=shape, element_dtype=like.dtype
        )
        slope.set_shape(like.shape)
        slopes.insert(0, slope)
    return notes, slopes
