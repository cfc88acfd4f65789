"""The fused recurrence's two loops, which autodiff never sees.

The forward loop notes how each step's results depend on its gates. So the backward loop is a few
products and one matmul a step, whatever the activations, and it leaves the gates' gradients for
one large matmul per weight.
"""

import functools
from typing import List, NamedTuple, Optional, Tuple

from tfsafeops._tf import tf
from tfsafeops.rnn._lstm_activations import linearize
from tfsafeops.rnn._lstm_step import (
    GATES,
    Activation,
    Operands,
    Results,
    choose_rows,
    columns,
    gate_inputs,
    masked,
    new_array,
    project,
    scan,
    unpack,
)

Step = Tuple[List[tf.Tensor], List[tf.Tensor]]


class Record(NamedTuple):
    """What the backward loop reads, each [time, batch, units]. The order is a stored format."""

    h_before: tf.Tensor
    c_by_input: tf.Tensor  # dc / dz for the input gate's z, and likewise below
    c_by_forget: tf.Tensor
    c_by_candidate: tf.Tensor
    h_by_output: tf.Tensor
    h_by_c: tf.Tensor
    c_by_c: tf.Tensor


def forward(
    operands: Operands, act: Activation, gate: Activation, sequence: bool, record: bool
) -> Tuple[Results, Optional[Record]]:
    blocks, units = operands.blocks, operands.units
    length = tf.shape(operands.inputs)[0]
    shares = project(operands)
    kernels = columns(operands.recurrent_kernel, blocks)
    masks = unpack(operands.recurrent_masks)

    def step(time: tf.Tensor, state: List[tf.Tensor]) -> Step:
        old_h, old_c = state
        z = gate_inputs(_at(time, shares), masked(old_h, masks, blocks), kernels)
        (i, by_i), (f, by_f), (g, by_g), (o, by_o) = map(linearize, (gate, gate, act, gate), z)
        c = f * old_c + i * g
        shown, by_c = linearize(act, c)
        h = o * shown
        if operands.present is not None:
            (present,) = _at(time, [operands.present])
            h, c = choose_rows(present, h, old_h), choose_rows(present, c, old_c)
        slopes = [by_i(g), by_f(old_c), by_g(i), by_o(shown), by_c(o), f] if record else []
        return [h, c], [h, *slopes]

    # Every array has a spare first entry, so that h before and after the steps share memory.
    count = len(Record._fields) if record else int(sequence)
    arrays = [new_array(operands.h, units, length + 1).write(0, operands.h) for _ in range(count)]
    (h, c), arrays = scan(
        step, [operands.h, operands.c], arrays, length, write_at=lambda t: t + 1, back_prop=False
    )
    stacks = [array.stack() for array in arrays]
    results = Results(stacks[0][1:] if sequence else None, h, c)
    return results, Record(stacks[0][:-1], *(each[1:] for each in stacks[1:])) if record else None


def backward(
    operands: Operands, record: Record, gradients: Results
) -> Tuple[List[tf.Tensor], tf.Tensor, tf.Tensor]:
    """Return the gradients of each block's z, [time, batch, columns], and of the first h and c."""
    blocks, units = operands.blocks, operands.units
    length = tf.shape(operands.inputs)[0]
    last = length - 1
    # A matmul that transposes its weight at every step takes two to five times as long.
    kernels = [tf.transpose(block) for block in columns(operands.recurrent_kernel, blocks)]
    masks = unpack(operands.recurrent_masks)
    zeros = tf.zeros_like(gradients.h)

    def step(done: tf.Tensor, state: List[tf.Tensor]) -> Step:
        later_dh, later_dc = state
        outputs = [] if gradients.sequence is None else [gradients.sequence]
        skips = [] if operands.present is None else [operands.present]
        by_i, by_f, by_g, by_o, h_by_c, c_by_c, *rest = _at(
            last - done, [*record[1:], *outputs, *skips]
        )
        if outputs:
            later_dh = later_dh + rest[0]
        dh, dc = later_dh, later_dc
        if skips:
            dh, dc = choose_rows(rest[-1], dh, zeros), choose_rows(rest[-1], dc, zeros)
        dc = dc + dh * h_by_c
        dz = [dc * by_i, dc * by_f, dc * by_g, dh * by_o]
        if blocks == 1:
            dz = [tf.concat(dz, axis=1)]
        dh = unmasked([tf.matmul(*pair) for pair in zip(dz, kernels)], masks)
        dc = dc * c_by_c
        if skips:
            dh, dc = choose_rows(rest[-1], dh, later_dh), choose_rows(rest[-1], dc, later_dc)
        return [dh, dc], dz

    width = units * GATES // blocks
    spare = tf.zeros([tf.shape(zeros)[0], width], zeros.dtype)  # an empty array cannot be stacked
    arrays = [new_array(zeros, width, length + 1).write(0, spare) for _ in range(blocks)]
    state = [gradients.h, gradients.c]
    (dh, dc), arrays = scan(
        step, state, arrays, length, write_at=lambda done: length - done, back_prop=False
    )
    dz = [array.stack()[1:] for array in arrays]
    for block in dz:
        block.set_shape(operands.inputs.shape[:2].concatenate([width]))
    return dz, dh, dc


def unmasked(gradients: List[tf.Tensor], masks: List[tf.Tensor]) -> tf.Tensor:
    """Return the gradient of a value from those of `masked(value, masks, blocks)`."""
    if len(masks) == GATES:
        return functools.reduce(tf.add, map(tf.multiply, gradients, masks))
    total = functools.reduce(tf.add, gradients)
    return total * masks[0] if masks else total


def _at(time: tf.Tensor, sequences: List[tf.Tensor]) -> List[tf.Tensor]:
    """Return one step of each sequence. The slices share their bounds, and mostly copy nothing."""
    begin = tf.expand_dims(time, 0)
    end = begin + 1
    return [tf.strided_slice(each, begin, end, [1], shrink_axis_mask=1) for each in sequences]
